"""Sums over the rows or columns of a matrix, and their adjoint, which repeats a value along a row.

Sums come in the device's widest float or in a 64-bit integer type, whatever was summed.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from jitsparse._ops.rearranging import plain
from jitsparse._ops.structure import Csr, recheck
from jitsparse._ops.sums import cpu, cuda, portable
from jitsparse._runtime.backends import choose_backend, widest_float
from jitsparse._runtime.dtypes import as_signed
from jitsparse._runtime.interop import resolve_neg_conj
from jitsparse._runtime.operators import Call, operator

ANY_WIDTH = 2**63 - 1  # for operations that read no columns


def _repeat_gradient(call: Call, grad: Tensor) -> Tensor:
    return repeat_along_rows(call.indptr, call.indices, grad)


def summed_in(values: Tensor) -> torch.dtype:
    if values.is_floating_point():
        return widest_float(values.device)
    return torch.uint64 if values.dtype is torch.uint64 else torch.int64


@operator(
    fake=lambda a: a.values.new_empty(a.indptr.shape[0] - 1, dtype=summed_in(a.values)),
    gradients={"values": _repeat_gradient},
)
def sum_rows(indptr: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """Return the sum of each row."""
    backend = choose_backend(values.device, cpu, portable, cuda)
    return _exactly(backend.sum_rows, plain(indptr, indices, values, ANY_WIDTH))


@operator(
    fake=lambda a: a.values.new_empty(a.n_columns, dtype=summed_in(a.values)),
    gradients={"values": lambda a, grad: grad.index_select(0, a.indices)},
)
def sum_columns(indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int) -> Tensor:
    """Return the sum of each column."""
    matrix = plain(indptr, indices, values, n_columns)
    return _exactly(choose_backend(values.device, cpu, portable).sum_columns, matrix)


@operator(
    fake=lambda a: a.per_row.new_empty(a.indices.shape[0]),
    gradients={"per_row": lambda a, grad: sum_rows(a.indptr, a.indices, grad).to(grad.dtype)},
)
def repeat_along_rows(indptr: Tensor, indices: Tensor, per_row: Tensor) -> Tensor:
    """Return, for each entry, the element of `per_row` that belongs to its row."""
    if per_row.shape != (len(indptr) - 1,):
        raise ValueError(f"{len(indptr) - 1} rows need as many values; got {tuple(per_row.shape)}")
    recheck(indptr, indices, ANY_WIDTH)
    backend = choose_backend(per_row.device, cpu, portable)
    return backend.repeat(indptr.contiguous(), indices, resolve_neg_conj(per_row).contiguous())


def row_indices(indptr: Tensor, indices: Tensor) -> Tensor:
    """Return the row of each entry, as int64."""
    numbers = torch.arange(indptr.shape[0] - 1, device=indptr.device)
    return repeat_along_rows(indptr, indices, numbers)


def _exactly(add_up: Callable[[Csr, torch.dtype], Tensor], matrix: Csr) -> Tensor:
    """Return sums, or raise if any wrapped around, which a second sum in floats shows."""
    dtype = summed_in(matrix.values)
    if dtype.is_floating_point:
        return add_up(matrix, dtype)
    sums = add_up(matrix, torch.int64).view(dtype)
    may_wrap = matrix.nnz << 8 * matrix.values.itemsize >= 2**63
    return _checked(sums, add_up(matrix, widest_float(sums.device))) if may_wrap else sums


def add_exactly(first: Tensor, second: Tensor) -> Tensor:
    """Return the sum of two sums, or raise if it wraps around."""
    if first.is_floating_point():
        return first + second
    total, wide = (
        (as_signed(first) + as_signed(second)).view(first.dtype),
        widest_float(first.device),
    )
    return _checked(total, first.to(wide) + second.to(wide))


def _checked(sums: Tensor, rounded: Tensor) -> Tensor:
    if ((rounded - sums.to(rounded.dtype)).abs() > 2.0**63).any():
        raise OverflowError(f"a sum does not fit in {sums.dtype}; sum A.to(torch.float64) instead")
    return sums
