"""Unpacking one row. Whatever its bytes are, nothing is read or written out of bounds."""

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
from jitsparse._runtime.check_values import check_value
from jitsparse._runtime.cpu import helper
from jitsparse._runtime.simd import Pointer, load, move, pointer, prefetch, store

_BYTES = np.empty(0, np.uint8)


@helper
def passes_check(address: int, size: int, length: int) -> bool:
    """Tell whether the `size` bytes of a row of `length` entries are followed by their check."""
    data = pointer(address, _BYTES)
    stored = read_word(data, size) & 0xFFFFFFFF
    return check_value(data, size, length) == stored


@helper
def unpack_row(
    row: tuple[int, int, int],
    n_columns: int,
    value_type: np.ndarray,
    indices: Pointer,
    values: Pointer,
    upcoming_address: int,
) -> bool:
    """Unpack a row, given its address, its bytes and its entries. Tell whether those fit.

    The columns go to `indices` and the values to `values`. `value_type` is an empty array of the
    stored values' type. `PADDING` bytes must follow the row. Meanwhile, as many bytes are
    prefetched from `upcoming_address`.
    """
    address, size, length = row
    data = pointer(address, _BYTES)
    upcoming = pointer(upcoming_address, _BYTES)
    position = 0  # in `data`
    first = 0  # the entry with which the next group begins
    columns_left = n_columns  # after the last entry; counting down cannot overflow
    while first < length:
        # Whole groups of small numbers are the usual ones. Their own loop stays in registers.
        while first + GROUP <= length:
            gap_bits = int64(load(data, position))
            value_bits = int64(load(data, position + 1))
            end = position + HEADER + GROUP // 8 * (gap_bits + value_bits)
            if gap_bits > NARROW or value_bits > 8 or end > size or columns_left < 0:
                break
            prefetch(upcoming, position)
            previous = n_columns - 1 - columns_left
            gaps_start = position + HEADER
            columns_left -= unpack_columns(data, gaps_start, gap_bits, indices, first, previous)
            unpack_values(data, end - GROUP // 8 * value_bits, value_bits, values, first, 8)
            position = end
            first += GROUP
        if first == length:
            break

        # Any other group.
        count = min(GROUP, length - first)
        gap_bits = int64(load(data, position))
        value_bits = int64(load(data, position + 1))
        stored_bits = 8 * value_type.itemsize if value_bits == RAW else value_bits
        gaps_start = position + HEADER
        values_start = gaps_start + bytes_for(count, gap_bits)
        position = values_start + bytes_for(count, stored_bits)
        if position > size or columns_left < 0:
            return False
        for line in range(3):
            prefetch(upcoming, gaps_start + 64 * line)

        if count == GROUP and gap_bits <= NARROW:
            previous = n_columns - 1 - columns_left
            columns_left -= unpack_columns(data, gaps_start, gap_bits, indices, first, previous)
        else:
            for k in range(count):
                gap = _read_number(data, gaps_start, gap_bits, k)
                columns_left = max(columns_left, 0) - gap - 1
                store(indices, first + k, n_columns - 1 - columns_left)

        if value_bits == RAW:
            raw_values = pointer(address + values_start, value_type)
            for k in range(count):
                move(raw_values, k, values, first + k, 1)
        elif count == GROUP and value_bits <= NARROW:
            unpack_values(data, values_start, value_bits, values, first, NARROW)
        else:
            for k in range(count):
                store(values, first + k, _read_number(data, values_start, value_bits, k) + 1)
        first += count
    return position == size and columns_left >= 0


@helper
def bytes_for(count: int, width: int) -> int:
    """Return the number of bytes that `count` numbers of `width` bits take."""
    return (count * width + 7) >> 3


@helper
def _read_number(data: Pointer, start: int, width: int, k: int) -> int:
    """Return number `k` of those that lie from `data[start]` on, with `width` bits each."""
    bit = k * width
    word = read_word(data, start + (bit >> 3))
    mask = ~(-1 << min(width, 63))
    return (word >> (bit & 7)) & mask
