"""`unique` for few keys over a wide range: hash tables drop the repeats before the sort."""

from collections.abc import Callable

import numpy as np
import torch
from numba import int64, prange

from jitsparse._ops.unique.keys import Found, Wanted
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, kernel, parts_for, share
from jitsparse._runtime.interop import index_type
from jitsparse._runtime.simd import load, prefetch, store

AHEAD = 24


def unique(
    bits: np.ndarray, wanted: Wanted, table_bits: int, sort: Callable[[np.ndarray], Found]
) -> Found | None:
    """Return None, after linear work, if the keys are too many or collide too often."""
    n, parts, size = len(bits), parts_for(len(bits)), 1 << table_bits
    # The first element marks free slots, and has the extra slot at the end to itself.
    tables = np.full((parts, size + 1), bits[0])
    tallies = np.zeros((parts, (size + 1) * wanted.counts), np.int64)
    inverse, failed = memory.empty((n * wanted.inverse,), torch.int64), np.zeros(1, bool)
    _insert(parts, bits, table_bits, tables, tallies, inverse, failed)
    if failed[0]:
        return None

    used = tables != bits[0]
    used[:, size] = True
    slots = np.flatnonzero(used)
    values, survivors, _ = sort(tables.take(slots))
    counts = np.zeros(len(values) * wanted.counts, np.int64)
    if wanted.counts:
        np.add.at(counts, survivors, tallies.take(slots))
    if wanted.inverse:
        ranks = np.empty(tables.shape, index_type(n))
        ranks.put(slots, survivors)
        _renumber(parts, ranks, inverse)
    return values, inverse, counts


@helper
def _home(element: int, table_bits: int) -> int:
    mixed = np.uint64(element) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
    return int64(mixed >> np.uint64(64 - table_bits))


@helper
def _insert_run(
    bits: np.ndarray, start: int, stop: int, table_bits: int,
    table: np.ndarray, tally: np.ndarray, inverse: np.ndarray,
) -> bool:  # fmt: skip
    free, size = bits[0], 1 << table_bits
    room, patience = size // 2, size + 2 * (stop - start)
    for i in range(start, stop):
        prefetch(table, _home(load(bits, min(i + AHEAD, stop - 1)), table_bits))
        element = load(bits, i)
        slot = size if element == free else _home(element, table_bits)
        while load(table, slot) != element:
            if load(table, slot) == free:
                store(table, slot, element)
                room -= 1
            else:
                slot = (slot + 1) & (size - 1)
                patience -= 1
            if room < 0 or patience < 0:
                return False
        if len(tally):
            store(tally, slot, load(tally, slot) + 1)
        if len(inverse):
            store(inverse, i, slot)
    return True


@kernel
def _insert(
    parts: int, bits: In, table_bits: int, tables: Out, tallies: Out, inverse: Out, failed: Out
) -> None:
    """Put each part's elements in its own table, and note their slots in `inverse`."""
    for part in prange(parts):
        start, stop = share(len(bits), part, parts)
        if not _insert_run(bits, start, stop, table_bits, tables[part], tallies[part], inverse):
            failed[0] = True


@kernel
def _renumber(parts: int, ranks: In, inverse: Out) -> None:
    for part in prange(parts):
        start, stop = share(len(inverse), part, parts)
        table = ranks[part]
        for i in range(start, stop):
            store(inverse, i, load(table, load(inverse, i)))
