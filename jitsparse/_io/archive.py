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
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from jitsparse._runtime.arguments import ceil_div
from jitsparse._runtime.check_values import OVERREAD
from jitsparse._runtime.mapping import MappedFile
from jitsparse._runtime.verifying import PAGE, Checks, MemberChecksum, Verifier, check_values_of

MAGIC = b"PK\x03\x04"  # begins each member
ALIGNMENT = 64  # NumPy pads its own header to a multiple of this
CHECKS = "checks"  # the last member, which holds the check value of each page before it
READ_BACK = 256 * PAGE  # bytes whose check values are computed at a time

#: Errors that can only come from writing.
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_CRC_OFFSET = 14  # within that header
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
        raise FileNotFoundError(f"cannot write {path}: it must be a file in a folder that exists")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the output in an error that says there is no room for it, or for its temporary files."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            error.filename = str(path)
        raise


class Writer:
    """Adds members to an uncompressed archive, each with its elements aligned."""

    def __init__(self, archive: zipfile.ZipFile, file: BinaryIO) -> None:
        self._archive = archive
        self._file = file

    def add(self, name: str, array: Member) -> None:
        with self._archive.open(self._aligned_info(name), "w", force_zip64=True) as member:
            _write_header(member, array.shape, array.dtype)
            for run in map(np.atleast_1d, array.runs):
                member.write(bytes_of(np.ascontiguousarray(run, array.dtype)))

    @contextlib.contextmanager
    def growing(self, name: str, no_rows: np.ndarray) -> Iterator[Callable[[np.ndarray], None]]:
        """Add a member whose length is not known yet. Yield the function that appends rows to it.

        `no_rows` is an empty array with their type and shape.
        """
        info = self._aligned_info(name)
        n_rows = 0

        def append(rows: np.ndarray) -> None:
            nonlocal n_rows
            member.write(bytes_of(rows))
            n_rows += len(rows)

        with self._archive.open(info, "w", force_zip64=True) as member:
            start = self._file.tell()
            _write_header(member, no_rows.shape, no_rows.dtype)
            yield append

        # NumPy leaves room in a header for any length. The member's CRC covers that header.
        self._file.seek(start)
        _write_header(self._file, (n_rows, *no_rows.shape[1:]), no_rows.dtype)
        info.CRC = _crc_of(self._file, start, info.file_size)
        self._file.seek(info.header_offset + _CRC_OFFSET)
        self._file.write(info.CRC.to_bytes(4, "little"))
        self._file.seek(0, os.SEEK_END)

    def _aligned_info(self, name: str) -> zipfile.ZipInfo:
        info = zipfile.ZipInfo(f"{name}.npy")
        header = _LOCAL_HEADER.size + len(info.filename) + _PADDING_FIELD.size + _ZIP64_FIELD
        padding = -(self._file.tell() + header) % ALIGNMENT
        info.extra = _PADDING_FIELD.pack(_PADDING_ID, padding) + bytes(padding)
        return info


@contextlib.contextmanager
def creating(path: Path, *, overwrite: bool = True) -> Iterator[Writer]:
    """Yield the writer of a new archive. `path` changes only once all of it is on the disk."""
    with (
        writing(path),
        _replacing(path, overwrite=overwrite) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        writer = Writer(archive, file)
        yield writer
        writer.add(CHECKS, whole(_check_values(file)))


def _crc_of(file: BinaryIO, start: int, size: int) -> int:
    file.seek(start)
    crc = 0
    for done in range(0, size, READ_BACK):
        crc = zlib.crc32(file.read(min(READ_BACK, size - done)), crc)
    return crc


def _check_values(file: BinaryIO) -> np.ndarray:
    """Read back all that has been written, and return the check value of each page."""
    size = file.tell()
    file.seek(0)
    buffer = np.empty(READ_BACK + OVERREAD, np.uint8)
    runs = []
    for start in range(0, size, READ_BACK):
        n_bytes = file.readinto(buffer[:READ_BACK].data)  # type: ignore[attr-defined]
        runs.append(check_values_of(buffer, n_bytes, first_page=start // PAGE))
    return np.concatenate(runs)


def _write_header(stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
    npy.write_array_header_1_0(stream, {"descr": dtype.str, "fortran_order": False, "shape": shape})


@contextlib.contextmanager
def _replacing(path: Path, *, overwrite: bool) -> Iterator[BinaryIO]:
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with open(temporary, "xb+") as file:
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
        """Return a verified copy of a member."""
        if not self._can_map(name):
            with self.archive.open(f"{name}.npy") as member:  # which verifies its CRC
                return npy.read_array(member, allow_pickle=False)
        array = self.map(name)
        start = self._data_start(name)
        self._verifier.verify(start, start + array.nbytes)
        return array.copy()

    def map(self, name: str) -> np.ndarray:
        """Map a member, whose elements are yet to be verified. A repacked one is read."""
        if not self._can_map(name):
            return self.read(name)
        header, start = self.headers[name], self._data_start(name)
        if self._has_check_values:  # or else the header is verified along with the elements
            self._verifier.verify(start - header.size, start)
        return np.ndarray(header.shape, header.dtype, np.asarray(self.mapped_file), start)

    def _data_start(self, name: str) -> int:
        return self._start_of(self.archive.getinfo(f"{name}.npy")) + self.headers[name].size

    def _is_in_place(self, name: str) -> bool:
        """Tell whether a member lies as `write` left it, and was not repacked by another tool."""
        is_stored = self.archive.getinfo(f"{name}.npy").compress_type == zipfile.ZIP_STORED
        return is_stored and self._data_start(name) % ALIGNMENT == 0

    def _can_map(self, name: str) -> bool:
        header = self.headers[name]
        is_plain = header.dtype.isnative and not header.is_column_major and 0 not in header.shape
        return is_plain and self._is_in_place(name)

    @functools.cached_property
    def _has_check_values(self) -> bool:
        return list(self.headers)[-1] == CHECKS and all(map(self._is_in_place, self.headers))

    @functools.cached_property
    def mapped_file(self) -> MappedFile:
        members = self.archive.infolist()
        directory = max(self._start_of(info) + info.compress_size for info in members)
        if not self._has_check_values:
            stored = [info for info in members if info.compress_type == zipfile.ZIP_STORED]
            checksums = list(map(self._checksum_of, stored))
            return MappedFile.of(self.file, Checks(directory, member_checksums=checksums))
        checked_bytes = members[-1].header_offset
        check_values = self._data_start(CHECKS)
        if directory - check_values != 4 * ceil_div(checked_bytes, PAGE):
            raise ValueError("it is damaged: it lacks a check value for each page")
        return MappedFile.of(self.file, Checks(directory, checked_bytes, check_values))

    @property
    def _verifier(self) -> Verifier:
        assert self.mapped_file.verifier is not None
        return self.mapped_file.verifier

    def _checksum_of(self, info: zipfile.ZipInfo) -> MemberChecksum:
        start = self._start_of(info)
        return MemberChecksum(info.filename, start, start + info.file_size, info.CRC)
