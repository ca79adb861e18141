"""Verifying the bytes of a mapped file before they are read, and noticing when it changes.

A file holds a check value for each of its pages, and a process verifies a page when it first needs
it. A file from before format 5 has only ZIP's CRC of each member, so each is verified whole.
"""

import hashlib
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from jitsparse._runtime.check_values import check_value
from jitsparse._runtime.cpu import In, Out, helper, locate, parallel, part_range, parts_for
from jitsparse._runtime.simd import load, pointer, store

PAGE = 4096  # bytes that share a check value
PIECE = 64 << 20  # bytes that are verified between two reports of progress
SHARE = 1 << 20  # bytes of a piece that one thread takes at a time
QUIET_SECONDS = 2  # of verifying, before its progress is shown

# The columns of the table of files that `verify_pages` takes. Its rows ascend by `ADDRESS`.
ADDRESS = 0  # of a map of the file
STORED = 1  # the address of a map that nobody writes to
CHECKED_BYTES = 2  # the length of the start of the file that the check values cover
CHECK_VALUES = 3  # their address
IS_VERIFIED = 4  # the address of a byte for each page

#: The offsets in a file at which some bytes begin and end.
Range = tuple[int, int]

_BYTES, _WORDS = np.empty(0, np.uint8), np.empty(0, np.uint32)


class MemberChecksum(NamedTuple):
    """The CRC-32 that the bytes of a file from `start` to `stop` should have."""

    name: str  # of the archive's member that lies there
    start: int
    stop: int
    crc: int


class Checks(NamedTuple):
    """Where an archive keeps what it can be verified by. All places are offsets in the file."""

    #: The directory ends the file. It holds the CRC of each member, so it identifies the content.
    directory: int
    checked_bytes: int = 0
    check_values: int = 0
    member_checksums: Sequence[MemberChecksum] = ()  # in place of check values


class Verifier:
    """Knows what has been verified of one file, in this process."""

    def __init__(
        self, path: Path, status: os.stat_result, stored: np.ndarray, checks: Checks
    ) -> None:
        """`stored` maps the file, which had this `status` when it was opened."""
        self.path = path
        self.checks = checks
        self._name = os.fspath(path)
        self._stored = stored
        self._file_id = status.st_dev, status.st_ino
        self._stamp = _stamp_of(status)
        self._mapped_directory = stored[checks.directory :]
        self._directory = self._mapped_directory.tobytes()
        self._is_verified = np.zeros(_pages_in(checks.checked_bytes), bool)
        self._verified_ranges: set[Range] = set()
        #: By the first page of a range that has been asked about, its first unverified one.
        self._next_pages: dict[int, int] = {}
        self._unverified_members = set(checks.member_checksums)

    @property
    def fingerprint(self) -> bytes:
        """What tells this content from any other, wherever and whenever it was written."""
        return hashlib.sha256(self._directory).digest()

    def check_unchanged(self) -> None:
        """Raise if the file was overwritten or cut short. Reading past its end would be fatal.

        A file that has only been replaced or removed stays as it was, for those who have it mapped.
        """
        try:
            status = os.stat(self._name)
        except OSError:
            status = None
        is_ours = status is not None and (status.st_dev, status.st_ino) == self._file_id
        if is_ours and status is not None and _stamp_of(status) != self._stamp:
            if status.st_size != len(self._stored):
                raise_changed(self.path)
            self._forget()  # it may only have been touched
            self._stamp = _stamp_of(status)
        if self._mapped_directory.tobytes() != self._directory:
            raise_changed(self.path)

    def _forget(self) -> None:
        self._is_verified[:] = False
        self._verified_ranges = set()
        self._next_pages = {}
        self._unverified_members = set(self.checks.member_checksums)

    def prepare(self, ranges: Sequence[Range]) -> bool:
        """Prepare to read within some ranges. Tell whether any page there is still unverified."""
        self.check_unchanged()
        has_unverified_pages = False
        for bounds in ranges:
            if bounds not in self._verified_ranges:
                self._verify_members(*bounds)
                has_unverified_pages |= self._has_unverified_pages(*bounds)
        return has_unverified_pages

    def _has_unverified_pages(self, start: int, stop: int) -> bool:
        first_page, end = start // PAGE, min(_pages_in(stop), len(self._is_verified))
        page = self._next_pages.get(first_page, first_page)
        if page < end:
            page += int(self._is_verified[page:end].argmin())
            if not self._is_verified[page]:
                self._next_pages[first_page] = page
                return True
        self._verified_ranges.add((start, stop))
        return False

    def verify(self, start: int, stop: int) -> None:
        """Raise unless all bytes from `start` to `stop` are as they were written."""
        if not self.prepare([(start, stop)]):
            return
        address = self._stored.ctypes.data
        table = np.array([self.table_row(address)])
        for first, last in self._pieces(start, stop):
            starts = np.arange(first, last, SHARE)
            extents = np.stack([starts, np.minimum(starts + SHARE, last)], 1)
            if not verify_pages(table, address + extents):
                self.raise_damaged()

    def table_row(self, address: int) -> list[int]:
        """Return the row in a table of files of a map that lies at `address`."""
        stored = self._stored.ctypes.data
        check_values = stored + self.checks.check_values
        is_verified = self._is_verified.ctypes.data
        return [address, stored, self.checks.checked_bytes, check_values, is_verified]

    def raise_damaged(self, part: str = "a page") -> NoReturn:
        raise ValueError(f"{self.path} is damaged: {part} is not as it was written")

    def _verify_members(self, start: int, stop: int) -> None:
        """Verify each member of an older file that overlaps a range."""
        for member in list(self._unverified_members):
            if member.start < stop and start < member.stop:
                crc = 0
                for first, last in self._pieces(member.start, member.stop):
                    crc = zlib.crc32(self._stored[first:last].data, crc)
                if crc != member.crc:
                    self.raise_damaged(member.name)
                self._unverified_members.discard(member)

    def _pieces(self, start: int, stop: int) -> Iterator[Range]:
        """Cut a range into pieces, and show the progress through them if that takes long."""
        if stop - start <= PIECE:
            yield start, stop
            return
        from tqdm import tqdm

        options = {"unit": "B", "unit_scale": True, "delay": QUIET_SECONDS, "disable": None}
        with tqdm(desc=f"verifying {self.path.name}", total=stop - start, **options) as progress:
            for first in range(start, stop, PIECE):
                last = min(first + PIECE, stop)
                yield first, last
                progress.update(last - first)


def raise_changed(path: Path) -> NoReturn:
    raise ValueError(f"cannot read {path}: the file has changed since it was loaded")


def _stamp_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _pages_in(n_bytes: int) -> int:
    return (n_bytes + PAGE - 1) // PAGE


def check_values_of(data: np.ndarray, size: int, first_page: int) -> np.ndarray:
    """Return the check value of each page in `data[:size]`. `OVERREAD` bytes must follow those."""
    out = np.empty(_pages_in(size), np.uint32)
    _write_check_values(parts_for(size // 16), data, size, first_page, out)
    return out


def verify_pages(files: np.ndarray, extents: np.ndarray) -> bool:
    """Verify the pages of some address ranges that have not been verified. Tell if all pass."""
    n_bytes = int((extents[:, 1] - extents[:, 0]).sum())
    return _verify_pages(parts_for(n_bytes // 16), files, extents)


@parallel
def _write_check_values(
    part: int, parts: int, data: In, size: int, first_page: int, out: Out
) -> None:
    for page in range(*part_range(len(out), part, parts)):
        start = page * PAGE
        out[page] = _check_value_at(data.ctypes.data + start, size - start, first_page + page)


@parallel
def _verify_pages(part: int, parts: int, files: In, extents: In) -> bool:
    for i in range(*part_range(len(extents), part, parts)):
        file = files[locate(files[:, ADDRESS], extents[i, 0])]
        start = extents[i, 0] - file[ADDRESS]
        stop = min(extents[i, 1] - file[ADDRESS], file[CHECKED_BYTES])
        if not 0 <= start < stop:  # it is empty, or lies in no file that has check values
            continue
        is_verified = pointer(file[IS_VERIFIED], _BYTES)
        for page in range(start // PAGE, (stop - 1) // PAGE + 1):
            if not load(is_verified, page):
                if not _is_intact(file, page):
                    return False
                store(is_verified, page, 1)
    return True


@helper
def _is_intact(file: np.ndarray, page: int) -> bool:
    """Check a page in the map that is about to be read, or if the user wrote there, as stored."""
    expected = load(pointer(file[CHECK_VALUES], _WORDS), page)
    start = page * PAGE
    for address in file[ADDRESS], file[STORED]:
        if _check_value_at(address + start, file[CHECKED_BYTES] - start, page) == expected:
            return True
    return False


@helper
def _check_value_at(address: int, bytes_left: int, page: int) -> int:
    return check_value(pointer(np.int64(address), _BYTES), min(bytes_left, PAGE), page)
