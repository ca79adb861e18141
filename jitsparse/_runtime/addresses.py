"""Where tensors lie, for kernels that read more of them than a signature can hold."""

from collections.abc import Sequence

import numpy as np
import torch
from numba import int64
from torch import Tensor

from jitsparse._runtime.cpu import helper
from jitsparse._runtime.interop import lender_of
from jitsparse._runtime.simd import Pointer, pointer

#: A tensor's address, and its type, since new memory of another type may get the old address.
Place = tuple[int, torch.dtype]


class Addresses:
    """The addresses of some tensors, which `share_memory_` may move between any two batches.

    Asking a thousand tensors takes longer than gathering a batch. Memory that NumPy has lent is
    therefore held on to, so that its address stays safe to read until the next `refresh`. And a
    caller that will read few of the tensors gives their numbers as `among`.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._layouts = [_layout(tensor) for tensor in tensors]
        self._note(_places_of(tensors))

    def refresh(self, among: list[int] | None = None) -> bool:
        """Ask the tensors where they lie, and tell whether any has moved."""
        tensors = self._tensors
        if among is not None:
            places = _places_of([tensors[i] for i in among])
            if places == [self._places[i] for i in among]:
                return False
        places = _places_of(tensors)
        if places == self._places:
            return False
        if [_layout(tensor) for tensor in tensors] != self._layouts:
            raise ValueError("an array changed its type or shape while it was in use")
        self._note(places)
        return True

    def _note(self, places: list[Place]) -> None:
        self._places = places
        self._array = np.array([address for address, _ in places], np.int64)
        self._lenders = [lender_of(tensor) for tensor in self._tensors]
        # Those whose memory is torch's own, so that nothing here keeps it alive.
        unheld = [i for i, lender in enumerate(self._lenders) if lender is None]
        self._unheld = [self._tensors[i] for i in unheld]
        self._unheld_places = [places[i] for i in unheld]

    def have_their_types(self) -> bool:
        """Tell whether each tensor has the type that it had."""
        return [tensor.dtype for tensor in self._tensors] == [dtype for _, dtype in self._places]

    def current(self, among: np.ndarray | None = None) -> np.ndarray:
        """Return addresses that are safe to read now."""
        if among is not None and len(among) < len(self._unheld):
            self.refresh(among.tolist())
        elif self._unheld and _places_of(self._unheld) != self._unheld_places:
            self.refresh()
        return self._array


def _places_of(tensors: Sequence[Tensor]) -> list[Place]:
    return [(tensor.data_ptr(), tensor.dtype) for tensor in tensors]


def _layout(tensor: Tensor) -> tuple:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


@helper
def pointer_into(array: np.ndarray, index: int) -> Pointer:
    """Return, within a kernel, a pointer to an element of an array that is indexed as if flat."""
    return pointer(int64(array.ctypes.data) + index * array.itemsize, array)
