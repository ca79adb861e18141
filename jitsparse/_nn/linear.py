"""`SparseLinear`."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from jitsparse._csr import is_sparse, matmul
from jitsparse._nn.inputs import as_batch
from jitsparse._runtime.interop import uncompiled


class SparseLinear(nn.Linear):
    """A `torch.nn.Linear` that also takes sparse input, with the same parameters and results.

    Its gradient is dense. Where a batch touches few of the columns, use `SparseEmbeddingBag`.

    Parameters
    ----------
    in_features, out_features, bias, device, dtype
        As for `torch.nn.Linear`.

    Examples
    --------
    >>> js.SparseLinear(1000, 8)(torch.eye(4, 1000).to_sparse()).shape
    torch.Size([4, 8])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        _watched_layers().add(self)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a bare test)
            if is_sparse(input):
                weight = self.weight
                out = matmul(as_batch(input, self, weight.shape[1]), weight.t())
                out = out if self.bias is None else out + self.bias.to(out.dtype)
                return out if len(input.shape) == 2 else out[0]
        return nn.functional.linear(input, self.weight, self.bias)

    # Release 0.1 stored the weight column by column, and so did its optimizers their state.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _straighten(self)
        _watched_layers().add(self)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        _straighten(self)  # with `assign=True`, the loaded tensor becomes the weight


def _straighten(layer: SparseLinear) -> None:
    for parameter in layer.parameters(recurse=False):
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()


@functools.cache
def _watched_layers() -> weakref.WeakSet[SparseLinear]:
    """Return the layers whose optimizer state is laid out like their weight before each step.

    An optimizer keeps the strides of a state that it loads. A fused one then walks the memory of
    the weight and the state side by side, and would pair the wrong elements without a word.
    """
    layers = weakref.WeakSet[SparseLinear]()

    @uncompiled
    def align_state(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for weight in (p for layer in list(layers) for p in layer.parameters(recurse=False)):
            state = optimizer.state.get(weight, {})
            for name, value in state.items():
                alike = isinstance(value, Tensor) and value.shape == weight.shape
                if alike and value.layout is torch.strided and value.stride() != weight.stride():
                    state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)

    register_optimizer_step_pre_hook(align_state)
    return layers
