"""Taking any library's sparse matrix apart for a product, without sorting or copying it."""

import contextlib
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitsparse._csr.building import as_index, as_values
from jitsparse._csr.convert import as_csr, check_layout, compressed_arrays
from jitsparse._csr.matrix import arrays_of
from jitsparse._ops import structure
from jitsparse._ops.structure import Csr
from jitsparse._runtime.arguments import ValueAndRuntimeError
from jitsparse._runtime.cuda import check_sortable

LARGEST_DENSE_GRADIENT = 1 << 26  # elements that torch's backward of a constructor may allocate


class Operand(NamedTuple):
    arrays: Csr  # unless trusted, its rows may be unsorted and repeat columns
    transposed: bool  # whether the arrays are those of the transpose
    trusted: bool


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
        values = _as_given(sparse, values)
    n_rows, n_columns = shape[::-1] if by_column else shape
    indptr, indices = as_index(indptr, "indptr"), as_index(indices, "indices")
    if len(indptr) != n_rows + 1:
        structure.check_ends(indptr, n_rows, len(indices))
    arrays = Csr(indptr, indices, as_values(values, indices), n_columns)
    return Operand(arrays, by_column, trusted=False)


def _as_given(sparse: Tensor, values: Tensor) -> Tensor:
    """Return the tensor that `sparse` was built from, so that gradients skip its constructor.

    That constructor's backward allocates rows × columns, and miscounts repeated columns.
    """
    node: Any = sparse.grad_fn
    watched = sparse.retains_grad or sparse._backward_hooks
    if watched or not type(node).__name__.startswith("SparseCompressedTensorBackward"):
        return values
    active = torch._C._autograd._top_saved_tensors_default_hooks(True)  # all that torch 2.8 tells
    if getattr(node._raw_saved_values, "unpack_hook", active) is not None:
        # Under `checkpoint`, asking for a saved tensor runs the whole segment once more.
        if (leaf := getattr(node.next_functions[0][0], "variable", None)) is not None:
            return leaf
        if sparse.numel() <= LARGEST_DENSE_GRADIENT:
            return values
        warnings.warn(
            "a large sparse tensor built inside a checkpoint makes it recompute once more; build "
            "the operand with CSRMatrix.with_values instead",
            stacklevel=2,
        )
    with contextlib.suppress(RuntimeError):  # freed or changed since: torch's backward says so
        return node._saved_values
    return values


def _split_coo(sparse: Tensor, shape: tuple[int, int]) -> Csr:
    if sparse.requires_grad and not sparse.is_coalesced():  # torch differentiates no others
        for index, size, axis in zip(sparse._indices(), shape, ("row", "column"), strict=True):
            structure.check_range(index, size, axis)
        sparse = sparse.coalesce()
    rows, columns = sparse._indices().contiguous()
    values = sparse.values() if sparse.is_coalesced() else sparse._values()
    ends = rows[:: max(len(rows) - 1, 1)]
    if (rows[1:] < rows[:-1]).any() | ((ends < 0) | (ends >= shape[0])).any():  # one wait on a GPU
        structure.check_range(rows, shape[0], "row")
        check_sortable(rows)
        rows, order = rows.sort(stable=True)
        columns, values = columns[order], values[order]
    return Csr(structure.compress(rows, shape[0]), columns, values, shape[1])
