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

STRETCH_BYTES = 12 << 20  # of the dataset, in the batches that are planned at a time
RESIDENT_ROWS = 1 << 22  # the same on a GPU, where each stretch costs an upload
AHEAD = 2  # stretches, or windows, that are prefetched before they are needed


def stretches(
    rows: Rows, breaks: Sequence[int], size: int, table: Table | None, order: Order
) -> Iterator[np.ndarray]:
    """Yield the rows from the first of `breaks` to the last, several batches of `size` at a time.

    A batch is short only where it ends at a break.
    """
    row_bytes = 0 if table is None else sum(f.parts.mean_bytes for f in table.fields.values())
    resident = table is not None and table.accelerator is not None
    most = RESIDENT_ROWS if resident else min(STRETCH_BYTES // max(row_bytes, 1), CHUNK)
    step = size * max(most // size, 1)
    start, stop = breaks[0], breaks[-1]
    bounds = (
        (first, min(first + step, end))
        for begin, end in itertools.pairwise(breaks)
        for first in range(begin, end, step)
    )
    # A file that is read from start to end is best left to the system's own read-ahead.
    selects = table is not None and any(f.rows is not None for f in table.fields.values())
    if table is None or not table.is_mapped or not (order.is_random or selects):
        yield from itertools.starmap(rows, bounds)
        return
    # A window's blocks are prefetched together, so that the disk reads each in one piece.
    window = order.window
    unit = step if window is None else window * -(-step // window)
    origin = start if window is None else start - start % window
    units = iter(range(origin, stop, unit))
    pending = collections.deque[tuple[int, Future]]()
    # Prefetching blocks while the disk's queue is full, so it has a thread of its own.
    with ThreadPoolExecutor(1, "jitsparse-readahead") as thread:
        try:
            prefetched = origin
            for first, last in bounds:
                while prefetched < min(last + AHEAD * unit, stop):
                    begin = next(units)
                    prefetched = min(begin + unit, stop)
                    upcoming = rows(max(begin, start), prefetched)
                    if readahead.is_needed(table.extents, upcoming):
                        future = thread.submit(readahead.prefetch, table.extents(upcoming))
                        pending.append((begin, future))
                while pending and pending[0][0] < last:  # an early fault would read far too much
                    pending.popleft()[1].result()
                yield rows(first, last)
        finally:
            thread.shutdown(cancel_futures=True)


def sampled(indices: Iterable, sampler: Any, position: Position) -> Iterator[Any]:
    """Start the user's sampler, and return the indices of the batches from `position` on.

    Each is asked for only when it is due, since a sampler may depend on the steps before.
    """
    batches = (batch for batch in indices)  # some restart on a second `iter`
    first = list(itertools.islice(batches, 1))
    if first and not isinstance(sampler, DistributedSampler):  # one state serves all ranks
        position.check_order(zlib.crc32(repr(np.asarray(first[0]).tolist()).encode()))
    return itertools.islice(itertools.chain(first, batches), position.done, None)
