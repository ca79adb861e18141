"""`unique` by one bit for each key of a range that is too thinly used for a counting table.

A key's rank is the number of bits set before its own. The bitmap fits the cache of one core, so one
thread does it all.
"""

from typing import NamedTuple

import numpy as np
import torch
from numba import int64

from jitsparse._ops.unique.keys import Code, Distinct, Grid, Wanted, decode, digit, encode
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, kernel
from jitsparse._runtime.simd import bit_count, load, store


class _Bitmap(NamedTuple):
    words: Out  # of 64 slots each
    bits_before: Out  # for each word, the bits that are set in those before it


def unique(bits: np.ndarray, code: Code, wanted: Wanted, grid: Grid) -> Distinct | None:
    """Return None unless every key lies on the grid."""
    shape = (grid.n_slots // 64 + 1,)
    bitmap = _Bitmap(memory.empty(shape, torch.int64), memory.empty(shape, torch.int32))
    size = _mark(bits, code, grid, bitmap)
    if size < 0:
        return None
    result = Distinct.empty(bits, size, wanted)
    result.counts.fill(0)
    _rank(bits, code, grid, bitmap, result)
    return result


@kernel
def _mark(bits: In, code: Code, grid: Grid, bitmap: _Bitmap) -> int:
    """Fill in the bitmap. Return the number of distinct keys, or -1 if one is off the grid."""
    lowest, shift, n_slots = grid
    words, bits_before = bitmap
    between_slots = ~(-1 << shift)
    for word in range(len(words)):
        store(words, word, 0)
    for i in range(len(bits)):
        key = encode(load(bits, i), code)
        slot = digit(key, lowest, shift)
        if np.uint64(slot) >= np.uint64(n_slots) or (key ^ lowest) & between_slots:
            return -1
        store(words, slot >> 6, load(words, slot >> 6) | (int64(1) << (slot & 63)))
    size = 0
    for word in range(len(words)):
        store(bits_before, word, size)
        size += bit_count(load(words, word))
    return size


@kernel
def _rank(bits: In, code: Code, grid: Grid, bitmap: _Bitmap, result: Distinct) -> None:
    """Look up each element's rank in the bitmap, and enter it in `result`."""
    lowest, shift, _ = grid
    words, bits_before = bitmap
    values, inverse, counts = result
    for i in range(len(bits)):
        key = encode(load(bits, i), code)
        slot = digit(key, lowest, shift)
        lower_bits = load(words, slot >> 6) & ~(-1 << (slot & 63))
        rank = load(bits_before, slot >> 6) + bit_count(lower_bits)
        store(values, rank, decode(key, code))
        if len(inverse):
            store(inverse, i, rank)
        if len(counts):
            store(counts, rank, load(counts, rank) + 1)
