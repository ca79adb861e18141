"""Verifying the arrays of a mapped matrix, in eager and in compiled code."""

import torch
from torch import Tensor

from jitsparse._compat.torch_private import check_in_graph
from jitsparse._runtime import mapping
from jitsparse._runtime.backends import CPU
from jitsparse._runtime.operators import operator


def verify_arrays(*arrays: Tensor) -> None:
    """Raise if any of some whole arrays lies in a file that has changed, or is damaged there."""
    if not torch.compiler.is_compiling():
        mapping.verify(*arrays)
        return
    for array in arrays:  # a graph would drop an operator whose result nothing uses
        check_in_graph(is_intact(array), "a mapped file is damaged")


@operator(fake=lambda call: torch.empty((), dtype=torch.bool, device=CPU), capturable=False)
def is_intact(array: Tensor) -> Tensor:
    """Verify an array in its file, and return True."""
    mapping.verify(array)
    return torch.ones((), dtype=torch.bool, device=CPU)
