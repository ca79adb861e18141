"""Numba kernels that filter, merge and look up entries. None branches on the data."""

import numpy as np
from numba import int64
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.rearranging import result_index
from jitsparse._ops.structure import Csr, is_canonical_row
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, parallel, part_range, part_rows, parts_for
from jitsparse._runtime.dtypes import as_words
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.simd import bit_length, compress, load, move, select, store

LANES = 16  # entries that are filtered at once
TOGETHER = 32  # searches that advance in step, so that their waits for memory overlap


def filter_entries(matrix: Csr, mask: Tensor) -> Csr:
    indptr = structure.sound_indptr(matrix.indptr, matrix.indices)
    flags, offsets = to_numpy(mask).view(np.uint8), np.zeros(len(indptr), np.int64)
    parts, fault = parts_for(matrix.nnz), np.zeros(1, bool)
    _count_kept(parts, indptr, flags, offsets)
    size = int(np.cumsum(offsets, out=offsets)[-1])
    indices, values = (memory.empty((size,), own.dtype) for own in matrix[1:3])
    source = to_numpy(matrix.indices), as_words(to_numpy(matrix.values)), matrix.n_columns
    _keep(parts, indptr, *source, flags, offsets, indices, as_words(values), fault)
    if fault[0]:
        matrix.raise_invalid()
    return Csr(to_torch(offsets), to_torch(indices), to_torch(values), matrix.n_columns)


@parallel
def _count_kept(part: int, parts: int, indptr: In, flags: In, lengths: Out) -> None:
    first, last = part_rows(indptr, part, parts)
    for row in range(first, last):
        count = 0
        for entry in range(load(indptr, row), load(indptr, row + 1)):
            count += load(flags, entry) != 0
        lengths[row + 1] = count


@parallel
def _keep(
    part: int, parts: int, indptr: In, indices: In, values: In, n_columns: int, flags: In,
    offsets: In, out_indices: Out, out_values: Out, fault: Out,
) -> None:  # fmt: skip
    first, last = part_rows(indptr, part, parts)
    entry, at, end = int64(indptr[first]), offsets[first], offsets[last]
    for row in range(first, last):
        while entry + LANES <= load(indptr, row + 1) and at + LANES <= end:
            compress(indices, flags, entry, out_indices, at, LANES)
            at += compress(values, flags, entry, out_values, at, LANES)
            entry += LANES
        while entry < load(indptr, row + 1) and at < end:  # the next write replaces one not kept
            move(indices, entry, out_indices, at, 1)
            move(values, entry, out_values, at, 1)
            at, entry = at + (load(flags, entry) != 0), entry + 1
        if not is_canonical_row(out_indices, offsets[row], offsets[row + 1], n_columns):
            fault[0] = True


def merge(first: Csr, second: Csr, values: Tensor) -> Csr:
    """Let each part write as if no columns were shared, then close the gaps between the parts."""
    indptrs = structure.sound_indptr(*first[:2]), structure.sound_indptr(*second[:2])
    most, parts = np.add(*indptrs, dtype=np.int64), parts_for(4 * len(values))
    indices = memory.empty((len(values),), result_index(first))
    sums = memory.empty((len(values),), values.dtype)
    offsets, runs = np.zeros(len(most), np.int64), np.zeros((parts, 2), np.int64)
    columns = to_numpy(first.indices), to_numpy(second.indices)
    operands = *indptrs, *columns, to_numpy(values), first.n_columns
    _merge(parts, most, *operands, offsets, runs, indices, sums)
    if runs.min() < 0:
        first.verify()
        second.raise_invalid()
    size = 0
    for start, stop in runs.tolist():
        for array in (indices, as_words(sums)) if start > size else ():
            array[size : size + stop - start] = array[start:stop]
        size += stop - start
    arrays = offsets.cumsum(), indices[:size], sums[:size]
    return Csr(to_torch(arrays[0]), to_torch(arrays[1]), to_torch(arrays[2]), first.n_columns)


@parallel
def _merge(
    part: int, parts: int, most: In, indptr: In, other_indptr: In, indices: In, other_indices: In,
    values: In, n_columns: int, lengths: Out, runs: Out, out_indices: Out, sums: Out,
) -> None:  # fmt: skip
    """Note in `runs` where this part has written, or -1 for a row that is not canonical."""
    first, last = part_rows(most, part, parts)
    at, shift = most[first], len(indices)
    for row in range(first, last):
        i, stop = int64(indptr[row]), int64(indptr[row + 1])
        j, other_stop, begin = int64(other_indptr[row]), int64(other_indptr[row + 1]), at
        if not (
            is_canonical_row(indices, i, stop, n_columns)
            and is_canonical_row(other_indices, j, other_stop, n_columns)
        ):
            runs[part, 0] = -1
            return
        while i < stop and j < other_stop:
            ours, theirs = load(indices, i), load(other_indices, j)
            store(out_indices, at, min(ours, theirs))
            move(values, select(ours <= theirs, i, shift + j), sums, at, 1)
            # The sum lands here if the column is shared, and otherwise where the next step writes.
            store(sums, at + (ours != theirs), load(values, i) + load(values, shift + j))
            at, i, j = at + 1, i + (ours <= theirs), j + (theirs <= ours)
        for k in range(stop - i):
            move(indices, i + k, out_indices, at + k, 1)
            move(values, i + k, sums, at + k, 1)
        for k in range(other_stop - j):
            move(other_indices, j + k, out_indices, at + k, 1)
            move(values, shift + j + k, sums, at + k, 1)
        at += stop - i + other_stop - j
        lengths[row + 1] = at - begin
    runs[part, 0], runs[part, 1] = most[first], at


def look_up(matrix: Csr, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    indptr, indices, values, places = map(to_numpy, (*matrix[:3], rows))
    found, is_stored = memory.empty((len(rows),), matrix.values.dtype), np.empty(len(rows), bool)
    fault = np.zeros(1, bool)
    source = indptr, indices, as_words(values), matrix.n_columns, places, to_numpy(columns)
    _look_up(parts_for(16 * len(rows)), *source, as_words(found), is_stored, fault)
    if fault[0]:
        matrix.raise_invalid()
    return to_torch(found), to_torch(is_stored)


@parallel
def _look_up(
    part: int, parts: int, indptr: In, indices: In, values: In, n_columns: int, rows: In,
    columns: In, found: Out, is_stored: Out, fault: Out,
) -> None:  # fmt: skip
    lows, sizes, wanted = np.empty((3, TOGETHER), np.int64)
    first, last = part_range(len(rows), part, parts)
    for head in range(first, last, TOGETHER):
        count, longest = min(TOGETHER, last - head), 1
        for k in range(count):
            row, column = rows[head + k], columns[head + k]
            row += (row < 0) * (len(indptr) - 1)
            start, stop = load(indptr, row), load(indptr, row + 1)
            if not 0 <= start <= stop <= len(indices):
                fault[0] = True
                return
            lows[k], sizes[k] = start * (start < stop), stop - start
            wanted[k], longest = column + (column < 0) * n_columns, max(longest, stop - start)
        for _ in range(bit_length(longest - 1)):
            for k in range(count):
                low, half = load(lows, k), load(sizes, k) >> 1
                store(
                    lows, k, select(load(indices, low + half) <= load(wanted, k), low + half, low)
                )
                store(sizes, k, load(sizes, k) - half)
        for k in range(count):
            hit, value = False, 0
            if sizes[k]:
                hit, value = load(indices, lows[k]) == wanted[k], load(values, lows[k])
            is_stored[head + k], found[head + k] = hit, value * hit
