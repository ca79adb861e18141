"""`topk` and `matmul_topk`."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.return_types import topk as TopK

from jitsparse._csr.convert import SparseMatrix, as_csr
from jitsparse._csr.matrix import CSRMatrix, arrays_of, wrap_trusted
from jitsparse._csr.operands import is_sparse
from jitsparse._csr.products import as_sparse_operand
from jitsparse._csr.sparse_products import check_shapes
from jitsparse._ops.matmul import match_operands
from jitsparse._ops.picking import top_columns
from jitsparse._ops.sparse_product import top_of_product
from jitsparse._ops.structure import Csr
from jitsparse._runtime.arguments import ValueAndRuntimeError, as_integer
from jitsparse._runtime.dtypes import at_least_float32, check_dtype
from jitsparse._runtime.hints import Array
from jitsparse._runtime.interop import as_operand
from jitsparse._runtime.tracing import guard_or_false, is_plain, is_tracked, is_watched

BLOCK = 1 << 22  # dense scores that are computed at a time
FEWEST_ROWS = 16  # of a block; fewer would read the right operand too often


def topk(scores: Array, k: int, *, exclude: SparseMatrix | None = None) -> TopK:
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
        A tuple with those names. Each is of shape ``(rows, k)``.

    Examples
    --------
    >>> best = js.topk(torch.tensor([[0.5, 0.75, 0.25]]), 3, exclude=js.as_csr([[0, 1, 0]]))
    >>> best.values.tolist(), best.indices.tolist()
    ([[0.5, 0.25, -inf]], [[0, 2, -1]])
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
    shape = scores.shape[0], scores.shape[1]
    excluded = _as_excluded(exclude, "scores", shape, scores.device)
    return TopK(_top_of_dense(scores, k, arrays_of(excluded)))


def matmul_topk(
    left: SparseMatrix | Array,
    right: SparseMatrix | Array,
    k: int,
    *,
    exclude: SparseMatrix | None = None,
) -> TopK:
    """Return ``topk(left @ right, k, exclude=exclude)`` without ever holding the product.

    If both operands are sparse, only the product's entries compete: a column that shares no term
    with a row is never among its best. Gradients flow to both operands.

    Parameters
    ----------
    left, right : CSRMatrix, sparse matrix, Tensor or array
        Matrices of shapes ``(n, m)`` and ``(m, columns)``, of one floating type. Each may be sparse
        or dense.
    k : int
    exclude : CSRMatrix or sparse matrix, optional
        Of the product's shape. The places that it stores are left out, stored zeros included.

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
    if isinstance(first, CSRMatrix) and isinstance(second, CSRMatrix):
        blocks = _ranked_sparse_blocks(first, second, k, excluded)
    else:
        blocks = _ranked_dense_blocks(first, second, k, excluded)
    if len(blocks) == 1:
        return TopK(blocks[0])
    values, columns = zip(*blocks, strict=True)
    return TopK((torch.cat(values), torch.cat(columns)))


def _as_factor(operand: SparseMatrix | Array, name: str) -> CSRMatrix | Tensor:
    if is_sparse(operand):
        return as_sparse_operand(operand)
    dense = as_operand(operand, name)
    if dense.ndim != 2:
        raise ValueError(f"{name} must be a matrix; got shape {tuple(dense.shape)}")
    return dense


def _ranked_sparse_blocks(
    left: CSRMatrix, right: CSRMatrix, k: int, excluded: CSRMatrix
) -> list[tuple[Tensor, Tensor]]:
    """Return the top k of each block in which the left matrix comes."""
    right_arrays = arrays_of(right)
    if left._has_arrays or torch.compiler.is_compiling():
        return [top_of_product(arrays_of(left), right_arrays, k, arrays_of(excluded))]
    results = []
    start = 0
    for block in left._blocks():
        stop = start + block.shape[0]
        results.append(top_of_product(block, right_arrays, k, arrays_of(excluded[start:stop])))
        start = stop
    return results


def _ranked_dense_blocks(
    left: CSRMatrix | Tensor, right: CSRMatrix | Tensor, k: int, excluded: CSRMatrix
) -> list[tuple[Tensor, Tensor]]:
    """Return the top k of each block of rows of a dense product."""
    dtype = _product_dtype(left, right)
    step = max(BLOCK // max(right.shape[1], 1), FEWEST_ROWS)
    results = []
    with torch.autocast(left.device.type, enabled=False):
        for rows, scores in _score_blocks(left, right, dtype, step):
            values, columns = _top_of_dense(scores, k, arrays_of(excluded[rows]))
            results.append((values.to(dtype), columns))
    return results


def _product_dtype(left: CSRMatrix | Tensor, right: CSRMatrix | Tensor) -> torch.dtype:
    """Return the type of a product under any autocast, or raise if its operands do not fit."""
    examples = (torch.empty(0, dtype=side.dtype, device=side.device) for side in (left, right))
    example, _ = match_operands(*examples, names=("left", "right"))
    return example.dtype


def _score_blocks(
    left: CSRMatrix | Tensor, right: CSRMatrix | Tensor, dtype: torch.dtype, step: int
) -> Iterator[tuple[slice, Tensor]]:
    """Yield up to `step` rows of a product at a time, at least once. The next may overwrite them.

    The operands are rounded to `dtype`, but the scores are not, so that few of them tie.
    """
    precise = at_least_float32(dtype)
    right = right.to(dtype).to(precise)
    buffer = None
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        # New blocks would leave holes between the small results, and the heap would grow. But
        # autograd and the compilers do not take `out=`.
        can_reuse_block = is_plain(left) and is_plain(right) and not is_watched()
        if can_reuse_block:
            buffer = right.new_empty(min(step, len(left)), right.shape[1])
    elif isinstance(right, Tensor):
        right = right.contiguous()  # or else each block would copy it

    start = 0
    for block in _row_blocks(left, step):
        rows = slice(start, start + block.shape[0])
        options = {} if buffer is None else {"out": buffer[: block.shape[0]]}
        yield rows, torch.matmul(block.to(dtype).to(precise), right, **options)  # type: ignore[arg-type]
        start = rows.stop


def _row_blocks(matrix: CSRMatrix | Tensor, step: int) -> Iterator[CSRMatrix | Tensor]:
    """Yield up to `step` rows at a time, at least once. A lazy matrix is read a block at a time."""
    is_lazy = isinstance(matrix, CSRMatrix) and not matrix._has_arrays
    for piece in map(wrap_trusted, matrix._blocks()) if is_lazy else [matrix]:  # type: ignore[union-attr]
        for start in range(0, max(piece.shape[0], 1), step):
            yield piece[start : start + step]


def _top_of_dense(scores: Tensor, k: int, excluded: Csr) -> tuple[Tensor, Tensor]:
    columns = top_columns(scores.detach(), k, excluded.indptr, excluded.indices)
    if guard_or_false(scores.shape[1] == 0):
        return torch.nn.functional.pad(scores, (0, k), value=-torch.inf), columns
    if is_tracked(scores):  # `gather` would keep all scores for backward
        rows = torch.arange(scores.shape[0], device=scores.device)
        best = scores[rows[:, None], columns]
    else:
        best = scores.gather(1, columns.clamp(min=0))
    return best.where(columns >= 0, -torch.inf), columns


def _as_excluded(
    exclude: SparseMatrix | None, scores_name: str, shape: tuple[int, int], device: torch.device
) -> CSRMatrix:
    """Return `exclude` as a matrix, or raise unless it has the scores' `shape` and `device`."""
    if exclude is None:
        indptr = torch.zeros(shape[0] + 1, dtype=torch.int32, device=device)
        no_entries = indptr.new_empty(0)
        return wrap_trusted(Csr(indptr, no_entries, no_entries, shape[1]))
    if not is_sparse(exclude):
        raise TypeError(f"exclude must be sparse; got {type(exclude).__name__}. Use as_csr(mask)")
    matrix = exclude if isinstance(exclude, CSRMatrix) else as_csr(exclude)
    if any(guard_or_false(matrix.shape[axis] != shape[axis]) for axis in (0, 1)):
        raise ValueAndRuntimeError(
            f"exclude must have the shape of {scores_name}, {shape}; got {matrix.shape}"
        )
    if matrix.device != device:
        raise ValueAndRuntimeError(
            f"{scores_name} is on {device} but exclude is on {matrix.device}; move one"
        )
    return matrix
