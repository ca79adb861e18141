"""The Numba kernel that draws entries. Each row has a random stream of its own."""

from typing import NamedTuple

import numpy as np
import torch
from numba import int64
from torch import Tensor

from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_rows, parts_for
from jitsparse._runtime.interop import to_torch
from jitsparse._runtime.random import splitmix64
from jitsparse._runtime.simd import load, store
from jitsparse._runtime.sorting import insertion_sort


class _Rows(NamedTuple):
    """Each row's entries in the matrix, and the `indptr` of those that are drawn."""

    starts: In
    stops: In
    drawn_indptr: In


def draw(starts: Tensor, stops: Tensor, drawn_indptr: Tensor, seed: int) -> Tensor:
    """Return ascending entries between each start and stop, as many as `drawn_indptr` says."""
    out = memory.empty((int(drawn_indptr[-1]),), torch.int64)
    _draw(parts_for(16 * len(out)), (starts, stops, drawn_indptr), seed, out)
    return to_torch(out)


@parallel
def _draw(part: int, parts: int, rows: _Rows, seed: int, out: Out) -> None:
    """Write the numbers of the drawn entries, by whichever of two methods is quicker for a row."""
    starts, stops, drawn_indptr = rows
    for row in range(*part_rows(drawn_indptr, part, parts)):
        length = stops[row] - starts[row]
        drawn = out[drawn_indptr[row] : drawn_indptr[row + 1]]
        k = len(drawn)
        stream = int64(splitmix64(seed, row + 1))
        if k == length or 8.0 * length < float(k) * k:
            _draw_by_walking(starts[row], length, stream, drawn)
        else:
            _draw_by_floyd(starts[row], length, stream, drawn)


@helper
def _random_below(bound: int, stream: int, step: int) -> int:
    bits = int64(splitmix64(stream, step + 1)) & ((1 << 52) - 1)
    return int64(bits * 2.0**-52 * bound)


@helper
def _draw_by_walking(start: int, length: int, stream: int, drawn: np.ndarray) -> None:
    """Go through the row, and take each entry with the chance that the remaining ones have."""
    count = 0
    for i in range(length):
        n_wanted, n_left = len(drawn) - count, length - i
        if n_wanted == n_left or (n_wanted and _random_below(n_left, stream, i) < n_wanted):
            store(drawn, count, start + i)
            count += 1


@helper
def _draw_by_floyd(start: int, length: int, stream: int, drawn: np.ndarray) -> None:
    """Draw by Floyd's method, which takes a step for each drawn entry, whatever the length."""
    k = len(drawn)
    for count in range(k):
        last = length - k + count
        entry = start + _random_below(last + 1, stream, count)
        is_taken = False
        for i in range(count):
            is_taken |= load(drawn, i) == entry
        store(drawn, count, start + last if is_taken else entry)
    insertion_sort(drawn, 0, k, 0)
