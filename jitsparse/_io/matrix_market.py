"""Matrix Market files, parsed by SciPy.

SciPy stops reading a line at the first character that it does not expect, so it takes `1,5` for 1.
It also allocates whatever the header promises. So it gets the text in checked chunks.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from jitsparse._csr import as_csr
from jitsparse._data.naming import Names
from jitsparse._io.contents import Blocks, Contents, Growing
from jitsparse._io.entry_lines import count_entries
from jitsparse._io.options import Options
from jitsparse._io.text import chunks, open_text
from jitsparse._runtime.arguments import check_shape

if TYPE_CHECKING:
    from scipy.sparse import coo_array

BANNER = re.compile(r"\s*+%%?MatrixMarket[ \t]([^\n]*)", re.IGNORECASE)
LONGEST_LINE = 1 << 24

_FORMATS = ("coordinate", "array")
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")
#: By the header's name for the values, the grammar of what follows a line's indices.
_VALUE_GRAMMARS = {
    "pattern": (),
    "real": ("real",),
    "double": ("real",),
    "integer": ("integer",),
    "unsigned-integer": ("integer",),
}


class _Header(NamedTuple):
    format: str
    field: str
    symmetry: str
    shape: tuple[int, int]
    entries: int

    def entries_in(self, text: bytes) -> int | None:
        """Count the lines of `text`, or return None if one is not an entry of such a matrix."""
        indices = ("index", "index") if self.format == "coordinate" else ()
        return count_entries(text, indices + _VALUE_GRAMMARS[self.field])

    def parse(self, text: bytes) -> "coo_array | np.ndarray":
        """Have SciPy read the file that consists of this header and `text`."""
        from scipy.io import mmread

        sizes = f"{self.shape[0]} {self.shape[1]}"
        if self.format == "coordinate":
            sizes += f" {self.entries}"
        header = f"%%MatrixMarket matrix {self.format} {self.field} {self.symmetry}\n{sizes}\n"
        return mmread(io.BytesIO(header.encode() + text), spmatrix=False)


def read(path: Path, options: Options) -> Contents:
    """Read a file that lies by itself, so that its rows and columns have no names."""
    options.allow("Matrix Market files", "fields")
    return Contents.of(Blocks.of(as_csr(read_matrix(path))), Names(), None, options)


def read_matrix(path: Path) -> "coo_array | np.ndarray":
    """Return the file's matrix as SciPy does: sparse, or dense for the `array` format."""
    with open_text(path) as file:
        header = _read_header(file)
        if header.format == "array":
            return _read_array(file, header)
        # The header is believed only as far as the file's size makes it likely.
        return _read_coordinates(file, header, min(header.entries, path.stat().st_size))


def _read_header(file: IO[str]) -> _Header:
    lines = _filled_lines(file)
    banner = BANNER.match(next(lines, ""))
    words = banner[1].lower().split() if banner else []
    if len(words) != 4 or words[1] not in _FORMATS or words[3] not in _SYMMETRIES:
        raise ValueError(
            "the first line is not like '%%MatrixMarket matrix coordinate real general'"
        )
    _, format, field, symmetry = words
    if field not in _VALUE_GRAMMARS or (format, field) == ("array", "pattern"):
        raise ValueError(f"{field} values are not supported; only {', '.join(_VALUE_GRAMMARS)}")

    uncommented = (re.split("[%#]", line)[0].split() for line in lines)
    sizes = next((words for words in uncommented if words), [])
    if len(sizes) != (3 if format == "coordinate" else 2) or not "".join(sizes).isdigit():
        raise ValueError("the line with the numbers of rows, columns and entries is missing or bad")
    n_rows, n_columns = int(sizes[0]), int(sizes[1])
    check_shape(n_rows, n_columns)
    if symmetry != "general" and n_rows != n_columns:
        raise ValueError(f"a {symmetry} matrix must be square")

    if format == "coordinate":
        entries = int(sizes[2])
    elif symmetry == "general":
        entries = n_rows * n_columns
    elif symmetry == "skew-symmetric":
        entries = n_rows * (n_rows - 1) // 2
    else:
        entries = n_rows * (n_rows + 1) // 2
    return _Header(format, field, symmetry, (n_rows, n_columns), entries)


def _filled_lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(LONGEST_LINE):
        if line.strip():
            yield line.strip()


def _read_array(file: IO[str], header: _Header) -> np.ndarray:
    pieces = list(_checked_chunks(file, header))
    if not header.entries:  # SciPy would divide by zero
        return np.zeros(header.shape, np.int64 if "integer" in header.field else np.float64)
    last_header, _ = pieces[-1]  # its type of values holds those of all chunks
    text = b"".join(text for _, text in pieces)
    return last_header._replace(entries=header.entries).parse(_tidy(text))


def _read_coordinates(file: IO[str], header: _Header, expected: int) -> "coo_array":
    from scipy.sparse import coo_array

    empty = coo_array(header._replace(entries=0).parse(b""))
    values, rows, columns = (Growing(a.dtype, expected) for a in (empty.data, *empty.coords))
    for chunk_header, text in _checked_chunks(file, header):
        piece: coo_array = chunk_header._replace(symmetry="general").parse(text)
        values.append(piece.data)
        rows.append(piece.row)
        columns.append(piece.col)
    matrix = coo_array((values.array(), (rows.array(), columns.array())), shape=header.shape)
    return matrix if header.symmetry == "general" else _mirrored(matrix, header.symmetry)


def _mirrored(triangle: "coo_array", symmetry: str) -> "coo_array":
    """Add the other triangle, of which the file must not list any place as well."""
    from scipy.sparse import coo_array

    values, rows, columns = triangle.data, triangle.row, triangle.col
    is_below, is_above = rows > columns, rows < columns
    if is_below.any() and is_above.any():
        places = np.maximum(rows, columns) + 1j * np.minimum(rows, columns)  # as one number each
        repeated = np.intersect1d(places[is_below], places[is_above])
        if len(repeated):
            i, j = int(repeated[0].real) + 1, int(repeated[0].imag) + 1
            raise ValueError(
                f"it is {symmetry}, but lists both ({i}, {j}) and ({j}, {i}); if it holds both "
                "triangles, its first line must say 'general'"
            )
    off_diagonal = is_below | is_above
    mirrored = -values[off_diagonal] if symmetry == "skew-symmetric" else values[off_diagonal]
    all_values = np.concatenate([values, mirrored])
    all_rows = np.concatenate([rows, columns[off_diagonal]])
    all_columns = np.concatenate([columns, rows[off_diagonal]])
    return coo_array((all_values, (all_rows, all_columns)), shape=triangle.shape)


def _checked_chunks(file: IO[str], header: _Header) -> Iterator[tuple[_Header, bytes]]:
    """Yield chunks of entries that SciPy reads rightly, each with a header of its own."""
    promised, held = header.entries, 0
    for text in chunks(file, LONGEST_LINE):
        count = header.entries_in(text)
        if count is None:
            text = _tidy(text)
            count = header.entries_in(text)
        if count is None and "integer" in header.field:  # some programs write 100000 as 1e+05
            header = header._replace(field="real")
            count = header.entries_in(text)
        if count is None:
            line = next(line for line in text.splitlines(True) if header.entries_in(line) is None)
            shown = line.strip()[:80].decode(errors="replace")
            raise ValueError(
                f"{shown!r} is not an entry of a {header.format} {header.field} matrix"
            )
        held += count
        if held > promised:
            raise ValueError(f"the header promises {promised} entries, but the file holds more")
        if count:
            yield header._replace(entries=count), text
    if held != promised:
        raise ValueError(f"the header promises {promised} entries, but the file holds {held}")


def _tidy(text: bytes) -> bytes:
    """Drop comments, blank lines and plus signs, and respell Fortran's exponents."""
    text = re.sub(rb"[%#][^\n]*|\+(?<!\S\+)", b"", text)
    text = re.sub(rb"\n\s*\n", b"\n", text).lstrip()
    return text.translate(bytes.maketrans(b"dD", b"ee"))
