"""Seeded permutations, several times faster than NumPy's and the same in every NumPy version."""

import numpy as np
from numba import int64

from jitsparse._runtime.cpu import Out, helper, kernel
from jitsparse._runtime.interop import index_type
from jitsparse._runtime.simd import load, prefetch, store

AHEAD = 32


def permutation(size: int, seed: int) -> np.ndarray:
    """Return `range(size)` in the uniformly random order that a 64-bit `seed` stands for."""
    out = np.empty(size, index_type(size))
    _fisher_yates(np.uint64(seed), out)
    return out


@helper
def _partner(seed: np.uint64, i: int) -> int:
    """Return a random integer in `[0, i]`, from the `i`th output of SplitMix64."""
    bits = seed + np.uint64(i) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    fraction = int64((bits ^ bits >> np.uint64(31)) >> np.uint64(11)) * 2.0**-53
    return int64(fraction * (i + 1))


@kernel
def _fisher_yates(seed: np.uint64, out: Out) -> None:
    for i in range(len(out)):
        prefetch(out, _partner(seed, i + AHEAD))
        j = _partner(seed, i)
        store(out, i, load(out, j))
        store(out, j, i)
