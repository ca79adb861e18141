"""Numba kernels of the sums. They read each value once, so a mapped matrix needs no memory."""

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.structure import Csr
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import (
    In,
    Out,
    parallel,
    part_range,
    part_rows,
    parts_for,
    summing_helper,
)
from jitsparse._runtime.dtypes import DTYPES, as_words
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.simd import load, store


def sum_rows(matrix: Csr, dtype: torch.dtype) -> Tensor:
    out = np.zeros(matrix.shape[0], DTYPES[dtype])
    indptr = structure.sound_indptr(matrix.indptr, matrix.indices)
    _sum_rows(parts_for(matrix.nnz // 2), indptr, _addends(matrix.values, dtype), out)
    return to_torch(out)


def parts_by_column(matrix: Csr) -> int:
    """Return the number of threads that pay, if each needs a result for every column."""
    return min(parts_for(matrix.nnz), max(matrix.nnz // max(4 * matrix.n_columns, 1), 1))


def sum_columns(matrix: Csr, dtype: torch.dtype) -> Tensor:
    parts = parts_by_column(matrix)
    sums, fault = np.zeros((parts, matrix.n_columns), DTYPES[dtype]), np.zeros(1, bool)
    _sum_columns(parts, to_numpy(matrix.indices), _addends(matrix.values, dtype), sums, fault)
    if fault[0]:
        matrix.raise_invalid()
    return to_torch(sums.sum(0))


def repeat(indptr: Tensor, indices: Tensor, per_row: Tensor) -> Tensor:
    out, bounds = (
        memory.empty((len(indices),), per_row.dtype),
        structure.sound_indptr(indptr, indices),
    )
    _repeat(parts_for(len(out) // 2), bounds, as_words(to_numpy(per_row)), as_words(out))
    return to_torch(out)


def _addends(values: Tensor, dtype: torch.dtype) -> np.ndarray:
    """Return values that Numba adds to `dtype` without leaving it."""
    array = to_numpy(values)
    signed = values.dtype is torch.bool or (values.dtype is torch.uint64 and dtype is torch.int64)
    return as_words(array) if signed else array


@summing_helper
def add_up(values: np.ndarray, start: int, stop: int, total: float) -> float:
    for entry in range(start, stop):
        total += load(values, entry)
    return total


@parallel
def _sum_rows(part: int, parts: int, indptr: In, values: In, out: Out) -> None:
    first, last = part_rows(indptr, part, parts)
    for row in range(first, last):
        out[row] = add_up(values, load(indptr, row), load(indptr, row + 1), out[row])


@parallel
def _sum_columns(part: int, parts: int, indices: In, values: In, sums: Out, fault: Out) -> None:
    """Add each part of the entries into a row of `sums`."""
    start, stop = part_range(len(indices), part, parts)
    own = sums[part]
    for entry in range(start, stop):
        column = load(indices, entry)
        if np.uint64(column) >= np.uint64(len(own)):
            fault[0] = True
            return
        store(own, column, load(own, column) + load(values, entry))


@parallel
def _repeat(part: int, parts: int, indptr: In, per_row: In, out: Out) -> None:
    first, last = part_rows(indptr, part, parts)
    for row in range(first, last):
        value = load(per_row, row)
        for entry in range(load(indptr, row), load(indptr, row + 1)):
            store(out, entry, value)
