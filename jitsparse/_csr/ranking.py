"""`topk` and `matmul_topk`."""

import math
import numbers
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.return_types import topk as TopK

from jitsparse._csr.convert import SparseMatrix, as_csr
from jitsparse._csr.dense_ranking import Rules, Top, exclusions_of, ranked_blocks, top_of_dense
from jitsparse._csr.indexing import filtered
from jitsparse._csr.matrix import CSRMatrix, arrays_of, wrap_trusted
from jitsparse._csr.operands import is_sparse
from jitsparse._csr.products import as_bias, as_sparse_operand
from jitsparse._csr.sparse_products import check_shapes
from jitsparse._ops.entries import look_up
from jitsparse._ops.picking import pad_rows
from jitsparse._ops.reductions import row_indices
from jitsparse._ops.sparse_product import top_of_product
from jitsparse._ops.structure import Csr
from jitsparse._runtime.arguments import ValueAndRuntimeError, as_integer
from jitsparse._runtime.dtypes import check_dtype
from jitsparse._runtime.hints import Array
from jitsparse._runtime.interop import as_operand
from jitsparse._runtime.tracing import guard_or_false


def topk(scores: Array | SparseMatrix, k: int, *, exclude: SparseMatrix | None = None) -> TopK:
    """Return the `k` largest scores of each row and their columns, best first.

    Ties go by column, and NaN counts as largest. Where fewer than `k` remain, the rest are -inf and
    -1. Gradients flow to `scores`.

    Parameters
    ----------
    scores : Tensor, array or sparse matrix
        Floats of shape ``(rows, columns)``. Of a sparse matrix, only the stored entries compete.
    k : int
    exclude : CSRMatrix or sparse matrix, optional
        Of the same shape, or one row that holds for all. The places that it stores are left out,
        stored zeros included.

    Returns
    -------
    values, indices : Tensor
        A tuple with those names. Each is of shape ``(rows, k)``.

    Examples
    --------
    >>> best = js.topk(torch.tensor([[0.5, 0.75, 0.25]]), 3, exclude=js.as_csr([[0, 1, 0]]))
    >>> best.values.tolist(), best.indices.tolist()
    ([[0.5, 0.25, -inf]], [[0, 2, -1]])
    """
    matrix, k = _as_factor(scores, "scores"), as_integer(k, "k", 0)
    _check_floats(matrix.dtype)
    shape = matrix.shape[0], matrix.shape[1]
    excluded = _as_excluded(exclude, "scores", shape, matrix.device)
    if isinstance(matrix, Tensor):
        return TopK(top_of_dense(matrix, k, exclusions_of(excluded, slice(0, shape[0]))))
    blocks = _with_their_exclusions(matrix, excluded)
    return _joined([_top_of_entries(block, k, exclusions) for block, exclusions in blocks])


def matmul_topk(
    left: SparseMatrix | Array,
    right: SparseMatrix | Array,
    k: int,
    *,
    exclude: SparseMatrix | None = None,
    bias: Array | None = None,
    min_score: float | None = None,
) -> TopK:
    """Return ``topk(left @ right + bias, k, exclude=exclude)`` without ever holding the product.

    If both operands are sparse, only the product's entries compete: a column that shares no term
    with a row is never among its best. Gradients flow to both operands and to the bias.

    Parameters
    ----------
    left, right : CSRMatrix, sparse matrix, Tensor or array
        Matrices of shapes ``(n, m)`` and ``(m, columns)``, of one floating type. Each may be sparse
        or dense.
    k : int
    exclude : CSRMatrix or sparse matrix, optional
        As for `topk`.
    bias : Tensor or array, optional
        One number for each column, which is added to its scores.
    min_score : float, optional
        Lower scores do not compete.

    Returns
    -------
    values, indices : Tensor
        As from `topk`.

    Examples
    --------
    >>> queries = js.as_csr([[1.0, 0, 2]])
    >>> documents = js.as_csr([[1.0, 1, 0], [0, 5, 0], [0, 0, 4]])
    >>> best = js.matmul_topk(queries, documents.T, 3)
    >>> best.values.tolist(), best.indices.tolist()
    ([[8.0, 1.0, -inf]], [[2, 0, -1]])
    """
    first, second = _as_factor(left, "left"), _as_factor(right, "right")
    check_shapes(first.shape, second.shape)
    k = as_integer(k, "k", 0)
    shape = first.shape[0], second.shape[1]
    excluded = _as_excluded(exclude, "left @ right", shape, first.device)
    bias = None if bias is None else as_bias(bias, shape[1], second)
    rules = Rules(k, excluded, bias, _as_min_score(min_score))
    if isinstance(first, CSRMatrix) and isinstance(second, CSRMatrix):
        return _joined(_ranked_sparse_blocks(first, second, rules))
    return _joined(ranked_blocks(first, second, rules))


def _as_factor(operand: SparseMatrix | Array, name: str) -> CSRMatrix | Tensor:
    if is_sparse(operand):
        return as_sparse_operand(operand)
    dense = as_operand(operand, name)
    if dense.ndim != 2:
        raise ValueError(f"{name} must be a matrix; got shape {tuple(dense.shape)}")
    return dense


def _joined(blocks: list[Top]) -> TopK:
    if len(blocks) == 1:
        return TopK(blocks[0])
    values, columns = zip(*blocks, strict=True)
    return TopK((torch.cat(values), torch.cat(columns)))


def _check_floats(dtype: torch.dtype) -> None:
    check_dtype(dtype, "the dtype of scores")
    if not dtype.is_floating_point:
        raise TypeError(f"scores must hold floats; got {dtype}. Write scores.float()")


def _as_min_score(min_score: float | None) -> float | None:
    if min_score is None:
        return None
    if not isinstance(min_score, (numbers.Real, Tensor)):  # torch 2.8 cannot trace a union
        raise TypeError(f"min_score must be a number; got {type(min_score).__name__}")
    if math.isnan(min_score):
        raise ValueError("min_score must be a number; got NaN")
    return float(min_score)


def _top_of_entries(block: Csr, k: int, excluded: CSRMatrix) -> Top:
    """Return the top k of the entries of some rows, which `excluded` has as many of, or one."""
    if not guard_or_false(excluded.nnz == 0):
        is_shared = guard_or_false(excluded.shape[0] == 1)
        rows = torch.zeros_like(block.indices) if is_shared else row_indices(*block[:2])
        _, is_excluded = look_up(*arrays_of(excluded), rows, block.indices)
        block = filtered(block, ~is_excluded)
    values, columns, is_entry = pad_rows(*block, k, block.values.detach())
    return values.where(is_entry, -torch.inf), columns.where(is_entry, -1)


def _with_their_exclusions(
    matrix: CSRMatrix, excluded: CSRMatrix
) -> Iterator[tuple[Csr, CSRMatrix]]:
    """Yield each block in which a matrix comes, with its rows of `excluded` or the only one."""
    if matrix._has_arrays or torch.compiler.is_compiling():
        yield arrays_of(matrix), excluded
        return
    start = 0
    for block in matrix._blocks():
        stop = start + block.shape[0]
        yield block, excluded if excluded.shape[0] == 1 else excluded[start:stop]
        start = stop


def _ranked_sparse_blocks(left: CSRMatrix, right: CSRMatrix, rules: Rules) -> list[Top]:
    """Return the top k of each block in which the left matrix comes."""
    k, excluded, bias, min_score = rules
    right_arrays = arrays_of(right)
    if guard_or_false(excluded.shape[0] == 1) and not guard_or_false(left.shape[0] == 1):
        is_excluded = torch.isin(right_arrays.indices, arrays_of(excluded).indices)
        right_arrays = filtered(right_arrays, ~is_excluded)
        excluded = _nothing((left.shape[0], right.shape[1]), left.device)
    return [
        top_of_product(block, right_arrays, k, arrays_of(exclusions), bias, min_score)
        for block, exclusions in _with_their_exclusions(left, excluded)
    ]


def _nothing(shape: tuple[int, int], device: torch.device) -> CSRMatrix:
    indptr = torch.zeros(shape[0] + 1, dtype=torch.int32, device=device)
    no_entries = indptr.new_empty(0)
    return wrap_trusted(Csr(indptr, no_entries, no_entries, shape[1]))


def _as_excluded(
    exclude: SparseMatrix | None, scores_name: str, shape: tuple[int, int], device: torch.device
) -> CSRMatrix:
    """Return `exclude` as a matrix, or raise unless it fits the scores' `shape` and `device`."""
    if exclude is None:
        return _nothing(shape, device)
    if not is_sparse(exclude):
        raise TypeError(f"exclude must be sparse; got {type(exclude).__name__}. Use as_csr(mask)")
    matrix = exclude if isinstance(exclude, CSRMatrix) else as_csr(exclude)
    has_other_rows = guard_or_false(matrix.shape[0] != shape[0]) and matrix.shape[0] != 1
    if has_other_rows or guard_or_false(matrix.shape[1] != shape[1]):
        raise ValueAndRuntimeError(
            f"exclude must have the shape of {scores_name}, {shape}, or one row of that; got "
            f"{matrix.shape}"
        )
    if matrix.device != device:
        raise ValueAndRuntimeError(
            f"{scores_name} is on {device} but exclude is on {matrix.device}; move one"
        )
    return matrix
