"""Taking any library's sparse matrix apart into its arrays."""

import sys
from typing import Any

import torch
from torch import Tensor

from jitsparse._compat.saved_tensors import values_as_given
from jitsparse._compat.torch_private import coo_indices, coo_values
from jitsparse._csr import building
from jitsparse._csr.base import MatrixBase
from jitsparse._csr.building import as_index, as_values
from jitsparse._ops import structure
from jitsparse._ops.matmul import Operand
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import check_compressed, check_ends, check_range
from jitsparse._runtime.arguments import ValueAndRuntimeError
from jitsparse._runtime.cuda import check_sortable
from jitsparse._runtime.tracing import uncompiled


def is_sparse(source: object) -> bool:
    """Tell whether `source` is a sparse matrix of any library that `as_csr` takes."""
    if isinstance(source, MatrixBase):
        return True
    if isinstance(source, Tensor):
        return source.layout is not torch.strided
    return hasattr(source, "tocsr") and _is_scipy_like(source)


def _is_scipy_like(source: object) -> bool:
    modules = map(sys.modules.get, ("scipy.sparse", "cupyx.scipy.sparse"))
    return any(module is not None and module.issparse(source) for module in modules)


def as_matrix_if_sparse(operand: Any, like: MatrixBase) -> Any:
    """Return another library's sparse matrix as a `CSRMatrix`, and anything else as it is."""
    if isinstance(operand, MatrixBase) or not is_sparse(operand):
        return operand
    return like._like(foreign_arrays(operand))


@uncompiled  # Dynamo can follow neither a sparse tensor nor the arrays that view it
def foreign_arrays(sparse: Any) -> Csr:
    """Return the canonical arrays of a torch, SciPy or CuPy matrix. Gradients flow back."""
    return canonical_arrays(split(sparse))


def canonical_arrays(operand: Operand) -> Csr:
    """Return a product's operand by row, with repeats summed, so that entries can be counted."""
    arrays, transposed, trusted = operand
    if trusted:
        return arrays
    shape = arrays.shape[::-1] if transposed else arrays.shape
    indptr, indices, values, _ = arrays
    matrix, _ = building.from_compressed(indptr, indices, values, shape, by_column=transposed)
    return matrix


def from_scipy(source: Any, shape: tuple[int, int]) -> tuple[Csr, bool]:
    """Return the canonical arrays of a SciPy or CuPy matrix, and whether they are read-only."""
    if source.format in ("csr", "csc"):
        indptr, indices, values = compressed_arrays(source)
        by_column = source.format == "csc"
        return building.from_compressed(indptr, indices, values, shape, by_column=by_column)
    if source.format == "coo":
        return building.from_coordinates(source.row, source.col, source.data, shape, "sum"), False
    if source.format == "bsr":  # SciPy trusts the block indices
        height, width = source.blocksize
        indptr, indices = as_index(source.indptr, "indptr"), as_index(source.indices, "indices")
        blocks = indices[: len(source.data)]
        check_compressed(indptr, blocks, (shape[0] // height, shape[1] // width))
    return from_scipy(source.tocsr(), shape)


def split(sparse: Any) -> Operand:
    """Return the arrays of a torch, SciPy or CuPy matrix, without sorting or copying them.

    Gradients flow to a tensor's values.
    """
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
        arrays, _ = from_scipy(sparse, shape)
        return Operand(arrays, transposed=False, trusted=True)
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


def compressed_arrays(source: Any) -> tuple[Any, Any, Any]:
    """Return the `indptr`, indices and values of any library's CSR or CSC matrix."""
    if not isinstance(source, Tensor):
        return source.indptr, source.indices, source.data
    if source.layout is torch.sparse_csr:
        return source.crow_indices(), source.col_indices(), source.values()
    return source.ccol_indices(), source.row_indices(), source.values()


def check_layout(source: Tensor) -> None:
    """Raise unless a sparse tensor is COO, CSR or CSC, with one number per entry."""
    if source.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        raise TypeError(f"a sparse tensor must be COO, CSR or CSC; got {source.layout}")
    if source.dense_dim():
        raise ValueError("a sparse tensor must have no dense dimensions; got a hybrid one")
