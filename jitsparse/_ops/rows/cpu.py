"""Numba kernels that copy rows.

They check each row as they copy it, which costs little next to the memory traffic. That lets a
mapped file open unread, and keeps a source that was changed after `as_csr` from crashing anything.

Each kernel copies the rows of one `Source`, and returns False if one of them is faulty.
"""

from typing import NamedTuple

import numpy as np
import torch
from numba import int64

from jitsparse._ops.rows.chunks import (
    INDEX_SIZE,
    KIND,
    NNZ,
    OFFSET,
    START,
    VALUE_SIZE,
    WIDTH,
    SparseChunks,
)
from jitsparse._ops.rows.reading import (
    Buffers,
    Source,
    buffers_for,
    chunk_column,
    is_sound,
    launch,
    length_of,
    offset_of,
    peek,
    read,
    unpack,
)
from jitsparse._ops.structure.checks import has_ends_within
from jitsparse._runtime import memory
from jitsparse._runtime.addresses import pointer_into
from jitsparse._runtime.cpu import (
    ROW_WORK,
    In,
    Out,
    helper,
    kernel,
    parallel,
    part_range,
    part_rows,
)
from jitsparse._runtime.dtypes import DTYPES
from jitsparse._runtime.memory import CACHED, Block, writable
from jitsparse._runtime.simd import (
    STREAM_LANES,
    VECTOR_BYTES,
    Pointer,
    falls,
    fence,
    fill,
    load,
    lowest_bits,
    move,
    prefetch,
    store,
    stream,
)

LANES = VECTOR_BYTES // 4  # entries that are copied at once
# Rows lie at random addresses, which the hardware cannot foresee. The first entry of a row is
# prefetched far ahead, to cover its page walk. The rest follow at the pace of the copying.
FAR, NEAR = 16, 4  # rows
CACHED_ROW = 1 << 20  # bytes; a dense row up to this size can be put together in the cache
CLEARED_AT_ONCE = 64 << 10  # bytes of dense rows


class _Batching(NamedTuple):
    """How `copy` writes its rows."""

    size: int  # the rows in a batch
    may_spill: bool  # False if another launch may have written the next row already


def copy(
    chunks: SparseChunks, spans: np.ndarray, batch_size: int, indices: Block, values: Block
) -> None:
    """Write the entries of consecutive batches end to end.

    If `indices` is twice as long as `values`, each batch's row numbers precede its columns.
    """
    batching = _Batching(batch_size, may_spill=len(chunks.kinds) == 1)
    outputs = batching, writable(indices), writable(values)
    launch(
        _copy_rows,
        4 * (len(values) + ROW_WORK * len(spans)),
        chunks,
        spans,
        *outputs,
        if_packed=_unpack_rows,
    )


def densify(chunks: SparseChunks, spans: np.ndarray, block: Block, *, holds_zeros: bool) -> None:
    """Write the rows of `spans` into the dense `block`."""
    out = writable(block)
    nnz = int(spans[-1, OFFSET] - spans[0, OFFSET])
    work = 4 * nnz + out.size // 4
    if out.nbytes >= memory.LARGE and not holds_zeros and out[0].nbytes <= CACHED_ROW:
        launch(_stream_dense_rows, work, chunks, spans, out)
    else:
        launch(_densify_rows, work, chunks, spans, out, holds_zeros)


def indptrs(spans: np.ndarray, batch_size: int, dtype: torch.dtype) -> np.ndarray:
    """Return a row with the `indptr` of each batch. That of the last may end early."""
    n_rows = len(spans) - 1
    n_batches = max((n_rows + batch_size - 1) // batch_size, 1)
    out = np.empty((n_batches, batch_size + 1), DTYPES[dtype])
    _write_indptrs(spans, out)
    return out


@kernel
def _write_indptrs(spans: In, out: Out) -> None:
    """Write into each row of `out` the offsets of one batch's spans, counted from its first."""
    batch_size = out.shape[1] - 1
    for batch in range(len(out)):
        first = batch * batch_size
        for i in range(first, min(first + batch_size + 1, len(spans))):
            store(out, batch + i, offset_of(spans, i) - offset_of(spans, first))


@parallel
def _copy_rows(
    part: int, parts: int, source: Source, batching: _Batching, out_indices: Out, out_values: Out
) -> bool:
    """Do `copy` for plain rows, a vector at a time, while prefetching the rows that follow."""
    chunks, spans, kind, index_type, value_type = source
    batch_size, may_spill = batching
    is_coo = len(out_indices) > len(out_values)
    start, stop = part_rows(spans[:, OFFSET], part, parts)
    buffers = buffers_for(spans, start, stop, index_type, value_type)
    is_cached = _are_cached(chunks)
    for first in range(start - start % batch_size, stop, batch_size):
        rows_shift, columns_shift = _shifts(spans, first, batch_size, is_coo)
        last = min(first + batch_size, stop)
        for i in range(max(first, start), last):
            if chunk_column(chunks, spans, i, KIND) != kind:
                continue
            row = read(chunks, spans, i, buffers)
            upcoming = row if is_cached else _look_ahead(chunks, spans, i, buffers)
            offset, length = offset_of(spans, i), length_of(spans, i)
            room = offset_of(spans, last) - offset if may_spill else length
            readable = chunk_column(chunks, spans, i, NNZ) - spans[i, START] - 1
            if is_coo:
                _fill_row(pointer_into(out_indices, rows_shift + offset), i - first, length, room)
            columns = pointer_into(out_indices, columns_shift + offset)
            target = columns, pointer_into(out_values, offset)
            if not copy_row(row, target, length, min(readable, room), upcoming):
                return False
            if not has_ends_within(row[0], 0, length, chunk_column(chunks, spans, i, WIDTH)):
                return False
    return True


@helper
def copy_row(source: tuple, target: tuple, length: int, room: int, upcoming: tuple) -> bool:
    """Copy `length` entries, and tell whether their columns ascend.

    Each tuple holds a pointer to columns and one to values. As many are prefetched of `upcoming`.
    Up to `room` entries may be written, and one more may be read. So the last vector usually spills
    over, a short row takes one step, and no branch depends on its length.
    """
    indices, values = source
    out_indices, out_values = target
    done = out_of_order = 0
    while done < length and done + LANES <= room:
        prefetch(upcoming[0], done + LANES)
        prefetch(upcoming[1], done + LANES)
        move(indices, done, out_indices, done, LANES)
        move(values, done, out_values, done, LANES)
        within_row = lowest_bits(min(length - done - 1, LANES))
        out_of_order |= falls(indices, done, LANES) & within_row
        done += LANES
    for k in range(done, length):
        move(indices, k, out_indices, k, 1)
        move(values, k, out_values, k, 1)
        if k + 1 < length:
            out_of_order |= load(indices, k) >= load(indices, k + 1)
    return out_of_order == 0


@helper
def _fill_row(out: Pointer, number: int, length: int, room: int) -> None:
    """Write a number `length` times, in vectors that may spill over up to `room`."""
    done = 0
    while done < length and done + LANES <= room:
        fill(out, done, number, LANES)
        done += LANES
    for k in range(done, length):
        store(out, k, number)


@helper
def _are_cached(chunks: np.ndarray) -> bool:
    """Tell whether there is one chunk, and it is so small that prefetching would only slow it."""
    entry_bytes = chunks[0, INDEX_SIZE] + chunks[0, VALUE_SIZE]
    return len(chunks) == 1 and chunks[0, NNZ] * entry_bytes <= CACHED


@parallel
def _unpack_rows(
    part: int, parts: int, source: Source, batching: _Batching, out_indices: Out, out_values: Out
) -> bool:
    """Do `copy` for packed rows. They are unpacked straight into their places."""
    chunks, spans, kind, _, value_type = source
    batch_size, _ = batching
    is_coo = len(out_indices) > len(out_values)
    for i in range(*part_rows(spans[:, OFFSET], part, parts)):
        if chunk_column(chunks, spans, i, KIND) != kind:
            continue
        first = i - i % batch_size
        rows_shift, columns_shift = _shifts(spans, first, batch_size, is_coo)
        if is_coo:
            for k in range(length_of(spans, i)):
                store(out_indices, rows_shift + offset_of(spans, i) + k, i - first)
        indices = pointer_into(out_indices, columns_shift + offset_of(spans, i))
        values = pointer_into(out_values, offset_of(spans, i))
        if not unpack(chunks, spans, i, value_type, indices, values):
            return False
    return True


@helper
def _look_ahead(
    chunks: np.ndarray, spans: np.ndarray, i: int, buffers: Buffers
) -> tuple[Pointer, Pointer]:
    """Prefetch the first entry of a far row, and return the columns and values of a near one."""
    indices, values = peek(chunks, spans, min(i + FAR, len(spans) - 1), buffers)
    prefetch(indices, 0)
    prefetch(values, 0)
    return peek(chunks, spans, min(i + NEAR, len(spans) - 1), buffers)


@helper
def _shifts(spans: np.ndarray, first: int, batch_size: int, is_coo: bool) -> tuple[int, int]:
    """Return how far from its value an entry's row number goes, and how far its column.

    That holds for the batch that begins at row `first`. Without row numbers both are 0.
    """
    if not is_coo:
        return 0, 0
    return offset_of(spans, first), offset_of(spans, min(first + batch_size, len(spans) - 1))


@parallel
def _densify_rows(part: int, parts: int, source: Source, out: Out, holds_zeros: bool) -> bool:
    """Spread each row's entries over its row of `out`.

    Unless that holds zeros, the launch for the first kind clears it, many rows at a time.
    Processors clear a long run of bytes without reading it first.
    """
    chunks, spans, kind, index_type, value_type = source
    n_rows, width = out.shape
    start, stop = part_range(n_rows, part, parts)
    buffers = buffers_for(spans, start, stop, index_type, value_type)
    rows_at_once = CLEARED_AT_ONCE // max(width * out.itemsize, 1) + 1
    is_first_launch = kind == 0
    must_clear = is_first_launch and not holds_zeros
    next_to_clear = start
    for i in range(start, stop):
        if must_clear and i == next_to_clear:
            next_to_clear = min(i + rows_at_once, stop)
            _clear(pointer_into(out, i * width), (next_to_clear - i) * width)
        if chunk_column(chunks, spans, i, KIND) != kind:
            continue
        if not _densify_row(chunks, spans, i, buffers, pointer_into(out, i * width)):
            return False
    return True


@parallel
def _stream_dense_rows(part: int, parts: int, source: Source, out: Out) -> bool:
    """Build each dense row in the cache, and write it into a large `out` past the cache."""
    chunks, spans, kind, index_type, value_type = source
    n_rows, width = out.shape
    start, stop = part_range(n_rows, part, parts)
    buffers = buffers_for(spans, start, stop, index_type, value_type)
    dense_row = np.empty(width, out.dtype)
    for i in range(start, stop):
        if chunk_column(chunks, spans, i, KIND) != kind:
            continue
        _clear(pointer_into(dense_row, 0), width)
        if not _densify_row(chunks, spans, i, buffers, pointer_into(dense_row, 0)):
            return False
        stream_row(dense_row, out, i)
    fence()
    return True


@helper
def _clear(out: Pointer, count: int) -> None:
    for k in range(count):
        store(out, k, 0)


@helper
def _densify_row(
    chunks: np.ndarray, spans: np.ndarray, i: int, buffers: Buffers, out: Pointer
) -> bool:
    """Write the entries of row `i` into `out`. Tell whether that row is sound."""
    near_indices, near_values = _look_ahead(chunks, spans, i, buffers)
    indices, values = read(chunks, spans, i, buffers)
    if not is_sound(chunks, spans, i, buffers, indices):
        return False
    for k in range(length_of(spans, i)):
        if k % LANES == 0:
            prefetch(near_indices, k + LANES)
            prefetch(near_values, k + LANES)
        prefetch(out, load(indices, k))  # stores would wait for their cache lines one by one
        move(values, k, out, load(indices, k), 1)
    return True


@helper
def stream_row(source: np.ndarray, out: np.ndarray, row: int) -> None:
    """Do `out[row] = source`, with stores that do not first read the memory that they replace."""
    width = len(source)
    offset = row * width
    first_element = int64(out.ctypes.data) // out.itemsize + offset
    aligned_start = min(-first_element % STREAM_LANES, width)
    aligned_stop = width - (width - aligned_start) % STREAM_LANES
    for k in range(aligned_start):
        move(source, k, out, offset + k, 1)
    for k in range(aligned_start, aligned_stop, STREAM_LANES):
        stream(source, k, out, offset + k)
    for k in range(aligned_stop, width):
        move(source, k, out, offset + k, 1)
