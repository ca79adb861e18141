"""A cheap look at the keys. It steers the choice of method, and never the result."""

from typing import NamedTuple

import numpy as np

from jitsparse._ops.unique.keys import Code, encode, scramble
from jitsparse._runtime.cpu import In, Out, kernel
from jitsparse._runtime.simd import load, store

LARGEST_SAMPLE = 1 << 14


class Repeats(NamedTuple):
    """How many of a sample's keys are distinct, and how many of those occur once and twice."""

    distinct: int
    once: int
    twice: int

    @property
    def estimated_keys(self) -> int:
        """Chao's estimate of the number of distinct keys in the whole input."""
        return self.distinct + self.once * (self.once - 1) // (2 * (self.twice + 1))


class Sample(NamedTuple):
    keys: np.ndarray  # ascending
    direction: int  # 1 if they already were, -1 if they descended, and otherwise 0
    repeats: Repeats


def sample_size(n: int) -> int:
    """Return the number of keys to look at, out of `n`."""
    return min(max(n // 64, 1), LARGEST_SAMPLE)


def take_sample(bits: np.ndarray, code: Code) -> Sample:
    """Look at one element in each of many equal stretches."""
    keys = np.empty(sample_size(len(bits)), np.int64)
    direction = _pick(bits, code, keys)
    keys.sort()
    return Sample(keys, direction, Repeats(*_count_repeats(keys)))


@kernel
def _pick(bits: In, code: Code, keys: Out) -> int:
    """Fill `keys` with one from each stretch of `bits`, and return their direction."""
    stretch = len(bits) // len(keys)
    for i in range(len(keys)):
        position = i * stretch + scramble(i, stretch)
        store(keys, i, encode(load(bits, position), code))
    rises = falls = False
    for i in range(1, len(keys)):
        rises |= load(keys, i) > load(keys, i - 1)
        falls |= load(keys, i) < load(keys, i - 1)
    if not falls:
        return 1
    return 0 if rises else -1


@kernel
def _count_repeats(keys: In) -> tuple[int, int, int]:
    """Return the fields of `Repeats` for ascending keys."""
    distinct = once = twice = 0
    run_start = 0
    for i in range(1, len(keys) + 1):
        if i == len(keys) or load(keys, i) != load(keys, run_start):
            distinct += 1
            once += i - run_start == 1
            twice += i - run_start == 2
            run_start = i
    return distinct, once, twice
