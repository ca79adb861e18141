"""Numba kernels that copy rows.

They check each row as they copy it, which costs little next to the memory traffic. That lets a
mapped file open unread, and keeps a source that was changed after `as_csr` from crashing anything.

Each kernel copies the rows of one `Source`, and returns False if one of them is faulty.
"""

import numpy as np
import torch
from numba import int64

from jitsparse._ops.rows.reading import (
    Reader,
    Source,
    is_sound,
    launch,
    length_of,
    member_column,
    offset_of,
    peek,
    read,
    reader_for,
    unpack,
)
from jitsparse._ops.rows.stack import KIND, OFFSET, Stack
from jitsparse._runtime import memory
from jitsparse._runtime.addresses import pointer_into
from jitsparse._runtime.cpu import In, Out, helper, kernel, parallel, part_range, part_rows
from jitsparse._runtime.dtypes import DTYPES
from jitsparse._runtime.memory import Block, writable
from jitsparse._runtime.simd import (
    STREAM_LANES,
    Pointer,
    fence,
    fill,
    load,
    move,
    prefetch,
    store,
    stream,
)

LANES = 8  # entries that are copied at once
# Rows lie at random addresses, which the hardware cannot foresee. The first entry of a row is
# prefetched far ahead, to cover its page walk. The rest follow at the pace of the copying.
FAR, NEAR = 16, 4  # rows
CACHED_ROW = 1 << 20  # bytes; a dense row up to this size can be put together in the cache


def copy(stack: Stack, spans: np.ndarray, batch_size: int, indices: Block, values: Block) -> None:
    """Write the entries of consecutive batches end to end.

    If `indices` is twice as long as `values`, each batch's row numbers precede its columns.
    """
    outputs = batch_size, writable(indices), writable(values)
    launch(_copy_rows, 4 * len(values), stack, spans, *outputs, if_packed=_unpack_rows)


def densify(stack: Stack, spans: np.ndarray, block: Block, *, holds_zeros: bool) -> None:
    """Write the rows of `spans` into the dense `block`."""
    out = writable(block)
    nnz = int(spans[-1, OFFSET] - spans[0, OFFSET])
    work = 4 * nnz + out.size // 4
    if out.nbytes >= memory.LARGE and not holds_zeros and out[0].nbytes <= CACHED_ROW:
        launch(_stream_dense_rows, work, stack, spans, out)
    else:
        launch(_densify_rows, work, stack, spans, out, holds_zeros)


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
    part: int, parts: int, source: Source, batch_size: int, out_indices: Out, out_values: Out
) -> bool:
    """Do `copy` for plain rows, a vector at a time, while prefetching the rows that follow."""
    members, spans, kind, index_type, value_type = source
    is_coo = len(out_indices) > len(out_values)
    start, stop = part_rows(spans[:, OFFSET], part, parts)
    reader = reader_for(spans, start, stop, index_type, value_type)
    for i in range(start, stop):
        near_indices, near_values = _look_ahead(members, spans, i, reader)
        if member_column(members, spans, i, KIND) != kind:
            continue
        indices, values = read(members, spans, i, reader)
        row_number, rows_start, columns_start = _destinations(spans, i, batch_size, is_coo)
        offset, length = offset_of(spans, i), length_of(spans, i)
        if length < LANES:
            for k in range(length):
                fill(out_indices, rows_start + k, row_number, 1)
                move(indices, k, out_indices, columns_start + k, 1)
                move(values, k, out_values, offset + k, 1)
        else:
            for step in range(0, length, LANES):
                prefetch(near_indices, step + LANES)
                prefetch(near_values, step + LANES)
                k = min(step, length - LANES)  # the last vector overlaps the one before it
                if is_coo:
                    fill(out_indices, rows_start + k, row_number, LANES)
                move(indices, k, out_indices, columns_start + k, LANES)
                move(values, k, out_values, offset + k, LANES)
        if not is_sound(members, spans, i, reader, indices):
            return False
    return True


@parallel
def _unpack_rows(
    part: int, parts: int, source: Source, batch_size: int, out_indices: Out, out_values: Out
) -> bool:
    """Do `copy` for packed rows. They are unpacked straight into their places."""
    members, spans, kind, _, value_type = source
    is_coo = len(out_indices) > len(out_values)
    start, stop = part_rows(spans[:, OFFSET], part, parts)
    if part == 0:
        start = 0  # a row may only seem empty, through damage
    for i in range(start, stop):
        if member_column(members, spans, i, KIND) != kind:
            continue
        row_number, rows_start, columns_start = _destinations(spans, i, batch_size, is_coo)
        if is_coo:
            for k in range(length_of(spans, i)):
                store(out_indices, rows_start + k, row_number)
        indices = pointer_into(out_indices, columns_start)
        values = pointer_into(out_values, offset_of(spans, i))
        if not unpack(members, spans, i, value_type, indices, values):
            return False
    return True


@helper
def _look_ahead(
    members: np.ndarray, spans: np.ndarray, i: int, reader: Reader
) -> tuple[Pointer, Pointer]:
    """Prefetch the first entry of a far row, and return the columns and values of a near one."""
    indices, values = peek(members, spans, min(i + FAR, len(spans) - 1), reader)
    prefetch(indices, 0)
    prefetch(values, 0)
    return peek(members, spans, min(i + NEAR, len(spans) - 1), reader)


@helper
def _destinations(spans: np.ndarray, i: int, batch_size: int, is_coo: bool) -> tuple[int, int, int]:
    """Return row `i`'s number in its batch, and where its row numbers and its columns go.

    Without row numbers both places are the same, so a column overwrites whatever is put there.
    """
    offset = offset_of(spans, i)
    if not is_coo:
        return 0, offset, offset
    row_number = int64(np.uint64(i) % np.uint64(batch_size))
    batch_start = i - row_number
    batch_stop = min(batch_start + batch_size, len(spans) - 1)
    return row_number, offset_of(spans, batch_start) + offset, offset_of(spans, batch_stop) + offset


@parallel
def _densify_rows(part: int, parts: int, source: Source, out: Out, holds_zeros: bool) -> bool:
    """Spread each row's entries over its row of `out`, which is cleared first if need be."""
    members, spans, kind, index_type, value_type = source
    n_rows, width = out.shape
    n_cleared = 0 if holds_zeros else width
    start, stop = part_range(n_rows, part, parts)
    reader = reader_for(spans, start, stop, index_type, value_type)
    for i in range(start, stop):
        if member_column(members, spans, i, KIND) != kind:
            continue
        if not _densify_row(members, spans, i, reader, pointer_into(out, i * width), n_cleared):
            return False
    return True


@parallel
def _stream_dense_rows(part: int, parts: int, source: Source, out: Out) -> bool:
    """Build each dense row in the cache, and write it into a large `out` past the cache."""
    members, spans, kind, index_type, value_type = source
    n_rows, width = out.shape
    start, stop = part_range(n_rows, part, parts)
    reader = reader_for(spans, start, stop, index_type, value_type)
    dense_row = np.empty(width, out.dtype)
    for i in range(start, stop):
        if member_column(members, spans, i, KIND) != kind:
            continue
        if not _densify_row(members, spans, i, reader, pointer_into(dense_row, 0), width):
            return False
        stream_row(dense_row, out, i)
    fence()
    return True


@helper
def _densify_row(
    members: np.ndarray, spans: np.ndarray, i: int, reader: Reader, out: Pointer, n_cleared: int
) -> bool:
    """Write `n_cleared` zeros and then row `i` into `out`. Tell whether that row is sound."""
    near_indices, near_values = _look_ahead(members, spans, i, reader)
    indices, values = read(members, spans, i, reader)
    for column in range(n_cleared):
        store(out, column, 0)
    if not is_sound(members, spans, i, reader, indices):
        return False
    for k in range(length_of(spans, i)):
        if k % LANES == 0:
            prefetch(near_indices, k + LANES)
            prefetch(near_values, k + LANES)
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
