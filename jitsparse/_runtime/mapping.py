"""Mapped files, and the tensors that lie in them.

A tensor is traced to its file by its address, so it is known as mapped wherever the user puts it.
"""

import bisect
import ctypes
import mmap
import os
import sys
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._compat.torch_private import count_writes
from jitsparse._runtime.dtypes import as_signed
from jitsparse._runtime.interop import as_tensor

PIECE = 4 << 20  # bytes of a file that are compared or summed at a time

# Without this flag, Linux refuses a copy-on-write map that is larger than RAM.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

_files: weakref.WeakValueDictionary[int, "MappedFile"] = weakref.WeakValueDictionary()
_addresses: list[int] = []  # the keys that `_files` has had, ascending


class Checksum(NamedTuple):
    """The CRC-32 that the bytes of a file from `start` to `stop` should have."""

    name: str  # of the archive's member that lies there
    start: int
    stop: int
    crc: int


class MappedFile:
    """A whole file in the address space. `np.asarray` views it, and it pickles as its path.

    The map is copy-on-write, so that a write into one of its tensors neither kills the process nor
    changes the file. A system that will not overcommit memory for that gets a read-only map.
    """

    def __init__(self, file: IO[bytes], checksums: Iterable[Checksum] = ()) -> None:
        """`checksums` are verified later, when something is about to read all that one covers."""
        status = os.fstat(file.fileno())
        self.path = Path(file.name).resolve()
        self.size = status.st_size
        self.stamp = stamp(status)
        try:
            self._map = _Map(file, self.size, writable=True)
        except OSError:
            self._map = _Map(file, self.size, writable=False)
        self.address, self.writable = self._map.address, self._map.writable
        self.__array_interface__ = self._map.__array_interface__
        #: The ranges that the user has been handed, and so may have written into.
        self.exposed: set[tuple[int, int]] = set()
        self.unverified = set(checksums)
        # A second map shows the bytes as they were stored, even once the path leads elsewhere.
        self._stored = _Map(file, self.size, writable=False) if self.unverified else self._map

        first_stale = bisect.bisect_left(_addresses, self.address)
        last_stale = bisect.bisect_left(_addresses, self.address + self.size)
        _addresses[first_stale:last_stale] = [self.address]
        _files[self.address] = self

    def verify(self, offset: int) -> None:
        """Verify the checksum that covers a byte of the file, unless that has been done."""
        for checksum in list(self.unverified):
            if not checksum.start <= offset < checksum.stop:
                continue
            crc = 0
            for piece in _pieces(np.asarray(self._stored)[checksum.start : checksum.stop]):
                crc = zlib.crc32(piece.data, crc)
            if crc != checksum.crc:
                raise ValueError(f"{self.path} is damaged: {checksum.name} fails its checksum")
            self.unverified.discard(checksum)

    def still_holds(self, start: int, stop: int) -> bool:
        """Tell whether some bytes are the file's. torch counts no writes through NumPy."""
        if not any(first < stop and start < last for first, last in self.exposed):
            return True
        if not self.path.exists() or stamp(self.path.stat()) != self.stamp:
            return False
        with open(self.path, "rb") as file:
            file.seek(start)
            pieces = _pieces(np.asarray(self)[start:stop])
            return all(file.read(len(piece)) == piece.tobytes() for piece in pieces)


class _Map:
    """One private map of a whole file. `np.asarray` views it as bytes."""

    def __init__(self, file: IO[bytes], size: int, *, writable: bool) -> None:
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
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_ssize_t
        length = ctypes.c_size_t(size)
        access = mmap.PROT_READ | mmap.PROT_WRITE if self.writable else mmap.PROT_READ
        flags = mmap.MAP_PRIVATE | _NO_RESERVE
        address = libc.mmap(None, length, access, flags, file.fileno(), ctypes.c_int64(0))
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, libc.munmap, ctypes.c_void_p(address), length).atexit = False
        return address


def _pieces(data: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(data), PIECE):
        yield data[start : start + PIECE]


def stamp(status: os.stat_result) -> tuple[int, int]:
    """Return what shows whether a file is still the same."""
    return status.st_size, status.st_mtime_ns


def check_unchanged(path: Path, known: tuple[int, int]) -> None:
    """Raise if a file no longer has the `known` stamp."""
    if stamp(path.stat()) != known:
        raise ValueError(f"cannot read {path}: the file has changed since it was loaded")


def map_again(
    path: Path, known_stamp: tuple[int, int], checksums: Iterable[tuple] = ()
) -> MappedFile:
    """Map a file that a pickle names, unless it has changed since."""
    with open(path, "rb") as file:
        check_unchanged(path, known_stamp)
        return MappedFile(file, map(Checksum._make, checksums))


def file_of(tensor: Tensor) -> MappedFile | None:
    """Return the file in which a dense tensor lies, if there is one."""
    address = tensor.data_ptr()
    after = bisect.bisect_right(_addresses, address)
    file = _files.get(_addresses[after - 1]) if after else None
    return file if file is not None and address < file.address + file.size else None


def verify(*tensors: Tensor) -> None:
    """Raise if any of some tensors lies in a mapped member that fails its checksum."""
    for tensor in tensors:
        file = file_of(tensor)
        if file is not None and file.unverified:
            file.verify(tensor.data_ptr() - file.address)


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
    """Return what to pickle for `item`: a `Region` if it is a tensor that its file still holds."""
    if type(item) is not Tensor:
        return item
    file = file_of(item) if item.numel() else None
    if file is not None:
        offset = item.data_ptr() - file.address
        is_untouched = count_writes(item) == 0 and item.is_contiguous() and not item.requires_grad
        if is_untouched and file.still_holds(offset, offset + item.nbytes):
            return Region(file, offset, item.nbytes, item.dtype, tuple(item.shape))
        verify(item)
    signed = as_signed(item)  # torch cannot unpickle its own wide unsigned tensors
    return item if signed is item else (signed, item.dtype)


def unpack(item: Any) -> Any:
    """Undo `pack`."""
    if isinstance(item, Region):
        raw = np.asarray(item.file)[item.offset : item.offset + item.nbytes]
        return as_tensor(raw, "a mapped array").view(item.dtype).view(item.shape)
    if isinstance(item, tuple):
        signed, dtype = item
        return signed.view(dtype)
    return item
