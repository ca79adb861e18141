"""`SparseLoader`."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from jitsparse._csr import is_sparse
from jitsparse._data.sources import is_anndata
from jitsparse._data.table import Table
from jitsparse._data.table_dataset import resolve
from jitsparse._loader import frameworks
from jitsparse._loader.collate import SparseCollate, Unbatched, settings_of
from jitsparse._loader.groups import Groups
from jitsparse._loader.iterator import LoaderIterator, Pass, runs_of
from jitsparse._loader.order import Order
from jitsparse._loader.progress import Position, Progress
from jitsparse._loader.sampler import RowSampler, Shard, batches_of_users_sampler
from jitsparse._loader.workers import Workers, options_of
from jitsparse._runtime.arguments import as_integer
from jitsparse._runtime.hints import Device, Layout, Numbers


class SparseLoader(DataLoader):
    """A `DataLoader` that reads each batch of a `SparseDataset` in one gather.

    It sees through `Subset` and `ConcatDataset`, and batches any other map-style dataset as
    `SparseCollate` does. Without workers it uses `torch.get_num_threads()` threads, which is
    usually fastest.

    Parameters
    ----------
    dataset : Dataset
    batch_size : int or None
        None turns batching off, as in `DataLoader`.
    shuffle : bool
        Visit the rows in a new permutation each epoch.
    layout, dtype, device, transform
        As for `SparseCollate`. Batches move to `device` in this process, not in the workers.
    seed : int, optional
        Fixes the order of every epoch. Without it, a seed is drawn at first use from `generator`
        or from torch's global generator.
    weights : array, optional
        One weight for each row. An epoch is then ``len(dataset)`` draws with replacement.
    block_size : int
        Shuffle or draw runs of this many neighbouring rows, for data on a slow disk.
    buffer_size : int, optional
        With `block_size`, also shuffle within windows of about this many rows, so that each batch
        mixes many blocks.
    distributed : bool
        Give each rank of `torch.distributed` an equal share of every epoch.
    groups : array, optional
        A code for each row. Every batch then comes from one group, so each group's last batch may
        be short.
    num_samples : int, optional
        The rows in an epoch, before they are shared among ranks. It needs `shuffle` or `weights`.
    **dataloader_options
        Any other argument of `DataLoader`.

    Examples
    --------
    >>> dataset = js.SparseDataset(scipy.sparse.eye_array(5), np.arange(5))
    >>> [tuple(x.shape) for x, y in js.SparseLoader(dataset, batch_size=2, shuffle=True)]
    [(2, 5), (2, 5), (1, 5)]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        *,
        layout: Layout = "coo",
        dtype: torch.dtype | None = None,
        device: Device | None = None,
        transform: Callable[[Any], Any] | None = None,
        seed: int | None = None,
        weights: Numbers | None = None,
        block_size: int = 1,
        buffer_size: int | None = None,
        distributed: bool = False,
        groups: Numbers | Sequence[str] | None = None,
        num_samples: int | None = None,
        **dataloader_options: Any,
    ) -> None:
        _check_dataset(dataset)
        table = resolve(dataset)  # a Subset or ConcatDataset that cannot work fails here
        if table is not None:
            table.check_row_order(weights, "weights")
            table.check_row_order(groups, "groups")

        options = dataloader_options
        if type(options.get("batch_sampler")) is frameworks.GroupedBatches:  # it is being rebuilt
            grouped = options.pop("batch_sampler")
            batch_size = grouped.batch_size
            options |= {"drop_last": grouped.drop_last, "sampler": grouped.sampler}
        if batch_size is not None:
            batch_size = as_integer(batch_size, "batch_size", 1)
        if options.get("collate_fn") is None:
            collate = Unbatched if batch_size is None else SparseCollate
            options["collate_fn"] = collate(layout, dtype=dtype, device=device, transform=transform)
        elif layout != "coo" or dtype is not None or transform is not None:
            raise ValueError("collate_fn replaces layout, dtype and transform; pass them to it")
        if device is None:
            device = settings_of(options["collate_fn"]).device

        # `all_rows` orders the rows of the whole job, and `own_sampler` those of this process. Both
        # stay None if the user's sampler chooses the rows.
        sampler, batch_sampler = options.get("sampler"), options.get("batch_sampler")
        all_rows = frameworks.sampler_behind(getattr(batch_sampler, "sampler", sampler))
        own_sampler: RowSampler | None = None
        if all_rows is not None:  # Lightning is rebuilding a loader, whose options that holds
            if batch_sampler is None:
                own_sampler = frameworks.unwrapped(sampler, all_rows)
        elif sampler is None and batch_sampler is None:
            order = Order(len(dataset), shuffle, weights, block_size, buffer_size, num_samples)
            all_rows = RowSampler(dataset, order, Progress(seed, options.get("generator")))
            if groups is not None:
                drop_last = options.get("drop_last", False)
                all_rows.groups = Groups(
                    groups, len(dataset), order, batch_size=batch_size, drop_last=drop_last
                )
            own_sampler = Shard(all_rows) if distributed else all_rows
        else:
            optional = weights, buffer_size, groups, num_samples
            has_optional = any(option is not None for option in optional)
            if shuffle or distributed or block_size != 1 or has_optional:
                raise ValueError(
                    "sampler and batch_sampler choose the rows themselves, so they are mutually "
                    "exclusive with shuffle, weights, block_size, buffer_size, distributed, groups "
                    "and num_samples"
                )

        if own_sampler is not None:
            options["sampler"] = own_sampler
        super().__init__(dataset, batch_size, **options)
        if own_sampler is not None:
            frameworks.expose_unsharded_sampler(self, own_sampler)
        if type(self).__init__ is SparseLoader.__init__:
            frameworks.allow_rebuilding(self)

        self.device = None if device is None else torch.device(device)
        self._rows = all_rows
        self._own_sampler = own_sampler
        self._progress = Progress(seed) if all_rows is None else all_rows.progress
        self._workers = Workers()
        #: The iterators that are still in use, oldest first.
        self._iterators = weakref.WeakKeyDictionary[LoaderIterator, None]()

    def __len__(self) -> int:
        sampler = self._own_sampler
        if sampler is None:
            return super().__len__()
        if sampler.groups is not None:
            return sampler.groups.count(sampler.place.world_size)
        return len(BatchSampler(sampler, self.batch_size or 1, self.drop_last))

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        iterator = LoaderIterator(self._begin_pass, self.__len__)
        self._iterators[iterator] = None
        return iterator

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next pass runs. Passes count up by themselves without it.

        Examples
        --------
        >>> loader = js.SparseLoader(js.SparseDataset(np.arange(9)), 9, shuffle=True, seed=0)
        >>> first = next(iter(loader))[0]
        >>> loader.set_epoch(0)
        >>> torch.equal(next(iter(loader))[0], first)
        True
        """
        epoch = as_integer(epoch, "epoch", 0)
        for iterator in list(self._iterators):  # each keeps the epoch that it was made for
            iterator.start()
        self._progress.set_epoch(epoch)
        self._tell_sampler(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was handed out, as plain Python values.

        Examples
        --------
        >>> dataset = js.SparseDataset(np.arange(6))
        >>> loader, resumed = js.SparseLoader(dataset, 2), js.SparseLoader(dataset, 2)
        >>> _ = next(iter(loader))
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [batch.tolist() for batch, in resumed]
        [[2, 3], [4, 5]]
        """
        if self._rows is not None and self._rows.order.is_random:
            self._progress.draw_seed()
        state = self._progress.save(self._settings())
        if self._progress.latest is None and not state["done"]:
            # Between passes, the epoch of the user's sampler counts only if it is the coming one.
            is_set = self._users_epoch() == state["epoch"]
            state["sampler_epoch"] = state["epoch"] if is_set else None
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give the batches that remained when `state` was taken.

        Examples
        --------
        >>> loader = js.SparseLoader(js.SparseDataset(np.arange(6)), 2, shuffle=True)
        >>> state, first = loader.state_dict(), [batch.tolist() for batch, in loader]
        >>> loader.load_state_dict(state)
        >>> [batch.tolist() for batch, in loader] == first
        True
        """
        self._progress.load(state, self._settings())
        if (epoch := self._progress.upcoming.sampler_epoch) is not None:
            self._tell_sampler(epoch)

    def _settings(self) -> dict[str, Any]:
        rows = self._rows
        order = Order().describe(0) if rows is None else rows.order.describe(len(rows.dataset))
        return order | {
            "groups": None if rows is None or rows.groups is None else rows.groups.checksum,
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "ranks": getattr(self.sampler, "num_replicas", 1),
            "in_order": self.in_order or not self.num_workers,
            "batches": None if self._own_sampler is None else len(self),
        }

    def _begin_pass(self) -> Pass:
        table = resolve(self.dataset)  # a Subset's indices may change between epochs
        position = self._take_position()
        return Pass(
            dataset=self.dataset,
            table=table,
            rows=self._rows_from(position, table),
            size=None if self._own_sampler is None else self.batch_size or 1,
            is_batched=self.batch_sampler is not None,
            collate=self.collate_fn,
            device=self.device,
            fetch=self._fetch,
            has_workers=self.num_workers > 0,
            pins_memory=self.pin_memory,
            position=position,
            progress=self._progress,
        )

    def _rows_from(self, position: Position, table: Table | None) -> Iterator:
        """Return the rows that remain of a pass, as `Pass.rows` holds them."""
        sampler = self._own_sampler
        size = self.batch_size or 1
        if sampler is None:
            indices = self.sampler if self.batch_sampler is None else self.batch_sampler
            return batches_of_users_sampler(indices, self.sampler, position)
        if sampler.groups is None:
            rows = sampler.rows(position.epoch)
            breaks = [position.done * size, min(len(self) * size, len(sampler))]
        else:
            rows, bounds = sampler.batches(position.epoch)
            bounds = bounds[min(position.done, len(bounds) - 1) :]
            short_batch_ends = bounds[1:][np.diff(bounds) < size].tolist()
            breaks = [int(bounds[0]), *short_batch_ends, int(bounds[-1])]
        return runs_of(rows, breaks, size, table, sampler.order)

    def _fetch(
        self, position: Position, dataset: Any, indices: Iterator, collate: Callable
    ) -> Iterator:
        """Read through torch's own `DataLoader`.

        The workers are seeded without drawing from a generator, which would shift the orders.
        """
        seed = self._progress.seed
        if seed is None:
            seed = (self.generator or torch.default_generator).initial_seed()
        key = position.epoch, getattr(self.sampler, "rank", 0)
        workers_seed = int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0])
        return self._workers.fetch(options_of(self), workers_seed, dataset, indices, collate)

    def _take_position(self) -> Position:
        """Return where a new pass starts, with the user's sampler at the epoch of that place."""
        upcoming = self._progress.upcoming
        current = self._users_epoch()
        saved = upcoming.sampler_epoch if upcoming.done else None
        if saved is not None and current is not None and current > saved:  # it has moved on since
            self._progress.begin()
        elif saved is not None and current != saved:  # Fabric counts from 0 in each process
            self._tell_sampler(saved)
            current = saved
        self._progress.upcoming.sampler_epoch = current
        return self._progress.begin()

    def _users_samplers(self) -> list[Any]:
        """Return the user's samplers that count epochs."""
        if self._rows is not None:
            return []
        samplers = self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None)
        return [sampler for sampler in samplers if hasattr(sampler, "set_epoch")]

    def _users_epoch(self) -> int | None:
        """Return the epoch that the user's sampler is at, if that can be told."""
        epochs = (getattr(sampler, "epoch", None) for sampler in self._users_samplers())
        told = self._progress.upcoming.sampler_epoch
        return next((epoch for epoch in epochs if isinstance(epoch, int)), told)

    def _tell_sampler(self, epoch: int) -> None:
        for sampler in self._users_samplers():
            sampler.set_epoch(epoch)
            if not self._progress.upcoming.done:  # a place within an epoch keeps its own
                self._progress.upcoming.sampler_epoch = epoch


def _check_dataset(dataset: object) -> None:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"dataset must be map-style; got {type(dataset).__name__}. For an IterableDataset, "
            "use DataLoader(dataset, collate_fn=SparseCollate())"
        )
    if is_anndata(dataset):
        raise TypeError("dataset is an AnnData; use from_anndata(adata, labels=...) instead")
    if is_sparse(dataset):
        raise TypeError("dataset is a bare matrix; wrap it in SparseDataset(...)")
