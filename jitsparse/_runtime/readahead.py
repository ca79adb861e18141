"""Telling the system which bytes of mapped files are about to be read.

Left alone, each page fault reads hundreds of kilobytes around it and waits for them. Prefetched
ranges are read exactly, many at a time. A prefetch costs a system call even if its bytes are
cached, which is more than copying a row, so `is_needed` first looks for signs of disk reads.
"""

import mmap
import sys
from collections.abc import Callable

import numpy as np
from numba import types

from jitsparse._runtime.cpu import In, kernel

#: Returns the address ranges that hold some rows, as pairs of a start and a stop.
Extents = Callable[[np.ndarray], np.ndarray]

AVAILABLE = hasattr(mmap, "MADV_WILLNEED")
LONGEST = 512 << 10  # bytes in one call: Linux ignores what exceeds the disk's largest request
SAMPLE = 8  # rows
PATIENCE = 4  # checks that must find the disk idle before prefetching stops

_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))

_reads = -1  # the process's disk reads at the last check
_idle = PATIENCE  # the checks since one found new reads


def prefetch(extents: np.ndarray) -> None:
    """Start reading the address ranges in the rows of `extents`. It releases the GIL."""
    _prefetch(extents[np.argsort(extents[:, 0])], mmap.PAGESIZE, mmap.MADV_WILLNEED)


def prefetch_if_needed(extents_of: Extents, rows: np.ndarray) -> None:
    """Prefetch rows that are about to be read, so that the disk fetches them all at once."""
    if is_needed(extents_of, rows):
        prefetch(extents_of(rows))


def is_needed(extents_of: Extents, rows: np.ndarray) -> bool:
    """Prefetch a few of `rows`, and tell whether this process has lately read from a disk."""
    global _reads, _idle
    if not AVAILABLE:
        return False
    if _reads < 0:
        _reads = _count_reads()
    if _idle < PATIENCE or _idle % PATIENCE == 0:  # in between, a page fault still shows
        step = max(len(rows) // SAMPLE, 1)
        prefetch(extents_of(rows[::step].copy()))
    reads = _count_reads()
    _idle = _idle + 1 if reads == _reads else 0
    _reads = reads
    return _idle < PATIENCE


def _count_reads() -> int:
    assert sys.platform != "win32"
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


@kernel
def _prefetch(extents: In, page_size: int, advice: int) -> None:
    """Call `madvise` for ascending pairs of a start and a stop, joining those whose pages touch."""
    page_mask = -page_size
    i = 0
    while i < len(extents):
        start = extents[i, 0] & page_mask
        stop = extents[i, 0]
        while i < len(extents) and (extents[i, 0] & page_mask) < stop + page_size:
            stop = max(stop, extents[i, 1])
            i += 1
        for address in range(start, stop, LONGEST):
            _madvise(address, min(LONGEST, stop - address), advice)
