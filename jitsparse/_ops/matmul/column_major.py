"""The products of few entries and a matrix that is stored by column, as a linear layer's weight.

Turning that matrix round would cost more than the product. So these kernels work on its transpose,
`weight`, where it lies. They take `BAND` of its rows at a time, which stay in the cache while all
entries go by.
"""

import numpy as np
from torch import Tensor

from jitsparse._ops.matmul.pattern import Matrix, Pattern
from jitsparse._ops.structure.checks import arrays_fit
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import at_least_float32
from jitsparse._runtime.interop import to_torch
from jitsparse._runtime.simd import load, store, zero_of

BAND = 4  # rows of `weight`, as the kernels spell them out
WORK_PER_TERM = 4  # each is likely to miss the cache
MOST_USES = 3  # of the average column; beyond this, vectors pay for turning the matrix round


def pays(pattern: Pattern) -> bool:
    """Tell whether a matrix has few enough entries for these kernels."""
    return pattern.indices.numel() < MOST_USES * pattern.shape[1]


def product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """Return `A @ dense`, for a `dense` that is stored by column."""
    indptr, indices, (n_rows, _), _ = pattern
    width = dense.shape[1]
    out = memory.new_tensor((n_rows, width), dense.dtype)
    parts = parts_for(WORK_PER_TERM * indices.numel() * width)
    if not _gather(parts, (indptr, indices, values), dense.t(), out):
        pattern.raise_invalid(values)
    return out


def transposed_product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """Return `A.T @ dense`, stored by column."""
    indptr, indices, (_, n_columns), _ = pattern
    width = dense.shape[1]
    summed_in = at_least_float32(dense.dtype)
    weight, holds_zeros = memory.recycled((width, n_columns), summed_in)
    parts = parts_for(WORK_PER_TERM * indices.numel() * width + weight.size // 2)
    if not _scatter(parts, (indptr, indices, values), dense, not holds_zeros, weight):
        pattern.raise_invalid(values)
    result = to_torch(weight.T)
    return result if summed_in is dense.dtype else result.to(dense.dtype)


@helper
def _is_sound(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, n_rows: int, n_columns: int
) -> bool:
    """Check all of a matrix once, since each band then reads it again."""
    is_sound = arrays_fit(indptr, indices, values, n_rows)
    for entry in range(len(indices)):
        column = load(indices, entry)
        is_sound &= (column >= 0) & (column < n_columns)
    return is_sound


@helper
def _band(first: int, stop: int) -> tuple[int, int, int, int]:
    """Return `BAND` rows from `first` on. The last is repeated, where there are too few."""
    return first, min(first + 1, stop - 1), min(first + 2, stop - 1), min(first + 3, stop - 1)


@parallel
def _gather(part: int, parts: int, matrix: Matrix, weight: In, out: Out) -> bool:
    """Write `A @ weight.T`. The parts share the rows of `weight`."""
    indptr, indices, values = matrix
    width, n_columns = weight.shape
    if not _is_sound(indptr, indices, values, len(out), n_columns):
        return False
    start, stop = part_range(width, part, parts)
    for first in range(start, stop, BAND):
        k0, k1, k2, k3 = _band(first, stop)
        for row in range(len(out)):
            sum0 = sum1 = sum2 = sum3 = zero_of(weight)
            for entry in range(load(indptr, row), load(indptr, row + 1)):
                column, value = load(indices, entry), load(values, entry)
                sum0 += value * load(weight, k0 * n_columns + column)
                sum1 += value * load(weight, k1 * n_columns + column)
                sum2 += value * load(weight, k2 * n_columns + column)
                sum3 += value * load(weight, k3 * n_columns + column)
            store(out, row * width + k0, sum0)
            store(out, row * width + k1, sum1)
            store(out, row * width + k2, sum2)
            store(out, row * width + k3, sum3)
    return True


@parallel
def _scatter(part: int, parts: int, matrix: Matrix, dense: In, clear: bool, weight: Out) -> bool:
    """Write `dense.T @ A` into `weight`, which holds zeros unless `clear`."""
    indptr, indices, values = matrix
    width, n_columns = weight.shape
    if not _is_sound(indptr, indices, values, len(dense), n_columns):
        return False
    start, stop = part_range(width, part, parts)
    for first in range(start, stop, BAND):
        k0, k1, k2, k3 = _band(first, stop)
        if clear:
            for element in range(k0 * n_columns, (k3 + 1) * n_columns):
                store(weight, element, 0)
        for row in range(len(dense)):
            factor0, factor1 = load(dense, row * width + k0), load(dense, row * width + k1)
            factor2, factor3 = load(dense, row * width + k2), load(dense, row * width + k3)
            for entry in range(load(indptr, row), load(indptr, row + 1)):
                column, value = load(indices, entry), load(values, entry)
                # All loads come before the stores, so a repeated row gets the same sum twice.
                sum0 = load(weight, k0 * n_columns + column) + value * factor0
                sum1 = load(weight, k1 * n_columns + column) + value * factor1
                sum2 = load(weight, k2 * n_columns + column) + value * factor2
                sum3 = load(weight, k3 * n_columns + column) + value * factor3
                store(weight, k0 * n_columns + column, sum0)
                store(weight, k1 * n_columns + column, sum1)
                store(weight, k2 * n_columns + column, sum2)
                store(weight, k3 * n_columns + column, sum3)
    return True
