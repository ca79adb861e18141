"""The Numba kernel that draws positions. Each row has a random stream of its own."""

import numpy as np
import torch
from numba import int64, uint64
from torch import Tensor

from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_rows, parts_for
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.simd import load, store


def draw(starts: Tensor, stops: Tensor, offsets: Tensor, seed: int) -> Tensor:
    """Return ascending entries between each start and stop, as many as `offsets` has room for."""
    out = memory.empty((int(offsets[-1]),), torch.int64)
    _draw(parts_for(16 * len(out)), to_numpy(starts), to_numpy(stops), to_numpy(offsets), seed, out)
    return to_torch(out)


@helper
def _random(seed: int, position: int) -> int:
    """Return one number of SplitMix64's sequence."""
    bits = uint64(seed) + uint64(position + 1) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> uint64(30)) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> uint64(27)) * uint64(0x94D049BB133111EB)
    return int64(bits ^ bits >> uint64(31))


@helper
def _below(bound: int, seed: int, position: int) -> int:
    return int64((_random(seed, position) & (1 << 52) - 1) * 2.0**-52 * bound)


@parallel
def _draw(part: int, parts: int, starts: In, stops: In, offsets: In, seed: int, out: Out) -> None:
    for row in range(*part_rows(offsets, part, parts)):
        start, length, stream = starts[row], stops[row] - starts[row], _random(seed, row)
        first, k = offsets[row], offsets[row + 1] - offsets[row]
        if k == length or 8.0 * length < float(k) * k:
            _walk(start, length, k, stream, out, first)
        else:
            _floyd(start, length, k, stream, out, first)


@helper
def _walk(start: int, length: int, k: int, stream: int, out: np.ndarray, at: int) -> None:
    """Take each entry with the chance that the remaining ones have."""
    for i in range(length):
        if k == length - i or (k and _below(length - i, stream, i) < k):
            store(out, at, start + i)
            at, k = at + 1, k - 1


@helper
def _floyd(start: int, length: int, k: int, stream: int, out: np.ndarray, first: int) -> None:
    """Draw by Floyd's method, which takes `k` steps whatever the length."""
    for count in range(k):
        last = length - k + count
        entry, is_taken = start + _below(last + 1, stream, count), False
        for i in range(first, first + count):
            is_taken |= load(out, i) == entry
        entry, at = start + last if is_taken else entry, first + count
        while at > first and load(out, at - 1) > entry:
            store(out, at, load(out, at - 1))
            at -= 1
        store(out, at, entry)
