"""`SparseLoader`."""

import copy
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from jitsparse._csr import is_sparse
from jitsparse._data import transfer
from jitsparse._data.collate import SparseCollate
from jitsparse._data.progress import Progress
from jitsparse._data.sampler import RowSampler, Shard, order_behind
from jitsparse._data.samples import Selection, keys_of
from jitsparse._data.views import empty_batch, resolve
from jitsparse._runtime.arguments import integer

_WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


class SparseLoader(DataLoader):
    """A `DataLoader` that cuts each batch of a `SparseDataset` in one gather.

    It sees through `Subset` and `ConcatDataset`, and batches any other map-style dataset as
    `SparseCollate` does. Without workers it uses `torch.get_num_threads()` threads, which is
    usually fastest.

    Parameters
    ----------
    dataset : Dataset
    batch_size : int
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
    distributed : bool
        Give each rank of `torch.distributed` an equal share of every epoch.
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
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        layout: str | torch.layout = "coo",
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        transform: Callable[[Any], Any] | None = None,
        seed: int | None = None,
        weights: Any = None,
        block_size: int = 1,
        distributed: bool = False,
        **dataloader_options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"dataset must be map-style; got {type(dataset).__name__}. For an IterableDataset, "
                "use DataLoader(dataset, collate_fn=SparseCollate())"
            )
        if is_sparse(dataset):
            raise TypeError("dataset is a bare matrix; wrap it in SparseDataset(...)")
        options, batch_size = dataloader_options, integer(batch_size, "batch_size", 1)
        if options.get("collate_fn") is None:
            options["collate_fn"] = SparseCollate(
                layout, dtype=dtype, device=device, transform=transform
            )
        elif layout != "coo" or dtype is not None or transform is not None:
            raise ValueError("collate_fn replaces layout, dtype and transform; pass them to it")
        if device is None and isinstance(options["collate_fn"], SparseCollate):
            device = options["collate_fn"]._device

        sampler, batches = options.get("sampler"), options.get("batch_sampler")
        order = order_behind(getattr(batches, "sampler", sampler))
        self._sampler: RowSampler | Shard | None = None  # stays None if the user chooses the rows
        if order is not None:  # Lightning is rebuilding a loader, and `order` holds its options
            self._sampler = _rebuilt(sampler, order) if batches is None else None
        elif batches is None and sampler is None:
            generator = options.get("generator")
            order = RowSampler(dataset, bool(shuffle), seed, weights, block_size, generator)
            self._sampler = Shard(order) if distributed else order
        elif shuffle or weights is not None or block_size != 1 or distributed:
            raise ValueError(
                "sampler and batch_sampler choose the rows themselves, so they are mutually "
                "exclusive with shuffle, weights, block_size and distributed"
            )
        else:
            order = RowSampler((), seed=seed)  # counts the epochs
        if self._sampler is not None:
            options["sampler"] = self._sampler
        super().__init__(dataset, batch_size, **options)
        if self._sampler is not None:
            # These are the whole job's batches, even with `distributed`: Accelerate shards them.
            vars(self)["batch_sampler"] = BatchSampler(order, batch_size, self.drop_last)

        self.device = None if device is None else torch.device(device)
        self._order, self._source = order, resolve(dataset)
        self._progress: Progress | None = None
        self._persistent: Any = None  # the inner loader, if its workers outlive an epoch
        self._side_stream: torch.cuda.Stream | None = None

    def __len__(self) -> int:
        if self._sampler is None:
            return super().__len__()
        return len(BatchSampler(self._sampler, self._size, self.drop_last))

    @property
    def _size(self) -> int:
        return self.batch_size or 1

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
        self._order.set_epoch(epoch)
        if self._progress is not None and not self._progress.resumes(epoch):
            self._progress = None
        inner = getattr(self.batch_sampler, "sampler", None)
        for sampler in (self.sampler, self.batch_sampler, inner):
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)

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
        progress = self._progress or Progress(self._order.epoch)
        return progress.save(self._order.draw_seed(), self._settings())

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
        self._progress = Progress.load(state, self._settings())
        self._order.set_epoch(self._progress.epoch)
        if state["seed"] is not None:
            self._order.seed, self._order.seed_is_fixed = state["seed"], True

    def _settings(self) -> dict[str, Any]:
        return self._order.describe() | {
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "ranks": getattr(self.sampler, "num_replicas", 1),
            "in_order": self.in_order or not self.num_workers,
            "batches": len(self) if self._sampler is not None else None,
        }

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._source = resolve(self.dataset)  # a Subset's indices may change between epochs
        epoch, progress = self._order.epoch, self._progress
        if progress is None or not progress.resumes(epoch):
            progress = Progress(epoch)
        self._progress, progress.started = progress, True
        for batch in self._deliver(self._plan(progress), epoch):
            progress.done += 1
            yield batch
        if self._progress is progress:
            self._progress = None

    def _plan(self, progress: Progress) -> Iterator[Any]:
        """Return the row numbers of each batch that remains in the epoch."""
        if self._sampler is not None:
            rows, size = self._sampler.rows(), self._size
            plan = (rows[i * size : (i + 1) * size] for i in range(progress.done, len(self)))
            return plan if self._source is not None else (batch.tolist() for batch in plan)
        self._order.set_epoch(progress.epoch + 1)
        batches = (batch for batch in self._index_sampler)  # some restart on a second `iter`
        first = list(itertools.islice(batches, 1))
        if first and not isinstance(self.sampler, DistributedSampler):  # one state serves all ranks
            progress.check_order(zlib.crc32(repr(np.asarray(first[0]).tolist()).encode()))
        return itertools.islice(itertools.chain(first, batches), progress.done, None)

    def _deliver(self, plan: Iterator[Any], epoch: int) -> Iterator[Any]:
        """Return the batches of `plan`, on the loader's device."""
        collate: Any = self.collate_fn
        device = self.device
        if device is None:
            return self._fetch(plan, collate, epoch)
        if isinstance(collate, SparseCollate):
            collate = copy.copy(collate)
            collate._device = None  # a forked worker cannot use CUDA
        if device.type != "cuda" or self._is_resident():
            return (transfer.move(batch, device) for batch in self._fetch(plan, collate, epoch))
        side = self._side_stream = self._side_stream or torch.cuda.Stream(device)
        plain = type(collate) is SparseCollate and collate._transform is None
        if not plain or self._source is None:
            return transfer.overlap(self._fetch(plan, collate, epoch), side)
        form, collate._form = collate._form, "matrix" if self.num_workers else "pinned"
        compact = transfer.overlap(self._fetch(plan, collate, epoch), side)
        return (transfer.expand(batch, form) for batch in compact)

    def _is_resident(self) -> bool:
        """Tell whether the dataset lives on a GPU."""
        batch = () if self._source is None else empty_batch(self._source)
        devices = (getattr(batch[key], "device", None) for key in keys_of(batch))
        return any(device is not None and device.type == "cuda" for device in devices)

    def _fetch(self, plan: Iterator[Any], collate: Callable, epoch: int) -> Iterator[Any]:
        """Return the collated batches of `plan`, from this process or from workers."""
        source = self._source
        if source is not None and not self.num_workers and not self.pin_memory:
            select = source.__getitems__ if self._sampler is None else partial(Selection, source)
            return (collate(select(rows)) for rows in plan)
        if self._persistent is not None:
            self._persistent.batch_sampler.batches = plan
            return iter(self._persistent)
        if source is not None and isinstance(collate, SparseCollate):
            empty_batch(source, collate._form, collate._dtype)  # compile once, not in each worker
        inner = DataLoader(
            self.dataset if source is None else source,
            batch_sampler=_Plan(plan),
            collate_fn=collate,
            generator=self._worker_generator(epoch),
            **{name: getattr(self, name) for name in _WORKER_OPTIONS},
        )
        self._persistent = inner if self.persistent_workers else None
        return iter(inner)

    def _worker_generator(self, epoch: int) -> torch.Generator:
        """Seed the workers without drawing from a generator, which would shift the orders."""
        seed = self._order.seed
        if seed is None:
            seed = (self.generator or torch.default_generator).initial_seed()
        rank = getattr(self.sampler, "rank", 0)
        state = np.random.SeedSequence(seed, spawn_key=(epoch, rank)).generate_state(1)
        return torch.Generator().manual_seed(int(state[0]))


class _Plan:
    """The batch sampler of the inner loader. Persistent workers get new `batches` each epoch."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self.batches


def _rebuilt(sampler: Any, order: RowSampler) -> RowSampler | Shard:
    """Replace Lightning's wrapper, which lists every row and assumes equal seeds on all ranks."""
    if isinstance(sampler, RowSampler | Shard):
        return sampler
    return Shard(order, (sampler.rank, sampler.num_replicas))
