"""Mapped files, and the tensors that lie in them.

A tensor is traced to its file by its address, so it is known as mapped wherever the user puts it.
"""

import bisect
import ctypes
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._compat.torch_private import count_writes
from jitsparse._runtime.dtypes import as_signed
from jitsparse._runtime.interop import as_tensor, from_numpy
from jitsparse._runtime.verifying import Checks, Verifier

PIECE = 4 << 20  # bytes of a file that are compared at a time

# Without this flag, Linux refuses a copy-on-write map that is larger than RAM.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

_files: weakref.WeakValueDictionary[int, "MappedFile"] = weakref.WeakValueDictionary()
_addresses: list[int] = []  # the keys that `_files` has had, ascending


class MappedFile:
    """A whole file in the address space. `np.asarray` views it, and it pickles as its path.

    The map is copy-on-write, so that a write into one of its tensors neither kills the process nor
    changes the file. A system that will not overcommit memory for that gets a read-only map.
    """

    def __init__(self, path: Path, memory: "_Map", verifier: Verifier | None) -> None:
        self.path = path
        self.verifier = verifier  # None for a temporary file of our own
        self._map = memory
        self.address, self.size, self.writable = memory.address, memory.size, memory.writable
        self.__array_interface__ = memory.__array_interface__
        #: The ranges that the user has been handed, and so may have written into.
        self.exposed: set[tuple[int, int]] = set()
        #: A second map, which nobody writes to. None if this is that map, or needs none.
        self.stored: MappedFile | None = None

        first_stale = bisect.bisect_left(_addresses, self.address)
        last_stale = bisect.bisect_left(_addresses, self.address + self.size)
        _addresses[first_stale:last_stale] = [self.address]
        _files[self.address] = self

    @classmethod
    def of(cls, file: IO[bytes], checks: Checks | None = None) -> "MappedFile":
        """Map an open file, whose `checks` are verified as it is read."""
        status = os.fstat(file.fileno())
        path = Path(file.name).resolve()
        try:
            memory = _Map(file, status.st_size, writable=True)
        except OSError:
            memory = _Map(file, status.st_size, writable=False)
        if checks is None:
            return cls(path, memory, None)
        stored = _Map(file, status.st_size, writable=False)
        verifier = Verifier(path, status, np.asarray(stored), checks)
        mapped = cls(path, memory, verifier)
        mapped.stored = cls(path, stored, verifier)
        return mapped

    def range_of(self, tensor: Tensor) -> tuple[int, int]:
        """Return the offsets at which a tensor that lies in this file begins and ends."""
        start = tensor.data_ptr() - self.address
        return start, start + tensor.nbytes

    def still_holds(self, tensor: Tensor) -> bool:
        """Tell whether a tensor here is as it was stored. torch counts no writes through NumPy."""
        if count_writes(tensor) != 0 or not tensor.is_contiguous() or tensor.requires_grad:
            return False
        start, stop = self.range_of(tensor)
        if not any(first < stop and start < last for first, last in self.exposed):
            return True
        verify(tensor)
        ours, stored = (_pieces(np.asarray(file)[start:stop]) for file in (self, self.stored))
        return all(map(np.array_equal, ours, stored))


class _Map:
    """One private map of a whole file. `np.asarray` views it as bytes."""

    def __init__(self, file: IO[bytes], size: int, *, writable: bool) -> None:
        self.size = size
        self.writable = writable
        if os.name == "posix":
            self.address = self._map_without_descriptor(file, size)
        else:
            self._array = np.memmap(file, np.uint8, "c" if writable else "r")
            self.address = self._array.ctypes.data
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, not writable),
        }

    def _map_without_descriptor(self, file: IO[bytes], size: int) -> int:
        """Call the system's `mmap`. Each of Python's own maps would keep a file open."""
        libc = _libc()
        length = ctypes.c_size_t(size)
        access = mmap.PROT_READ | mmap.PROT_WRITE if self.writable else mmap.PROT_READ
        flags = mmap.MAP_PRIVATE | _NO_RESERVE
        address = libc.mmap(None, length, access, flags, file.fileno(), ctypes.c_int64(0))
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, libc.munmap, ctypes.c_void_p(address), length).atexit = False
        return address


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    return libc


def _pieces(data: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(data), PIECE):
        yield data[start : start + PIECE]


def file_of(tensor: Tensor) -> MappedFile | None:
    """Return the file in which a dense tensor lies, if there is one."""
    address = tensor.data_ptr()
    after = bisect.bisect_right(_addresses, address)
    file = _files.get(_addresses[after - 1]) if after else None
    return file if file is not None and address < file.address + file.size else None


def verify(*tensors: Tensor) -> None:
    """Raise if any of some tensors lies in a file that has changed, or is damaged there."""
    for tensor in tensors:
        file = file_of(tensor)
        if file is not None and file.verifier is not None:
            file.verifier.verify(*file.range_of(tensor))


def release_pages(data: np.ndarray) -> None:
    """Stop counting mapped bytes, which nobody has written to, as this process's memory."""
    first = data.ctypes.data + -data.ctypes.data % mmap.PAGESIZE
    n_pages = (data.ctypes.data + data.nbytes - first) // mmap.PAGESIZE
    if sys.platform != "win32" and n_pages > 0:
        length = ctypes.c_size_t(n_pages * mmap.PAGESIZE)
        _libc().madvise(ctypes.c_void_p(first), length, mmap.MADV_DONTNEED)


class Region(NamedTuple):
    """Where a contiguous tensor lies in a file."""

    file: MappedFile
    offset: int
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def expose(item: Any) -> Any:
    """Return `item` for the user. If it is mapped, verify it, and note that it may be written."""
    if torch.compiler.is_compiling():
        return item
    tensor = from_numpy(item) if type(item) is np.ndarray else item
    if type(tensor) is Tensor and (file := file_of(tensor)) is not None:
        verify(tensor)
        file.exposed.add(file.range_of(tensor))
    return item


def snapshot(tensor: Tensor) -> Tensor:
    """Return a tensor's elements where no later write reaches them: in its file, or in a copy."""
    region = _region_of(tensor)
    if region is None:
        verify(tensor)
        return tensor.detach().clone()
    return unpack(region._replace(file=region.file.stored or region.file))


def _region_of(tensor: Tensor) -> Region | None:
    """Return where a file holds a tensor's elements, if one does."""
    file = file_of(tensor) if tensor.numel() else None
    if file is None or not file.still_holds(tensor):
        return None
    offset, _ = file.range_of(tensor)
    return Region(file, offset, tensor.nbytes, tensor.dtype, tuple(tensor.shape))


def pack(item: Any) -> Any:
    """Return what to pickle for `item`: a `Region` if it is a tensor that its file still holds."""
    if type(item) is not Tensor:
        return item
    return _region_of(item) or pack_values(item)


def pack_values(tensor: Tensor) -> Any:
    """Return what to pickle for a tensor that travels as its elements."""
    verify(tensor)
    signed = as_signed(tensor)  # torch cannot unpickle its own wide unsigned tensors
    return tensor if signed is tensor else (signed, tensor.dtype)


def unpack(item: Any) -> Any:
    """Undo `pack`."""
    if isinstance(item, Region):
        raw = np.asarray(item.file)[item.offset : item.offset + item.nbytes]
        with torch.inference_mode(False):  # so that writes are counted
            return as_tensor(raw, "a mapped array").view(item.dtype).view(item.shape)
    if isinstance(item, tuple):
        signed, dtype = item
        return signed.view(dtype)
    return item
