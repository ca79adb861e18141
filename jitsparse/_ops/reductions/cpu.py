"""Numba kernels of the reductions. They read each value once, and allocate only their results."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numba import int32
from torch import Tensor

from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import check_sound_indptr, is_outside, is_sound_indptr
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import (
    ROW_WORK,
    In,
    Out,
    RawIn,
    RawOut,
    helper,
    parallel,
    part_range,
    part_rows,
    parts_for,
    summing_helper,
)
from jitsparse._runtime.dtypes import DTYPES, SIGNED, in_dtype, numpy_index_dtype
from jitsparse._runtime.interop import to_host_array, to_torch
from jitsparse._runtime.lanes import extreme
from jitsparse._runtime.simd import fill, load, store, zero_of

NONZERO, SQUARES, AMAX, AMIN = range(4)
KINDS = {"nonzero": NONZERO, "squares": SQUARES, "amax": AMAX, "amin": AMIN}
ENTRIES_PER_RESULT = 4  # the fewest for each column that pay for one more thread's results
LANES = 16  # entries that are filled at once

_NO_CENTERS = torch.empty(0, dtype=torch.float64, device="cpu")


def sum_rows(matrix: Csr, dtype: torch.dtype) -> Tensor:
    """Return the sum of each row, in `dtype`."""
    indptr, _, values, _ = matrix
    sums = memory.new_tensor((indptr.numel() - 1,), dtype)
    if not _sum_rows(_parts_by_row(matrix), indptr, _addends(values, dtype), sums):
        matrix.raise_invalid()
    return sums


def sum_columns(matrix: Csr, dtype: torch.dtype) -> Tensor:
    """Return the sum of each column, in `dtype`."""
    parts = _parts_by_column(matrix)
    sums = np.zeros((parts, matrix.n_columns), DTYPES[dtype])
    if not _sum_columns(parts, matrix.indices, _addends(matrix.values, dtype), sums):
        matrix.raise_invalid()
    return to_torch(functools.reduce(np.add, sums))


def repeat(indptr: Tensor, indices: Tensor, per_row: Tensor) -> Tensor:
    """Return each row's element of `per_row`, once for each of its entries."""
    out = memory.new_tensor(indices.shape, per_row.dtype)
    if not _repeat(parts_for(indices.numel() // 2 + per_row.numel()), indptr, per_row, out):
        check_sound_indptr(indptr, indices)
    return out


class _Reduction(NamedTuple):
    """What is reduced, and how."""

    kind: int
    values: In
    centers: In  # for `SQUARES`, and otherwise empty

    @classmethod
    def of(cls, matrix: Csr, kind: str, centers: Tensor | None) -> "_Reduction":
        array = _NO_CENTERS if centers is None else in_dtype(centers, torch.float64)
        return cls(KINDS[kind], matrix.values, array)  # type: ignore[arg-type]


def reduce_rows(
    matrix: Csr, kind: str, centers: Tensor | None, initial: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each row's result, written over its `initial` one, and its length."""
    lengths = memory.new_tensor(initial.shape, torch.int64)
    reduction = _Reduction.of(matrix, kind, centers)
    if not _reduce_rows(_parts_by_row(matrix), reduction, matrix.indptr, initial, lengths):
        matrix.raise_invalid()
    return initial, lengths


def reduce_columns(
    matrix: Csr, kind: str, centers: Tensor | None, initial: Tensor
) -> tuple[Tensor, Tensor]:
    """Do `reduce_rows` for each column."""
    parts = _parts_by_column(matrix)
    count_dtype = numpy_index_dtype(matrix.nnz)  # narrow counters stay in the cache
    results = to_host_array(initial)[None].repeat(parts, 0)
    if kind == "nonzero":
        results = results.astype(count_dtype)
    counts = np.zeros(results.shape, count_dtype)
    reduction = _Reduction.of(matrix, kind, centers)
    if not _reduce_columns(parts, reduction, matrix.indices, results, counts):
        matrix.raise_invalid()
    combine = {"amax": np.maximum, "amin": np.minimum}.get(kind, np.add)
    combined = to_torch(functools.reduce(combine, results))
    return in_dtype(combined, initial.dtype), to_torch(np.add.reduce(counts, 0, np.int64))


def _parts_by_row(matrix: Csr) -> int:
    return parts_for(matrix.nnz // 2 + 4 * ROW_WORK * matrix.indptr.numel())


def _parts_by_column(matrix: Csr) -> int:
    """Return the number of threads that pay, if each needs a result for every column."""
    most = matrix.nnz // max(ENTRIES_PER_RESULT * matrix.n_columns, 1)
    return min(parts_for(matrix.nnz), max(most, 1))


def _addends(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return values that Numba adds to `dtype` without leaving it."""
    would_become_floats = values.dtype is torch.uint64 and dtype is torch.int64
    if would_become_floats or values.dtype is torch.bool:
        return values.view(SIGNED[values.itemsize])
    return values


@summing_helper
def add_up(values: np.ndarray, start: int, stop: int, total: float) -> float:
    """Return `total + sum(values[start:stop])`."""
    for entry in range(start, stop):
        total += load(values, entry)
    return total


@parallel
def _sum_rows(part: int, parts: int, indptr: In, values: In, sums: Out) -> bool:
    """Write the sum of each row's `values`. Tell whether `indptr` is sound."""
    if not is_sound_indptr(indptr, len(values)):
        return False
    for row in range(*part_rows(indptr, part, parts)):
        sums[row] = add_up(values, load(indptr, row), load(indptr, row + 1), zero_of(sums))
    return True


@parallel
def _sum_columns(part: int, parts: int, indices: In, values: In, sums: Out) -> bool:
    """Add this part's entries into its row of `sums`. Tell whether their columns are in range."""
    part_sums = sums[part]
    for entry in range(*part_range(len(indices), part, parts)):
        column = load(indices, entry)
        if is_outside(column, len(part_sums)):
            return False
        store(part_sums, column, load(part_sums, column) + load(values, entry))
    return True


@parallel
def _repeat(part: int, parts: int, indptr: In, per_row: RawIn, out: RawOut) -> bool:
    """Write each row's element of `per_row` at all its entries. Tell whether `indptr` is sound.

    A row is filled in whole vectors, and the rows that follow overwrite what spills over.
    """
    if not is_sound_indptr(indptr, len(out)):
        return False
    first_row, stop_row = part_rows(indptr, part, parts)
    for row in range(first_row, stop_row):
        value = load(per_row, row)
        start, stop = load(indptr, row), load(indptr, row + 1)
        if stop + LANES <= load(indptr, stop_row):
            for entry in range(start, stop, LANES):
                fill(out, entry, value, LANES)
        else:
            for entry in range(start, stop):
                store(out, entry, value)
    return True


@summing_helper
def _sum_of_squares(values: np.ndarray, start: int, stop: int, center: float) -> float:
    total = 0.0
    for entry in range(start, stop):
        total += (load(values, entry) - center) ** 2
    return total


@helper
def _count_nonzero(values: np.ndarray, start: int, stop: int) -> int:
    """Count in int32, of which twice as many fit a vector, in runs that cannot overflow it."""
    run = 1 << 30
    count = 0
    for first in range(start, stop, run):
        run_count = int32(0)
        for entry in range(first, min(first + run, stop)):
            run_count = int32(run_count + (load(values, entry) != 0))
        count += run_count
    return count


@parallel
def _reduce_rows(
    part: int, parts: int, reduction: _Reduction, indptr: In, results: Out, lengths: Out
) -> bool:
    """Write each row's result and length. Tell whether `indptr` is sound.

    The extreme of an empty row is left as it is.
    """
    kind, values, centers = reduction
    if not is_sound_indptr(indptr, len(values)):
        return False
    for row in range(*part_rows(indptr, part, parts)):
        start, stop = load(indptr, row), load(indptr, row + 1)
        store(lengths, row, stop - start)
        if kind == NONZERO:
            store(results, row, _count_nonzero(values, start, stop))
        elif kind == SQUARES:
            store(results, row, _sum_of_squares(values, start, stop, centers[row]))
        elif start < stop and kind == AMAX:
            store(results, row, extreme(values, start, stop, ">"))
        elif start < stop:
            store(results, row, extreme(values, start, stop, "<"))
    return True


@parallel
def _reduce_columns(
    part: int, parts: int, reduction: _Reduction, indices: In, results: Out, counts: Out
) -> bool:
    """Reduce this part's entries into its row of `results`, and count them in that of `counts`.

    Tell whether their columns are in range.
    """
    kind, values, centers = reduction
    part_results, part_counts = results[part], counts[part]
    for entry in range(*part_range(len(indices), part, parts)):
        column, value = load(indices, entry), load(values, entry)
        if is_outside(column, len(part_results)):
            return False
        so_far = load(part_results, column)
        if kind == NONZERO:
            store(part_results, column, so_far + (value != 0))
            continue
        store(part_counts, column, load(part_counts, column) + 1)
        if kind == SQUARES:
            store(part_results, column, so_far + (value - load(centers, column)) ** 2)
            continue
        is_better = value > so_far if kind == AMAX else value < so_far
        is_nan = value != value
        if is_better or is_nan:
            store(part_results, column, value)
    return True
