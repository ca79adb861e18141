"""The arrays of a matrix that can only be handed out as copies. A write into one is warned of."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitsparse._compat.torch_private import COUNTS_WRITES, count_writes, without_subclasses


class CopiedArray(Tensor):
    """A copy of a matrix's array. Whatever is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: tuple[type, ...], args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        assert without_subclasses is not None
        with without_subclasses():
            copies = _copies_among([*args, *(kwargs or {}).values()])
            writes_before = [count_writes(copy) for copy in copies]
            result = func(*args, **(kwargs or {}))
            was_written = [count_writes(copy) for copy in copies] != writes_before
        if was_written:
            warnings.warn(
                "this changes only a copy of the matrix's array, since the matrix is lazy or "
                "read-only. Write A = A.with_values(values), or give the loader a transform",
                stacklevel=2,
            )
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


def _copies_among(arguments: list | tuple) -> list[CopiedArray]:
    copies = []
    for argument in arguments:
        if isinstance(argument, CopiedArray):
            copies.append(argument)
        elif isinstance(argument, list | tuple):
            copies += _copies_among(argument)
    return copies


def as_copy(array: Tensor) -> Tensor:
    """Mark a tensor as a copy of a matrix's array."""
    if torch.compiler.is_compiling() or without_subclasses is None or not COUNTS_WRITES:
        return array
    return array.as_subclass(CopiedArray)


def unmarked(array: Tensor) -> Tensor:
    """Return a tensor that a matrix may keep as its own array."""
    return array.as_subclass(Tensor) if isinstance(array, CopiedArray) else array
