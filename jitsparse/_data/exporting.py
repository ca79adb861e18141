"""A table as an `AnnData`."""

from typing import Any

import numpy as np
from torch import Tensor

from jitsparse._data.field import Field, RowNames
from jitsparse._data.table import Table
from jitsparse._runtime.interop import as_array, optional


def to_anndata(table: Table) -> Any:
    anndata, pd = optional("anndata", "anndata"), optional("pandas", "pandas")
    main = table.main
    rows = map(str, range(len(table))) if table.row_names is None else RowNames(table.row_names)
    index = pd.Index(list(rows), dtype=object)
    parts: dict[str, dict] = {part: {} for part in ("layers", "obs", "obsm", "var", "varm", "uns")}
    for key, field in table.fields.items():
        label, columns = table.label(key), field.names.columns
        name = label if isinstance(label, str) else f"field{label}"
        if key == table.main_key:
            continue
        if field.is_sparse:
            is_layer = field.width == main.width and columns in (None, main.names.columns)
            parts["layers" if is_layer else "obsm"][name] = _matrix(field)
            if columns is not None and not is_layer:  # a sparse obsm has no place for them
                parts["uns"][f"{name}_columns"] = np.array(columns, object)
        elif field.is_list:
            parts["obs"][name] = np.fromiter(field.read(), object, len(field))
        elif field.names.categories is not None:
            codes = _array(field.read().long().clamp(min=-1))
            parts["obs"][name] = pd.Categorical.from_codes(codes, field.names.categories)
        elif (values := _array(field.read())).ndim == 1:
            parts["obs"][name] = values
        else:
            frame = values if columns is None else pd.DataFrame(values, index, columns)
            parts["obsm"][name] = frame
    for name, values in (main.names.column_data or {}).items():
        parts["var" if values.ndim == 1 else "varm"][name] = values.copy()
    genes = pd.Index(main.names.columns or list(map(str, range(main.width))), dtype=object)
    obs, var = pd.DataFrame(parts.pop("obs"), index), pd.DataFrame(parts.pop("var"), genes)
    return anndata.AnnData(_matrix(main), obs, var, **parts)


def _matrix(field: Field) -> Any:
    from scipy.sparse import csr_matrix

    return csr_matrix(field.read().to_scipy())


def _array(tensor: Tensor) -> np.ndarray:
    return np.array(as_array(tensor))
