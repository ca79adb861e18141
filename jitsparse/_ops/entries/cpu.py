"""Numba kernels that filter, merge and look up entries. None branches on the data."""

from typing import NamedTuple

import numpy as np
import torch
from numba import int64
from torch import Tensor

from jitsparse._ops.structure import Csr, CsrOut, RawCsrIn, RawCsrOut
from jitsparse._ops.structure.checks import are_canonical_rows, is_sound_indptr
from jitsparse._ops.structure.rearranging import result_index_dtype
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import (
    In,
    Out,
    RawIn,
    RawOut,
    helper,
    kernel,
    parallel,
    part_range,
    part_rows,
    parts_for,
)
from jitsparse._runtime.dtypes import index_dtype
from jitsparse._runtime.simd import (
    bit_count,
    bit_length,
    compress,
    load,
    lowest_bits,
    matches,
    move,
    move_within,
    select,
    store,
)

RUN = 64  # flags that are counted at once
LANES = 16  # entries that are filtered at once
BLOCK = 1 << 15  # entries that are filtered before the result is checked
TOGETHER = 32  # searches that advance in step, so that their waits for memory overlap


def filter_entries(matrix: Csr, mask: Tensor) -> Csr:
    """Return the matrix of the entries at which `mask` is true."""
    indptr = memory.new_tensor(matrix.indptr.shape, result_index_dtype(matrix))
    nnz = _count_kept(matrix.indptr, mask, indptr)
    if nnz < 0:
        matrix.raise_invalid()
    indices = memory.new_tensor((nnz,), matrix.indices.dtype)
    values = memory.new_tensor((nnz,), matrix.values.dtype)
    if not _keep(parts_for(matrix.nnz), matrix, mask, (indptr, indices, values)):
        matrix.raise_invalid()
    return Csr(indptr, indices, values, matrix.n_columns)


@kernel
def _count_kept(indptr: In, flags: RawIn, out_indptr: Out) -> int:
    """Write the `indptr` of the flagged entries. Return their number, or -1 on a fault."""
    if not is_sound_indptr(indptr, len(flags)):
        return -1
    count = row = 0
    for run in range(0, len(flags) + 1, RUN):
        if run + RUN <= len(flags):
            bits = ~matches(flags, run, 0, RUN)
        else:
            bits = 0
            for k in range(len(flags) - run):
                bits |= int64(load(flags, run + k) != 0) << k
        while row < len(indptr) and load(indptr, row) < run + RUN:  # it begins within this run
            store(out_indptr, row, count + bit_count(bits & lowest_bits(load(indptr, row) - run)))
            row += 1
        count += bit_count(bits)
    return count


@parallel
def _keep(part: int, parts: int, matrix: RawCsrIn, flags: RawIn, out: RawCsrOut) -> bool:
    """Copy the flagged entries into `out`, whose `indptr` is filled in already.

    Tell whether the rows that result are canonical. They are copied a block at a time, so that
    they are still in the cache when they are checked.
    """
    indptr, indices, _, n_columns = matrix
    out_indptr, out_indices, _ = out
    blocks = len(indices) // (parts * BLOCK) + 1  # for each part
    for block in range(part * blocks, (part + 1) * blocks):
        first_row, stop_row = part_rows(indptr, block, parts * blocks)
        _keep_in_rows(matrix, flags, first_row, stop_row, out)
        if not are_canonical_rows(out_indptr, out_indices, first_row, stop_row, n_columns):
            return False
    return True


@helper
def _keep_in_rows(
    matrix: RawCsrIn, flags: np.ndarray, first_row: int, stop_row: int, out: RawCsrOut
) -> None:
    """Write every entry of some rows. One that is not kept is overwritten by the next."""
    indptr, indices, values, _ = matrix
    out_indptr, out_indices, out_values = out
    entry, stop = int64(indptr[first_row]), int64(indptr[stop_row])
    place, stop_place = int64(out_indptr[first_row]), int64(out_indptr[stop_row])
    while entry + LANES <= stop and place + LANES <= stop_place:
        compress(indices, flags, entry, out_indices, place, LANES)
        place += compress(values, flags, entry, out_values, place, LANES)
        entry += LANES
    while entry < stop and place < stop_place:
        move(indices, entry, out_indices, place, 1)
        move(values, entry, out_values, place, 1)
        place += load(flags, entry) != 0
        entry += 1


class _Pair(NamedTuple):
    """Two matrices of one shape. The values of the second follow those of the first."""

    indptr: In
    indices: In
    other_indptr: In
    other_indices: In
    values: In
    n_columns: int


def merge(first: Csr, second: Csr, values: Tensor) -> Csr:
    """Return the sum of two matrices, whose `values` stand end to end.

    Each part begins to write where it would if no column were shared. The gaps are closed after.
    """
    nnz, index = values.numel(), result_index_dtype(first)
    pair = first.indptr, first.indices, second.indptr, second.indices, values, first.n_columns
    parts = parts_for(4 * nnz)
    widest_indptr = np.empty(first.indptr.numel(), np.int64)
    indptr = memory.new_tensor(first.indptr.shape, index_dtype(nnz))
    indices = memory.new_tensor((nnz,), index)
    sums = memory.new_tensor((nnz,), values.dtype)
    out = indptr, indices, sums
    if not (_add_indptrs(pair, widest_indptr) and _merge(parts, pair, widest_indptr, out)):
        first.verify()
        second.raise_invalid()
    n_merged = _close_gaps(parts, widest_indptr, out)
    return Csr(indptr, indices[:n_merged], sums[:n_merged], first.n_columns)


@kernel
def _add_indptrs(pair: _Pair, widest_indptr: Out) -> bool:
    """Write the `indptr` that the sum has if no column is shared. Tell whether both are sound."""
    indptr, indices, other_indptr, other_indices, _, _ = pair
    for row in range(len(widest_indptr)):
        store(widest_indptr, row, int64(load(indptr, row)) + load(other_indptr, row))
    return is_sound_indptr(indptr, len(indices)) and is_sound_indptr(
        other_indptr, len(other_indices)
    )


@kernel
def _close_gaps(parts: int, widest_indptr: In, out: RawCsrOut) -> int:
    """Move each part's entries up to those before, and sum the lengths. Return their total."""
    indptr, indices, values = out
    nnz = indptr[0] = 0
    for part in range(parts):
        first_row, stop_row = part_rows(widest_indptr, part, parts)
        source, target = widest_indptr[first_row], nnz
        for row in range(first_row, stop_row):
            nnz += load(indptr, row + 1)
            store(indptr, row + 1, nnz)
        if source > target:
            move_within(indices, source, target, nnz - target)
            move_within(values, source, target, nnz - target)
    return nnz


@parallel
def _merge(part: int, parts: int, pair: _Pair, widest_indptr: In, out: CsrOut) -> bool:
    """Merge each row of a pair. Tell whether all were canonical.

    `out.indptr[row + 1]` gets the row's length.
    """
    indptr, indices, other_indptr, other_indices, values, n_columns = pair
    lengths, out_indices, sums = out
    other_values = len(indices)  # where the second matrix's values begin
    first_row, stop_row = part_rows(widest_indptr, part, parts)
    if not are_canonical_rows(indptr, indices, first_row, stop_row, n_columns):
        return False
    if not are_canonical_rows(other_indptr, other_indices, first_row, stop_row, n_columns):
        return False

    place = widest_indptr[first_row]
    for row in range(first_row, stop_row):
        i, stop = int64(indptr[row]), int64(indptr[row + 1])
        j, other_stop = int64(other_indptr[row]), int64(other_indptr[row + 1])
        row_start = place
        while i < stop and j < other_stop:
            column, other_column = load(indices, i), load(other_indices, j)
            store(out_indices, place, min(column, other_column))
            move(values, select(column <= other_column, i, other_values + j), sums, place, 1)
            # The sum lands here if the column is shared, and otherwise where the next step writes.
            total = load(values, i) + load(values, other_values + j)
            store(sums, place + (column != other_column), total)
            place += 1
            i += column <= other_column
            j += other_column <= column

        # At most one of the rows has entries left.
        for k in range(stop - i):
            move(indices, i + k, out_indices, place + k, 1)
            move(values, i + k, sums, place + k, 1)
        for k in range(other_stop - j):
            move(other_indices, j + k, out_indices, place + k, 1)
            move(values, other_values + j + k, sums, place + k, 1)
        place += (stop - i) + (other_stop - j)
        lengths[row + 1] = place - row_start
    return True


class _Queries(NamedTuple):
    """Checked places in a matrix, which may be negative, and what is found at each."""

    rows: In
    columns: In
    elements: RawOut
    is_stored: Out


def look_up(matrix: Csr, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return the element at each row and column, and whether it is stored."""
    elements = memory.new_tensor(rows.shape, matrix.values.dtype)
    is_stored = memory.new_tensor(rows.shape, torch.bool)
    if not _look_up(parts_for(16 * rows.numel()), matrix, (rows, columns, elements, is_stored)):
        matrix.raise_invalid()
    return elements, is_stored


@parallel
def _look_up(part: int, parts: int, matrix: RawCsrIn, queries: _Queries) -> bool:
    """Bisect the rows of `TOGETHER` queries at a time. Tell whether their bounds were sound."""
    indptr, indices, values, n_columns = matrix
    rows, columns, elements, is_stored = queries
    n_rows = len(indptr) - 1
    # For each search: the first entry that may hold its column, how many may, and that column.
    lows, sizes, wanted = np.empty((3, TOGETHER), np.int64)
    first_query, stop_query = part_range(len(rows), part, parts)
    for first in range(first_query, stop_query, TOGETHER):
        count = min(TOGETHER, stop_query - first)
        longest = 1
        for k in range(count):
            row, column = rows[first + k], columns[first + k]
            row += n_rows if row < 0 else 0
            start, stop = load(indptr, row), load(indptr, row + 1)
            if not 0 <= start <= stop <= len(indices):
                return False
            lows[k] = start if start < stop else 0
            sizes[k] = stop - start
            wanted[k] = column + (n_columns if column < 0 else 0)
            longest = max(longest, stop - start)

        for _ in range(bit_length(longest - 1)):
            for k in range(count):
                low = load(lows, k)
                half = load(sizes, k) >> 1
                is_in_upper_half = load(indices, low + half) <= load(wanted, k)
                store(lows, k, select(is_in_upper_half, low + half, low))
                store(sizes, k, load(sizes, k) - half)

        for k in range(count):
            is_hit, value = False, 0
            if sizes[k]:
                is_hit = load(indices, lows[k]) == wanted[k]
                value = load(values, lows[k])
            is_stored[first + k] = is_hit
            elements[first + k] = value * is_hit
    return True
