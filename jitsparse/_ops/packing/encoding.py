"""Packing rows: one launch finds their sizes, and a second writes them."""

import numpy as np
import torch
from numba import int32, int64

from jitsparse._ops.packing.bits import GROUP, HEADER, LARGEST, RAW, WIDEST, write_word
from jitsparse._ops.structure import Csr
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, parts_for, share_rows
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
    indptr, indices, values = (to_numpy(array.cpu()) for array in matrix[:3])
    arrays = indptr.astype(np.int64), indices, values, values.view(np.uint8)
    _pack_rows(parts_for(2 * len(values)), *arrays, offsets, out)


@helper
def _gaps(indices: np.ndarray, first: int, count: int, before: int, out: np.ndarray) -> int:
    """Write how many columns are skipped before each entry, and return the width of that."""
    bits = out[0] = load(indices, first) - before - 1
    for k in range(1, count):
        gap = int64(load(indices, first + k)) - load(indices, first + k - 1) - 1
        store(out, k, gap)
        bits |= gap
    return bit_length(bits) if bit_length(bits) <= WIDEST else 64


@helper
def _excesses(values: np.ndarray, first: int, count: int, out: np.ndarray) -> int:
    """Write the values less one, and return their width, or `RAW` unless all are counts."""
    bits, misfits = 0, 0
    for k in range(count):
        value = np.float64(load(values, first + k))
        whole = int32(value if (value >= 1) & (value <= LARGEST) else 1.0)
        store(out, k, whole - 1)
        bits, misfits = bits | whole - 1, misfits + (whole != value)
    return RAW if misfits else bit_length(bits)


@helper
def _write_bits(numbers: np.ndarray, count: int, width: int, out: np.ndarray, at: int) -> int:
    """Write numbers from their lowest bit on, and return the end. Both arrays need spare room."""
    word, used, end = 0, 0, at + (count * width + 7 >> 3)
    step = 4 if 4 * width <= WIDEST else 1
    fill(numbers, count, 0, 4)
    for k in range(0, count, step):
        piece = load(numbers, k)
        if step > 1:
            piece |= load(numbers, k + 1) << width
            piece |= (load(numbers, k + 2) | load(numbers, k + 3) << width) << 2 * width
        word, used = word | piece << used, used + step * width
        write_word(out, at, word)
        word, at, used = word >> (used & 56) if used < 64 else 0, at + (used >> 3), used & 7
    return end


@parallel
def _pack_rows(
    part: int, parts: int, indptr: In, indices: In, values: In, raw: In, offsets: Out, out: Out
) -> None:
    """Write rows at their `offsets`, or if `out` is empty, write each row's size after its own."""
    gaps, excesses = np.empty(GROUP + 4, np.int64), np.empty(GROUP + 4, np.int64)
    group, itemsize = np.empty(HEADER + 16 * GROUP + 8, np.uint8), values.itemsize
    for row in range(*share_rows(indptr, part, parts)):
        at, before, stop = offsets[row] if len(out) else 0, -1, indptr[row + 1]
        for first in range(indptr[row], stop, GROUP):
            count = min(GROUP, stop - first)
            gap_bits = _gaps(indices, first, count, before, gaps)
            value_bits = _excesses(values, first, count, excesses)
            size = HEADER + (count * gap_bits + 7 >> 3)
            size += count * itemsize if value_bits == RAW else count * value_bits + 7 >> 3
            if len(out) and at + size <= offsets[row + 1]:  # as it is, unless the matrix changed
                group[0], group[1] = gap_bits, value_bits
                end = _write_bits(gaps, count, gap_bits, group, HEADER)
                if value_bits != RAW:
                    end = _write_bits(excesses, count, value_bits, group, end)
                for k in range(end):
                    move(group, k, out, at + k, 1)
                for k in range(size - end):
                    move(raw, first * itemsize + k, out, at + end + k, 1)
            at, before = at + size, int64(load(indices, first + count - 1))
        if not len(out):
            offsets[row + 1] = at
