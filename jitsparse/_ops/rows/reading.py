"""How a kernel reaches the entries of a row of a stack, whether that row is plain or packed.

A launch reads one kind of member, and gets two empty arrays of that kind's types. From those it
makes a `reader`. A plain row is read where it lies. A packed one is unpacked into the reader's own
buffers, which stay in the cache, so a kernel can serve both.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int64, types
from numba.extending import overload

from jitsparse._ops.packing.decoding import unpack_row
from jitsparse._ops.rows.stack import (
    INDICES,
    KIND,
    MEMBER,
    OFFSET,
    PACKED_BYTES,
    START,
    VALUES,
    WIDTH,
    Kind,
    Stack,
)
from jitsparse._ops.structure import is_canonical_row
from jitsparse._runtime.cpu import helper, parts_for
from jitsparse._runtime.helpers import overload_options
from jitsparse._runtime.interop import DTYPES
from jitsparse._runtime.simd import load, pointer, prefetch, store

FAR, NEAR = 8, 2  # rows ahead whose offsets, and whose bytes, are fetched

_OFFSETS, _BYTES = np.empty(0, np.int64), np.empty(0, np.uint8)
_INLINED = {"jit_options": overload_options(allocates=False), "strict": False}


def launch(
    function: Callable, work: int, stack: Stack, spans: np.ndarray, *out: object,
    if_packed: Callable | None = None,
) -> None:  # fmt: skip
    """Run a kernel once for each kind of member, and raise if it meets a fault."""
    parts, members, fault = parts_for(work), stack.members(spans), np.array([-1])
    for number, kind in enumerate(stack.kinds):
        kernel = if_packed if kind.is_packed and if_packed else function
        kernel(parts, members, spans, number, *_types_of(kind), fault, *out)
    if (member := fault.item()) >= 0:
        stack.raise_invalid(member)


@functools.cache
def _types_of(kind: Kind) -> tuple[np.ndarray, np.ndarray]:
    """A packed kind's index type is wrapped in a record, so that it gets its own compiled code."""
    index = [("packed", DTYPES[kind.indices])] if kind.is_packed else DTYPES[kind.indices]
    return np.empty(0, index), np.empty(0, DTYPES[kind.values])


@helper
def offset_of(spans: np.ndarray, i: int) -> int:
    """Return the number of entries before row `i`."""
    return load(spans, 3 * i + OFFSET) - load(spans, OFFSET)


@helper
def fact_of(members: np.ndarray, spans: np.ndarray, i: int, column: int) -> int:
    """Return one fact about the member that holds row `i`."""
    return load(members, load(spans, 3 * i + MEMBER) * members.shape[1] + column)


def reader_for(spans: np.ndarray, first: int, last: int, index_type: Any, value_type: Any) -> Any:
    """Return what the functions below need, for the rows from `first` to `last`."""


def peek(members: np.ndarray, spans: np.ndarray, i: int, reader: tuple) -> Any:
    """Return pointers for prefetching the columns and values of row `i`, which is of any kind."""


def read(members: np.ndarray, spans: np.ndarray, i: int, reader: tuple) -> Any:
    """Return pointers to the columns and values of row `i`. Trust them only if `is_sound`."""


def is_sound(members: np.ndarray, spans: np.ndarray, i: int, reader: tuple, indices: Any) -> Any:
    """Tell whether the columns that `read` gave for row `i` are canonical."""


@overload(reader_for, jit_options=overload_options(allocates=True), strict=False)
def _reader_for(spans: Any, first: Any, last: Any, index_type: Any, value_type: Any) -> Callable:
    if not isinstance(index_type.dtype, types.Record):
        return lambda spans, first, last, index_type, value_type: (index_type, value_type)
    index = index_type.dtype.typeof("packed")

    def with_buffers(spans: Any, first: int, last: int, index_type: Any, value_type: Any) -> tuple:
        longest = 1
        for i in range(first, last):
            longest = max(longest, offset_of(spans, i + 1) - offset_of(spans, i))
        return np.zeros(longest, index), np.zeros(longest, value_type.dtype), value_type

    return with_buffers


def _in_place(members: np.ndarray, spans: np.ndarray, i: int, reader: tuple) -> tuple:
    start, (index, value) = load(spans, 3 * i + START), reader
    return (
        pointer(fact_of(members, spans, i, INDICES) + start * index.itemsize, index),
        pointer(fact_of(members, spans, i, VALUES) + start * value.itemsize, value),
    )


def _buffers(members: np.ndarray, spans: np.ndarray, i: int, reader: tuple) -> tuple:
    indices, values, _ = reader
    return pointer(int64(indices.ctypes.data), indices), pointer(int64(values.ctypes.data), values)


@helper
def _bounds(members: np.ndarray, spans: np.ndarray, i: int, ahead: int) -> Any:
    """Return a pointer to the offsets of the packed row `ahead` of `i`, or failing that, of `i`."""
    later = min(i + ahead, len(spans) - 2)
    i = later if fact_of(members, spans, later, KIND) == fact_of(members, spans, i, KIND) else i
    return pointer(
        fact_of(members, spans, i, INDICES) + 8 * load(spans, 3 * i + START), _OFFSETS
    ), i


@helper
def unpack(
    members: np.ndarray,
    spans: np.ndarray,
    i: int,
    value_type: np.ndarray,
    indices: Any,
    values: Any,
) -> bool:
    """Write the entries of the packed row `i`, and tell whether it was sound."""
    prefetch(_bounds(members, spans, i, int64(FAR))[0], 0)
    own, (later, near) = (
        _bounds(members, spans, i, int64(0))[0],
        _bounds(members, spans, i, int64(NEAR)),
    )
    start, stop, length = load(own, 0), load(own, 1), offset_of(spans, i + 1) - offset_of(spans, i)
    return 0 <= start <= stop <= fact_of(members, spans, i, PACKED_BYTES) and unpack_row(
        fact_of(members, spans, i, VALUES) + start, stop - start, length,
        fact_of(members, spans, i, WIDTH), value_type, indices, values,
        fact_of(members, spans, near, VALUES) + load(later, 0),
    )  # fmt: skip


def _unpacked(members: np.ndarray, spans: np.ndarray, i: int, reader: tuple) -> tuple:
    indices, values = peek(members, spans, i, reader)
    if not unpack(members, spans, i, reader[2], indices, values):
        store(indices, 0, -1)
    return indices, values


def _ascend(members: np.ndarray, spans: np.ndarray, i: int, reader: tuple, indices: Any) -> bool:
    length = offset_of(spans, i + 1) - offset_of(spans, i)
    return is_canonical_row(indices, 0, length, fact_of(members, spans, i, WIDTH))


def _intact(members: np.ndarray, spans: np.ndarray, i: int, reader: tuple, indices: Any) -> bool:
    return load(indices, 0) >= 0  # unpacking has checked them all


overload(is_sound, **_INLINED)(lambda *given: _ascend if len(given[3]) == 2 else _intact)
overload(peek, **_INLINED)(lambda *given: _in_place if len(given[3]) == 2 else _buffers)
overload(read, **_INLINED)(lambda *given: _in_place if len(given[3]) == 2 else _unpacked)
