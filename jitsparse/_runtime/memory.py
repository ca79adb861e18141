"""Allocating results."""

import collections
import contextlib
import functools
import math
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from jitsparse._runtime.cuda import CPU
from jitsparse._runtime.interop import DTYPES, SIGNED, to_torch

T = TypeVar("T")

#: Memory for a kernel to fill.
Block = np.ndarray | torch.Tensor

LINE, HUGE_PAGE = 64, 2 << 20  # bytes
#: From this size on, `malloc` takes new pages from the system, so zeros come at no extra cost.
FRESH = 32 << 20
#: Between this size and `FRESH`, `malloc` often returns pages to the system only to ask for them
#: again in the next step. So such blocks are pooled, up to `POOL_BYTES` of idle ones.
POOLED, POOL_BYTES = 1 << 20, 64 << 20

_pool: dict[int, np.ndarray] = {}  # by id, oldest first; each use of it is one atomic step
_spares: weakref.WeakValueDictionary = weakref.WeakValueDictionary()


class AllocationError(MemoryError, RuntimeError):
    """A result does not fit in memory. Python says `MemoryError` and torch `RuntimeError`."""


@functools.cache
def host_capacity() -> int:
    """Return the bytes that this process could at most fill: RAM, or its container's limit."""
    if not hasattr(os, "sysconf"):
        return sys.maxsize
    capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    if os.access(limit, os.R_OK) and (text := limit.read_text().strip()).isdigit():
        return min(capacity, int(text))
    return capacity


def empty(shape: tuple[int, ...], dtype: torch.dtype, advice: str = "") -> np.ndarray:
    """Allocate on the host. A result of `FRESH` bytes or more holds zeros.

    NumPy asks for huge pages, which fill several times faster than torch's small ones.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < FRESH:
        return np.empty(shape, DTYPES[dtype]) if size < POOLED else _pooled(size, shape, dtype)

    def allocate() -> np.ndarray:
        padded = np.zeros(size + 2 * HUGE_PAGE, np.uint8)  # so that both ends lie in huge pages
        return _aligned(padded, HUGE_PAGE, shape, dtype)

    return _allocate(allocate, shape, dtype, host_capacity(), advice)


def cache_aligned(shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    """Allocate from the start of a cache line, so that threads and vectors straddle none."""
    size = math.prod(shape) * dtype.itemsize
    return _aligned(empty((size + LINE,), torch.uint8), LINE, shape, dtype)


def _aligned(
    block: np.ndarray, alignment: int, shape: tuple[int, ...], dtype: torch.dtype
) -> np.ndarray:
    return np.ndarray(shape, DTYPES[dtype], block.data, -block.ctypes.data % alignment)


def recycled(
    shape: tuple[int, ...], dtype: torch.dtype, advice: str = ""
) -> tuple[np.ndarray, bool]:
    """Do `empty` for one of a series of results, and tell whether it holds zeros.

    New pages cost more than a batch's own work, so a large result takes over the memory of one that
    the caller has dropped. That memory is kept only while another result is alive.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < FRESH:
        return empty(shape, dtype), False
    spares = _spares.setdefault(dtype, collections.deque(maxlen=1))
    block: Any = b""
    with contextlib.suppress(IndexError):
        block = spares.pop()
    if fresh := not size <= len(block) <= 2 * size:
        block = empty((size,), torch.uint8, advice)
    return _Lease(block, spares.append).view(shape, dtype), fresh


def _pooled(size: int, shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    for key, block in reversed(_pool.copy().items()):  # the newest may still be in the cache
        if size <= len(block) <= size + size // 4 and _pool.pop(key, None) is not None:
            break
    else:
        room = size + size // 16  # the next batch may be a little larger
        block = _aligned(np.empty(room + LINE, np.uint8), LINE, (room,), torch.uint8)
    return _Lease(block, _keep).view(shape, dtype)


def _keep(block: np.ndarray, pool: dict[int, np.ndarray] = _pool, most: int = POOL_BYTES) -> None:
    """Pool a block. The defaults outlast this module's names when the interpreter exits."""
    pool[id(block)] = block
    for key, idle in reversed(pool.copy().items()):
        if (most := most - len(idle)) < 0:
            pool.pop(key, None)


class _Lease:
    """The owner of every view of a block. It hands the block back when the last one has gone."""

    def __init__(self, block: np.ndarray, give_back: Callable[[np.ndarray], None]) -> None:
        self.block, self.give_back = block, give_back
        self.__array_interface__ = block.__array_interface__

    def view(self, shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
        return np.ndarray(shape, DTYPES[dtype], np.asarray(self))

    def __del__(self) -> None:
        self.give_back(self.block)


class Allocator(NamedTuple):
    """Where the memory of batches comes from: NumPy, torch's page-locked pool, or a GPU."""

    device: torch.device
    pinned: bool = False

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, advice: str = "") -> Block:
        if self.device != CPU:
            return empty_on(self.device, shape, dtype, advice)
        if self.pinned:
            return torch.empty(shape, dtype=dtype, device=CPU, pin_memory=True)
        return empty(shape, dtype, advice)

    def recycled(
        self, shape: tuple[int, ...], dtype: torch.dtype, advice: str = ""
    ) -> tuple[Block, bool]:
        """Allocate one of a series of results, and tell whether it holds zeros."""
        if self == (CPU, False):
            return recycled(shape, dtype, advice)
        return self.empty(shape, dtype, advice), False


def writable(block: Block) -> np.ndarray:
    """Return a block on the host as an array for a kernel to fill."""
    if isinstance(block, np.ndarray):
        return block
    return block.view(SIGNED[block.itemsize]).numpy().view(DTYPES[block.dtype])


def as_result(block: Block) -> torch.Tensor:
    """Return a block, or a slice of one, as a tensor."""
    return to_torch(block) if isinstance(block, np.ndarray) else block


def empty_on(
    device: torch.device, shape: tuple[int, ...], dtype: torch.dtype, advice: str = ""
) -> torch.Tensor:
    """Allocate from torch's pool for `device`."""
    allocate = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    return _allocate(allocate, shape, dtype, sys.maxsize, advice)


def _allocate(
    allocate: Callable[[], T], shape: tuple[int, ...], dtype: torch.dtype, limit: int, advice: str
) -> T:
    size, cause = math.prod(shape) * dtype.itemsize, None
    if size <= limit:  # an overcommitting system grants more, then kills the process that fills it
        try:
            return allocate()
        except (MemoryError, torch.OutOfMemoryError) as error:
            cause = error
    raise AllocationError(
        f"cannot allocate a result of {size / 2**30:,.1f} GiB ({size:,} bytes). {advice}".strip()
    ) from cause
