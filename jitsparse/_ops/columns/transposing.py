"""The Numba kernel that sorts the entries of a matrix by column, and its three uses."""

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.structure import Csr, CsrIn, CsrOut
from jitsparse._ops.structure.checks import arrays_fit, is_canonical_row, raise_invalid
from jitsparse._ops.structure.rearranging import result_index_dtype
from jitsparse._ops.unique.cpu import distinct_bits
from jitsparse._ops.unique.keys import CODES, Wanted
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import kernel
from jitsparse._runtime.dtypes import DTYPES, as_words, index_dtype
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.simd import load, move, store

#: The `indptr` and the indices of a transpose, and the number of each of its entries in the source.
Structure = tuple[Tensor, Tensor, Tensor]

_WITH_INVERSE = Wanted(inverse=True, counts=False)


def transpose(matrix: Csr) -> Csr:
    """Return the transpose of a matrix that should be canonical."""
    n_rows, n_columns = matrix.shape
    dtype = torch.promote_types(result_index_dtype(matrix), index_dtype(matrix.nnz, n_rows))
    indptr = memory.empty((n_columns + 1,), dtype)
    rows = memory.empty((matrix.nnz,), dtype)
    values = memory.empty((matrix.nnz,), matrix.values.dtype)
    source = matrix.indptr, matrix.indices, as_words(to_numpy(matrix.values)), n_columns
    must_be_canonical = True
    if not _transpose(source, must_be_canonical, (indptr, rows, as_words(values))):
        matrix.raise_invalid()
    return Csr(to_torch(indptr), to_torch(rows), to_torch(values), n_rows)


def transposed_structure(indptr: Tensor, indices: Tensor, n_columns: int) -> Structure:
    """Transpose the structure of a matrix whose rows may be unsorted."""
    structure = _transpose_entry_numbers(indptr, indices, n_columns)
    if structure is None:
        raise_invalid(indptr, indices, (indptr.numel() - 1, n_columns), trusted=True)
    return structure


def group_entries(indptr: Tensor, indices: Tensor, n_columns: int) -> tuple[Tensor, Structure]:
    """Return the distinct columns, and the transposed structure of the matrix of only those."""
    columns, ranks, _ = distinct_bits(indices, CODES[indices.dtype], _WITH_INVERSE)
    is_in_range = len(columns) == 0 or (columns[0] >= 0 and columns[-1] < n_columns)
    structure = _transpose_entry_numbers(indptr, ranks, len(columns)) if is_in_range else None
    if structure is None:
        raise_invalid(indptr, indices, (indptr.numel() - 1, n_columns), trusted=False)
    return to_torch(columns.astype(np.int64)), structure


def _transpose_entry_numbers(
    indptr: Tensor, indices: Tensor | np.ndarray, n_columns: int
) -> Structure | None:
    """Transpose the matrix whose values number its entries. Return None if it is broken."""
    nnz = indices.shape[0]
    dtype = index_dtype(nnz, indptr.numel())
    column_indptr = memory.empty((n_columns + 1,), dtype)
    rows = memory.empty((nnz,), dtype)
    order = memory.empty((nnz,), dtype)
    source = indptr, indices, np.arange(nnz, dtype=DTYPES[dtype]), n_columns
    must_be_canonical = False
    if not _transpose(source, must_be_canonical, (column_indptr, rows, order)):
        return None
    return to_torch(column_indptr), to_torch(rows), to_torch(order)


@kernel
def _transpose(matrix: CsrIn, must_be_canonical: bool, out: CsrOut) -> bool:
    """Write the transpose of `matrix` into `out`, by a counting sort. Tell whether it was sound."""
    indptr, indices, values, n_columns = matrix
    cursors, out_rows, out_values = out
    n_rows = len(indptr) - 1
    if not arrays_fit(indptr, indices, values, n_rows):
        return False
    if must_be_canonical:
        for row in range(n_rows):
            if not is_canonical_row(indices, indptr[row], indptr[row + 1], n_columns):
                return False

    # Count each column's entries, and add the counts up to where each column ends.
    for column in range(n_columns + 1):
        store(cursors, column, 0)
    for entry in range(len(indices)):
        column = load(indices, entry)
        if not 0 <= column < n_columns:
            return False
        store(cursors, column, load(cursors, column) + 1)
    for column in range(n_columns):
        store(cursors, column + 1, load(cursors, column + 1) + load(cursors, column))

    # Fill each column from its end, which leaves each cursor at its start.
    for row in range(n_rows - 1, -1, -1):
        for entry in range(indptr[row + 1] - 1, indptr[row] - 1, -1):
            column = load(indices, entry)
            place = load(cursors, column) - 1
            store(cursors, column, place)
            store(out_rows, place, row)
            move(values, entry, out_values, place, 1)
    return True
