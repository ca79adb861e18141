"""Checking the scalar and index arguments of public functions."""

import contextlib
import operator
import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._runtime.interop import as_tensor, to_numpy

#: The largest shape. The offsets of that many rows would take 8 TiB, and a column is an int64.
MOST_ROWS, MOST_COLUMNS = 2**40, 2**63 - 1


class ValueAndRuntimeError(ValueError, RuntimeError):
    """A bad value for which torch's function of the same name raises `RuntimeError`."""


class TypeAndRuntimeError(TypeError, RuntimeError):
    """A bad type for which torch's function of the same name raises `RuntimeError`."""


def integer(value: Any, name: str, minimum: int | None = None) -> int:
    """Return `value` as an int, or raise if it is a bool, no integer, or below `minimum`."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} must be an integer; got {type(value).__name__} {value!r}"
        ) from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {number}")
    return number


def check_shape(n_rows: int, n_columns: int = 0) -> None:
    """Raise if a matrix would be larger than jitsparse's limits."""
    if n_rows > MOST_ROWS:
        raise ValueError(f"a matrix cannot have {n_rows:,} rows: the limit is 2**40")
    if n_columns > MOST_COLUMNS:
        raise ValueError(f"a matrix cannot have {n_columns:,} columns: the limit is 2**63 - 1")


def axis(dim: Any, ndim: int) -> int:
    """Return `dim` as a non-negative axis, or raise what torch raises."""
    dim = integer(dim, "dim")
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


def position(index: Any, size: int, axis: str = "row") -> int:
    """Return one index into `size` rows or columns as a non-negative int."""
    if getattr(index, "dtype", None) is torch.bool:
        index = bool(index)
    row = integer(index, f"a {axis} number")
    if not -size <= row < size:
        raise IndexError(f"{axis} {row} is out of range for {size} {axis}s")
    return row % size


def positions(rows: Any, size: int, axis: str = "row") -> np.ndarray:
    """Return a selection of rows or columns as a contiguous int64 array within `range(size)`."""
    if type(rows) is list and rows and type(rows[0]) is int:
        with contextlib.suppress(struct.error):  # three times faster than NumPy's conversion
            rows = np.frombuffer(struct.pack(f"{len(rows)}q", *rows), np.int64)
    ready = type(rows) is np.ndarray and rows.dtype == np.int64 and rows.strides == (8,)
    if ready and np.maximum.reduce(rows.view(np.uint64), initial=0) < size:  # negatives wrap high
        return rows
    if isinstance(rows, slice):
        return np.arange(*rows.indices(size), dtype=np.int64)
    if isinstance(rows, range):
        for end in (*rows[:1], *rows[-1:]):
            position(end, size, axis)
        rows = np.arange(rows.start, rows.stop, rows.step, dtype=np.int64)
    elif isinstance(rows, Tensor) or hasattr(rows, "__cuda_array_interface__"):
        rows = as_tensor(rows, f"{axis}s")
        if rows.is_floating_point():
            raise TypeError(f"{axis}s must be integers or a boolean mask; got {rows.dtype}")
        rows = to_numpy(rows.cpu())
    array = np.asarray(rows)
    if array.ndim != 1:
        raise (ValueError if array.ndim else TypeError)(
            f"{axis}s must be a list, range, slice, vector or boolean mask; "
            f"got {type(rows).__name__} of shape {array.shape}"
        )
    if array.dtype.kind == "b":
        if len(array) != size:
            raise IndexError(f"a mask of length {len(array)} does not match {size} {axis}s")
        return np.flatnonzero(array)
    if not len(array):
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iu":
        if array.dtype.kind == "O" or isinstance(rows, list | tuple):  # huge or mixed integers
            return np.array([position(row, size, axis) for row in rows], np.int64)
        raise TypeError(f"{axis}s must be integers or a boolean mask; got {array.dtype}")
    lowest = int(array.min())
    position(lowest, size, axis)
    position(int(array.max()), size, axis)
    array = np.require(array, np.int64, ["C", "A"])
    return array % size if lowest < 0 else array
