"""`unique` for keys that repeat over a wide range: hash tables drop repeats before the sort.

A key has one bucket, which is searched by a single vector comparison. If that is full, the element
spills, and goes to the sort as it is. So no input can make the tables fail or slow down, and they
also serve where a few frequent keys stand among many rare ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from jitsparse._ops.unique.counting import look_up
from jitsparse._ops.unique.keys import CODES, Distinct, Grid, Wanted, scramble
from jitsparse._ops.unique.sample import Sample
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import DTYPES, SIGNED, index_dtype
from jitsparse._runtime.simd import load, matches, prefetch, select, store, trailing_zeros

WAYS = 8  # the slots of a bucket
KEYS_PER_BUCKET = 4  # on average
BLOCK = 32  # elements whose buckets are fetched while the block before is inserted
AHEAD = 512  # elements by which the input is prefetched
REPEATS = 8  # of the average key within one thread's part, for hashing to pay
MOST_KEYS = 1 << 21  # a larger table misses the cache more than a sort does


class _Tables(NamedTuple):
    """A hash table for each part.

    The first element's key marks free slots, so it has the last bucket of each table to itself.
    """

    n_buckets: int  # in each table, without that last one
    slots: Out  # all tables, and then room for every element to spill
    tallies: Out  # for each slot of a table, how often its key occurs; empty if that is not wanted
    spills: Out  # for each part, the bounds of the slots into which it has spilled


def buckets_for(sample: Sample, n: int) -> int:
    """Return the number of buckets for an input of `n` elements, or 0 if hashing will not pay."""
    most_keys = min(n // (REPEATS * parts_for(n)), MOST_KEYS)
    mostly_repeats = 2 * sample.repeats.once < len(sample.keys)
    if sample.repeats.estimated_keys > most_keys and not mostly_repeats:
        return 0
    return min(sample.repeats.estimated_keys, most_keys) // KEYS_PER_BUCKET + 64


def unique(
    bits: np.ndarray, wanted: Wanted, n_buckets: int, sort: Callable[[np.ndarray, Wanted], Distinct]
) -> Distinct:
    """Number each element by a slot, `sort` the keys in the slots, and renumber."""
    n = len(bits)
    parts = parts_for(n)
    table_size = (n_buckets + 1) * WAYS
    slots = memory.cache_aligned((parts * table_size + n,), SIGNED[bits.itemsize])
    tallies = np.zeros(parts * table_size if wanted.counts else 0, np.int64)
    spills = np.empty((parts, 2), np.int64)
    inverse = memory.empty((n if wanted.inverse else 0,), torch.int64)
    _insert(parts, bits, _Tables(n_buckets, slots, tallies, spills), inverse)

    is_used = slots[: parts * table_size] != bits[0]
    is_used[table_size - WAYS :: table_size] = True  # the first element's own slots
    table_slots = np.flatnonzero(is_used)
    used_slots = np.concatenate([table_slots, *(np.arange(start, stop) for start, stop in spills)])
    needs_ranks = wanted.inverse or wanted.counts
    values, ranks, counts = sort(slots.take(used_slots), Wanted(needs_ranks, wanted.counts))

    if wanted.counts:  # the sort has counted each slot once
        np.add.at(counts, ranks[: len(table_slots)], tallies.take(table_slots) - 1)
    if wanted.inverse:
        rank_of_slot = _index_array_over(slots, index_dtype(n))
        rank_of_slot[used_slots] = ranks
        look_up(parts, inverse, CODES[torch.int64], Grid(0, 0, len(slots)), rank_of_slot, inverse)
    return Distinct(values, inverse, counts)


def _index_array_over(slots: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """Return an array of one index a slot, in the slots' own memory if that is enough."""
    if slots.itemsize < dtype.itemsize:
        return memory.empty(slots.shape, dtype)
    return np.ndarray(slots.shape, DTYPES[dtype], slots)


@parallel
def _insert(part: int, parts: int, bits: In, tables: _Tables, inverse: Out) -> None:
    """Give each element a slot in this part's table or spill, and note that slot in `inverse`."""
    n_buckets, slots, tallies, spills = tables
    table_size = (n_buckets + 1) * WAYS
    table = part * table_size
    free = bits[0]
    for slot in range(table, table + table_size):
        store(slots, slot, free)

    start, stop = part_range(len(bits), part, parts)
    spill = spills[part, 0] = parts * table_size + start
    homes = np.empty(2 * BLOCK, np.int64)  # the buckets of two blocks, which take turns
    for first in range(start - BLOCK, stop, BLOCK):
        this_block = (first - start) & BLOCK
        next_block = this_block ^ BLOCK
        for k in range(min(BLOCK, stop - first - BLOCK)):
            element = load(bits, first + BLOCK + k)
            bucket = n_buckets if element == free else scramble(element, n_buckets)
            store(homes, next_block + k, table + bucket * WAYS)

        for i in range(max(first, start), min(first + BLOCK, stop)):
            prefetch(slots, load(homes, next_block + i - first))
            prefetch(bits, i + AHEAD)
            element = load(bits, i)
            home = load(homes, this_block + i - first)
            hits = matches(slots, home, element, WAYS)
            slot = home + trailing_zeros(hits)
            if not hits:
                free_ways = matches(slots, home, free, WAYS)
                slot = select(free_ways != 0, home + trailing_zeros(free_ways), spill)
                spill += free_ways == 0
                store(slots, slot, element)
            if slot < len(tallies):
                store(tallies, slot, load(tallies, slot) + 1)
            if len(inverse):
                store(inverse, i, slot)
    spills[part, 1] = spill
