"""The reductions in torch's own operations. None of them waits."""

import torch
from torch import Tensor

from jitsparse._ops.structure import Csr, expand

_TOP_BIT = -(2**63)


def reduce(
    matrix: Csr, by_column: bool, kind: str, centers: Tensor, start: Tensor
) -> tuple[Tensor, Tensor]:
    places = matrix.indices.long() if by_column else expand(matrix.indptr, matrix.nnz)
    values = matrix.values
    stored = places.new_zeros(len(start)).index_add_(0, places, torch.ones_like(places))
    if kind == "nonzero":
        return start.index_add_(0, places, values.bool().long()), stored
    if kind == "squares":
        distances = values.to(start.dtype) - centers[places]
        return start.index_add_(0, places, distances.square()), stored
    best = _comparable(start).scatter_reduce(0, places, _comparable(values), kind)
    return _restored(best, values.dtype), stored


def better(first: Tensor, second: Tensor, kind: str) -> Tensor:
    """Return the larger or the smaller of each pair."""
    pick = torch.maximum if kind == "amax" else torch.minimum
    return _restored(pick(_comparable(first), _comparable(second)), first.dtype)


def _comparable(values: Tensor) -> Tensor:
    """Return values in the same order, of a type that torch can compare."""
    if values.dtype is torch.uint64:
        return values.view(torch.int64) ^ _TOP_BIT
    return values if values.dtype.is_signed else values.long()


def _restored(values: Tensor, dtype: torch.dtype) -> Tensor:
    return (values ^ _TOP_BIT).view(dtype) if dtype is torch.uint64 else values.to(dtype)
