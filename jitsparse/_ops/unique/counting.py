"""`unique` by a table with one slot for each key of a small range."""

import numpy as np
import torch
from numba import int64, prange

from jitsparse._ops.unique.keys import Code, Found, Wanted, decode, digit, encode
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, kernel, parts_for, share
from jitsparse._runtime.interop import index_type
from jitsparse._runtime.simd import load, prefetch, store

AHEAD = 256  # elements


def unique(
    bits: np.ndarray, code: Code, wanted: Wanted, lowest: int, shift: int, slots: int
) -> Found | None:
    """Return None unless every key is `lowest + (slot << shift)` for a slot in `range(slots)`."""
    n, index = len(bits), index_type(len(bits))
    tally = np.dtype(index if wanted.counts else np.uint8)
    parts = min(parts_for(n), max(1, 8 * n // (slots * tally.itemsize)))
    tables = np.zeros((parts, slots + 64), tally)  # padded, so threads share no cache line
    missed = np.zeros(1, bool)
    _mark(parts, bits, code, lowest, shift, slots, wanted.counts, tables, missed)
    if missed[0]:
        return None

    parts = parts_for(tables.size)
    firsts = np.zeros(parts + 1, np.int64)
    _merge(parts, tables, firsts[1:])
    size = firsts.cumsum(out=firsts)[-1]
    values, counts = np.empty(size, bits.dtype), np.empty(size * wanted.counts, np.int64)
    ranks = np.empty(tables.shape[1], index)
    _number(parts, tables[0], firsts, code, lowest, shift, ranks, values, counts)
    del tables

    inverse = memory.empty((n * wanted.inverse,), torch.int64)
    if wanted.inverse:
        _look_up(parts_for(n), bits, code, lowest, shift, ranks, inverse)
    return values, inverse, counts


@kernel
def _mark(
    parts: int, bits: In, code: Code, lowest: int, shift: int, slots: int, count: bool,
    tables: Out, missed: Out,
) -> None:  # fmt: skip
    """Mark or count each key's slot, in one table for each part. Stop at a key that has none."""
    for part in prange(parts):
        start, stop = share(len(bits), part, parts)
        table, low_bits = tables[part], ~(-1 << shift)
        for i in range(start, stop):
            prefetch(bits, i + AHEAD)
            key = encode(load(bits, i), code)
            slot = digit(key, lowest, shift)
            if np.uint64(slot) >= np.uint64(slots) or (key ^ lowest) & low_bits:
                missed[0] = True
                break
            store(table, slot, load(table, slot) + 1 if count else 1)


@kernel
def _merge(parts: int, tables: Out, sizes: Out) -> None:
    """Fold all tables into the first, and count the slots in use in each part of it."""
    slots = tables.shape[1]
    for part in prange(parts):
        start, stop = share(slots, part, parts)
        for other in range(1, len(tables)):
            for slot in range(start, stop):
                a, b = load(tables, slot), load(tables, other * slots + slot)
                store(tables, slot, a | b if tables.itemsize == 1 else a + b)
        used = 0
        for slot in range(start, stop):
            used += load(tables, slot) != 0
        sizes[part] = used


@kernel
def _number(
    parts: int, table: In, firsts: In, code: Code, lowest: int, shift: int,
    ranks: Out, values: Out, counts: Out,
) -> None:  # fmt: skip
    """Number the slots in use, and write their values and counts."""
    for part in prange(parts):
        slot, _ = share(len(table), part, parts)
        rank, last = firsts[part], firsts[part + 1]
        while rank < last:  # with no branch on the table: the next used slot overwrites a free one
            key = int64(np.uint64(lowest) + (np.uint64(slot) << np.uint64(shift)))
            store(ranks, slot, rank)
            store(values, rank, decode(key, code))
            if len(counts):
                store(counts, rank, load(table, slot))
            rank += load(table, slot) != 0
            slot += 1


@kernel
def _look_up(
    parts: int, bits: In, code: Code, lowest: int, shift: int, ranks: In, inverse: Out
) -> None:
    for part in prange(parts):
        start, stop = share(len(bits), part, parts)
        for i in range(start, stop):
            prefetch(bits, i + AHEAD)
            store(inverse, i, load(ranks, digit(encode(load(bits, i), code), lowest, shift)))
