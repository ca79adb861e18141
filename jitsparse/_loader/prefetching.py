"""Having the disk read the coming rows of a mapped file while the current ones are in use."""

import collections
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from jitsparse._data.table import Table
from jitsparse._loader.order import Order, Rows
from jitsparse._runtime import readahead

AHEAD = 2  # runs, or windows, that are prefetched before they are needed


def pays(table: Table, order: Order) -> bool:
    """A file that is read from start to end is best left to the system's own read-ahead."""
    return order.is_random or any(field.rows is not None for field in table.fields.values())


def prefetched_runs(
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
