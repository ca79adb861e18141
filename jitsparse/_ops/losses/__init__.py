"""Losses of a dense prediction against a sparse target, which is never made dense.

A loss has up to three operands, `x`, `a` and `b`. The first has the target's shape, and each other
has that shape or is one row for all. Backward computes afresh, so forward keeps nothing of that
size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from jitsparse._ops.losses import cpu, cuda, portable
from jitsparse._ops.structure import Csr
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.operators import Call, Context, operator
from jitsparse._runtime.tracing import is_tracked

_FIRST_OPERAND = 4  # the position of `x` among the arguments of `_Loss.apply`


def losses_by_row(
    name: str, target: Csr, x: Tensor, a: Tensor | None = None, b: Tensor | None = None
) -> Tensor:
    """Return each row's sum, in the type of the target's values, which is the one to compute in."""
    if is_tracked(target.values):  # as everything is under `torch.func`
        return portable.differentiable_row_losses(name, target, _present(x, a, b))
    return _Loss.apply(target.indptr, target.indices, target.values, name, x, a, b)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        indptr: Tensor,
        indices: Tensor,
        values: Tensor,
        name: str,
        x: Tensor,
        a: Tensor | None,
        b: Tensor | None,
    ) -> Tensor:
        ctx.name = name
        ctx.save_for_backward(indptr, indices, values, x, a, b)
        return row_losses(indptr, indices, values, name, x, a, b)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        indptr, indices, values, x, a, b = ctx.saved_tensors
        wanted = [i for i in range(3) if ctx.needs_input_grad[_FIRST_OPERAND + i]]
        if torch.is_grad_enabled():  # a second derivative will follow
            target = Csr(indptr, indices, values, x.shape[1])
            gradients = portable.gradients(ctx.name, target, _present(x, a, b), grad, wanted)
        else:
            gradients = loss_gradients(indptr, indices, values, ctx.name, x, a, b, grad, wanted)
        results: list[Tensor | None] = [None] * (_FIRST_OPERAND + 3)
        for place, operand in enumerate(wanted):
            results[_FIRST_OPERAND + operand] = gradients[place]
        return tuple(results)


def _check_operands(call: Call) -> None:
    x = call.x
    fits = x.ndim == 2 and call.indptr.shape == (len(x) + 1,) and call.indices.ndim == 1
    for operand in _present(x, call.a, call.b):
        fits = fits and operand.shape in (x.shape, (1, x.shape[1]))
    if not (fits and call.values.shape == call.indices.shape):
        raise ValueError("the shapes of a loss's operands do not fit each other")


@operator(
    fake=lambda call: call.values.new_empty(call.x.shape[0]),
    capturable=False,
    check=_check_operands,
)
def row_losses(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    name: str,
    x: Tensor,
    a: Tensor | None,
    b: Tensor | None,
) -> Tensor:
    """Return the sum of the loss `name` over each row."""
    target = Csr(indptr, indices, values, x.shape[1])
    return choose_backend(x.device, cpu, portable, cuda).row_losses(name, target, _present(x, a, b))


def _fake_gradients(call: Call) -> list[Tensor]:
    operands = call.x, call.a, call.b
    return [operands[i].new_empty(operands[i].shape) for i in call.wanted]


def _check_gradient(call: Call) -> None:
    _check_operands(call)
    if call.grad.shape != call.x.shape[:1]:
        raise ValueError("the shapes of a loss and its gradient do not fit each other")


@operator(fake=_fake_gradients, check=_check_gradient)
def loss_gradients(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    name: str,
    x: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    grad: Tensor,
    wanted: Sequence[int],
) -> list[Tensor]:
    """Return the gradients of the `wanted` operands, given that of each row's sum."""
    target = Csr(indptr, indices, values, x.shape[1])
    backend = choose_backend(x.device, cpu, portable, cuda)
    return backend.gradients(name, target, _present(x, a, b), grad, wanted)


def _present(x: Tensor, a: Tensor | None, b: Tensor | None) -> list[Tensor]:
    if a is None:
        return [x]
    return [x, a] if b is None else [x, a, b]
