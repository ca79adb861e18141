"""Asking what follows a call: autograd, `torch.func`, `torch.compile` or a tensor subclass."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from jitsparse._compat.torch_private import (
    COMPILER_MODULE,
    are_transforms_active,
    count_dispatch_modes,
    is_forward_ad_active,
    is_jit_tracing,
)

P = ParamSpec("P")
R = TypeVar("R")


def is_watched() -> bool:
    """Tell whether anything but plain autograd follows the calls that are made now."""
    return bool(
        is_compiling()
        or are_transforms_active()
        or is_forward_ad_active()
        or count_dispatch_modes()
        or is_jit_tracing()
    )


def is_transformed() -> bool:
    """Tell whether `torch.func` or forward-mode autograd is at work."""
    return are_transforms_active() or is_forward_ad_active()


def is_tracked(tensor: Tensor) -> bool:
    """Tell whether autograd or `torch.func` may be following `tensor`."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or is_transformed()


def is_wrapper(tensor: Tensor) -> bool:
    """Tell whether a tensor is of a class that keeps its data elsewhere, as distributed ones do."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_plain(tensor: Tensor) -> bool:
    """Tell whether `tensor` is nothing but its memory: neither tracked nor a wrapper."""
    return not (is_tracked(tensor) or is_wrapper(tensor))


def guard_or_false(condition: bool) -> bool:
    """Return a comparison of sizes, or False if a compiled graph knows it only from its data."""
    if not is_compiling():
        return condition
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes.guard_or_false(condition)


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """Keep `torch.compile` out of `function`, without paying seconds to import it."""
    disabled: Callable[P, R] | None = None

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal disabled
        if disabled is None and COMPILER_MODULE in sys.modules:
            disabled = torch.compiler.disable(function)
        return (disabled or function)(*args, **kwargs)

    return call
