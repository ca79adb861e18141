"""Sorting and numbering one run of keys that fits in the cache."""

from typing import NamedTuple

import numpy as np
from numba import int64

from jitsparse._ops.unique.keys import digit
from jitsparse._runtime.cpu import allocating_helper, helper
from jitsparse._runtime.simd import bit_length, load, select, store

MOST_BITS = 16  # of one digit
LEAF = 24  # a group this small is left to `_finish_sorting`


class _Scratch(NamedTuple):
    """The memory of one sort. A key's *origin* is its position before the sort."""

    spare_keys: np.ndarray
    origins: np.ndarray
    spare_origins: np.ndarray
    cursors: np.ndarray  # one for each value of a digit
    stack: np.ndarray  # the start and the stop of each group that is yet to be sorted


def integers_needed(size: int) -> int:
    """Return the length of the last four arrays of `_Scratch` together, for `size` keys."""
    n_cursors = min(2 * size, 1 << MOST_BITS) + 1
    most_groups = size // LEAF + 1
    return 2 * size + n_cursors + 2 * most_groups


@allocating_helper
def rank_run(
    keys: np.ndarray,
    ranks: np.ndarray,
    counts: np.ndarray,
    spare_keys: np.ndarray,
    integers: np.ndarray,
) -> int:
    """Move the distinct `keys` to the front, ascending, and return their number.

    Write each key's rank and each rank's count too, unless those arrays are empty. The last two
    arrays are scratch memory. Every level of the sort settles at least five bits, so the time is
    linear for any keys.
    """
    size = len(keys)
    if size == 0:
        return 0
    origins = integers[:size]
    stack_start = 2 * size + min(2 * size, 1 << MOST_BITS) + 1
    stack = integers[stack_start:]
    cursors = integers[2 * size : stack_start]
    scratch = _Scratch(spare_keys, origins, integers[size : 2 * size], cursors, stack)
    for i in range(size):
        store(origins, i, i)

    stack[0], stack[1] = 0, size
    top = int64(2)
    while top:
        start, stop = int64(stack[top - 2]), int64(stack[top - 1])
        top = _distribute(keys, start, stop, scratch, top - 2)
    if size > 1:
        _finish_sorting(keys, origins)

    rank = 0
    run_start = 0
    previous = load(keys, 0)
    for i in range(size):
        key = load(keys, i)
        rank += key != previous
        store(keys, rank, key)
        if len(ranks):
            store(ranks, load(origins, i), rank)
        if len(counts):
            run_start = i if key != previous else run_start
            store(counts, rank, i - run_start + 1)
        previous = key
    return rank + 1


@helper
def _distribute(keys: np.ndarray, start: int, stop: int, scratch: _Scratch, top: int) -> int:
    """Order a group by the highest bits that vary in it, and stack its large subgroups.

    `top` is the height of the stack. Return the new one.
    """
    spare_keys, origins, spare_origins, cursors, stack = scratch
    lowest = highest = load(keys, start)
    for i in range(start, stop):
        key = load(keys, i)
        lowest = min(lowest, key)
        highest = max(highest, key)
        store(spare_keys, i, key)
        store(spare_origins, i, load(origins, i))
    if lowest == highest:
        return top

    digit_bits = min(bit_length(stop - start), MOST_BITS)
    shift = max(bit_length(digit(highest, lowest, 0)) - digit_bits, 0)
    n_groups = digit(highest, lowest, shift) + 1
    for group in range(n_groups):
        store(cursors, group, 0)
    for i in range(start, stop):
        group = digit(load(spare_keys, i), lowest, shift)
        store(cursors, group, load(cursors, group) + 1)

    group_start = start
    for group in range(n_groups):
        size = load(cursors, group)
        store(cursors, group, group_start)
        if size > LEAF and shift:
            store(stack, top, group_start)
            store(stack, top + 1, group_start + size)
            top += 2
        group_start += size

    for i in range(start, stop):
        key = load(spare_keys, i)
        group = digit(key, lowest, shift)
        place = load(cursors, group)
        store(cursors, group, place + 1)
        store(keys, place, key)
        store(origins, place, load(spare_origins, i))
    return top


@helper
def _in_order(first: tuple, second: tuple) -> tuple:
    """Return two pairs of a key and its origin, the lower key first, without a branch."""
    swaps = second[0] < first[0]
    lower = select(swaps, second[0], first[0]), select(swaps, second[1], first[1])
    higher = select(swaps, first[0], second[0]), select(swaps, first[1], second[1])
    return lower, higher


@helper
def _pair_at(keys: np.ndarray, origins: np.ndarray, i: int) -> tuple[int, int]:
    return int64(load(keys, i)), int64(load(origins, i))


@helper
def _finish_sorting(keys: np.ndarray, origins: np.ndarray) -> None:
    """Sort at least two keys that lie near their places, and move their origins along.

    Each key passes through two registers that hold the highest so far. Only one that must move
    further than that takes a branch, which makes this much quicker than a plain insertion sort.
    """
    size = len(keys)
    highest_written = -(2**63)
    second_highest, highest = _in_order(_pair_at(keys, origins, 0), _pair_at(keys, origins, 1))
    for i in range(size - 2):
        lower, highest = _in_order(highest, _pair_at(keys, origins, i + 2))
        lowest, second_highest = _in_order(second_highest, lower)
        key, origin = lowest
        place = i
        if key < highest_written:
            while place and key < load(keys, place - 1):
                store(keys, place, load(keys, place - 1))
                store(origins, place, load(origins, place - 1))
                place -= 1
        highest_written = max(highest_written, key)
        store(keys, place, key)
        store(origins, place, origin)
    keys[size - 2], origins[size - 2] = second_highest
    keys[size - 1], origins[size - 1] = highest
