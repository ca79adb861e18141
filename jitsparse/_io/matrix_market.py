"""Matrix Market files, parsed by SciPy.

SciPy stops reading a line at the first character that it does not expect, so it takes `1,5` for 1.
It also allocates whatever the header promises. So it gets the text in checked chunks.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jitsparse._csr import as_csr
from jitsparse._data.naming import Names
from jitsparse._io.contents import Blocks, Contents, Growing
from jitsparse._io.entry_lines import count_entries
from jitsparse._io.options import Options
from jitsparse._io.text import chunks, open_text

BANNER = re.compile(r"\s*+%%?MatrixMarket[ \t]([^\n]*)", re.IGNORECASE)
LONGEST_LINE = 1 << 24

_FORMATS = ("coordinate", "array")
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")
_VALUES = {"pattern": (), "real": ("real",), "double": ("real",)}
_VALUES |= {"integer": ("integer",), "unsigned-integer": ("integer",)}


class _Header(NamedTuple):
    format: str
    field: str
    symmetry: str
    shape: tuple[int, int]
    entries: int

    def entries_in(self, text: bytes) -> int | None:
        indices = ("index", "index") if self.format == "coordinate" else ()
        return count_entries(text, indices + _VALUES[self.field])

    def parse(self, text: bytes) -> Any:
        from scipy.io import mmread

        sizes = *self.shape, *[self.entries] * (self.format == "coordinate")
        lines = f"%%MatrixMarket matrix {' '.join(self[:3])}\n{' '.join(map(str, sizes))}\n"
        return mmread(io.BytesIO(lines.encode() + text), spmatrix=False)


def read(path: Path, options: Options) -> Contents:
    options.allow("Matrix Market files", "fields")
    return Contents.of(Blocks.of(as_csr(read_matrix(path))), Names(), None, options)


def read_matrix(path: Path) -> Any:
    """Return the file's matrix as SciPy does: sparse, or dense for the `array` format."""
    from scipy.sparse import coo_array

    with open_text(path) as file:
        header = _read_header(file)
        pieces = _checked(file, header)
        if header.format == "array":
            found = list(pieces)
            if not header.entries:  # SciPy would divide by zero
                return np.zeros(header.shape, np.int64 if "integer" in header.field else np.float64)
            whole = found[-1][0]._replace(entries=header.entries)
            return whole.parse(_tidy(b"".join(text for _, text in found)))
        empty = header._replace(entries=0).parse(b"")
        arrays = [Growing(array.dtype) for array in (empty.data, *empty.coords)]
        for own, text in pieces:
            piece = own._replace(symmetry="general").parse(text)
            for growing, array in zip(arrays, (piece.data, *piece.coords), strict=True):
                growing.append(array)
    values, rows, columns = (growing.array() for growing in arrays)
    if header.symmetry != "general":
        values, rows, columns = _mirrored(values, rows, columns, header.symmetry)
    return coo_array((values, (rows, columns)), shape=header.shape)


def _mirrored(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, symmetry: str
) -> list[np.ndarray]:
    """Add the other triangle, of which the file must not list any place as well."""
    below, above = rows > columns, rows < columns
    if below.any() and above.any():
        places = np.maximum(rows, columns) + 1j * np.minimum(rows, columns)  # as one number each
        for place in np.intersect1d(places[below], places[above])[:1] + 1 + 1j:
            i, j = int(place.real), int(place.imag)
            raise ValueError(
                f"it is {symmetry}, but lists both ({i}, {j}) and ({j}, {i}); if it holds both "
                "triangles, its first line must say 'general'"
            )
    off = below | above
    mirrored = -values[off] if symmetry == "skew-symmetric" else values[off]
    pairs = (values, mirrored), (rows, columns[off]), (columns, rows[off])
    return list(map(np.concatenate, pairs))


def _checked(file: IO[str], header: _Header) -> Iterator[tuple[_Header, bytes]]:
    """Yield chunks of entries that SciPy reads rightly, each with a header of its own."""
    held = 0
    for text in chunks(file, LONGEST_LINE):
        count = header.entries_in(text)
        if count is None:
            count = header.entries_in(text := _tidy(text))
        if count is None and "integer" in header.field:  # some programs write 100000 as 1e+05
            count = (header := header._replace(field="real")).entries_in(text)
        if count is None:
            line = next(x for x in text.splitlines(True) if header.entries_in(x) is None)
            shown = line.strip()[:80].decode(errors="replace")
            raise ValueError(
                f"{shown!r} is not an entry of a {header.format} {header.field} matrix"
            )
        if (held := held + count) > header.entries:
            raise ValueError(
                f"the header promises {header.entries} entries, but the file holds more"
            )
        if count:
            yield header._replace(entries=count), text
    if held != header.entries:
        raise ValueError(f"the header promises {header.entries} entries, but the file holds {held}")


def _read_header(file: IO[str]) -> _Header:
    lines = filter(None, map(str.strip, iter(lambda: file.readline(LONGEST_LINE), "")))
    banner = BANNER.match(next(lines, ""))
    words = banner[1].lower().split() if banner else []
    if len(words) != 4 or words[1] not in _FORMATS or words[3] not in _SYMMETRIES:
        raise ValueError(
            "the first line is not like '%%MatrixMarket matrix coordinate real general'"
        )
    _, format, field, symmetry = words
    if field not in _VALUES or (format, field) == ("array", "pattern"):
        raise ValueError(f"{field} values are not supported; only {', '.join(_VALUES)}")
    sizes = next(filter(None, (re.split("[%#]", line)[0].split() for line in lines)), [])
    if len(sizes) != 2 + (format == "coordinate") or not "".join(sizes).isdigit():
        raise ValueError("the line with the numbers of rows, columns and entries is missing or bad")
    rows, columns, *stated = map(int, sizes)
    if symmetry != "general" and rows != columns:
        raise ValueError(f"a {symmetry} matrix must be square")
    triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
    entries = stated[0] if stated else rows * columns if symmetry == "general" else triangle
    return _Header(format, field, symmetry, (rows, columns), entries)


def _tidy(text: bytes) -> bytes:
    """Drop comments, blank lines and plus signs, and respell Fortran's exponents."""
    text = re.sub(rb"[%#][^\n]*|\+(?<!\S\+)", b"", text)
    return re.sub(rb"\n\s*\n", b"\n", text).lstrip().translate(bytes.maketrans(b"dD", b"ee"))
