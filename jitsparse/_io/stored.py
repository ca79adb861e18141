"""Arrays, matrices and data frames in HDF5 or zarr. Nothing is opened until it is asked for."""

import asyncio
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from jitsparse._csr import CSRMatrix
from jitsparse._csr.convert import from_compressed
from jitsparse._io import contents, hdf5
from jitsparse._io.contents import Blocks
from jitsparse._ops.structure.checks import check_indptr
from jitsparse._runtime.arguments import check_shape
from jitsparse._runtime.dtypes import numpy_index_dtype
from jitsparse._runtime.interop import import_optional

#: A group or an array, of h5py or of zarr.
Node = Any

_ZARR_METADATA = re.compile(r"zarr\.json|\..*")
_LEVELS = "__categories"  # where anndata 0.7 and SeuratDisk name the codes of a column


def is_group(node: Node) -> bool:
    return hasattr(node, "keys")


def member_names(group: Node) -> list[str]:
    """List a group without opening its members. Iterating in zarr 3 fails if one is unreadable."""
    if not hasattr(getattr(group, "store", None), "list_dir"):
        return list(group)

    async def list_directory() -> list[str]:
        return [name async for name in group.store.list_dir(group.path)]

    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread runs an event loop already
        names = thread.submit(asyncio.run, list_directory()).result()
    return sorted(name for name in names if not _ZARR_METADATA.fullmatch(name))


def _is_hdf5(node: Node) -> bool:
    return hasattr(node, "file")


def _codecs(array: Node) -> list[Any]:
    """Return the codecs of an array of zarr 3, or of zarr 2, which anndata 0.11 needs."""
    compressors = array.compressors if hasattr(array, "compressors") else [array.compressor]
    return [*(array.filters or ()), *compressors]


def checked(node: Node) -> Node:
    """Return an array or group, unless something in it cannot, or must not, be decoded."""
    if is_group(node):
        for name in node:
            checked(node[name])
    elif _is_hdf5(node):
        hdf5.check(node)
    elif any(getattr(codec, "codec_id", None) == "pickle" for codec in _codecs(node)):
        raise ValueError(f"{node.name} holds pickled objects, which are never loaded")
    return node


def attribute(node: Node, name: str) -> list[str]:
    """Return the strings in an attribute. Other languages write one as a vector, or as bytes."""
    items = np.atleast_1d(node.attrs.get(name, [])).tolist()
    decoded = [item.decode() if isinstance(item, bytes) else item for item in items]
    return [item for item in decoded if isinstance(item, str)]


def encoding_of(node: Node, *known: str) -> str | None:
    """Return the `encoding-type` of a node, if it has one, which must be `known`."""
    encoding = next(iter(attribute(node, "encoding-type")), None)
    if encoding is not None and encoding not in known:
        raise ValueError(f"{node.name} has the encoding-type {encoding!r}; expected one of {known}")
    return encoding


def element(node: Node) -> Any:
    """Read an array, or anything that anndata has encoded."""
    if "encoding-type" in checked(node).attrs:
        return import_optional("anndata", "anndata").io.read_elem(node)
    if _is_hdf5(node) and node.dtype.kind in "OS":
        return node.asstr("utf-8")[()]
    return np.char.decode(node[...]) if node.dtype.kind == "S" else node[...]


def compressed(group: Node, shape: tuple[int, int], format: str = "csr") -> Blocks:
    """Return the matrix in a group's `indptr`, `indices` and `data`. Only CSR can be streamed."""
    check_shape(*shape)
    indptr, indices, data = (checked(group[name]) for name in ("indptr", "indices", "data"))
    by_column = format == "csc"
    (nnz,) = data.shape
    n_major = shape[1] if by_column else shape[0]
    if indices.shape != data.shape or indptr.shape != (n_major + 1,):
        raise ValueError(
            f"{group.name} has {indptr.shape[0]} in its indptr, {indices.shape[0]} indices and "
            f"{nnz} values, which do not fit a {format.upper()} matrix of shape {shape}"
        )

    def blocks() -> Iterator[CSRMatrix]:
        bounds = indptr[...].astype(np.int64, casting="same_kind")
        check_indptr(torch.from_numpy(bounds), n_major, min(nnz, int(bounds[-1])))
        step = nnz + 1 if by_column else contents.BLOCK_ENTRIES
        cuts = np.searchsorted(bounds, np.arange(step, bounds[-1], step)).tolist()
        for first, last in itertools.pairwise([0, *cuts, n_major]):
            start, stop = int(bounds[first]), int(bounds[last])
            block_indptr = (bounds[first : last + 1] - start).astype(numpy_index_dtype(nnz))
            block_indices = _read_range(indices, start, stop)
            block_values = _read_range(data, start, stop)
            if not _is_hdf5(indices):
                _check_no_chunk_is_lost(indices, block_indices, block_indptr)
            block_shape = shape if by_column else (last - first, shape[1])
            yield from_compressed(
                block_indptr, block_indices, block_values, block_shape, by_column=by_column
            )

    return Blocks(blocks(), shape, nnz, data.dtype)


def _check_no_chunk_is_lost(array: Node, indices: np.ndarray, indptr: np.ndarray) -> None:
    """zarr reads a missing chunk as zeros, which show as an index of 0 twice in one row."""
    repeats = np.flatnonzero((indices[1:] == 0) & (indices[:-1] == 0)) + 1
    if not np.isin(repeats, indptr).all():
        raise ValueError(f"{array.name} repeats the index 0 in a row, so a chunk seems to be lost")


def _read_range(vector: Node, start: int, stop: int) -> np.ndarray:
    return hdf5.read_range(vector, start, stop) if _is_hdf5(vector) else vector[start:stop]


class Frame(Mapping):
    """A data frame, read a column at a time. It may lack its index, or be missing altogether."""

    def __init__(self, store: Node, place: str) -> None:
        self._group = store[place] if place in store else dict[str, Any]()
        self._names = member_names(self._group)
        index = ["_index", "index"]  # what the index may be called
        if place in store:
            encoding_of(self._group, "dataframe", "dict")
            index = attribute(self._group, "_index") or index
            if "column-order" in store[place].attrs:
                self._names = attribute(self._group, "column-order")
            else:
                self._names = [name for name in self._names if name not in (*index, _LEVELS)]
        self._index = next((name for name in index if name in self._group), None)
        #: The number of rows, if there is an index.
        self.length = None if self._index is None else _length(self._group[self._index])

    @functools.cached_property
    def index(self) -> Any:
        return None if self._index is None else self[self._index]

    def __getitem__(self, name: str) -> Any:
        import pandas as pd

        node = self._group[name]
        if self.length is not None and _length(node) not in (None, self.length):
            raise ValueError(f"{node.name} has {_length(node)} rows, but its index {self.length}")
        if _LEVELS not in self._group or name not in self._group[_LEVELS]:
            return element(node)
        codes = np.maximum(element(node).astype(np.int64), -1)  # R's NA is the least integer
        levels = self._group[_LEVELS][name]
        is_ordered = bool(np.any(levels.attrs.get("ordered", False)))
        return pd.Categorical.from_codes(codes, element(levels), ordered=is_ordered)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class ModalityFrame(Mapping):
    """The `obs` of one modality of a MuData, and then columns that only its shared `obs` has."""

    def __init__(self, modality: Frame, shared: Frame, shared_names: list[str]) -> None:
        self._modality = modality
        self._shared = shared
        self._names = list(dict.fromkeys([*modality, *shared_names]))
        self.length = modality.length

    @property
    def index(self) -> Any:
        return self._modality.index

    def __getitem__(self, name: str) -> Any:
        import pandas as pd

        if name in list(self._modality):
            return self._modality[name]
        cells, all_cells = pd.Index(self.index), pd.Index(self._shared.index)
        column = pd.Series(self._shared[name])
        if cells.equals(all_cells):
            return column
        if not (all_cells.is_unique and cells.isin(all_cells).all()):
            raise ValueError(
                f"{name!r} is only in the shared obs, which does not name each of the modality's "
                "cells once; make the names unique, and update the MuData before saving it"
            )
        return column.take(all_cells.get_indexer(cells))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _length(column: Node) -> int | None:
    if not is_group(column):
        return column.shape[0]
    return next((column[name].shape[0] for name in ("codes", "values") if name in column), None)
