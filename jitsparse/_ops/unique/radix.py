"""Sorting and numbering one run of keys that fits in the cache."""

import numpy as np
from numba import int64

from jitsparse._ops.unique.keys import digit
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import allocating_helper, helper
from jitsparse._runtime.dtypes import SIGNED, index_dtype
from jitsparse._runtime.memory import LINE
from jitsparse._runtime.simd import bit_length, load, select, store

MOST_BITS = 16  # of one digit
LEAF = 24  # a group this small is left to the insertion sort


def integers_needed(size: int) -> int:
    """Return the room for two sets of places, the cursors and the stack, to sort `size` keys."""
    return 2 * size + min(2 * size, 1 << MOST_BITS) + 1 + 2 * (size // LEAF + 1)


def workspace(parts: int, size: int, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Allocate the keys and the integers that each part needs to sort up to `size` keys."""
    return (
        memory.empty((parts, size + LINE), SIGNED[keys.itemsize]),
        memory.empty((parts, integers_needed(size) + LINE), index_dtype(size)),
    )


@allocating_helper
def _carve(size: int, spare_keys: np.ndarray, integers: np.ndarray) -> tuple:
    """Cut one part's workspace into its arrays."""
    stack = 2 * size + min(2 * size, 1 << MOST_BITS) + 1
    places, spare_places = integers[:size], integers[size : 2 * size]
    return spare_keys, places, spare_places, integers[2 * size : stack], integers[stack:]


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
    width = min(bit_length(stop - start), MOST_BITS)
    shift = max(bit_length(digit(highest, lowest, 0)) - width, 0)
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
def _in_order(key: int, place: int, other: int, other_place: int) -> tuple[int, int, int, int]:
    """Return the lower of two keys and its place, then the higher, without a branch."""
    swap = other < key
    low, high = select(swap, other, key), select(swap, key, other)
    return low, select(swap, other_place, place), high, select(swap, place, other_place)


@helper
def _insertion_sort(keys: np.ndarray, places: np.ndarray) -> None:
    """Sort at least two keys that lie near their places.

    The two highest so far stay in registers, so only a key that moves further takes a branch.
    """
    size, settled = len(keys), -(2**63)
    b, b_place, c, c_place = _in_order(keys[0], places[0], keys[1], places[1])
    for i in range(size - 2):
        key, place, c, c_place = _in_order(c, c_place, load(keys, i + 2), load(places, i + 2))
        key, place, b, b_place = _in_order(b, b_place, key, place)
        at = i
        if key < settled:
            while at and key < load(keys, at - 1):
                store(keys, at, load(keys, at - 1))
                store(places, at, load(places, at - 1))
                at -= 1
        settled = max(settled, key)
        store(keys, at, key)
        store(places, at, place)
    keys[size - 2], places[size - 2], keys[size - 1], places[size - 1] = b, b_place, c, c_place


@allocating_helper
def rank_run(
    keys: np.ndarray, ranks: np.ndarray, counts: np.ndarray, spare_keys: np.ndarray,
    integers: np.ndarray,
) -> int:  # fmt: skip
    """Move the distinct `keys` to the front, ascending, and return their number.

    Write each key's rank and each rank's count too, unless those arrays are empty. Every level of
    the sort settles at least five bits, so the time is linear for any keys.
    """
    space = _carve(len(keys), spare_keys, integers)
    size, places, stack = len(keys), space[1], space[4]
    if not size:
        return 0
    for i in range(size):
        store(places, i, i)
    stack[0], stack[1], top = 0, size, int64(2)
    while top:
        top = _distribute(keys, int64(stack[top - 2]), int64(stack[top - 1]), space, top - 2)
    if size > 1:
        _insertion_sort(keys, places)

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
