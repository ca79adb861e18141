"""`unique` by a table with one slot for each key of a small range."""

import numpy as np
import torch
from numba import int64, uint64

from jitsparse._ops.unique.keys import Code, Found, Wanted, decode, digit, encode
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import SIGNED, index_dtype
from jitsparse._runtime.simd import load, prefetch, store

BLOCK, AHEAD = 64, 256  # elements


def unique(
    bits: np.ndarray, code: Code, wanted: Wanted, lowest: int, shift: int, slots: int
) -> Found | None:
    """Return None unless every key is `lowest + (slot << shift)` for a slot in `range(slots)`."""
    n, index = len(bits), index_dtype(len(bits))
    tally = index if wanted.counts else torch.uint8
    parts = min(parts_for(n), max(1, 8 * n // (slots * tally.itemsize)))
    tables = memory.empty((parts, slots + 64), tally)  # padded, so threads share no cache line
    missed = np.zeros(1, bool)
    _mark(parts, bits, code, lowest, shift, slots, wanted.counts, tables, missed)
    if missed[0]:
        return None

    parts = parts_for(tables.size)
    firsts = np.zeros(parts + 1, np.int64)
    _merge(parts, tables, firsts[1:])
    size = int(firsts.cumsum(out=firsts)[-1])
    values = memory.empty((size,), SIGNED[bits.itemsize])
    counts = memory.empty((size * wanted.counts,), torch.int64)
    ranks = memory.empty(tables.shape[1:], index)
    _number(parts, tables[0], firsts, code, lowest, shift, ranks, values, counts)
    del tables

    inverse = memory.empty((n * wanted.inverse,), torch.int64)
    if wanted.inverse:
        look_up(parts_for(n), bits, code, lowest, shift, ranks, inverse)
    return values, inverse, counts


@helper
def _find_slots(
    bits: np.ndarray, first: int, count: int, code: Code, lowest: int, shift: int, slots: int,
    found: np.ndarray,
) -> bool:  # fmt: skip
    """Write the slots of a block of keys, in a loop that vectorises. Tell whether all have one."""
    for k in range(0, BLOCK, 8):
        prefetch(bits, first + AHEAD + k)
    highest, differing = uint64(0), 0
    for k in range(count):
        key = encode(load(bits, first + k), code)
        slot = digit(key, lowest, shift)
        highest, differing = max(highest, uint64(slot)), differing | key ^ lowest
        store(found, k, slot)
    return highest < uint64(slots) and not differing & ~(-1 << shift)


@parallel
def _mark(
    part: int, parts: int, bits: In, code: Code, lowest: int, shift: int, slots: int, count: bool,
    tables: Out, missed: Out,
) -> None:  # fmt: skip
    """Mark or count each key's slot, in one table for each part. Stop at a key that has none."""
    start, stop = part_range(len(bits), part, parts)
    table, found = tables[part], np.empty(BLOCK, np.int64)
    for slot in range(len(table)):
        store(table, slot, 0)
    for first in range(start, stop, BLOCK):
        size = min(BLOCK, stop - first)
        if not _find_slots(bits, first, size, code, lowest, shift, slots, found):
            missed[0] = True
            break
        for k in range(size):
            slot = load(found, k)
            store(table, slot, load(table, slot) + 1 if count else 1)


@parallel
def _merge(part: int, parts: int, tables: Out, sizes: Out) -> None:
    """Fold all tables into the first, and count the slots in use in each part of it."""
    slots = tables.shape[1]
    start, stop = part_range(slots, part, parts)
    for other in range(1, len(tables)):
        for slot in range(start, stop):
            a, b = load(tables, slot), load(tables, other * slots + slot)
            store(tables, slot, a | b if tables.itemsize == 1 else a + b)
    used = 0
    for slot in range(start, stop):
        used += load(tables, slot) != 0
    sizes[part] = used


@parallel
def _number(
    part: int, parts: int, table: In, firsts: In, code: Code, lowest: int, shift: int, ranks: Out,
    values: Out, counts: Out,
) -> None:  # fmt: skip
    """Number the slots in use, and write their values and counts."""
    slot, _ = part_range(len(table), part, parts)
    rank, last = firsts[part], firsts[part + 1]
    while rank < last:  # with no branch on the table: the next used slot overwrites a free one
        key = int64(np.uint64(lowest) + (np.uint64(slot) << np.uint64(shift)))
        store(ranks, slot, rank)
        store(values, rank, decode(key, code))
        if len(counts):
            store(counts, rank, load(table, slot))
        rank += load(table, slot) != 0
        slot += 1


@parallel
def look_up(
    part: int, parts: int, bits: In, code: Code, lowest: int, shift: int, ranks: In, inverse: Out
) -> None:
    """Write the rank of each key's slot. `inverse` may be `bits` itself."""
    start, stop = part_range(len(bits), part, parts)
    rest = stop - (stop - start) % 8
    for first in range(start, rest, 8):
        prefetch(bits, first + AHEAD), prefetch(inverse, first + AHEAD)
        for k in range(8):
            slot = digit(encode(load(bits, first + k), code), lowest, shift)
            store(inverse, first + k, load(ranks, slot))
    for i in range(rest, stop):
        store(inverse, i, load(ranks, digit(encode(load(bits, i), code), lowest, shift)))
