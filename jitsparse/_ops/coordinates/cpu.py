"""Numba kernels that sort entries: into their rows by counting, then each row by itself."""

import numpy as np
import torch
from numba import int64
from torch import Tensor

from jitsparse._ops.structure import Csr
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_range, part_rows, parts_for
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.simd import bit_length, load, prefetch, store
from jitsparse._runtime.sorting import POSITION, WIDEST_DIGIT, sort_items

SHORT = 24  # entries; a row up to this length is sorted by insertion
AHEAD = 16  # entries


def compress_if_sorted(
    rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int], index: torch.dtype
) -> Csr | None:
    """Return a copy of entries that are in range and ascend by row and column, or else None."""
    n_rows, n_columns = shape
    nnz = rows.numel()
    if not nnz or columns.numel() != nnz:
        return None
    indptr, indices = memory.empty((n_rows + 1,), index), memory.empty((nnz,), index)
    if not _compress(parts_for(nnz), rows, columns, n_columns, indptr, indices):
        return None
    copied = to_torch(memory.empty((nnz,), values.dtype)).copy_(values)
    return Csr(to_torch(indptr), to_torch(indices), copied, n_columns)


@parallel
def _compress(
    part: int, parts: int, rows: In, columns: In, n_columns: int, indptr: Out, indices: Out
) -> bool:
    """Write the structure of sorted entries. Stop at the first that is out of order or of range."""
    nnz, n_rows = len(rows), len(indptr) - 1
    start, stop = part_range(nnz, part, parts)
    previous_row, previous_column = -1, -1
    if start:
        previous_row, previous_column = load(rows, start - 1), load(columns, start - 1)
        if previous_row < 0:
            return False
    for entry in range(start, stop):
        row, column = load(rows, entry), load(columns, entry)
        if row != previous_row or entry == 0:
            if not previous_row < row < n_rows:
                return False
            for begun in range(previous_row + 1, row + 1):
                store(indptr, begun, entry)
            previous_row, previous_column = row, -1
        if not previous_column < column < n_columns:
            return False
        store(indices, entry, column)
        previous_column = column
    if part == parts - 1:
        for row in range(previous_row + 1, n_rows + 1):
            store(indptr, row, nnz)
    return True


def sort_entries(
    rows: Tensor, columns: Tensor, shape: tuple[int, int], index: torch.dtype
) -> tuple[Tensor, ...]:
    (n_rows, n_columns), size, numbers = shape, len(rows), to_numpy(rows)
    parts = parts_for(8 * size)
    teams = min(parts, max(size // max(n_rows, 1), 1))  # each has a counter for every row
    cursors = np.zeros((teams, n_rows), np.int64)
    _count_rows(teams, numbers, cursors)
    bounds = np.append(0, cursors.sum(0).cumsum())
    cursors = cursors.cumsum(0) - cursors + bounds[:-1]
    items = memory.empty((size,), torch.int64)  # each packs a column above an entry's number
    _deal(teams, numbers, to_numpy(columns), cursors, items)
    indptr = np.zeros(n_rows + 1, np.int64)
    _sort_rows(parts, bounds, items, max(n_columns - 1, 0).bit_length(), indptr)
    places = int(np.cumsum(indptr, out=indptr)[-1])
    order, starts, indices = (memory.empty((n,), index) for n in (size, places + 1, places))
    _unpack(parts, bounds, items, indptr, order, starts, indices)
    starts[-1] = size
    return to_torch(order), to_torch(starts), to_torch(indices), to_torch(indptr).to(index)


@parallel
def _count_rows(part: int, parts: int, rows: In, counts: Out) -> None:
    own = counts[part]
    for entry in range(*part_range(len(rows), part, parts)):
        store(own, load(rows, entry), load(own, load(rows, entry)) + 1)


@parallel
def _deal(part: int, parts: int, rows: In, columns: In, cursors: Out, items: Out) -> None:
    own, (start, stop) = cursors[part], part_range(len(rows), part, parts)
    for entry in range(start, stop):
        prefetch(own, load(rows, min(entry + 2 * AHEAD, stop - 1)))
        prefetch(items, load(own, load(rows, min(entry + AHEAD, stop - 1))))
        at = load(own, load(rows, entry))
        store(own, load(rows, entry), at + 1)
        store(items, at, int64(load(columns, entry)) << 32 | entry)


@helper
def _insertion_sort(items: np.ndarray, start: int, stop: int) -> None:
    for i in range(start + 1, stop):
        item = load(items, i)
        while i > start and load(items, i - 1) > item:
            store(items, i, load(items, i - 1))
            i -= 1
        store(items, i, item)


@parallel
def _sort_rows(part: int, parts: int, bounds: In, items: Out, width: int, lengths: Out) -> None:
    """Sort each row by columns of `width` bits, and count its distinct ones."""
    counts, scratch = np.empty(1 << WIDEST_DIGIT, np.uint32), np.empty(0, np.int64)
    for row in range(*part_rows(bounds, part, parts)):
        start, size = bounds[row], bounds[row + 1] - bounds[row]
        if size <= SHORT:
            _insertion_sort(items, start, start + size)
        else:
            if 2 * size > len(scratch):
                scratch = np.empty(2 << bit_length(size), np.int64)
            for i in range(size):
                store(scratch, i, load(items, start + i))
            at = sort_items(scratch, 0, size, width, counts)
            for i in range(size):
                store(items, start + i, load(scratch, at + i))
        distinct = min(size, 1)
        for i in range(start + 1, start + size):
            distinct += load(items, i) >> 32 != load(items, i - 1) >> 32
        lengths[row + 1] = distinct


@parallel
def _unpack(
    part: int, parts: int, bounds: In, items: In, indptr: In, order: Out, starts: Out, indices: Out
) -> None:
    for row in range(*part_rows(bounds, part, parts)):
        at, previous = indptr[row], -1
        for i in range(bounds[row], bounds[row + 1]):
            column = load(items, i) >> 32
            store(order, i, load(items, i) & POSITION)
            if column != previous:
                store(starts, at, i)
                store(indices, at, column)
                at, previous = at + 1, column
