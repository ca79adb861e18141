"""The products for long rows, with the wide operand cut into blocks that fit in the L2 cache.

A block is `BLOCK_ROWS` rows of one panel of columns. It is packed, so the operand may be stored by
row or by column. A cursor in each sparse row follows the blocks, which needs ascending columns. If
a cursor does not reach the end of its row, the result is None and the general kernels take over.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.matmul.pattern import Pattern
from jitsparse._ops.matmul.tiles import TILE_BYTES, gather_block, scatter_block
from jitsparse._ops.structure.checks import check_one_value_each, sound_indptr
from jitsparse._runtime import memory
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
from jitsparse._runtime.interop import to_torch
from jitsparse._runtime.simd import load, move, prefetch, store

BLOCK_ROWS = 512
SUMMED_ROWS = 1024  # of the result, whose running sums share the cache with a block
LEAST_RUN = 6  # entries of the average row in one block, to pay for moving its cursor
LEAST_USES = 3  # of the average row of a block, to pay for packing it
LEAST_BYTES = 1 << 20  # of the wide operand; a smaller one is cached as it is
AHEAD = 4  # rows


def pays(pattern: Pattern, width: int, dtype: torch.dtype, by_column: bool) -> bool:
    """Tell whether blocks suit a product whose dense operands have `width` columns.

    If the wide one is stored `by_column`, packing its blocks turns it round at no further cost.
    """
    n_rows, n_columns = pattern.shape
    if n_columns * width * dtype.itemsize < LEAST_BYTES and not by_column:
        return False
    nnz, panel = pattern.indices.numel(), _panel(dtype)
    padded_width = panel * -(-width // panel)
    has_long_runs = nnz * BLOCK_ROWS >= LEAST_RUN * n_rows * n_columns
    return has_long_runs and nnz >= LEAST_USES * n_columns and 3 * width >= 2 * padded_width


def product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor | None:
    """Return `A @ dense`, for a `dense` that is contiguous or whose transpose is."""
    by_column = not dense.is_contiguous()
    out = memory.empty((pattern.shape[0], dense.shape[1]), dense.dtype)
    wide = dense.t() if by_column else dense
    done = _run(_gather, pattern, values, dense, min(len(out), SUMMED_ROWS), by_column, wide, out)
    return to_torch(out) if done else None


def transposed_product(
    pattern: Pattern, values: Tensor, dense: Tensor, by_column: bool
) -> Tensor | None:
    """Return `A.T @ dense` for a contiguous `dense`, stored by row or `by_column`."""
    shape = pattern.shape[1], dense.shape[1]
    out = memory.empty(shape[::-1] if by_column else shape, dense.dtype)
    if not _run(_scatter, pattern, values, dense, len(dense), by_column, dense, out):
        return None
    return to_torch(out).t() if by_column else to_torch(out)


def _panel(dtype: torch.dtype) -> int:
    """Return the number of columns in a panel. 16-bit floats are packed as float32."""
    return TILE_BYTES // max(dtype.itemsize, 4)


def _run(
    function: Callable, pattern: Pattern, values: Tensor, dense: Tensor, height: int,
    *rest: object,
) -> bool:  # fmt: skip
    """Launch a kernel, with room for each part's block and `height` rows of its narrow operand."""
    indptr = sound_indptr(pattern.indptr, pattern.indices, trusted=pattern.trusted)
    check_one_value_each(pattern.indices, values)
    parts, panel = parts_for(len(values) * dense.shape[1] // 4), _panel(dense.dtype)
    summed_in = torch.promote_types(dense.dtype, torch.float32)
    scratch = memory.cache_aligned((parts, BLOCK_ROWS + height, panel), summed_in)
    # Each panel is shared among a team, so that all parts get as many of these pieces.
    team = parts // math.gcd(parts, -(-dense.shape[1] // panel))
    return function(parts, team, indptr, pattern.indices, values, scratch, *rest)


@helper
def _copy(
    source: np.ndarray, start: int, source_steps: tuple[int, int],
    target: np.ndarray, offset: int, target_steps: tuple[int, int], height: int, width: int,
) -> None:  # fmt: skip
    """Copy a rectangle between arrays that each have their own steps for a row and a column."""
    (source_row, source_column), (target_row, target_column) = source_steps, target_steps
    if source_column == target_column == 1:
        for i in range(height):
            for j in range(width):
                move(source, start + i * source_row + j, target, offset + i * target_row + j, 1)
        return
    for band in range(0, height, 16):  # a cache line of the array that is stored by column
        for j in range(width):
            here, there = start + j * source_column, offset + j * target_column
            prefetch(source, here + (band + 32) * source_row)
            prefetch(target, there + (band + 32) * target_row)
            for i in range(band, min(band + 16, height)):
                move(source, here + i * source_row, target, there + i * target_row, 1)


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
def _gather(
    part: int,
    parts: int,
    team: int,
    indptr: In,
    indices: In,
    values: In,
    scratch: Out,
    by_column: bool,
    wide: In,
    out: Out,
) -> bool:
    """Compute `A @ wide`. The members of a team share the rows."""
    (n_rows, width), panel = out.shape, scratch.shape[2]
    n_columns = wide.size // width
    block, sums = scratch[part, :BLOCK_ROWS], scratch[part, BLOCK_ROWS:]
    steps = (1, n_columns) if by_column else (width, 1)
    _clear(block)
    for piece in range(part, team * -(-width // panel), parts):
        left, (top, bottom) = piece // team * panel, part_range(n_rows, piece % team, team)
        size = min(panel, width - left)
        for first in range(top, bottom, len(sums)):
            cursors = indptr[first : min(first + len(sums), bottom)].copy()
            _clear(sums)
            for base in range(0, n_columns, BLOCK_ROWS):
                count, at = min(BLOCK_ROWS, n_columns - base), base * steps[0] + left * steps[1]
                _copy(wide, at, steps, block, 0, (panel, 1), count, size)
                for i in range(len(cursors)):
                    _look_ahead(indices, values, cursors, i)
                    start, stop = load(cursors, i), load(indptr, first + i + 1)
                    end = gather_block(indices, values, start, stop, block, base, count, sums, i)
                    store(cursors, i, end)
            for i in range(len(cursors)):
                if cursors[i] != indptr[first + i + 1]:
                    return False
            _copy(sums, 0, (panel, 1), out, first * width + left, (width, 1), len(cursors), size)
    return True


@allocating_helper
def _search(indptr: np.ndarray, indices: np.ndarray, column: int, n_columns: int) -> np.ndarray:
    """Return each row's first entry at or after `column`. The two edges give the rows' own ends."""
    found = np.empty(len(indptr) - 1, np.int64)
    for row in range(len(found)):
        start, stop = indptr[row], indptr[row + 1]
        if column >= n_columns:
            found[row] = stop
        elif column == 0 or start == stop or indices[start] >= column:
            found[row] = start
        else:
            found[row] = start + locate(indices[start:stop], column - 1) + 1
    return found


@parallel
def _scatter(
    part: int,
    parts: int,
    team: int,
    indptr: In,
    indices: In,
    values: In,
    scratch: Out,
    by_column: bool,
    narrow: In,
    out: Out,
) -> bool:
    """Compute `A.T @ narrow`. The members of a team share the blocks, so none needs a copy."""
    (n_rows, width), panel = narrow.shape, scratch.shape[2]
    n_columns = out.size // width
    block, packed = scratch[part, :BLOCK_ROWS], scratch[part, BLOCK_ROWS:]
    steps = (1, n_columns) if by_column else (width, 1)
    _clear(packed)
    for piece in range(part, team * -(-width // panel), parts):
        left, (low, high) = piece // team * panel, part_range(n_columns, piece % team, team)
        size = min(panel, width - left)
        _copy(narrow, left, (width, 1), packed, 0, (panel, 1), n_rows, size)
        cursors, ends = (
            _search(indptr, indices, low, n_columns),
            _search(indptr, indices, high, n_columns),
        )
        for base in range(low, high, BLOCK_ROWS):
            count, at = min(BLOCK_ROWS, high - base), base * steps[0] + left * steps[1]
            _clear(block)
            for i in range(n_rows):
                _look_ahead(indices, values, cursors, i)
                start, stop = load(cursors, i), load(ends, i)
                end = scatter_block(indices, values, start, stop, block, base, count, packed, i)
                store(cursors, i, end)
            _copy(block, 0, (panel, 1), out, at, steps, count, size)
        for i in range(n_rows):
            if cursors[i] != ends[i]:
                return False
    return True
