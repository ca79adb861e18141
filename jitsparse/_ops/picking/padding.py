"""Numba kernels that pad rows, and sort them by value on the way."""

from typing import NamedTuple

import numpy as np
import torch
from numba import int64
from torch import Tensor

from jitsparse._ops.structure import Csr, RawCsrIn, longest_row
from jitsparse._ops.structure.checks import is_canonical_row
from jitsparse._ops.unique.keys import CODES, Code, digit, encode
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import Out, RawIn, RawOut, helper, parallel, part_range, parts_for
from jitsparse._runtime.interop import to_torch
from jitsparse._runtime.simd import bit_length, load, move, store, trailing_zeros
from jitsparse._runtime.sorting import (
    MOST_INSERTED,
    POSITION,
    WIDEST_DIGIT,
    insertion_sort,
    make_item,
    position_of,
    sort_items,
)

ADVICE = "Use a smaller length, or fewer rows."


class _Padded(NamedTuple):
    """Three arrays of shape `(rows, length)`."""

    columns: Out
    values: RawOut
    mask: RawOut


class _Keys(NamedTuple):
    """What the entries are sorted by: the bits of a number for each, and how to read those."""

    bits: RawIn
    code: Code


def pad(matrix: Csr, length: int, keys: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Do `pad_rows`."""
    matrix.check_indptr()
    shape = matrix.shape[0], length
    columns = memory.empty(shape, torch.int64, ADVICE)
    mask = memory.empty(shape, torch.bool, ADVICE)
    values = memory.empty(shape, matrix.values.dtype, ADVICE)
    out = _Padded(columns, values, mask)
    if keys is None:
        is_sound = _pad(parts_for(2 * columns.size), matrix, out)
    else:
        longest = int(longest_row(matrix.indptr))
        if longest > POSITION:
            raise ValueError(f"order='value' takes rows of under 2**32 entries; got {longest}")
        parts = parts_for(2 * columns.size + 8 * matrix.nnz)
        sort_by = keys, CODES[keys.dtype]
        is_sound = _pad_sorted(parts, matrix, sort_by, longest, out)
    if not is_sound:
        matrix.raise_invalid()
    return to_torch(values), to_torch(columns), to_torch(mask)


@helper
def _finish_row(out: _Padded, row: int, n_used: int) -> None:
    """Write a row's mask, and the zeros after its `n_used` entries."""
    columns, values, mask = out
    length = columns.shape[1]
    start = row * length
    for i in range(start, start + n_used):
        store(mask, i, 1)
    for i in range(start + n_used, start + length):
        store(columns, i, 0)
        store(mask, i, 0)
        store(values, i, 0)


@parallel
def _pad(part: int, parts: int, matrix: RawCsrIn, out: _Padded) -> bool:
    """Copy each row's first entries into `out`. Tell whether those were canonical."""
    indptr, indices, values, n_columns = matrix
    out_columns, out_values, _ = out
    n_rows, length = out_columns.shape
    for row in range(*part_range(n_rows, part, parts)):
        start = indptr[row]
        n_used = min(indptr[row + 1] - start, length)
        if not is_canonical_row(indices, start, start + n_used, n_columns):
            return False
        for i in range(n_used):
            move(indices, start + i, out_columns, row * length + i, 1)
        for i in range(n_used):
            move(values, start + i, out_values, row * length + i, 1)
        _finish_row(out, row, n_used)
    return True


@parallel
def _pad_sorted(
    part: int, parts: int, matrix: RawCsrIn, keys: _Keys, longest: int, out: _Padded
) -> bool:
    """Do `_pad` with each row's entries from the largest key down. No row is over `longest`."""
    indptr, indices, values, n_columns = matrix
    key_bits, code = keys
    out_columns, out_values, _ = out
    n_rows, length = out_columns.shape
    row_keys = np.empty(longest, np.int64)
    items = np.empty(2 * longest, np.int64)
    counts = np.empty(1 << WIDEST_DIGIT, np.uint32)
    for row in range(*part_range(n_rows, part, parts)):
        start = indptr[row]
        size = int64(indptr[row + 1] - start)
        if not is_canonical_row(indices, start, start + size, n_columns):
            return False
        for i in range(size):
            store(row_keys, i, encode(load(key_bits, start + i), code))
        first_item = _sort_descending(row_keys, size, items, counts)

        n_used = min(size, length)
        for i in range(n_used):
            entry = start + position_of(load(items, first_item + i))
            move(indices, entry, out_columns, row * length + i, 1)
            move(values, entry, out_values, row * length + i, 1)
        _finish_row(out, row, n_used)
    return True


@helper
def _sort_descending(keys: np.ndarray, size: int, items: np.ndarray, counts: np.ndarray) -> int:
    """Order the positions of `size` keys stably. Return where in `items` they begin: 0 or `size`.

    It sorts by the distance from the highest key, 32 bits at a time. Only the bits in which the
    keys differ count, so small whole numbers take one pass.
    """
    if size == 0:
        return 0
    lowest = highest = first_key = load(keys, 0)
    varying_bits = 0
    for i in range(size):
        key = load(keys, i)
        lowest = min(lowest, key)
        highest = max(highest, key)
        varying_bits |= key ^ first_key
        store(items, i, i)
    shift = trailing_zeros(varying_bits) & 63
    n_bits = bit_length(digit(highest, lowest, shift))

    start = 0
    for done in range(0, n_bits, 32):
        for i in range(start, start + size):
            position = position_of(load(items, i))
            distance = digit(highest, load(keys, position), shift + done)
            store(items, i, make_item(distance, position))
        if size <= MOST_INSERTED:
            insertion_sort(items, 0, size, 32)
        else:
            start = sort_items(items, start, size, min(n_bits - done, 32), counts)
    return start
