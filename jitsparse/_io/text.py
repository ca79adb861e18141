"""Reading text files, compressed or not, a bounded amount at a time."""

import bz2
import gzip
import lzma
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

CHUNK = 1 << 23  # characters

_OPENERS: dict[bytes, Callable] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


def open_text(path: Path, errors: str = "surrogateescape") -> IO[str]:
    """Open UTF-8 text with any line ends. By default other bytes survive, as in comments."""
    with open(path, "rb") as file:
        magic = file.read(5)
    opener = next((opener for start, opener in _OPENERS.items() if magic.startswith(start)), open)
    return opener(path, "rt", encoding="utf-8-sig", errors=errors)


def chunks(file: IO[str], longest_line: int) -> Iterator[bytes]:
    """Yield the rest of a file as runs of whole lines, each ending in a line feed."""
    while text := file.read(CHUNK):
        rest = file.readline(longest_line)
        if len(rest) == longest_line and not rest.endswith("\n"):
            raise ValueError(f"a line is longer than {longest_line:,} characters")
        text += rest
        yield (text if text.endswith("\n") else text + "\n").encode(errors="surrogateescape")
