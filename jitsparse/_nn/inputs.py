"""What the layers ask of a sparse input."""

from typing import Any

from torch import Tensor, nn

from jitsparse._runtime.arguments import ValueAndRuntimeError


def as_batch(input: Any, layer: nn.Module, width: int) -> Any:
    """Return a sparse batch of `width` columns as it is, and a sparse vector as a batch of one."""
    shape = input.shape
    if shape[-1] != width:
        raise ValueAndRuntimeError(
            f"the batch has {shape[-1]} columns, but {type(layer).__name__} takes {width}"
        )
    if len(shape) != 1:
        return input
    return input.unsqueeze(0) if isinstance(input, Tensor) else input.reshape(1, -1)
