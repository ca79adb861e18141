"""Checkpoints of release 0.1, which stored a `SparseLinear`'s weight column by column.

Its optimizers stored their state that way too, and torch's keep the strides of a state that they
load. A fused one then walks the memory of the weight and of the state side by side, and would pair
the wrong elements without a word. torch tells a layer nothing about its optimizer, so a hook on all
optimizers lays that state out again. Only such a checkpoint installs the hook.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook


class AdoptsColumnMajorWeight(nn.Module):
    """A layer that notices such a checkpoint, whether it is a pickle or a `state_dict`.

    Both say that they are of torch's first version of a module, and today's say otherwise. So a
    weight that the user has transposed is not taken for one.
    """

    _version = 2

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_version": self._version}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_version" not in state and _is_column_major(state["_parameters"].get("weight")):
            _adopt(self)

    # The public hook for this would be stored in the layer, and so in each of its pickles.
    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, metadata: dict, *args: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        if metadata.get("version") == 1 and _is_column_major(state_dict.get(prefix + "weight")):
            _adopt(self)


def _is_column_major(weight: object) -> bool:
    """Tell whether a weight is stored by column, and is not merely the view `matrix.T`."""
    if not isinstance(weight, Tensor) or weight.ndim != 2 or weight.is_contiguous():
        return False
    return weight.t().is_contiguous() and not weight._is_view()


def _adopt(layer: nn.Module) -> None:
    """Make a layer's parameters contiguous now, and their optimizer's state before its steps."""
    for parameter in layer.parameters(recurse=False):
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()
    _watched_layers().add(layer)


@functools.cache
def _watched_layers() -> weakref.WeakSet[nn.Module]:
    """Install the hook, and return the set of layers that it serves."""
    layers = weakref.WeakSet[nn.Module]()

    @torch.compiler.disable
    def align_states(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for layer in list(layers):
            for parameter in layer.parameters(recurse=False):
                _align_state(optimizer.state.get(parameter, {}), parameter)

    register_optimizer_step_pre_hook(align_states)
    return layers


def _align_state(state: dict[str, Any], parameter: Tensor) -> None:
    for name, value in state.items():
        if not isinstance(value, Tensor) or value.layout is not torch.strided:
            continue
        if value.shape == parameter.shape and value.stride() != parameter.stride():
            state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
