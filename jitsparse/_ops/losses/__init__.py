"""Losses of a dense prediction against a sparse target, which is never made dense.

A loss has up to three operands. The first has the target's shape, and each other has that shape or
is one row for all. Backward computes afresh, so forward keeps nothing of that size.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitsparse._ops import rearranging
from jitsparse._ops.losses import cpu, cuda, portable
from jitsparse._ops.losses.formulas import OF_COUNTS
from jitsparse._ops.structure import Csr
from jitsparse._runtime.backends import choose
from jitsparse._runtime.interop import literal
from jitsparse._runtime.operators import Call, is_tracked, is_transformed, operator


def losses_by_row(
    name: str, target: Csr, x: Tensor, a: Tensor | None = None, b: Tensor | None = None
) -> Tensor:
    """Return each row's sum, in the type of the target's values, which is the one to compute in."""
    if is_transformed() or is_tracked(target.values):
        return portable.row_losses(name, target, [own for own in (x, a, b) if own is not None])
    return _Loss.apply(target.indptr, target.indices, target.values, name, x, a, b)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, indptr: Tensor, indices: Tensor, values: Tensor, name: str, x: Tensor,
        a: Tensor | None, b: Tensor | None,
    ) -> Tensor:  # fmt: skip
        ctx.name = name
        ctx.save_for_backward(indptr, indices, values, x, a, b)
        return row_losses(indptr, indices, values, name, x, a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        indptr, indices, values, x, a, b = ctx.saved_tensors
        wanted = [i for i in range(3) if ctx.needs_input_grad[4 + i]]
        if torch.is_grad_enabled():  # a second derivative will follow
            target, operands = _unpacked(indptr, indices, values, x, a, b)
            found = portable.gradients(ctx.name, target, operands, grad, wanted)
        else:
            found = loss_gradients(indptr, indices, values, ctx.name, x, a, b, grad, wanted)
        return *[None] * 4, *[found[wanted.index(i)] if i in wanted else None for i in range(3)]


@operator(lambda call: call.values.new_empty(call.x.shape[0]), capturable=False)
def row_losses(
    indptr: Tensor, indices: Tensor, values: Tensor, name: str, x: Tensor, a: Tensor | None,
    b: Tensor | None,
) -> Tensor:  # fmt: skip
    target, operands = _unpacked(indptr, indices, values, x, a, b)
    if name in OF_COUNTS and len(values) and not values.min() >= 0 and (values < 0).any():
        raise ValueError(f"target must hold counts, but has {values[values < 0][0]:g}")
    return choose(x.device, cpu, portable, cuda).row_losses(name, target, operands)


def _fake_gradients(call: Call) -> list[Tensor]:
    return [own.new_empty(own.shape) for own in ((call.x, call.a, call.b)[i] for i in call.wanted)]


@operator(_fake_gradients)
def loss_gradients(
    indptr: Tensor, indices: Tensor, values: Tensor, name: str, x: Tensor, a: Tensor | None,
    b: Tensor | None, grad: Tensor, wanted: Sequence[int],
) -> list[Tensor]:  # fmt: skip
    """Return the gradients of the `wanted` operands, given that of each row's sum."""
    target, operands = _unpacked(indptr, indices, values, x, a, b)
    if grad.shape != x.shape[:1]:
        raise ValueError("the shapes of a loss and its gradient do not fit each other")
    return choose(x.device, cpu, portable, cuda).gradients(name, target, operands, grad, wanted)


def _unpacked(
    indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor, *others: Tensor | None
) -> tuple[Csr, list[Tensor]]:
    target = rearranging.plain(indptr, indices, values, x.shape[-1])
    operands = [literal(own) for own in (x, *others) if own is not None]
    if x.shape != target.shape or any(o.shape not in (x.shape, (1, x.shape[1])) for o in operands):
        raise ValueError("the shapes of a loss's operands do not fit each other")
    return target, operands
