"""Sums, variances, extremes and counts along a dimension, with the zeros that are not stored.

Each takes a matrix as blocks of rows, which it may walk twice, and the `count` of elements that go
into each result. `dim` is 0, or 1 for a single block, or None for all elements.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from jitsparse._ops import reductions
from jitsparse._ops.reductions.portable import elementwise_extreme
from jitsparse._ops.structure import Csr
from jitsparse._runtime.backends import widest_float
from jitsparse._runtime.dtypes import as_signed, at_least_float32, view_as
from jitsparse._runtime.tracing import is_tracked

Blocks = Iterable[Csr]


def total(blocks: Blocks, dim: int | None, count: int) -> Tensor:
    """Return the sum."""
    sums = (_sum(block, block.values, dim) for block in blocks)
    return functools.reduce(reductions.add_exactly, sums)


def mean(blocks: Blocks, dim: int | None, count: int) -> Tensor:
    """Return the mean, in the device's widest float."""
    sums = (_sum_as_floats(block, dim) for block in blocks)
    return functools.reduce(torch.add, sums) / count


def variance(blocks: Blocks, dim: int | None, count: int, correction: float) -> Tensor:
    """Find the mean first and sum squares around it, so that a large one costs no digits."""
    means = mean(blocks, dim, count)
    squares = torch.zeros_like(means)
    n_stored = torch.zeros_like(means, dtype=torch.int64)
    for block in blocks:
        block_squares, block_stored = _reduce(block, dim, "squares", means)
        if is_tracked(block.values):  # the quick way has no gradient
            distances = block.values - _for_each_entry(block, means, dim)
            block_squares = _sum(block, distances.square(), dim)
        squares = squares + block_squares
        n_stored = n_stored + block_stored
    squares_of_zeros = (count - n_stored) * means.square()
    return (squares + squares_of_zeros) / max(count - correction, 0)


def count_nonzero(blocks: Blocks, dim: int | None, count: int) -> Tensor:
    """Count the elements that are not zero."""
    counts = (_reduce(block, dim, "nonzero").results for block in blocks)
    return functools.reduce(torch.add, counts)


def extreme(blocks: Blocks, dim: int | None, count: int, kind: str) -> Tensor:
    """Return the "amax" or "amin". Equal elements share its gradient, as in torch."""
    remaining = iter(blocks)
    block = next(remaining)  # even a matrix of no rows has one
    best, n_stored = _reduce(block, dim, kind)
    for block in remaining:
        block_best, block_stored = _reduce(block, dim, kind)
        best = elementwise_extreme(best, block_best, kind)
        n_stored = n_stored + block_stored

    n_zeros = count - n_stored
    best_or_zero = elementwise_extreme(best, torch.zeros_like(best), kind)
    best = view_as(torch.where(n_zeros > 0, as_signed(best_or_zero), as_signed(best)), best.dtype)
    if best.is_floating_point() and is_tracked(block.values):  # then there is only one block
        return _with_gradient(best, block, dim, n_tied_zeros=n_zeros * (best == 0))
    return best


def stored_maximum(matrix: Csr) -> Tensor:
    """Return the largest entry of each row that has any."""
    best = _reduce(matrix, 1, "amax").results
    if best.is_floating_point() and is_tracked(matrix.values):
        return _with_gradient(best, matrix, 1, n_tied_zeros=0)
    return best


def softmax(matrix: Csr) -> Tensor:
    """Return the softmax of each row's entries."""
    values = matrix.values.to(at_least_float32(matrix.values.dtype))
    largest = _reduce(matrix, 1, "amax").results
    powers = (values - _for_each_entry(matrix, largest, 1)).exp()
    sums = _sum(matrix, powers, 1).to(powers.dtype)
    return (powers / _for_each_entry(matrix, sums, 1)).to(matrix.values.dtype)


def log_softmax(matrix: Csr) -> Tensor:
    """Return the logarithm of the softmax of each row's entries, in at least float32."""
    values = matrix.values.to(at_least_float32(matrix.values.dtype))
    largest = _reduce(matrix, 1, "amax").results
    shifted = values - _for_each_entry(matrix, largest, 1)
    sums = _sum(matrix, shifted.exp(), 1).to(shifted.dtype)
    return shifted - _for_each_entry(matrix, sums, 1).log()


def logsumexp(blocks: Blocks, dim: int | None, count: int) -> Tensor:
    """Return the logarithm of the summed exponentials of each row's entries, in a single block."""
    (matrix,) = blocks
    values = matrix.values.to(at_least_float32(matrix.values.dtype))
    largest, n_stored = _reduce(matrix, 1, "amax")
    shifts = largest.to(values.dtype).nan_to_num(0, 0, 0)
    powers = (values - _for_each_entry(matrix, shifts, 1)).exp()
    sums = _sum(matrix, powers, 1).to(powers.dtype)
    is_empty = n_stored == 0  # the logarithm of such a row's sum has no finite slope
    return (sums.masked_fill(is_empty, 1).log() + shifts).masked_fill(is_empty, -torch.inf)


def _with_gradient(
    best: Tensor, matrix: Csr, dim: int | None, n_tied_zeros: Tensor | int
) -> Tensor:
    """Add to each extreme a zero whose gradient is shared among the elements that equal it."""
    is_tied = matrix.values == _for_each_entry(matrix, best, dim)
    zeros_with_gradient = (matrix.values - matrix.values.detach()).nan_to_num().where(is_tied, 0)
    n_tied = (_sum(matrix, is_tied, dim) + n_tied_zeros).clamp(min=1)
    return best + (_sum(matrix, zeros_with_gradient, dim) / n_tied).to(best.dtype)


def _indptr_for(matrix: Csr, dim: int | None) -> Tensor:
    """Return `indptr`, or for all elements that of one long row."""
    indptr = matrix.indptr
    return torch.stack([indptr[0], indptr[-1]]) if dim is None else indptr


def _sum(matrix: Csr, values: Tensor, dim: int | None) -> Tensor:
    """Sum `values`, which stand at the entries of `matrix`."""
    if dim == 0:
        return reductions.sum_columns(matrix.indptr, matrix.indices, values, matrix.n_columns)
    return reductions.sum_rows(_indptr_for(matrix, dim), matrix.indices, values)


def _sum_as_floats(matrix: Csr, dim: int | None) -> Tensor:
    values = matrix.values
    floats = widest_float(values.device)
    if values.dtype in (torch.int64, torch.uint64):  # only these could overflow
        values = values.to(floats)
    return _sum(matrix, values, dim).to(floats)


def _for_each_entry(matrix: Csr, results: Tensor, dim: int | None) -> Tensor:
    """Return for each entry the result that it went into."""
    if dim == 0:
        return results.index_select(0, matrix.indices)
    return reductions.repeat_along_rows(_indptr_for(matrix, dim), matrix.indices, results)


class _Reduced(NamedTuple):
    results: Tensor
    n_stored: Tensor  # the entries that went into each


def _reduce(matrix: Csr, dim: int | None, kind: str, centers: Tensor | None = None) -> _Reduced:
    """Call `reduce_entries`, which has no gradient."""
    arrays = _indptr_for(matrix, dim), matrix.indices, matrix.values.detach(), matrix.n_columns
    by_column = dim == 0
    centers = None if centers is None else centers.detach()
    results, n_stored = reductions.reduce_entries(*arrays, by_column, kind, centers)
    return _Reduced(results, n_stored)
