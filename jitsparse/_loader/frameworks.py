"""What Lightning and Accelerate require of the loader."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from jitsparse._compat import lightning
from jitsparse._loader.groups import Groups
from jitsparse._loader.sampler import RowSampler, Shard

# Lightning shards a loader, or turns its shuffling off, by building it again with another sampler.

_ORDER_OPTIONS = ("weights", "block_size", "buffer_size", "distributed", "groups", "num_samples")


def allow_rebuilding(loader: DataLoader) -> None:
    """Keep Lightning from passing the order's options again: its sampler holds or replaces them."""
    lightning.forget_arguments(loader, _ORDER_OPTIONS)


def sampler_behind(sampler: object) -> RowSampler | None:
    """Return the `RowSampler` that `sampler` is, or holds as Lightning's distributed wrapper."""
    if sampler is None or isinstance(sampler, RowSampler):
        return sampler
    return sampler_behind(lightning.wrapped_sampler(sampler))


def unwrapped(sampler: Any, inner: RowSampler) -> RowSampler:
    """Replace Lightning's wrapper, which lists every row and assumes equal seeds on all ranks."""
    return inner if sampler is inner else Shard(inner, (sampler.rank, sampler.num_replicas))


# Accelerate builds a plain DataLoader around a loader's `batch_sampler`, and shards its batches.


def expose_unsharded_sampler(loader: DataLoader, sampler: RowSampler) -> None:
    """Make `batch_sampler` give the batches of all ranks, so that they are not sharded twice."""
    if loader.batch_size is not None:
        unsharded = UnshardedSampler(
            sampler.dataset, sampler.order, sampler.progress, sampler.groups
        )
        batch_sampler = BatchSampler if sampler.groups is None else GroupedBatches
        vars(loader)["batch_sampler"] = batch_sampler(
            unsharded, loader.batch_size, loader.drop_last
        )


class GroupedBatches(BatchSampler):
    """The batches of a sampler with groups, which may end early anywhere in an epoch."""

    def _sampler_and_groups(self) -> tuple[RowSampler, Groups]:
        inner = sampler_behind(self.sampler)
        if inner is None or inner.groups is None:
            raise ValueError("a loader with groups cannot be given another sampler")
        return unwrapped(self.sampler, inner), inner.groups

    def __len__(self) -> int:
        sampler, groups = self._sampler_and_groups()
        return groups.count(sampler.place.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        sampler, _ = self._sampler_and_groups()
        state = _accelerate_state()
        is_accelerated = isinstance(sampler, UnshardedSampler) and state is not None
        if is_accelerated and state.PartialState().num_processes > 1 and not self.drop_last:
            raise ValueError(
                "Accelerate fills short batches from other groups; pass drop_last=True"
            )
        rows, bounds = sampler.batches(sampler.preview())
        return (rows(start, stop).tolist() for start, stop in itertools.pairwise(bounds.tolist()))


def _accelerate_state() -> Any:
    state = sys.modules.get("accelerate.state")
    return state if state is not None and state.is_initialized() else None


class UnshardedSampler(RowSampler):
    """Under Accelerate, an order without a seed gets one that all ranks and a resumed run share."""

    _is_settled = False

    @property
    def generator(self) -> torch.Generator | None:
        """Accelerate sets this, unless it is told `use_seedable_sampler`."""
        return self.progress.generator

    @generator.setter
    def generator(self, generator: torch.Generator | None) -> None:
        self.progress.generator = generator
        self._is_settled = False

    def set_epoch(self, epoch: int) -> None:
        self._settle_seed()  # all ranks get here, even if only one of them then reads
        super().set_epoch(epoch)

    def order_seed(self) -> int:
        self._settle_seed()  # `skip_first_batches` hides `set_epoch`
        return super().order_seed()

    def _settle_seed(self) -> None:
        progress = self.progress
        if self._is_settled or progress.seed_is_fixed or not self.order.is_random:
            return
        if _accelerate_state() is not None:
            # A draw from the global generator would differ after `load_state`. Its seed does not.
            progress.seed = torch.initial_seed() if progress.generator is None else None
            progress.agree_on_seed()
            self._is_settled = True
