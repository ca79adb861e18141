"""Checking the structure of a CSR matrix, within kernels and with errors that name the fault."""

from typing import NoReturn

import numpy as np
import torch
from numba import int64, uint64
from torch import Tensor

from jitsparse._compat.torch_private import count_writes
from jitsparse._runtime.backends import NUMBA, backend_of
from jitsparse._runtime.cpu import In, helper, kernel
from jitsparse._runtime.cuda import is_capturing
from jitsparse._runtime.mapping import file_of
from jitsparse._runtime.memo import Memo
from jitsparse._runtime.simd import bit_count, falls, load

LANES = 8  # columns that are compared at once within one row
COUNTED_LANES = 16  # the same within a block of rows
BLOCK_ROWS = 256  # rows that are checked together, so that a second pass finds them in the cache

_checked_widths = Memo[int]()  # by indices, a width that was found to hold them


@helper
def is_outside(column: int, width: int) -> bool:
    """Tell, in one comparison, whether a column is negative or too large."""
    return uint64(column) >= uint64(width)


@helper
def has_ends_within(indices: np.ndarray, start: int, stop: int, n_columns: int) -> bool:
    """Tell whether `indices[start:stop]`, if it ascends, lies within `range(n_columns)`."""
    return start == stop or (load(indices, start) >= 0) & (load(indices, stop - 1) < n_columns)


@helper
def is_canonical_row(indices: np.ndarray, start: int, stop: int, n_columns: int) -> bool:
    """Tell whether `indices[start:stop]` ascends strictly within `range(n_columns)`."""
    is_sound = has_ends_within(indices, start, stop, n_columns)
    last_vector = stop - 1 - LANES  # it overlaps the one before it
    if last_vector < start:
        for entry in range(start, stop - 1):
            is_sound &= load(indices, entry) < load(indices, entry + 1)
        return is_sound
    for entry in range(start, last_vector, LANES):
        is_sound &= falls(indices, entry, LANES) == 0
    return is_sound & (falls(indices, last_vector, LANES) == 0)


@helper
def are_within(indices: np.ndarray, start: int, stop: int, n_columns: int) -> bool:
    """Tell whether some entries, of which there is at least one, have columns within the width."""
    lowest = highest = load(indices, start)
    for entry in range(start, stop):
        column = load(indices, entry)
        lowest, highest = min(lowest, column), max(highest, column)
    return lowest >= 0 and highest < n_columns


@helper
def are_canonical_rows(
    indptr: np.ndarray, indices: np.ndarray, first_row: int, stop_row: int, n_columns: int
) -> bool:
    """Do `is_canonical_row` for a run of rows, a block at a time."""
    for top in range(int64(first_row), stop_row, BLOCK_ROWS):
        bottom = min(top + BLOCK_ROWS, stop_row)
        if not _is_canonical_block(indptr, indices, top, bottom, n_columns):
            return False
    return True


@helper
def _is_canonical_block(
    indptr: np.ndarray, indices: np.ndarray, first_row: int, stop_row: int, n_columns: int
) -> bool:
    """Check some rows with no branch that depends on their lengths.

    The columns may fail to ascend only where a row begins, so the two counts must agree. If they
    do, the lowest and the highest column are at the ends of rows.
    """
    first_entry, stop_entry = int64(load(indptr, first_row)), int64(load(indptr, stop_row))
    if first_entry == stop_entry:
        return True
    lowest, highest = load(indices, first_entry), load(indices, stop_entry - 1)
    n_falls = _count_falls(indices, first_entry, stop_entry)
    n_falls_at_starts = 0
    for row in range(first_row, stop_row):
        start = int64(load(indptr, row))
        if first_entry < start < load(indptr, row + 1):
            first_column, column_before = load(indices, start), load(indices, start - 1)
            n_falls_at_starts += first_column <= column_before
            lowest, highest = min(lowest, first_column), max(highest, column_before)
    return n_falls == n_falls_at_starts and lowest >= 0 and highest < n_columns


@helper
def _count_falls(indices: np.ndarray, start: int, stop: int) -> int:
    """Count the entries of `indices[start:stop]` whose column is not below that of the next."""
    n_falls = 0
    while start + COUNTED_LANES < stop:
        n_falls += bit_count(falls(indices, start, COUNTED_LANES))
        start += COUNTED_LANES
    for entry in range(start, stop - 1):
        n_falls += load(indices, entry) >= load(indices, entry + 1)
    return n_falls


@helper
def is_sound_indptr(indptr: np.ndarray, nnz: int) -> bool:
    """Tell whether `indptr` rises from 0 to `nnz`."""
    if len(indptr) == 0:
        return False
    is_sound = load(indptr, 0) == 0 and load(indptr, len(indptr) - 1) == nnz
    for row in range(len(indptr) - 1):
        is_sound &= load(indptr, row) <= load(indptr, row + 1)
    return is_sound


@helper
def arrays_fit(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, n_rows: int) -> bool:
    """Tell whether three arrays describe `n_rows` rows, whatever their columns are."""
    nnz = len(indices)
    return len(indptr) == n_rows + 1 and len(values) == nnz and is_sound_indptr(indptr, nnz)


@kernel
def ascends_within(numbers: In, size: int) -> bool:
    """Tell whether a vector ascends strictly within `range(size)`."""
    return is_canonical_row(numbers, 0, len(numbers), size)


@kernel
def _all_canonical(indptr: In, indices: In, n_columns: int) -> bool:
    """Tell whether `indptr` is sound, and every row canonical."""
    if not is_sound_indptr(indptr, len(indices)):
        return False
    return are_canonical_rows(indptr, indices, 0, len(indptr) - 1, n_columns)


@kernel
def _is_sound_indptr(indptr: In, nnz: int) -> bool:
    return is_sound_indptr(indptr, nnz)


def check_sound_indptr(indptr: Tensor, indices: Tensor, *, trusted: bool = True) -> None:
    """Raise unless `indptr`, on the host, fits `indices`."""
    if not _is_sound_indptr(indptr, indices.numel()):
        n_rows = max(len(indptr) - 1, 0)
        raise_invalid(indptr, indices, (n_rows, 0), trusted=trusted)


def recheck(indptr: Tensor, indices: Tensor, n_columns: int) -> None:
    """Raise if a trusted structure has been broken, before torch's operations index with it.

    Numba's kernels notice by themselves. A GPU is waited for only after torch has written into the
    arrays, and never while a CUDA graph is being recorded.
    """
    if backend_of(indices.device) is NUMBA:
        return
    indptr_writes = count_writes(indptr)
    if not indices.is_cpu:
        if not (indptr_writes or count_writes(indices)):
            return
        checked_width = _checked_widths.get(indices, indptr_writes)
        if checked_width is not None and checked_width <= n_columns:
            return
        if is_capturing(indices.device):
            return
    check_bounds(indptr, indices, n_columns, trusted=True)
    _checked_widths.put(indices, n_columns, indptr_writes)


def check_one_value_each(indices: Tensor, values: Tensor) -> None:
    """Raise if the values of a matrix have been resized."""
    if values.shape != indices.shape:
        raise ValueError("the matrix changed after as_csr: its indices and values differ in number")


def check_bounds(indptr: Tensor, indices: Tensor, n_columns: int, *, trusted: bool) -> None:
    """Raise if the arrays point outside each other or the matrix. Rows may be in any order."""
    n_rows = len(indptr) - 1
    try:
        check_indptr(indptr, n_rows, len(indices))
        check_range(indices, n_columns)
    except ValueError:
        raise_invalid(indptr, indices, (n_rows, n_columns), trusted=trusted)


def check_ends(indptr: Tensor, n_rows: int, nnz: int) -> None:
    """Raise unless `indptr` has the right length, first value and last value."""
    if indptr.shape != (n_rows + 1,):
        raise ValueError(
            f"broken indptr (crow_indices): it needs {n_rows + 1} elements, "
            f"but has shape {tuple(indptr.shape)}"
        )
    first, last = int(indptr[0]), int(indptr[-1])
    if (first, last) != (0, nnz):
        raise ValueError(
            f"broken indptr (crow_indices): it must run from 0 to the number of entries, {nnz}, "
            f"but runs from {first} to {last}"
        )


def check_indptr(indptr: Tensor, n_rows: int, nnz: int) -> None:
    """Raise unless `indptr` rises from 0 to `nnz` in `n_rows` steps."""
    check_ends(indptr, n_rows, nnz)
    falls = indptr[1:] < indptr[:-1]
    if falls.any():
        row = int(falls.nonzero()[0])
        raise ValueError(
            f"broken indptr (crow_indices): it must never decrease, but falls from "
            f"{int(indptr[row])} to {int(indptr[row + 1])} after position {row}"
        )


def check_range(indices: Tensor, size: int, axis: str = "column") -> None:
    """Raise unless all `indices` lie in `range(size)`."""
    if indices.numel() == 0:
        return
    for index in map(int, torch.aminmax(indices)):
        if not 0 <= index < size:
            raise ValueError(
                f"{axis} index {index} is out of range for a matrix with {size} {axis}s"
            )


def check_compressed(
    indptr: Tensor, indices: Tensor, shape: tuple[int, int], axis: str = "column"
) -> bool:
    """Raise if the arrays are broken. Return whether the rows are sorted and free of repeats."""
    n_rows, n_columns = shape
    has_numba = backend_of(indices.device) is NUMBA
    if has_numba and indptr.shape == (n_rows + 1,) and _all_canonical(indptr, indices, n_columns):
        return True
    check_indptr(indptr, n_rows, len(indices))
    indices = _comparable(indices)
    check_range(indices, n_columns, axis)
    if has_numba:
        return False
    is_in_order = indices.new_ones(len(indices) + 1, dtype=torch.bool)
    is_in_order[1:-1] = indices[1:] > indices[:-1]
    is_in_order.index_fill_(0, indptr.long(), True)  # a row's first entry may be any column
    return bool(is_in_order.all())


def raise_invalid(
    indptr: Tensor, indices: Tensor, shape: tuple[int, int], *, trusted: bool
) -> NoReturn:
    """Raise the error for arrays in which a kernel met a fault.

    `trusted` arrays were valid once, or come from a file that should be, so the error says which.
    """
    try:
        check_indptr(indptr, shape[0], len(indices))
        check_range(_comparable(indices), shape[1])
        raise ValueError("the column indices of a row are not sorted and distinct")
    except ValueError as error:
        if not trusted:
            raise
        file = file_of(indices) or file_of(indptr)
        cause = f"{file.path} is damaged" if file else "the matrix changed after as_csr"
        raise ValueError(f"{cause}: {error}") from None


def _comparable(indices: Tensor) -> Tensor:
    """Widen the narrow unsigned indices of a compact file, which torch cannot compare."""
    return indices if indices.dtype.is_signed else indices.int()
