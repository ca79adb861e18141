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
    def keys(self) -> int:
        """Chao's estimate of the number of distinct keys in the whole input."""
        return self.distinct + self.once * (self.once - 1) // (2 * (self.twice + 1))


class Sample(NamedTuple):
    keys: np.ndarray  # ascending
    direction: int  # 1 if they already were, -1 if they descended, and otherwise 0
    repeats: Repeats


def sample_size(n: int) -> int:
    return min(max(n // 64, 1), LARGEST_SAMPLE)


def take_sample(bits: np.ndarray, code: Code) -> Sample:
    """Look at one element in each of many equal stretches."""
    keys = np.empty(sample_size(len(bits)), np.int64)
    direction = _pick(bits, code, keys)
    keys.sort()
    return Sample(keys, direction, Repeats(*_count_repeats(keys)))


@kernel
def _pick(bits: In, code: Code, keys: Out) -> int:
    stretch, rises, falls = len(bits) // len(keys), False, False
    for i in range(len(keys)):
        store(keys, i, encode(load(bits, i * stretch + scramble(i, stretch)), code))
    for i in range(1, len(keys)):
        rises |= load(keys, i) > load(keys, i - 1)
        falls |= load(keys, i) < load(keys, i - 1)
    return 1 if not falls else 0 if rises else -1


@kernel
def _count_repeats(keys: In) -> tuple[int, int, int]:
    distinct = once = twice = first = 0
    for i in range(1, len(keys) + 1):
        if i == len(keys) or load(keys, i) != load(keys, first):
            distinct, once, twice = distinct + 1, once + (i - first == 1), twice + (i - first == 2)
            first = i
    return distinct, once, twice
