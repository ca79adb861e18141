"""`select_rows`: a batch of rows from a CSR matrix, in any layout."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import CSRMatrix, as_csr
from jitsparse._ops.rows import cpu, cuda
from jitsparse._runtime.arguments import positions
from jitsparse._runtime.interop import check_dtype, index_dtype, to_torch, uncompiled

#: What `gather` makes: a tensor of that layout, or a `CSRMatrix` in plain or in pinned memory.
Form = torch.layout | Literal["matrix", "pinned"]

_LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "dense": torch.strided}


@uncompiled
def select_rows(
    matrix: Any, rows: Any, *, layout: str | torch.layout = "coo", dtype: torch.dtype | None = None
) -> Tensor:
    """Copy some rows of a sparse matrix into a new tensor.

    Parameters
    ----------
    matrix : CSRMatrix or matrix
        Anything that `as_csr` takes. Convert it once yourself to avoid a validation per call.
    rows : list, range, slice, array, tensor or boolean mask
        Row numbers in any order. They may repeat, be negative or be none at all.
    layout : {"coo", "csr", "dense"} or torch.layout
        The layout of the result. COO results are coalesced.
    dtype : torch.dtype, optional
        Convert the values to this type, as `Tensor.to` does.

    Returns
    -------
    Tensor
        Of shape ``(len(rows), matrix.shape[1])``, on the matrix's device.

    Examples
    --------
    >>> A = js.as_csr([[1, 0, 2], [0, 0, 0], [0, 3, 0]])
    >>> js.select_rows(A, [2, 0], layout="dense")
    tensor([[0, 3, 0],
            [1, 0, 2]])
    """
    layout = as_layout(layout)
    if dtype is not None:
        check_dtype(dtype)
    matrix = as_csr(matrix)
    return gather(matrix, positions(rows, matrix.shape[0]), layout, dtype)


def as_layout(layout: object) -> torch.layout:
    """Return the `torch.layout` that a `layout` argument names."""
    for name, known in _LAYOUTS.items():
        if layout is known or (isinstance(layout, str) and layout == name):
            return known
    raise ValueError(
        f"layout must be 'coo', 'csr', 'dense' or the matching torch.layout; got {layout!r}"
    )


def gather(matrix: CSRMatrix, rows: np.ndarray, form: Form, dtype: torch.dtype | None) -> Any:
    """Do `select_rows` on checked arguments."""
    device = matrix.device
    backend = cuda if matrix._values.is_cuda else cpu
    dtype = dtype or matrix.dtype
    shape = len(rows), matrix._shape[1]
    spans = cpu.spans(matrix, rows)
    if form is torch.strided:
        return backend.to_dense(matrix, spans, dtype)
    if form is torch.sparse_coo:
        indices, values = backend.to_coo(matrix, spans, dtype)
        return torch.sparse_coo_tensor(
            indices, values, shape, device=device, is_coalesced=True, check_invariants=False
        )
    fits = index_dtype(spans.item(-1), *shape) is torch.int32
    to_csr = cpu.to_pinned_csr if form == "pinned" else backend.to_csr
    index = matrix._indices.dtype if fits else torch.int64
    indptr, indices, values = to_csr(matrix, spans, dtype, index)
    if form is torch.sparse_csr:
        return torch.sparse_csr_tensor(
            indptr, indices, values, shape, device=device, check_invariants=False
        )
    batch = CSRMatrix._wrap(indptr, indices, values, shape)
    if backend is cuda:
        batch._derived["host_indptr"] = to_torch(spans[1])
    return batch
