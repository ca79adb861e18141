"""One pass over a loader: plan, read, transform, transfer."""

import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from jitsparse._data.parts.base import split
from jitsparse._data.table import Table
from jitsparse._data.table_dataset import TableDataset
from jitsparse._loader import transfer
from jitsparse._loader.collate import SparseCollate, settings_of, without_device
from jitsparse._loader.failures import Failure, attempts
from jitsparse._loader.progress import Position, Progress
from jitsparse._ops.rows import Request
from jitsparse._runtime.arguments import as_positions
from jitsparse._runtime.cuda import queue_of
from jitsparse._runtime.tracing import uncompiled

_END = object()  # follows the last batch


@dataclass(frozen=True)
class Pass:
    """All that a pass needs to know. Only its position changes."""

    dataset: Any
    table: Table | None  # what the dataset comes down to, unless the user's code makes its samples
    #: The rows that remain: stretches of whole batches of `size`, or else each batch's indices.
    plan: Iterator[Any]
    size: int | None
    is_batched: bool
    collate: Callable
    device: torch.device | None
    #: Has torch's own `DataLoader` read a dataset at some indices, with a collate function.
    fetch: Callable[[Any, Iterator, Callable], Iterator]
    has_workers: bool
    pins_memory: bool
    position: Position
    progress: Progress


class LoaderIterator(Iterator):
    """It asks for its pass when it starts, and counts the batches that it delivers."""

    def __init__(self, begin: Callable[[], Pass], length: Callable[[], int]) -> None:
        self._begin = begin
        self._length = length
        self._batches: Generator | None = None
        self._failures = 0  # since the last delivery. They count once the caller has gone on
        self._is_broken = False

    def __len__(self) -> int:
        return self._length()

    @uncompiled
    def __next__(self) -> Any:
        if self._is_broken:
            raise RuntimeError("this pass was interrupted; begin another, or resume its state")
        batches = self._batches or self.start()
        self._is_broken = True  # it stays so if `next` raises, as on Ctrl-C
        batch = next(batches, _END)
        self._is_broken = False
        position, progress = self._pass.position, self._pass.progress
        if batch is _END:
            progress.finish(position)
            raise StopIteration
        if isinstance(batch, Failure):
            self._failures += 1
            raise batch.hand_over()
        progress.advance(position, 1 + self._failures)
        self._failures = 0
        return batch

    def start(self) -> Generator:
        """Fix the epoch and its order, if that has not happened yet. No batch is read."""
        if self._batches is None:
            self._pass = self._begin()
            self._batches = _deliver(self._pass)
        return self._batches

    def close(self) -> None:
        """End the pass, and release its workers."""
        if self._batches is not None:
            self._batches.close()


class LiveIterators(weakref.WeakKeyDictionary):
    """A loader's iterators that are still in use, oldest first. A copy of the loader has none."""


def _deliver(job: Pass) -> Generator:
    """Yield the batches of a pass, or a `Failure` in the place of each that raises."""
    table, collate, device = job.table, job.collate, job.device
    if isinstance(collate, SparseCollate) and device is not None:
        collate = without_device(collate)  # a forked worker cannot use CUDA
    is_default_collate = table is not None and type(collate) is SparseCollate
    request, transform, _ = settings_of(collate)
    is_resident = table is not None and table.accelerator is not None
    sends_to_gpu = device is not None and device.type == "cuda" and not is_resident
    # With no transform to run on the host, a batch crosses as CSR and takes its layout on the GPU.
    expand_on_gpu = sends_to_gpu and is_default_collate and transform is None
    if expand_on_gpu:
        collate = SparseCollate("matrix", dtype=request.dtype)

    if table is not None and is_default_collate and not (job.has_workers or job.pins_memory):
        batches = _gather(job, table, settings_of(collate).request, pinned=expand_on_gpu)
        batches = batches if transform is None else attempts(transform, batches)
    else:
        batches = _fetch(job, collate)

    if device is not None and sends_to_gpu:
        batches = transfer.overlap(batches, transfer.side_stream(device))
    elif device is not None:
        batches = attempts(lambda batch: transfer.move(batch, device), batches)
    if expand_on_gpu:
        batches = attempts(lambda batch: transfer.expand(batch, request), batches)
    yield from batches


def _gather(job: Pass, table: Table, request: Request, *, pinned: bool) -> Iterator[Any]:
    """Read batches in this process, many at a time where their rows are known ahead."""

    def read(rows: Sequence[int]) -> tuple | list | dict:
        return table.read(as_positions(rows, len(table)), request)

    if job.size is None:
        yield from attempts(read, job.plan)
        return
    for rows in job.plan:
        done = 0
        gpu = table.accelerator
        queue = None if gpu is None else queue_of(gpu)
        try:
            for batch in table.batches(rows, job.size, request, pinned=pinned):
                yield batch
                done += job.size
                if gpu and queue_of(gpu) != queue:  # it would not wait for what was sent ahead
                    break
        except Exception:  # it recurs below, in the one batch that it belongs to
            pass
        if done < len(rows):
            yield from attempts(read, split(rows[done:], job.size))


def _fetch(job: Pass, collate: Callable) -> Iterator[Any]:
    """Let torch fetch and collate each batch, here or in workers."""
    table, indices, size = job.table, job.plan, job.size
    if size is not None and not job.is_batched:
        indices = (row for rows in indices for row in rows.tolist())
    elif size is not None:
        indices = (batch for rows in indices for batch in split(rows, size))
        indices = indices if table is not None else map(np.ndarray.tolist, indices)
    if table is None:
        return job.fetch(job.dataset, indices, collate)
    if isinstance(collate, SparseCollate) and job.has_workers and job.is_batched:
        table.read(np.empty(0, np.int64), settings_of(collate).request)  # compile once, not in each
    is_bare = isinstance(job.dataset, TableDataset)  # `worker_init_fn` may look for the user's own
    return job.fetch(job.dataset if is_bare else TableDataset(table), indices, collate)
