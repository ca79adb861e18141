"""Telling formats apart by their content, since names such as `a9a` or `.txt` say nothing."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jitsparse._data.dataset import SparseDataset
from jitsparse._io import h5ad, matrix_market, npz, svmlight, tenx
from jitsparse._io.contents import Contents, Request, naming, optional
from jitsparse._io.text import read_text

HEAD = 1 << 20  # bytes of text that are enough to tell


@contextlib.contextmanager
def opened(path: Path, request: Request) -> Iterator[Contents | SparseDataset]:
    """Open any supported file. Within the context its blocks can be read and errors name it."""
    with naming(path), contextlib.ExitStack() as stack:
        if path.is_dir():
            yield tenx.read_folder(path, request)
            return
        with open(path, "rb") as file:
            magic = file.read(4)
        if magic == b"PK\x03\x04":
            request.allow(".npz files")
            yield npz.read(path)
        elif magic == b"\x89HDF":
            file = stack.enter_context(optional("h5py", "h5py").File(path, "r"))
            yield (h5ad.read if "obs" in file or "X" in file else tenx.read_h5)(file, request)
        else:
            yield _read_text(path, request)


def _read_text(path: Path, request: Request) -> Contents:
    head = read_text(path, HEAD)
    if matrix_market.BANNER.match(head):
        return matrix_market.read(path, request)
    if b"\0" not in head and svmlight.LINE.search(head):
        return svmlight.read(path, request)
    raise ValueError(
        f"unknown format{'' if head.strip() else ' (the file is empty)'}: expected SciPy .npz, "
        "Matrix Market, svmlight, .h5ad, or a 10x folder or .h5"
    )
