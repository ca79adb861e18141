"""`A[rows, columns]`: turning an index into calls of operators, in code that Dynamo traces."""

from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.columns import take_columns, transpose
from jitsparse._ops.columns.choice import choice_of
from jitsparse._ops.entries import filter_entries, look_up
from jitsparse._ops.picking import sample_entries
from jitsparse._ops.rows.operators import take_rows
from jitsparse._ops.structure import Csr, shape_of
from jitsparse._ops.structure.rearranging import apply
from jitsparse._runtime.arguments import as_position, as_positions, is_scalar
from jitsparse._runtime.backends import CPU
from jitsparse._runtime.hints import Numbers, Position, Positions
from jitsparse._runtime.interop import as_operand, from_numpy
from jitsparse._runtime.tracing import guard_or_false

ALL = slice(None)

#: What chooses along one axis.
Index: TypeAlias = Position | Positions
#: What stands between the brackets.
Key: TypeAlias = Index | EllipsisType | tuple[Index | EllipsisType, ...]


def split_key(key: Key) -> tuple[Index, Index]:
    """Return the index of the rows and that of the columns."""
    parts = key if isinstance(key, tuple) else (key,)
    if not 1 <= len(parts) <= 2:
        raise IndexError(f"a matrix takes one or two indices; got {len(parts)}. Use A[[0, 1, 2]]")
    rows = parts[0]
    columns = parts[1] if len(parts) == 2 else ALL
    return ALL if rows is ... else rows, ALL if columns is ... else columns


def picks_elements(rows: Index, columns: Index) -> bool:
    """Tell whether two indices are both numbers or both lists."""
    has_slice = isinstance(rows, slice) or isinstance(columns, slice)
    return not has_slice and is_scalar(rows) == is_scalar(columns)


def picks_grid(rows: Index, columns: Index) -> bool:
    """Tell whether two indices are arrays, of which one has several dimensions."""
    has_slice = isinstance(rows, slice) or isinstance(columns, slice)
    return not has_slice and (_is_nested(rows) or _is_nested(columns))


def _is_nested(index: Index) -> bool:
    if isinstance(index, (list, tuple)):
        return len(index) > 0 and isinstance(index[0], (list, tuple))
    return getattr(index, "ndim", 1) > 1


def broadcast(rows: Any, columns: Any) -> tuple[Tensor, Tensor]:
    """Return two arrays of integers in the shape that they broadcast to."""
    row_numbers, column_numbers = _as_integers(rows, "rows"), _as_integers(columns, "columns")
    try:
        row_grid, column_grid = torch.broadcast_tensors(row_numbers, column_numbers)
    except RuntimeError:
        raise IndexError(
            f"rows of shape {tuple(row_numbers.shape)} and columns of shape "
            f"{tuple(column_numbers.shape)} do not broadcast. For a row number beside each row of "
            "columns, write rows[:, None]"
        ) from None
    return row_grid, column_grid


def _as_integers(index: Any, name: str) -> Tensor:
    is_number = isinstance(index, (int, np.integer))
    numbers = torch.tensor(index, device=CPU) if is_number else as_vector(index, name, torch.int64)
    if numbers.is_floating_point() or numbers.is_complex() or numbers.dtype is torch.bool:
        raise TypeError(f"{name} must be integers in order to broadcast; got {numbers.dtype}")
    return numbers


def paired(shape: tuple[int, int], rows: Index, columns: Index) -> tuple[Tensor, Tensor]:
    """Return two indices as vectors of numbers. One of length 1 is repeated to fit the other."""
    row_numbers = _as_numbers(rows, shape[0], "row")
    column_numbers = _as_numbers(columns, shape[1], "column")
    if guard_or_false(row_numbers.shape[0] == 1):
        row_numbers = row_numbers.expand_as(column_numbers)
    if guard_or_false(column_numbers.shape[0] == 1):
        column_numbers = column_numbers.expand_as(row_numbers)
    return row_numbers, column_numbers


def _as_numbers(index: Index, size: int, axis: str) -> Tensor:
    selection = as_selection(index, size, axis)
    if selection.dtype is not torch.bool:
        return selection
    if guard_or_false(selection.shape[0] != size):
        raise IndexError(f"a mask of length {len(selection)} does not match {size} {axis}s")
    return selection.nonzero()[:, 0]


def elements(matrix: Csr, rows: Index, columns: Index) -> Tensor:
    """Return the elements that two numbers, or two lists, name."""
    values, _ = look_up(*matrix, *paired(shape_of(matrix), rows, columns))
    return values[0] if is_scalar(rows) else values


def filtered(matrix: Csr, mask: Numbers) -> Csr:
    """Return the entries at which `mask` is true."""
    mask = as_vector(mask, "mask", torch.bool)
    if mask.dtype is not torch.bool:
        raise TypeError(f"mask must hold a bool for each entry; got {mask.dtype}")
    return apply(filter_entries, matrix, mask.to(matrix.values.device))


def sampled(matrix: Csr, k: int, rows: Index | None, generator: torch.Generator | None) -> Csr:
    """Return at most `k` random entries of each of some rows."""
    index = as_selection(ALL if rows is None else rows, shape_of(matrix)[0], "row")
    if generator is None:
        seed = torch.randint(2**62, (), device=CPU)
    else:
        seed = torch.randint(2**62, (), generator=generator, device=generator.device)
    return apply(sample_entries, matrix, index, min(k, 2**62), seed)


def as_vector(array: Numbers, name: str, if_empty: torch.dtype) -> Tensor:
    """Return an array as a tensor, or a list in the type that torch gives it."""
    if not isinstance(array, (list, tuple, range)):
        return as_operand(array, name)
    try:
        return torch.tensor(array, dtype=None if len(array) else if_empty, device=CPU)
    except (ValueError, RuntimeError) as error:
        if "overflow" not in str(error).lower():
            raise
        raise ValueError(f"{name} must fit in int64, whose limit is 2**63 - 1") from None


def select_rows(matrix: Csr, rows: Index) -> Csr:
    """Return a copy of some rows."""
    index = as_selection(rows, shape_of(matrix)[0], "row")
    return apply(take_rows, matrix, index)


def select_columns(matrix: Csr, columns: Index) -> Csr:
    """Return a copy of some columns."""
    if isinstance(columns, slice):
        chosen = range(matrix.n_columns)[columns]
        span = [chosen.start, chosen.stop, chosen.step]
        return apply(take_columns, matrix, None, span, width=len(chosen))
    index = as_selection(columns, matrix.n_columns, "column")
    if index.dtype is not torch.bool:
        width = index.shape[0]
    elif index.is_cpu or torch.compiler.is_compiling():
        width = index.nonzero().shape[0]
    else:  # counting on a GPU would wait for it again
        width = choice_of(index, matrix.n_columns).width
    return apply(take_columns, matrix, index, [], width=width)


def transposed(matrix: Csr) -> Csr:
    return apply(transpose, matrix, width=shape_of(matrix)[0])


def is_all(index: Index) -> bool:
    """Tell whether an index is a bare colon."""
    return isinstance(index, slice) and index.start is index.stop is index.step is None


def as_selection(index: Any, size: int, axis: str) -> Tensor:
    """Return an index as a vector of numbers or a mask. The operators check its elements."""
    if not isinstance(index, Tensor):
        if isinstance(index, slice):
            if is_all(index):
                return torch.arange(size, device=CPU)
            chosen = range(size)[index]
            return torch.arange(len(chosen), device=CPU) * chosen.step + chosen.start
        if torch.compiler.is_compiling():
            index = torch.as_tensor(index, device=CPU)
        elif is_scalar(index):
            return from_numpy(np.array([as_position(index, size, axis)]))
        elif isinstance(index, np.ndarray) and index.shape == (size,) and index.dtype == bool:
            return from_numpy(np.ascontiguousarray(index))
        else:
            return from_numpy(as_positions(index, size, axis))
    if index.is_floating_point() or index.is_complex():
        raise TypeError(f"{axis}s must be integers or a boolean mask; got {index.dtype}")
    if index.ndim > 1:
        raise ValueError(f"{axis}s must be a vector; got shape {tuple(index.shape)}")
    return index if index.ndim else index[None]
