"""AnnData's `.h5ad` files, in the current layout and in those before version 0.8."""

from typing import Any

import numpy as np

from jitsparse._io import hdf5
from jitsparse._io.contents import Contents, Request, encode_labels, strings


def read(file: Any, request: Request) -> Contents:
    request.allow(".h5ad files", "labels", "layer")
    matrix = _matrix(file, request.layer)
    if _is_array(matrix):
        (n_rows, n_columns), blocks = matrix.shape, hdf5.dense_blocks(matrix)
    else:
        attributes = matrix.attrs
        format = _text(attributes.get("encoding-type", attributes.get("h5sparse_format")))[:3]
        if format not in ("csr", "csc"):
            raise ValueError(f"{matrix.name} is not a CSR, CSC or dense matrix")
        n_rows, n_columns = map(int, attributes.get("shape", attributes.get("h5sparse_shape")))
        blocks = hdf5.sparse_blocks(matrix, (n_rows, n_columns), format, request.block_entries)
    var = file.get("raw/var", file.get("raw.var")) if request.layer == "raw" else file.get("var")
    contents = Contents(blocks, (n_rows, n_columns), columns=_row_names(var))
    if request.labels is not None:
        labels, contents.classes = _labels(file, request.labels)
        if labels.shape != (n_rows,):
            raise ValueError(
                f"the matrix has {n_rows} rows, but the labels have shape {labels.shape}"
            )
        contents.labels = labels
    return contents


def _is_array(node: Any) -> bool:
    return hasattr(node, "dtype")


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _matrix(file: Any, layer: str | None) -> Any:
    matrices = {None: file.get("X"), "raw": file.get("raw/X", file.get("raw.X"))}
    matrices = dict(file.get("layers", {})) | {k: v for k, v in matrices.items() if v is not None}
    if layer not in matrices:
        wanted = "X" if layer is None else f"layer {layer!r}"
        raise ValueError(
            f"it has no {wanted}; its layers are {[name for name in matrices if name]}"
        )
    return matrices[layer]


def _row_names(frame: Any) -> list[str] | None:
    if frame is None:
        return None
    if _is_array(frame):
        return strings(frame[frame.dtype.names[0]])
    return _values(frame, _text(frame.attrs["_index"]))


def _values(group: Any, name: str) -> list:
    """Return a plain, nullable or categorical array as a list."""
    node = group[name]
    if not _is_array(node) and "codes" in node:
        return np.array(_values(node, "categories"), object)[node["codes"][()]].tolist()
    return strings(hdf5.checked(node if _is_array(node) else node["values"])[()])


def _labels(file: Any, name: str) -> tuple[np.ndarray, list | None]:
    """Return an `obs` column. Missing categories and strings get the code -1, as in pandas."""
    obs = file["obs"]
    present = obs.dtype.names[1:] if _is_array(obs) else list(map(_text, obs.attrs["column-order"]))
    if name not in present:
        raise ValueError(f"obs has no column {name!r}; its columns are {list(present)}")
    column = obs[name]
    if not _is_array(column):
        if "codes" in column:
            return column["codes"][()].astype(np.int64), _values(column, "categories")
        return _nullable(column["values"][()], column["mask"][()])
    categories = f"uns/{name}_categories" if _is_array(obs) else f"obs/__categories/{name}"
    if column.dtype.kind == "i" and categories in file:
        return column[()].astype(np.int64), _values(file, categories)
    return encode_labels(column[()])


def _nullable(values: np.ndarray, missing: np.ndarray) -> tuple[np.ndarray, list | None]:
    known, classes = encode_labels(values[~missing])
    if not missing.any():
        return known, classes
    labels = np.full(len(values), np.nan if classes is None else -1)
    labels[~missing] = known
    return labels, classes
