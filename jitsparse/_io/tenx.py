"""Cell Ranger's `.h5` files, which store features × cells, and its choice of feature types."""

import warnings

import numpy as np

from jitsparse._data import column_data
from jitsparse._data.naming import Names
from jitsparse._io import stored
from jitsparse._io.contents import Blocks, Contents
from jitsparse._io.options import Options
from jitsparse._io.stored import Node

#: Keys of `column_data`, as scanpy names them.
SYMBOLS, TYPES, GENOME = "gene_symbols", "feature_types", "genome"
#: Where each lies in a file of Cell Ranger 3, or else of Cell Ranger 2.
_COLUMN_DATA = {
    SYMBOLS: ["features/name", "gene_names"],
    TYPES: ["features/feature_type"],
    GENOME: ["features/genome"],
}


def read(file: Node, options: Options) -> Contents:
    """Read a file of version 3, which has one matrix, or of version 2, with one for each genome."""
    options.allow("10x .h5 files", "layer", "feature_type", "fields")
    groups = [name for name, node in file.items() if stored.is_group(node) and "indptr" in node]
    if not groups:
        raise ValueError(f"unknown format: neither .h5ad nor a 10x file; it holds {list(file)}")
    if options.layer not in groups and len(groups) > 1:
        raise ValueError(f"choose one of its genomes with layer=: {groups}")
    group = file[options.layer if options.layer in groups else groups[0]]

    n_features, n_cells = map(int, group["shape"][()])
    matrix = stored.compressed(group, (n_cells, n_features))
    names = _feature_names(group, n_features)
    barcodes = _strings(group, ["barcodes"])
    if barcodes is None:
        options.warn_unnamed("rows", f"{group.name} has no barcodes")
    if names.columns is None:
        options.warn_unnamed("columns", f"{group.name} has neither ids nor names of features")

    if options.layer is not None and options.layer not in groups:
        genomes = _column_values(names, GENOME)
        if options.layer not in genomes:
            offered = [genome for genome in genomes if genome] or groups
            raise ValueError(f"choose one of its genomes with layer=: {offered}")
        matrix, names = _keep_columns(matrix, names, GENOME, options.layer)
    matrix, names = keep_type(matrix, names, options.feature_type)
    return Contents.of(matrix, names, barcodes, options)


def keep_type(matrix: Blocks, names: Names, feature_type: str | None) -> tuple[Blocks, Names]:
    """Keep the columns of one feature type, or all with a warning if they are of several."""
    types = _column_values(names, TYPES)
    if feature_type is None:
        if len(types) > 1:
            warnings.warn(
                f"the columns are of several types, {types}; keep one with feature_type=",
                stacklevel=2,
            )
        return matrix, names
    if feature_type not in types:
        raise ValueError(f"it has no feature_type {feature_type!r}; choose from {types}")
    return _keep_columns(matrix, names, TYPES, feature_type)


def _column_values(names: Names, key: str) -> list[str]:
    """Return the distinct values of one array of `column_data`."""
    return list(dict.fromkeys((names.column_data or {}).get(key, ())))


def _keep_columns(matrix: Blocks, names: Names, key: str, value: str) -> tuple[Blocks, Names]:
    """Keep the columns for which `column_data[key]` is `value`."""
    kept = np.flatnonzero((names.column_data or {})[key] == value)
    blocks = (block[:, kept] for block in matrix.blocks)
    columns = None if names.columns is None else [names.columns[column] for column in kept]
    names = names._replace(columns=columns, column_data=column_data.take(names.column_data, kept))
    return Blocks(blocks, (matrix.shape[0], len(kept))), names


def _feature_names(group: Node, n_features: int) -> Names:
    data = {}
    for key, places in _COLUMN_DATA.items():
        if values := _strings(group, places):
            data[key] = values
    arrays = column_data.checked(data, n_features)
    ids = _strings(group, ["features/id", "genes"])
    return Names(columns=ids or data.get(SYMBOLS), column_data=arrays or None)


def _strings(group: Node, places: list[str]) -> list[str] | None:
    """Return the strings at the first of some places that a group has."""
    for place in places:
        if place in group:
            return stored.checked(group[place]).asstr("utf-8")[()].tolist()
    return None
