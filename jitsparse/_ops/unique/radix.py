"""Sorting and numbering one run of keys that fits in the cache."""

import numpy as np
from numba import int64
from numba.cpython.unsafe.numbers import leading_zeros

from jitsparse._ops.unique.keys import digit
from jitsparse._runtime.cpu import helper
from jitsparse._runtime.simd import load, store

MOST_BITS = 16  # of one digit
LEAF = 24  # a group this small is left to the insertion sort


@helper
def workspace(size: int, keys: np.ndarray, ranks: np.ndarray) -> tuple:
    """Allocate what `rank_run` needs for runs of up to `size` keys."""
    return (
        np.empty(size, keys.dtype),
        np.empty(size, ranks.dtype),
        np.empty(size, ranks.dtype),
        np.empty(min(2 * size, 1 << MOST_BITS) + 1, ranks.dtype),
        np.empty(2 * (size // LEAF + 1), ranks.dtype),
    )


@helper
def _bit_length(number: int) -> int:
    return 64 - int64(leading_zeros(np.uint64(number)))


@helper
def _distribute(keys: np.ndarray, start: int, stop: int, space: tuple, top: int) -> int:
    """Order a group by the highest bits that vary in it, and stack its large subgroups."""
    spare_keys, places, spare_places, cursors, stack = space
    lowest = highest = load(keys, start)
    for i in range(start, stop):
        key = load(keys, i)
        lowest, highest = min(lowest, key), max(highest, key)
        store(spare_keys, i, key)
        store(spare_places, i, load(places, i))
    if lowest == highest:
        return top
    width = min(_bit_length(stop - start), MOST_BITS)
    shift = max(_bit_length(digit(highest, lowest, 0)) - width, 0)
    digits = digit(highest, lowest, shift) + 1
    for d in range(digits):
        store(cursors, d, 0)
    for i in range(start, stop):
        d = digit(load(spare_keys, i), lowest, shift)
        store(cursors, d, load(cursors, d) + 1)
    offset = start
    for d in range(digits):
        size = load(cursors, d)
        store(cursors, d, offset)
        if size > LEAF and shift:
            store(stack, top, offset)
            store(stack, top + 1, offset + size)
            top += 2
        offset += size
    for i in range(start, stop):
        key = load(spare_keys, i)
        d = digit(key, lowest, shift)
        at = load(cursors, d)
        store(cursors, d, at + 1)
        store(keys, at, key)
        store(places, at, load(spare_places, i))
    return top


@helper
def rank_run(keys: np.ndarray, ranks: np.ndarray, counts: np.ndarray, space: tuple) -> int:
    """Move the distinct `keys` to the front, ascending, and return their number.

    Write each key's rank and each rank's count too, unless those arrays are empty. Every level of
    the sort settles at least five bits, so the time is linear for any keys.
    """
    size, places, stack = len(keys), space[1], space[4]
    if not size:
        return 0
    for i in range(size):
        store(places, i, i)
    stack[0], stack[1], top = 0, size, int64(2)
    while top:
        top = _distribute(keys, int64(stack[top - 2]), int64(stack[top - 1]), space, top - 2)

    for i in range(1, size):
        key = load(keys, i)
        if key < load(keys, i - 1):
            place, at = load(places, i), i
            while at and key < load(keys, at - 1):
                store(keys, at, load(keys, at - 1))
                store(places, at, load(places, at - 1))
                at -= 1
            store(keys, at, key)
            store(places, at, place)

    rank, first, previous = 0, 0, load(keys, 0)
    for i in range(size):
        key = load(keys, i)
        rank += key != previous
        store(keys, rank, key)
        if len(ranks):
            store(ranks, load(places, i), rank)
        if len(counts):
            first = i if key != previous else first
            store(counts, rank, i - first + 1)
        previous = key
    return rank + 1
