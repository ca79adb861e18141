"""Numba kernels that copy rows.

They check each row as they copy it, which costs little next to the memory traffic. That lets a
mapped file open unread, and keeps a source that was changed after `as_csr` from crashing anything.

A launch copies the rows of one kind of member. `index_type` and `value_type` are empty arrays of
that kind's types, and `fault` receives the number of a member whose row is not canonical.
"""

from typing import Any

import numpy as np
import torch
from numba import int64

from jitsparse._ops.rows.reading import (
    fact_of,
    is_sound,
    launch,
    offset_of,
    peek,
    read,
    reader_for,
    unpack,
)
from jitsparse._ops.rows.stack import KIND, MEMBER, OFFSET, Stack
from jitsparse._runtime import memory
from jitsparse._runtime.addresses import pointer_into
from jitsparse._runtime.cpu import In, Out, helper, kernel, parallel, share, share_rows
from jitsparse._runtime.interop import DTYPES
from jitsparse._runtime.memory import Block, writable
from jitsparse._runtime.simd import (
    STREAM_LANES,
    fence,
    fill,
    load,
    move,
    prefetch,
    store,
    stream,
)

LANES = 8
# Rows lie at random addresses, which the hardware cannot foresee. The first entry of a row is
# fetched far ahead, to cover its page walk. The rest follow at the pace of the copying.
FAR, NEAR = 16, 4
# A batch of this many bytes overflows the cache, so rows this long are written past it. A smaller
# one is left there for whatever reads it next.
STREAM_BYTES, STREAM_LENGTH = 16 << 20, 256
CACHED_ROW = 1 << 20  # bytes; a dense row up to this size can be put together in the cache


def copy(stack: Stack, spans: np.ndarray, size: int, indices: Block, values: Block) -> None:
    """Write the entries of batches of `size` rows end to end.

    If `indices` is twice as long as `values`, each batch's row numbers precede its columns.
    """
    nnz = len(values)
    large = indices.nbytes + values.nbytes >= STREAM_BYTES and nnz >= STREAM_LENGTH * len(spans)
    outputs = size, writable(indices), writable(values)
    for_plain = _stream_rows if large else _copy_rows
    launch(for_plain, 4 * nnz, stack, spans, *outputs, if_packed=_unpack_rows)


def densify(stack: Stack, spans: np.ndarray, block: Block, zeroed: bool) -> None:
    """Write dense rows into `block`, which already holds zeros if `zeroed`."""
    out = writable(block)
    work = 4 * int(spans[-1, OFFSET] - spans[0, OFFSET]) + out.size // 4
    if out.nbytes >= memory.LARGE and not zeroed and out[0].nbytes <= CACHED_ROW:
        launch(_stream_dense_rows, work, stack, spans, out)
    else:
        launch(_densify_rows, work, stack, spans, out, not zeroed)


def indptrs(spans: np.ndarray, size: int, dtype: torch.dtype) -> np.ndarray:
    """Return the `indptr` of each batch of `size` rows. The last may end early."""
    out = np.empty((max(-(-(len(spans) - 1) // size), 1), size + 1), DTYPES[dtype])
    _indptrs(spans, out)
    return out


@kernel
def _indptrs(spans: In, out: Out) -> None:
    size = out.shape[1] - 1
    for batch in range(len(out)):
        first = batch * size
        for i in range(first, min(first + size + 1, len(spans))):
            store(out, batch + i, offset_of(spans, i) - offset_of(spans, first))


@helper
def _look_ahead(members: np.ndarray, spans: np.ndarray, i: int, reader: tuple) -> tuple[Any, Any]:
    """Fetch the head of a far row, and return the entries of a near one."""
    indices, values = peek(members, spans, min(i + FAR, len(spans) - 1), reader)
    prefetch(indices, 0)
    prefetch(values, 0)
    return peek(members, spans, min(i + NEAR, len(spans) - 1), reader)


@helper
def _places(spans: np.ndarray, i: int, size: int, coordinates: bool) -> tuple[int, int, int]:
    """Return row `i`'s number in its batch, and where its row numbers and its columns go."""
    offset = offset_of(spans, i)
    if not coordinates:
        return 0, offset, offset
    number = int64(np.uint64(i) % np.uint64(size))
    first = i - number
    last = min(first + size, len(spans) - 1)
    return number, offset_of(spans, first) + offset, offset_of(spans, last) + offset


@parallel
def _copy_rows(
    part: int, parts: int, members: In, spans: In, kind: int, index_type: In, value_type: In,
    fault: Out, size: int, out_indices: Out, out_values: Out,
) -> None:  # fmt: skip
    coordinates = len(out_indices) > len(out_values)
    first, last = share_rows(spans[:, OFFSET], part, parts)
    reader = reader_for(spans, first, last, index_type, value_type)
    for i in range(first, last):
        near_indices, near_values = _look_ahead(members, spans, i, reader)
        if fact_of(members, spans, i, KIND) != kind:
            continue
        indices, values = read(members, spans, i, reader)
        number, rows, columns = _places(spans, i, size, coordinates)
        offset = offset_of(spans, i)
        length = offset_of(spans, i + 1) - offset
        if length < LANES:
            for k in range(length):
                fill(out_indices, rows + k, number, 1)
                move(indices, k, out_indices, columns + k, 1)
                move(values, k, out_values, offset + k, 1)
        else:
            for step in range(0, length, LANES):
                prefetch(near_indices, step + LANES)
                prefetch(near_values, step + LANES)
                k = min(step, length - LANES)  # the last vector overlaps the one before it
                if coordinates:
                    fill(out_indices, rows + k, number, LANES)
                move(indices, k, out_indices, columns + k, LANES)
                move(values, k, out_values, offset + k, LANES)
        if not is_sound(members, spans, i, reader, indices):
            fault[0] = spans[i, MEMBER]


@parallel
def _unpack_rows(
    part: int, parts: int, members: In, spans: In, kind: int, _: In, value_type: In, fault: Out,
    size: int, out_indices: Out, out_values: Out,
) -> None:  # fmt: skip
    """Unpack rows straight into their places, so that computing overlaps with the stores."""
    coordinates = len(out_indices) > len(out_values)
    for i in range(*share_rows(spans[:, OFFSET], part, parts)):
        if fact_of(members, spans, i, KIND) != kind:
            continue
        number, rows, columns = _places(spans, i, size, coordinates)
        offset = offset_of(spans, i)
        for k in range(offset_of(spans, i + 1) - offset if coordinates else 0):
            store(out_indices, rows + k, number)
        indices, values = pointer_into(out_indices, columns), pointer_into(out_values, offset)
        if not unpack(members, spans, i, value_type, indices, values):
            fault[0] = spans[i, MEMBER]


@helper
def stream_run(
    source: Any, step: int, target: np.ndarray, offset: int, length: int, upcoming: Any
) -> None:
    """Copy a run past the cache, while fetching as much of `upcoming`.

    With a `step` of 0, repeat the first vector instead.
    """
    head = min(-(int64(target.ctypes.data) // target.itemsize + offset) & STREAM_LANES - 1, length)
    tail = length - (length - head) % STREAM_LANES
    for k in range(head):
        move(source, step * k, target, offset + k, 1)
    for k in range(head, tail, STREAM_LANES):
        prefetch(upcoming, k)
        stream(source, step * k, target, offset + k)
    for k in range(tail, length):
        move(source, step * k, target, offset + k, 1)


@parallel
def _stream_rows(
    part: int, parts: int, members: In, spans: In, kind: int, index_type: In, value_type: In,
    fault: Out, size: int, out_indices: Out, out_values: Out,
) -> None:  # fmt: skip
    """Copy rows with stores that do not first read the memory they replace."""
    coordinates = len(out_indices) > len(out_values)
    first, last = share_rows(spans[:, OFFSET], part, parts)
    reader = reader_for(spans, first, last, index_type, value_type)
    numbers = np.empty(STREAM_LANES, np.int64)
    for i in range(first, last):
        next_indices, next_values = peek(members, spans, min(i + 1, last - 1), reader)
        if fact_of(members, spans, i, KIND) != kind:
            continue
        indices, values = read(members, spans, i, reader)
        number, rows, columns = _places(spans, i, size, coordinates)
        offset = offset_of(spans, i)
        length = offset_of(spans, i + 1) - offset
        stream_run(indices, 1, out_indices, columns, length, next_indices)
        if coordinates:
            fill(numbers, 0, number, STREAM_LANES)
            stream_run(numbers, 0, out_indices, rows, length, indices)
        if not is_sound(members, spans, i, reader, indices):
            fault[0] = spans[i, MEMBER]
        stream_run(values, 1, out_values, offset, length, next_values)
    fence()


@helper
def _densify_row(
    members: np.ndarray, spans: np.ndarray, i: int, reader: tuple, out: np.ndarray, offset: int,
    clear: int,
) -> bool:  # fmt: skip
    """Write `clear` zeros from `offset` on, then row `i` if it is canonical. Tell whether it is."""
    near_indices, near_values = _look_ahead(members, spans, i, reader)
    indices, values = read(members, spans, i, reader)
    length = offset_of(spans, i + 1) - offset_of(spans, i)
    for column in range(clear):
        store(out, offset + column, 0)
    if not is_sound(members, spans, i, reader, indices):
        return False
    for k in range(length):
        if not k % LANES:
            prefetch(near_indices, k + LANES)
            prefetch(near_values, k + LANES)
        move(values, k, out, offset + load(indices, k), 1)
    return True


@parallel
def _densify_rows(
    part: int, parts: int, members: In, spans: In, kind: int, index_type: In, value_type: In,
    fault: Out, out: Out, clear: bool,
) -> None:  # fmt: skip
    """Write dense rows into `out`, which holds zeros unless `clear`."""
    count, width = out.shape
    first, last = share(count, part, parts)
    reader = reader_for(spans, first, last, index_type, value_type)
    for i in range(first, last):
        if fact_of(members, spans, i, KIND) != kind:
            continue
        if not _densify_row(members, spans, i, reader, out, i * width, clear * width):
            fault[0] = spans[i, MEMBER]


@parallel
def _stream_dense_rows(
    part: int, parts: int, members: In, spans: In, kind: int, index_type: In, value_type: In,
    fault: Out, out: Out,
) -> None:  # fmt: skip
    """Build each dense row in the cache, and stream it into `out`."""
    count, width = out.shape
    first, last = share(count, part, parts)
    reader, row = reader_for(spans, first, last, index_type, value_type), np.empty(width, out.dtype)
    for i in range(first, last):
        if fact_of(members, spans, i, KIND) != kind:
            continue
        if not _densify_row(members, spans, i, reader, row, 0, width):
            fault[0] = spans[i, MEMBER]
        stream_run(row, 1, out, i * width, width, row)
    fence()
