"""Matrix Market files, parsed by SciPy.

SciPy stops reading a line at the first character that it does not expect, so it takes `1,5` for 1.
It also allocates whatever the header promises. So the text is checked before SciPy sees it.
"""

import io
import re
from pathlib import Path
from typing import Any

from jitsparse._csr import as_csr
from jitsparse._io.contents import Contents, Request
from jitsparse._io.text import read_text

BANNER = re.compile(rb"\s*+%%?MatrixMarket[ \t]([^\n]*)\n", re.IGNORECASE)

_SIZES = re.compile(rb"(?:\s++|[%#][^\n]*)*+([^\n%#]*)[^\n]*\n")
_FORMATS = ("coordinate", "array")
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")
_INTEGER = rb"-?[0-9]++"
_REAL = rb"-?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?|(?i:nan|inf(?:inity)?))"
_VALUES = {"pattern": [], "real": [_REAL], "double": [_REAL]}
_VALUES |= {"integer": [_INTEGER], "unsigned-integer": [_INTEGER]}


def read(path: Path, request: Request) -> Contents:
    request.allow("Matrix Market files")
    return Contents.of(as_csr(read_matrix(path)))


def read_matrix(path: Path) -> Any:
    """Return the file's matrix as SciPy does: sparse, or dense for the `array` format."""
    from scipy.io import mmread

    words, sizes, body = _split(read_text(path))
    _, format, field, symmetry = words
    indices = [rb"[0-9]++"] * (2 if format == "coordinate" else 0)
    if _first_bad_line(body, indices + _VALUES[field]) is not None:
        body = _tidy(body)
        if "integer" in field and _first_bad_line(body, [*indices, _INTEGER]) is not None:
            words[2] = field = "real"  # some programs write 100000 as 1e+05
        if (line := _first_bad_line(body, indices + _VALUES[field])) is not None:
            raise ValueError(f"{line[:80]!r} is not an entry of a {format} {field} matrix")

    rows, columns = sizes[:2]
    triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
    promised = sizes[2] if indices else rows * columns if symmetry == "general" else triangle
    if promised != (held := body.count(b"\n")):
        raise ValueError(f"the header promises {promised} entries, but the file holds {held}")
    header = f"%%MatrixMarket {' '.join(words)}\n{' '.join(map(str, sizes))}\n"
    return mmread(io.BytesIO(header.encode() + body), spmatrix=False)


def _split(text: bytes) -> tuple[list[str], list[int], bytes]:
    """Return the banner's four words, the sizes, and the lines of entries."""
    banner = BANNER.match(text)
    words = banner[1].decode(errors="replace").lower().split() if banner else []
    if banner is None or len(words) != 4 or words[1] not in _FORMATS or words[3] not in _SYMMETRIES:
        raise ValueError(
            "the first line is not like '%%MatrixMarket matrix coordinate real general'"
        )
    if words[2] not in _VALUES:
        raise ValueError(f"{words[2]} values are not supported; only {', '.join(_VALUES)}")
    line = _SIZES.match(text, banner.end())
    sizes = line[1].split() if line else []
    if (
        line is None
        or len(sizes) != 2 + (words[1] == "coordinate")
        or not b"".join(sizes).isdigit()
    ):
        raise ValueError("the line with the numbers of rows, columns and entries is missing or bad")
    if words[3] != "general" and int(sizes[0]) != int(sizes[1]):
        raise ValueError(f"a {words[3]} matrix must be square")
    return words, list(map(int, sizes)), text[line.end() :]


def _first_bad_line(body: bytes, fields: list[bytes]) -> str | None:
    good = re.match(rb"(?:[ \t]*+" + rb"[ \t]++".join(fields) + rb"[ \t]*+\n)*+", body)
    at = good.end() if good else 0
    return body[at : body.index(b"\n", at)].decode(errors="replace") if at < len(body) else None


def _tidy(body: bytes) -> bytes:
    """Drop comments, blank lines and plus signs, and respell Fortran's exponents."""
    body = re.sub(rb"[%#][^\n]*|(?<!\S)\+", b"", body)
    return re.sub(rb"(?m)^\s*\n", b"", body).translate(bytes.maketrans(b"dD", b"ee"))
