"""The products for long rows, with the wide operand cut into blocks that fit in the L2 cache.

A block is `BLOCK_ROWS` rows of one panel of columns. It is packed, so the operand may be stored by
row or by column. A cursor in each sparse row follows the blocks, which needs ascending columns. If
a cursor does not reach the end of its row, the result is None and the general kernels take over.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.matmul.pattern import Matrix, Pattern
from jitsparse._ops.matmul.tiles import PANEL_BYTES, gather_block, scatter_block
from jitsparse._ops.structure.checks import check_one_value_each, check_sound_indptr
from jitsparse._runtime import memory
from jitsparse._runtime.arguments import ceil_div
from jitsparse._runtime.cpu import (
    In,
    Out,
    allocating_helper,
    helper,
    locate,
    parallel,
    part_range,
    parts_for,
)
from jitsparse._runtime.dtypes import at_least_float32
from jitsparse._runtime.interop import to_torch
from jitsparse._runtime.simd import load, move, prefetch, store

BLOCK_ROWS = 512
SUMMED_ROWS = 1024  # of the result, whose running sums share the cache with a block
LEAST_RUN = 6  # entries of the average row in one block, to pay for moving its cursor
LEAST_USES = 3  # of the average row of a block, to pay for packing it
AHEAD = 4  # rows


def pays(pattern: Pattern, dense: Tensor) -> bool:
    """Tell whether blocks suit a product with `dense`, or with the transpose.

    That is asked only if the wide operand outgrows the cache, or if it is stored by column, since
    packing its blocks then turns it round at no further cost.
    """
    n_rows, n_columns = pattern.shape
    width, dtype = dense.shape[1], dense.dtype
    nnz = pattern.indices.numel()
    padded_width = ceil_div(width, _panel(dtype)) * _panel(dtype)
    has_long_runs = nnz * BLOCK_ROWS >= LEAST_RUN * n_rows * n_columns
    return has_long_runs and nnz >= LEAST_USES * n_columns and 3 * width >= 2 * padded_width


class _Plan(NamedTuple):
    """How the parts share the work, and how the wide array is stored."""

    team_size: int  # the parts that share each panel
    by_column: bool
    scratch: Out  # for each part, a block and then the rows of its narrow array


def product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor | None:
    """Return `A @ dense`, for a `dense` that is contiguous or whose transpose is."""
    by_column = not dense.is_contiguous()
    out = memory.empty((pattern.shape[0], dense.shape[1]), dense.dtype)
    plan = _plan(values, dense, min(len(out), SUMMED_ROWS), by_column=by_column)
    is_done = _run(_gather, pattern, values, plan, dense.t() if by_column else dense, out)
    return to_torch(out) if is_done else None


def transposed_product(
    pattern: Pattern, values: Tensor, dense: Tensor, *, by_column: bool
) -> Tensor | None:
    """Return `A.T @ dense` for a contiguous `dense`, stored by row or `by_column`."""
    shape = pattern.shape[1], dense.shape[1]
    out = memory.empty(shape[::-1] if by_column else shape, dense.dtype)
    plan = _plan(values, dense, len(dense), by_column=by_column)
    if not _run(_scatter, pattern, values, plan, dense, out):
        return None
    return to_torch(out).t() if by_column else to_torch(out)


def _panel(dtype: torch.dtype) -> int:
    """Return the number of columns in a panel. 16-bit floats are packed as float32."""
    return PANEL_BYTES // max(dtype.itemsize, 4)


def _plan(values: Tensor, dense: Tensor, narrow_rows: int, *, by_column: bool) -> _Plan:
    width, panel = dense.shape[1], _panel(dense.dtype)
    parts = parts_for(len(values) * width // 4)
    summed_in = at_least_float32(dense.dtype)
    scratch = memory.cache_aligned((parts, BLOCK_ROWS + narrow_rows, panel), summed_in)
    team_size = parts // math.gcd(parts, ceil_div(width, panel))  # so all parts get as many pieces
    return _Plan(team_size, by_column, scratch)


def _run(
    kernel: Callable, pattern: Pattern, values: Tensor, plan: _Plan, dense: Tensor, out: np.ndarray
) -> bool:
    check_sound_indptr(pattern.indptr, pattern.indices, trusted=pattern.trusted)
    check_one_value_each(pattern.indices, values)
    parts = len(plan.scratch)
    return kernel(parts, (pattern.indptr, pattern.indices, values), plan, dense, out)


@helper
def _copy(source: tuple, target: tuple, height: int, width: int) -> None:
    """Copy a rectangle. Each side is an array, a start, and the steps for a row and a column."""
    source_array, source_start, (source_row, source_column) = source
    target_array, target_start, (target_row, target_column) = target
    if source_column == target_column == 1:
        for i in range(height):
            here, there = source_start + i * source_row, target_start + i * target_row
            for j in range(width):
                move(source_array, here + j, target_array, there + j, 1)
        return
    for band in range(0, height, 16):  # a cache line of the array that is stored by column
        for j in range(width):
            here, there = source_start + j * source_column, target_start + j * target_column
            prefetch(source_array, here + (band + 32) * source_row)
            prefetch(target_array, there + (band + 32) * target_row)
            for i in range(band, min(band + 16, height)):
                move(source_array, here + i * source_row, target_array, there + i * target_row, 1)


@helper
def _clear(array: np.ndarray) -> None:
    for i in range(array.size):
        store(array, i, 0)


@helper
def _look_ahead(indices: np.ndarray, values: np.ndarray, cursors: np.ndarray, i: int) -> None:
    """Fetch the next entries of a later row, since the hardware cannot follow so many streams."""
    later = load(cursors, min(i + AHEAD, len(cursors) - 1))
    for k in range(0, 64, 16):
        prefetch(indices, later + k)
        prefetch(values, later + k)


@parallel
def _gather(part: int, parts: int, matrix: Matrix, plan: _Plan, wide: In, out: Out) -> bool:
    """Write `A @ wide` into `out`. The members of a team share the rows."""
    indptr, indices, values = matrix
    team_size, by_column, scratch = plan
    n_rows, width = out.shape
    n_columns = wide.size // width
    panel = scratch.shape[2]
    block, sums = scratch[part, :BLOCK_ROWS], scratch[part, BLOCK_ROWS:]
    steps = (1, n_columns) if by_column else (width, 1)
    _clear(block)
    n_panels = (width + panel - 1) // panel
    for piece in range(part, team_size * n_panels, parts):
        left = piece // team_size * panel
        size = min(panel, width - left)
        top, bottom = part_range(n_rows, piece % team_size, team_size)
        for first_row in range(top, bottom, len(sums)):
            cursors = indptr[first_row : min(first_row + len(sums), bottom)].copy()
            _clear(sums)
            for first_column in range(0, n_columns, BLOCK_ROWS):
                count = min(BLOCK_ROWS, n_columns - first_column)
                corner = first_column * steps[0] + left * steps[1]
                _copy((wide, corner, steps), (block, 0, (panel, 1)), count, size)
                for i in range(len(cursors)):
                    _look_ahead(indices, values, cursors, i)
                    row = indices, values, load(cursors, i), load(indptr, first_row + i + 1)
                    store(cursors, i, gather_block(row, (block, first_column, count), (sums, i)))
            for i in range(len(cursors)):
                if cursors[i] != indptr[first_row + i + 1]:
                    return False
            corner = first_row * width + left
            _copy((sums, 0, (panel, 1)), (out, corner, (width, 1)), len(cursors), size)
    return True


@allocating_helper
def _first_entries(
    indptr: np.ndarray, indices: np.ndarray, column: int, n_columns: int
) -> np.ndarray:
    """Return each row's first entry at or after `column`. The two edges give the rows' own ends."""
    entries = np.empty(len(indptr) - 1, np.int64)
    for row in range(len(entries)):
        start, stop = indptr[row], indptr[row + 1]
        if column >= n_columns:
            entries[row] = stop
        elif column == 0 or start == stop or indices[start] >= column:
            entries[row] = start
        else:
            entries[row] = start + locate(indices[start:stop], column - 1) + 1
    return entries


@parallel
def _scatter(part: int, parts: int, matrix: Matrix, plan: _Plan, narrow: In, out: Out) -> bool:
    """Write `A.T @ narrow` into `out`. The members of a team share the blocks."""
    indptr, indices, values = matrix
    team_size, by_column, scratch = plan
    n_rows, width = narrow.shape
    n_columns = out.size // width
    panel = scratch.shape[2]
    block, packed = scratch[part, :BLOCK_ROWS], scratch[part, BLOCK_ROWS:]
    steps = (1, n_columns) if by_column else (width, 1)
    _clear(packed)
    n_panels = (width + panel - 1) // panel
    for piece in range(part, team_size * n_panels, parts):
        left = piece // team_size * panel
        size = min(panel, width - left)
        low, high = part_range(n_columns, piece % team_size, team_size)
        _copy((narrow, left, (width, 1)), (packed, 0, (panel, 1)), n_rows, size)
        cursors = _first_entries(indptr, indices, low, n_columns)
        stops = _first_entries(indptr, indices, high, n_columns)
        for first_column in range(low, high, BLOCK_ROWS):
            count = min(BLOCK_ROWS, high - first_column)
            _clear(block)
            for i in range(n_rows):
                _look_ahead(indices, values, cursors, i)
                row = indices, values, load(cursors, i), load(stops, i)
                store(cursors, i, scatter_block(row, (block, first_column, count), (packed, i)))
            corner = first_column * steps[0] + left * steps[1]
            _copy((block, 0, (panel, 1)), (out, corner, steps), count, size)
        for i in range(n_rows):
            if cursors[i] != stops[i]:
                return False
    return True
