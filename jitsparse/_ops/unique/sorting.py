"""`unique` for any keys: partition them into buckets that fit in the cache, then sort each.

No position travels with a key. The partition is stable, so replaying it finds each element's
place in its bucket again, and the inverse is written in order instead of scattered.
"""

from typing import NamedTuple

import numpy as np
import torch
from numba import int64

from jitsparse._ops.unique.keys import Code, Distinct, Wanted, decode, digit, encode
from jitsparse._ops.unique.radix import integers_needed, rank_run
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import (
    In,
    Out,
    helper,
    kernel,
    locate,
    parallel,
    part_range,
    part_rows,
    parts_for,
)
from jitsparse._runtime.dtypes import DTYPES, SIGNED, index_dtype
from jitsparse._runtime.memory import LINE
from jitsparse._runtime.simd import load, prefetch, store

BUCKET = 1 << 12  # keys, if that needs no more than `MOST_BUCKETS`
MOST_BUCKETS = 1 << 11
BIN_BITS = 16
SPARE = 16  # empty buckets at the end, which keep the counters of threads in lines of their own

_NOT_WANTED = np.empty(0, np.int64)


class _Splitting(NamedTuple):
    """How a key's bucket is found.

    The key is clamped to `[lowest, highest]`, and its *bin* of `1 << shift` values is looked up in
    `bucket_of_bin`. If that is empty, the `splitters` are searched.
    """

    splitters: In  # the key at which each bucket starts
    lowest: int
    highest: int
    shift: int
    bucket_of_bin: In


class _Buckets(NamedTuple):
    """The partitioned keys. Sorting leaves each bucket's distinct keys and counts at its front."""

    bounds: In
    keys: Out
    ranks: Out  # of each key within its bucket, or empty
    counts: Out  # or empty


def unique_small(bits: torch.Tensor, code: Code, wanted: Wanted) -> Distinct:
    """Sort all keys as one bucket, in one kernel call."""
    n = bits.numel()
    values = np.empty(n, DTYPES[bits.dtype])
    inverse = np.empty(n, np.int64) if wanted.inverse else _NOT_WANTED
    counts = np.empty(n, np.int64) if wanted.counts else _NOT_WANTED
    size = _sort_whole(bits, code, values, inverse, counts)
    return Distinct(values[:size], inverse, counts[:size])


def unique(bits: np.ndarray, code: Code, wanted: Wanted, sample: np.ndarray) -> Distinct:
    """`sample` holds some of the keys, ascending. It balances the buckets."""
    n = len(bits)
    parts = parts_for(n)
    key_dtype = SIGNED[bits.itemsize]

    splitting = _plan_splitting(sample, min(n // BUCKET + 1, MOST_BUCKETS))
    bucket_numbers = memory.empty((n,), torch.uint16)
    part_sizes = np.zeros((parts, len(splitting.splitters) + SPARE), np.int64)
    _classify(parts, bits, code, splitting, bucket_numbers, part_sizes)
    sizes = part_sizes.sum(0)
    bounds = np.append(0, sizes.cumsum())
    cursors = bounds[:-1] + part_sizes.cumsum(0) - part_sizes
    keys = memory.empty((n,), key_dtype)
    _partition(parts, bits, code, bucket_numbers, cursors.copy(), keys)

    ranks = memory.empty((n if wanted.inverse else 0,), index_dtype(n))
    bucket_counts = memory.empty((n if wanted.counts else 0,), index_dtype(n))
    buckets = _Buckets(bounds, keys, ranks, bucket_counts)
    largest = int(sizes.max())
    spare_keys = memory.empty((parts, largest + LINE), key_dtype)
    integers = memory.empty((parts, integers_needed(largest) + LINE), index_dtype(largest))
    first_ranks = np.zeros_like(bounds)
    _sort_buckets(parts, buckets, spare_keys, integers, first_ranks[1:])
    del spare_keys, integers

    size = int(first_ranks.cumsum(out=first_ranks)[-1])
    values = memory.empty((size,), key_dtype)
    counts = memory.empty((size if wanted.counts else 0,), torch.int64)
    _collect(parts, buckets, first_ranks, code, values, counts)
    if not wanted.inverse:
        return Distinct(values, _NOT_WANTED, counts)
    inverse = keys if keys.itemsize == 8 else memory.empty((n,), torch.int64)
    _replay(parts, bucket_numbers, cursors, first_ranks, ranks, inverse)
    return Distinct(values, inverse, counts)


def _plan_splitting(sample: np.ndarray, n_buckets: int) -> _Splitting:
    """Cut the range of the keys into about `n_buckets` that hold as many of the sample's.

    Looking up a key's bin is faster than searching the splitters, but rounds them to the bins. If
    that would merge too many buckets, as heavy tails do, there are no bins.
    """
    n_outliers = len(sample) // (4 * n_buckets + 256)  # they would stretch the bins
    lowest, highest = int(sample[n_outliers]), int(sample[-1 - n_outliers])
    bin_bits = min(BIN_BITS, n_buckets.bit_length() + 6)
    shift = max((highest - lowest).bit_length() - bin_bits, 0)
    quantiles = sample[np.arange(n_buckets) * len(sample) // n_buckets]
    splitters = np.unique(quantiles.clip(lowest, highest))

    n_bins = ((highest - lowest) >> shift) + 1
    splitter_bins = (splitters - lowest).view(np.uint64) >> np.uint64(shift)
    splitters_per_bin = np.bincount(splitter_bins.astype(np.int64), minlength=n_bins)
    if splitters_per_bin.max() > n_buckets // 32 + 1:
        bucket_of_bin = np.empty(0, np.uint16)
    else:
        bucket_of_bin = (splitters_per_bin > 0).cumsum(dtype=np.uint16) - 1
    return _Splitting(splitters, lowest, highest, shift, bucket_of_bin)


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
    part: int, parts: int, bits: In, code: Code, splitting: _Splitting, buckets: Out, sizes: Out
) -> None:
    """Write each element's bucket, and count each bucket's elements in this part's `sizes`."""
    splitters, lowest, highest, shift, bucket_of_bin = splitting
    part_sizes = sizes[part]
    for i in range(*part_range(len(bits), part, parts)):
        key = encode(load(bits, i), code)
        if len(bucket_of_bin):
            clamped = min(max(key, lowest), highest)
            bucket = int64(load(bucket_of_bin, digit(clamped, lowest, shift)))
        else:
            bucket = locate(splitters, key)
        store(buckets, i, bucket)
        store(part_sizes, bucket, load(part_sizes, bucket) + 1)


@parallel
def _partition(
    part: int, parts: int, bits: In, code: Code, buckets: In, cursors: Out, keys: Out
) -> None:
    """Write each key into its bucket. This part's next one goes to `cursors[part, bucket]`."""
    part_cursors = cursors[part]
    for i in range(*part_range(len(bits), part, parts)):
        key = encode(load(bits, i), code)
        bucket = load(buckets, i)
        place = load(part_cursors, bucket)
        store(part_cursors, bucket, place + 1)
        prefetch(keys, place + 16)
        store(keys, place, key)


@parallel
def _sort_buckets(
    part: int, parts: int, buckets: _Buckets, spare_keys: Out, integers: Out, n_distinct: Out
) -> None:
    """Apply `rank_run` to each bucket, with this part's rows of the scratch memory."""
    bounds, keys, ranks, counts = buckets
    for bucket in range(*part_rows(bounds, part, parts)):
        run = slice(bounds[bucket], bounds[bucket + 1])
        n_distinct[bucket] = rank_run(
            keys[run], ranks[run], counts[run], spare_keys[part], integers[part]
        )


@parallel
def _collect(
    part: int, parts: int, buckets: _Buckets, first_ranks: In, code: Code, values: Out, counts: Out
) -> None:
    """Copy the front of each sorted bucket into `values` and `counts`, from its first rank on."""
    bounds, keys, _, bucket_counts = buckets
    for bucket in range(*part_rows(first_ranks, part, parts)):
        gap = bounds[bucket] - first_ranks[bucket]
        for rank in range(first_ranks[bucket], first_ranks[bucket + 1]):
            store(values, rank, decode(load(keys, rank + gap), code))
            if len(counts):
                store(counts, rank, load(bucket_counts, rank + gap))


@parallel
def _replay(
    part: int, parts: int, buckets: In, cursors: Out, first_ranks: In, ranks: In, inverse: Out
) -> None:
    """Go through `_partition` again, and read each element's rank from where its key went."""
    part_cursors = cursors[part]
    for i in range(*part_range(len(buckets), part, parts)):
        bucket = load(buckets, i)
        place = load(part_cursors, bucket)
        store(part_cursors, bucket, place + 1)
        prefetch(ranks, place + 16)
        store(inverse, i, load(first_ranks, bucket) + load(ranks, place))
