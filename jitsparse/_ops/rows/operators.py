"""The operators behind `A[rows]` and `A.to_dense()`, and the layouts of a whole matrix."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.reductions import row_indices
from jitsparse._ops.rows import ADVICE, BatchFormat, cpu, cuda, gather_batch, portable
from jitsparse._ops.rows.chunks import SparseChunks
from jitsparse._ops.structure import Csr, coo_tensor, csr_tensor, rearranging
from jitsparse._ops.structure.rearranging import Arrays
from jitsparse._runtime.arguments import as_positions
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.operators import Call, operator
from jitsparse._runtime.tracing import is_plain


@operator(
    fake=rearranging.fake_chosen_rows,
    gradients={"values": rearranging.gradient_of_values},
    capturable=False,
)
def take_rows(
    indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int, rows: Tensor
) -> Arrays:
    """Return the matrix of the rows that numbers or a mask name."""
    matrix = rearranging.contiguous_csr(indptr, indices, values, n_columns)
    taken = gather_batch(
        SparseChunks([matrix]), as_positions(rows, matrix.shape[0]), BatchFormat("matrix")
    )
    return rearranging.as_result(taken, matrix)


def _fake_dense(call: Call) -> Tensor:
    return call.values.new_empty(call.indptr.shape[0] - 1, call.n_columns)


def _to_dense_backward(call: Call, grad: Tensor) -> Tensor:
    return grad[row_indices(call.indptr, call.indices), call.indices]


@operator(fake=_fake_dense, gradients={"values": _to_dense_backward})
def to_dense(indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int) -> Tensor:
    """Return a matrix with its zeros filled in."""
    matrix = rearranging.contiguous_csr(indptr, indices, values, n_columns)
    backend = choose_backend(values.device, cpu, portable, cuda)
    return _gather_all(matrix, "dense") if backend is cpu else backend.to_dense(matrix, ADVICE)


def in_layout(matrix: Csr, layout: str) -> Any:
    """Return a whole matrix in a layout, which may share its arrays. Autograd follows."""
    if layout == "matrix":
        return matrix
    if layout == "csr":
        return csr_tensor(matrix)
    if layout == "dense":
        return to_dense(*matrix)
    if layout == "vectors" or (matrix.values.is_cpu and is_plain(matrix.values)):
        return _gather_all(matrix, layout)
    coordinates = torch.stack([row_indices(matrix.indptr, matrix.indices), matrix.indices])
    return coo_tensor(coordinates, matrix.values, matrix.shape)


def _gather_all(matrix: Csr, layout: str) -> Tensor:
    return gather_batch(SparseChunks([matrix]), np.arange(matrix.shape[0]), BatchFormat(layout))
