"""Unpacking one row. Whatever its bytes are, nothing is read or written out of bounds."""

from typing import Any

import numpy as np
from numba import int64

from jitsparse._ops.packing.bits import GROUP, HEADER, NARROW, RAW, read_word, unpack_group
from jitsparse._runtime.cpu import helper
from jitsparse._runtime.simd import load, move, pointer, prefetch, store

_BYTES = np.empty(0, np.uint8)


@helper
def _number(data: Any, at: int, width: int, k: int) -> int:
    return read_word(data, at + (k * width >> 3)) >> (k * width & 7) & ~(-1 << min(width, 63))


@helper
def unpack_row(
    data: Any, at: int, stop: int, length: int, indices: Any, values: Any, itemsize: int,
    raw: Any, upcoming: int,
) -> bool:  # fmt: skip
    """Decode `length` entries, and tell whether they took exactly the bytes from `at` to `stop`.

    `data` has `PADDING` bytes after those, and the outputs have room for a `GROUP` more. `raw` is
    the bytes of `values`. Meanwhile, as much is fetched from the address `upcoming`.
    """
    column, later = -1, pointer(upcoming - at, _BYTES)
    for first in range(0, length, GROUP):
        count = min(GROUP, length - first)
        gap_bits, value_bits = int64(load(data, at)), int64(load(data, at + 1))
        gaps = at + HEADER
        excesses = gaps + (count * gap_bits + 7 >> 3)
        prefetch(later, at)
        at = excesses + (count * itemsize if value_bits == RAW else count * value_bits + 7 >> 3)
        if at > stop:
            return False
        if gap_bits <= NARROW:
            unpack_group(data, gaps, gap_bits, indices, first, column)
            column = int64(load(indices, first + GROUP - 1))
        else:
            for k in range(count):
                column += _number(data, gaps, gap_bits, k) + 1
                store(indices, first + k, column)
        if value_bits <= NARROW:
            unpack_group(data, excesses, value_bits, values, first, None)
        elif value_bits == RAW:
            prefetch(later, gaps + 64), prefetch(later, gaps + 128)
            for k in range(count * itemsize):
                move(data, excesses + k, raw, first * itemsize + k, 1)
        else:
            for k in range(count):
                store(values, first + k, _number(data, excesses, value_bits, k) + 1)
    return at == stop
