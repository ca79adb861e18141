"""The Numba kernels that sort the entries of a matrix by column, and their three uses."""

import numpy as np
import torch
from numba import int64
from torch import Tensor

from jitsparse._ops.structure import Csr, RawCsrIn, RawCsrOut
from jitsparse._ops.structure.checks import (
    are_canonical_rows,
    arrays_fit,
    is_outside,
    raise_invalid,
)
from jitsparse._ops.structure.counting import counts_to_cursors
from jitsparse._ops.structure.rearranging import result_index_dtype
from jitsparse._ops.unique.cpu import distinct_bits
from jitsparse._ops.unique.keys import CODES, Wanted
from jitsparse._runtime import memory
from jitsparse._runtime.backends import CPU
from jitsparse._runtime.cpu import Out, parallel, part_rows, parts_for
from jitsparse._runtime.dtypes import DTYPES, index_dtype
from jitsparse._runtime.interop import to_torch
from jitsparse._runtime.simd import load, move, prefetch, store

#: The `indptr` and the indices of a transpose, and the number of each of its entries in the source.
Structure = tuple[Tensor, Tensor, Tensor]

ENTRIES_PER_COUNTER = 4  # the fewest that pay for one more thread's counters
#: The same within the cache, where threads would be slowed most by writing into the same lines.
CACHED_ENTRIES_PER_COUNTER = 32
AHEAD = 16  # entries by which their places in the transpose are prefetched

_WITH_INVERSE = Wanted(inverse=True, counts=False)


def transpose(matrix: Csr) -> Csr:
    """Return the transpose of a matrix that should be canonical."""
    fits_int32 = index_dtype(matrix.nnz, matrix.shape[0]) is torch.int32
    index = result_index_dtype(matrix) if fits_int32 else torch.int64
    transposed = _transposed(matrix, index, must_be_canonical=True)
    if transposed is None:
        matrix.raise_invalid()
    return transposed


def transposed_structure(indptr: Tensor, indices: Tensor, n_columns: int) -> Structure:
    """Transpose the structure of a matrix whose rows may be unsorted."""
    structure = _transpose_entry_numbers(indptr, indices, n_columns)
    if structure is None:
        raise_invalid(indptr, indices, (indptr.numel() - 1, n_columns), trusted=True)
    return structure


def group_entries(indptr: Tensor, indices: Tensor, n_columns: int) -> tuple[Tensor, Structure]:
    """Return the distinct columns, and the transposed structure of the matrix of only those."""
    columns, ranks = rank_columns(indptr, indices, n_columns)
    return to_torch(columns), transposed_structure(indptr, ranks, len(columns))


def rank_columns(indptr: Tensor, indices: Tensor, n_columns: int) -> tuple[np.ndarray, Tensor]:
    """Return the distinct columns as int64, and for each entry the rank of its own among them."""
    columns, ranks, _ = distinct_bits(indices, CODES[indices.dtype], _WITH_INVERSE)
    if len(columns) and not 0 <= columns.item(0) <= columns.item(-1) < n_columns:
        raise_invalid(indptr, indices, (indptr.numel() - 1, n_columns), trusted=False)
    return columns.astype(np.int64), to_torch(ranks)


def _transpose_entry_numbers(indptr: Tensor, indices: Tensor, n_columns: int) -> Structure | None:
    """Transpose the matrix whose values number its entries. Return None if it is broken."""
    index = index_dtype(indices.numel(), indptr.numel())
    numbers = torch.arange(indices.numel(), dtype=index, device=CPU)
    matrix = Csr(indptr, indices, numbers, n_columns)
    transposed = _transposed(matrix, index, must_be_canonical=False)
    return None if transposed is None else transposed[:3]


def _transposed(matrix: Csr, index: torch.dtype, *, must_be_canonical: bool) -> Csr | None:
    """Return the transpose, by a counting sort, or None if the matrix is broken."""
    nnz, n_columns = matrix.nnz, matrix.n_columns
    is_cached = matrix.indices.nbytes + matrix.values.nbytes <= memory.CACHED
    least_share = CACHED_ENTRIES_PER_COUNTER if is_cached else ENTRIES_PER_COUNTER
    most_parts = nnz // max(least_share * n_columns, 1)
    parts = max(min(parts_for(2 * nnz), most_parts), 1)
    cursors = np.zeros((parts, n_columns), DTYPES[index])
    if not _count_columns(parts, matrix, must_be_canonical, cursors):
        return None
    indptr = memory.new_tensor((n_columns + 1,), index)
    counts_to_cursors(cursors, indptr)
    rows = memory.new_tensor((nnz,), index)
    values = memory.new_tensor((nnz,), matrix.values.dtype)
    _distribute(parts, matrix, cursors, (indptr, rows, values))
    return Csr(indptr, rows, values, matrix.indptr.numel() - 1)


@parallel
def _count_columns(
    part: int, parts: int, matrix: RawCsrIn, must_be_canonical: bool, counts: Out
) -> bool:
    """Count this part's entries of each column, in its row of `counts`. Tell if they are sound."""
    indptr, indices, values, n_columns = matrix
    if not arrays_fit(indptr, indices, values, len(indptr) - 1):
        return False
    first_row, stop_row = part_rows(indptr, part, parts)
    part_counts = counts[part]
    for entry in range(load(indptr, first_row), load(indptr, stop_row)):
        column = load(indices, entry)
        if is_outside(column, n_columns):
            return False
        store(part_counts, column, load(part_counts, column) + 1)
    if must_be_canonical:
        return are_canonical_rows(indptr, indices, first_row, stop_row, n_columns)
    return True


@parallel
def _distribute(part: int, parts: int, matrix: RawCsrIn, cursors: Out, out: RawCsrOut) -> None:
    """Move each entry to its column. `cursors[part, column]` is where this part's next one goes."""
    indptr, indices, values, _ = matrix
    _, out_rows, out_values = out
    part_cursors = cursors[part]
    first_row, stop_row = part_rows(indptr, part, parts)
    last_entry = load(indptr, stop_row) - 1
    for row in range(first_row, stop_row):
        for entry in range(load(indptr, row), load(indptr, row + 1)):
            later_place = load(part_cursors, load(indices, min(entry + AHEAD, last_entry)))
            prefetch(out_rows, later_place)
            prefetch(out_values, later_place)
            column = load(indices, entry)
            place = int64(load(part_cursors, column))
            store(part_cursors, column, place + 1)
            store(out_rows, place, row)
            move(values, entry, out_values, place, 1)
