"""Packing rows: one launch finds their sizes, and a second writes them."""

import numpy as np
import torch
from numba import int32, int64

from jitsparse._ops.packing.bits import (
    GROUP,
    HEADER,
    LARGEST,
    RAW,
    WIDEST,
    write_word,
)
from jitsparse._ops.packing.decoding import bytes_for
from jitsparse._ops.structure import Csr, CsrIn
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_rows, parts_for
from jitsparse._runtime.interop import to_numpy
from jitsparse._runtime.simd import bit_length, fill, load, move, store


def row_offsets(matrix: Csr) -> np.ndarray:
    """Return where each row of a checked matrix begins once it is packed, and the last ends."""
    offsets = np.zeros(matrix.shape[0] + 1, np.int64)
    _launch(matrix, offsets, np.empty(0, np.uint8))
    return offsets.cumsum(out=offsets)


def pack(matrix: Csr, offsets: np.ndarray) -> np.ndarray:
    """Return the bytes of all rows, given their `row_offsets`."""
    out = memory.empty((int(offsets[-1]),), torch.uint8)
    _launch(matrix, offsets, out)
    return out


def _launch(matrix: Csr, offsets: np.ndarray, out: np.ndarray) -> None:
    indptr = to_numpy(matrix.indptr.cpu()).astype(np.int64)
    indices = to_numpy(matrix.indices.cpu())
    values = to_numpy(matrix.values.cpu())
    parts = parts_for(2 * len(values))
    if not _pack_rows(
        parts, (indptr, indices, values, matrix.n_columns), values.view(np.uint8), offsets, out
    ):
        raise ValueError("the matrix changed while it was being packed")


@parallel
def _pack_rows(
    part: int, parts: int, matrix: CsrIn, value_bytes: In, offsets: Out, out: Out
) -> bool:
    """Write each row into `out` at its place in `offsets`. Tell whether all had that size.

    If `out` is empty, only write each row's size into `offsets[row + 1]`. `value_bytes` views
    `values` as bytes. A group is put together in scratch memory, since whole words are written.
    """
    indptr, indices, values, _ = matrix
    is_measuring = len(out) == 0
    gaps = np.empty(GROUP + 4, np.int64)
    excesses = np.empty(GROUP + 4, np.int64)
    group = np.empty(HEADER + 16 * GROUP + 8, np.uint8)
    for row in range(*part_rows(indptr, part, parts)):
        position = 0 if is_measuring else offsets[row]
        previous_column = -1
        stop = indptr[row + 1]
        for first in range(indptr[row], stop, GROUP):
            count = min(GROUP, stop - first)
            gap_bits = _find_gaps(indices, first, count, previous_column, gaps)
            value_bits = _find_excesses(values, first, count, excesses)
            stored_bits = 8 * values.itemsize if value_bits == RAW else value_bits
            size = HEADER + bytes_for(count, gap_bits) + bytes_for(count, stored_bits)
            if not is_measuring:
                if position + size > offsets[row + 1]:
                    return False
                group[0] = gap_bits
                group[1] = value_bits
                packed_size = _write_bits(gaps, count, gap_bits, group, HEADER)
                if value_bits != RAW:
                    packed_size = _write_bits(excesses, count, value_bits, group, packed_size)
                for k in range(packed_size):
                    move(group, k, out, position + k, 1)
                first_byte = first * values.itemsize
                for k in range(size - packed_size):
                    move(value_bytes, first_byte + k, out, position + packed_size + k, 1)
            position += size
            previous_column = int64(load(indices, first + count - 1))

        if is_measuring:
            offsets[row + 1] = position
        elif position != offsets[row + 1]:
            return False
    return True


@helper
def _find_gaps(
    indices: np.ndarray, first: int, count: int, previous_column: int, gaps: np.ndarray
) -> int:
    """Write how many columns are skipped before each entry, and return the bits that this takes."""
    all_bits = gaps[0] = load(indices, first) - previous_column - 1
    for k in range(1, count):
        gap = int64(load(indices, first + k)) - load(indices, first + k - 1) - 1
        store(gaps, k, gap)
        all_bits |= gap
    width = bit_length(all_bits)
    return width if width <= WIDEST else 64


@helper
def _find_excesses(values: np.ndarray, first: int, count: int, excesses: np.ndarray) -> int:
    """Write the values less one. Return the bits that they take, or `RAW` unless all are counts."""
    all_bits = 0
    misfits = 0
    for k in range(count):
        value = np.float64(load(values, first + k))
        is_in_range = (value >= 1) & (value <= LARGEST)
        whole = int32(value if is_in_range else 1.0)
        store(excesses, k, whole - 1)
        all_bits |= whole - 1
        misfits += whole != value
    return RAW if misfits else bit_length(all_bits)


@helper
def _write_bits(numbers: np.ndarray, count: int, width: int, out: np.ndarray, start: int) -> int:
    """Write `count` numbers of `width` bits from `out[start]` on, and return where they end.

    `numbers` needs room for four more, and `out` for one more word.
    """
    step = 4 if 4 * width <= WIDEST else 1  # numbers that are appended at once
    fill(numbers, count, 0, 4)
    position = start
    word = 0  # the bits from `out[position]` on
    used_bits = 0
    for k in range(0, count, step):
        piece = load(numbers, k)
        if step > 1:
            piece |= load(numbers, k + 1) << width
            upper_pair = load(numbers, k + 2) | (load(numbers, k + 3) << width)
            piece |= upper_pair << (2 * width)
        word |= piece << used_bits
        used_bits += step * width
        write_word(out, position, word)
        # Move on by the bytes that are now complete.
        word = word >> (used_bits & 56) if used_bits < 64 else 0
        position += used_bits >> 3
        used_bits &= 7
    return start + bytes_for(count, width)
