"""`unique` by a table with one slot for each key of a small range."""

from typing import NamedTuple

import numpy as np
import torch
from numba import int64, uint64

from jitsparse._ops.unique.keys import Code, Distinct, Grid, Wanted, decode, digit, encode
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import SIGNED, index_dtype
from jitsparse._runtime.simd import load, prefetch, store

BLOCK = 64  # elements whose slots are found in one loop
AHEAD = 256  # elements by which the input is prefetched


class _Numbering(NamedTuple):
    """The rank of each slot that is in use, and the value and the count of each rank."""

    ranks: Out
    values: Out
    counts: Out


def unique(bits: np.ndarray, code: Code, wanted: Wanted, grid: Grid) -> Distinct | None:
    """Return None unless every key lies on the grid."""
    n = len(bits)
    index = index_dtype(n)
    tally_dtype = index if wanted.counts else torch.uint8
    most_tables = 8 * n // (grid.n_slots * tally_dtype.itemsize)
    n_tables = min(parts_for(n), max(most_tables, 1))
    tables = memory.empty((n_tables, grid.n_slots + 64), tally_dtype)  # so none shares a cache line
    if not _mark(n_tables, bits, code, grid, tables):
        return None

    parts = parts_for(tables.size)
    first_ranks = np.zeros(parts + 1, np.int64)
    _merge(parts, tables, first_ranks[1:])
    size = int(first_ranks.cumsum(out=first_ranks)[-1])
    values = memory.empty((size,), SIGNED[bits.itemsize])
    counts = memory.empty((size if wanted.counts else 0,), torch.int64)
    ranks = memory.empty(tables.shape[1:], index)
    _number(parts, tables[0], first_ranks, code, grid, _Numbering(ranks, values, counts))
    del tables

    inverse = memory.empty((n if wanted.inverse else 0,), torch.int64)
    if wanted.inverse:
        look_up(parts_for(n), bits, code, grid, ranks, inverse)
    return Distinct(values, inverse, counts)


@helper
def _find_slots(
    bits: np.ndarray, first: int, count: int, code: Code, grid: Grid, slots: np.ndarray
) -> bool:
    """Write the slots of a block of keys, in a loop that vectorises. Tell whether all have one."""
    lowest, shift, n_slots = grid
    for k in range(0, BLOCK, 8):
        prefetch(bits, first + AHEAD + k)
    highest_slot = uint64(0)
    varying_bits = 0
    for k in range(count):
        key = encode(load(bits, first + k), code)
        slot = digit(key, lowest, shift)
        highest_slot = max(highest_slot, uint64(slot))
        varying_bits |= key ^ lowest
        store(slots, k, slot)
    between_slots = ~(-1 << shift)
    return highest_slot < uint64(n_slots) and varying_bits & between_slots == 0


@parallel
def _mark(part: int, parts: int, bits: In, code: Code, grid: Grid, tables: Out) -> bool:
    """Count this part's keys in its row of `tables`, or if those are bytes, only flag them.

    Tell whether all keys lie on the grid.
    """
    table = tables[part]
    is_counting = tables.itemsize > 1
    slots = np.empty(BLOCK, np.int64)
    for slot in range(len(table)):
        store(table, slot, 0)
    start, stop = part_range(len(bits), part, parts)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        if not _find_slots(bits, first, count, code, grid, slots):
            return False
        for k in range(count):
            slot = load(slots, k)
            store(table, slot, load(table, slot) + 1 if is_counting else 1)
    return True


@parallel
def _merge(part: int, parts: int, tables: Out, n_used: Out) -> None:
    """Fold all tables into the first, and count the slots in use in each part of it."""
    n_slots = tables.shape[1]
    is_counting = tables.itemsize > 1
    start, stop = part_range(n_slots, part, parts)
    for other in range(1, len(tables)):
        for slot in range(start, stop):
            total, tally = load(tables, slot), load(tables, other * n_slots + slot)
            store(tables, slot, total + tally if is_counting else total | tally)
    count = 0
    for slot in range(start, stop):
        count += load(tables, slot) != 0
    n_used[part] = count


@parallel
def _number(
    part: int, parts: int, table: In, first_ranks: In, code: Code, grid: Grid, out: _Numbering
) -> None:
    """Number the slots that are in use, in each part of `table` from its first rank on."""
    lowest, shift, _ = grid
    ranks, values, counts = out
    slot, _ = part_range(len(table), part, parts)
    rank, stop_rank = first_ranks[part], first_ranks[part + 1]
    while rank < stop_rank:  # with no branch on the table: the next used slot overwrites a free one
        key = int64(uint64(lowest) + (uint64(slot) << uint64(shift)))
        store(ranks, slot, rank)
        store(values, rank, decode(key, code))
        if len(counts):
            store(counts, rank, load(table, slot))
        rank += load(table, slot) != 0
        slot += 1


@parallel
def look_up(
    part: int, parts: int, bits: In, code: Code, grid: Grid, ranks: In, inverse: Out
) -> None:
    """Write the rank of each key's slot. `inverse` may be `bits` itself."""
    lowest, shift, _ = grid
    start, stop = part_range(len(bits), part, parts)
    whole_lines_end = stop - (stop - start) % 8
    for first in range(start, whole_lines_end, 8):
        prefetch(bits, first + AHEAD)
        prefetch(inverse, first + AHEAD)
        for k in range(8):
            slot = digit(encode(load(bits, first + k), code), lowest, shift)
            store(inverse, first + k, load(ranks, slot))
    for i in range(whole_lines_end, stop):
        slot = digit(encode(load(bits, i), code), lowest, shift)
        store(inverse, i, load(ranks, slot))
