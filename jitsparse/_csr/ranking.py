"""`topk`."""

from typing import Any

import torch
from torch import Tensor

from jitsparse._csr.convert import as_csr, is_sparse
from jitsparse._csr.matrix import CSRMatrix, arrays_of
from jitsparse._ops.picking import top_columns
from jitsparse._runtime.arguments import ValueAndRuntimeError, as_integer
from jitsparse._runtime.dtypes import check_dtype
from jitsparse._runtime.interop import as_operand
from jitsparse._runtime.tracing import guard_or_false


def topk(scores: Any, k: int, *, exclude: Any = None) -> tuple[Tensor, Tensor]:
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
        indptr, indices = (scores.new_zeros(n, dtype=torch.int32) for n in (scores.shape[0] + 1, 0))
    else:
        indptr, indices, _, _ = arrays_of(_fitting(exclude, scores))
    columns = top_columns(scores.detach(), k, indptr, indices)
    if guard_or_false(scores.shape[1] == 0):
        return scores.new_full(columns.shape, -torch.inf), columns
    return scores.gather(1, columns.clamp(min=0)).where(columns >= 0, -torch.inf), columns


def _fitting(exclude: Any, scores: Tensor) -> CSRMatrix:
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
