"""One pass over a loader, in the order in which it happens.

`LoaderIterator` counts the batches that `deliver` yields. That takes *runs* of rows from
`runs_of`, reads each run as several batches, transforms them, and moves them to the device.
"""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from jitsparse._data.readers.base import split
from jitsparse._data.table import Table
from jitsparse._data.table_dataset import TableDataset
from jitsparse._loader import prefetching, transfer
from jitsparse._loader.collate import SparseCollate, settings_of, without_device
from jitsparse._loader.failures import BAD_DATA, Failure, attempts, with_its_failure
from jitsparse._loader.order import ROWS_AT_ONCE, Order, Rows
from jitsparse._loader.progress import Position, Progress
from jitsparse._ops.rows import BatchFormat
from jitsparse._runtime.arguments import as_positions, ceil_div
from jitsparse._runtime.cuda import queue_of
from jitsparse._runtime.tracing import uncompiled

RUN_BYTES = 12 << 20  # of the dataset, in the batches of one run
RUN_ROWS_ON_A_GPU = 1 << 22  # where each run costs an upload

_END = object()  # follows the last batch


@dataclass(frozen=True)
class Pass:
    """All that a pass needs to know. Only its position changes."""

    dataset: Any
    table: Table | None  # what the dataset comes down to, unless the user's code makes its samples
    #: The rows that remain: runs of whole batches of `size`, or without one, each batch's indices.
    rows: Iterator[Any]
    size: int | None
    is_batched: bool
    collate: Callable
    device: torch.device | None
    #: Has torch's own `DataLoader` read a dataset at some indices, with a collate function.
    fetch: Callable[[Position, Any, Iterator, Callable], Iterator]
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
            self._batches = deliver(self._pass)
        return self._batches

    def close(self) -> None:
        """End the pass, and release its workers."""
        if self._batches is not None:
            self._batches.close()


def runs_of(
    rows: Rows, breaks: Sequence[int], size: int, table: Table | None, order: Order
) -> Iterator[np.ndarray]:
    """Yield the rows from the first of `breaks` to the last, several batches of `size` at a time.

    A batch is short only where it ends at a break.
    """
    step = size * max(_rows_in_a_run(table) // size, 1)
    bounds = (
        (first, min(first + step, stop))
        for start, stop in itertools.pairwise(breaks)
        for first in range(start, stop, step)
    )
    if table is None or not (table.is_mapped and prefetching.pays(table, order)):
        return (rows(first, last) for first, last in bounds)
    # A window's blocks are prefetched together, so that the disk reads each in one piece.
    window = order.window or 1
    unit = window * ceil_div(step, window)
    units = range(breaks[0] - breaks[0] % window, breaks[-1], unit)
    return prefetching.prefetched_runs(rows, bounds, table, units, breaks[0])


def _rows_in_a_run(table: Table | None) -> int:
    if table is not None and table.accelerator is not None:
        return RUN_ROWS_ON_A_GPU
    fields = () if table is None else table.fields.values()
    row_bytes = sum(field.reader.mean_bytes for field in fields)
    return min(RUN_BYTES // max(row_bytes, 1), ROWS_AT_ONCE)


def deliver(job: Pass) -> Generator:
    """Yield the batches of a pass, or a `Failure` in the place of each that raises."""
    table, collate, device = job.table, job.collate, job.device
    if isinstance(collate, SparseCollate) and device is not None:
        collate = without_device(collate)  # a forked worker cannot use CUDA
    is_default_collate = table is not None and type(collate) is SparseCollate
    batch_format, transform, _ = settings_of(collate)
    is_resident = table is not None and table.accelerator is not None
    sends_to_gpu = device is not None and device.type == "cuda" and not is_resident
    # With no transform to run on the host, a batch crosses as CSR and takes its layout on the GPU.
    expand_on_gpu = sends_to_gpu and is_default_collate and transform is None
    if expand_on_gpu:
        collate = SparseCollate("matrix", dtype=batch_format.dtype)

    if table is not None and is_default_collate and not (job.has_workers or job.pins_memory):
        batches = _read_here(job, table, settings_of(collate).batch_format, pinned=expand_on_gpu)
        batches = batches if transform is None else attempts(transform, batches)
    else:
        batches = _read_through_torch(job, collate)

    if device is not None and sends_to_gpu:
        batches = transfer.overlap(batches, transfer.side_stream(device))
    elif device is not None:
        batches = attempts(lambda batch: transfer.move(batch, device), batches)
    if expand_on_gpu:
        batches = attempts(lambda batch: transfer.expand(batch, batch_format), batches)
    yield from batches


def _read_here(job: Pass, table: Table, batch_format: BatchFormat, *, pinned: bool) -> Iterator:
    """Read batches in this process: a run at a time, if their rows are known ahead."""

    def read_batch(rows: Sequence[int]) -> tuple | list | dict:
        return table.read(as_positions(rows, len(table)), batch_format)

    if job.size is None:
        yield from attempts(read_batch, job.rows)
        return
    gpu = table.accelerator
    for run in job.rows:
        done = 0
        queue = None if gpu is None else queue_of(gpu)
        try:
            for batch in table.batches(run, job.size, batch_format, pinned=pinned):
                yield batch
                done += job.size
                if gpu and queue_of(gpu) != queue:  # it would not wait for what was sent ahead
                    break
        except BAD_DATA as error:
            yield from with_its_failure(error, attempts(read_batch, split(run[done:], job.size)))
        else:
            if done < len(run):
                yield from attempts(read_batch, split(run[done:], job.size))


def _read_through_torch(job: Pass, collate: Callable) -> Iterator[Any]:
    """Let torch fetch and collate each batch, here or in workers."""
    table, indices, size = job.table, job.rows, job.size
    if size is not None and not job.is_batched:
        indices = (row for rows in indices for row in rows.tolist())
    elif size is not None:
        indices = (batch for rows in indices for batch in split(rows, size))
        indices = indices if table is not None else map(np.ndarray.tolist, indices)
    if table is None:
        return job.fetch(job.position, job.dataset, indices, collate)
    if isinstance(collate, SparseCollate) and job.has_workers and job.is_batched:
        no_rows = np.empty(0, np.int64)
        table.read(no_rows, settings_of(collate).batch_format)  # compile here, not in each worker
    is_bare = isinstance(job.dataset, TableDataset)  # `worker_init_fn` may look for the user's own
    return job.fetch(
        job.position, job.dataset if is_bare else TableDataset(table), indices, collate
    )
