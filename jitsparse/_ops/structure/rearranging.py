"""What the operators share that take the arrays of a matrix, and return those of a new one."""

from collections.abc import Callable

import torch
from torch import Tensor

from jitsparse._compat.torch_private import check_sizes
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import recheck
from jitsparse._runtime.dtypes import in_dtype, index_dtype
from jitsparse._runtime.interop import resolve_neg_conj
from jitsparse._runtime.operators import Call, dynamic_size, first_result

#: The `values`, `indices` and `indptr` of a new matrix. Only the first result has a gradient.
Arrays = tuple[Tensor, Tensor, Tensor]


class IndexOverflow(OverflowError):
    """A result needs wider indices than its operand has."""


def apply(
    operator: Callable[..., Arrays], matrix: Csr, *arguments: object, width: int | None = None
) -> Csr:
    """Return the matrix that an operator makes of another. By default it is as wide."""
    indptr, indices, values, n_columns = matrix
    try:
        result = operator(indptr, indices, values, n_columns, *arguments)
    except IndexOverflow:
        result = operator(indptr.long(), indices, values, n_columns, *arguments)
    values, indices, indptr = result
    return Csr(indptr, indices, values, n_columns if width is None else width)


def contiguous_csr(indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int) -> Csr:
    """Return an operator's arguments as the contiguous arrays that kernels read."""
    if not indptr.ndim == indices.ndim == 1 or values.shape != indices.shape:
        raise ValueError(
            f"the matrix has {len(indices)} indices but values of shape {values.shape}"
        )
    recheck(indptr, indices, n_columns)
    values = resolve_neg_conj(values).contiguous()
    return Csr(indptr.contiguous(), indices.contiguous(), values, n_columns)


def result_index_dtype(operand: Csr | Call) -> torch.dtype:
    """Return the type of a result's indices. A compiler must know it without seeing the data."""
    first, second = operand.indptr.dtype, operand.indices.dtype
    return first if first is second else torch.promote_types(first, second)


def as_result(result: Csr, operand: Csr) -> Arrays:
    """Return a matrix as an operator does, in the index type that was promised for it."""
    dtype = result_index_dtype(operand)
    indptr, indices, values, n_columns = result
    if index_dtype(indices.numel(), indptr.numel() - 1, n_columns).itemsize > dtype.itemsize:
        raise IndexOverflow("the result needs int64 indices; build the matrix with those")
    return values, in_dtype(indices, dtype), in_dtype(indptr, dtype)


def fake_arrays(call: Call, n_rows: int, nnz: int) -> Arrays:
    """Return an empty result of some size, for an operator's `fake`."""
    dtype = result_index_dtype(call)
    indptr = call.values.new_empty(n_rows + 1, dtype=dtype)
    indices = call.values.new_empty(nnz, dtype=dtype)
    return call.values.new_empty(nnz), indices, indptr


def fake_same_rows(call: Call) -> Arrays:
    """Return an empty result that has as many rows as the operand."""
    return fake_arrays(call, call.indptr.shape[0] - 1, dynamic_size())


def fake_chosen_rows(call: Call) -> Arrays:
    """Return the empty result of a call whose `rows` are numbers or a mask."""
    is_mask = call.rows.dtype is torch.bool
    n_rows = dynamic_size(least=1) - 1 if is_mask else call.rows.shape[0]
    return fake_arrays(call, n_rows, dynamic_size())


def gradient_of_values(call: Call, grad: Tensor) -> Tensor:
    """Return the gradient for an operator that only moves values to new places.

    The operator is run on the entries' numbers, counted from 1, which shows where each one went.
    Padding then reads as 0.
    """
    nnz = call.indices.shape[0]
    numbers = torch.arange(1, nnz + 1, device=grad.device)
    sources = first_result(call.again(values=numbers)).flatten()
    check_sizes(sources.shape[0] == grad.numel())
    return grad.new_zeros(nnz + 1).index_add(0, sources, grad.flatten())[1:]
