"""The arrays of a matrix that can only be handed out as copies. A write into one would be lost."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._compat.torch_private import COUNTS_WRITES, count_writes, without_subclasses
from jitsparse._runtime.tracing import is_watched


class CopiedArray(Tensor):
    """A copy of a matrix's array, or a view of one, that raises if it is written.

    Whatever is computed from it is a plain tensor.
    """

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
            if [count_writes(copy) for copy in copies] != writes_before:
                raise ValueError(
                    "the matrix is lazy or read-only, so its arrays cannot be written. Write "
                    "A = A.with_values(values), or clone() the array first"
                )
            return _with_views_marked(result, {_memory_of(copy) for copy in copies})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unmarked(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(unmarked(self))


def _copies_among(arguments: list | tuple) -> list[CopiedArray]:
    copies = []
    for argument in arguments:
        if isinstance(argument, CopiedArray):
            copies.append(argument)
        elif isinstance(argument, list | tuple):
            copies += _copies_among(argument)
    return copies


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _with_views_marked(result: Any, memories: set[int]) -> Any:
    """Return a function's result, in which whatever views one of `memories` refuses writes too."""
    if type(result) is tuple:
        return tuple(_with_views_marked(item, memories) for item in result)
    if isinstance(result, np.ndarray) and not result.flags.owndata:
        result.flags.writeable = False
    is_dense = type(result) is Tensor and result.layout is torch.strided
    if is_dense and not is_watched() and result.numel() and _memory_of(result) in memories:
        return result.as_subclass(CopiedArray)
    return result


def as_copy(array: Tensor) -> Tensor:
    """Mark a tensor as a copy of a matrix's array."""
    if torch.compiler.is_compiling() or without_subclasses is None or not COUNTS_WRITES:
        return array
    if array.is_inference():  # it would count no writes
        with torch.inference_mode(False):
            return array.clone().as_subclass(CopiedArray)
    return array.as_subclass(CopiedArray)


def unmarked(array: Tensor) -> Tensor:
    """Return a tensor that a matrix may keep as its own array."""
    return array.as_subclass(Tensor) if isinstance(array, CopiedArray) else array
