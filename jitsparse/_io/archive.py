"""`.npz` archives whose arrays are aligned, so that they can be mapped."""

import contextlib
import functools
import math
import os
import secrets
import shutil
import struct
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from jitsparse._runtime.mapping import MappedFile

ALIGNMENT = 64  # NumPy pads its own header to a multiple of this
CHUNK = 1 << 24  # bytes written at a time
VERIFIED = 1 << 20  # a mapped member up to this size is still read once, for its checksum

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_ZIP64_FIELD = 20  # bytes that zipfile adds to the extra field
_PADDING_FIELD = struct.Struct("<HH")  # an identifier and a length
_PADDING_ID = 0xD935


def write(path: Path, members: Mapping[str, np.ndarray], overwrite: bool = True) -> None:
    """Write an uncompressed archive. `path` changes only once all of it is on the disk."""
    with _replacing(path, overwrite) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in members.items():
            info = zipfile.ZipInfo(f"{name}.npy")
            header = _LOCAL_HEADER.size + len(info.filename) + _PADDING_FIELD.size + _ZIP64_FIELD
            padding = -(file.tell() + header) % ALIGNMENT
            info.extra = _PADDING_FIELD.pack(_PADDING_ID, padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:
                _write_array(member, array)


def _write_array(member: IO[bytes], array: np.ndarray) -> None:
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    npy.write_array_header_1_0(member, header)
    rows = np.atleast_1d(array)
    step = max(CHUNK // max(rows[:1].nbytes, 1), 1)
    for first in range(0, len(rows), step):
        member.write(rows[first : first + step].tobytes())


@contextlib.contextmanager
def _replacing(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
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
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


class Reader:
    """An open archive whose members all hold as much as their headers promise, and no pickles."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.archive = file, zipfile.ZipFile(file)
        self.headers = {
            info.filename.removesuffix(".npy"): self._header(info)
            for info in self.archive.infolist()
        }

    def _header(self, info: zipfile.ZipInfo) -> tuple[tuple[int, ...], bool, np.dtype, int]:
        with self.archive.open(info) as member:
            old = npy.read_magic(member) == (1, 0)
            read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, fortran, dtype = read_header(member)
            start = member.tell()
        if dtype.hasobject:
            raise ValueError(f"{info.filename} holds pickled objects, which are never loaded")
        promised, held = math.prod(shape) * dtype.itemsize, info.file_size - start
        if promised != held:
            raise ValueError(f"{info.filename} promises {promised:,} bytes, but holds {held:,}")
        return shape, fortran, dtype, start

    def read(self, name: str) -> np.ndarray:
        with self.archive.open(f"{name}.npy") as member:
            return npy.read_array(member, allow_pickle=False)

    @functools.cached_property
    def _mapped(self) -> np.ndarray:
        return np.asarray(MappedFile(self.file))

    def map(self, name: str) -> np.ndarray:
        """Map a member. One that a zip tool has repacked is read."""
        info, (shape, fortran, dtype, start) = (
            self.archive.getinfo(f"{name}.npy"),
            self.headers[name],
        )
        self.file.seek(info.header_offset)
        lengths = _LOCAL_HEADER.unpack(self.file.read(_LOCAL_HEADER.size))
        offset = self.file.tell() + sum(lengths) + start
        if info.compress_type != zipfile.ZIP_STORED or offset % ALIGNMENT or fortran or 0 in shape:
            return self.read(name)
        if info.file_size <= VERIFIED:
            self.archive.read(info)
        return np.ndarray(shape, dtype, self._mapped, offset)
