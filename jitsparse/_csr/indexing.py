"""`A[rows, columns]`: turning an index into calls of operators, in code that Dynamo traces."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.columns import take_columns, transpose
from jitsparse._ops.columns.choice import choice_of
from jitsparse._ops.rearranging import Arrays, IndexOverflow
from jitsparse._ops.rows.operators import take_rows
from jitsparse._ops.structure import Csr, shape_of
from jitsparse._runtime.arguments import is_scalar, position, positions
from jitsparse._runtime.backends import CPU
from jitsparse._runtime.interop import from_numpy

ALL = slice(None)


def split_key(key: Any) -> tuple[Any, Any]:
    """Return the index of the rows and that of the columns."""
    parts = [ALL if part is ... else part for part in (key if isinstance(key, tuple) else (key,))]
    if not 1 <= len(parts) <= 2:
        raise IndexError(f"a matrix takes one or two indices; got {len(parts)}. Use A[[0, 1, 2]]")
    rows, columns = (*parts, ALL)[:2]
    if not any(isinstance(part, slice) or is_scalar(part) for part in (rows, columns)):
        raise IndexError(
            "two index lists would pick single entries; for a submatrix, use A[rows][:, columns]"
        )
    return rows, columns


def select(matrix: Csr, rows: Any, columns: Any) -> Csr:
    """Return a copy of some rows and columns."""
    takes_columns = not _is_all(columns)
    if not (_is_all(rows) and takes_columns):
        index = _as_index(rows, shape_of(matrix)[0], "row")
        matrix = Csr(*_apply(take_rows, matrix, index), matrix.n_columns)
    if not takes_columns:
        return matrix
    if isinstance(columns, slice):
        chosen = range(matrix.n_columns)[columns]
        span = [chosen.start, chosen.stop, chosen.step]
        return Csr(*_apply(take_columns, matrix, None, span), len(chosen))
    index = _as_index(columns, matrix.n_columns, "column")
    arrays = _apply(take_columns, matrix, index, [])
    if index.dtype is not torch.bool:
        return Csr(*arrays, index.shape[0])
    if not (index.is_cpu or torch.compiler.is_compiling()):  # counting there would wait again
        return Csr(*arrays, choice_of(index, matrix.n_columns).width)
    return Csr(*arrays, index.nonzero().shape[0])


def transposed(matrix: Csr) -> Csr:
    return Csr(*_apply(transpose, matrix), shape_of(matrix)[0])


def _is_all(index: Any) -> bool:
    return isinstance(index, slice) and index.start is index.stop is index.step is None


def _apply(operator: Callable[..., Arrays], matrix: Csr, *arguments: Any) -> Arrays:
    """Return the `indptr`, indices and values of an operator's result."""
    try:
        values, indices, indptr = operator(*matrix, *arguments)
    except IndexOverflow:
        values, indices, indptr = operator(matrix.indptr.long(), *matrix[1:], *arguments)
    return indptr, indices, values


def _as_index(index: Any, size: int, axis: str) -> Tensor:
    """Return an index as a vector of numbers or a mask. The operators check its elements."""
    if not isinstance(index, Tensor):
        if isinstance(index, slice):
            chosen = range(size)[index]
            return torch.arange(len(chosen), device=CPU) * chosen.step + chosen.start
        if torch.compiler.is_compiling():
            index = torch.as_tensor(index, device=CPU)
        elif is_scalar(index):
            return from_numpy(np.array([position(index, size, axis)]))
        elif isinstance(index, np.ndarray) and index.shape == (size,) and index.dtype == bool:
            return from_numpy(np.ascontiguousarray(index))
        else:
            return from_numpy(positions(index, size, axis))
    if index.is_floating_point() or index.is_complex():
        raise TypeError(f"{axis}s must be integers or a boolean mask; got {index.dtype}")
    if index.ndim > 1:
        raise ValueError(f"{axis}s must be a vector; got shape {tuple(index.shape)}")
    return index if index.ndim else index[None]
