"""The Numba kernel of the top k. Most runs of scores have none that beats the worst so far."""

import numpy as np
import torch
from numba import int64
from torch import Tensor

from jitsparse._ops.picking import selecting
from jitsparse._ops.picking.heap import Heap, heapify, offer, sort_best_first
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import is_canonical_row
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, parallel, part_range, parts_for
from jitsparse._runtime.memory import LINE
from jitsparse._runtime.simd import exceeds, load, lowest_bits, prefetch, trailing_zeros

RUN = 64  # scores that are compared with the worst so far at once
AHEAD = 1024  # scores by which a row is prefetched
# The heap serves up to `FEW` places, or rows with more than so many columns for each place.
FEW = 8
MOST_COLUMNS_PER_PLACE = 128


def top_columns(scores: Tensor, k: int, excluded: Csr) -> Tensor:
    """Do the operator of this name."""
    excluded.check_indptr()
    n_rows, width = scores.shape
    out = memory.new_tensor((n_rows, k), torch.int64)
    is_large_share = k > FEW and k * MOST_COLUMNS_PER_PLACE >= width
    kernel = _top_columns
    if is_large_share and width <= selecting.MOST_COLUMNS:
        kernel = selecting.top_columns
    parts = parts_for(n_rows * (width // 2 + 16 * k))
    if not kernel(parts, scores, excluded.indptr, excluded.indices, out):
        excluded.raise_invalid()
    return out


@parallel
def _top_columns(part: int, parts: int, scores: In, indptr: In, excluded: In, out: Out) -> bool:
    """Write each row's best columns into `out`. Tell whether the excluded ones are canonical.

    `indptr` and `excluded` list the columns that each row leaves out. One pointer, `entry`, follows
    that list as the columns go by.
    """
    width, k = scores.shape[1], out.shape[1]
    best_scores = np.empty(min(k, width))
    for row in range(*part_range(len(out), part, parts)):
        entry, stop = int64(indptr[row]), int64(indptr[row + 1])
        if not is_canonical_row(excluded, entry, stop, width):
            return False
        heap = Heap(best_scores, out[row])
        row_start = row * width

        # The first columns fill the heap.
        size = 0
        column = 0
        while column < width and size < k:
            if entry < stop and load(excluded, entry) == column:
                entry += 1
            else:
                best_scores[size] = load(scores, row_start + column)
                out[row, size] = column
                size += 1
            column += 1
        heapify(heap, size)

        # The others replace its worst if they can.
        for run in range(column, width if size else 0, RUN):
            if run + RUN <= width:
                for line in range(0, RUN, LINE // scores.itemsize):
                    prefetch(scores, row_start + run + AHEAD + line)
                candidates = exceeds(scores, row_start + run, load(best_scores, 0), RUN)
            else:
                candidates = lowest_bits(width - run)
            while candidates:
                column = run + trailing_zeros(candidates)
                candidates &= candidates - 1
                while entry < stop and load(excluded, entry) < column:
                    entry += 1
                if entry == stop or load(excluded, entry) != column:
                    offer(heap, size, np.float64(load(scores, row_start + column)), column)
        sort_best_first(heap, size)
    return True
