"""A product whose elements are the largest or the least of their terms, instead of the sum."""

from typing import NamedTuple

import torch
from torch import Tensor

from jitsparse._ops.matmul import extremes_cpu, portable
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.rearranging import contiguous_csr
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.operators import Call, Context, operator
from jitsparse._runtime.tracing import is_tracked, is_transformed


class _Options(NamedTuple):
    """The last arguments of `argmax_product`."""

    largest: bool
    keep: bool


def extreme_product(matrix: Csr, dense: Tensor, *, largest: bool) -> Tensor:
    """Return the product. The first of equal terms gets the gradient, and an empty row gives 0."""
    indptr, indices, values, n_columns = matrix
    if is_transformed():
        operands = indptr, indices, values.detach(), n_columns, dense.detach()
        _, argmax = argmax_product(*operands, *_Options(largest, keep=True))
        return portable.terms_at(indices, values, dense, argmax)
    if is_tracked(values) or is_tracked(dense):
        return _ExtremeProduct.apply(indptr, indices, values, dense, largest)
    product, _ = argmax_product(*matrix, dense, *_Options(largest, keep=False))
    return product


class _ExtremeProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, indptr: Tensor, indices: Tensor, values: Tensor, dense: Tensor, largest: bool
    ) -> Tensor:
        operands = indptr, indices, values, dense.shape[0], dense
        product, argmax = argmax_product(*operands, *_Options(largest, keep=True))
        ctx.save_for_backward(indptr, indices, values, dense, argmax)
        ctx.set_materialize_grads(False)
        return product

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None, None
        indptr, indices, values, dense, argmax = ctx.saved_tensors

        def gradient(*, to_values: bool) -> Tensor:
            if torch.is_grad_enabled():  # a second derivative will follow
                matrix = Csr(indptr, indices, values, dense.shape[0])
                return portable.argmax_backward(matrix, dense, argmax, grad, to_values=to_values)
            return argmax_backward(indptr, indices, values, dense, argmax, grad, to_values)

        values_grad = gradient(to_values=True) if ctx.needs_input_grad[2] else None
        dense_grad = gradient(to_values=False) if ctx.needs_input_grad[3] else None
        return None, None, values_grad, dense_grad, None


def _fake_product(call: Call) -> tuple[Tensor, Tensor]:
    n_rows, width = call.indptr.shape[0] - 1, call.dense.shape[1]
    argmax = call.indptr.new_empty(n_rows if call.keep else 0, width)
    return call.dense.new_empty(n_rows, width), argmax


@operator(fake=_fake_product, name="find_winners")
def argmax_product(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    n_columns: int,
    dense: Tensor,
    largest: bool,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    """Return the product, and if asked to `keep` it, the entry behind each element, or -1."""
    matrix = contiguous_csr(indptr, indices, values, n_columns)
    if dense.ndim != 2 or len(dense) != n_columns or dense.dtype != values.dtype:
        raise ValueError("the shapes or types of a product's operands do not fit each other")
    backend = choose_backend(dense.device, extremes_cpu, portable)
    return backend.argmax_product(matrix, dense, largest=largest, keep=keep)


def _fake_gradient(call: Call) -> Tensor:
    operand = call.values if call.to_values else call.dense
    return call.grad.new_empty(operand.shape)


@operator(fake=_fake_gradient, name="pay_winners")
def argmax_backward(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    dense: Tensor,
    winners: Tensor,
    grad: Tensor,
    to_values: bool,
) -> Tensor:
    """Return the gradient of the values, or else that of `dense`. `winners` is the argmax."""
    matrix = contiguous_csr(indptr, indices, values, len(dense))
    if not grad.shape == winners.shape == (matrix.shape[0], dense.shape[1]):
        raise ValueError("the shapes of a product and its gradient do not fit each other")
    backend = choose_backend(grad.device, extremes_cpu, portable)
    return backend.argmax_backward(matrix, dense, winners, grad, to_values=to_values)
