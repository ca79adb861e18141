"""Turning elements of any type into integer keys that sort as the elements do."""

from typing import NamedTuple

import numpy as np
import torch
from numba import int64

from jitsparse._runtime import memory
from jitsparse._runtime.cpu import Out, helper
from jitsparse._runtime.dtypes import DTYPES, SIGNED

#: How to read an element's bits, which arrive as a signed integer of its size: a mask to flip for
#: integers, and for floats the bits of infinity and the mask of the magnitude.
Code = tuple[int, int, int]


def _code(dtype: torch.dtype) -> Code:
    signed = SIGNED[dtype.itemsize]
    if dtype.is_floating_point:
        infinity = torch.tensor(torch.inf, dtype=dtype, device="cpu").view(signed)
        return 0, int(infinity), torch.iinfo(signed).max
    flip = 0 if dtype.is_signed else torch.iinfo(signed).min
    return flip, 0, 0


CODES = {dtype: _code(dtype) for dtype in DTYPES}


class Wanted(NamedTuple):
    """Which results are asked for, besides the distinct values."""

    inverse: bool
    counts: bool


class Distinct(NamedTuple):
    """The bits of the distinct values, the inverse and the counts. What was not wanted is empty."""

    values: Out
    inverse: Out
    counts: Out

    @classmethod
    def empty(cls, bits: np.ndarray, size: int, wanted: Wanted) -> "Distinct":
        """Allocate the results for elements that have `size` distinct values."""
        values = memory.empty((size,), SIGNED[bits.itemsize])
        inverse = memory.empty((len(bits) if wanted.inverse else 0,), torch.int64)
        counts = memory.empty((size if wanted.counts else 0,), torch.int64)
        return cls(values, inverse, counts)


class Grid(NamedTuple):
    """The keys `lowest + (slot << shift)`, for each slot in `range(n_slots)`."""

    lowest: int
    shift: int
    n_slots: int


@helper
def encode(bits: int, code: Code) -> int:
    """Return an element's key, which fits its size. Both zeros share one, and so do all NaNs."""
    flip, infinity, mask = code
    if not infinity:
        return bits ^ flip
    magnitude = bits & mask
    if magnitude > infinity:
        return infinity + 1
    return -magnitude if bits < 0 else magnitude


@helper
def decode(key: int, code: Code) -> int:
    """Return the bits of an element that has `key`."""
    flip, infinity, mask = code
    if not infinity:
        return key ^ flip
    return (-key | ~mask) if key < 0 else key


@helper
def digit(key: int, lowest: int, shift: int) -> int:
    """Return `(key - lowest) >> shift`, even if the difference overflows int64."""
    return int64((np.uint64(key) - np.uint64(lowest)) >> np.uint64(shift))


@helper
def scramble(number: int, size: int) -> int:
    """Return a hash of `number` within `range(size)`, for a size below 2**32."""
    mixed = np.uint64(number) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    fraction = mixed >> np.uint64(32)  # of 2**32
    return int64((fraction * np.uint64(size)) >> np.uint64(32))
