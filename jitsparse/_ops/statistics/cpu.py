"""Numba kernels of the reductions. They read each value once, and allocate only their results."""

import numba
import numpy as np
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.structure import Csr
from jitsparse._ops.sums.cpu import parts_by_column
from jitsparse._runtime.cpu import In, Out, helper, parallel, parts_for, share, share_rows
from jitsparse._runtime.interop import as_array, to_numpy, to_torch
from jitsparse._runtime.simd import load, store

KINDS = "nonzero", "squares", "amax", "amin"
NONZERO, SQUARES, AMAX, AMIN = range(4)


def reduce(
    matrix: Csr, by_column: bool, kind: str, centers: Tensor | None, start: Tensor
) -> tuple[Tensor, Tensor]:
    given = KINDS.index(kind), to_numpy(matrix.values)
    middles = np.empty(0) if centers is None else to_numpy(centers.double().contiguous())
    if not by_column:
        indptr, out = structure.sound_indptr(matrix.indptr, matrix.indices), as_array(start).copy()
        _reduce_rows(parts_for(matrix.nnz // 2), *given, middles, indptr, out)
        return to_torch(out).to(start.dtype), to_torch(np.diff(indptr).astype(np.int64))
    parts, fault = parts_by_column(matrix), np.zeros(1, bool)
    out, stored = np.tile(as_array(start), (parts, 1)), np.zeros((parts, len(start)), np.int64)
    _reduce_columns(parts, *given, middles, to_numpy(matrix.indices), out, stored, fault)
    if fault[0]:
        matrix.raise_invalid()
    combine = {"amax": np.max, "amin": np.min}.get(kind, np.sum)
    return to_torch(combine(out, 0)).to(start.dtype), to_torch(stored.sum(0))


@numba.njit(fastmath={"reassoc", "contract"}, no_cpython_wrapper=True)
def _squares(values: np.ndarray, start: int, stop: int, center: float) -> float:
    total = 0.0
    for entry in range(start, stop):
        total += (load(values, entry) - center) ** 2
    return total


@numba.njit(fastmath={"nnan", "nsz"}, no_cpython_wrapper=True)
def _extremes(values: np.ndarray, start: int, stop: int) -> tuple[float, float]:
    """Return the least and the largest of some values, of which none is NaN."""
    least = largest = load(values, start)
    for entry in range(start, stop):
        value = load(values, entry)
        least = value if value < least else least
        largest = value if value > largest else largest
    return least, largest


@helper
def _count(values: np.ndarray, start: int, stop: int, nans: bool) -> int:
    """Count the values that are NaN, or else those that are not zero."""
    count = 0
    for entry in range(start, stop):
        value = load(values, entry)
        count += value != value if nans else value != 0
    return count


@parallel
def _reduce_rows(
    part: int, parts: int, kind: int, values: In, centers: In, indptr: In, out: Out
) -> None:
    for row in range(*share_rows(indptr, part, parts)):
        start, stop = load(indptr, row), load(indptr, row + 1)
        if kind == NONZERO:
            store(out, row, _count(values, start, stop, False))
        elif kind == SQUARES:
            store(out, row, _squares(values, start, stop, centers[row]))
        elif _count(values, start, stop, True):
            store(out, row, np.nan)
        elif start < stop:
            least, largest = _extremes(values, start, stop)
            store(out, row, largest if kind == AMAX else least)


@parallel
def _reduce_columns(
    part: int, parts: int, kind: int, values: In, centers: In, indices: In, results: Out,
    counts: Out, fault: Out,
) -> None:  # fmt: skip
    """Reduce each part of the entries into a row of `results`."""
    out, stored = results[part], counts[part]
    for entry in range(*share(len(indices), part, parts)):
        column, value = load(indices, entry), load(values, entry)
        if not 0 <= column < len(out):
            fault[0] = True
            return
        so_far = load(out, column)
        store(stored, column, load(stored, column) + 1)
        if kind == NONZERO:
            store(out, column, so_far + (value != 0))
        elif kind == SQUARES:
            store(out, column, so_far + (value - load(centers, column)) ** 2)
        elif (value > so_far if kind == AMAX else value < so_far) or value != value:
            store(out, column, value)
