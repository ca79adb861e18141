"""Checking the scalar and index arguments of public functions."""

import contextlib
import operator
import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._runtime.interop import as_tensor, to_numpy

MOST_ROWS = 2**40  # their offsets alone would take 8 TiB
MOST_COLUMNS = 2**63 - 1  # a column is an int64


class ValueAndRuntimeError(ValueError, RuntimeError):
    """A bad value for which torch's function of the same name raises `RuntimeError`."""


class TypeAndRuntimeError(TypeError, RuntimeError):
    """A bad type for which torch's function of the same name raises `RuntimeError`."""


def as_integer(value: Any, name: str, minimum: int | None = None) -> int:
    """Return `value` as an int, or raise if it is a bool, no integer, or below `minimum`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer; got {type(value).__name__} {value!r}")
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {number}")
    return number


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide integers, and round up."""
    return -(-dividend // divisor)


def check_shape(n_rows: int, n_columns: int = 0) -> None:
    """Raise if a matrix would be larger than jitsparse's limits."""
    if n_rows > MOST_ROWS:
        raise ValueError(f"a matrix cannot have {n_rows:,} rows: the limit is 2**40")
    if n_columns > MOST_COLUMNS:
        raise ValueError(f"a matrix cannot have {n_columns:,} columns: the limit is 2**63 - 1")


def as_axis(dim: int, ndim: int) -> int:
    """Return `dim` as a non-negative axis, or raise what torch raises."""
    dim = as_integer(dim, "dim")
    if ndim == 0:
        raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
    if not -ndim <= dim < ndim:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], "
            f"but got {dim})"
        )
    return dim % ndim


def is_scalar(index: object) -> bool:
    """Tell whether `index` names one position instead of several."""
    if isinstance(index, slice):  # Dynamo in torch 2.8 fails on its attributes
        return False
    return isinstance(index, (int, float, np.generic)) or getattr(index, "ndim", None) == 0


def as_position(index: object, size: int, axis: str = "row") -> int:
    """Return one index into `size` rows or columns as a non-negative int."""
    if getattr(index, "dtype", None) is torch.bool:
        index = bool(index)  # so that it is refused as Python's own is
    number = as_integer(index, f"a {axis} number")
    if not -size <= number < size:
        raise IndexError(f"{axis} {number} is out of range for {size} {axis}s")
    return number % size


def as_positions(index: Any, size: int, axis: str = "row") -> np.ndarray:
    """Return a selection of rows or columns as a contiguous int64 array within `range(size)`."""
    if type(index) is list and index and type(index[0]) is int:
        with contextlib.suppress(struct.error):  # three times faster than NumPy's conversion
            index = np.frombuffer(struct.pack(f"{len(index)}q", *index), np.int64)
    elif isinstance(index, Tensor) or hasattr(index, "__cuda_array_interface__"):
        tensor = as_tensor(index, f"{axis}s")
        if tensor.is_floating_point():
            raise TypeError(f"{axis}s must be integers or a boolean mask; got {tensor.dtype}")
        index = to_numpy(tensor if tensor.is_cpu else tensor.cpu())
    if type(index) is np.ndarray and index.dtype == np.int64 and index.strides == (8,):
        highest = np.maximum.reduce(index.view(np.uint64), initial=0)  # negatives wrap high
        if highest < size:
            return index

    if isinstance(index, slice):
        return np.arange(*index.indices(size), dtype=np.int64)
    if isinstance(index, range):
        for end in (*index[:1], *index[-1:]):  # before a huge one is listed
            as_position(end, size, axis)
        index = np.arange(index.start, index.stop, index.step, dtype=np.int64)
    return _positions_of_vector(index, size, axis)


def _positions_of_vector(index: Any, size: int, axis: str) -> np.ndarray:
    """Do `as_positions` on the numbers or the mask in a list or a host array."""
    array = np.asarray(index)
    if array.ndim != 1:
        error = ValueError if array.ndim else TypeError
        raise error(
            f"{axis}s must be a list, range, slice, vector or boolean mask; "
            f"got {type(index).__name__} of shape {array.shape}"
        )
    if array.dtype.kind == "b":
        if len(array) != size:
            raise IndexError(f"a mask of length {len(array)} does not match {size} {axis}s")
        return np.flatnonzero(array)
    if len(array) == 0:
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iu":
        if array.dtype.kind == "O" or isinstance(index, list | tuple):  # huge or mixed integers
            return np.array([as_position(number, size, axis) for number in index], np.int64)
        raise TypeError(f"{axis}s must be integers or a boolean mask; got {array.dtype}")

    lowest, highest = int(array.min()), int(array.max())
    as_position(lowest, size, axis)
    as_position(highest, size, axis)
    array = np.require(array, np.int64, ["C_CONTIGUOUS", "ALIGNED"])
    return array % size if lowest < 0 else array
