"""The loader's order as torch samplers, through which users and frameworks see and steer it."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from torch.utils.data import DistributedSampler, Sampler

from jitsparse._loader.groups import Batches, Groups
from jitsparse._loader.order import ROWS_AT_ONCE, Order, Rows
from jitsparse._loader.progress import Position, Progress
from jitsparse._runtime.arguments import ceil_div


class Place(NamedTuple):
    """Which share of a job a process has."""

    rank: int
    world_size: int


class RowSampler(Sampler[int]):
    """The rows of a whole job.

    Iterating over it gives the loader's next epoch, and doing so again the one after, as with
    torch's samplers. That never moves the loader on.
    """

    def __init__(
        self, dataset: Any, order: Order, progress: Progress, groups: Groups | None = None
    ) -> None:
        self.dataset = dataset
        self.order = order
        self.progress = progress
        self.groups = groups

    @property
    def place(self) -> Place:
        return Place(rank=0, world_size=1)

    def __len__(self) -> int:
        if self.groups is not None:
            return int(self.batches(self._next_epoch()).bounds[-1])
        return ceil_div(self.order.length(len(self.dataset)), self.place.world_size)

    def __iter__(self) -> Iterator[int]:
        count = len(self)
        rows = self.rows(self.preview())
        runs = (
            rows(first, min(first + ROWS_AT_ONCE, count)) for first in range(0, count, ROWS_AT_ONCE)
        )
        return (row for run in runs for row in run.tolist())

    def _next_epoch(self) -> int:
        return self.progress.upcoming.epoch + self.progress.upcoming.previews

    def preview(self) -> int:
        """Return the number of the next epoch that has not been shown."""
        self.progress.upcoming.previews += 1
        return self._next_epoch() - 1

    def set_epoch(self, epoch: int) -> None:
        self.progress.follow(epoch)

    def rows(self, epoch: int) -> Rows:
        """Return the order of one epoch."""
        if self.groups is not None:
            return self.batches(epoch).rows
        return self.order.epoch(len(self.dataset), self._seed(), epoch, *self.place)

    def batches(self, epoch: int) -> Batches:
        """Return one epoch of a sampler with groups."""
        assert self.groups is not None
        return self.groups.epoch(len(self.dataset), self._seed(), epoch, *self.place)

    def _seed(self) -> int | None:
        return self.order_seed() if self.order.is_random else None

    def order_seed(self) -> int:
        return self.progress.draw_seed()


class Shard(RowSampler, DistributedSampler):
    """One rank's rows. Being a `DistributedSampler` tells Lightning not to shard them again."""

    def __init__(self, whole: RowSampler, place: tuple[int, int] | None = None) -> None:
        super().__init__(whole.dataset, whole.order, whole.progress, whole.groups)
        self._place = place
        self._agreed = False  # whether all ranks have taken one seed

    @property
    def place(self) -> Place:
        """Read late, since Lightning forms the process group after set-up."""
        if self._place is None:
            if not (dist.is_available() and dist.is_initialized()):
                raise RuntimeError(
                    "distributed=True needs a process group: call "
                    "torch.distributed.init_process_group before using the loader"
                )
            self._place = dist.get_rank(), dist.get_world_size()
        return Place(*self._place)

    rank = property(lambda self: self.place.rank)
    num_replicas = property(lambda self: self.place.world_size)

    def order_seed(self) -> int:
        if not self._agreed:
            self.progress.agree_on_seed()
            self._agreed = True
        return super().order_seed()


def batches_of_users_sampler(
    indices: Iterable, sampler: object, position: Position
) -> Iterator[Any]:
    """Start the user's sampler, and return the indices of the batches from `position` on.

    Each is asked for only when it is due, since a sampler may depend on the steps before.
    """
    batches = (batch for batch in indices)  # some restart on a second `iter`
    first = list(itertools.islice(batches, 1))
    if first and not isinstance(sampler, DistributedSampler):  # one state serves all ranks
        first_rows = np.asarray(first[0]).tolist()
        position.check_order(zlib.crc32(repr(first_rows).encode()))
    return itertools.islice(itertools.chain(first, batches), position.done, None)
