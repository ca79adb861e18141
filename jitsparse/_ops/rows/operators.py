"""The operators behind `A[rows]` and `A.to_dense()`. The loader calls `gather_rows` itself."""

from typing import Any

import torch
from torch import Tensor

from jitsparse._ops import rearranging
from jitsparse._ops.rearranging import Arrays
from jitsparse._ops.rows import Request, gather_batch, in_layout
from jitsparse._ops.rows.stack import Stack
from jitsparse._ops.sums import row_indices
from jitsparse._runtime.arguments import positions
from jitsparse._runtime.operators import Call, dynamic_size, operator


def _fake_rows(call: Call) -> Arrays:
    n_rows: Any = dynamic_size(1) - 1 if call.rows.dtype is torch.bool else call.rows.shape[0]
    return rearranging.fake_arrays(call, n_rows, dynamic_size())


@operator(_fake_rows, {"values": rearranging.move_back})
def take_rows(
    indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int, rows: Tensor
) -> Arrays:
    """Return the matrix of the rows that numbers or a mask name."""
    matrix = rearranging.plain(indptr, indices, values, n_columns)
    taken = gather_batch(Stack([matrix]), positions(rows, matrix.shape[0]), Request("matrix"))
    return rearranging.as_arrays(taken, matrix)


@operator(
    lambda a: a.values.new_empty(a.indptr.shape[0] - 1, a.n_columns),
    {"values": lambda a, grad: grad[row_indices(a.indptr, a.indices), a.indices]},
)
def to_dense(indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int) -> Tensor:
    return in_layout(rearranging.plain(indptr, indices, values, n_columns), "dense")
