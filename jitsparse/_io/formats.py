"""Telling formats apart by their content, since names such as `a9a` or `.txt` say nothing."""

import contextlib
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from jitsparse._data.table import Table
from jitsparse._io import (
    annotated,
    archive,
    folders,
    hdf5,
    matrix_market,
    npz,
    parquet,
    svmlight,
    tenx,
)
from jitsparse._io.contents import Contents, naming
from jitsparse._io.options import Options
from jitsparse._io.stored import checked
from jitsparse._io.text import open_text
from jitsparse._runtime.interop import import_optional

HEAD = 1 << 20  # characters of text that are enough to tell
_ZARR_MARKS = (".zgroup", "zarr.json")
_OTHER_SUFFIXES = {
    ".h5ad",
    ".h5",
    ".h5mu",
    ".hdf5",
    ".zarr",
    ".mtx",
    ".parquet",
    ".svm",
    ".svmlight",
    ".libsvm",
}


def check_readable(path: Path) -> None:
    """Raise unless `path` is a file, a folder, or the prefix of a sample's files."""
    if path.is_file() or path.is_dir():
        return
    if path.exists():
        raise ValueError(
            f"cannot read {path}: a pipe or device can be read only once; save it first"
        )
    if not (path.name.endswith(("_", ".", "-")) and folders.has_matrix(path)):
        path.stat()  # which raises the usual error


def check_output(path: Path) -> None:
    """Raise unless an `.npz` file may be written there, and warn if its name says otherwise."""
    archive.check_target(path)
    old_format = None
    with contextlib.suppress(OSError, ValueError), naming(path):  # what is unreadable is no loss
        old_format = _format_of(path)
    if old_format not in (None, ".npz"):
        raise ValueError(
            f"cannot write {path}: it holds {old_format} data, which an .npz file would destroy; "
            "choose a name that ends in .npz"
        )
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if old_format is None and suffixes & _OTHER_SUFFIXES and ".npz" not in suffixes:
        warnings.warn(f"{path} will be an .npz file, whatever its name says", stacklevel=3)


@contextlib.contextmanager
def opened(path: Path, options: Options) -> Iterator[Contents | Table]:
    """Open any supported file. Within the context its blocks can be read and errors name it."""
    check_readable(path)
    with naming(path), contextlib.ExitStack() as stack:
        yield _open(path, replace(options, file=str(path)), stack)


def _format_of(file: Path) -> str | None:
    with open(file, "rb") as stream:
        magic = stream.read(len(archive.MAGIC))
        if magic == parquet.MAGIC:
            return "Parquet"
        if magic == archive.MAGIC:
            return ".npz" if _zarr_root(file) is None else "zarr"
        if hdf5.has_signature(stream):
            return "HDF5"
    with open_text(file) as text:
        head = text.read(HEAD)
    if matrix_market.BANNER.match(head):
        return "Matrix Market"
    return "svmlight" if "\0" not in head and svmlight.LINE.search(head) else None


def _zarr_root(file: Path) -> str | None:
    with zipfile.ZipFile(file) as zipped:
        marks = [name for name in zipped.namelist() if name.endswith(_ZARR_MARKS)]
    return min(marks, key=lambda name: name.count("/")).rpartition("/")[0] if marks else None


def _open(path: Path, options: Options, stack: contextlib.ExitStack) -> Contents | Table:
    if not path.is_file():
        return _open_folder(path, options)
    match _format_of(path):
        case ".npz":
            return npz.read(path, options)
        case "zarr":
            storage = import_optional("zarr.storage", "zarr")
            store = stack.enter_context(storage.ZipStore(path, mode="r"))
            return _read_zarr(store, _zarr_root(path), options)
        case "HDF5":
            group = stack.enter_context(hdf5.open_file(path))
            if "obs" in group or "X" in group:
                return annotated.read(group, options, lambda anndata: anndata.read_h5ad(path))
            return tenx.read(group, options)
        case "Parquet":
            return parquet.read(path, [path], options)
        case "Matrix Market":
            return matrix_market.read(path, options)
        case "svmlight":
            return svmlight.read(path, options)
    with open_text(path) as text:
        remark = "" if text.read(HEAD).strip() else " (the file is empty)"
    raise ValueError(
        f"unknown format{remark}: expected SciPy .npz, Matrix Market, svmlight, .h5ad, zarr, "
        "10x .h5, Parquet or a count folder"
    )


def _open_folder(path: Path, options: Options) -> Contents:
    if any((path / mark).exists() for mark in _ZARR_MARKS):
        return _read_zarr(path, None, options)
    # Spatial assays put Parquet files of positions beside their counts.
    if folders.has_matrix(path) or folders.count_folders_in(path):
        return folders.read(path, options)
    if files := parquet.files_in(path):
        return parquet.read(path, files, options)
    raise ValueError("unknown format: a folder must be a zarr store, or hold .mtx or Parquet files")


def _read_zarr(store: object, root: str | None, options: Options) -> Contents:
    zarr = import_optional("zarr", "zarr")
    # zarr 3 would parse the consolidated metadata of every array, needed or not.
    settings = {} if zarr.__version__.startswith("2.") else {"use_consolidated": False}
    group = zarr.open_group(store, mode="r", path=root, **settings)
    return annotated.read(group, options, lambda anndata: anndata.read_zarr(checked(group)))
