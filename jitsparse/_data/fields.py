"""The kinds of field that a dataset holds, and how rows are taken from each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import CSRMatrix, as_csr, is_sparse
from jitsparse._ops.rows import Form, gather
from jitsparse._runtime import cuda
from jitsparse._runtime.interop import DTYPES, as_tensor, from_numpy, movable, to_numpy, to_torch

#: A dense field stays a NumPy array where a tensor could not share its memory safely.
Field = CSRMatrix | Tensor | np.ndarray | list

_NUMBERS = (bool, int, float, np.bool_, np.number)


def as_field(source: Any, name: str) -> Field:
    """Return what the user gave for one field in the form that `take` reads."""
    if hasattr(source, "iloc"):
        source = _from_pandas(source)
    if is_sparse(source):
        return as_csr(source)
    if isinstance(source, Sequence) and not isinstance(source, str | bytes):
        if not (len(source) and all(isinstance(item, _NUMBERS) for item in source)):
            return list(source)
        source = np.asarray(source)
    if isinstance(source, str | bytes | Mapping) or not hasattr(source, "shape"):
        raise TypeError(
            f"{name} must be a sparse matrix, an array, a tensor, a pandas column or a list; "
            f"got {type(source).__name__}"
        )
    if not len(source.shape):
        raise ValueError(f"{name} must have one element for each row; got a scalar")
    if not hasattr(source, "__dlpack__"):
        source = np.asarray(source)
    if isinstance(source, np.ndarray):
        if source.dtype.kind not in "biufc":  # `tolist` would turn some dates into integers
            return list(source) if source.dtype.kind in "mM" else source.tolist()
        tensor = as_tensor(source, name)
        shared = tensor.data_ptr() == source.ctypes.data
        return np.asarray(source) if shared and not source.flags.writeable else tensor
    return as_tensor(source, name)


def _from_pandas(column: Any) -> Any:
    if column.ndim == 2 and hasattr(column, "sparse"):
        return column.sparse.to_coo()
    array = column.to_numpy()
    if column.ndim == 2 and all(dtype.kind in "biuf" for dtype in column.dtypes):
        # pandas falls back on objects when bools stand beside numbers
        return column.to_numpy(np.float64, na_value=np.nan) if array.dtype == object else array
    return array


def count_rows(field: Field) -> int:
    return len(field) if isinstance(field, list) else field.shape[0]


def take(field: Field, rows: np.ndarray, form: Form, dtype: torch.dtype | None) -> Any:
    """Copy checked `rows` out of a field. `form` and `dtype` apply to sparse fields only."""
    if isinstance(field, CSRMatrix):
        return gather(field, rows, form, dtype)
    if isinstance(field, list):
        return [field[row] for row in rows.tolist()]
    if isinstance(field, np.ndarray):
        return to_torch(field[rows])
    if (
        field.stride() == (1,)
        and field.is_cpu
        and field.dtype in DTYPES
        and not field.requires_grad
    ):
        return to_torch(to_numpy(field).take(rows))  # labels, in half of torch's time
    source = movable(field)
    batch = source.index_select(0, cuda.upload(from_numpy(rows), field.device))
    return batch if source is field else batch.view(field.dtype)


def take_one(field: Field, row: int) -> Any:
    """Copy one checked row out of a field. A sparse row is a COO vector."""
    batch = take(field, np.array([row]), torch.sparse_coo, None)
    if not isinstance(field, CSRMatrix):
        return batch[0]
    return torch.sparse_coo_tensor(
        batch._indices()[1:],
        batch._values(),
        field.shape[1:],
        device=field.device,
        is_coalesced=True,
        check_invariants=False,
    )
