"""A table as an `AnnData`, in types that anndata can also write to a file."""

import itertools
import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr.sources import warn_if_large
from jitsparse._data.field import Field, RowNames
from jitsparse._data.table import Table
from jitsparse._runtime.arguments import ceil_div
from jitsparse._runtime.interop import import_optional, to_host_array

#: An array, or one of pandas' own, that can be a column of a data frame.
FrameColumn = Any

DASK_BLOCK_BYTES = 32 << 20


def to_anndata(table: Table, *, lazy: bool) -> Any:
    """Return a copy of a table as an `AnnData`. If it is `lazy`, its matrices are dask arrays."""
    anndata = import_optional("anndata", "anndata")
    pd = import_optional("pandas", "pandas")
    export_matrix = _dask_matrix if lazy else _scipy_matrix
    row_names = range(len(table)) if table.row_names is None else RowNames(table.row_names)
    obs_names = pd.Index(list(map(str, row_names)), dtype=object)

    layers, obs, obsm, uns = {}, {}, {}, {}
    for key, field in table.fields.items():
        if key == table.main_key:
            continue
        label = table.label(key)
        name = label if isinstance(label, str) else f"field{label}"
        columns = field.names.columns
        if field.is_sparse and _is_layer(field, table.main):
            layers[name] = export_matrix(field)
        elif field.is_sparse:
            obsm[name] = export_matrix(field)
            if columns is not None:  # a sparse obsm has no place for them
                uns[f"{name}_columns"] = np.array(columns, object)
        elif field.is_list or field.reader.row_shape == ():
            obs[name] = _obs_column(field)
        else:
            values = _with_nan(_array(field.read()), field.missing)
            obsm[name] = values if columns is None else pd.DataFrame(values, obs_names, columns)

    obs_frame = pd.DataFrame(obs, obs_names)
    if not table.has_matrix:
        return anndata.AnnData(obs=obs_frame, obsm=obsm)
    var, varm = _var_and_varm(table.main)
    X = export_matrix(table.main)
    return anndata.AnnData(X, obs_frame, var, layers=layers, obsm=obsm, varm=varm, uns=uns)


def _is_layer(field: Field, main: Field) -> bool:
    return field.width == main.width and field.names.columns in (None, main.names.columns)


def _var_and_varm(main: Field) -> tuple[Any, dict[str, np.ndarray]]:
    import pandas as pd

    var, varm = {}, {}
    for name, values in (main.names.column_data or {}).items():
        if values.ndim == 1:
            var[name] = _typed(values.copy())
        else:
            varm[name] = values.copy()
    names = main.names.columns or list(map(str, range(main.width)))
    return pd.DataFrame(var, pd.Index(names, dtype=object)), varm


def _obs_column(field: Field) -> FrameColumn:
    import pandas as pd

    if field.is_list:
        return _typed(np.fromiter(field.read(), object, len(field)))
    if field.names.categories is not None:
        return _categorical(field, field.names.categories)
    values = _array(field.read())
    if field.missing is not None and field.missing.any() and values.dtype.kind in "iu":
        return pd.arrays.IntegerArray(values, field.missing.copy())
    return _with_nan(values, field.missing)


def _categorical(field: Field, categories: list) -> FrameColumn:
    """Return a coded field."""
    import pandas as pd

    codes = _array(field.read().long().clamp(min=-1))
    return pd.Categorical.from_codes(codes, _of_one_type(categories), field.names.is_ordered)


def _of_one_type(categories: list) -> list:
    """Turn categories that mix strings with other types into strings, which stay distinct."""
    strings = {category for category in categories if isinstance(category, str)}
    if not strings:
        return categories

    def as_string(category: object) -> str:
        is_taken = category not in strings and str(category) in strings
        return f"{category} ({type(category).__name__})" if is_taken else str(category)

    return list(map(as_string, categories))


def _typed(values: np.ndarray) -> FrameColumn:
    """Give a vector of objects the pandas type of its elements, which allows for missing ones."""
    import pandas as pd

    if values.dtype != object:
        return values
    kind = pd.api.types.infer_dtype(values, skipna=True)
    if kind in ("boolean", "integer"):
        return pd.array(values.tolist())
    if kind in ("floating", "mixed-integer-float"):
        return values.astype(np.float64)
    if any(isinstance(value, str) for value in values) and kind != "string":
        is_missing = pd.isna(values)
        values = np.array(list(map(str, values)), object)  # a file cannot hold mixed types
        values[is_missing] = None
        kind = "string"
    if kind in ("string", "empty") and pd.isna(values).any():
        return pd.Categorical(values)
    return values


def _with_nan(values: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
    """Return the values with NaN in their missing rows."""
    if missing is None or not missing.any():
        return values
    floats = values if values.dtype.kind == "f" else values.astype(np.float64)
    floats[missing] = np.nan
    return floats


def _scipy_matrix(field: Field) -> Any:
    if field.original is None or field.is_mapped:
        warn_if_large(field, "Pass lazy=True, or select fewer rows, columns or fields first")
    return _read_block(field, 0, len(field))


@torch.no_grad()
def _read_block(field: Field, start: int, stop: int) -> Any:
    """Return some rows as a SciPy `csr_matrix`, which is what scanpy expects."""
    from scipy.sparse import csr_matrix

    return csr_matrix(field.read(np.arange(start, stop)).to_scipy())


@dataclass(frozen=True, eq=False)
class _BlockTask:
    """Reads some rows. It travels to a worker as their places in files, or else as those rows."""

    field: Field
    start: int
    stop: int
    key: tuple[str, int, int]

    def __call__(self) -> Any:
        return _read_block(self.field, self.start, self.stop)

    @torch.no_grad()
    def __reduce__(self) -> tuple:
        block = self.field.excerpt(np.arange(self.start, self.stop))
        if not block.reader.mapped.all():
            block = Field.of(block.read())
        return _BlockTask, (block, 0, len(block), self.key)

    def __dask_tokenize__(self) -> tuple[str, int, int]:
        """Spare dask from pickling the rows to name them."""
        return self.key


def _dask_matrix(field: Field) -> Any:
    dask_array = import_optional("dask.array", '"dask[array]"')
    n_blocks = max(ceil_div(field.nbytes, DASK_BLOCK_BYTES), 1)
    rows_per_block = max(ceil_div(len(field), n_blocks), 1)
    chunks = dask_array.core.normalize_chunks((rows_per_block, -1), field.shape)
    name = f"jitsparse-{uuid.uuid4().hex}"
    bounds = itertools.pairwise(itertools.accumulate(chunks[0], initial=0))
    tasks = {}
    for number, (start, stop) in enumerate(bounds):
        key = name, number, 0
        tasks[key] = (_BlockTask(field, start, stop, key),)
    return dask_array.Array(tasks, name, chunks, meta=_read_block(field, 0, 0))


def _array(tensor: Tensor) -> np.ndarray:
    return np.array(to_host_array(tensor))
