"""`select_rows`."""

from typing import Literal, overload

import torch
from torch import Tensor

from jitsparse._csr.convert import AnyMatrix, as_csr
from jitsparse._csr.lazy import LazyMatrix
from jitsparse._csr.matrix import CSRMatrix, arrays_of, as_chunks, unread_arrays_of, wrap_trusted
from jitsparse._ops.rows import BatchFormat, gather_batch
from jitsparse._ops.rows.operators import in_layout
from jitsparse._runtime.arguments import as_positions
from jitsparse._runtime.hints import Layout, Positions
from jitsparse._runtime.tracing import is_plain, uncompiled


@overload
def select_rows(
    matrix: AnyMatrix,
    rows: Positions,
    *,
    layout: Literal["matrix"],
    dtype: torch.dtype | None = None,
) -> CSRMatrix: ...
@overload
def select_rows(
    matrix: AnyMatrix,
    rows: Positions,
    *,
    layout: Literal["coo", "csr", "dense"] | torch.layout = "coo",
    dtype: torch.dtype | None = None,
) -> Tensor: ...
@overload
def select_rows(
    matrix: AnyMatrix, rows: Positions, *, layout: Layout, dtype: torch.dtype | None = None
) -> CSRMatrix | Tensor: ...
@uncompiled
def select_rows(
    matrix: AnyMatrix, rows: Positions, *, layout: Layout = "coo", dtype: torch.dtype | None = None
) -> CSRMatrix | Tensor:
    """Copy some rows of a sparse matrix into a new batch.

    Parameters
    ----------
    matrix : CSRMatrix or matrix
        Anything that `as_csr` takes. Convert it once yourself to avoid a validation per call.
    rows : list, range, slice, array, tensor or boolean mask
        Row numbers in any order. They may repeat, be negative or be none at all.
    layout : {"coo", "csr", "dense", "matrix"} or torch.layout
        The layout of the result. COO results are coalesced, and ``"matrix"`` is a `CSRMatrix`.
    dtype : torch.dtype, optional
        Convert the values to this type, as `Tensor.to` does.

    Returns
    -------
    Tensor or CSRMatrix
        Of shape ``(len(rows), matrix.shape[1])``, on the matrix's device.

    Examples
    --------
    >>> A = js.as_csr([[1, 0, 2], [0, 0, 0], [0, 3, 0]])
    >>> js.select_rows(A, [2, 0], layout="dense")
    tensor([[0, 3, 0],
            [1, 0, 2]])
    """
    batch_format = BatchFormat.of(layout, dtype)
    matrix = as_csr(matrix)
    rows = as_positions(rows, matrix.shape[0])
    if isinstance(matrix, LazyMatrix) or not is_plain(unread_arrays_of(matrix).values):
        batch = in_layout(arrays_of(matrix[rows].to(dtype=dtype)), batch_format.layout)
    else:
        batch = gather_batch(as_chunks(matrix), rows, batch_format)
    return wrap_trusted(batch) if batch_format.layout == "matrix" else batch
