"""The Numba kernel. A heap holds the best so far, and most runs of scores have none to beat it."""

import numpy as np
import torch
from numba import int64
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.structure import Csr, is_canonical_row
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_range, parts_for
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.simd import exceeds, load, prefetch, store, trailing_zeros

RUN = 64  # scores
AHEAD = 1024  # scores


def top_columns(scores: Tensor, k: int, excluded: Csr) -> Tensor:
    indptr = structure.sound_indptr(excluded.indptr, excluded.indices)
    out, fault = memory.empty((len(scores), k), torch.int64), np.zeros(1, bool)
    arrays = to_numpy(scores.contiguous()), indptr, to_numpy(excluded.indices)
    _top_columns(parts_for(scores.numel() // 2), *arrays, out, fault)
    if fault[0]:
        excluded.raise_invalid()
    return to_torch(out)


@helper
def _is_worse(score: float, column: int, other: float, other_column: int) -> int:
    """Order by score, with NaN as the largest, and then by column."""
    is_later, is_nan = column > other_column, score != score
    return (score < other) | (score == other) & is_later | (other != other) & (~is_nan | is_later)


@helper
def _sink(
    best: np.ndarray, columns: np.ndarray, size: int, at: int, score: float, column: int
) -> None:
    """Put a score at `at`, or below it, in a heap that has its worst on top."""
    while 2 * at + 1 < size:
        child = 2 * at + 1
        other = min(child + 1, size - 1)
        child += _is_worse(
            load(best, other), load(columns, other), load(best, child), load(columns, child)
        )
        if not _is_worse(load(best, child), load(columns, child), score, column):
            break
        store(best, at, load(best, child))
        store(columns, at, load(columns, child))
        at = child
    store(best, at, score)
    store(columns, at, column)


@parallel
def _top_columns(
    part: int, parts: int, scores: In, indptr: In, indices: In, out: Out, fault: Out
) -> None:
    width, k = scores.shape[1], out.shape[1]
    best = np.empty(min(k, width))
    for row in range(*part_range(len(out), part, parts)):
        entry, stop, columns = int64(indptr[row]), int64(indptr[row + 1]), out[row]
        if not is_canonical_row(indices, entry, stop, width):
            fault[0] = True
            return
        base, size, first = row * width, 0, 0
        while first < width and size < k:
            if entry < stop and load(indices, entry) == first:
                entry += 1
            else:
                best[size], columns[size] = load(scores, base + first), first
                size += 1
            first += 1
        for at in range(size // 2 - 1, -1, -1):
            _sink(best, columns, size, at, best[at], columns[at])
        for run in range(first, width if size else 0, RUN):
            if run + RUN <= width:
                for line in range(0, RUN, 64 // scores.itemsize):
                    prefetch(scores, base + run + AHEAD + line)
                candidates = exceeds(scores, base + run, load(best, 0), RUN)
            else:
                candidates = ~(-1 << width - run)
            while candidates:
                column = run + trailing_zeros(candidates)
                candidates &= candidates - 1
                score = np.float64(load(scores, base + column))
                while entry < stop and load(indices, entry) < column:
                    entry += 1
                is_excluded = entry < stop and load(indices, entry) == column
                if not is_excluded and _is_worse(load(best, 0), load(columns, 0), score, column):
                    _sink(best, columns, size, 0, score, column)
        for last in range(size - 1, 0, -1):
            score, column, columns[last] = best[last], columns[last], columns[0]
            _sink(best, columns, last, 0, score, column)
        for at in range(size, k):
            store(columns, at, -1)
