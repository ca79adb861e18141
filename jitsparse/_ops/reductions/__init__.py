"""Reducing the entries of each row or column, and the reverse: repeating a value along a row.

Sums come in the device's widest float or in a 64-bit integer type, whatever was summed.
statistics.py builds means, variances and extremes on these operators.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from jitsparse._ops.reductions import cpu, cuda, portable
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import recheck
from jitsparse._ops.structure.rearranging import contiguous_csr
from jitsparse._runtime.arguments import MOST_COLUMNS
from jitsparse._runtime.backends import choose_backend, widest_float
from jitsparse._runtime.dtypes import as_signed
from jitsparse._runtime.interop import resolve_neg_conj
from jitsparse._runtime.operators import Call, operator

ANY_WIDTH = MOST_COLUMNS  # for operations that read no columns


def sum_dtype(values: Tensor) -> torch.dtype:
    """Return the type in which values are summed."""
    if values.is_floating_point():
        return widest_float(values.device)
    return torch.uint64 if values.dtype is torch.uint64 else torch.int64


def _fake_row_sums(call: Call) -> Tensor:
    return call.values.new_empty(call.indptr.shape[0] - 1, dtype=sum_dtype(call.values))


def _row_sums_backward(call: Call, grad: Tensor) -> Tensor:
    return repeat_along_rows(call.indptr, call.indices, grad)


@operator(fake=_fake_row_sums, gradients={"values": _row_sums_backward})
def sum_rows(indptr: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """Return the sum of each row."""
    matrix = contiguous_csr(indptr, indices, values, ANY_WIDTH)
    backend = choose_backend(values.device, cpu, portable, cuda)
    return _sum_exactly(backend.sum_rows, matrix)


def _fake_column_sums(call: Call) -> Tensor:
    return call.values.new_empty(call.n_columns, dtype=sum_dtype(call.values))


def _column_sums_backward(call: Call, grad: Tensor) -> Tensor:
    return grad.index_select(0, call.indices)


@operator(fake=_fake_column_sums, gradients={"values": _column_sums_backward})
def sum_columns(indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int) -> Tensor:
    """Return the sum of each column."""
    matrix = contiguous_csr(indptr, indices, values, n_columns)
    backend = choose_backend(values.device, cpu, portable)
    return _sum_exactly(backend.sum_columns, matrix)


def _fake_repeat(call: Call) -> Tensor:
    return call.per_row.new_empty(call.indices.shape[0])


def _repeat_backward(call: Call, grad: Tensor) -> Tensor:
    return sum_rows(call.indptr, call.indices, grad).to(grad.dtype)


@operator(fake=_fake_repeat, gradients={"per_row": _repeat_backward})
def repeat_along_rows(indptr: Tensor, indices: Tensor, per_row: Tensor) -> Tensor:
    """Return, for each entry, the element of `per_row` that belongs to its row."""
    n_rows = len(indptr) - 1
    if per_row.shape != (n_rows,):
        raise ValueError(f"{n_rows} rows need as many values; got {tuple(per_row.shape)}")
    recheck(indptr, indices, ANY_WIDTH)
    backend = choose_backend(per_row.device, cpu, portable)
    return backend.repeat(indptr.contiguous(), indices, resolve_neg_conj(per_row).contiguous())


def row_indices(indptr: Tensor, indices: Tensor) -> Tensor:
    """Return the row of each entry, as int64."""
    rows = torch.arange(indptr.shape[0] - 1, device=indptr.device)
    return repeat_along_rows(indptr, indices, rows)


def _sum_exactly(add_up: Callable[[Csr, torch.dtype], Tensor], matrix: Csr) -> Tensor:
    """Return the sums that a back end's function gives, or raise if integers wrapped around."""
    dtype = sum_dtype(matrix.values)
    if dtype.is_floating_point:
        return add_up(matrix, dtype)
    sums = add_up(matrix, torch.int64).view(dtype)
    largest_possible = matrix.nnz * 256**matrix.values.itemsize
    if largest_possible >= 2**63:
        _check_not_wrapped(sums, add_up(matrix, widest_float(sums.device)))
    return sums


def add_exactly(first: Tensor, second: Tensor) -> Tensor:
    """Return the sum of two sums, or raise if integers wrap around."""
    if first.is_floating_point():
        return first + second
    total = (as_signed(first) + as_signed(second)).view(first.dtype)
    floats = widest_float(first.device)
    _check_not_wrapped(total, first.to(floats) + second.to(floats))
    return total


def _check_not_wrapped(sums: Tensor, float_sums: Tensor) -> None:
    """Compare sums of integers with the same sums in floats. A wrapped one is 2**64 away."""
    distances = (float_sums - sums.to(float_sums.dtype)).abs()
    if (distances > 2.0**63).any():
        raise OverflowError(f"a sum does not fit in {sums.dtype}; sum A.to(torch.float64) instead")


def _reduced_dtype(values: Tensor, kind: str) -> torch.dtype:
    if kind == "nonzero":
        return torch.int64
    return widest_float(values.device) if kind == "squares" else values.dtype


def _fake_reduction(call: Call) -> tuple[Tensor, Tensor]:
    size = call.n_columns if call.by_column else call.indptr.shape[0] - 1
    results = call.values.new_empty(size, dtype=_reduced_dtype(call.values, call.kind))
    return results, call.values.new_empty(size, dtype=torch.int64)


@operator(fake=_fake_reduction)
def reduce_entries(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    n_columns: int,
    by_column: bool,
    kind: str,
    centers: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Reduce the entries of each row or column, and count them. It has no gradient.

    `kind` is "amax", "amin", "squares" of the distances from `centers`, or "nonzero", whose counts
    mean nothing.
    """
    matrix = contiguous_csr(indptr, indices, values, n_columns)
    size = n_columns if by_column else matrix.shape[0]
    if kind == "squares" and (centers is None or centers.shape != (size,)):
        raise ValueError(f"{size} sums of squares need as many centers")
    dtype = _reduced_dtype(values, kind)
    initial = torch.full((size,), _identity(kind, dtype), dtype=dtype, device=values.device)
    backend = choose_backend(values.device, cpu, portable)
    reduce = backend.reduce_columns if by_column else backend.reduce_rows
    return reduce(matrix, kind, centers, initial)


def _identity(kind: str, dtype: torch.dtype) -> float:
    """Return the result of a reduction of no entries."""
    if kind not in ("amax", "amin"):
        return 0
    if dtype.is_floating_point:
        return torch.inf if kind == "amin" else -torch.inf
    if dtype is torch.bool:
        return kind == "amin"
    return torch.iinfo(dtype).max if kind == "amin" else torch.iinfo(dtype).min
