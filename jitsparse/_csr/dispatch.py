"""Serving `torch.log1p(A)` and its kin, and the operators that Dynamo hands to torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitsparse._csr import functional
from jitsparse._csr.advice import INSTEAD, instead_of
from jitsparse._csr.base import MatrixBase
from jitsparse._runtime.tracing import guard_or_false

#: By torch's name for an operator, the member that serves a matrix on its left and on its right.
_OPERATORS = {
    "add": ("__add__", "__radd__"),
    "sub": ("__sub__", "__rsub__"),
    "mul": ("__mul__", "__rmul__"),
    "div": ("__truediv__", "__rtruediv__"),
    "pow": ("__pow__", None),
    "matmul": ("__matmul__", "__rmatmul__"),
    "eq": ("__eq__", "__eq__"),
    "ne": ("__ne__", "__ne__"),
    "gt": ("__gt__", "__lt__"),
    "lt": ("__lt__", "__gt__"),
    "ge": ("__ge__", "__le__"),
    "le": ("__le__", "__ge__"),
}
_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "mm": "matmul",
    "mv": "matmul",
    "clip": "clamp",
}
#: What `torch.nn.functional` passes on when its caller gave nothing.
_DEFAULTS = {"dtype": None, "_stacklevel": 3}


def call(function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Do what `function` means for a matrix among its arguments."""
    # The f-string makes it a constant to Dynamo.
    name = f"{getattr(function, '__name__', '')}".removeprefix("__").removesuffix("__")
    prefix, rest = name[:1], name[1:]
    if prefix in ("r", "i") and _SYNONYMS.get(rest, rest) in _OPERATORS:  # reflected, or in place
        name = rest
        args = args[::-1] if prefix == "r" else args
    name = _SYNONYMS.get(name, name)

    if name in functional.FUNCTIONS:
        return functional.FUNCTIONS[name](*args, **kwargs)
    if name in _OPERATORS and len(args) == 2 and not kwargs:
        left, right = args
        if function is Tensor.matmul and torch.compiler.is_dynamo_compiling():
            left, right = _in_written_order(left, right)
        method, reflected = _OPERATORS[name]
        if isinstance(left, MatrixBase):
            return getattr(left, method)(right)
        return NotImplemented if reflected is None else getattr(right, reflected)(left)
    if name in INSTEAD:
        raise TypeError(instead_of(name))
    if args and _has_method(args[0], name):
        options = {k: v for k, v in kwargs.items() if k not in _DEFAULTS or v != _DEFAULTS[k]}
        return getattr(args[0], name)(*args[1:], **options)
    raise TypeError(
        f"torch's {name} does not take a CSRMatrix in this way. Call it on A.to_dense(), or for "
        "the entries alone on A.values, and pass that to A.with_values"
    )


def _has_method(matrix: object, name: str) -> bool:
    """Tell whether this is a matrix with a method that is named as a function of torch is."""
    return isinstance(matrix, MatrixBase) and callable(getattr(type(matrix), name, None))


def _in_written_order(dense: Tensor, matrix: MatrixBase) -> tuple[Any, Any]:
    """Tell `A @ B` from `B @ A` by the shapes, since Dynamo passes both as the second."""
    if not dense.ndim or guard_or_false(dense.shape[-1] != matrix.shape[0]):
        return matrix, dense
    if guard_or_false(dense.shape[max(dense.ndim - 2, 0)] != matrix.shape[1]):
        return dense, matrix
    raise TypeError("both orders fit this product; write it with torch.matmul to compile it")
