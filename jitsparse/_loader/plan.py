"""The rows that a pass has yet to read, from the loader's own order or from the user's sampler."""

import collections
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from jitsparse._data.table import Table
from jitsparse._loader.order import CHUNK, Order, Rows
from jitsparse._loader.progress import Position
from jitsparse._runtime import readahead
from jitsparse._runtime.arguments import ceil_div

STRETCH_BYTES = 12 << 20  # of the dataset, in the batches that are planned at a time
RESIDENT_ROWS = 1 << 22  # the same on a GPU, where each stretch costs an upload
AHEAD = 2  # stretches, or windows, that are prefetched before they are needed


def stretches(
    rows: Rows, breaks: Sequence[int], size: int, table: Table | None, order: Order
) -> Iterator[np.ndarray]:
    """Yield the rows from the first of `breaks` to the last, several batches of `size` at a time.

    A batch is short only where it ends at a break.
    """
    step = size * max(_most_rows(table) // size, 1)
    bounds = (
        (first, min(first + step, stop))
        for start, stop in itertools.pairwise(breaks)
        for first in range(start, stop, step)
    )
    if table is None or not _is_worth_prefetching(table, order):
        return (rows(first, last) for first, last in bounds)
    # A window's blocks are prefetched together, so that the disk reads each in one piece.
    window = order.window or 1
    unit = window * ceil_div(step, window)
    units = range(breaks[0] - breaks[0] % window, breaks[-1], unit)
    return _prefetching(rows, bounds, table, units, breaks[0])


def _most_rows(table: Table | None) -> int:
    """Return how many rows are planned at a time."""
    if table is not None and table.accelerator is not None:
        return RESIDENT_ROWS
    fields = () if table is None else table.fields.values()
    row_bytes = sum(field.parts.mean_bytes for field in fields)
    return min(STRETCH_BYTES // max(row_bytes, 1), CHUNK)


def _is_worth_prefetching(table: Table, order: Order) -> bool:
    """A file that is read from start to end is best left to the system's own read-ahead."""
    selects_rows = any(field.rows is not None for field in table.fields.values())
    return table.is_mapped and (order.is_random or selects_rows)


def _prefetching(
    rows: Rows, bounds: Iterable[tuple[int, int]], table: Table, units: range, start: int
) -> Iterator[np.ndarray]:
    """Yield the rows within each of `bounds`, while the disk reads those that come next.

    `units` are the positions at which a prefetch begins. Rows before `start` are not needed.
    """
    pending = collections.deque[tuple[int, Future]]()
    # Prefetching blocks while the disk's queue is full, so it has a thread of its own.
    with ThreadPoolExecutor(1, "jitsparse-readahead") as thread:
        try:
            prefetched = units.start
            for first, last in bounds:
                while prefetched < min(last + AHEAD * units.step, units.stop):
                    unit_start = prefetched
                    prefetched = min(unit_start + units.step, units.stop)
                    upcoming = rows(max(unit_start, start), prefetched)
                    if readahead.is_needed(table.extents, upcoming):
                        future = thread.submit(readahead.prefetch, table.extents(upcoming))
                        pending.append((unit_start, future))
                while pending and pending[0][0] < last:  # an early fault would read far too much
                    _, future = pending.popleft()
                    future.result()
                yield rows(first, last)
        finally:
            thread.shutdown(cancel_futures=True)


def sampled(indices: Iterable, sampler: object, position: Position) -> Iterator[Any]:
    """Start the user's sampler, and return the indices of the batches from `position` on.

    Each is asked for only when it is due, since a sampler may depend on the steps before.
    """
    batches = (batch for batch in indices)  # some restart on a second `iter`
    first = list(itertools.islice(batches, 1))
    if first and not isinstance(sampler, DistributedSampler):  # one state serves all ranks
        first_rows = np.asarray(first[0]).tolist()
        position.check_order(zlib.crc32(repr(first_rows).encode()))
    return itertools.islice(itertools.chain(first, batches), position.done, None)
