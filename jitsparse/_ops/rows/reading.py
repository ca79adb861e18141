"""How a kernel reaches the entries of a row, whether that row is plain or packed.

A launch reads one kind of chunk, and gets two empty arrays of that kind's types. From those it
makes its *buffers*. A packed row is unpacked into them, and they stay in the cache. A plain row is
read where it lies, so its buffers are empty. One kernel then serves both.

Throughout, `chunks` and `spans` are the tables that chunks.py describes, and `i` numbers a span.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import int64, types
from numba.extending import overload

from jitsparse._compat.numba_helpers import overload_options
from jitsparse._ops.packing.decoding import passes_check, unpack_row
from jitsparse._ops.rows.chunks import (
    CHECK_BYTES,
    CHUNK,
    CHUNK_COLUMNS,
    INDICES,
    KIND,
    OFFSET,
    PACKED_BYTES,
    SPAN_COLUMNS,
    START,
    VALUES,
    WIDTH,
    Kind,
    SparseChunks,
)
from jitsparse._ops.structure.checks import is_canonical_row
from jitsparse._runtime.cpu import In, helper, kernel, parts_for
from jitsparse._runtime.dtypes import DTYPES
from jitsparse._runtime.simd import Pointer, load, pointer, prefetch, store

FAR, NEAR = 8, 2  # rows ahead whose offsets, and whose bytes, are prefetched

#: For plain rows, empty arrays of the index type and the value type. For packed rows, a buffer for
#: the columns, one for the values, and an empty array of the value type.
Buffers = tuple

_INT64 = np.empty(0, np.int64)
_INLINED = {"jit_options": overload_options(allocates=False), "strict": False}


class Source(NamedTuple):
    """The rows that one launch reads: those of its `spans` whose chunk is of its `kind`."""

    chunks: In
    spans: In
    kind: int
    index_type: In  # an empty array
    value_type: In  # an empty array


def launch(
    function: Callable[..., bool],
    work: int,
    chunks: SparseChunks,
    spans: np.ndarray,
    *arguments: object,
    if_packed: Callable[..., bool] | None = None,
) -> None:
    """Run a parallel kernel once for each kind of chunk, and raise if it meets a faulty row.

    The kernel takes a `Source` and `arguments`. `if_packed` replaces it for packed chunks.
    """
    parts, descriptions = parts_for(work), chunks.describe(spans)
    for number, kind in enumerate(chunks.kinds):
        chosen = if_packed if kind.is_packed and if_packed else function
        source = descriptions, spans, number, *_types_of(kind)
        if not chosen(parts, source, *arguments):
            chunks.raise_invalid(spans[_find_faulty_row(source)])


@functools.cache
def _types_of(kind: Kind) -> tuple[np.ndarray, np.ndarray]:
    """Return empty arrays of a kind's index type and value type.

    A packed kind's index type is wrapped in a record, so that it gets its own compiled code.
    """
    index_type = DTYPES[kind.indices]
    if kind.is_packed:
        index_type = np.dtype([("packed", index_type)])
    return np.empty(0, index_type), np.empty(0, DTYPES[kind.values])


@kernel
def _find_faulty_row(source: Source) -> int:
    """Return the first span whose row is not sound."""
    chunks, spans, kind, index_type, value_type = source
    n_rows = len(spans) - 1
    buffers = buffers_for(spans, 0, n_rows, index_type, value_type)
    for i in range(n_rows):
        if chunk_column(chunks, spans, i, KIND) == kind:
            indices, _ = read(chunks, spans, i, buffers)
            if not is_sound(chunks, spans, i, buffers, indices):
                return i
    raise ValueError("a matrix changed while its rows were being read")


@helper
def offset_of(spans: np.ndarray, i: int) -> int:
    """Return the number of entries before row `i`."""
    return load(spans, i * SPAN_COLUMNS + OFFSET) - load(spans, OFFSET)


@helper
def length_of(spans: np.ndarray, i: int) -> int:
    """Return the number of entries in row `i`."""
    return load(spans, (i + 1) * SPAN_COLUMNS + OFFSET) - load(spans, i * SPAN_COLUMNS + OFFSET)


@helper
def chunk_column(chunks: np.ndarray, spans: np.ndarray, i: int, column: int) -> int:
    """Return one column of the table of chunks, for the chunk that holds row `i`."""
    return load(chunks, load(spans, i * SPAN_COLUMNS + CHUNK) * CHUNK_COLUMNS + column)


@helper
def unpack(
    chunks: np.ndarray,
    spans: np.ndarray,
    i: int,
    value_type: np.ndarray,
    indices: Pointer,
    values: Pointer,
) -> bool:
    """Write the entries of the packed row `i`. Tell whether it is sound and passes its check."""
    prefetch(_packed_bounds(chunks, spans, _later_row(chunks, spans, i, FAR)), 0)
    near = _later_row(chunks, spans, i, NEAR)
    near_start = load(_packed_bounds(chunks, spans, near), 0)
    near_address = chunk_column(chunks, spans, near, VALUES) + near_start

    bounds = _packed_bounds(chunks, spans, i)
    start, stop = load(bounds, 0), load(bounds, 1)
    if not 0 <= start <= stop <= chunk_column(chunks, spans, i, PACKED_BYTES):
        return False
    check_bytes = chunk_column(chunks, spans, i, CHECK_BYTES)
    address = chunk_column(chunks, spans, i, VALUES) + start
    size, length = stop - start - check_bytes, length_of(spans, i)
    n_columns = chunk_column(chunks, spans, i, WIDTH)
    if not unpack_row(
        (address, size, length), n_columns, value_type, indices, values, near_address
    ):
        return False
    return check_bytes == 0 or passes_check(address, size, length)  # its bytes are cached by now


@helper
def _later_row(chunks: np.ndarray, spans: np.ndarray, i: int, distance: int) -> int:
    """Return the row that is up to `distance` after `i`, or `i` if that is of another kind."""
    later = min(i + distance, len(spans) - 2)
    is_alike = chunk_column(chunks, spans, later, KIND) == chunk_column(chunks, spans, i, KIND)
    return later if is_alike else i


@helper
def _packed_bounds(chunks: np.ndarray, spans: np.ndarray, i: int) -> Pointer:
    """Return a pointer to the offsets at which the packed row `i` begins and ends."""
    row = load(spans, i * SPAN_COLUMNS + START)
    return pointer(chunk_column(chunks, spans, i, INDICES) + 8 * row, _INT64)


# What kernels call. Numba replaces each of these four by its version for plain or for packed rows.


def buffers_for(
    spans: np.ndarray, start: int, stop: int, index_type: np.ndarray, value_type: np.ndarray
) -> Buffers:
    """Return the buffers for the rows from `start` to `stop`."""
    raise NotImplementedError("only kernels can call this")


def peek(
    chunks: np.ndarray, spans: np.ndarray, i: int, buffers: Buffers
) -> tuple[Pointer, Pointer]:
    """Return pointers for prefetching the columns and values of row `i`, which is of any kind."""
    raise NotImplementedError("only kernels can call this")


def read(
    chunks: np.ndarray, spans: np.ndarray, i: int, buffers: Buffers
) -> tuple[Pointer, Pointer]:
    """Return pointers to the columns and values of row `i`. Trust them only if `is_sound`."""
    raise NotImplementedError("only kernels can call this")


def is_sound(
    chunks: np.ndarray, spans: np.ndarray, i: int, buffers: Buffers, indices: Pointer
) -> bool:
    """Tell whether row `i`, for which `read` gave `indices`, is canonical and undamaged."""
    raise NotImplementedError("only kernels can call this")


@overload(buffers_for, jit_options=overload_options(allocates=True), strict=False)
def _choose_buffers_for(*argument_types: types.Type) -> Callable:
    index_dtype = argument_types[3].dtype
    if not isinstance(index_dtype, types.Record):
        return _plain_buffers
    unwrapped = index_dtype.typeof("packed")

    def packed_buffers(
        spans: np.ndarray, start: int, stop: int, index_type: np.ndarray, value_type: np.ndarray
    ) -> Buffers:
        longest = 1
        for i in range(start, stop):
            longest = max(longest, length_of(spans, i))
        return np.zeros(longest, unwrapped), np.zeros(longest, value_type.dtype), value_type

    return packed_buffers


@overload(peek, **_INLINED)
def _choose_peek(*argument_types: types.Type) -> Callable:
    return _pointers_into_buffers if _is_packed(argument_types[3]) else _plain_row


@overload(read, **_INLINED)
def _choose_read(*argument_types: types.Type) -> Callable:
    return _unpacked_row if _is_packed(argument_types[3]) else _plain_row


@overload(is_sound, **_INLINED)
def _choose_is_sound(*argument_types: types.Type) -> Callable:
    return _was_unpacked if _is_packed(argument_types[3]) else _is_canonical


def _is_packed(buffers_type: types.Tuple) -> bool:
    return len(buffers_type) == 3


def _plain_buffers(
    spans: np.ndarray, start: int, stop: int, index_type: np.ndarray, value_type: np.ndarray
) -> Buffers:
    return index_type, value_type


def _plain_row(chunks: np.ndarray, spans: np.ndarray, i: int, buffers: Buffers) -> tuple:
    index_type, value_type = buffers
    start = load(spans, i * SPAN_COLUMNS + START)
    indices_address = chunk_column(chunks, spans, i, INDICES) + start * index_type.itemsize
    values_address = chunk_column(chunks, spans, i, VALUES) + start * value_type.itemsize
    return pointer(indices_address, index_type), pointer(values_address, value_type)


def _is_canonical(
    chunks: np.ndarray, spans: np.ndarray, i: int, buffers: Buffers, indices: Pointer
) -> bool:
    n_columns = chunk_column(chunks, spans, i, WIDTH)
    return is_canonical_row(indices, 0, length_of(spans, i), n_columns)


def _pointers_into_buffers(
    chunks: np.ndarray, spans: np.ndarray, i: int, buffers: Buffers
) -> tuple:
    indices, values, _ = buffers
    return pointer(int64(indices.ctypes.data), indices), pointer(int64(values.ctypes.data), values)


def _unpacked_row(chunks: np.ndarray, spans: np.ndarray, i: int, buffers: Buffers) -> tuple:
    indices, values = peek(chunks, spans, i, buffers)
    if not unpack(chunks, spans, i, buffers[2], indices, values):
        store(indices, 0, -1)  # for `_was_unpacked`
    return indices, values


def _was_unpacked(
    chunks: np.ndarray, spans: np.ndarray, i: int, buffers: Buffers, indices: Pointer
) -> bool:
    return load(indices, 0) >= 0
