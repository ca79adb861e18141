"""AnnData: objects, `.h5ad` files and zarr stores, all decoded by the anndata package."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jitsparse._csr import CSRMatrix, as_csr, is_sparse
from jitsparse._data import column_data
from jitsparse._data.naming import Names
from jitsparse._io import contents, hdf5
from jitsparse._io.contents import Blocks, Contents, Found
from jitsparse._io.options import Options
from jitsparse._runtime.interop import optional

#: By place, a function that opens each matrix.
Matrices = Mapping[str, Callable[[], Any]]


def from_object(adata: Any, options: Options) -> Contents:
    """Read an `AnnData` in memory or backed."""
    matrices: dict[str, Callable] = {"X": lambda: adata.X}
    for part in "layers", "obsm":
        group = getattr(adata, part)
        matrices |= {f"{part}/{k}": functools.partial(group.get, k) for k in group if k is not None}
    if adata.raw is not None:
        matrices["raw/X"] = lambda: adata.raw.X
    return _contents(matrices, adata.obs, lambda raw: (adata.raw if raw else adata).var, options)


def read(store: Any, options: Options, read_whole: Callable[[Any], Any]) -> Contents:
    """Read an HDF5 or zarr group, touching only the parts that `options` ask for."""
    options.allow("AnnData files", "labels", "layer", "fields")
    anndata = optional("anndata", "anndata")
    if "obs" in store and not _is_group(store["obs"]):  # only a whole read decodes version 0.6
        return from_object(read_whole(anndata), options)
    nested = (f"{part}/{k}" for part in ("layers", "obsm") if part in store for k in store[part])
    places = [place for place in ("X", *nested, "raw/X") if place in store]
    matrices = {place: functools.partial(_opened, store, place) for place in places}
    obs = _Frame(store, "obs")
    return _contents(matrices, obs, lambda raw: _Frame(store, "raw/var" if raw else "var"), options)


def _opened(store: Any, place: str) -> Any:
    node, io = store[place], optional("anndata", "anndata").io
    if not _is_group(node):
        return hdf5.checked(node)
    if "indptr" not in node:
        return io.read_elem(node)
    for name in "indptr", "indices", "data":
        hdf5.checked(node[name])
    return io.sparse_dataset(node)


def _is_group(node: Any) -> bool:
    return hasattr(node, "keys")


class _Frame(Mapping):
    """A stored data frame, read column by column where its encoding allows that."""

    def __init__(self, store: Any, name: str) -> None:
        self._read, self._source = optional("anndata", "anndata").io.read_elem, {}
        self._names, self.index = [], None
        if name in store and store[name].attrs.get("encoding-version") == "0.2.0":
            self._source = group = store[name]
            self._names, self.index = list(group.attrs["column-order"]), self[group.attrs["_index"]]
        elif name in store:
            self._source, self._read = self._read(store[name]), lambda column: column
            self._names, self.index = list(self._source), self._source.index

    def __getitem__(self, name: str) -> Any:
        return self._read(self._source[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _contents(
    matrices: Matrices, obs: Any, var_of: Callable[[bool], Any], options: Options
) -> Contents:
    """`var_of` returns the frame of the columns, or that of the raw ones."""
    chosen: dict[Any, str]
    if options.fields is not None:
        chosen = options.choose({place: place for place in (*matrices, *map("obs/{}".format, obs))})
    elif unknown := [name for name in options.label_columns if name not in list(obs)]:
        raise ValueError(f"obs has no column {unknown[0]!r}; choose labels from {list(obs)}")
    else:
        labels = {name: f"obs/{name}" for name in options.label_columns}
        chosen = {None: _place_of(options.layer, matrices)} | labels
    names_of = functools.cache(lambda raw: _column_names(var_of(raw)))

    def find(label: str | None, place: str) -> Found:
        if place.startswith("obs/"):
            values, categories = _coded(obs[place.removeprefix("obs/")])
            return values, Names(label, categories)
        if (matrix := matrices[place]()) is None:
            raise ValueError(f"it has no X; choose a layer from {[*matrices][1:]}")
        if not place.startswith("obsm/"):
            return _blocks(matrix, place), names_of(place == "raw/X")._replace(label=label)
        names = Names(label, columns=_strings(getattr(matrix, "columns", None)))
        is_matrix = label is None or is_sparse(matrix) or hasattr(matrix, "format")
        return _blocks(matrix, place) if is_matrix else _numbers(matrix, place), names

    found = (find(label, place) for label, place in chosen.items())
    return Contents(found, _strings(obs.index), is_keyed=options.fields is not None)


def _strings(names: Any) -> list[str] | None:
    return None if names is None else list(map(str, names))


def _column_names(var: Any) -> Names:
    import pandas as pd

    if (columns := _strings(var.index)) is None:
        return Names()
    data = {str(name): pd.Series(var[name]) for name in var}
    return Names(columns=columns, column_data=column_data.checked(data, len(columns)) or None)


def _place_of(layer: str | None, places: Matrices) -> str:
    """Return the place of the matrix that `layer` names."""
    if layer is None:
        meant = ["X"]
    elif layer == "raw":
        meant = ["layers/raw", "raw/X"]
    else:
        meant = [f"layers/{layer}" if f"layers/{layer}" in places else layer]
    found = [place for place in meant if place in places]
    if len(found) > 1:
        raise ValueError("layer='raw' could mean 'layers/raw' or 'raw/X'; pass one of those")
    if not found:
        short = (p.removeprefix("layers/").removesuffix("/X") for p in places if p != "X")
        offered = sorted(short, key=lambda name: "/" in name)
        wanted = "X" if layer is None else f"layer {layer!r}"
        raise ValueError(f"it has no {wanted}; its layers are {offered}")
    return found[0]


def _blocks(matrix: Any, place: str) -> Blocks:
    if len(matrix.shape) != 2:
        raise ValueError(f"{place} is not a matrix; it has shape {matrix.shape}")
    if hasattr(matrix, "to_memory") and matrix.format == "csc":  # its rows cannot be streamed
        matrix = matrix.to_memory()
    if is_sparse(matrix) or hasattr(matrix, "iloc"):
        return Blocks.of(as_csr(matrix))
    entries = matrix.group["data"].shape[0] if hasattr(matrix, "group") else 0
    return Blocks(_rows(matrix, entries), (int(matrix.shape[0]), int(matrix.shape[1])), entries)


def _rows(matrix: Any, entries: int) -> Iterator[CSRMatrix]:
    """Read some rows at a time, so that neither a dense matrix's zeros nor a file fill memory."""
    n_rows, n_columns = matrix.shape
    size = entries if hasattr(matrix, "group") else n_rows * n_columns
    step = max(contents.BLOCK_ENTRIES * n_rows // max(size, 1), 1)
    for first in range(0, max(n_rows, 1), step):
        yield as_csr(matrix[first : min(first + step, n_rows)])


def _numbers(source: Any, place: str) -> np.ndarray:
    array = np.asarray(source)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{place} must hold numbers of one type; got {array.dtype}")
    return array


def _coded(source: Any) -> tuple[np.ndarray, list | None]:
    """Return a column of `obs` and its categories. A missing string is -1, as in pandas."""
    import pandas as pd

    column = pd.Series(source)
    if column.dtype.kind not in "biuf":
        column = column.astype("category").cat
        return column.codes.to_numpy(np.int64), column.categories.tolist()
    if column.hasnans and not isinstance(column.dtype, np.dtype):
        return column.to_numpy(np.float64, na_value=np.nan), None
    return np.array(column.to_numpy(getattr(column.dtype, "numpy_dtype", None))), None
