"""Numba kernels of the product, and the choice among them.

They check `indptr` and each column in every call: the arrays are the caller's, and may have changed
since the matrix was made, or between forward and backward.
"""

import math

import numpy as np
from torch import Tensor

from jitsparse._ops.matmul import blocked, column_major, sampled
from jitsparse._ops.matmul.pattern import Matrix, Pattern
from jitsparse._ops.matmul.tiles import AHEAD, TILE_BYTES, gather_tiles, scatter_tiles
from jitsparse._ops.matmul.vector import vector_product
from jitsparse._ops.structure.checks import arrays_fit, check_one_value_each
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import (
    ROW_WORK,
    In,
    Out,
    RawIn,
    RawOut,
    helper,
    parallel,
    part_range,
    part_rows,
    parts_for,
)
from jitsparse._runtime.dtypes import SUMMED_IN, at_least_float32
from jitsparse._runtime.interop import to_torch
from jitsparse._runtime.memory import CACHED
from jitsparse._runtime.simd import VECTOR_BYTES, load, move, store

ENTRIES_PER_SUM = 4  # the fewest for each row of the result that pay for one thread's own copy
STRIP_BYTES = 256  # of a row of the result; threads would slow each other on narrower strips
LEAST_SHARED_BY_TORCH = 1 << 16  # elements; torch leaves fewer to one thread

_NO_COPIES = {dtype: np.empty((0, 0, 0), summed_in) for dtype, summed_in in SUMMED_IN.items()}


def product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """Return `A @ dense`, for a vector or a matrix."""
    indptr, indices, (n_rows, _), _ = pattern
    width = dense.shape[1] if dense.ndim == 2 else 1
    if width == 1:
        return _product_with_vector(pattern, values, dense)
    is_by_column = False
    if not dense.is_contiguous():
        is_by_column = dense.t().is_contiguous()
        if is_by_column and column_major.pays(pattern):
            return column_major.product(pattern, values, dense)
        dense = dense if is_by_column else _contiguous(dense)
    if (is_by_column or dense.nbytes > memory.CACHED) and blocked.pays(pattern, dense):
        result = blocked.product(pattern, values, dense)
        if result is not None:
            return result
    if is_by_column:
        dense = _contiguous(dense)
    out = memory.new_tensor((n_rows, width), dense.dtype)
    if not _gather(_parts_for(pattern, width), (indptr, indices, values), dense, out):
        pattern.raise_invalid(values)
    return out


def transposed_product(
    pattern: Pattern, values: Tensor, dense: Tensor, *, by_column: bool
) -> Tensor:
    """Return `A.T @ dense`, stored by column if that is asked for and cheaper than a later copy."""
    dense = _contiguous(dense)
    result_bytes = pattern.shape[1] * dense.shape[1] * dense.itemsize
    if (by_column or result_bytes > memory.CACHED) and blocked.pays(pattern, dense):
        result = blocked.transposed_product(pattern, values, dense, by_column=by_column)
        if result is not None:
            return result
    if by_column and column_major.pays(pattern):
        return column_major.transposed_product(pattern, values, dense)

    # Threads share out the strips of a wide result. Beyond that, each team of them takes some of
    # the rows, and adds into its own copy.
    width = dense.shape[1]
    parts = _parts_for(pattern, width)
    n_strips = width * at_least_float32(dense.dtype).itemsize // STRIP_BYTES
    team_size = math.gcd(parts, max(n_strips, 1))
    most_teams = pattern.indices.numel() // (ENTRIES_PER_SUM * max(pattern.shape[1], 1))
    teams = max(min(parts // team_size, most_teams), 1)
    # One team sums in the same order as the product with the transpose, so no bit depends on
    # which of the two runs.
    if teams == 1 and width > 1 and pattern.is_transposed_again():
        return _product_with_transpose(pattern, values, dense)
    return _scattered(pattern, values, dense, teams, team_size)


def sampled_product(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """Return the elements of `left @ right.T` at the entries."""
    return sampled.sampled_product(pattern, _contiguous(left), _contiguous(right))


def _parts_for(pattern: Pattern, width: int) -> int:
    steps = pattern.indices.numel() + ROW_WORK * pattern.shape[0]
    return parts_for(steps * (3 + width // 8))


def _product_with_vector(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """Return `A @ dense`, for a vector or a single column."""
    indptr, indices, (n_rows, _), _ = pattern
    if dense.ndim == 2:
        return _product_with_vector(pattern, values, dense.squeeze(1)).unsqueeze(1)
    out = memory.new_tensor((n_rows,), dense.dtype)
    if not vector_product(_parts_for(pattern, 1), (indptr, indices, values), dense, out):
        pattern.raise_invalid(values)
    return out


def _product_with_transpose(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """Return `A.T @ dense` from the structure that is kept, and the values as they are now."""
    check_one_value_each(pattern.indices, values)
    transposed, order = pattern.transposed()
    reordered = memory.new_tensor(order.shape, values.dtype)
    _reorder(parts_for(2 * order.numel()), values, order, reordered)
    return product(transposed, reordered, dense)


def _scattered(
    pattern: Pattern, values: Tensor, dense: Tensor, teams: int, team_size: int
) -> Tensor:
    """Return `A.T @ dense`, stored by row."""
    indptr, indices, (_, n_columns), _ = pattern
    summed_in = at_least_float32(dense.dtype)
    sums = memory.new_tensor((n_columns, dense.shape[1]), summed_in)
    copies = _NO_COPIES[summed_in]
    if teams > 1:
        copies = memory.cache_aligned((teams - 1, *sums.shape), summed_in)
    parts = teams * team_size
    # torch's threads each clear the share that an optimizer has them read next.
    torch_clears = parts == 1 and sums.numel() >= LEAST_SHARED_BY_TORCH
    if torch_clears:
        sums.zero_()
    if not _scatter(parts, (indptr, indices, values), dense, not torch_clears, copies, sums):
        pattern.raise_invalid(values)
    for team in range(1, teams):
        sums += to_torch(copies[team - 1])
    return sums if summed_in is dense.dtype else sums.to(dense.dtype)


def _contiguous(dense: Tensor) -> Tensor:
    """Do `Tensor.contiguous`, into recycled memory."""
    if dense.is_contiguous():
        return dense
    return memory.new_tensor(dense.shape, dense.dtype).copy_(dense.detach())


@helper
def _tile_size(width: int, itemsize: int) -> int:
    """Cut a row into as few tiles as fit the registers, all nearly equal."""
    summed_size = max(itemsize, 4)
    most, lanes = TILE_BYTES // summed_size, VECTOR_BYTES // summed_size
    n_tiles = max((width + most - 1) // most, 1)
    size = (width + n_tiles - 1) // n_tiles
    in_whole_vectors = (size + lanes - 1) // lanes * lanes
    return max(in_whole_vectors, 1)


@helper
def _prefetch_stop(indices: np.ndarray, by_column: np.ndarray) -> int:
    """Return the entry up to which dense rows are prefetched. That slows those that are cached.

    A large matrix takes half of the cache for itself, as it streams through.
    """
    room = CACHED
    if indices.size * indices.itemsize > CACHED:
        room //= 2
    return len(indices) - AHEAD if by_column.size * by_column.itemsize > room else 0


@parallel
def _gather(part: int, parts: int, matrix: Matrix, dense: In, out: Out) -> bool:
    """Write `A @ dense` into `out`. The parts share the rows."""
    indptr, indices, values = matrix
    if not arrays_fit(indptr, indices, values, len(out)):
        return False
    n_columns, width = dense.shape
    first_row, stop_row = part_rows(indptr, part, parts)
    rows = indptr, indices, values, first_row, stop_row, _prefetch_stop(indices, dense)
    tile = _tile_size(width, dense.itemsize)
    for first in range(0, width, tile):
        if not gather_tiles(rows, (dense, n_columns, out, width, first, min(tile, width - first))):
            return False
    return True


@parallel
def _scatter(
    part: int, parts: int, matrix: Matrix, dense: In, clears: bool, copies: Out, out: Out
) -> bool:
    """Sum `A.T @ dense` over the first team's rows into `out`, and each other's into a copy.

    The members of a team each take a strip of the columns. If `clears`, they zero it first.
    """
    indptr, indices, values = matrix
    if not arrays_fit(indptr, indices, values, len(dense)):
        return False
    n_columns, width = out.shape
    teams = len(copies) + 1
    member, team = part // teams, part % teams
    target = copies[team - 1] if team else out
    left, right = part_range(width, member, parts // teams)
    if clears:
        for column in range(n_columns):
            for k in range(left, right):
                store(target, column * width + k, 0)

    first_row, stop_row = part_rows(indptr, team, teams)
    rows = indptr, indices, values, first_row, stop_row, _prefetch_stop(indices, out)
    tile = _tile_size(right - left, dense.itemsize)
    for first in range(left, right, tile):
        strip = target, n_columns, dense, width, first, min(tile, right - first)
        if not scatter_tiles(rows, strip):
            return False
    return True


@parallel
def _reorder(part: int, parts: int, values: RawIn, order: In, out: RawOut) -> None:
    """Write `values[order]` into `out`."""
    for entry in range(*part_range(len(order), part, parts)):
        move(values, load(order, entry), out, entry, 1)
