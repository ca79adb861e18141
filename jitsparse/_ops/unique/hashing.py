"""`unique` for keys that repeat over a wide range: hash tables drop repeats before the sort.

A key has one bucket, which is searched by a single vector comparison. If that is full, the element
spills, and goes to the sort as it is. So no input can make the tables fail or slow down, and they
also serve where a few frequent keys stand among many rare ones.
"""

from collections.abc import Callable

import numpy as np
import torch

from jitsparse._ops.unique.counting import look_up
from jitsparse._ops.unique.keys import CODES, Found, Wanted, scramble
from jitsparse._ops.unique.sample import Sample
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, allocating_helper, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import DTYPES, SIGNED, index_dtype
from jitsparse._runtime.simd import load, matches, prefetch, select, store, trailing_zeros

WAYS, LOAD = 8, 4  # the slots of a bucket, and the keys that it should get
BLOCK = 32  # elements whose buckets are fetched while the block before is inserted
AHEAD = 512  # elements
REPEATS = 8  # of the average key within one thread's part, for hashing to pay
MOST_KEYS = 1 << 21  # a larger table misses the cache more than a sort does


def buckets_for(sample: Sample, n: int) -> int:
    """Return the number of buckets for an input of `n` elements, or 0 if hashing will not pay."""
    most = min(n // (REPEATS * parts_for(n)), MOST_KEYS)
    mostly_repeats = 2 * sample.repeats.once < len(sample.keys)
    if sample.repeats.keys > most and not mostly_repeats:
        return 0
    return min(sample.repeats.keys, most) // LOAD + 64


def unique(
    bits: np.ndarray, wanted: Wanted, buckets: int, sort: Callable[[np.ndarray, Wanted], Found]
) -> Found:
    """Number each element by a slot, sort the keys in the slots, and renumber."""
    n, parts, size = len(bits), parts_for(len(bits)), (buckets + 1) * WAYS
    # Each part's table, then room for all to spill. The first element's key marks free slots, and
    # has the last bucket of each table to itself.
    slots = memory.cache_aligned((parts * size + n,), SIGNED[bits.itemsize])
    tallies = np.zeros(parts * size * wanted.counts, np.int64)
    inverse, spills = memory.empty((n * wanted.inverse,), torch.int64), np.empty((parts, 2), int)
    _insert(parts, bits, buckets, slots, tallies, inverse, spills)

    used = slots[: parts * size] != bits[0]
    used[size - WAYS :: size] = True
    held = np.flatnonzero(used)
    places = np.concatenate([held, *(np.arange(*spill) for spill in spills)])
    values, ranks, counts = sort(slots.take(places), Wanted(any(wanted), wanted.counts))
    if wanted.counts:
        np.add.at(counts, ranks[: len(held)], tallies.take(held) - 1)
    if wanted.inverse:
        by_slot = np.ndarray(slots.shape, DTYPES[index_dtype(n)], _reusable(slots, index_dtype(n)))
        by_slot[places] = ranks
        look_up(parts, inverse, CODES[torch.int64], 0, 0, by_slot, inverse)
    return values, inverse, counts


def _reusable(slots: np.ndarray, index: torch.dtype) -> np.ndarray:
    """Return memory for one `index` a slot: that of the slots themselves, if it is enough."""
    return slots if slots.itemsize >= index.itemsize else memory.empty(slots.shape, index)


@allocating_helper
def _insert_run(
    bits: np.ndarray, start: int, stop: int, buckets: int, table: int, spill: int,
    slots: np.ndarray, tallies: np.ndarray, inverse: np.ndarray,
) -> int:  # fmt: skip
    """Fill the table at `slots[table]`, spill from `slots[spill]` on, and return that end."""
    free, homes = bits[0], np.empty(2 * BLOCK, np.int64)
    for slot in range(table, table + (buckets + 1) * WAYS):
        store(slots, slot, free)
    for first in range(start - BLOCK, stop, BLOCK):
        now = (first - start) & BLOCK
        for k in range(min(BLOCK, stop - first - BLOCK)):
            element = load(bits, first + BLOCK + k)
            bucket = buckets if element == free else scramble(element, buckets)
            store(homes, (now ^ BLOCK) + k, table + bucket * WAYS)
        for i in range(max(first, start), min(first + BLOCK, stop)):
            prefetch(slots, load(homes, (now ^ BLOCK) + i - first))
            prefetch(bits, i + AHEAD)
            element, home = load(bits, i), load(homes, now + i - first)
            found = matches(slots, home, element, WAYS)
            slot = home + trailing_zeros(found)
            if not found:
                found = matches(slots, home, free, WAYS)
                slot = select(found != 0, home + trailing_zeros(found), spill)
                spill += not found
                store(slots, slot, element)
            if slot < len(tallies):
                store(tallies, slot, load(tallies, slot) + 1)
            if len(inverse):
                store(inverse, i, slot)
    return spill


@parallel
def _insert(
    part: int,
    parts: int,
    bits: In,
    buckets: int,
    slots: Out,
    tallies: Out,
    inverse: Out,
    spills: Out,
) -> None:
    """Give each element a slot, noted in `inverse`. Write the bounds of each part's spill."""
    size = (buckets + 1) * WAYS
    start, stop = part_range(len(bits), part, parts)
    table, spill = part * size, parts * size + start
    end = _insert_run(bits, start, stop, buckets, table, spill, slots, tallies, inverse)
    spills[part, 0], spills[part, 1] = spill, end
