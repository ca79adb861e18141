"""Reading text files, compressed or not."""

import bz2
import codecs
import gzip
from pathlib import Path


def read_text(path: Path, size: int = -1) -> bytes:
    """Return up to `size` bytes of text, with no byte-order mark and each line ending in `\\n`."""
    with open(path, "rb") as file:
        magic = file.read(3)
    opener = gzip.open if magic[:2] == b"\x1f\x8b" else bz2.open if magic == b"BZh" else open
    with opener(path, "rb") as file:
        text = file.read(size).removeprefix(codecs.BOM_UTF8)
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return text if text.endswith(b"\n") else text + b"\n"
