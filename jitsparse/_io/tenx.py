"""Cell Ranger's `.h5` files, which store features × cells, and its choice of feature types."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from jitsparse._csr import CSRMatrix
from jitsparse._csr.convert import from_compressed
from jitsparse._data import column_data
from jitsparse._data.naming import Names
from jitsparse._io import contents, hdf5
from jitsparse._io.contents import Blocks, Contents
from jitsparse._io.options import Options
from jitsparse._ops import structure
from jitsparse._runtime.interop import index_type

#: Keys of `column_data`, as scanpy names them.
SYMBOLS, TYPES = "gene_symbols", "feature_types"
_FACTS = {
    SYMBOLS: ["features/name", "gene_names"],
    TYPES: ["features/feature_type"],
    "genome": ["features/genome"],
}


def read(file: Any, options: Options) -> Contents:
    options.allow("10x .h5 files", "layer", "feature_type", "fields")
    groups = [name for name, node in file.items() if hasattr(node, "keys") and "indptr" in node]
    if not groups:  # version 3 has "matrix", and version 2 a group for each genome
        raise ValueError(f"unknown format: neither .h5ad nor a 10x file; it holds {list(file)}")
    if options.layer not in groups and (options.layer is not None or len(groups) > 1):
        raise ValueError(f"choose one of its genomes with layer=: {groups}")
    group = file[options.layer or groups[0]]
    n_features, n_cells = map(int, group["shape"][()])
    shape = n_cells, n_features
    matrix = Blocks(_blocks(group, shape), shape, len(hdf5.checked(group["data"])))
    data = {key: own for key, places in _FACTS.items() if (own := _strings(group, *places))}
    names = Names(
        columns=_strings(group, "features/id", "genes"),
        column_data=column_data.checked(data, n_features) or None,
    )
    matrix, names = keep_type(matrix, names, options.feature_type)
    return Contents.of(matrix, names, _strings(group, "barcodes"), options)


def keep_type(matrix: Blocks, names: Names, wanted: str | None) -> tuple[Blocks, Names]:
    """Keep the columns of one feature type, or all with a warning if they are of several."""
    types = (names.column_data or {}).get(TYPES, np.empty(0))
    present = list(dict.fromkeys(types))
    if wanted is None:
        if len(present) > 1:
            warnings.warn(
                f"the columns are of several types, {present}; keep one with feature_type=",
                stacklevel=2,
            )
        return matrix, names
    if wanted not in present:
        raise ValueError(f"it has no feature_type {wanted!r}; choose from {present}")
    kept = np.flatnonzero(types == wanted)
    blocks = Blocks((block[:, kept] for block in matrix.blocks), (matrix.shape[0], len(kept)))
    return blocks, names._replace(
        columns=names.columns and [names.columns[i] for i in kept],
        column_data=column_data.take(names.column_data, kept),
    )


def _strings(group: Any, *names: str) -> list[str] | None:
    present = [name for name in names if name in group]
    return hdf5.checked(group[present[0]]).asstr("utf-8")[()].tolist() if present else None


def _blocks(group: Any, shape: tuple[int, int]) -> Iterator[CSRMatrix]:
    indptr, indices, data = (hdf5.checked(group[name]) for name in ("indptr", "indices", "data"))
    if indices.shape != data.shape:
        raise ValueError(f"{group.name} has {len(indices)} indices but {len(data)} values")
    indptr, step = indptr[()].astype(np.int64, casting="same_kind"), contents.BLOCK_ENTRIES
    structure.check_indptr(torch.from_numpy(indptr), shape[0], len(data))
    cuts = np.searchsorted(indptr, np.arange(step, len(data), step)).tolist()
    for first, last in itertools.pairwise([0, *cuts, shape[0]]):
        bounds = indptr[first : last + 1]
        entries = slice(bounds[0], bounds[-1])
        arrays = (bounds - bounds[0]).astype(index_type(len(data))), indices[entries], data[entries]
        yield from_compressed(*arrays, (last - first, shape[1]))
