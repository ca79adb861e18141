"""Taking any library's sparse matrix apart for a product, without sorting or copying it."""

from typing import Any

import torch
from torch import Tensor

from jitsparse._compat.saved_tensors import values_as_given
from jitsparse._compat.torch_private import coo_indices, coo_values
from jitsparse._csr.building import as_index, as_values
from jitsparse._csr.convert import as_csr, check_layout, compressed_arrays
from jitsparse._csr.matrix import arrays_of
from jitsparse._ops import structure
from jitsparse._ops.matmul import Operand
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import check_ends, check_range
from jitsparse._runtime.arguments import ValueAndRuntimeError
from jitsparse._runtime.cuda import check_sortable


def split(sparse: Any) -> Operand:
    """Return the arrays of a torch, SciPy or CuPy matrix. Gradients flow to a tensor's values."""
    if len(sparse.shape) != 2:
        raise ValueAndRuntimeError(f"sparse must be a matrix; got shape {tuple(sparse.shape)}")
    shape = int(sparse.shape[0]), int(sparse.shape[1])
    if isinstance(sparse, Tensor):
        check_layout(sparse)
        if sparse.layout is torch.sparse_coo:
            return Operand(_split_coo(sparse, shape), transposed=False, trusted=False)
        by_column = sparse.layout is torch.sparse_csc
    elif sparse.format in ("csr", "csc"):
        by_column = sparse.format == "csc"
    else:
        return Operand(arrays_of(as_csr(sparse)), transposed=False, trusted=True)
    indptr, indices, values = compressed_arrays(sparse)
    if getattr(values, "requires_grad", False):
        original = values_as_given(sparse)
        values = values if original is None else original
    n_rows, n_columns = shape[::-1] if by_column else shape
    indptr, indices = as_index(indptr, "indptr"), as_index(indices, "indices")
    if len(indptr) != n_rows + 1:
        check_ends(indptr, n_rows, len(indices))
    arrays = Csr(indptr, indices, as_values(values, indices), n_columns)
    return Operand(arrays, transposed=by_column, trusted=False)


def _split_coo(sparse: Tensor, shape: tuple[int, int]) -> Csr:
    if sparse.requires_grad and not sparse.is_coalesced():  # torch differentiates no others
        for index, size, axis in zip(coo_indices(sparse), shape, ("row", "column"), strict=True):
            check_range(index, size, axis)
        sparse = sparse.coalesce()
    rows, columns = coo_indices(sparse).contiguous()
    values = sparse.values() if sparse.is_coalesced() else coo_values(sparse)
    first_and_last = rows[:: max(len(rows) - 1, 1)]
    is_unsorted = (rows[1:] < rows[:-1]).any()
    is_out_of_range = ((first_and_last < 0) | (first_and_last >= shape[0])).any()
    if is_unsorted | is_out_of_range:  # one wait on a GPU
        check_range(rows, shape[0], "row")
        check_sortable(rows)
        rows, order = rows.sort(stable=True)
        columns, values = columns[order], values[order]
    return Csr(structure.rows_to_indptr(rows, shape[0]), columns, values, shape[1])
