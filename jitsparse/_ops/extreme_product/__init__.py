"""A product whose elements are the largest or the least of their terms, instead of the sum."""

from typing import Any

import torch
from torch import Tensor

from jitsparse._ops.extreme_product import cpu, portable
from jitsparse._ops.structure import Csr, rearranging
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.operators import Call, operator
from jitsparse._runtime.tracing import is_tracked, is_transformed


def extreme_product(matrix: Csr, dense: Tensor, largest: bool) -> Tensor:
    """Return the product. The first of equal terms gets the gradient, and an empty row gives 0."""
    indptr, indices, values, n_columns = matrix
    if is_transformed():
        _, winners = find_winners(
            indptr, indices, values.detach(), n_columns, dense.detach(), largest, True
        )
        return portable.winning_terms(indices, values, dense, winners)
    if is_tracked(values) or is_tracked(dense):
        return _ExtremeProduct.apply(*matrix, dense, largest)
    return find_winners(*matrix, dense, largest, False)[0]


class _ExtremeProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int, dense: Tensor,
        largest: bool,
    ) -> Tensor:  # fmt: skip
        out, winners = find_winners(indptr, indices, values, n_columns, dense, largest, True)
        ctx.save_for_backward(indptr, indices, values, dense, winners)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        pay: Any = portable.pay_winners if torch.is_grad_enabled() else pay_winners
        for_values, for_dense = (
            pay(*ctx.saved_tensors, grad, at == 2) if ctx.needs_input_grad[at] else None
            for at in (2, 4)
        )
        return None, None, for_values, None, for_dense, None


def _fake_winners(call: Call) -> tuple[Tensor, Tensor]:
    n_rows, width = call.indptr.shape[0] - 1, call.dense.shape[1]
    winners = call.indptr.new_empty(n_rows if call.keep else 0, width)
    return call.dense.new_empty(n_rows, width), winners


@operator(fake=_fake_winners)
def find_winners(
    indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int, dense: Tensor, largest: bool,
    keep: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the product, and if asked to `keep` them, the entry behind each element, or -1."""
    matrix = rearranging.contiguous_csr(indptr, indices, values, n_columns)
    if dense.ndim != 2 or len(dense) != n_columns or dense.dtype != values.dtype:
        raise ValueError("the shapes or types of a product's operands do not fit each other")
    return choose_backend(dense.device, cpu, portable).find_winners(matrix, dense, largest, keep)


@operator(fake=lambda a: a.grad.new_empty((a.values if a.to_values else a.dense).shape))
def pay_winners(
    indptr: Tensor, indices: Tensor, values: Tensor, dense: Tensor, winners: Tensor, grad: Tensor,
    to_values: bool,
) -> Tensor:  # fmt: skip
    """Return the gradient of the values, or else that of `dense`."""
    matrix = rearranging.contiguous_csr(indptr, indices, values, len(dense))
    if not grad.shape == winners.shape == (matrix.shape[0], dense.shape[1]):
        raise ValueError("the shapes of a product and its gradient do not fit each other")
    backend = choose_backend(grad.device, cpu, portable)
    return backend.pay_winners(*matrix[:3], dense, winners.contiguous(), grad, to_values)
