"""Where tensors lie, for kernels that read more of them than a signature can hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import int64
from torch import Tensor

from jitsparse._runtime.cpu import helper
from jitsparse._runtime.interop import lender_of
from jitsparse._runtime.simd import pointer


class Addresses:
    """The addresses of some tensors, which `share_memory_` may move between any two batches.

    Asking a thousand tensors takes longer than gathering a batch. Memory that NumPy has lent is
    therefore held on to, so that its address stays safe to read until the next `refresh`. And a
    caller that will read few of the tensors names them in `among`.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._layouts = tensors, list(map(_layout, tensors))
        self._known: list[int] = []
        self.refresh()

    def refresh(self, among: list[int] | None = None) -> bool:
        """Ask the tensors, and tell whether any has moved."""
        tensors = self._tensors
        if among is not None and all(tensors[i].data_ptr() == self._known[i] for i in among):
            return False
        if (found := list(map(Tensor.data_ptr, tensors))) == self._known:
            return False
        if list(map(_layout, tensors)) != self._layouts:
            raise ValueError("an array changed its type or shape while it was in use")
        self._known, self._array = found, np.array(found, np.int64)
        self._lenders = list(map(lender_of, tensors))
        self._loose = [t for t, by in zip(tensors, self._lenders, strict=True) if by is None]
        self._loose_known = list(map(Tensor.data_ptr, self._loose))
        return True

    def current(self, among: np.ndarray | None = None) -> np.ndarray:
        """Return addresses that are safe to read now."""
        if among is not None and len(among) < len(self._loose):
            self.refresh(among.tolist())
        elif self._loose and list(map(Tensor.data_ptr, self._loose)) != self._loose_known:
            self.refresh()
        return self._array


def _layout(tensor: Tensor) -> tuple:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


@helper
def pointer_into(array: np.ndarray, index: int) -> Any:
    """Return, within a kernel, a pointer to an element of an array that is indexed as if flat."""
    return pointer(int64(array.ctypes.data) + index * array.itemsize, array)
