"""A table as an `AnnData`, in types that anndata can also write to a file."""

import warnings
from typing import Any

import numpy as np
from torch import Tensor

from jitsparse._data.field import Field, RowNames
from jitsparse._data.table import Table
from jitsparse._runtime.interop import import_optional, to_host_array

#: An array, or one of pandas' own, that can be a column of a data frame.
FrameColumn = Any


def to_anndata(table: Table) -> Any:
    """Return a copy of a table as an `AnnData`."""
    anndata, pd = import_optional("anndata", "anndata"), import_optional("pandas", "pandas")
    main = table.main
    row_names = range(len(table)) if table.row_names is None else RowNames(table.row_names)
    obs_names = pd.Index(list(map(str, row_names)), dtype=object)
    var_names = pd.Index(main.names.columns or list(map(str, range(main.width))), dtype=object)

    layers, obs, obsm, uns = {}, {}, {}, {}
    for key, field in table.fields.items():
        if key == table.main_key:
            continue
        label, columns = table.label(key), field.names.columns
        name = label if isinstance(label, str) else f"field{label}"
        if field.is_sparse and field.width == main.width and columns in (None, main.names.columns):
            layers[name] = _matrix(field)
        elif field.is_sparse:
            obsm[name] = _matrix(field)
            if columns is not None:  # a sparse obsm has no place for them
                uns[f"{name}_columns"] = np.array(columns, object)
        elif field.is_list or field.parts.row_shape == ():
            obs[name] = _obs_column(field, name)
        else:
            values = _with_nan(_array(field.read()), field.missing)
            obsm[name] = values if columns is None else pd.DataFrame(values, obs_names, columns)

    var, varm = {}, {}
    for name, values in (main.names.column_data or {}).items():
        if values.ndim == 1:
            var[name] = _typed(values.copy())
        else:
            varm[name] = values.copy()
    obs_frame, var_frame = pd.DataFrame(obs, obs_names), pd.DataFrame(var, var_names)
    return anndata.AnnData(
        _matrix(main), obs_frame, var_frame, layers=layers, obsm=obsm, varm=varm, uns=uns
    )


def _obs_column(field: Field, name: str) -> FrameColumn:
    import pandas as pd

    if field.is_list:
        return _typed(np.fromiter(field.read(), object, len(field)))
    if field.names.categories is not None:
        return _categorical(field, field.names.categories, name)
    values = _array(field.read())
    if field.missing is not None and field.missing.any() and values.dtype.kind in "iu":
        return pd.arrays.IntegerArray(values, field.missing.copy())
    return _with_nan(values, field.missing)


def _categorical(field: Field, categories: list, name: str) -> FrameColumn:
    """Return a coded field. Categories that mix strings with other types all become strings."""
    import pandas as pd

    codes = _array(field.read().long().clamp(min=-1))
    if len({isinstance(category, str) for category in categories}) > 1:
        new_codes, strings = pd.factorize(np.array(list(map(str, categories)), object))
        if len(strings) < len(categories):
            warnings.warn(
                f"the categories of {name!r} mix strings with other types. As strings, some of "
                f"{categories} are equal, and they are merged",
                stacklevel=2,
            )
        codes, categories = np.append(new_codes, -1)[codes], list(strings)
    return pd.Categorical.from_codes(codes, categories, ordered=field.names.is_ordered)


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


def _matrix(field: Field) -> Any:
    from scipy.sparse import csr_matrix

    return csr_matrix(field.read().to_scipy())


def _array(tensor: Tensor) -> np.ndarray:
    return np.array(to_host_array(tensor))
