"""`clip_grad_norm_`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from jitsparse._runtime.tracing import uncompiled


@uncompiled
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Scale dense and sparse gradients in place, so that their joint norm is at most `max_norm`.

    It is `torch.nn.utils.clip_grad_norm_`, which takes only dense ones.

    Returns
    -------
    Tensor
        The norm before clipping.

    Examples
    --------
    >>> weight = torch.zeros(2, 2, requires_grad=True)
    >>> weight.grad = torch.tensor([[3.0, 4], [0, 0]]).to_sparse(1)
    >>> js.clip_grad_norm_(weight, 1), weight.grad.values()
    (tensor(5.), tensor([[0.6000, 0.8000]]))
    """
    if not float(max_norm) >= 0:
        raise ValueError(f"max_norm must not be negative; got {max_norm}")
    stored = []
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if (grad := parameter.grad) is None:
            continue
        if grad.is_sparse:  # repeats must be summed before they are measured
            parameter.grad = grad = grad.coalesce()
        stored.append(grad if grad.layout is torch.strided else grad.values())
    norm = torch.nn.utils.get_total_norm([own for own in stored if own.numel()], norm_type)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1)
    for own in stored:
        own.mul_(scale.to(own.device))
    return norm
