"""`unique` by one bit for each key of a range that is too thinly used for a counting table.

A key's rank is the number of bits set before its own. The bitmap fits the cache of one core, so one
thread does it all.
"""

import numpy as np
import torch
from numba import int64

from jitsparse._ops.unique.keys import Code, Found, Wanted, decode, digit, encode
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, kernel
from jitsparse._runtime.dtypes import SIGNED
from jitsparse._runtime.simd import bit_count, load, store


def unique(
    bits: np.ndarray, code: Code, wanted: Wanted, lowest: int, shift: int, slots: int
) -> Found | None:
    """Return None unless every key is `lowest + (slot << shift)` for a slot in `range(slots)`."""
    words = memory.empty((slots // 64 + 1,), torch.int64)
    before = memory.empty(words.shape, torch.int32)
    if (size := _mark(bits, code, lowest, shift, slots, words, before)) < 0:
        return None
    values = memory.empty((size,), SIGNED[bits.itemsize])
    inverse = memory.empty((len(bits) * wanted.inverse,), torch.int64)
    counts = np.zeros(size * wanted.counts, np.int64)
    _rank(bits, code, lowest, shift, words, before, values, inverse, counts)
    return values, inverse, counts


@kernel
def _mark(
    bits: In, code: Code, lowest: int, shift: int, slots: int, words: Out, before: Out
) -> int:
    """Set each key's bit, and count those before each word. Return their number, or -1."""
    for word in range(len(words)):
        store(words, word, 0)
    for i in range(len(bits)):
        key = encode(load(bits, i), code)
        slot = digit(key, lowest, shift)
        if np.uint64(slot) >= np.uint64(slots) or (key ^ lowest) & ~(-1 << shift):
            return -1
        store(words, slot >> 6, load(words, slot >> 6) | int64(1) << (slot & 63))
    size = 0
    for word in range(len(words)):
        store(before, word, size)
        size += bit_count(load(words, word))
    return size


@kernel
def _rank(
    bits: In, code: Code, lowest: int, shift: int, words: In, before: In,
    values: Out, inverse: Out, counts: Out,
) -> None:  # fmt: skip
    for i in range(len(bits)):
        key = encode(load(bits, i), code)
        slot = digit(key, lowest, shift)
        rank = load(before, slot >> 6) + bit_count(load(words, slot >> 6) & ~(-1 << (slot & 63)))
        store(values, rank, decode(key, code))
        if len(inverse):
            store(inverse, i, rank)
        if len(counts):
            store(counts, rank, load(counts, rank) + 1)
