"""Sums, variances, extremes and counts along a dimension, with the zeros that are not stored.

Each takes a matrix as blocks of rows, which it may walk twice, and the `count` of elements that go
into each result. `dim` is 0, or 1 for a single block, or None for all elements.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from jitsparse._ops import rearranging, sums
from jitsparse._ops.statistics import cpu, portable
from jitsparse._ops.structure import Csr
from jitsparse._runtime.backends import choose_backend, widest_float
from jitsparse._runtime.dtypes import as_signed, view_as
from jitsparse._runtime.operators import Call, operator
from jitsparse._runtime.tracing import is_tracked

Blocks = Iterable[Csr]


def total(blocks: Blocks, dim: int | None, count: int) -> Tensor:
    return functools.reduce(sums.add_exactly, (_sum(own, own.values, dim) for own in blocks))


def mean(blocks: Blocks, dim: int | None, count: int) -> Tensor:
    def in_floats(values: Tensor) -> Tensor:  # only the widest integers could overflow
        is_wide = values.dtype in (torch.int64, torch.uint64)
        return values.to(widest_float(values.device)) if is_wide else values

    totals = (_sum(own, in_floats(own.values), dim) for own in blocks)
    return functools.reduce(torch.add, (t.to(widest_float(t.device)) for t in totals)) / count


def variance(blocks: Blocks, dim: int | None, count: int, correction: float) -> Tensor:
    """Find the mean first and sum squares around it, so that a large one costs no digits."""
    centers = mean(blocks, dim, count)
    squares, stored = torch.zeros_like(centers), torch.zeros_like(centers, dtype=torch.int64)
    for block in blocks:
        own, number = _reduce(block, dim, "squares", centers)
        if is_tracked(block.values):
            own = _sum(block, (block.values - _by_entry(block, centers, dim)).square(), dim)
        squares, stored = squares + own, stored + number
    return (squares + (count - stored) * centers.square()) / max(count - correction, 0)


def count_nonzero(blocks: Blocks, dim: int | None, count: int) -> Tensor:
    return functools.reduce(torch.add, (_reduce(own, dim, "nonzero")[0] for own in blocks))


def extreme(blocks: Blocks, dim: int | None, count: int, kind: str) -> Tensor:
    """Return the "amax" or "amin". Equal elements share its gradient, as in torch."""
    best: Any = None
    stored: Any = 0
    for block in blocks:
        own, number = _reduce(block, dim, kind)
        best = own if best is None else portable.better(best, own, kind)
        stored = stored + number
    clamped = portable.better(best, torch.zeros_like(best), kind)
    best = view_as(as_signed(clamped).where(stored < count, as_signed(best)), best.dtype)
    if best.is_floating_point() and is_tracked(block.values):  # which no block of several is
        return _with_gradient(best, block, dim, (count - stored) * (best == 0))
    return best


def stored_maximum(matrix: Csr) -> Tensor:
    """Return the largest entry of each row that has any."""
    best = _reduce(matrix, 1, "amax")[0]
    is_followed = best.is_floating_point() and is_tracked(matrix.values)
    return _with_gradient(best, matrix, 1, 0) if is_followed else best


def softmax(matrix: Csr) -> Tensor:
    """Return the softmax of each row's entries."""
    values = matrix.values.to(torch.promote_types(matrix.values.dtype, torch.float32))
    powers = (values - _by_entry(matrix, _reduce(matrix, 1, "amax")[0], 1)).exp()
    totals = _sum(matrix, powers, 1).to(powers.dtype)
    return (powers / _by_entry(matrix, totals, 1)).to(matrix.values.dtype)


def _with_gradient(best: Tensor, matrix: Csr, dim: int | None, zeros: Tensor | int) -> Tensor:
    ties = matrix.values == _by_entry(matrix, best, dim)
    changes = (matrix.values - matrix.values.detach()).nan_to_num().where(ties, 0)
    shares = (_sum(matrix, ties, dim) + zeros).clamp(min=1)
    return best + (_sum(matrix, changes, dim) / shares).to(best.dtype)


def _bounds(matrix: Csr, dim: int | None) -> Tensor:
    """Return `indptr`, or for all elements that of one long row."""
    indptr = matrix.indptr
    return torch.stack([indptr[0], indptr[-1]]) if dim is None else indptr


def _sum(matrix: Csr, values: Tensor, dim: int | None) -> Tensor:
    if dim == 0:
        return sums.sum_columns(matrix.indptr, matrix.indices, values, matrix.n_columns)
    return sums.sum_rows(_bounds(matrix, dim), matrix.indices, values)


def _by_entry(matrix: Csr, results: Tensor, dim: int | None) -> Tensor:
    """Return for each entry the result that it went into."""
    if dim == 0:
        return results.index_select(0, matrix.indices)
    return sums.repeat_along_rows(_bounds(matrix, dim), matrix.indices, results)


def _reduce(
    matrix: Csr, dim: int | None, kind: str, centers: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    arrays = _bounds(matrix, dim), matrix.indices, matrix.values.detach(), matrix.n_columns
    return reduce_entries(*arrays, dim == 0, kind, None if centers is None else centers.detach())


def _result_dtype(values: Tensor, kind: str) -> torch.dtype:
    wide = widest_float(values.device)
    return {"nonzero": torch.int64, "squares": wide}.get(kind, values.dtype)


def _fake(call: Call) -> tuple[Tensor, Tensor]:
    size, values = call.n_columns if call.by_column else call.indptr.shape[0] - 1, call.values
    dtypes = _result_dtype(values, call.kind), torch.int64
    return values.new_empty(size, dtype=dtypes[0]), values.new_empty(size, dtype=dtypes[1])


@operator(fake=_fake)
def reduce_entries(
    indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int, by_column: bool, kind: str,
    centers: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Reduce the entries of each row or column, and count them. It has no gradient.

    `kind` is "amax", "amin", "squares" of the distances from `centers`, or "nonzero", whose counts
    mean nothing.
    """
    matrix = rearranging.plain(indptr, indices, values, n_columns)
    size, dtype = matrix.shape[by_column], _result_dtype(values, kind)
    if kind == "squares" and (centers is None or centers.shape != (size,)):
        raise ValueError(f"{size} sums of squares need as many centers")
    start = torch.full((size,), _neutral(kind, dtype), dtype=dtype, device=values.device)
    return choose_backend(values.device, cpu, portable).reduce(
        matrix, by_column, kind, centers, start
    )


def _neutral(kind: str, dtype: torch.dtype) -> float:
    """Return the result for no entries."""
    if kind not in ("amax", "amin"):
        return 0
    if dtype.is_floating_point:
        return torch.inf if kind == "amin" else -torch.inf
    if dtype is torch.bool:
        return kind == "amin"
    return torch.iinfo(dtype).max if kind == "amin" else torch.iinfo(dtype).min
