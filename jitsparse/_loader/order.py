"""The order of the rows: a pure function of the seed, the epoch and the rank.

Saved loader states depend on that function, so it must never change. Any run of an epoch can be
asked for, and only what needs randomness is stored: 4 bytes a block, or 8 with weights.
"""

import functools
import sys
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from jitsparse._runtime.arguments import MOST_ROWS, as_integer, ceil_div
from jitsparse._runtime.dtypes import numpy_index_dtype
from jitsparse._runtime.hints import Numbers
from jitsparse._runtime.random import permutation

#: Returns the rows from one position of an order up to another, as int64.
Rows = Callable[[int, int], np.ndarray]
#: Tells the random numbers of one seed apart.
Key = tuple[int, ...]

ROWS_AT_ONCE = 1 << 16  # rows that are worked on at a time


class SummedWeights(NamedTuple):
    """Weights as an `Order` keeps them. Taking differences would round, and change the order."""

    cumulative: np.ndarray


class Order:
    """The options that choose the rows, for a dataset that has `size` of them."""

    def __init__(
        self,
        size: int = 0,
        shuffle: bool = False,
        weights: Numbers | SummedWeights | None = None,
        block_size: int = 1,
        buffer_size: int | None = None,
        num_samples: int | None = None,
    ) -> None:
        self.is_random = bool(shuffle) or weights is not None
        self.cumulative = None if weights is None else _accumulate(weights, size)
        self.block_size = as_integer(block_size, "block_size", 1)
        self.buffer_size = None
        if buffer_size is not None:
            self.buffer_size = as_integer(buffer_size, "buffer_size", 1)
        self._checksum = None if self.cumulative is None else zlib.crc32(self.cumulative.data)
        self.num_samples: int | None = None
        if num_samples is not None:
            self.num_samples = as_integer(num_samples, "num_samples", 1)
            if self.num_samples > sys.maxsize:
                raise ValueError(f"num_samples cannot be {num_samples:,}: the limit is 2**63 - 1")
            if not self.is_random:
                raise ValueError("num_samples needs shuffle=True or weights; or use select")
        if weights is not None:
            self.check_can_be_listed()

    def check_can_be_listed(self) -> None:
        """Raise if an epoch is too long to be held, as one with weights or groups is."""
        if self.num_samples is not None and self.num_samples > MOST_ROWS:
            raise ValueError(
                f"num_samples cannot be {self.num_samples:,}: with weights or groups, the limit is "
                "2**40. Run several epochs instead"
            )

    @property
    def window(self) -> int | None:
        """How many rows are shuffled among themselves: `buffer_size`, in whole blocks."""
        if self.buffer_size is None or self.block_size == 1 or not self.is_random:
            return None
        return ceil_div(self.buffer_size, self.block_size) * self.block_size

    def describe(self, size: int) -> dict[str, Any]:
        """Return the settings, besides the seed, the epoch and the ranks, that fix the order."""
        return {
            "rows": size,
            "shuffle": self.is_random,
            "weights": self._checksum,
            "block_size": self.block_size,
            "buffer_size": self.buffer_size,
            "num_samples": self.num_samples,
        }

    def length(self, size: int) -> int:
        """Return the rows in an epoch of all ranks."""
        return self.num_samples if size and self.num_samples else size

    def epoch(self, size: int, seed: int | None, epoch: int, rank: int = 0, ranks: int = 1) -> Rows:
        """Return one rank's share of the rows, padded as `DistributedSampler` pads."""
        if self.cumulative is not None and len(self.cumulative) != size:
            raise ValueError(f"there are {len(self.cumulative)} weights, but now {size} rows")
        length = self.length(size)
        rows = self.chosen(size, self.cumulative, length, seed, (epoch,))
        if ranks > 1:
            rows = share(rows, length, rank, ranks, in_turn=self.block_size == 1)
        return self.mixed(rows, ceil_div(length, ranks), seed, (epoch, rank))

    def chosen(
        self, size: int, cumulative: np.ndarray | None, length: int, seed: int | None, key: Key
    ) -> Rows:
        """Return `length` rows out of `size`, drawn by their `cumulative` weights or shuffled."""
        if not (self.is_random and size):
            return np.arange
        block_size = min(self.block_size, size)
        if cumulative is not None:
            return _drawn(cumulative, length, block_size, seeds_of(seed, key))
        if length <= size:
            return _shuffled(size, block_size, seeds_of(seed, key))

        def lap(number: int) -> Rows:  # every row is visited before any is visited again
            lap_key = key if number == 0 else (*key, 0, 0, number)
            return _shuffled(size, block_size, seeds_of(seed, lap_key))

        return _in_pieces(lap, size)

    def mixed(self, source: Rows, length: int, seed: int | None, key: Key) -> Rows:
        """Shuffle each window of rows within itself."""
        if (window := self.window) is None:
            return source

        def shuffled(number: int) -> Rows:
            rows = source(number * window, min((number + 1) * window, length))
            rows = rows[shuffle(len(rows), seeds_of(seed, (*key, number)))]
            return lambda start, stop: rows[start:stop]

        return _in_pieces(shuffled, window)


def seeds_of(seed: int | None, key: Key) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=key)


def _accumulate(weights: Numbers | SummedWeights, size: int) -> np.ndarray:
    if isinstance(weights, SummedWeights):
        return weights.cumulative
    if isinstance(weights, torch.Tensor):
        weights = weights.detach().cpu().double().numpy()
    array = np.array(weights, np.float64)
    if array.shape != (size,):
        raise ValueError(f"weights must hold one number for each of {size} rows; got {array.shape}")
    if not (np.isfinite(array).all() and array.min(initial=0) >= 0 and array.any()):
        raise ValueError("weights must be finite, not negative, and not all zero")
    array /= array.max()  # the sum cannot overflow
    return np.cumsum(array, out=array)


def shuffle(size: int, seeds: np.random.SeedSequence) -> np.ndarray:
    """Return `range(size)` in a random order."""
    return permutation(size, int(seeds.generate_state(1, np.uint64)[0]))


def _shuffled(size: int, block_size: int, seeds: np.random.SeedSequence) -> Rows:
    """Visit all blocks in a random order."""
    blocks = shuffle(ceil_div(size, block_size), seeds)
    if block_size == 1:
        return lambda start, stop: blocks[start:stop].astype(np.int64)
    # The last block may be short. Positions after it skip the rows that it lacks.
    missing = -size % block_size
    after_short = (int(blocks.argmax()) + 1) * block_size - missing

    def rows(start: int, stop: int) -> np.ndarray:
        positions = np.arange(start, stop)
        positions[max(after_short - start, 0) :] += missing
        places, within = np.divmod(positions, block_size)
        return blocks[places].astype(np.int64) * block_size + within

    return rows


def _drawn(
    cumulative: np.ndarray, length: int, block_size: int, seeds: np.random.SeedSequence
) -> Rows:
    """Draw blocks by their weights, then as many rows as a block holds within each, by theirs."""
    size = len(cumulative)
    (stream,) = seeds.spawn(1)
    count = ceil_div(length, block_size)
    points = np.random.Generator(np.random.PCG64(stream)).random(count)
    points.sort()  # searching in order stays in the cache
    points *= np.nextafter(cumulative[-1], 0)
    ascending = np.empty(count, numpy_index_dtype(size))
    for first in range(0, count, ROWS_AT_ONCE):
        run = slice(first, first + ROWS_AT_ONCE)
        ascending[run] = np.searchsorted(cumulative, points[run], side="right")
    del points
    order = shuffle(count, seeds)
    if block_size == 1:
        return lambda start, stop: ascending[order[start:stop]].astype(np.int64)

    def rows(start: int, stop: int) -> np.ndarray:
        drawn = ascending[order[np.arange(start, stop) // block_size]].astype(np.int64)
        first = drawn // block_size * block_size
        low = np.where(first > 0, cumulative[first - 1], 0)
        high = cumulative[np.minimum(first + block_size, size) - 1]
        bits = np.random.PCG64(stream).advance(count + start)  # one step for each number drawn
        points = np.random.Generator(bits).random(stop - start) * (high - low) + low
        np.minimum(points, np.nextafter(high, 0), out=points)  # rounding must stay in the block
        return np.searchsorted(cumulative, points, side="right")

    return rows


def share(whole: Rows, size: int, rank: int, ranks: int, *, in_turn: bool) -> Rows:
    """Deal rows out in turn, or in one run for each rank, so that no two read the same blocks."""
    first, step = (rank, ranks) if in_turn else (rank * ceil_div(size, ranks), 1)

    def rows(start: int, stop: int) -> np.ndarray:
        low, high = first + start * step, first + stop * step
        inside = whole(min(low, size), min(high, size))[::step]
        padding = np.arange(low + len(inside) * step, high, step) % size
        return np.concatenate([inside, whole(0, min(ranks, size))[padding]])

    return rows


def _in_pieces(make: Callable[[int], Rows], size: int) -> Rows:
    """Return the order that runs through pieces of `size` rows, each made when it is needed."""
    piece = functools.lru_cache(maxsize=4)(make)  # the one being read, and those prefetched

    def rows(start: int, stop: int) -> np.ndarray:
        runs = [np.empty(0, np.int64)]
        for first in range(start - start % size, stop, size):
            piece_rows = piece(first // size)
            runs.append(piece_rows(max(start - first, 0), min(stop - first, size)))
        return np.concatenate(runs)

    return rows
