"""A radix sort of items that each pack a key above a position."""

import numpy as np

from jitsparse._runtime.cpu import helper
from jitsparse._runtime.simd import bit_length, load, store

WIDEST_DIGIT = 11  # bits
POSITION = (1 << 32) - 1  # the low half of an item; the high half holds 32 bits of its key


@helper
def sort_items(items: np.ndarray, at: int, size: int, width: int, counts: np.ndarray) -> int:
    """Sort stably by the lowest `width` bits of the keys, and return where the items then begin.

    They move between `items[:size]` and the `size` places after it, and begin at `at`. `counts` is
    scratch memory of `2**WIDEST_DIGIT` elements.
    """
    passes = max(-(-width // min(bit_length(size | 1), WIDEST_DIGIT)), 1)
    step = max(-(-width // passes), 1)
    for bit in range(32, 32 + width, step):
        _counting_pass(items, at, size - at, size, bit, min(step, 32 + width - bit), counts)
        at = size - at
    return at


@helper
def _counting_pass(
    items: np.ndarray, source: int, target: int, size: int, bit: int, width: int, counts: np.ndarray
) -> None:
    """Move items from one half to the other, ordered stably by `width` of their bits."""
    largest = (1 << width) - 1
    for value in range(largest + 1):
        store(counts, value, 0)
    for i in range(source, source + size):
        value = load(items, i) >> bit & largest
        store(counts, value, load(counts, value) + 1)
    total = 0
    for value in range(largest + 1):
        count = load(counts, value)
        store(counts, value, total)
        total += count
    for i in range(source, source + size):
        item = load(items, i)
        place = load(counts, item >> bit & largest)
        store(counts, item >> bit & largest, place + 1)
        store(items, target + place, item)
