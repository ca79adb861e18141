"""The two products. Each is the other's gradient, so they have gradients of any order."""

import math

from torch import Tensor

from jitsparse._ops.matmul import cpu, cuda, portable
from jitsparse._ops.matmul.pattern import Pattern
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.operators import Call, operator


def _height(call: Call) -> int:
    return call.n_columns if call.transposed else call.indptr.shape[0] - 1


def _gradient_of_values(call: Call, grad: Tensor) -> Tensor:
    left, right = (call.dense, grad) if call.transposed else (grad, call.dense)
    return sampled_product(call.indptr, call.indices, call.n_columns, left, right, call.trusted)


def _gradient_of_dense(call: Call, grad: Tensor) -> Tensor:
    layouts = {"dense_by_column": call.by_column, "by_column": call.dense_by_column}
    return call.again(dense=grad, transposed=not call.transposed, **layouts)


def _fake_product(call: Call) -> Tensor:
    shape = _height(call), call.dense.shape[1]
    if call.by_column:
        return call.dense.new_empty(shape[::-1]).t()
    return call.dense.new_empty(shape)


def _widen(call: Call, batched: set[str]) -> tuple[Tensor, int] | None:
    """Multiply by a batch of dense operands at once, side by side."""
    if batched != {"dense"}:
        return None
    count, _, width = call.dense.shape
    result = call.again(dense=side_by_side(call.dense), by_column=False)
    return result.view(_height(call), count, width), 1


def side_by_side(batch: Tensor) -> Tensor:
    """Return a batch of matrices as one wide matrix."""
    *counts, height, width = batch.shape
    return batch.movedim(-2, 0).reshape(height, math.prod([*counts, width]))


def _check_product(call: Call) -> None:
    inner = call.indptr.shape[0] - 1 if call.transposed else call.n_columns
    _check(call.values.shape == call.indices.shape and call.values.dtype == call.dense.dtype)
    _check(call.dense.ndim == 2 and call.dense.shape[0] == inner)


@operator(
    fake=_fake_product,
    gradients={"values": _gradient_of_values, "dense": _gradient_of_dense},
    batching=_widen,
    check=_check_product,
)
def product(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    n_columns: int,
    dense: Tensor,
    transposed: bool,
    trusted: bool,
    dense_by_column: bool,
    by_column: bool,
) -> Tensor:
    """Return `A @ dense`, or `A.T @ dense`. `trusted` says that A comes from a `CSRMatrix`.

    `by_column` stores the result column by column, and `dense_by_column` the gradient of `dense`,
    so that the gradient of a transposed weight is born in the weight's own layout.
    """
    pattern = Pattern(indptr, indices, (indptr.numel() - 1, n_columns), trusted)
    backend = choose_backend(dense.device, cpu, portable, cuda)
    if transposed:
        out = backend.transposed_product(pattern, values, dense, by_column=by_column)
    else:
        out = backend.product(pattern, values, dense)
    if by_column and out.stride() != (1, out.shape[0]):
        return out.t().contiguous().t()
    return out


def _gradient_of_left(call: Call, grad: Tensor) -> Tensor:
    return _product_with(call, grad, call.right, transposed=False)


def _gradient_of_right(call: Call, grad: Tensor) -> Tensor:
    return _product_with(call, grad, call.left, transposed=True)


def _product_with(call: Call, values: Tensor, dense: Tensor, *, transposed: bool) -> Tensor:
    """Multiply the matrix that has `values` at the entries of a sampled product's pattern."""
    matrix = call.indptr, call.indices, values, call.n_columns
    dense_by_column = by_column = False
    return product(*matrix, dense, transposed, call.trusted, dense_by_column, by_column)


def _check_sampled_product(call: Call) -> None:
    left, right = call.left, call.right
    _check(left.ndim == 2 and left.shape[0] == call.indptr.shape[0] - 1)
    _check(right.shape == (call.n_columns, left.shape[1]) and left.dtype == right.dtype)


@operator(
    fake=lambda call: call.left.new_empty(call.indices.shape[0]),
    gradients={"left": _gradient_of_left, "right": _gradient_of_right},
    check=_check_sampled_product,
)
def sampled_product(
    indptr: Tensor, indices: Tensor, n_columns: int, left: Tensor, right: Tensor, trusted: bool
) -> Tensor:
    """Return the elements of `left @ right.T` at the entries."""
    pattern = Pattern(indptr, indices, (indptr.numel() - 1, n_columns), trusted)
    return choose_backend(left.device, cpu, portable, cuda).sampled_product(pattern, left, right)


def _check(fitting: bool) -> None:
    if not fitting:
        raise ValueError("the shapes or types of a product's operands do not fit each other")
