"""Numba kernels that sort the entries of a matrix by column."""

import numpy as np
import torch
from numba import int64
from torch import Tensor

from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import (
    is_canonical_row,
    is_sound_indptr,
    raise_invalid,
    sound_indptr,
)
from jitsparse._ops.structure.rearranging import result_index_dtype
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, kernel
from jitsparse._runtime.dtypes import as_words, index_dtype
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.simd import bit_length, load, move, store
from jitsparse._runtime.sorting import POSITION, WIDEST_DIGIT, sort_items


def transpose(matrix: Csr) -> Csr:
    indptr, (n_rows, n_columns) = (
        sound_indptr(matrix.indptr, matrix.indices),
        matrix.shape,
    )
    index = torch.promote_types(result_index_dtype(matrix), index_dtype(matrix.nnz, n_rows))
    offsets, rows = memory.empty((n_columns + 1,), index), memory.empty((matrix.nnz,), index)
    values, source = memory.empty((matrix.nnz,), matrix.values.dtype), to_numpy(matrix.values)
    if not _transpose(
        indptr, to_numpy(matrix.indices), as_words(source), offsets, rows, as_words(values)
    ):
        matrix.raise_invalid()
    return Csr(to_torch(offsets), to_torch(rows), to_torch(values), n_rows)


@kernel
def _transpose(indptr: In, indices: In, values: In, offsets: Out, rows: Out, out: Out) -> bool:
    """Sort the entries by counting their columns. Tell whether all rows were canonical."""
    n_columns = len(offsets) - 1
    for column in range(n_columns + 1):
        store(offsets, column, 0)
    for row in range(len(indptr) - 1):
        if not is_canonical_row(indices, indptr[row], indptr[row + 1], n_columns):
            return False
        for entry in range(indptr[row], indptr[row + 1]):
            store(offsets, load(indices, entry), load(offsets, load(indices, entry)) + 1)
    for column in range(n_columns):
        store(offsets, column + 1, load(offsets, column + 1) + load(offsets, column))
    for row in range(len(indptr) - 2, -1, -1):  # backwards, which turns each end into a start
        for entry in range(indptr[row], indptr[row + 1]):
            at = load(offsets, load(indices, entry)) - 1
            store(offsets, load(indices, entry), at)
            store(rows, at, row)
            move(values, entry, out, at, 1)
    return True


def group_entries(indptr: Tensor, indices: Tensor, n_columns: int) -> tuple[Tensor, ...]:
    """Return the distinct columns, where each one's entries begin, and their rows and numbers."""
    n_rows, nnz = indptr.numel() - 1, indices.numel()
    index = torch.int64 if indices.dtype is torch.int64 else index_dtype(nnz, n_rows + 1)
    columns = np.empty(min(nnz, n_columns), np.int64)
    offsets = memory.empty((nnz + 1,), index)
    rows = memory.empty((nnz,), index)
    order = memory.empty((nnz,), index)
    items = memory.empty((2 * nnz,), torch.int64)
    count = _group(indptr, indices, n_columns, items, columns, offsets, rows, order)
    if count < 0:
        raise_invalid(indptr, indices, (n_rows, n_columns), trusted=False)
    return (
        to_torch(columns[:count]),
        to_torch(offsets[: count + 1]),
        to_torch(rows),
        to_torch(order),
    )


@kernel
def _group(
    indptr: In,
    indices: In,
    n_columns: int,
    items: Out,
    columns: Out,
    offsets: Out,
    rows: Out,
    order: Out,
) -> int:
    """Sort the entries by column. Return the number of distinct ones, or -1 for a broken matrix.

    `items` is scratch memory, in which each entry's column stands above its number.
    """
    nnz, counts = len(indices), np.empty(1 << WIDEST_DIGIT, np.uint32)
    if not is_sound_indptr(indptr, nnz):
        return -1
    for entry in range(nnz):
        if not 0 <= load(indices, entry) < n_columns:
            return -1
        store(items, entry, int64(load(indices, entry)) << 32 | entry)
    at = sort_items(items, 0, nnz, bit_length(n_columns - 1), counts)
    row_of = nnz - at  # the half of `items` that is now free
    for row in range(len(indptr) - 1):
        for entry in range(load(indptr, row), load(indptr, row + 1)):
            store(items, row_of + entry, row)
    count, previous = 0, -1
    for i in range(nnz):
        column, entry = load(items, at + i) >> 32 & POSITION, load(items, at + i) & POSITION
        if column != previous:
            store(columns, count, column)
            store(offsets, count, i)
            count, previous = count + 1, column
        store(rows, i, load(items, row_of + entry))
        store(order, i, entry)
    store(offsets, count, nnz)
    return count
