"""`as_csr`: from any matrix to a validated, canonical one."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from jitsparse._compat.torch_private import coo_indices, coo_values
from jitsparse._csr import building
from jitsparse._csr.advice import instead_of
from jitsparse._csr.building import as_index, as_values
from jitsparse._csr.matrix import CSRMatrix, arrays_of, wrap_borrowed, wrap_trusted
from jitsparse._csr.operands import (
    check_layout,
    compressed_arrays,
    foreign_arrays,
    from_scipy,
    is_sparse,
)
from jitsparse._ops.rows.stacking import join_values
from jitsparse._runtime.arguments import check_shape
from jitsparse._runtime.backends import check_device
from jitsparse._runtime.dtypes import as_signed, check_dtype, view_as
from jitsparse._runtime.hints import Array, Device, Numbers, SciPyMatrix
from jitsparse._runtime.interop import as_tensor
from jitsparse._runtime.tracing import uncompiled

#: A sparse matrix of any library. A tensor's type does not say whether it is sparse.
SparseMatrix: TypeAlias = CSRMatrix | Tensor | SciPyMatrix
#: Anything that `as_csr` takes.
AnyMatrix: TypeAlias = SparseMatrix | Array | Sequence[Numbers]


@uncompiled
def as_csr(
    source: AnyMatrix, *, dtype: torch.dtype | None = None, device: Device | None = None
) -> CSRMatrix:
    """Validate a matrix and bring it into canonical CSR form.

    Columns are sorted within each row, duplicates are summed and stored zeros are kept. The source
    is never changed, and one that is already canonical CSR is shared instead of copied.

    Parameters
    ----------
    source : matrix
        A SciPy or CuPy sparse matrix or array of any format, a torch COO, CSR or CSC tensor, a
        dense array or a `CSRMatrix`. Gradients flow back to its entries, which in a dense
        tensor are its nonzero elements.
    dtype : torch.dtype, optional
        Convert the values to this type, after summing duplicates.
    device : torch.device or str, optional
        Move the matrix to this device.

    Returns
    -------
    CSRMatrix

    Examples
    --------
    >>> A = js.as_csr(scipy.sparse.coo_array(([1, 2], ([0, 0], [1, 1])), shape=(2, 3)))
    >>> A.nnz, A.to_scipy().toarray().tolist()
    (1, [[0, 3, 0], [0, 0, 0]])
    """
    if dtype is not None:
        check_dtype(dtype)
    matrix = _canonical(source)
    if device is None and dtype is None:
        return matrix
    return matrix.to(device=device, dtype=dtype)


def _canonical(source: Any) -> CSRMatrix:
    """Do `as_csr`, without its conversions."""
    if isinstance(source, CSRMatrix):
        return source
    if isinstance(source, tuple) and len(set(map(np.shape, source))) > 1:
        raise TypeError(instead_of("as_csr of arrays"))
    if isinstance(source, list | tuple) or hasattr(source, "to_numpy"):
        source = np.asarray(source)
    if not is_sparse(source):
        source = as_tensor(source, "the matrix")
    if len(source.shape) != 2:
        raise ValueError(f"the matrix must have 2 dimensions; got shape {tuple(source.shape)}")
    shape = int(source.shape[0]), int(source.shape[1])
    check_shape(*shape)
    if isinstance(source, Tensor):
        return _from_torch(source, shape)
    arrays, read_only = from_scipy(source, shape)
    return wrap_borrowed(arrays, read_only=read_only)


def _from_torch(source: Tensor, shape: tuple[int, int]) -> CSRMatrix:
    check_device(source.device)
    if source.layout is torch.strided:
        check_dtype(source.dtype, "the matrix's dtype")
        rows, columns = as_signed(source).nonzero(as_tuple=True)
        values = view_as(as_signed(source)[rows, columns], source.dtype)
        return CSRMatrix.from_coo(rows, columns, values, shape)
    check_layout(source)
    if source.requires_grad and torch.is_grad_enabled():
        return wrap_trusted(foreign_arrays(source))
    source = source.detach()
    if source.layout is torch.sparse_coo:
        rows, columns = coo_indices(source)
        return CSRMatrix.from_coo(rows, columns, coo_values(source), shape)
    indptr, indices, values = compressed_arrays(source)
    values = values.detach()  # Dynamo fails on such a view
    # With `.data`, a write into the values does not count as one into the structure.
    return from_compressed(
        indptr.data, indices.data, values, shape, by_column=source.layout is torch.sparse_csc
    )


def from_compressed(
    indptr: Array, indices: Array, values: Array, shape: tuple[int, int], *, by_column: bool = False
) -> CSRMatrix:
    """Build a matrix from the arrays of a CSR matrix, or of a CSC one."""
    arrays, read_only = building.from_compressed(
        indptr, indices, values, shape, by_column=by_column
    )
    return wrap_borrowed(arrays, read_only=read_only)


def indicator(indptr: np.ndarray, labels: np.ndarray, width: int | None = None) -> CSRMatrix:
    """Return the matrix that holds 1 at each row's labels."""
    if not np.all((labels == np.floor(labels)) & (labels >= 0) & (labels < 2**53)):
        raise ValueError(
            "some rows have several labels or none, so all labels must be whole numbers from 0"
        )
    if width is None:
        width = int(labels.max(initial=-1)) + 1
    ones = np.ones(len(labels), np.float32)
    matrix = from_compressed(indptr, labels.astype(np.int64), ones, (len(indptr) - 1, width))
    matrix.values.fill_(1)  # a label that a row repeats counts once
    return matrix


def from_rows(rows: Sequence[Any]) -> CSRMatrix:
    """Stack sparse rows of shape `(n,)` or `(1, n)`, and validate them all at once."""
    width = rows[0].shape[-1]
    for row in rows:
        if not is_sparse(row) or tuple(row.shape) not in ((width,), (1, width)):
            raise ValueError(
                f"each sparse sample must be one sparse row of {width} columns; got "
                f"{type(row).__name__} of shape {tuple(getattr(row, 'shape', ()))}"
            )
    columns, values = zip(*map(_entries, rows), strict=True)
    indptr = torch.tensor([0, *itertools.accumulate(map(len, columns))], device=values[0].device)
    return from_compressed(indptr, torch.cat(columns), join_values(values), (len(rows), width))


def _entries(row: Any) -> tuple[Tensor, Tensor]:
    """Return the columns and the values of one sparse row, which may be unchecked."""
    if isinstance(row, Tensor) and row.layout is torch.sparse_coo:
        check_layout(row)
        if row.requires_grad:  # torch differentiates only the public arrays
            row = row.coalesce()
            return row.indices()[-1], row.values()
        return coo_indices(row)[-1], coo_values(row)
    if getattr(row, "format", None) == "csr":
        return as_index(row.indices, "indices"), as_values(row.data)
    arrays = arrays_of(_canonical(row.reshape(1, -1) if len(row.shape) == 1 else row))
    return arrays.indices, arrays.values
