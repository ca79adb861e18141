"""Numba kernels of the reductions. They read each value once, and allocate only their results."""

import numpy as np
from numba import int32
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.structure import Csr
from jitsparse._ops.sums.cpu import parts_by_column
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
from jitsparse._runtime.dtypes import numpy_index_dtype
from jitsparse._runtime.interop import to_host_array, to_numpy, to_torch
from jitsparse._runtime.lanes import extreme
from jitsparse._runtime.simd import load, store

KINDS = "nonzero", "squares", "amax", "amin"
NONZERO, SQUARES, AMAX, AMIN = range(4)


def reduce(
    matrix: Csr, by_column: bool, kind: str, centers: Tensor | None, start: Tensor
) -> tuple[Tensor, Tensor]:
    given = KINDS.index(kind), to_numpy(matrix.values)
    middles = np.empty(0) if centers is None else to_numpy(centers.double().contiguous())
    if not by_column:
        indptr, out = (
            structure.sound_indptr(matrix.indptr, matrix.indices),
            to_host_array(start).copy(),
        )
        _reduce_rows(parts_for(matrix.nnz // 2), *given, middles, indptr, out)
        return to_torch(out).to(start.dtype), to_torch(np.diff(indptr).astype(np.int64))
    parts, fault = parts_by_column(matrix), np.zeros(1, bool)
    out, counter = np.tile(to_host_array(start), (parts, 1)), numpy_index_dtype(matrix.shape[0])
    out, stored = out.astype(counter) if kind == "nonzero" else out, np.zeros(out.shape, counter)
    _reduce_columns(parts, *given, middles, to_numpy(matrix.indices), out, stored, fault)
    if fault[0]:
        matrix.raise_invalid()
    combine = {"amax": np.max, "amin": np.min}.get(kind, np.sum)
    return to_torch(combine(out, 0)).to(start.dtype), to_torch(stored.sum(0, np.int64))


@summing_helper
def _squares(values: np.ndarray, start: int, stop: int, center: float) -> float:
    total = 0.0
    for entry in range(start, stop):
        total += (load(values, entry) - center) ** 2
    return total


@helper
def _count_nonzero(values: np.ndarray, start: int, stop: int) -> int:
    count = 0
    for first in range(start, stop, 1 << 30):
        own = int32(0)  # twice as many of these fit a vector
        for entry in range(first, min(first + (1 << 30), stop)):
            own = int32(own + (load(values, entry) != 0))
        count += own
    return count


@parallel
def _reduce_rows(
    part: int, parts: int, kind: int, values: In, centers: In, indptr: In, out: Out
) -> None:
    for row in range(*part_rows(indptr, part, parts)):
        start, stop = load(indptr, row), load(indptr, row + 1)
        if kind == NONZERO:
            store(out, row, _count_nonzero(values, start, stop))
        elif kind == SQUARES:
            store(out, row, _squares(values, start, stop, centers[row]))
        elif start < stop and kind == AMAX:
            store(out, row, extreme(values, start, stop, ">"))
        elif start < stop:
            store(out, row, extreme(values, start, stop, "<"))


@parallel
def _reduce_columns(
    part: int, parts: int, kind: int, values: In, centers: In, indices: In, results: Out,
    counts: Out, fault: Out,
) -> None:  # fmt: skip
    """Reduce each part of the entries into a row of `results`."""
    out, stored = results[part], counts[part]
    for entry in range(*part_range(len(indices), part, parts)):
        column, value = load(indices, entry), load(values, entry)
        if np.uint64(column) >= np.uint64(len(out)):
            fault[0] = True
            return
        so_far = load(out, column)
        if kind == NONZERO:
            store(out, column, so_far + (value != 0))
            continue
        store(stored, column, load(stored, column) + 1)
        if kind == SQUARES:
            store(out, column, so_far + (value - load(centers, column)) ** 2)
        elif (value > so_far if kind == AMAX else value < so_far) or value != value:
            store(out, column, value)
