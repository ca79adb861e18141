"""From the arrays of a COO, CSR or CSC matrix to those of a canonical one. Autograd follows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitsparse._compat.torch_private import check_sizes
from jitsparse._csr.copies import unmarked
from jitsparse._csr.indexing import as_vector, transposed
from jitsparse._ops import reductions
from jitsparse._ops.entries.coordinates import DUPLICATES, Duplicates, canonical
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import check_compressed
from jitsparse._runtime.arguments import as_integer, check_shape
from jitsparse._runtime.backends import check_device
from jitsparse._runtime.dtypes import check_dtype
from jitsparse._runtime.interop import is_read_only, resolve_neg_conj
from jitsparse._runtime.tracing import guard_or_false, is_transformed


def from_coordinates(
    rows: Any, columns: Any, values: Any, shape: Sequence[int] | None, duplicates: Duplicates
) -> Csr:
    if duplicates not in DUPLICATES:
        raise ValueError(f"duplicates must be 'sum', 'max' or 'last'; got {duplicates!r}")
    rows, columns = as_index(rows, "row indices"), as_index(columns, "column indices")
    if values is None:
        values = torch.ones_like(rows, dtype=torch.float32)
    values = as_values(values, rows, columns)
    _check_devices(values, rows, columns)
    if shape is None:
        shape = [max(int(own.max()) + 1, 0) if len(own) else 0 for own in (rows, columns)]
    return canonical(rows, columns, values, _checked(shape), duplicates)


def from_compressed(
    indptr: Any, indices: Any, values: Any, shape: Sequence[int], by_column: bool = False
) -> tuple[Csr, bool]:
    """Return the matrix, and whether it shares memory that is read-only."""
    is_eager, shape = not (torch.compiler.is_compiling() or is_transformed()), _checked(shape)
    read_only = is_eager and any(map(is_read_only, (indptr, indices, values)))
    indptr, indices = as_index(indptr, "indptr"), as_index(indices, "indices")
    values = as_values(values, indices)
    _check_devices(values, indptr, indices)
    major, minor = shape[::-1] if by_column else shape
    axis = "row" if by_column else "column"
    if is_eager and check_compressed(indptr, indices, (major, minor), axis):
        matrix = Csr(indptr, indices, values, minor)
        return (transposed(matrix), False) if by_column else (matrix, read_only)
    check_sizes(indptr.shape[0] == major + 1)
    pair = reductions.row_indices(indptr, indices), indices
    rows, columns = pair[::-1] if by_column else pair
    return canonical(rows, columns, values, shape), False


def _checked(shape: Sequence[int]) -> tuple[int, int]:
    if len(shape) != 2:
        raise ValueError(f"shape must be (rows, columns); got {tuple(shape)}")
    if torch.compiler.is_compiling():  # its sizes may be symbols
        return shape[0], shape[1]
    n_rows, n_columns = as_integer(shape[0], "shape[0]", 0), as_integer(shape[1], "shape[1]", 0)
    check_shape(n_rows, n_columns)
    return n_rows, n_columns


def _check_devices(values: Tensor, first: Tensor, second: Tensor) -> None:
    check_device(values.device)
    if not values.device == first.device == second.device:
        raise ValueError(
            f"the arrays of a matrix must share a device; got indices on {first.device} and "
            f"{second.device}, and values on {values.device}"
        )


def as_index(array: Any, name: str) -> Tensor:
    """Return a contiguous vector of int32 or int64."""
    index = unmarked(as_vector(array, name, torch.int64))
    if (
        index.is_floating_point()
        or index.is_complex()
        or index.dtype is torch.bool
        or index.ndim != 1
    ):
        raise TypeError(
            f"{name} must be a vector of integers; got {index.dtype} of shape {tuple(index.shape)}"
        )
    return (index if index.dtype == torch.int32 else index.long()).resolve_neg().contiguous()


def as_values(array: Any, *indices: Tensor) -> Tensor:
    """Return contiguous values of a supported type, one for each element of `indices`."""
    values = unmarked(as_vector(array, "the values", torch.float32))
    check_dtype(values.dtype, "the matrix's dtype")
    for index in indices:
        if values.ndim != 1 or guard_or_false(values.shape[0] != index.shape[0]):
            raise ValueError(
                f"the matrix has {len(index)} indices but values of shape {tuple(values.shape)}"
            )
    return (values if torch.compiler.is_compiling() else resolve_neg_conj(values)).contiguous()
