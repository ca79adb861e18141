"""`A[rows]` of one matrix that fits in the cache.

The tables of `SparseChunks`, and prefetching, would take longer than the copying does.
"""

import numpy as np
import torch
from numba import int64

from jitsparse._ops.rows.cpu import copy_row
from jitsparse._ops.structure import Csr, RawCsrIn, RawCsrOut
from jitsparse._ops.structure.checks import check_one_value_each, has_ends_within
from jitsparse._ops.structure.rearranging import result_index_dtype
from jitsparse._runtime import memory
from jitsparse._runtime.addresses import pointer_into
from jitsparse._runtime.cpu import ROW_WORK, In, Out, kernel, parallel, part_rows, parts_for
from jitsparse._runtime.dtypes import index_dtype
from jitsparse._runtime.simd import load, store


def serves(matrix: Csr, n_rows: int) -> bool:
    """Tell whether a matrix fits in the cache, and `n_rows` of its rows in 32-bit offsets."""
    indptr, indices, values, n_columns = matrix
    fits_cache = indptr.nbytes + indices.nbytes + values.nbytes <= memory.CACHED
    most_entries = n_rows * min(n_columns, indices.numel())
    return fits_cache and index_dtype(most_entries, n_rows) is torch.int32


def take_rows(matrix: Csr, rows: np.ndarray) -> Csr:
    """Return the matrix of some checked rows."""
    check_one_value_each(matrix.indices, matrix.values)
    index = result_index_dtype(matrix)
    indptr = memory.new_tensor((len(rows) + 1,), index)
    nnz = _measure(matrix, rows, indptr)
    if nnz < 0:
        matrix.raise_invalid()
    indices = memory.new_tensor((nnz,), index)
    values = memory.new_tensor((nnz,), matrix.values.dtype)
    if not _copy(
        parts_for(2 * (nnz + ROW_WORK * len(rows))), matrix, rows, (indptr, indices, values)
    ):
        matrix.raise_invalid()
    return Csr(indptr, indices, values, matrix.n_columns)


@kernel
def _measure(matrix: RawCsrIn, rows: In, out_indptr: Out) -> int:
    """Write the `indptr` of `rows`. Return the number of their entries, or -1 on a fault."""
    indptr, indices, _, n_columns = matrix
    nnz = out_indptr[0] = 0
    for i in range(len(rows)):
        start, stop = int64(load(indptr, load(rows, i))), int64(load(indptr, load(rows, i) + 1))
        if not 0 <= start <= stop <= len(indices) or stop - start > n_columns:
            return -1
        nnz += stop - start
        store(out_indptr, i + 1, nnz)
    return nnz


@parallel
def _copy(part: int, parts: int, matrix: RawCsrIn, rows: In, out: RawCsrOut) -> bool:
    """Copy `rows` into `out`, whose `indptr` is filled in. Tell whether they are canonical."""
    indptr, indices, values, n_columns = matrix
    out_indptr, out_indices, out_values = out
    first, stop = part_rows(out_indptr, part, parts)
    for i in range(first, stop):
        start, offset = int64(load(indptr, load(rows, i))), int64(load(out_indptr, i))
        length = load(out_indptr, i + 1) - offset
        room = min(len(indices) - start - 1, load(out_indptr, stop) - offset)
        source = pointer_into(indices, start), pointer_into(values, start)
        target = pointer_into(out_indices, offset), pointer_into(out_values, offset)
        if not copy_row(source, target, length, room, source):
            return False
        if not has_ends_within(indices, start, start + length, n_columns):
            return False
    return True
