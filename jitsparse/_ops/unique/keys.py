"""Turning elements of any type into integer keys that sort as the elements do."""

from typing import NamedTuple

import numpy as np
import torch
from numba import int64

from jitsparse._runtime.cpu import helper
from jitsparse._runtime.dtypes import DTYPES, SIGNED

#: How to read an element's bits, which arrive as a signed integer of its size: a mask to flip for
#: integers, and for floats the bits of infinity and the mask of the magnitude.
Code = tuple[int, int, int]


def _code(dtype: torch.dtype) -> Code:
    signed = SIGNED[dtype.itemsize]
    if dtype.is_floating_point:
        infinity = torch.tensor(torch.inf, dtype=dtype, device="cpu").view(signed)
        return 0, int(infinity), torch.iinfo(signed).max
    return 0 if dtype.is_signed else torch.iinfo(signed).min, 0, 0


CODES = {dtype: _code(dtype) for dtype in DTYPES}


class Wanted(NamedTuple):
    inverse: bool
    counts: bool


#: The bits of the distinct values, the inverse and the counts. What was not wanted is empty.
Found = tuple[np.ndarray, np.ndarray, np.ndarray]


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
    return -key | ~mask if key < 0 else key


@helper
def digit(key: int, lowest: int, shift: int) -> int:
    """Return `(key - lowest) >> shift`, even if the difference overflows int64."""
    return int64((np.uint64(key) - np.uint64(lowest)) >> np.uint64(shift))


@helper
def scramble(number: int, size: int) -> int:
    """Return a hash of `number` within `range(size)`, for a size below 2**32."""
    mixed = np.uint64(number) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
    return int64((mixed >> np.uint64(32)) * np.uint64(size) >> np.uint64(32))
