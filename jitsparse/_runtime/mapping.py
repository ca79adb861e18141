"""Mapped files, and the tensors that lie in them.

A tensor is traced to its file by its address, so it is known as mapped wherever the user puts it.
"""

import bisect
import ctypes
import mmap
import os
import sys
import weakref
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._runtime.interop import as_tensor
from jitsparse._runtime.torch_internals import count_writes

# Without this flag, Linux refuses a copy-on-write map that is larger than RAM.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

_files: weakref.WeakValueDictionary[int, "MappedFile"] = weakref.WeakValueDictionary()
_addresses: list[int] = []  # the keys that `_files` has had, ascending


class MappedFile:
    """A whole file in the address space. `np.asarray` views it, and it pickles as its path.

    The map is copy-on-write, so that a write into one of its tensors neither kills the process nor
    changes the file. A system that will not overcommit memory for that gets a read-only map.
    """

    def __init__(self, file: IO[bytes]) -> None:
        status = os.fstat(file.fileno())
        self.path, self.size, self.stamp = Path(file.name).resolve(), status.st_size, stamp(status)
        try:
            self.address, self.writable = self._map(file, writable=True), True
        except OSError:
            self.address, self.writable = self._map(file, writable=False), False
        self.__array_interface__ = {
            "version": 3,
            "shape": (self.size,),
            "typestr": "|u1",
            "data": (self.address, not self.writable),
        }
        self.exposed: set[tuple[int, int]] = set()  # the ranges that the user has been handed
        ends = self.address, self.address + self.size
        _addresses[slice(*(bisect.bisect_left(_addresses, end) for end in ends))] = [self.address]
        _files[self.address] = self

    def _map(self, file: IO[bytes], writable: bool) -> int:
        if os.name != "posix":
            self._array = np.memmap(file, np.uint8, "c" if writable else "r")
            return self._array.ctypes.data
        # Python's own maps each hold a descriptor, which caps the number of open files.
        libc, size = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(self.size)
        libc.mmap.restype = ctypes.c_ssize_t
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE * writable, mmap.MAP_PRIVATE | _NO_RESERVE
        address = libc.mmap(None, size, access, flags, file.fileno(), ctypes.c_int64(0))
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, libc.munmap, ctypes.c_void_p(address), size).atexit = False
        return address

    def still_holds(self, start: int, stop: int) -> bool:
        """Tell whether some bytes are the file's. torch counts no writes through NumPy."""
        if not any(first < stop and start < last for first, last in self.exposed):
            return True
        if not self.path.exists() or stamp(self.path.stat()) != self.stamp:
            return False
        with open(self.path, "rb") as file:
            file.seek(start)
            pieces = np.array_split(np.asarray(self)[start:stop], (stop - start >> 22) + 1)
            return all(file.read(len(piece)) == piece.tobytes() for piece in pieces)

    def __reduce__(self) -> tuple:
        return _map_again, (self.path, self.stamp)


def stamp(status: os.stat_result) -> tuple[int, int]:
    """Return what shows whether a file is still the same."""
    return status.st_size, status.st_mtime_ns


def check_unchanged(path: Path, known: tuple[int, int]) -> None:
    """Raise if a file no longer has the `known` stamp."""
    if stamp(path.stat()) != known:
        raise ValueError(f"cannot read {path}: the file has changed since it was loaded")


def _map_again(path: Path, known: tuple[int, int]) -> MappedFile:
    with open(path, "rb") as file:
        check_unchanged(path, known)
        return MappedFile(file)


def file_of(tensor: Tensor) -> MappedFile | None:
    """Return the file in which a dense tensor lies, if there is one."""
    address = tensor.data_ptr()
    after = bisect.bisect_right(_addresses, address)
    file = _files.get(_addresses[after - 1]) if after else None
    return file if file is not None and address < file.address + file.size else None


class Region(NamedTuple):
    """Where a contiguous tensor lies in a file."""

    file: MappedFile
    offset: int
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def expose(item: Any) -> Any:
    """Return `item`, having noted that the user may now write into it, if it is mapped."""
    is_plain = type(item) is Tensor and not torch.compiler.is_compiling()
    if is_plain and (file := file_of(item)) is not None:
        start = item.data_ptr() - file.address
        file.exposed.add((start, start + item.nbytes))
    return item


def pack(item: Any) -> Any:
    """Return the `Region` of a tensor that still holds what its file does, or else `item`."""
    if type(item) is not Tensor or not item.numel() or (file := file_of(item)) is None:
        return item
    offset, untouched = item.data_ptr() - file.address, count_writes(item) == 0
    plain = untouched and item.is_contiguous() and not item.requires_grad
    if not (plain and file.still_holds(offset, offset + item.nbytes)):
        return item
    return Region(file, offset, item.nbytes, item.dtype, tuple(item.shape))


def unpack(item: Any) -> Any:
    """Return the tensor that a `Region` stands for, or else `item`."""
    if not isinstance(item, Region):
        return item
    raw = np.asarray(item.file)[item.offset : item.offset + item.nbytes]
    return as_tensor(raw, "a mapped array").view(item.dtype).view(item.shape)
