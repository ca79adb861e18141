"""What the operators share that move a matrix's values to new places, and compute nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitsparse._compat.torch_private import check_sizes
from jitsparse._ops.structure import Csr, recheck
from jitsparse._runtime.dtypes import index_dtype
from jitsparse._runtime.interop import resolve_neg_conj
from jitsparse._runtime.operators import Call, dynamic_size, first_result

#: The `values`, `indices` and `indptr` of a new matrix.
Arrays = tuple[Tensor, Tensor, Tensor]


class IndexOverflow(OverflowError):
    """A result needs wider indices than its operand has."""


def plain(indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int) -> Csr:
    """Return an operator's arguments as the contiguous arrays that kernels read."""
    if not indptr.ndim == indices.ndim == 1 or values.shape != indices.shape:
        raise ValueError(
            f"the matrix has {len(indices)} indices but values of shape {values.shape}"
        )
    recheck(indptr, indices, n_columns)
    return Csr(
        indptr.contiguous(), indices.contiguous(), resolve_neg_conj(values).contiguous(), n_columns
    )


def result_index(operand: Any) -> torch.dtype:
    """Return the type of a result's indices. A compiler must know it without seeing the data."""
    return torch.promote_types(operand.indptr.dtype, operand.indices.dtype)


def as_arrays(result: Csr, operand: Csr) -> Arrays:
    """Return a result in the index type that was promised for it."""
    index = result_index(operand)
    if index_dtype(result.nnz, *result.shape).itemsize > index.itemsize:
        raise IndexOverflow("the result needs int64 indices; build the matrix with those")
    return result.values, result.indices.to(index), result.indptr.to(index)


def fake_arrays(call: Call, n_rows: Any, nnz: Any) -> Arrays:
    index, values = result_index(call), call.values
    indptr, indices = (values.new_empty(size, dtype=index) for size in (n_rows + 1, nnz))
    return values.new_empty(nnz), indices, indptr


def fake_rows(call: Call) -> Arrays:
    """Return the result of a call whose `rows` are numbers or a mask."""
    n_rows: Any = dynamic_size(1) - 1 if call.rows.dtype is torch.bool else call.rows.shape[0]
    return fake_arrays(call, n_rows, dynamic_size())


def apply(operator: Callable[..., Arrays], matrix: Csr, *arguments: Any) -> Arrays:
    """Return the `indptr`, indices and values of an operator's result."""
    try:
        values, indices, indptr = operator(*matrix, *arguments)
    except IndexOverflow:
        values, indices, indptr = operator(matrix.indptr.long(), *matrix[1:], *arguments)
    return indptr, indices, values


def move_back(call: Call, grad: Tensor) -> Tensor:
    """Return the gradient of the values, by rearranging their numbers. 0 marks padding."""
    nnz = call.indices.shape[0]
    sources = first_result(
        call.again(values=torch.arange(1, nnz + 1, device=grad.device))
    ).flatten()
    check_sizes(sources.shape[0] == grad.numel())
    return grad.new_zeros(nnz + 1).index_add(0, sources, grad.flatten())[1:]
