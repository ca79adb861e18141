"""Numba kernels that turn counts into offsets."""

from numba import int64

from jitsparse._runtime.cpu import Out, kernel
from jitsparse._runtime.simd import load, store


@kernel
def sum_lengths(indptr: Out) -> int:
    """Finish an `indptr` that holds each row's length at `row + 1`. Return their total."""
    nnz = indptr[0] = 0
    for row in range(1, len(indptr)):
        nnz += load(indptr, row)
        store(indptr, row, nnz)
    return nnz


@kernel
def counts_to_cursors(counts: Out, indptr: Out) -> None:
    """Do the middle step of a counting sort whose parts have each counted their own keys.

    `counts[part, key]` becomes the place of that part's first entry with the key, and `indptr[key]`
    the place of the first of all.
    """
    parts, n_keys = counts.shape
    place = 0
    for key in range(n_keys):
        store(indptr, key, place)
        for part in range(parts):
            count = int64(load(counts, part * n_keys + key))
            store(counts, part * n_keys + key, place)
            place += count
    store(indptr, n_keys, place)
