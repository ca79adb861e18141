"""The reductions in torch's own operations. None of them waits. cpu.py says what each returns."""

import torch
from torch import Tensor

from jitsparse._ops.structure import Csr, indptr_to_rows
from jitsparse._runtime.dtypes import index_select

_SIGN_BIT = -(2**63)


def sum_rows(matrix: Csr, dtype: torch.dtype) -> Tensor:
    values = matrix.values.to(dtype)
    n_rows = matrix.shape[0]
    if n_rows == 1:  # on a GPU, additions to one place would take turns
        return values.sum(0, keepdim=True)
    rows = indptr_to_rows(matrix.indptr, matrix.nnz)
    return values.new_zeros(n_rows).index_add_(0, rows, values)


def sum_columns(matrix: Csr, dtype: torch.dtype) -> Tensor:
    values = matrix.values.to(dtype)
    return values.new_zeros(matrix.n_columns).index_add_(0, matrix.indices, values)


def repeat(indptr: Tensor, indices: Tensor, per_row: Tensor) -> Tensor:
    return index_select(per_row, indptr_to_rows(indptr, len(indices)))


def reduce_rows(matrix: Csr, kind: str, centers: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
    rows = indptr_to_rows(matrix.indptr, matrix.nnz)
    return _reduce_by_group(matrix.values, rows, kind, centers, initial)


def reduce_columns(
    matrix: Csr, kind: str, centers: Tensor, initial: Tensor
) -> tuple[Tensor, Tensor]:
    return _reduce_by_group(matrix.values, matrix.indices.long(), kind, centers, initial)


def _reduce_by_group(
    values: Tensor, groups: Tensor, kind: str, centers: Tensor, initial: Tensor
) -> tuple[Tensor, Tensor]:
    counts = groups.new_zeros(len(initial)).index_add_(0, groups, torch.ones_like(groups))
    if kind == "nonzero":
        return initial.index_add_(0, groups, values.bool().long()), counts
    if kind == "squares":
        distances = values.to(initial.dtype) - centers[groups]
        return initial.index_add_(0, groups, distances.square()), counts
    best = _to_comparable(initial).scatter_reduce(0, groups, _to_comparable(values), kind)
    return _from_comparable(best, values.dtype), counts


def elementwise_extreme(first: Tensor, second: Tensor, kind: str) -> Tensor:
    """Return the larger of each pair for "amax", or the smaller for "amin", in any type."""
    pick = torch.maximum if kind == "amax" else torch.minimum
    return _from_comparable(pick(_to_comparable(first), _to_comparable(second)), first.dtype)


def _to_comparable(values: Tensor) -> Tensor:
    """Return values in the same order, of a type that torch can compare."""
    if values.dtype is torch.uint64:
        return values.view(torch.int64) ^ _SIGN_BIT
    return values if values.dtype.is_signed else values.long()


def _from_comparable(values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is torch.uint64:
        return (values ^ _SIGN_BIT).view(dtype)
    return values.to(dtype)
