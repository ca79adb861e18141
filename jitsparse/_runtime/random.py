"""Seeded random numbers for kernels. They are the same in every NumPy version.

Saved loader states depend on `permutation`, so its results must never change.
"""

import numpy as np
from numba import int64, uint64

from jitsparse._runtime.cpu import Out, helper, kernel
from jitsparse._runtime.dtypes import numpy_index_dtype
from jitsparse._runtime.simd import load, prefetch, store

AHEAD = 32  # steps by which a swap's memory is prefetched


@helper
def splitmix64(seed: int, step: int) -> np.uint64:
    """Return the 64 bits that the generator SplitMix64 gives `step` steps after `seed`."""
    bits = uint64(seed) + uint64(step) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return bits ^ (bits >> uint64(31))


def permutation(size: int, seed: int) -> np.ndarray:
    """Return `range(size)` in the uniformly random order that a 64-bit `seed` stands for."""
    out = np.empty(size, numpy_index_dtype(size))
    _fisher_yates(np.uint64(seed), out)
    return out


@helper
def _partner(seed: int, i: int) -> int:
    """Return the place, from 0 to `i`, with which step `i` of the shuffle swaps."""
    fraction = int64(splitmix64(seed, i) >> uint64(11)) * 2.0**-53
    return int64(fraction * (i + 1))


@kernel
def _fisher_yates(seed: int, out: Out) -> None:
    """Fill `out` with a permutation, by putting each number in turn at a random earlier place."""
    for i in range(len(out)):
        prefetch(out, _partner(seed, i + AHEAD))
        partner = _partner(seed, i)
        store(out, i, load(out, partner))
        store(out, partner, i)
