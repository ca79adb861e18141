"""Unpacking one row. Whatever its bytes are, nothing is read or written out of bounds."""

from typing import Any

import numpy as np
from numba import int64

from jitsparse._ops.packing.bits import (
    GROUP,
    HEADER,
    NARROW,
    RAW,
    read_word,
    unpack_columns,
    unpack_values,
)
from jitsparse._runtime.cpu import helper
from jitsparse._runtime.simd import load, move, pointer, prefetch, store

_BYTES = np.empty(0, np.uint8)


@helper
def _number(data: Any, at: int, width: int, k: int) -> int:
    return read_word(data, at + (k * width >> 3)) >> (k * width & 7) & ~(-1 << min(width, 63))


@helper
def unpack_row(
    address: int, size: int, length: int, n_columns: int, value_type: np.ndarray, indices: Any,
    values: Any, upcoming: int,
) -> bool:  # fmt: skip
    """Write `length` entries, and tell whether `size` bytes were exactly such a canonical row.

    `PADDING` bytes must follow those. Meanwhile, as much is fetched from the address `upcoming`.
    """
    data, later = pointer(address, _BYTES), pointer(upcoming, _BYTES)
    at, first, room = 0, 0, n_columns  # the columns that are left
    while first < length:
        # The usual groups have a loop of their own, which keeps its few variables in registers.
        while first + GROUP <= length:
            gap_bits, value_bits = int64(load(data, at)), int64(load(data, at + 1))
            end = at + HEADER + GROUP // 8 * (gap_bits + value_bits)
            if gap_bits > NARROW or value_bits > 8 or end > size or room < 0:
                break
            prefetch(later, at)
            room -= unpack_columns(
                data, at + HEADER, gap_bits, indices, first, n_columns - 1 - room
            )
            unpack_values(data, end - GROUP // 8 * value_bits, value_bits, values, first, 8)
            at, first = end, first + GROUP
        if first == length:
            break
        count, gaps = min(GROUP, length - first), at + HEADER
        gap_bits, value_bits = int64(load(data, at)), int64(load(data, at + 1))
        excesses = gaps + (count * gap_bits + 7 >> 3)
        at = excesses + (
            count * (8 * value_type.itemsize if value_bits == RAW else value_bits) + 7 >> 3
        )
        if at > size or room < 0:
            return False
        prefetch(later, gaps), prefetch(later, gaps + 64), prefetch(later, gaps + 128)
        if count == GROUP and gap_bits <= NARROW:
            room -= unpack_columns(data, gaps, gap_bits, indices, first, n_columns - 1 - room)
        else:
            for k in range(count):
                room = max(room, 0) - _number(data, gaps, gap_bits, k) - 1
                store(indices, first + k, n_columns - 1 - room)
        if value_bits == RAW:
            for k in range(count):
                move(pointer(address + excesses, value_type), k, values, first + k, 1)
        elif count == GROUP and value_bits <= NARROW:
            unpack_values(data, excesses, value_bits, values, first, NARROW)
        else:
            for k in range(count):
                store(values, first + k, _number(data, excesses, value_bits, k) + 1)
        first += count
    return at == size and room >= 0
