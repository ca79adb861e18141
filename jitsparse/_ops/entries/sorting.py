"""Numba kernels that sort entries: into their rows by counting, then each row by itself."""

from typing import NamedTuple

import numpy as np
import torch
from numba import int64
from torch import Tensor

from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import check_range, is_outside
from jitsparse._ops.structure.counting import counts_to_cursors, sum_lengths
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, parallel, part_range, part_rows, parts_for
from jitsparse._runtime.simd import bit_length, load, prefetch, store
from jitsparse._runtime.sorting import (
    MOST_INSERTED,
    WIDEST_DIGIT,
    insertion_sort,
    key_of,
    make_item,
    position_of,
    sort_items,
)

AHEAD = 16  # entries by which scattered writes are prefetched


class _Coordinates(NamedTuple):
    rows: In
    columns: In


class _Sorted(NamedTuple):
    """The first three results of `sort_entries`."""

    order: Out
    starts: Out
    indices: Out


def compress_if_sorted(
    rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int], index: torch.dtype
) -> Csr | None:
    """Return a copy of entries that are in range and ascend by row and column, or else None."""
    n_rows, n_columns = shape
    nnz = rows.numel()
    if nnz == 0 or columns.numel() != nnz:
        return None
    indptr = memory.new_tensor((n_rows + 1,), index)
    indices = memory.new_tensor((nnz,), index)
    if not _compress(parts_for(nnz), (rows, columns), n_columns, indptr, indices):
        return None
    copied_values = memory.new_tensor((nnz,), values.dtype).copy_(values)
    return Csr(indptr, indices, copied_values, n_columns)


@parallel
def _compress(
    part: int, parts: int, entries: _Coordinates, n_columns: int, indptr: Out, indices: Out
) -> bool:
    """Write the structure of sorted entries. Stop at the first that is out of order or of range."""
    rows, columns = entries
    nnz, n_rows = len(rows), len(indptr) - 1
    start, stop = part_range(nnz, part, parts)
    previous_row, previous_column = -1, -1
    if start > 0:
        previous_row, previous_column = load(rows, start - 1), load(columns, start - 1)
        if previous_row < 0:
            return False
    for entry in range(start, stop):
        row, column = load(rows, entry), load(columns, entry)
        if row != previous_row or entry == 0:
            if not previous_row < row < n_rows:
                return False
            for begun_row in range(previous_row + 1, row + 1):
                store(indptr, begun_row, entry)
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
    """Do the operator of this name."""
    n_rows, n_columns = shape
    size = rows.numel()
    parts = parts_for(8 * size)

    # Put an item for each entry, of its column and its number, into its row.
    counting_parts = min(parts, max(size // max(n_rows, 1), 1))  # each has a counter for every row
    cursors = np.zeros((counting_parts, n_rows), np.int64)
    if not _count_rows(counting_parts, (rows, columns), n_columns, cursors):
        check_range(rows, n_rows, "row")
        check_range(columns, n_columns)
    bounds = np.empty(n_rows + 1, np.int64)
    counts_to_cursors(cursors, bounds)
    items = memory.empty((size,), torch.int64)
    _distribute(counting_parts, (rows, columns), cursors, items)

    indptr = memory.new_tensor((n_rows + 1,), index)
    column_bits = max(n_columns - 1, 0).bit_length()
    _sort_rows(parts, bounds, items, column_bits, indptr)
    n_places = sum_lengths(indptr)

    order = memory.new_tensor((size,), index)
    starts = memory.new_tensor((n_places + 1,), index)
    indices = memory.new_tensor((n_places,), index)
    _unpack(parts, bounds, items, indptr, (order, starts, indices))
    return order, starts, indices, indptr


@parallel
def _count_rows(part: int, parts: int, entries: _Coordinates, n_columns: int, counts: Out) -> bool:
    """Count this part's entries of each row, in its row of `counts`. Tell if they are in range."""
    rows, columns = entries
    part_counts = counts[part]
    for entry in range(*part_range(len(rows), part, parts)):
        row = load(rows, entry)
        if is_outside(row, len(part_counts)) or is_outside(load(columns, entry), n_columns):
            return False
        store(part_counts, row, load(part_counts, row) + 1)
    return True


@parallel
def _distribute(part: int, parts: int, entries: _Coordinates, cursors: Out, items: Out) -> None:
    """Write an item for each entry. `cursors[part, row]` is where this part's next one goes."""
    rows, columns = entries
    part_cursors = cursors[part]
    start, stop = part_range(len(rows), part, parts)
    for entry in range(start, stop):
        far_row = load(rows, min(entry + 2 * AHEAD, stop - 1))
        near_row = load(rows, min(entry + AHEAD, stop - 1))
        prefetch(part_cursors, far_row)
        prefetch(items, load(part_cursors, near_row))

        row = load(rows, entry)
        place = load(part_cursors, row)
        store(part_cursors, row, place + 1)
        store(items, place, make_item(load(columns, entry), entry))


@parallel
def _sort_rows(
    part: int, parts: int, bounds: In, items: Out, column_bits: int, lengths: Out
) -> None:
    """Sort the items of each row, between its `bounds`. `lengths[row + 1]` counts its columns."""
    counts = np.empty(1 << WIDEST_DIGIT, np.uint32)
    scratch = np.empty(0, np.int64)
    for row in range(*part_rows(bounds, part, parts)):
        start, stop = bounds[row], bounds[row + 1]
        size = stop - start
        if size <= MOST_INSERTED:
            insertion_sort(items, start, stop, 0)
        else:
            if 2 * size > len(scratch):
                scratch = np.empty(2 << bit_length(size), np.int64)
            for i in range(size):
                store(scratch, i, load(items, start + i))
            first_sorted = sort_items(scratch, 0, size, column_bits, counts)
            for i in range(size):
                store(items, start + i, load(scratch, first_sorted + i))

        count = min(size, 1)
        for i in range(start + 1, stop):
            count += key_of(load(items, i)) != key_of(load(items, i - 1))
        lengths[row + 1] = count


@parallel
def _unpack(part: int, parts: int, bounds: In, items: In, indptr: In, out: _Sorted) -> None:
    """Take sorted items apart. Each row's lie between its `bounds`, and its places in `indptr`."""
    order, starts, indices = out
    if part == 0:
        starts[len(starts) - 1] = len(items)
    for row in range(*part_rows(bounds, part, parts)):
        place = int64(indptr[row])
        previous_column = -1
        for i in range(bounds[row], bounds[row + 1]):
            item = load(items, i)
            store(order, i, position_of(item))
            if key_of(item) != previous_column:
                previous_column = key_of(item)
                store(starts, place, i)
                store(indices, place, previous_column)
                place += 1
