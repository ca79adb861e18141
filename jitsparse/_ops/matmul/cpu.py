"""Numba kernels of the product.

They check `indptr` and each column in every call: the arrays are the caller's, and may have changed
since the matrix was made, or between forward and backward.
"""

import math

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.matmul import blocked, by_column
from jitsparse._ops.matmul.pattern import Pattern
from jitsparse._ops.matmul.tiles import AHEAD, TILE_BYTES, gather_tile, scatter_tile
from jitsparse._ops.structure.checks import is_sound_indptr
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import (
    In,
    Out,
    helper,
    kernel,
    locate,
    parallel,
    part_range,
    parts_for,
    summing_helper,
)
from jitsparse._runtime.dtypes import SUMMED_IN
from jitsparse._runtime.interop import to_torch
from jitsparse._runtime.simd import load, move, prefetch, store

ENTRIES_PER_SUM = 4  # the fewest for each row of the result that pay for one thread's own copy
LEAST_TRANSPOSED = 1 << 16  # entries; fewer are scattered sooner than a transpose is looked up

_NO_PIECES = {dtype: np.empty((0, 0), summed_in) for dtype, summed_in in SUMMED_IN.items()}


def product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """Return `A @ dense`."""
    indptr, indices, (n_rows, _), _ = pattern
    width, dtype = dense.shape[1], dense.dtype
    is_by_column = False
    if not dense.is_contiguous():
        is_by_column = dense.t().is_contiguous()
        if is_by_column and by_column.pays(pattern):
            return by_column.product(pattern, values, dense)
        dense = dense if is_by_column else _contiguous(dense)
    if blocked.pays(pattern, width, dtype, is_by_column):
        result = blocked.product(pattern, values, dense)
        if result is not None:
            return result
    if is_by_column:
        dense = _contiguous(dense)
    parts = parts_for(indices.numel() * (2 + width // 4))
    out = memory.empty((n_rows, width), dtype)
    pieces = _NO_PIECES[dtype] if parts == 1 else np.zeros((2 * parts - 2, width), SUMMED_IN[dtype])
    if not _product(parts, indptr, indices, values, dense, pieces, out):
        pattern.raise_invalid(values)
    if parts > 1:
        _add_pieces(indptr, pieces, out)
    return to_torch(out)


def transposed_product(
    pattern: Pattern, values: Tensor, dense: Tensor, is_by_column: bool
) -> Tensor:
    """Return `A.T @ dense`, stored by column if that is asked for and cheaper than a later copy."""
    dense = _contiguous(dense)
    if blocked.pays(pattern, dense.shape[1], dense.dtype, is_by_column):
        result = blocked.transposed_product(pattern, values, dense, is_by_column)
        if result is not None:
            return result
    if is_by_column and by_column.pays(pattern):
        return by_column.transposed_product(pattern, values, dense)
    return _scattered(pattern, values, dense)


def _scattered(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """Return `A.T @ dense`, stored by row.

    Threads share out the tiles of a wide result. Beyond that, each team of them takes some of the
    entries, and adds into its own copy. Where those copies would outweigh the work, as in a large
    graph, a matrix that is used again is transposed once instead.
    """
    indptr, indices, (_, n_columns), _ = pattern
    nnz, width, summed_in = indices.numel(), dense.shape[1], _summed_in(dense)
    parts = parts_for(nnz * (2 + width // 4))
    team_size = math.gcd(parts, max(width * summed_in.itemsize // TILE_BYTES, 1))
    teams = min(parts // team_size, max(1, nnz // (ENTRIES_PER_SUM * max(n_columns, 1))))
    if teams * team_size < parts and pattern.trusted and nnz >= LEAST_TRANSPOSED:
        transposed, order = pattern.transposed()
        return product(transposed, values.index_select(0, order), dense)
    sums = memory.cache_aligned((n_columns, width), summed_in)
    copies = memory.cache_aligned((teams - 1, n_columns, width), summed_in)
    result, parts = to_torch(sums), teams * team_size
    if parts == 1:  # torch's threads each clear the share that an optimizer has them read next
        result.zero_()
    if not _scatter(parts, indptr, indices, values, dense, copies, sums):
        pattern.raise_invalid(values)
    for team in range(1, teams):
        result += to_torch(copies[team - 1])
    return result if summed_in is dense.dtype else result.to(dense.dtype)


def sampled_product(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """Return the elements of `left @ right.T` at the entries."""
    indptr, indices, _, _ = pattern
    out = memory.empty((indices.numel(),), left.dtype)
    zero = np.zeros(1, SUMMED_IN[left.dtype])
    parts = parts_for(len(out) * (2 + left.shape[1] // 4))
    if not _sample(parts, indptr, indices, _contiguous(left), _contiguous(right), zero, out):
        pattern.raise_invalid()
    return to_torch(out)


def _summed_in(dense: Tensor) -> torch.dtype:
    return torch.float64 if dense.dtype is torch.float64 else torch.float32


def _contiguous(dense: Tensor) -> Tensor:
    """Do `Tensor.contiguous`, into recycled memory."""
    if dense.is_contiguous():
        return dense
    return to_torch(memory.empty(tuple(dense.shape), dense.dtype)).copy_(dense.detach())


@helper
def _tile_size(width: int, itemsize: int) -> int:
    """Cut a row into as few tiles as fit the registers, all nearly equal."""
    most = TILE_BYTES // max(itemsize, 4)
    tiles = max((width + most - 1) // most, 1)
    return max(min(((width + tiles - 1) // tiles + 7) & ~7, most), 1)


@helper
def _multiply(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, dense: np.ndarray,
    rows: tuple[int, int], entries: tuple[int, int], out: np.ndarray, out_row: int,
) -> bool:  # fmt: skip
    """Write the products of a run of rows, cut to a run of entries, from `out[out_row]` on."""
    (n_columns, width), nnz = dense.shape, len(indices)
    tile = _tile_size(width, dense.itemsize)
    # Two tiles at a time, so that less of a wide `dense` competes for the cache.
    for panel in range(0, width, 2 * tile):
        for row in range(rows[0], rows[1]):
            start, stop = max(load(indptr, row), entries[0]), min(load(indptr, row + 1), entries[1])
            first, end = panel, min(panel + 2 * tile, width)
            while first < end:
                size, at = min(tile, end - first), (out_row + row - rows[0]) * width + first
                if not gather_tile(
                    indices, values, start, stop, nnz, dense, n_columns, width, first, size, out, at
                ):
                    return False
                first += size
    return True


@parallel
def _product(
    part: int, parts: int, indptr: In, indices: In, values: In, dense: In, pieces: Out, out: Out
) -> bool:
    """Write `A @ dense` into `out`. Each part takes as many entries, whichever rows they lie in.

    So two neighbouring parts share a row. The first puts its sum for that row into
    `pieces[2 * part]`, and the second into the next row of `pieces`.
    """
    n_rows, nnz = len(out), len(indices)
    if not (len(indptr) == n_rows + 1 and len(values) == nnz and is_sound_indptr(indptr, nnz)):
        return False
    entries = part_range(nnz, part, parts)
    first, last = locate(indptr, entries[0]), locate(indptr, entries[1])
    is_sound = True
    if part == 0:
        first = 0
    elif first < n_rows:
        head = first, first + 1
        is_sound &= _multiply(indptr, indices, values, dense, head, entries, pieces, 2 * part - 1)
        first += 1
    is_sound &= _multiply(indptr, indices, values, dense, (first, last), entries, out, first)
    if first <= last < n_rows:
        tail = last, last + 1
        is_sound &= _multiply(indptr, indices, values, dense, tail, entries, pieces, 2 * part)
    return is_sound


@kernel
def _add_pieces(indptr: In, pieces: Out, out: Out) -> None:
    """Write the rows that the parts of `_product` have shared. A long row spans many parts."""
    n_rows, width = out.shape
    parts = len(pieces) // 2 + 1
    previous_row = -1
    for piece in range(len(pieces)):
        _, boundary = part_range(indptr[n_rows], piece // 2, parts)
        row = locate(indptr, boundary)
        if row == n_rows:
            return
        for k in range(width):
            if row == previous_row:
                pieces[piece, k] += pieces[piece - 1, k]
            move(pieces, piece * width + k, out, row * width + k, 1)
        previous_row = row


@helper
def _scatter_entries(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, dense: np.ndarray,
    entries: tuple[int, int], strip: tuple[int, int], out: np.ndarray,
) -> bool:  # fmt: skip
    """Add to a strip of the columns of `out` the terms of a run of entries."""
    (n_columns, width), nnz, (left, right) = out.shape, len(indices), strip
    tile = _tile_size(right - left, dense.itemsize)
    rows = range(locate(indptr, entries[0]), min(locate(indptr, entries[1]) + 1, len(dense)))
    for first in range(left, right, tile):
        size = min(tile, right - first)
        for row in rows:
            start, stop = max(load(indptr, row), entries[0]), min(load(indptr, row + 1), entries[1])
            at = row * width + first
            if not scatter_tile(
                indices, values, start, stop, nnz, out, n_columns, width, first, size, dense, at
            ):
                return False
    return True


@parallel
def _scatter(
    part: int, parts: int, indptr: In, indices: In, values: In, dense: In, copies: Out, out: Out
) -> bool:
    """Sum `A.T @ dense` over the first team's entries into `out`, and each other's into a copy.

    Each part clears its own strip first, unless it is the only one.
    """
    nnz = len(indices)
    if not (len(indptr) == len(dense) + 1 and len(values) == nnz and is_sound_indptr(indptr, nnz)):
        return False
    teams = len(copies) + 1
    member, team = part // teams, part % teams
    target = copies[team - 1] if team else out
    entries = part_range(nnz, team, teams)
    strip = part_range(out.shape[1], member, parts // teams)
    if parts > 1:
        n_columns, width = out.shape
        for column in range(n_columns):
            for k in range(strip[0], strip[1]):
                store(target, column * width + k, 0)
    return _scatter_entries(indptr, indices, values, dense, entries, strip, target)


@summing_helper
def _dot(left: np.ndarray, i: int, right: np.ndarray, j: int, width: int, total: float) -> float:
    for k in range(width):
        total += load(left, i + k) * load(right, j + k)
    return total


@parallel
def _sample(
    part: int, parts: int, indptr: In, indices: In, left: In, right: In, zero: In, out: Out
) -> bool:
    """Write for each entry the dot product of two rows. `zero` holds 0 in the type to sum in."""
    if not (len(indptr) == len(left) + 1 and is_sound_indptr(indptr, len(indices))):
        return False
    n_columns, width = right.shape
    line = memory.LINE // right.itemsize
    start, stop = part_range(len(indices), part, parts)
    row = locate(indptr, start)
    for entry in range(start, stop):
        while load(indptr, row + 1) <= entry:
            row += 1
        upcoming = load(indices, min(entry + AHEAD, stop - 1)) * width
        for k in range(0, min(width + line - 1, 4 * line), line):
            prefetch(right, upcoming + k)
        column = load(indices, entry)
        if not 0 <= column < n_columns:
            return False
        store(out, entry, _dot(left, row * width, right, column * width, width, zero[0]))
    return True
