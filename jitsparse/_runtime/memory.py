"""Allocating results.

New pages cost more than most kernels' own work, so a large result takes over the memory of one that
the caller has dropped.
"""

import _thread
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from jitsparse._runtime.backends import CPU
from jitsparse._runtime.dtypes import DTYPES, SIGNED
from jitsparse._runtime.interop import to_torch

T = TypeVar("T")

#: Memory for a kernel to fill.
Block = np.ndarray | torch.Tensor

LINE = 64  # bytes of a cache line
HUGE_PAGE = 2 << 20  # bytes
#: Up to this size, an array that is read at random stays in the caches, and needs no prefetching.
CACHED = 4 << 20
#: From this size on, a block outgrows the caches, and `malloc` takes new, zeroed pages for it.
LARGE = 32 << 20
#: Smaller blocks are left to `malloc`, which keeps their pages by itself.
RECYCLED = 128 << 10
#: Below this size, torch allocates a tensor in less time than a lease saves.
RECYCLED_TENSOR = 4 << 20
#: Finding the start of a cache line takes longer than it saves in a smaller block.
UNALIGNED = 16 << 10
#: The most that is kept of dropped blocks, beyond as many bytes as are in use.
IDLE_BYTES, IDLE_BLOCKS = 128 << 20, 32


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
    """Allocate on the host. `advice` ends the error for a result that does not fit."""
    if math.prod(shape) * dtype.itemsize < RECYCLED:
        return np.empty(shape, DTYPES[dtype])
    array, _ = recycled(shape, dtype, advice)
    return array


def new_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Allocate a result on the host that only kernels fill. It begins on a cache line."""
    if math.prod(shape) * dtype.itemsize < RECYCLED_TENSOR:
        return torch.empty(*shape, dtype=dtype, device=CPU)
    return to_torch(empty(shape, dtype))


def recycled(
    shape: tuple[int, ...], dtype: torch.dtype, advice: str = ""
) -> tuple[np.ndarray, bool]:
    """Allocate on the host, and tell whether the memory is known to hold zeros."""
    size = math.prod(shape) * dtype.itemsize
    if size < RECYCLED:
        return np.empty(shape, DTYPES[dtype]), False
    block = pool.take(size)
    holds_zeros = block is None and size >= LARGE
    if block is None:
        block = zeros((size,), torch.uint8, advice) if holds_zeros else _new_block(size)
    leased = np.asarray(_Lease(block, pool))
    return np.ndarray(shape, DTYPES[dtype], leased), holds_zeros


def _new_block(size: int) -> np.ndarray:
    room = size + size // 16  # the next batch may be a little larger
    return _aligned(np.empty(room + LINE, np.uint8), LINE, (room,), torch.uint8)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, advice: str = "") -> np.ndarray:
    """Allocate new memory in huge pages, which fill several times faster than torch's."""
    size = math.prod(shape) * dtype.itemsize

    def allocate() -> np.ndarray:
        padded = np.zeros(size + 2 * HUGE_PAGE, np.uint8)  # so that both ends lie in huge pages
        return _aligned(padded, HUGE_PAGE, shape, dtype)

    return _allocate(allocate, shape, dtype, host_capacity(), advice)


def cache_aligned(shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    """Allocate from the start of a cache line, so that threads and vectors straddle none."""
    size = math.prod(shape) * dtype.itemsize
    if not UNALIGNED <= size < RECYCLED:  # the pool's blocks are aligned
        return empty(shape, dtype)
    return _aligned(empty((size + LINE,), torch.uint8), LINE, shape, dtype)


def _aligned(
    block: np.ndarray, alignment: int, shape: tuple[int, ...], dtype: torch.dtype
) -> np.ndarray:
    """Return an array that begins at the first aligned address within a block of bytes."""
    offset = -block.ctypes.data % alignment
    return np.ndarray(shape, DTYPES[dtype], block.data, offset)


class _Pool:
    """Dropped blocks, oldest first.

    A block can come back on any thread, and in the middle of any of these methods. So there is no
    lock, and each change to a dict is one atomic step.
    """

    def __init__(self) -> None:
        self.idle: dict[int, np.ndarray] = {}  # by the block's id
        self.lent: dict[int, int] = {}  # by the block's id, its size
        # A block may come back while the interpreter exits, when the module's names are gone.
        self.most_bytes = IDLE_BYTES
        self.most_blocks = IDLE_BLOCKS

    def take(self, size: int) -> np.ndarray | None:
        """Return an idle block that fits `size` closely, or make room for a new one."""
        newest_first = reversed(self.idle.copy().values())  # the newest may still be in the cache
        fitting = [block for block in newest_first if size <= len(block) <= size + size // 4]
        for block in sorted(fitting, key=len):
            if self.idle.pop(id(block), None) is not None:
                return block
        self.trim(self.most_bytes)
        return None

    def lend(self, block: np.ndarray) -> Iterator[None]:
        """Count a block as lent, until this generator is dropped.

        Python discards a Ctrl-C that arrives in a finaliser, so it is caught and sent again.
        `__del__` could not do that, since one can arrive before its first line.
        """
        self.lent[id(block)] = len(block)
        try:
            try:
                yield
            finally:
                del self.lent[id(block)]
                self.give_back(block)
        except KeyboardInterrupt:
            _thread.start_new_thread(_thread.interrupt_main, ())

    def give_back(self, block: np.ndarray) -> None:
        """Keep a block that was dropped, and free older ones if too much is kept."""
        self.idle[id(block)] = block
        idle_bytes = sum(map(len, self.idle.copy().values()))
        if idle_bytes > self.most_bytes:
            lent_bytes = sum(self.lent.copy().values())
            self.trim(self.most_bytes + lent_bytes)
        elif len(self.idle) > self.most_blocks:
            self.trim(self.most_bytes)

    def trim(self, room: int) -> None:
        """Free all idle blocks but the newest that fit into `room` bytes."""
        for age, (key, block) in enumerate(reversed(self.idle.copy().items())):
            if len(block) > room or age >= self.most_blocks:
                self.idle.pop(key, None)
            else:
                room -= len(block)


pool = _Pool()


class _Lease:
    """The owner of every view of a block. It hands the block back when the last one has gone."""

    def __init__(self, block: np.ndarray, pool: _Pool) -> None:
        self.__array_interface__ = block.__array_interface__
        self.loan = pool.lend(block)
        next(self.loan)


class Allocator(NamedTuple):
    """Where the memory of batches comes from: NumPy, torch's page-locked pool, or a GPU."""

    device: torch.device
    pinned: bool = False

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, advice: str = "") -> Block:
        """Allocate. `advice` ends the error for a result that does not fit."""
        if self.device != CPU:
            return empty_on(self.device, shape, dtype, advice)
        if self.pinned:
            return torch.empty(shape, dtype=dtype, device=CPU, pin_memory=True)
        return empty(shape, dtype, advice)

    def recycled(
        self, shape: tuple[int, ...], dtype: torch.dtype, advice: str = ""
    ) -> tuple[Block, bool]:
        """Allocate, and tell whether the memory is known to hold zeros."""
        if self.device == CPU and not self.pinned:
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
    """Call `allocate`, or raise `AllocationError` if that fails or would pass `limit` bytes."""
    size = math.prod(shape) * dtype.itemsize
    cause = None
    if size <= limit:  # an overcommitting system grants more, then kills the process that fills it
        try:
            return allocate()
        except (MemoryError, torch.OutOfMemoryError) as error:
            cause = error
    raise AllocationError(
        f"cannot allocate a result of {size / 2**30:,.1f} GiB ({size:,} bytes). {advice}".strip()
    ) from cause
