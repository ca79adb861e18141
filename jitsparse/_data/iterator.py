"""One pass over a loader: plan, read, transform, transfer."""

import itertools
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from jitsparse._data import plan, transfer
from jitsparse._data.collate import SparseCollate
from jitsparse._data.dataset import SparseDataset
from jitsparse._data.frameworks import index_source
from jitsparse._data.progress import Position
from jitsparse._data.table import Table
from jitsparse._data.wrappers import TableDataset, resolve
from jitsparse._runtime.arguments import positions
from jitsparse._runtime.interop import uncompiled

if TYPE_CHECKING:
    from jitsparse._data.loader import SparseLoader


class LoaderIterator(Iterator):
    """It takes its position from the loader when it starts, and counts the batches it delivers."""

    def __init__(self, loader: "SparseLoader") -> None:
        self._loader, self._progress = loader, loader._progress
        self._batches: Generator | None = None

    def __len__(self) -> int:
        return len(self._loader)

    @uncompiled
    def __next__(self) -> Any:
        batch = next(self._batches or self.start())
        self._position.done += 1
        self._progress.latest = self._position
        return batch

    def start(self) -> Generator:
        """Fix the epoch and its order, if that has not happened yet. No batch is read."""
        if self._batches is None:
            loader = self._loader
            table = resolve(loader.dataset)  # a Subset's indices may change between epochs
            self._position = position = loader._begin_pass()
            self._batches = _deliver(loader, table, _plan(loader, table, position), position)
        return self._batches

    def close(self) -> None:
        """End the pass, and release its workers."""
        if self._batches is not None:
            self._batches.close()


def _plan(loader: "SparseLoader", table: Table | None, position: Position) -> Iterator[Any]:
    """Return stretches of rows if the order is the loader's, and else each batch's indices."""
    sampler, size = loader._own_sampler, loader.batch_size or 1
    if sampler is None:
        return plan.sampled(index_source(loader), loader.sampler, position)
    start, stop = position.done * size, min(len(loader) * size, len(sampler))
    rows = sampler.rows(position.epoch)
    return plan.stretches(rows, start, stop, size, table, sampler.order)


def _deliver(
    loader: "SparseLoader", table: Table | None, planned: Iterator[Any], position: Position
) -> Generator:
    collate: Any = loader.collate_fn
    device = loader.device
    if isinstance(collate, SparseCollate) and device is not None:
        collate = collate._staying()  # a forked worker cannot use CUDA
    stock = table is not None and type(collate) is SparseCollate
    resident = table is not None and table.is_resident
    streams = device is not None and device.type == "cuda" and not resident
    # With no transform to run on the host, a batch crosses as CSR and takes its layout on the GPU.
    compact = streams and stock and collate._transform is None
    request = collate._request if compact else None
    if compact:
        collate = SparseCollate("matrix", dtype=collate._request.dtype)

    if table is not None and stock and not (loader.num_workers or loader.pin_memory):
        batches = _cut(loader, table, planned, collate, pinned=compact)
    else:
        batches = _fetch(loader, table, planned, collate, position)

    if device is not None and streams:
        batches = transfer.overlap(batches, transfer.side_stream(device))
    elif device is not None:
        batches = (transfer.move(batch, device) for batch in batches)
    if request is not None:
        batches = (transfer.expand(batch, request) for batch in batches)
    yield from batches
    if loader._progress.latest is position:
        loader._progress.latest = None


def _cut(
    loader: "SparseLoader", table: Table, planned: Iterator, collate: SparseCollate, pinned: bool
) -> Iterator[Any]:
    """Read batches in this process, many at a time where their rows are known ahead."""
    request, transform = collate._request, collate._transform
    if loader._own_sampler is None:
        batches: Iterator = (table.read(positions(b, len(table)), request) for b in planned)
    else:
        size = loader.batch_size or 1
        cuts = (table.batches(rows, size, request, pinned) for rows in planned)
        batches = itertools.chain.from_iterable(cuts)
    return batches if transform is None else (transform(batch) for batch in batches)


def _fetch(
    loader: "SparseLoader",
    table: Table | None,
    planned: Iterator,
    collate: Callable,
    position: Position,
) -> Iterator[Any]:
    """Let torch fetch and collate each batch, here or in workers."""
    dataset, size = loader.dataset, loader.batch_size
    if loader._own_sampler is not None and size is None:
        planned = (row for rows in planned for row in rows.tolist())
    elif loader._own_sampler is not None and size is not None:
        planned = (rows[i : i + size] for rows in planned for i in range(0, len(rows), size))
        planned = planned if table is not None else map(np.ndarray.tolist, planned)
    if table is not None and loader.batch_sampler is not None:
        dataset = dataset if isinstance(dataset, SparseDataset) else TableDataset(dataset, table)
        if isinstance(collate, SparseCollate) and loader.num_workers:
            table.read(np.empty(0, np.int64), collate._request)  # compile once, not in each worker
    return loader._workers.read(loader, dataset, planned, collate, _worker_seed(loader, position))


def _worker_seed(loader: "SparseLoader", position: Position) -> int:
    """Seed the workers without drawing from a generator, which would shift the orders."""
    seed = loader._progress.seed
    if seed is None:
        seed = (loader.generator or torch.default_generator).initial_seed()
    key = position.epoch, getattr(loader.sampler, "rank", 0)
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0])
