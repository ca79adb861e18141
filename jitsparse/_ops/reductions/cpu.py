"""Numba kernels of the reductions. They read each value once, and allocate only their results."""

from typing import NamedTuple

import numpy as np
import torch
from numba import int32
from torch import Tensor

from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import sound_indptr
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import (
    In,
    Out,
    helper,
    parallel,
    part_range,
    part_rows,
    parts_for,
    summing_helper,
)
from jitsparse._runtime.dtypes import DTYPES, as_words, numpy_index_dtype
from jitsparse._runtime.interop import to_host_array, to_numpy, to_torch
from jitsparse._runtime.lanes import extreme
from jitsparse._runtime.simd import load, store

NONZERO, SQUARES, AMAX, AMIN = range(4)
KINDS = {"nonzero": NONZERO, "squares": SQUARES, "amax": AMAX, "amin": AMIN}
ENTRIES_PER_RESULT = 4  # the fewest for each column that pay for one more thread's results


def sum_rows(matrix: Csr, dtype: torch.dtype) -> Tensor:
    """Return the sum of each row, in `dtype`."""
    indptr = sound_indptr(matrix.indptr, matrix.indices)
    sums = np.zeros(matrix.shape[0], DTYPES[dtype])
    _sum_rows(parts_for(matrix.nnz // 2), indptr, _addends(matrix.values, dtype), sums)
    return to_torch(sums)


def sum_columns(matrix: Csr, dtype: torch.dtype) -> Tensor:
    """Return the sum of each column, in `dtype`."""
    parts = _parts_by_column(matrix)
    sums = np.zeros((parts, matrix.n_columns), DTYPES[dtype])
    if not _sum_columns(parts, matrix.indices, _addends(matrix.values, dtype), sums):
        matrix.raise_invalid()
    return to_torch(sums.sum(0))


def repeat(indptr: Tensor, indices: Tensor, per_row: Tensor) -> Tensor:
    """Return each row's element of `per_row`, once for each of its entries."""
    bounds = sound_indptr(indptr, indices)
    out = memory.empty((len(indices),), per_row.dtype)
    _repeat(parts_for(len(out) // 2), bounds, as_words(to_numpy(per_row)), as_words(out))
    return to_torch(out)


class _Reduction(NamedTuple):
    """What is reduced, and how."""

    kind: int
    values: In
    centers: In  # for `SQUARES`, and otherwise empty

    @classmethod
    def of(cls, matrix: Csr, kind: str, centers: Tensor | None) -> "_Reduction":
        array = np.empty(0) if centers is None else to_numpy(centers.double().contiguous())
        return cls(KINDS[kind], to_numpy(matrix.values), array)


def reduce_rows(
    matrix: Csr, kind: str, centers: Tensor | None, initial: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each row's result, which is its `initial` one if it is empty, and its length."""
    indptr = sound_indptr(matrix.indptr, matrix.indices)
    results = to_host_array(initial).copy()
    _reduce_rows(parts_for(matrix.nnz // 2), _Reduction.of(matrix, kind, centers), indptr, results)
    lengths = np.diff(indptr).astype(np.int64)
    return to_torch(results).to(initial.dtype), to_torch(lengths)


def reduce_columns(
    matrix: Csr, kind: str, centers: Tensor | None, initial: Tensor
) -> tuple[Tensor, Tensor]:
    """Do `reduce_rows` for each column."""
    parts = _parts_by_column(matrix)
    count_dtype = numpy_index_dtype(matrix.shape[0])
    results = np.tile(to_host_array(initial), (parts, 1))
    if kind == "nonzero":
        results = results.astype(count_dtype)
    counts = np.zeros(results.shape, count_dtype)
    reduction = _Reduction.of(matrix, kind, centers)
    if not _reduce_columns(parts, reduction, matrix.indices, results, counts):
        matrix.raise_invalid()
    combine = {"amax": np.max, "amin": np.min}.get(kind, np.sum)
    return to_torch(combine(results, 0)).to(initial.dtype), to_torch(counts.sum(0, np.int64))


def _parts_by_column(matrix: Csr) -> int:
    """Return the number of threads that pay, if each needs a result for every column."""
    most = matrix.nnz // max(ENTRIES_PER_RESULT * matrix.n_columns, 1)
    return min(parts_for(matrix.nnz), max(most, 1))


def _addends(values: Tensor, dtype: torch.dtype) -> np.ndarray:
    """Return values that Numba adds to `dtype` without leaving it."""
    array = to_numpy(values)
    would_become_floats = values.dtype is torch.uint64 and dtype is torch.int64
    return as_words(array) if would_become_floats or values.dtype is torch.bool else array


@summing_helper
def add_up(values: np.ndarray, start: int, stop: int, total: float) -> float:
    """Return `total + sum(values[start:stop])`."""
    for entry in range(start, stop):
        total += load(values, entry)
    return total


@parallel
def _sum_rows(part: int, parts: int, indptr: In, values: In, sums: Out) -> None:
    """Add each row's `values` to its element of `sums`."""
    for row in range(*part_rows(indptr, part, parts)):
        sums[row] = add_up(values, load(indptr, row), load(indptr, row + 1), sums[row])


@parallel
def _sum_columns(part: int, parts: int, indices: In, values: In, sums: Out) -> bool:
    """Add this part's entries into its row of `sums`. Tell whether their columns are in range."""
    part_sums = sums[part]
    for entry in range(*part_range(len(indices), part, parts)):
        column = load(indices, entry)
        if np.uint64(column) >= np.uint64(len(part_sums)):
            return False
        store(part_sums, column, load(part_sums, column) + load(values, entry))
    return True


@parallel
def _repeat(part: int, parts: int, indptr: In, per_row: In, out: Out) -> None:
    """Write each row's element of `per_row` at all its entries in `out`."""
    for row in range(*part_rows(indptr, part, parts)):
        value = load(per_row, row)
        for entry in range(load(indptr, row), load(indptr, row + 1)):
            store(out, entry, value)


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
def _reduce_rows(part: int, parts: int, reduction: _Reduction, indptr: In, results: Out) -> None:
    """Write each row's result. The extreme of an empty row is left as it is."""
    kind, values, centers = reduction
    for row in range(*part_rows(indptr, part, parts)):
        start, stop = load(indptr, row), load(indptr, row + 1)
        if kind == NONZERO:
            store(results, row, _count_nonzero(values, start, stop))
        elif kind == SQUARES:
            store(results, row, _sum_of_squares(values, start, stop, centers[row]))
        elif start < stop and kind == AMAX:
            store(results, row, extreme(values, start, stop, ">"))
        elif start < stop:
            store(results, row, extreme(values, start, stop, "<"))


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
        if np.uint64(column) >= np.uint64(len(part_results)):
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
