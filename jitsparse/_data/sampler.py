"""The order of the rows in each epoch, kept in arrays.

An order is a function of the seed and the epoch number alone. Saved loader states depend on that
function, so it must never change.
"""

import zlib
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, Sampler

from jitsparse._data.permutation import permutation
from jitsparse._runtime.arguments import integer


class RowSampler(Sampler[int]):
    """The rows of a whole job. Each call of `rows` is a new epoch."""

    def __init__(
        self,
        dataset: Sized,
        shuffle: bool = False,
        seed: int | None = None,
        weights: Any = None,
        block_size: int = 1,
        generator: torch.Generator | None = None,
    ) -> None:
        self.dataset, self.epoch = dataset, 0
        self.cumulative = None if weights is None else _accumulate(weights, len(dataset))
        self.random = shuffle or weights is not None
        self.block_size = integer(block_size, "block_size", 1)
        self.seed = None if seed is None else integer(seed, "seed") % 2**64
        self.seed_is_fixed = seed is not None
        self._generator = generator

    @property
    def generator(self) -> torch.Generator | None:
        return self._generator

    @generator.setter
    def generator(self, generator: torch.Generator | None) -> None:
        """Accelerate sets a generator that it keeps equal on all ranks, so draw from it anew."""
        self._generator = generator
        if not self.seed_is_fixed:
            self.seed = None

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[int]:
        return map(int, self.rows())

    def set_epoch(self, epoch: int) -> None:
        self.epoch = integer(epoch, "epoch", 0)

    def draw_seed(self) -> int | None:
        """Return the seed. A random order without one takes it from torch at first use."""
        if self.seed is None and self.random:
            device = "cpu" if self._generator is None else self._generator.device
            self.seed = int(torch.randint(2**63 - 1, (), generator=self._generator, device=device))
        return self.seed

    def describe(self) -> dict[str, Any]:
        """Return the settings, besides the seed and the epoch, on which the order depends."""
        weights = None if self.cumulative is None else zlib.crc32(self.cumulative.data)
        blocks = self.block_size
        return {"rows": len(self), "shuffle": self.random, "block_size": blocks, "weights": weights}

    def rows(self) -> np.ndarray:
        """Return the rows of the next epoch."""
        epoch, self.epoch = self.epoch, self.epoch + 1
        size = len(self)
        if not self.random:
            return np.arange(size)
        seeds = np.random.SeedSequence(self.draw_seed(), spawn_key=(epoch,))
        block_size = min(self.block_size, max(size, 1))
        blocks = permutation(-(-size // block_size), int(seeds.generate_state(1, np.uint64)[0]))
        if self.cumulative is not None:
            if len(self.cumulative) != size:
                raise ValueError(f"there are {len(self.cumulative)} weights, but now {size} rows")
            rng = np.random.Generator(np.random.PCG64(seeds.spawn(1)[0]))
            return _draw(rng, self.cumulative, blocks, block_size)
        if block_size == 1:
            return blocks
        rows = (blocks[:, None] * block_size + np.arange(block_size)).ravel()
        return rows[rows < size]


def _accumulate(weights: Any, size: int) -> np.ndarray:
    if isinstance(weights, torch.Tensor):
        weights = weights.detach().cpu().double().numpy()
    array = np.array(weights, np.float64)
    if array.shape != (size,):
        raise ValueError(f"weights must hold one number for each of {size} rows; got {array.shape}")
    if not (np.isfinite(array).all() and array.min(initial=0) >= 0 and array.any()):
        raise ValueError("weights must be finite, not negative, and not all zero")
    array /= array.max()  # the sum cannot overflow
    return np.cumsum(array, out=array)


def _draw(
    rng: np.random.Generator, cumulative: np.ndarray, order: np.ndarray, block_size: int
) -> np.ndarray:
    """Draw a block by its weight for each place in `order`, then its rows by theirs."""
    size, points = len(cumulative), rng.random(len(order))
    points.sort()  # searching in order stays in the cache
    points *= np.nextafter(cumulative[-1], 0)
    rows = np.searchsorted(cumulative, points, side="right")[order]
    if block_size == 1:
        return rows
    first = rows // block_size * block_size
    low = np.where(first > 0, cumulative[first - 1], 0)[:, None]
    high = cumulative[np.minimum(first + block_size, size) - 1][:, None]
    points = rng.random((len(first), block_size))
    points *= high - low
    points += low
    np.minimum(points, np.nextafter(high, 0), out=points)  # rounding must not reach the next row
    return np.searchsorted(cumulative, points.ravel()[:size], side="right")


class Shard(DistributedSampler):
    """One rank's part of a `RowSampler`. Its base class tells Lightning not to shard again."""

    def __init__(self, order: RowSampler, place: tuple[int, int] | None = None) -> None:
        self.order, self._place, self._agreed = order, place, False

    @property
    def place(self) -> tuple[int, int]:
        """The rank and the number of ranks. Read late: Lightning forms the group after set-up."""
        if self._place is None:
            if not (dist.is_available() and dist.is_initialized()):
                raise RuntimeError(
                    "distributed=True needs a process group: call "
                    "torch.distributed.init_process_group before using the loader"
                )
            self._place = dist.get_rank(), dist.get_world_size()
        return self._place

    rank = property(lambda self: self.place[0])
    num_replicas = property(lambda self: self.place[1])

    def __len__(self) -> int:
        return -(-len(self.order) // self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        return map(int, self.rows())

    def set_epoch(self, epoch: int) -> None:
        self.order.set_epoch(epoch)

    def rows(self) -> np.ndarray:
        """Return this rank's rows of the next epoch, padded as `DistributedSampler` pads."""
        (rank, ranks), count, order = self.place, len(self), self.order
        if order.random and not self._agreed and dist.is_initialized():
            seed = [order.draw_seed()]  # ranks that shuffled differently would overlap
            dist.broadcast_object_list(seed)
            order.seed, self._agreed = seed[0], True
        if order.block_size == 1:
            turns = np.arange(rank, count * ranks, ranks)
        else:  # dealing rows out in turn would make every rank read every block
            turns = np.arange(rank * count, (rank + 1) * count)
        return order.rows().take(turns, mode="wrap")


def order_behind(sampler: object) -> RowSampler | None:
    """Return the `RowSampler` that `sampler` is, shards, or holds as Lightning's wrapper."""
    if sampler is None or isinstance(sampler, RowSampler):
        return sampler
    if isinstance(sampler, Shard):
        return sampler.order
    return order_behind(getattr(getattr(sampler, "dataset", None), "_sampler", None))
