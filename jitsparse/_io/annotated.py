"""AnnData: objects, `.h5ad` files and zarr stores, all decoded by the anndata package."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jitsparse._csr import CSRMatrix, as_csr, is_sparse
from jitsparse._io import contents, hdf5
from jitsparse._io.contents import Contents, Label, Options, optional


def from_object(adata: Any, options: Options) -> Contents:
    """Read an `AnnData` in memory or backed."""
    places: dict[str, Callable] = {"X": lambda: adata.X}
    places |= {f"layers/{k}": lambda k=k: adata.layers[k] for k in adata.layers if k is not None}
    places |= {f"obsm/{key}": lambda key=key: adata.obsm[key] for key in adata.obsm}
    if adata.raw is not None:
        places["raw/X"] = lambda: adata.raw.X
    place = _choose(places, options.layer)
    if (matrix := places[place]()) is None:
        raise ValueError(f"it has no X; choose a layer from {[*places][1:]}")
    columns = (adata.raw if place == "raw/X" else adata).var_names
    return _contents(matrix, place, adata.obs_names, columns, adata.obs, options)


def read(store: Any, options: Options, read_whole: Callable[[Any], Any]) -> Contents:
    """Read an HDF5 or zarr group, touching only the parts that `options` ask for."""
    options.allow("AnnData files", "labels", "layer")
    anndata = optional("anndata", "anndata")
    if "obs" in store and not _is_group(store["obs"]):  # only a whole read decodes version 0.6
        return from_object(read_whole(anndata), options)
    nested = (
        f"{part}/{key}" for part in ("layers", "obsm") if part in store for key in store[part]
    )
    place = _choose([name for name in ("X", *nested, "raw/X") if name in store], options.layer)
    matrix = node = store[place]
    if not _is_group(node):
        hdf5.checked(node)
    elif "indptr" in node:
        for name in "indptr", "indices", "data":
            hdf5.checked(node[name])
        matrix = anndata.io.sparse_dataset(node)
    else:
        matrix = anndata.io.read_elem(node)
    obs, var = (_Frame(store, name) for name in ("obs", "raw/var" if place == "raw/X" else "var"))
    return _contents(matrix, place, obs.index, var.index, obs, options)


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


def _choose(places: Any, layer: str | None) -> str:
    """Return the path of the matrix that `layer` names."""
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


def _contents(
    matrix: Any, place: str, rows: Any, columns: Any, obs: Any, options: Options
) -> Contents:
    if place.startswith("obsm/"):
        columns = getattr(matrix, "columns", None)
    if len(matrix.shape) != 2:
        raise ValueError(f"{place} is not a matrix; it has shape {matrix.shape}")
    shape = int(matrix.shape[0]), int(matrix.shape[1])
    labels = [_label(obs, name, shape[0]) for name in options.label_columns]
    rows, columns = (None if names is None else list(map(str, names)) for names in (rows, columns))
    whole = is_sparse(matrix) or hasattr(matrix, "iloc")
    if hasattr(matrix, "to_memory") and matrix.format == "csc":  # its rows cannot be streamed
        matrix, whole = matrix.to_memory(), True
    entries = matrix.group["data"].shape[0] if hasattr(matrix, "group") else 0
    blocks = [as_csr(matrix)] if whole else _blocks(matrix, entries)
    return Contents(blocks, shape, labels, rows, columns, entries=entries)


def _blocks(matrix: Any, entries: int) -> Iterator[CSRMatrix]:
    """Read some rows at a time, so that neither a dense matrix's zeros nor a file fill memory."""
    n_rows, n_columns = matrix.shape
    size = entries if hasattr(matrix, "group") else n_rows * n_columns
    step = max(contents.BLOCK_ENTRIES * n_rows // max(size, 1), 1)
    for first in range(0, max(n_rows, 1), step):
        yield as_csr(matrix[first : min(first + step, n_rows)])


def _label(obs: Any, name: str, n_rows: int) -> Label:
    """Return a column of `obs`. Strings become codes, and a missing one -1, as in pandas."""
    import pandas as pd

    if name not in list(obs):
        raise ValueError(f"obs has no column {name!r}; choose labels from {list(obs)}")
    column = pd.Series(obs[name])
    if len(column) != n_rows:
        raise ValueError(f"the matrix has {n_rows} rows, but {name!r} has {len(column)}")
    if column.dtype.kind not in "biuf":
        column = column.astype("category").cat
        return Label(column.codes.to_numpy(np.int64), name, column.categories.tolist())
    if column.hasnans and not isinstance(column.dtype, np.dtype):
        return Label(column.to_numpy(np.float64, na_value=np.nan), name)
    return Label(np.array(column.to_numpy(getattr(column.dtype, "numpy_dtype", None))), name)
