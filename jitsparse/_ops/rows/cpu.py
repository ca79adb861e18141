"""Numba kernels that copy rows.

They check each row as they copy it, which costs little next to the memory traffic. That lets a
mapped file open unread, and keeps a source that was changed after `as_csr` from crashing anything.
"""

from collections.abc import Callable

import numpy as np
import torch
from numba import int64, prange
from torch import Tensor

from jitsparse._csr import CSRMatrix
from jitsparse._csr.checks import is_canonical_row
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, kernel, parts_for, share, share_rows
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.simd import STREAM_LANES, fence, fill, load, move, prefetch, store, stream

ADVICE = "Use fewer rows, or a sparse layout."

LANES = 8
# Rows lie at random addresses, which the hardware cannot foresee. The first entry of a row is
# fetched far ahead, to cover its page walk. The rest follow at the pace of the copying.
FAR, NEAR = 16, 4
# A batch of this many entries overflows the cache, so rows this long are written past it.
STREAM_ENTRIES, STREAM_LENGTH = 1 << 20, 256
CACHED_ROW = 1 << 20  # bytes; a dense row up to this size can be put together in the cache


def spans(matrix: CSRMatrix, rows: np.ndarray) -> np.ndarray:
    """Return where each row starts in the matrix (`[0]`) and in the batch (`[1]`), and the end."""
    out = np.empty((2, len(rows) + 1), np.int64)
    if not _measure(matrix._host_indptr(), matrix.nnz, rows, out):
        matrix._explain()
    return out


def to_coo(matrix: CSRMatrix, spans: np.ndarray, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    nnz = spans.item(-1)
    indices, values = memory.empty((2, nnz), torch.int64), memory.empty((nnz,), dtype)
    _copy(matrix, spans, indices, values)
    return to_torch(indices), to_torch(values)


def to_csr(
    matrix: CSRMatrix, spans: np.ndarray, dtype: torch.dtype, index: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    nnz = spans.item(-1)
    indices, values = memory.empty((nnz,), index), memory.empty((nnz,), dtype)
    _copy(matrix, spans, indices[None], values)
    return to_torch(spans[1].astype(indices.dtype)), to_torch(indices), to_torch(values)


def to_pinned_csr(
    matrix: CSRMatrix, spans: np.ndarray, dtype: torch.dtype, index: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    indices, index_view = memory.pinned((spans.item(-1),), index)
    values, value_view = memory.pinned((spans.item(-1),), dtype)
    _copy(matrix, spans, index_view[None], value_view)
    return to_torch(spans[1].astype(index_view.dtype)), indices, values


def to_dense(matrix: CSRMatrix, spans: np.ndarray, dtype: torch.dtype) -> Tensor:
    out, zeroed = memory.recycled((spans.shape[1] - 1, matrix.shape[1]), dtype, ADVICE)
    work = 4 * spans.item(-1) + out.size // 4
    if out.nbytes >= memory.FRESH and not zeroed and out[0].nbytes <= CACHED_ROW:
        _run(_stream_dense_rows, work, matrix, spans, out)
    else:
        _run(_spread_rows, work, matrix, spans, out, not zeroed)
    return to_torch(out)


def _copy(matrix: CSRMatrix, spans: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
    nnz = len(values)
    large = nnz >= STREAM_ENTRIES and nnz >= STREAM_LENGTH * spans.shape[1]
    _run(_stream_rows if large else _copy_rows, 4 * nnz, matrix, spans, indices, values)


def _run(copy: Callable, work: int, matrix: CSRMatrix, spans: np.ndarray, *out: object) -> None:
    indices, values, fault = to_numpy(matrix._indices), to_numpy(matrix._values), np.zeros(1, bool)
    copy(parts_for(work), indices, values, matrix._shape[1], spans, fault, *out)
    if fault[0]:
        matrix._explain()


@kernel
def _measure(indptr: In, nnz: int, rows: In, spans: Out) -> bool:
    """Fill `spans`, and tell whether all rows and their bounds were in range."""
    count, offset = len(rows), 0
    for i in range(count):
        prefetch(indptr, load(rows, min(i + 2 * FAR, count - 1)))
        row = load(rows, i)
        if not 0 <= row < len(indptr) - 1:
            return False
        start, stop = load(indptr, row), load(indptr, row + 1)
        if not 0 <= start <= stop <= nnz:
            return False
        spans[0, i], spans[1, i] = start, offset
        offset += stop - start
    spans[0, count], spans[1, count] = 0, offset
    return True


@helper
def _look_ahead(indices: np.ndarray, values: np.ndarray, spans: np.ndarray, i: int) -> int:
    """Fetch the head of a far row, and return where a near row starts."""
    count = spans.shape[1] - 1
    far = load(spans, min(i + FAR, count))
    prefetch(indices, far)
    prefetch(values, far)
    return load(spans, min(i + NEAR, count))


@kernel
def _copy_rows(
    parts: int, indices: In, values: In, n_columns: int, spans: In, fault: Out,
    out_indices: Out, out_values: Out,
) -> None:  # fmt: skip
    """Copy rows end to end, and set `fault` if any is not canonical.

    The columns go to the last row of `out_indices`. A row above it receives the row numbers.
    """
    nnz = len(out_values)
    columns = (len(out_indices) - 1) * nnz
    for part in prange(parts):
        first, last = share_rows(spans[1], part, parts)
        for i in range(first, last):
            near = _look_ahead(indices, values, spans, i)
            start, offset = spans[0, i], spans[1, i]
            length = spans[1, i + 1] - offset
            if length < LANES:
                for k in range(length):
                    fill(out_indices, offset + k, i, 1)
                    move(indices, start + k, out_indices, columns + offset + k, 1)
                    move(values, start + k, out_values, offset + k, 1)
            else:
                for step in range(0, length, LANES):
                    prefetch(indices, near + step + LANES)
                    prefetch(values, near + step + LANES)
                    k = min(step, length - LANES)  # the last vector overlaps the one before it
                    if columns:
                        fill(out_indices, offset + k, i, LANES)
                    move(indices, start + k, out_indices, columns + offset + k, LANES)
                    move(values, start + k, out_values, offset + k, LANES)
            if not is_canonical_row(indices, start, start + length, n_columns):
                fault[0] = True


@helper
def _stream_run(
    source: np.ndarray, start: int, step: int, target: np.ndarray, offset: int, length: int
) -> None:
    """Copy a run past the cache. With a `step` of 0, repeat the vector at `start` instead."""
    head = -(int64(target.ctypes.data) // target.itemsize + offset) & (STREAM_LANES - 1)
    k = 0
    while k < length:
        if k < head or k + STREAM_LANES > length:
            move(source, start + step * k, target, offset + k, 1)
            k += 1
        else:
            stream(source, start + step * k, target, offset + k)
            k += STREAM_LANES


@kernel
def _stream_rows(
    parts: int, indices: In, values: In, n_columns: int, spans: In, fault: Out,
    out_indices: Out, out_values: Out,
) -> None:  # fmt: skip
    """Do what `_copy_rows` does, with stores that do not first read the memory they replace."""
    nnz = len(out_values)
    columns = (len(out_indices) - 1) * nnz
    for part in prange(parts):
        first, last = share_rows(spans[1], part, parts)
        row_number = np.empty(STREAM_LANES, np.int64)
        for i in range(first, last):
            _look_ahead(indices, values, spans, i)
            start, offset = spans[0, i], spans[1, i]
            length = spans[1, i + 1] - offset
            _stream_run(indices, start, 1, out_indices, columns + offset, length)
            if columns:
                fill(row_number, 0, i, STREAM_LANES)
                _stream_run(row_number, 0, 0, out_indices, offset, length)
            if not is_canonical_row(indices, start, start + length, n_columns):
                fault[0] = True
            _stream_run(values, start, 1, out_values, offset, length)
        fence()


@helper
def _spread_row(
    indices: np.ndarray, values: np.ndarray, n_columns: int, spans: np.ndarray, i: int,
    out: np.ndarray, offset: int, clear: bool,
) -> bool:  # fmt: skip
    """Write the batch's row `i` from `offset` on, unless it is not canonical. Tell if it is."""
    near = _look_ahead(indices, values, spans, i)
    start, length = spans[0, i], spans[1, i + 1] - spans[1, i]
    if clear:
        for column in range(n_columns):
            store(out, offset + column, 0)
    if not is_canonical_row(indices, start, start + length, n_columns):
        return False
    for k in range(length):
        if not k % LANES:
            prefetch(indices, near + k + LANES)
            prefetch(values, near + k + LANES)
        move(values, start + k, out, offset + load(indices, start + k), 1)
    return True


@kernel
def _spread_rows(
    parts: int, indices: In, values: In, n_columns: int, spans: In, fault: Out,
    out: Out, clear: bool,
) -> None:  # fmt: skip
    """Write rows into `out`, which holds zeros unless `clear`. Set `fault` as `_copy_rows` does."""
    for part in prange(parts):
        first, last = share(len(out), part, parts)
        for i in range(first, last):
            if not _spread_row(indices, values, n_columns, spans, i, out, i * n_columns, clear):
                fault[0] = True


@kernel
def _stream_dense_rows(
    parts: int, indices: In, values: In, n_columns: int, spans: In, fault: Out, out: Out
) -> None:
    """Do what `_spread_rows` does, but build each row in the cache and stream it out."""
    for part in prange(parts):
        first, last = share(len(out), part, parts)
        row = np.empty(n_columns, out.dtype)
        for i in range(first, last):
            if not _spread_row(indices, values, n_columns, spans, i, row, 0, True):
                fault[0] = True
            _stream_run(row, 0, 1, out, i * n_columns, n_columns)
        fence()
