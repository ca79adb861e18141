"""`unique` for any keys: partition them into buckets that fit in the cache, then sort each.

No position travels with a key. The partition is stable, so replaying it finds each element's
place in its bucket again, and the inverse is written in order instead of scattered.
"""

import numpy as np
import torch
from numba import int64

from jitsparse._ops.unique.keys import Code, Found, Wanted, decode, digit, encode
from jitsparse._ops.unique.radix import integers_needed, rank_run, workspace
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import (
    In,
    Out,
    helper,
    kernel,
    parallel,
    part_range,
    part_rows,
    parts_for,
)
from jitsparse._runtime.dtypes import DTYPES, SIGNED, index_dtype
from jitsparse._runtime.simd import load, prefetch, select, store

BUCKET = 1 << 12  # keys, if that needs no more than `MOST_BUCKETS`
MOST_BUCKETS = 1 << 11
BIN_BITS = 16
SPARE = 16  # empty buckets at the end, which keep the counters of threads in lines of their own

#: The keys are clamped to `[lowest, highest]` and cut into bins of `1 << shift` values.
Bins = tuple[int, int, int]

_NOT_WANTED = np.empty(0, np.int64)


def unique_small(bits: torch.Tensor, code: Code, wanted: Wanted) -> Found:
    """Sort all keys as one bucket, in one kernel call."""
    n = bits.numel()
    values = np.empty(n, DTYPES[bits.dtype])
    inverse = np.empty(n, np.int64) if wanted.inverse else _NOT_WANTED
    counts = np.empty(n, np.int64) if wanted.counts else _NOT_WANTED
    size = _sort_whole(bits, code, values, inverse, counts)
    return values[:size], inverse, counts[:size]


def unique(bits: np.ndarray, code: Code, wanted: Wanted, sample: np.ndarray) -> Found:
    """`sample` holds some of the keys, ascending. It balances the buckets."""
    n, parts, index = len(bits), parts_for(len(bits)), index_dtype(len(bits))
    splitters, bins, bucket_of = _plan(sample, min(n // BUCKET + 1, MOST_BUCKETS))
    buckets = memory.empty((n,), torch.uint16)
    sizes = np.zeros((parts, len(splitters) + SPARE), np.int64)
    _classify(parts, bits, code, splitters, bins, bucket_of, buckets, sizes)
    bounds = np.concatenate([[0], sizes.sum(0).cumsum()])
    cursors = bounds[:-1] + sizes.cumsum(0) - sizes
    keys = memory.empty((n,), SIGNED[bits.itemsize])
    _partition(parts, bits, code, buckets, cursors.copy(), keys)

    ranks, runs = (memory.empty((n * wish,), index) for wish in wanted)
    firsts = np.zeros_like(bounds)
    largest = int(sizes.sum(0).max())
    _sort_buckets(parts, bounds, keys, ranks, runs, firsts[1:], *workspace(parts, largest, keys))
    size = int(firsts.cumsum(out=firsts)[-1])
    values = memory.empty((size,), SIGNED[bits.itemsize])
    counts = memory.empty((size * wanted.counts,), torch.int64)
    _collect(parts, bounds, firsts, code, keys, runs, values, counts)

    if not wanted.inverse:
        return values, np.empty(0, np.int64), counts
    inverse = keys if keys.itemsize == 8 else memory.empty((n,), torch.int64)
    _replay(parts, buckets, cursors, firsts, ranks, inverse)
    return values, inverse, counts


def _plan(sample: np.ndarray, count: int) -> tuple[np.ndarray, Bins, np.ndarray]:
    """Return the keys at which about `count` buckets start, and the bucket of each of many bins.

    Looking up a key's bin is faster than searching the splitters, but rounds them to the bins. If
    that would merge too many buckets, as heavy tails do, there are no bins.
    """
    trim = len(sample) // (4 * count + 256)  # outliers would stretch the bins
    lowest, highest = int(sample[trim]), int(sample[-1 - trim])
    shift = max((highest - lowest).bit_length() - min(BIN_BITS, count.bit_length() + 6), 0)
    splitters = np.unique(sample[np.arange(count) * len(sample) // count].clip(lowest, highest))
    opening = (splitters - lowest).view(np.uint64) >> np.uint64(shift)
    crowding = np.bincount(opening.astype(np.int64), minlength=((highest - lowest) >> shift) + 1)
    if crowding.max() > count // 32 + 1:
        return splitters, (0, 0, 0), np.empty(0, np.uint16)
    return splitters, (lowest, highest, shift), (crowding > 0).cumsum(dtype=np.uint16) - 1


@helper
def _bucket(key: int, splitters: np.ndarray, bins: Bins, bucket_of: np.ndarray) -> int:
    if len(bucket_of):
        lowest, highest, shift = bins
        return int64(load(bucket_of, digit(min(max(key, lowest), highest), lowest, shift)))
    bucket, size = 0, len(splitters)
    while size > 1:
        half = size >> 1
        bucket += select(load(splitters, bucket + half) <= key, half, 0)
        size -= half
    return int64(bucket)


_integers_needed = helper(integers_needed)


@kernel
def _sort_whole(bits: In, code: Code, values: Out, inverse: Out, counts: Out) -> int:
    """Write the distinct values of fewer than 2**31 elements, and return how many there are."""
    spare_keys = np.empty(len(bits), bits.dtype)
    integers = np.empty(_integers_needed(len(bits)), np.int32)
    for i in range(len(bits)):
        store(values, i, encode(load(bits, i), code))
    size = rank_run(values, inverse, counts, spare_keys, integers)
    for i in range(size):
        store(values, i, decode(load(values, i), code))
    return size


@parallel
def _classify(
    part: int, parts: int, bits: In, code: Code, splitters: In, bins: Bins, bucket_of: In,
    buckets: Out, sizes: Out,
) -> None:  # fmt: skip
    """Write each element's bucket, and how many elements each part has for each bucket."""
    start, stop = part_range(len(bits), part, parts)
    mine = sizes[part]
    for i in range(start, stop):
        bucket = _bucket(encode(load(bits, i), code), splitters, bins, bucket_of)
        store(buckets, i, bucket)
        store(mine, bucket, load(mine, bucket) + 1)


@parallel
def _partition(
    part: int, parts: int, bits: In, code: Code, buckets: In, cursors: Out, keys: Out
) -> None:
    start, stop = part_range(len(bits), part, parts)
    mine = cursors[part]
    for i in range(start, stop):
        key, bucket = encode(load(bits, i), code), load(buckets, i)
        at = load(mine, bucket)
        store(mine, bucket, at + 1)
        prefetch(keys, at + 16)
        store(keys, at, key)


@parallel
def _sort_buckets(
    part: int,
    parts: int,
    bounds: In,
    keys: Out,
    ranks: Out,
    runs: Out,
    sizes: Out,
    spare: Out,
    integers: Out,
) -> None:
    """Apply `rank_run` to each bucket, and write its number of distinct keys."""
    first, last = part_rows(bounds, part, parts)
    for bucket in range(first, last):
        a, b = bounds[bucket], bounds[bucket + 1]
        sizes[bucket] = rank_run(keys[a:b], ranks[a:b], runs[a:b], spare[part], integers[part])


@parallel
def _collect(
    part: int,
    parts: int,
    bounds: In,
    firsts: In,
    code: Code,
    keys: In,
    runs: In,
    values: Out,
    counts: Out,
) -> None:
    """Join the fronts of the buckets."""
    first, last = part_rows(firsts, part, parts)
    for bucket in range(first, last):
        gap = bounds[bucket] - firsts[bucket]
        for rank in range(firsts[bucket], firsts[bucket + 1]):
            store(values, rank, decode(load(keys, rank + gap), code))
            if len(counts):
                store(counts, rank, load(runs, rank + gap))


@parallel
def _replay(
    part: int, parts: int, buckets: In, cursors: Out, firsts: In, ranks: In, inverse: Out
) -> None:
    start, stop = part_range(len(buckets), part, parts)
    mine = cursors[part]
    for i in range(start, stop):
        bucket = load(buckets, i)
        at = load(mine, bucket)
        store(mine, bucket, at + 1)
        prefetch(ranks, at + 16)
        store(inverse, i, load(firsts, bucket) + load(ranks, at))
