"""`.npz` archives whose arrays are aligned, so that they can be mapped."""

import contextlib
import errno
import functools
import math
import os
import secrets
import shutil
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from jitsparse._runtime.mapping import Checksum, MappedFile

MAGIC = b"PK\x03\x04"  # begins each member
ALIGNMENT = 64  # NumPy pads its own header to a multiple of this
VERIFIED = 1 << 20  # bytes; a mapped member up to this size has its checksum verified at once

#: Errors that can only come from writing.
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_ZIP64_FIELD = 20  # bytes that zipfile adds to the extra field
_PADDING_FIELD = struct.Struct("<HH")  # an identifier and a length
_PADDING_ID = 0xD935


class Member(NamedTuple):
    """An array that comes as runs of its rows, in any types that convert to its own."""

    shape: tuple[int, ...]
    dtype: np.dtype
    runs: Iterable[np.ndarray]


def whole(array: np.ndarray) -> Member:
    return Member(array.shape, array.dtype, [array])


def bytes_of(array: np.ndarray) -> memoryview:
    """Return the bytes of an array, row after row."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def check_target(path: Path) -> None:
    """Raise unless `path` is a file or could become one. A device must not be replaced."""
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is a folder, pipe or device; give a file's path")
    if not path.resolve().parent.is_dir():
        raise NoFolderError(f"cannot write {path}: it must be a file in a folder that exists")


class NoFolderError(ValueError, FileNotFoundError):
    """`save` has always raised the latter for this, and the command the former."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the output in an error that says there is no room for it, or for its temporary files."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            error.filename = str(path)
        raise


def write(path: Path, members: Mapping[str, Member], *, overwrite: bool = True) -> None:
    """Write an uncompressed archive. `path` changes only once all of it is on the disk."""
    with (
        writing(path),
        _replacing(path, overwrite=overwrite) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for name, array in members.items():
            info = zipfile.ZipInfo(f"{name}.npy")
            header = _LOCAL_HEADER.size + len(info.filename) + _PADDING_FIELD.size + _ZIP64_FIELD
            padding = -(file.tell() + header) % ALIGNMENT
            info.extra = _PADDING_FIELD.pack(_PADDING_ID, padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:
                _write_array(member, array)


def _write_array(member: IO[bytes], array: Member) -> None:
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    npy.write_array_header_1_0(member, header)
    for run in map(np.atleast_1d, array.runs):
        member.write(bytes_of(np.ascontiguousarray(run, array.dtype)))


@contextlib.contextmanager
def _replacing(path: Path, *, overwrite: bool) -> Iterator[BinaryIO]:
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            if not overwrite:
                raise FileExistsError(f"{path} exists")
            shutil.copymode(path, temporary)
        try:
            os.replace(temporary, path)
        except PermissionError as error:
            if os.name == "nt":
                error.strerror = (
                    f"{error.strerror}. Windows cannot replace a file that is open or mapped: drop "
                    "every dataset that was loaded from it, or save under another name"
                )
            raise
    finally:
        temporary.unlink(missing_ok=True)


class Header(NamedTuple):
    """What the start of a `.npy` member says."""

    shape: tuple[int, ...]
    is_column_major: bool
    dtype: np.dtype
    size: int  # of the header itself, in bytes


class Reader:
    """An open archive whose members all hold as much as their headers promise, and no pickles."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.archive = zipfile.ZipFile(file)
        self.headers = {
            info.filename.removesuffix(".npy"): self._header(info)
            for info in self.archive.infolist()
        }
        self._check_directory()

    def _check_directory(self) -> None:
        """Raise if a member follows a listed one, unlisted. The directory has no checksum."""
        listed = {info.header_offset for info in self.archive.infolist()}
        for info in self.archive.infolist():
            end = self._start_of(info) + info.compress_size
            self.file.seek(end)
            if end not in listed and self.file.read(len(MAGIC)) == MAGIC:
                raise ValueError(f"its directory is damaged: it omits what follows {info.filename}")

    def _start_of(self, info: zipfile.ZipInfo) -> int:
        self.file.seek(info.header_offset)
        lengths = _LOCAL_HEADER.unpack(self.file.read(_LOCAL_HEADER.size))
        return self.file.tell() + sum(lengths)

    def _header(self, info: zipfile.ZipInfo) -> Header:
        with self.archive.open(info) as member:
            is_version_1 = npy.read_magic(member) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            header = Header(*read_header(member), size=member.tell())
        if header.dtype.hasobject:
            raise ValueError(f"{info.filename} holds pickled objects, which are never loaded")
        promised = math.prod(header.shape) * header.dtype.itemsize
        held = info.file_size - header.size
        if promised != held:
            raise ValueError(f"{info.filename} promises {promised:,} bytes, but holds {held:,}")
        return header

    def read(self, name: str) -> np.ndarray:
        with self.archive.open(f"{name}.npy") as member:
            return npy.read_array(member, allow_pickle=False)

    @functools.cached_property
    def _mapped(self) -> np.ndarray:
        checksums = []
        for info in self.archive.infolist():
            if info.file_size > VERIFIED and info.compress_type == zipfile.ZIP_STORED:
                start = self._start_of(info)
                checksums.append(Checksum(info.filename, start, start + info.file_size, info.CRC))
        return np.asarray(MappedFile(self.file, checksums))

    def map(self, name: str) -> np.ndarray:
        """Map a member. One that a zip tool has repacked is read."""
        info = self.archive.getinfo(f"{name}.npy")
        header = self.headers[name]
        offset = self._start_of(info) + header.size
        is_in_place = info.compress_type == zipfile.ZIP_STORED and offset % ALIGNMENT == 0
        if not is_in_place or header.is_column_major or 0 in header.shape:
            return self.read(name)
        if info.file_size <= VERIFIED:
            self.archive.read(info)  # which verifies its checksum
        return np.ndarray(header.shape, header.dtype, self._mapped, offset)
