"""Telling formats apart by their content, since names such as `a9a` or `.txt` say nothing."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jitsparse._data.table import Table
from jitsparse._io import annotated, folders, hdf5, matrix_market, npz, svmlight, tenx
from jitsparse._io.contents import Contents, naming
from jitsparse._io.options import Options
from jitsparse._io.text import open_text
from jitsparse._runtime.interop import optional

HEAD = 1 << 20  # characters of text that are enough to tell
_ZARR_MARKS = (".zgroup", "zarr.json")


def check_readable(path: Path) -> None:
    """Raise unless `path` is a file, a folder, or the prefix of a sample's files."""
    if path.is_file() or path.is_dir():
        return
    if path.exists():
        raise ValueError(
            f"cannot read {path}: a pipe or device can be read only once; save it first"
        )
    if not (path.name.endswith(("_", ".", "-")) and folders.has_matrix(path)):
        path.stat()


@contextlib.contextmanager
def opened(path: Path, options: Options) -> Iterator[Contents | Table]:
    """Open any supported file. Within the context its blocks can be read and errors name it."""
    check_readable(path)
    with naming(path), contextlib.ExitStack() as stack:
        yield _open(path, options, stack)


def _open(path: Path, options: Options, stack: contextlib.ExitStack) -> Contents | Table:
    if not path.is_file():
        is_zarr = any((path / mark).exists() for mark in _ZARR_MARKS)
        return _read_zarr(path, "", options) if is_zarr else folders.read(path, options)
    with open(path, "rb") as file:
        magic = file.read(4)
    if magic == b"PK\x03\x04":
        with zipfile.ZipFile(path) as archive:
            marks = [name for name in archive.namelist() if name.endswith(_ZARR_MARKS)]
        if not marks:
            return npz.read(path, options)
        store = stack.enter_context(optional("zarr.storage", "zarr").ZipStore(path, mode="r"))
        root = min(marks, key=lambda name: name.count("/")).rpartition("/")[0]
        return _read_zarr(store, root, options)
    if magic == b"\x89HDF":
        group = stack.enter_context(hdf5.open_file(path))
        if "obs" in group or "X" in group:
            return annotated.read(group, options, lambda anndata: anndata.read_h5ad(path))
        return tenx.read(group, options)
    with open_text(path) as text:
        head = text.read(HEAD)
    if matrix_market.BANNER.match(head):
        return matrix_market.read(path, options)
    if "\0" not in head and svmlight.LINE.search(head):
        return svmlight.read(path, options)
    raise ValueError(
        f"unknown format{'' if head.strip() else ' (the file is empty)'}: expected SciPy .npz, "
        "Matrix Market, svmlight, .h5ad, zarr, 10x .h5 or a count folder"
    )


def _read_zarr(store: Any, root: str, options: Options) -> Contents:
    group = optional("zarr", "zarr").open_group(store, mode="r", path=root)
    for name, node in group.members(max_depth=None):
        codecs = (*getattr(node, "filters", ()), *getattr(node, "compressors", ()))
        if any(getattr(codec, "codec_id", None) == "pickle" for codec in codecs):
            raise ValueError(f"{name} holds pickled objects, which are never loaded")
    return annotated.read(group, options, lambda anndata: anndata.read_zarr(group))
