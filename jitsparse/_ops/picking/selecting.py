"""The Numba kernel of the top k, where k is too large a share of a row for a heap.

Each score becomes an integer key of the same order. Bisection finds a bound that few more than k
keys reach, and those are sorted by radix.
"""

import numpy as np
from numba import int64, uint64

from jitsparse._ops.structure.checks import is_canonical_row
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_range
from jitsparse._runtime.simd import bit_length, load, select, store, trailing_zeros
from jitsparse._runtime.sorting import WIDEST_DIGIT, make_item, position_of, sort_items

MOST_COLUMNS = 1 << 32  # an item holds 32 bits of a column
KEY_BITS = 32  # that an item holds

_MAGNITUDE = (1 << 63) - 1  # the bits of a float64 besides its sign
_NAN = 0x7FF8 << 48  # the key of every NaN, above that of infinity
_INFINITY = 0x7FF0 << 48
_EXCLUDED = -(1 << 63)  # below every key


@parallel
def top_columns(part: int, parts: int, scores: In, indptr: In, excluded: In, out: Out) -> bool:
    """Write each row's best columns into `out`. Tell whether the excluded ones are canonical."""
    width, k = scores.shape[1], out.shape[1]
    keys = np.empty(width, np.int64)
    items = np.empty(2 * width + 1, np.int64)
    counts = np.empty(1 << WIDEST_DIGIT, np.uint32)
    for row in range(*part_range(len(out), part, parts)):
        start, stop = int64(indptr[row]), int64(indptr[row + 1])
        if not is_canonical_row(excluded, start, stop, width):
            return False
        lowest, highest = _write_keys(scores, row * width, keys)
        for entry in range(start, stop):
            store(keys, load(excluded, entry), _EXCLUDED)

        bound = _bound_for(keys, k, lowest, highest)
        size = 0
        for column in range(width):
            store(items, size, column)  # the next one overwrites it, unless it is kept
            size += load(keys, column) >= bound
        first = _sort_best_first(items, size, keys, highest, counts)
        for place in range(k):
            out[row, place] = position_of(load(items, first + place)) if place < size else -1
    return True


@helper
def _write_keys(scores: np.ndarray, start: int, keys: np.ndarray) -> tuple[int, int]:
    """Write the key of each score of the row at `start`. Return the lowest and the highest."""
    lowest, highest = _NAN, _EXCLUDED
    for column in range(len(keys)):
        bits = np.float64(load(scores, start + column)).view(np.int64)
        magnitude = bits & _MAGNITUDE
        key = select(magnitude > _INFINITY, _NAN, select(bits < 0, -magnitude, magnitude))
        store(keys, column, key)
        lowest, highest = min(lowest, key), max(highest, key)
    return lowest, highest


@helper
def _bound_for(keys: np.ndarray, k: int, low: int, high: int) -> int:
    """Return a bound from `low` to `high` that at least `k` keys reach, or else `low`."""
    while low < high:
        middle = high - int64(uint64(high - low) >> uint64(1))
        count = 0
        for column in range(len(keys)):
            count += load(keys, column) >= middle
        if count < k:
            high = middle - 1
        elif count > k + k // 4:
            low = middle
        else:
            return middle
    return low


@helper
def _sort_best_first(
    items: np.ndarray, size: int, keys: np.ndarray, highest: int, counts: np.ndarray
) -> int:
    """Sort the `size` columns in `items` by falling key, stably. Return where they begin.

    They are sorted by their keys' distances below the highest, in only the bits that vary.
    """
    varying_bits = 0
    for i in range(size):
        varying_bits |= highest - load(keys, load(items, i))
    first = 0
    for shift in range(trailing_zeros(varying_bits), bit_length(varying_bits), KEY_BITS):
        for i in range(first, first + size):
            column = position_of(load(items, i))
            store(items, i, make_item((highest - load(keys, column)) >> shift, column))
        key_bits = min(bit_length(varying_bits) - shift, KEY_BITS)
        first = sort_items(items, first, size, key_bits, counts)
    return first
