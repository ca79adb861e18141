"""Sorting within a kernel.

An *item* is an int64 with 32 bits of a key in its upper half, and a position in its lower half.
"""

import numpy as np
from numba import int64

from jitsparse._runtime.cpu import helper
from jitsparse._runtime.simd import bit_length, load, store

WIDEST_DIGIT = 11  # bits that one pass of the radix sort takes
POSITION = (1 << 32) - 1  # the mask of an item's lower half
MOST_INSERTED = 24  # items; so few are sorted faster by insertion


@helper
def make_item(key: int, position: int) -> int:
    """Pack the lowest 32 bits of a key above a position."""
    return (int64(key) << 32) | position


@helper
def key_of(item: int) -> int:
    """Return the upper half of an item, as a number that is not negative."""
    return (item >> 32) & POSITION


@helper
def position_of(item: int) -> int:
    """Return the lower half of an item."""
    return item & POSITION


@helper
def insertion_sort(numbers: np.ndarray, start: int, stop: int, shift: int) -> None:
    """Sort `numbers[start:stop]` stably, as unsigned numbers without their lowest `shift` bits."""
    for i in range(start + 1, stop):
        number = load(numbers, i)
        key = np.uint64(number) >> np.uint64(shift)
        place = i
        while place > start and np.uint64(load(numbers, place - 1)) >> np.uint64(shift) > key:
            store(numbers, place, load(numbers, place - 1))
            place -= 1
        store(numbers, place, number)


@helper
def sort_items(items: np.ndarray, start: int, size: int, key_bits: int, counts: np.ndarray) -> int:
    """Sort `size` items stably by the lowest `key_bits` of their keys. Return where they begin.

    `items` has room for twice as many. They begin at `start`, which is 0 or `size`, and each pass
    of the radix sort moves them to the other half. `counts` is scratch memory of `2**WIDEST_DIGIT`
    elements.
    """
    widest = min(bit_length(size | 1), WIDEST_DIGIT)  # few items do not pay for many counters
    n_passes = max((key_bits + widest - 1) // widest, 1)
    digit_bits = max((key_bits + n_passes - 1) // n_passes, 1)
    for done in range(0, key_bits, digit_bits):
        _counting_pass(items, start, size, 32 + done, min(digit_bits, key_bits - done), counts)
        start = size - start
    return start


@helper
def _counting_pass(
    items: np.ndarray, source: int, size: int, shift: int, digit_bits: int, counts: np.ndarray
) -> None:
    """Move the items at `source` to the other half, ordered by `digit_bits` bits from `shift`."""
    mask = (1 << digit_bits) - 1
    for digit in range(mask + 1):
        store(counts, digit, 0)
    for i in range(source, source + size):
        digit = (load(items, i) >> shift) & mask
        store(counts, digit, load(counts, digit) + 1)

    total = 0
    for digit in range(mask + 1):
        count = load(counts, digit)
        store(counts, digit, total)
        total += count

    target = size - source
    for i in range(source, source + size):
        item = load(items, i)
        digit = (item >> shift) & mask
        place = load(counts, digit)
        store(counts, digit, place + 1)
        store(items, target + place, item)
