"""AnnData: objects, `.h5ad` files and zarr stores, and the modalities of a MuData."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jitsparse._csr import CSRMatrix, as_csr, is_sparse
from jitsparse._data import column_data
from jitsparse._data.naming import Names
from jitsparse._io import contents, stored
from jitsparse._io.contents import Blocks, Contents, NamedValues, check_count
from jitsparse._io.options import Options, key_of
from jitsparse._runtime.interop import import_optional

_AXES = "rows", "columns"

#: By place, a function that opens each matrix.
Matrices = Mapping[str, Callable[[], Any]]


def from_object(adata: Any, options: Options) -> Contents:
    """Read an `AnnData` in memory or backed."""
    matrices: dict[str, Callable] = {"X": lambda: adata.X}
    for part in "layers", "obsm":
        group = getattr(adata, part)
        for name in group:
            if name is not None:  # anndata may list X among the layers, under that key
                matrices[f"{part}/{name}"] = functools.partial(group.get, name)
    if adata.raw is not None:
        matrices["raw/X"] = lambda: adata.raw.X
    return _contents(matrices, adata.obs, lambda raw: (adata.raw if raw else adata).var, options)


def read(store: stored.Node, options: Options, read_whole: Callable[[Any], Any]) -> Contents:
    """Read an HDF5 or zarr group, touching only the parts that `options` ask for.

    `read_whole` takes the anndata package, and has that read a file from before its version 0.7.
    """
    options.allow("AnnData files", "labels", "layer", "fields")
    if "mod" in store and "X" not in store:
        return _read_modality(store, options)
    if any(name in store and not stored.is_group(store[name]) for name in ("obs", "var")):
        return from_object(read_whole(import_optional("anndata", "anndata")), options)
    return _read_group(store, stored.Frame(store, "obs"), options)


def _read_group(
    store: stored.Node, obs: stored.Frame | stored.ModalityFrame, options: Options
) -> Contents:
    places = ["X"] if "X" in store else []
    for part in "layers", "obsm":
        if part in store:
            places += [f"{part}/{name}" for name in stored.member_names(store[part])]
    if "raw/X" in store:
        places.append("raw/X")
    var_of = functools.cache(lambda raw: stored.Frame(store, "raw/var" if raw else "var"))

    def opened(place: str) -> Any:
        """Open a matrix, and compare its shape with the frames before any of them is read."""
        matrix = _matrix(store[place])
        width = None if place.startswith("obsm/") else var_of(place == "raw/X").length
        for named, count, what in zip((obs.length, width), matrix.shape, _AXES, strict=False):
            if named is not None:
                check_count(named, count, what)
        return matrix

    matrices = {place: functools.partial(opened, place) for place in places}
    return _contents(matrices, obs, var_of, options)


def _read_modality(store: stored.Node, options: Options) -> Contents:
    """Read the AnnData within a MuData that `layer` begins with."""
    modalities = stored.member_names(store["mod"])
    offered = [f"mod/{name}" for name in modalities]
    layer = options.layer or ""
    chosen = next((place for place in offered if f"{layer}/".startswith(f"{place}/")), None)
    if chosen is None:
        raise ValueError(f"choose one of its modalities with layer=: {offered}")
    options = replace(options, layer=layer[len(chosen) + 1 :] or None)

    # The shared obs repeats the columns of each modality, as "rna:type". Only a name brings those.
    shared = stored.Frame(store, "obs")
    prefixes = tuple(f"{name}:" for name in modalities)
    named = {*options.label_columns, *map(key_of, options.places)}
    shared_names = [name for name in shared if name in named or not name.startswith(prefixes)]
    obs = stored.ModalityFrame(stored.Frame(store[chosen], "obs"), shared, shared_names)
    return _read_group(store[chosen], obs, options)


def _matrix(node: stored.Node) -> Any:
    """Return a sparse matrix as blocks, a dense one as it is stored, or a data frame."""
    if not stored.is_group(node):
        stored.encoding_of(node, "array", "string-array", "rec-array")
        return stored.checked(node)
    if "indptr" not in node:
        stored.encoding_of(node, "dataframe")
        return stored.element(node)
    encoding = stored.encoding_of(node, "csr_matrix", "csc_matrix")
    format = encoding or stored.attribute(node, "h5sparse_format")[0]
    n_rows, n_columns = map(int, node.attrs["shape" if encoding else "h5sparse_shape"])
    return stored.compressed(node, (n_rows, n_columns), format[:3])


def _contents(
    matrices: Matrices, obs: Any, var_of: Callable[[bool], Any], options: Options
) -> Contents:
    """`var_of` returns the frame of the columns, or that of the raw ones."""
    places = _choose_places(matrices, list(obs), options)
    opened = {place: matrices[place]() for place in places.values() if place in matrices}
    column_names_of = functools.cache(lambda raw: _column_names(var_of(raw), options))
    if obs.index is None:
        options.warn_unnamed("rows", "it has no obs with an index")

    def read_field(label: str | None, place: str) -> NamedValues:
        if place.startswith("obs/"):
            values, names = _coded(obs[place.removeprefix("obs/")])
            return values, names._replace(label=label)
        matrix = opened[place]
        if matrix is None:
            raise ValueError(f"it has no X; choose a layer from {[*matrices][1:]}")
        if not place.startswith("obsm/"):
            return _blocks(matrix, place), column_names_of(place == "raw/X")._replace(label=label)
        names = Names(label, columns=_strings(getattr(matrix, "columns", None)))
        is_matrix = label is None or _is_sparse(matrix)
        return _blocks(matrix, place) if is_matrix else _numbers(matrix, place), names

    fields = itertools.starmap(read_field, places.items())
    return Contents(fields, _strings(obs.index), is_keyed=options.fields is not None)


def _choose_places(matrices: Matrices, obs_columns: list[str], options: Options) -> dict[Any, str]:
    """Return where each field lies, by its label. The matrix of a tuple has the label None."""
    if options.is_survey:
        layers = [place for place in matrices if not place.startswith("obsm/")]
        return {place: place for place in (*layers, *(f"obs/{name}" for name in obs_columns))}
    options.refuse_layer_with_fields(options.layer)
    if options.fields is not None:
        places = [*matrices, *(f"obs/{name}" for name in obs_columns)]
        return options.choose({place: place for place in places})
    if unknown := [name for name in options.label_columns if name not in obs_columns]:
        raise ValueError(f"obs has no column {unknown[0]!r}; choose labels from {obs_columns}")
    labels = {name: f"obs/{name}" for name in options.label_columns}
    return {None: _place_of(options.layer, matrices)} | labels


def _strings(names: Iterable | None) -> list[str] | None:
    return None if names is None else list(map(str, names))


def _column_names(var: Any, options: Options) -> Names:
    import pandas as pd

    if (columns := _strings(var.index)) is None:
        options.warn_unnamed("columns", "it has no var with an index")
        return Names()
    data = column_data.checked({str(name): pd.Series(var[name]) for name in var}, len(columns))
    return Names(columns=columns, column_data=data or None)


def _place_of(layer: str | None, places: Matrices) -> str:
    """Return the place of the matrix that `layer` names."""
    if layer is None:
        meant = ["X"]
    elif layer == "raw":
        meant = ["layers/raw", "raw/X"]
    else:
        meant = [f"layers/{layer}" if f"layers/{layer}" in places else layer]
    matches = [place for place in meant if place in places]
    if len(matches) > 1:
        raise ValueError("layer='raw' could mean 'layers/raw' or 'raw/X'; pass one of those")
    if not matches:
        others = [place for place in places if place != "X"]
        short = [place.removeprefix("layers/").removesuffix("/X") for place in others]
        offered = sorted(short, key=lambda name: "/" in name)
        wanted = "X" if layer is None else f"layer {layer!r}"
        raise ValueError(f"it has no {wanted}; its layers are {offered}")
    return matches[0]


def _is_sparse(matrix: Any) -> bool:
    if hasattr(matrix, "compute"):  # dask
        matrix = matrix[:0].compute()
    return isinstance(matrix, Blocks) or is_sparse(matrix) or hasattr(matrix, "format")


def _blocks(matrix: Any, place: str) -> Blocks:
    if isinstance(matrix, Blocks):
        return matrix
    if len(matrix.shape) != 2:
        raise ValueError(f"{place} is not a matrix; it has shape {matrix.shape}")
    if is_sparse(matrix) or hasattr(matrix, "iloc"):
        return Blocks.of(as_csr(matrix))
    shape = int(matrix.shape[0]), int(matrix.shape[1])
    if hasattr(matrix, "group"):  # backed
        return stored.compressed(matrix.group, shape, matrix.format)
    return Blocks(_rows(matrix), shape, dtype=matrix.dtype)


def _rows(matrix: Any) -> Iterator[CSRMatrix]:
    """Read some rows at a time, so that a dense matrix's zeros never fill memory."""
    n_rows, n_columns = matrix.shape
    if hasattr(matrix, "compute"):  # dask
        bounds = itertools.pairwise(itertools.accumulate(matrix.chunks[0], initial=0))
        return (as_csr(matrix[first:last].compute()) for first, last in bounds)
    step = max(contents.BLOCK_ENTRIES // max(n_columns, 1), 1)
    firsts = range(0, max(n_rows, 1), step)
    return (as_csr(matrix[first : min(first + step, n_rows)]) for first in firsts)


def _numbers(source: Any, place: str) -> np.ndarray:
    array = np.asarray(source)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{place} must hold numbers of one type; got {array.dtype}")
    return array


def _coded(source: Any) -> tuple[np.ndarray, Names]:
    """Return a column of `obs` and its categories. A missing string is -1, as in pandas."""
    import pandas as pd

    column = pd.Series(source)
    if column.dtype.kind not in "biuf":
        coded = column.astype("category").cat
        names = Names(categories=coded.categories.tolist(), is_ordered=bool(coded.ordered))
        return coded.codes.to_numpy(np.int64), names
    if column.hasnans and not isinstance(column.dtype, np.dtype):
        return column.to_numpy(np.float64, na_value=np.nan), Names()
    return np.array(column.to_numpy(getattr(column.dtype, "numpy_dtype", None))), Names()
