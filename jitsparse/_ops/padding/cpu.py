"""Numba kernels that pad rows, and sort them by value on the way."""

import numpy as np
import torch
from numba import int64
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.structure import Csr, is_canonical_row
from jitsparse._ops.unique.keys import CODES, Code, digit, encode
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import as_words
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.simd import bit_length, load, move, store, trailing_zeros
from jitsparse._runtime.sorting import POSITION, WIDEST_DIGIT, sort_items

ADVICE = "Use a smaller length, or fewer rows."
SHORT = 24  # entries; a row up to this long is sorted by insertion


def pad(matrix: Csr, length: int, keys: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    indptr, fault = structure.sound_indptr(matrix.indptr, matrix.indices), np.zeros(1, bool)
    shape, dtypes = (matrix.shape[0], length), (torch.int64, torch.bool, matrix.values.dtype)
    columns, mask, values = (memory.empty(shape, dtype, ADVICE) for dtype in dtypes)
    source = indptr, to_numpy(matrix.indices), as_words(to_numpy(matrix.values)), matrix.n_columns
    out = columns, as_words(mask), as_words(values), fault
    if keys is None:
        _pad(parts_for(2 * columns.size), *source, *out)
    else:
        longest = int(np.diff(indptr).max(initial=0))
        if longest > POSITION:
            raise ValueError(f"order='value' takes rows of under 2**32 entries; got {longest}")
        parts = parts_for(2 * columns.size + 8 * matrix.nnz)
        _pad_sorted(parts, *source, as_words(to_numpy(keys)), CODES[keys.dtype], longest, *out)
    if fault[0]:
        matrix.raise_invalid()
    return to_torch(values), to_torch(columns), to_torch(mask)


@helper
def _finish_row(
    columns: np.ndarray, mask: np.ndarray, out: np.ndarray, row: int, used: int
) -> None:
    """Write a row's mask, and the zeros after its entries."""
    at, length = row * columns.shape[1], columns.shape[1]
    for i in range(at, at + used):
        store(mask, i, 1)
    for i in range(at + used, at + length):
        store(columns, i, 0)
        store(mask, i, 0)
        store(out, i, 0)


@parallel
def _pad(
    part: int, parts: int, indptr: In, indices: In, values: In, n_columns: int, columns: Out,
    mask: Out, out: Out, fault: Out,
) -> None:  # fmt: skip
    n_rows, length = columns.shape
    first, last = part_range(n_rows, part, parts)
    for row in range(first, last):
        start, used = indptr[row], min(indptr[row + 1] - indptr[row], length)
        if not is_canonical_row(indices, start, start + used, n_columns):
            fault[0] = True
        for i in range(used):
            move(indices, start + i, columns, row * length + i, 1)
        for i in range(used):
            move(values, start + i, out, row * length + i, 1)
        _finish_row(columns, mask, out, row, used)


@parallel
def _pad_sorted(
    part: int, parts: int, indptr: In, indices: In, values: In, n_columns: int, keys: In,
    code: Code, longest: int, columns: Out, mask: Out, out: Out, fault: Out,
) -> None:  # fmt: skip
    n_rows, length = columns.shape
    encoded, items = np.empty(longest, np.int64), np.empty(2 * longest, np.int64)
    counts = np.empty(1 << WIDEST_DIGIT, np.uint32)
    first, last = part_range(n_rows, part, parts)
    for row in range(first, last):
        start, size = indptr[row], int64(indptr[row + 1] - indptr[row])
        if not is_canonical_row(indices, start, start + size, n_columns):
            fault[0] = True
        for i in range(size):
            store(encoded, i, encode(load(keys, start + i), code))
        at, used = _sort_descending(encoded, size, items, counts), min(size, length)
        for i in range(used):
            entry = start + (load(items, at + i) & POSITION)
            move(indices, entry, columns, row * length + i, 1)
            move(values, entry, out, row * length + i, 1)
        _finish_row(columns, mask, out, row, used)


@helper
def _sort_descending(keys: np.ndarray, size: int, items: np.ndarray, counts: np.ndarray) -> int:
    """Order the positions of `size` keys stably. Return where in `items` they begin: 0 or `size`.

    Only the bits in which the keys differ are sorted on, so small whole numbers take one pass.
    """
    if not size:
        return 0
    lowest = highest = first = load(keys, 0)
    varying, at = 0, 0
    for i in range(size):
        key = load(keys, i)
        lowest, highest, varying = min(lowest, key), max(highest, key), varying | key ^ first
        store(items, i, i)
    shift = trailing_zeros(varying) & 63
    bits = bit_length(digit(highest, lowest, shift))
    for low in range(0, bits, 32):
        for i in range(at, at + size):
            position = load(items, i) & POSITION
            store(items, i, digit(highest, load(keys, position), shift + low) << 32 | position)
        if size <= SHORT:
            _insertion_sort(items, size)
        else:
            at = sort_items(items, at, size, min(bits - low, 32), counts)
    return at


@helper
def _insertion_sort(items: np.ndarray, size: int) -> None:
    for i in range(1, size):
        item, at = load(items, i), i
        while at and (load(items, at - 1) >> 32 & POSITION) > (item >> 32 & POSITION):
            store(items, at, load(items, at - 1))
            at -= 1
        store(items, at, item)
