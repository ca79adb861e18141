"""Cell Ranger's `.h5` files, which store features × cells, and its choice of feature types."""

import warnings
from typing import Any

import numpy as np

from jitsparse._data import column_data
from jitsparse._data.naming import Names
from jitsparse._io import stored
from jitsparse._io.contents import Blocks, Contents
from jitsparse._io.options import Options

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
    matrix = stored.compressed(group, (n_cells, n_features))
    data = {key: own for key, places in _FACTS.items() if (own := _strings(group, *places))}
    names = Names(
        columns=_strings(group, "features/id", "genes"),
        column_data=column_data.checked(data, n_features) or None,
    )
    if (barcodes := _strings(group, "barcodes")) is None:
        options.warn_unnamed("rows", f"{group.name} has no barcodes")
    if names.columns is None:
        options.warn_unnamed("columns", f"{group.name} has neither features/id nor genes")
    return Contents.of(*keep_type(matrix, names, options.feature_type), barcodes, options)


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
    return stored.checked(group[present[0]]).asstr("utf-8")[()].tolist() if present else None
