"""From the arrays of a COO, CSR or CSC matrix to those of a canonical one. Autograd follows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jitsparse._compat.torch_private import check_sizes
from jitsparse._csr.copies import unmarked
from jitsparse._csr.indexing import as_vector, broadcast, transposed
from jitsparse._ops import reductions
from jitsparse._ops.entries.coordinates import DUPLICATES, Duplicates, canonical
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import check_compressed
from jitsparse._runtime.arguments import ValueAndRuntimeError, as_integer, check_shape
from jitsparse._runtime.backends import check_device
from jitsparse._runtime.dtypes import check_dtype
from jitsparse._runtime.hints import Array, Numbers
from jitsparse._runtime.interop import as_operand, is_read_only, resolve_neg_conj
from jitsparse._runtime.tracing import guard_or_false, is_transformed


def from_coordinates(
    rows: Numbers,
    columns: Numbers,
    values: Numbers | None,
    shape: Sequence[int] | None,
    duplicates: Duplicates,
) -> Csr:
    """Check the arguments of `CSRMatrix.from_coo`, and return its arrays."""
    if duplicates not in DUPLICATES:
        raise ValueError(f"duplicates must be 'sum', 'max' or 'last'; got {duplicates!r}")
    rows, columns, values = _flattened(rows, columns, values)
    rows, columns = as_index(rows, "row indices"), as_index(columns, "column indices")
    if values is None:
        values = torch.ones_like(rows, dtype=torch.float32)
    values = as_values(values, rows, columns)
    _check_devices(values, rows, columns)
    if shape is None:
        shape = _size_for(rows), _size_for(columns)
    return canonical(rows, columns, values, _checked(shape), duplicates)


def from_top(top: tuple[Array, Array], n_columns: int) -> Csr:
    """Check the arguments of `CSRMatrix.from_topk`, and return its arrays."""
    if not isinstance(top, (tuple, list)) or len(top) != 2:
        raise TypeError(f"top must be the pair (values, indices); got {type(top).__name__}")
    values, columns = as_operand(top[0], "values"), as_operand(top[1], "indices")
    if columns.ndim != 2 or values.shape != columns.shape:
        raise ValueError(
            "the values and indices of top must both have the shape (rows, k); got "
            f"{tuple(values.shape)} and {tuple(columns.shape)}"
        )
    rows, places = (columns != -1).nonzero().unbind(1)
    shape = columns.shape[0], n_columns
    return from_coordinates(rows, columns[rows, places], values[rows, places], shape, "sum")


def _flattened(
    rows: Numbers, columns: Numbers, values: Numbers | None
) -> tuple[Tensor, Tensor, Numbers | None]:
    """Broadcast the rows against the columns, and return all three as vectors."""
    rows = as_vector(rows, "row indices", torch.int64)
    columns = as_vector(columns, "column indices", torch.int64)
    if rows.ndim == columns.ndim == 1:
        has_single = guard_or_false(rows.shape[0] == 1) or guard_or_false(columns.shape[0] == 1)
        if not has_single:
            return rows, columns, values
    try:
        rows, columns = broadcast(rows, columns)
    except IndexError as error:
        raise ValueError(str(error)) from None
    if values is None:
        return rows.flatten(), columns.flatten(), None
    values = as_vector(values, "the values", torch.float32)
    if values.shape != rows.shape:
        raise ValueError(
            f"the matrix has indices of shape {tuple(rows.shape)} but values of shape "
            f"{tuple(values.shape)}"
        )
    return rows.flatten(), columns.flatten(), values.flatten()


def _size_for(indices: Tensor) -> int:
    return max(int(indices.max()) + 1, 0) if len(indices) else 0


def from_compressed(
    indptr: Numbers,
    indices: Numbers,
    values: Numbers,
    shape: Sequence[int],
    *,
    by_column: bool = False,
) -> tuple[Csr, bool]:
    """Return the matrix of CSR or CSC arrays, and whether it shares memory that is read-only."""
    shape = _checked(shape)
    is_eager = not (torch.compiler.is_compiling() or is_transformed())
    read_only = is_eager and any(map(is_read_only, (indptr, indices, values)))
    indptr, indices = as_index(indptr, "indptr"), as_index(indices, "indices")
    values = as_values(values, indices)
    _check_devices(values, indptr, indices)

    n_major, n_minor = shape[::-1] if by_column else shape
    minor_axis = "row" if by_column else "column"
    if is_eager and check_compressed(indptr, indices, (n_major, n_minor), minor_axis):
        matrix = Csr(indptr, indices, values, n_minor)
        return (transposed(matrix), False) if by_column else (matrix, read_only)
    check_sizes(indptr.shape[0] == n_major + 1)
    major_indices = reductions.row_indices(indptr, indices)
    rows, columns = (indices, major_indices) if by_column else (major_indices, indices)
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


def as_index(array: Numbers, name: str) -> Tensor:
    """Return a contiguous vector of int32 or int64."""
    index = unmarked(as_vector(array, name, torch.int64))
    is_integer = not (index.is_floating_point() or index.is_complex() or index.dtype is torch.bool)
    if not is_integer or index.ndim != 1:
        raise TypeError(
            f"{name} must be a vector of integers; got {index.dtype} of shape {tuple(index.shape)}"
        )
    if index.dtype != torch.int32:
        index = index.long()
    return index.resolve_neg().contiguous()


def as_values(array: Numbers, *indices: Tensor) -> Tensor:
    """Return contiguous values of a supported type, one for each element of `indices`."""
    values = unmarked(as_vector(array, "the values", torch.float32))
    check_dtype(values.dtype, "the matrix's dtype")
    for index in indices:
        if values.ndim != 1 or guard_or_false(values.shape[0] != index.shape[0]):
            raise ValueError(
                f"the matrix has {len(index)} indices but values of shape {tuple(values.shape)}"
            )
    if not torch.compiler.is_compiling():
        values = resolve_neg_conj(values)
    return values.contiguous()


def from_all_elements(dense: Tensor) -> Csr:
    """Return the matrix that stores every element of a tensor, so that each gets its gradient."""
    if dense.ndim != 2:
        raise ValueAndRuntimeError(
            f"a tensor that is joined to a CSRMatrix needs 2 dimensions; got {tuple(dense.shape)}"
        )
    check_dtype(dense.dtype, "the tensor's dtype")
    n_rows, n_columns = dense.shape
    indptr = torch.arange(n_rows + 1, device=dense.device) * n_columns
    indices = torch.arange(n_columns, device=dense.device).repeat(n_rows)
    return Csr(indptr, indices, dense.flatten().contiguous(), n_columns)
