"""`select_rows` and `topk`."""

from typing import Literal, overload

import torch
from torch import Tensor

from jitsparse._csr.convert import AnyMatrix, SparseMatrix, as_csr, is_sparse
from jitsparse._csr.lazy import LazyMatrix
from jitsparse._csr.matrix import CSRMatrix, arrays_of, stack_of, unread_arrays_of, wrap_trusted
from jitsparse._ops.picking import top_columns
from jitsparse._ops.rows import Request, gather_batch
from jitsparse._ops.rows.operators import in_layout
from jitsparse._runtime.arguments import ValueAndRuntimeError, as_integer, as_positions
from jitsparse._runtime.dtypes import check_dtype
from jitsparse._runtime.hints import Array, Layout, Positions
from jitsparse._runtime.interop import as_operand
from jitsparse._runtime.tracing import guard_or_false, is_plain, uncompiled


@overload
def select_rows(
    matrix: AnyMatrix,
    rows: Positions,
    *,
    layout: Literal["matrix"],
    dtype: torch.dtype | None = None,
) -> CSRMatrix: ...
@overload
def select_rows(
    matrix: AnyMatrix,
    rows: Positions,
    *,
    layout: Literal["coo", "csr", "dense"] | torch.layout = "coo",
    dtype: torch.dtype | None = None,
) -> Tensor: ...
@overload
def select_rows(
    matrix: AnyMatrix, rows: Positions, *, layout: Layout, dtype: torch.dtype | None = None
) -> CSRMatrix | Tensor: ...
@uncompiled
def select_rows(
    matrix: AnyMatrix, rows: Positions, *, layout: Layout = "coo", dtype: torch.dtype | None = None
) -> CSRMatrix | Tensor:
    """Copy some rows of a sparse matrix into a new batch.

    Parameters
    ----------
    matrix : CSRMatrix or matrix
        Anything that `as_csr` takes. Convert it once yourself to avoid a validation per call.
    rows : list, range, slice, array, tensor or boolean mask
        Row numbers in any order. They may repeat, be negative or be none at all.
    layout : {"coo", "csr", "dense", "matrix"} or torch.layout
        The layout of the result. COO results are coalesced, and ``"matrix"`` is a `CSRMatrix`.
    dtype : torch.dtype, optional
        Convert the values to this type, as `Tensor.to` does.

    Returns
    -------
    Tensor or CSRMatrix
        Of shape ``(len(rows), matrix.shape[1])``, on the matrix's device.

    Examples
    --------
    >>> A = js.as_csr([[1, 0, 2], [0, 0, 0], [0, 3, 0]])
    >>> js.select_rows(A, [2, 0], layout="dense")
    tensor([[0, 3, 0],
            [1, 0, 2]])
    """
    request = Request.of(layout, dtype)
    matrix = as_csr(matrix)
    rows = as_positions(rows, matrix.shape[0])
    if isinstance(matrix, LazyMatrix) or not is_plain(unread_arrays_of(matrix).values):
        batch = in_layout(arrays_of(matrix[rows].to(dtype=dtype)), request.layout)
    else:
        batch = gather_batch(stack_of(matrix), rows, request)
    return wrap_trusted(batch) if request.layout == "matrix" else batch


def topk(scores: Array, k: int, *, exclude: SparseMatrix | None = None) -> tuple[Tensor, Tensor]:
    """Return the `k` largest scores of each row and their columns, best first.

    Ties go by column, and NaN counts as largest. Where fewer than `k` remain, the rest are -inf and
    -1. Gradients flow to `scores`.

    Parameters
    ----------
    scores : Tensor or array
        Floats of shape ``(rows, columns)``.
    k : int
    exclude : CSRMatrix or sparse matrix, optional
        Of the same shape. The places that it stores are left out, stored zeros included.

    Returns
    -------
    values, indices : Tensor
        Each of shape ``(rows, k)``.

    Examples
    --------
    >>> js.topk(torch.tensor([[0.5, 0.75, 0.25]]), 3, exclude=js.as_csr([[0, 1, 0]]))
    (tensor([[0.5000, 0.2500,   -inf]]), tensor([[ 0,  2, -1]]))
    """
    if is_sparse(scores):
        raise TypeError(
            "scores must be dense. For the largest entries in each row of a sparse matrix, write "
            "as_csr(A).to_padded(k, order='value')"
        )
    scores, k = as_operand(scores, "scores"), as_integer(k, "k", 0)
    check_dtype(scores.dtype, "the dtype of scores")
    if not scores.is_floating_point():
        raise TypeError(f"scores must hold floats; got {scores.dtype}")
    if scores.ndim != 2:
        raise ValueError(f"scores must be a matrix; got shape {tuple(scores.shape)}")
    if exclude is None:
        indptr = scores.new_zeros(scores.shape[0] + 1, dtype=torch.int32)
        indices = indptr[:0]
    else:
        indptr, indices, _, _ = arrays_of(_fitting(exclude, scores))
    columns = top_columns(scores.detach(), k, indptr, indices)
    if guard_or_false(scores.shape[1] == 0):
        return scores.new_full(columns.shape, -torch.inf), columns
    best = scores.gather(1, columns.clamp(min=0))
    return best.where(columns >= 0, -torch.inf), columns


def _fitting(exclude: SparseMatrix, scores: Tensor) -> CSRMatrix:
    """Return `exclude` as a matrix, or raise if it does not fit the scores."""
    if not is_sparse(exclude):
        raise TypeError(f"exclude must be sparse; got {type(exclude).__name__}. Use as_csr(mask)")
    matrix = exclude if isinstance(exclude, CSRMatrix) else as_csr(exclude)
    if any(guard_or_false(matrix.shape[i] != scores.shape[i]) for i in (0, 1)):
        raise ValueAndRuntimeError(
            f"exclude must have the shape of scores, {tuple(scores.shape)}; got {matrix.shape}"
        )
    if matrix.device != scores.device:
        raise ValueAndRuntimeError(
            f"scores is on {scores.device} but exclude is on {matrix.device}; move one"
        )
    return matrix
