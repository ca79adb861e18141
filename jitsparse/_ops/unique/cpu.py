"""Choosing a method for `unique` on the CPU. All of them give the same result."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from jitsparse._ops.unique import bitmap, counting, hashing, ordered, sorting
from jitsparse._ops.unique.keys import CODES, Code, Found, Wanted, encode
from jitsparse._ops.unique.sample import take_sample
from jitsparse._runtime.cpu import In, Out, kernel, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import DTYPES, SIGNED, view_as
from jitsparse._runtime.interop import from_numpy, resolve_neg_conj, to_numpy, to_torch
from jitsparse._runtime.simd import load, store

SMALL = 1 << 15  # elements; below this, a look at the data costs more than it saves
SLOTS_PER_ELEMENT = 4  # the most that a counting table may have
BITS_PER_ELEMENT, MOST_BITS = 256, 9 << 20  # the same for a bitmap


def distinct(flat: Tensor, wanted: Wanted) -> tuple[Tensor, Any, Any]:
    """Return a vector's distinct values, NaNs merged, and its inverse and counts or None."""
    dtype = flat.dtype
    bits = view_as(
        resolve_neg_conj(flat) if dtype.is_floating_point else flat, SIGNED[dtype.itemsize]
    )
    if bits.numel() < SMALL:
        values, inverse, counts = sorting.unique_small(bits, CODES[dtype], wanted)
    else:
        values, inverse, counts = _unique(to_numpy(bits), CODES[dtype], wanted)
    return (
        to_torch(values.view(DTYPES[dtype])),
        to_torch(inverse) if wanted.inverse else None,
        to_torch(counts) if wanted.counts else None,
    )


def first_positions(inverse: Tensor, size: int) -> Tensor:
    """Return where each of `size` ranks first occurs."""
    out = np.empty(size, np.int64)
    _first_positions(inverse, out)
    return to_torch(out)


def _unique(bits: np.ndarray, code: Code, wanted: Wanted, may_hash: bool = True) -> Found:
    n = len(bits)
    if n < SMALL:
        return sorting.unique_small(from_numpy(bits), code, wanted)
    sample = take_sample(bits, code)
    for grid in _small_grids(parts_for(n), bits, code, sample.keys):
        method = counting if grid[2] <= SLOTS_PER_ELEMENT * n else bitmap
        if found := method.unique(bits, code, wanted, *grid):
            return found
    if sample.direction and (found := ordered.unique(bits, code, wanted, sample.direction)):
        return found

    def sort(survivors: np.ndarray, wanted: Wanted) -> Found:
        return _unique(survivors, code, wanted, may_hash=False)

    if may_hash and (buckets := hashing.buckets_for(sample, n)):
        return hashing.unique(bits, wanted, buckets, sort)
    if n < 2 * SMALL:
        return sorting.unique_small(from_numpy(bits), code, wanted)
    return sorting.unique(bits, code, wanted, sample.keys)


def _small_grids(
    parts: int, bits: np.ndarray, code: Code, sample: np.ndarray
) -> Iterator[tuple[int, int, int]]:
    """Yield the grids worth counting on: a guess, then the exact one, which costs a pass."""
    most_slots = max(SLOTS_PER_ELEMENT * len(bits), min(BITS_PER_ELEMENT * len(bits), MOST_BITS))
    lowest, shift, slots = _grid(1, sample, (0, 0, 0))
    if slots > most_slots:
        return
    # The sample's range with a margin usually holds all keys. It must stay within int64.
    margin = slots // 64 + 16
    below = min(margin, (lowest + 2**63) >> shift)
    above = min(slots + margin, ((2**63 - 1 - lowest) >> shift) + 1, most_slots - below)
    yield lowest - (below << shift), shift, below + above
    lowest, shift, slots = _grid(parts, bits, code)
    if slots <= most_slots:
        yield lowest, shift, slots


def _grid(parts: int, bits: np.ndarray, code: Code) -> tuple[int, int, int]:
    """Return the lowest key, how many low bits all keys share, and the slots that they span."""
    found = np.empty((3, parts), np.int64)
    _survey(parts, bits, code, found)
    lows, highs, masks = found.tolist()
    shift = min(((mask & -mask).bit_length() - 1 for mask in masks if mask), default=0)
    return min(lows), shift, ((max(highs) - min(lows)) >> shift) + 1


@parallel
def _survey(part: int, parts: int, bits: In, code: Code, found: Out) -> None:
    """Write each part's lowest key, its highest, and the bits that differ from the first key's."""
    start, stop = part_range(len(bits), part, parts)
    lowest = highest = first = encode(bits[0], code)
    varying = 0
    for i in range(start, stop):
        key = encode(load(bits, i), code)
        lowest, highest, varying = min(lowest, key), max(highest, key), varying | key ^ first
    found[0, part], found[1, part], found[2, part] = lowest, highest, varying


@kernel
def _first_positions(inverse: In, out: Out) -> None:
    for i in range(len(inverse) - 1, -1, -1):
        store(out, load(inverse, i), i)
