"""Numba kernels that filter, merge and look up entries. None branches on the data."""

from typing import NamedTuple

import numpy as np
from numba import int64
from torch import Tensor

from jitsparse._ops.structure import Csr, CsrIn, CsrOut
from jitsparse._ops.structure.checks import is_canonical_row, sound_indptr
from jitsparse._ops.structure.rearranging import result_index_dtype
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, parallel, part_range, part_rows, parts_for
from jitsparse._runtime.dtypes import as_words
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.simd import bit_length, compress, load, move, select, store

LANES = 16  # entries that are filtered at once
TOGETHER = 32  # searches that advance in step, so that their waits for memory overlap


def filter_entries(matrix: Csr, mask: Tensor) -> Csr:
    """Return the matrix of the entries at which `mask` is true."""
    source = CsrIn.of_words(matrix)
    flags = to_numpy(mask).view(np.uint8)
    parts = parts_for(matrix.nnz)
    indptr = np.zeros(len(source.indptr), np.int64)
    _count_kept(parts, source.indptr, flags, indptr[1:])
    np.cumsum(indptr, out=indptr)

    indices = memory.empty((int(indptr[-1]),), matrix.indices.dtype)
    values = memory.empty(indices.shape, matrix.values.dtype)
    if not _keep(parts, source, flags, CsrOut(indptr, indices, as_words(values))):
        matrix.raise_invalid()
    return Csr(to_torch(indptr), to_torch(indices), to_torch(values), matrix.n_columns)


@parallel
def _count_kept(part: int, parts: int, indptr: In, flags: In, lengths: Out) -> None:
    """Write how many of each row's entries have their flag set."""
    for row in range(*part_rows(indptr, part, parts)):
        count = 0
        for entry in range(load(indptr, row), load(indptr, row + 1)):
            count += load(flags, entry) != 0
        lengths[row] = count


@parallel
def _keep(part: int, parts: int, matrix: CsrIn, flags: In, out: CsrOut) -> bool:
    """Copy the flagged entries into `out`, whose `indptr` is filled in already.

    Every entry is written, and one that is not kept is overwritten by the next. Tell whether the
    rows that result are canonical.
    """
    indptr, indices, values, n_columns = matrix
    out_indptr, out_indices, out_values = out
    first_row, stop_row = part_rows(indptr, part, parts)
    entry = int64(indptr[first_row])
    place, stop_place = out_indptr[first_row], out_indptr[stop_row]
    for row in range(first_row, stop_row):
        stop = load(indptr, row + 1)
        while entry + LANES <= stop and place + LANES <= stop_place:
            compress(indices, flags, entry, out_indices, place, LANES)
            place += compress(values, flags, entry, out_values, place, LANES)
            entry += LANES
        while entry < stop and place < stop_place:
            move(indices, entry, out_indices, place, 1)
            move(values, entry, out_values, place, 1)
            place += load(flags, entry) != 0
            entry += 1
        if not is_canonical_row(out_indices, out_indptr[row], out_indptr[row + 1], n_columns):
            return False
    return True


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
    pair = _Pair(
        sound_indptr(first.indptr, first.indices),
        to_numpy(first.indices),
        sound_indptr(second.indptr, second.indices),
        to_numpy(second.indices),
        to_numpy(values),
        first.n_columns,
    )
    widest_indptr = np.add(pair.indptr, pair.other_indptr, dtype=np.int64)
    parts = parts_for(4 * len(values))
    lengths = np.zeros(len(widest_indptr), np.int64)
    indices = memory.empty((len(values),), result_index_dtype(first))
    sums = memory.empty((len(values),), values.dtype)
    written = np.zeros((parts, 2), np.int64)
    if not _merge(parts, pair, widest_indptr, CsrOut(lengths, indices, sums), written):
        first.verify()
        second.raise_invalid()

    nnz = 0
    for start, stop in written.tolist():
        if start > nnz:
            for array in indices, as_words(sums):
                array[nnz : nnz + stop - start] = array[start:stop]
        nnz += stop - start
    indptr = lengths.cumsum()
    return Csr(to_torch(indptr), to_torch(indices[:nnz]), to_torch(sums[:nnz]), first.n_columns)


@parallel
def _merge(
    part: int, parts: int, pair: _Pair, widest_indptr: In, out: CsrOut, written: Out
) -> bool:
    """Merge each row of a pair. Tell whether all were canonical.

    `out.indptr[row + 1]` gets the row's length, and `written[part]` the bounds of the entries that
    this part has written.
    """
    indptr, indices, other_indptr, other_indices, values, n_columns = pair
    lengths, out_indices, sums = out
    other_values = len(indices)  # where the second matrix's values begin
    first_row, stop_row = part_rows(widest_indptr, part, parts)
    place = widest_indptr[first_row]
    for row in range(first_row, stop_row):
        i, stop = int64(indptr[row]), int64(indptr[row + 1])
        j, other_stop = int64(other_indptr[row]), int64(other_indptr[row + 1])
        if not is_canonical_row(indices, i, stop, n_columns):
            return False
        if not is_canonical_row(other_indices, j, other_stop, n_columns):
            return False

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
    written[part, 0] = widest_indptr[first_row]
    written[part, 1] = place
    return True


class _Queries(NamedTuple):
    """Checked places in a matrix, which may be negative, and what is found at each."""

    rows: In
    columns: In
    elements: Out
    is_stored: Out


def look_up(matrix: Csr, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return the element at each row and column, and whether it is stored."""
    elements = memory.empty((len(rows),), matrix.values.dtype)
    is_stored = np.empty(len(rows), bool)
    source = matrix.indptr, matrix.indices, as_words(to_numpy(matrix.values)), matrix.n_columns
    queries = rows, columns, as_words(elements), is_stored
    if not _look_up(parts_for(16 * len(rows)), source, queries):
        matrix.raise_invalid()
    return to_torch(elements), to_torch(is_stored)


@parallel
def _look_up(part: int, parts: int, matrix: CsrIn, queries: _Queries) -> bool:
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
