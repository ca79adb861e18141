"""Choosing a method for `unique` on the CPU. All of them give the same result."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.unique import bitmap, counting, hashing, ordered, sorting
from jitsparse._ops.unique.keys import CODES, Code, Distinct, Grid, Wanted, encode
from jitsparse._ops.unique.sample import take_sample
from jitsparse._runtime.cpu import In, Out, kernel, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import DTYPES, SIGNED, view_as
from jitsparse._runtime.interop import from_numpy, resolve_neg_conj, to_numpy, to_torch
from jitsparse._runtime.simd import load, store

SMALL = 1 << 15  # elements; below this, a look at the data costs more than it saves
SLOTS_PER_ELEMENT = 4  # the most that a counting table may have
BITS_PER_ELEMENT = 256  # the most that a bitmap may have
MOST_BITS = 9 << 20  # in a bitmap, so that it stays in the cache


def distinct(flat: Tensor, wanted: Wanted) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return a vector's distinct values, NaNs merged, and its inverse and counts if wanted."""
    dtype = flat.dtype
    if dtype.is_floating_point:
        flat = resolve_neg_conj(flat)
    bits = view_as(flat, SIGNED[dtype.itemsize])
    values, inverse, counts = distinct_bits(bits, CODES[dtype], wanted)
    return (
        to_torch(values.view(DTYPES[dtype])),
        to_torch(inverse) if wanted.inverse else None,
        to_torch(counts) if wanted.counts else None,
    )


def distinct_bits(bits: Tensor, code: Code, wanted: Wanted, *, may_hash: bool = True) -> Distinct:
    """Do `distinct` on the bits of the elements, by the method that a sample of them suggests."""
    n = bits.numel()
    if n < SMALL:
        return sorting.unique_small(bits, code, wanted)
    array = to_numpy(bits.contiguous())
    sample = take_sample(array, code)
    for grid in _small_grids(array, code, sample.keys):
        method = counting if grid.n_slots <= SLOTS_PER_ELEMENT * n else bitmap
        if result := method.unique(array, code, wanted, grid):
            return result
    if sample.direction and (result := ordered.unique(array, code, wanted, sample.direction)):
        return result

    def sort(survivors: np.ndarray, wanted: Wanted) -> Distinct:
        return distinct_bits(from_numpy(survivors), code, wanted, may_hash=False)

    if may_hash and (n_buckets := hashing.buckets_for(sample, n)):
        return hashing.unique(array, wanted, n_buckets, sort)
    if n < 2 * SMALL:
        return sorting.unique_small(bits, code, wanted)
    return sorting.unique(array, code, wanted, sample.keys)


def first_positions(inverse: Tensor, size: int) -> Tensor:
    """Return where each of `size` ranks first occurs."""
    out = np.empty(size, np.int64)
    _first_positions(inverse, out)
    return to_torch(out)


def _small_grids(bits: np.ndarray, code: Code, sample: np.ndarray) -> Iterator[Grid]:
    """Yield the grids worth counting on: a guess, then the exact one, which costs a pass."""
    n = len(bits)
    most_slots = max(SLOTS_PER_ELEMENT * n, min(BITS_PER_ELEMENT * n, MOST_BITS))
    lowest, shift, n_slots = _exact_grid(1, sample, CODES[torch.int64])
    if n_slots > most_slots:
        return
    # The sample's range with a margin usually holds all keys. It must stay within int64.
    margin = n_slots // 64 + 16
    below = min(margin, (lowest + 2**63) >> shift)
    above = min(n_slots + margin, ((2**63 - 1 - lowest) >> shift) + 1, most_slots - below)
    yield Grid(lowest - (below << shift), shift, below + above)

    grid = _exact_grid(parts_for(n), bits, code)
    if grid.n_slots <= most_slots:
        yield grid


def _exact_grid(parts: int, bits: np.ndarray, code: Code) -> Grid:
    """Return the smallest grid on which all keys lie. It skips the low bits that they share."""
    summaries = np.empty((parts, 3), np.int64)
    _summarise(parts, bits, code, summaries)
    lowest = int(summaries[:, 0].min())
    highest = int(summaries[:, 1].max())
    varying_bits = int(np.bitwise_or.reduce(summaries[:, 2]))
    lowest_varying_bit = varying_bits & -varying_bits
    shift = max(lowest_varying_bit.bit_length() - 1, 0)
    return Grid(lowest, shift, ((highest - lowest) >> shift) + 1)


@parallel
def _summarise(part: int, parts: int, bits: In, code: Code, summaries: Out) -> None:
    """Write each part's lowest key, its highest, and the bits that differ from the first key's."""
    lowest = highest = first_key = encode(bits[0], code)
    varying_bits = 0
    for i in range(*part_range(len(bits), part, parts)):
        key = encode(load(bits, i), code)
        lowest = min(lowest, key)
        highest = max(highest, key)
        varying_bits |= key ^ first_key
    summaries[part, 0] = lowest
    summaries[part, 1] = highest
    summaries[part, 2] = varying_bits


@kernel
def _first_positions(inverse: In, out: Out) -> None:
    """Write each position at its rank, from the last to the first, so that the first stays."""
    for i in range(len(inverse) - 1, -1, -1):
        store(out, load(inverse, i), i)
