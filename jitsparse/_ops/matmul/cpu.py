"""Numba kernels of the product.

They check `indptr` and each column in every call: the arrays are the caller's, and may have changed
since the matrix was made, or between forward and backward.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from jitsparse._ops.matmul import blocked, in_place
from jitsparse._ops.matmul.pattern import Matrix, Pattern
from jitsparse._ops.matmul.tiles import AHEAD, TILE_BYTES, gather_tile, scatter_tile
from jitsparse._ops.structure.checks import arrays_fit, is_sound_indptr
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
from jitsparse._runtime.dtypes import SUMMED_IN, at_least_float32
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
        if is_by_column and in_place.pays(pattern):
            return in_place.product(pattern, values, dense)
        dense = dense if is_by_column else _contiguous(dense)
    if blocked.pays(pattern, width, dtype, by_column=is_by_column):
        result = blocked.product(pattern, values, dense)
        if result is not None:
            return result
    if is_by_column:
        dense = _contiguous(dense)
    parts = parts_for(indices.numel() * (2 + width // 4))
    out = memory.empty((n_rows, width), dtype)
    pieces = _NO_PIECES[dtype] if parts == 1 else np.zeros((2 * parts - 2, width), SUMMED_IN[dtype])
    if not _product(parts, (indptr, indices, values), dense, pieces, out):
        pattern.raise_invalid(values)
    if parts > 1:
        _add_pieces(indptr, pieces, out)
    return to_torch(out)


def transposed_product(
    pattern: Pattern, values: Tensor, dense: Tensor, *, by_column: bool
) -> Tensor:
    """Return `A.T @ dense`, stored by column if that is asked for and cheaper than a later copy."""
    dense = _contiguous(dense)
    if blocked.pays(pattern, dense.shape[1], dense.dtype, by_column=by_column):
        result = blocked.transposed_product(pattern, values, dense, by_column=by_column)
        if result is not None:
            return result
    if by_column and in_place.pays(pattern):
        return in_place.transposed_product(pattern, values, dense)
    return _scattered(pattern, values, dense)


def _scattered(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """Return `A.T @ dense`, stored by row.

    Threads share out the tiles of a wide result. Beyond that, each team of them takes some of the
    entries, and adds into its own copy. Where those copies would outweigh the work, as in a large
    graph, a matrix that is used again is transposed once instead.
    """
    indptr, indices, (_, n_columns), _ = pattern
    nnz, width = indices.numel(), dense.shape[1]
    summed_in = at_least_float32(dense.dtype)
    parts = parts_for(nnz * (2 + width // 4))
    team_size = math.gcd(parts, max(width * summed_in.itemsize // TILE_BYTES, 1))
    teams = min(parts // team_size, max(1, nnz // (ENTRIES_PER_SUM * max(n_columns, 1))))
    if teams * team_size < parts and pattern.trusted and nnz >= LEAST_TRANSPOSED:
        transposed, order = pattern.transposed()
        return product(transposed, values.index_select(0, order), dense)
    sums = memory.cache_aligned((n_columns, width), summed_in)
    copies = memory.cache_aligned((teams - 1, n_columns, width), summed_in)
    result = to_torch(sums)
    parts = teams * team_size
    if parts == 1:  # torch's threads each clear the share that an optimizer has them read next
        result.zero_()
    if not _scatter(parts, (indptr, indices, values), dense, copies, sums):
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
    if not _sample(parts, indptr, indices, (_contiguous(left), _contiguous(right), zero), out):
        pattern.raise_invalid()
    return to_torch(out)


def _contiguous(dense: Tensor) -> Tensor:
    """Do `Tensor.contiguous`, into recycled memory."""
    if dense.is_contiguous():
        return dense
    return to_torch(memory.empty(tuple(dense.shape), dense.dtype)).copy_(dense.detach())


@helper
def _tile_size(width: int, itemsize: int) -> int:
    """Cut a row into as few tiles as fit the registers, all nearly equal."""
    most = TILE_BYTES // max(itemsize, 4)
    n_tiles = max((width + most - 1) // most, 1)
    size = (width + n_tiles - 1) // n_tiles
    in_whole_vectors = (size + 7) & ~7
    return max(min(in_whole_vectors, most), 1)


@helper
def _multiply(
    matrix: Matrix, dense: np.ndarray, rows: tuple, entries: tuple, out: np.ndarray, out_row: int
) -> bool:
    """Write the products of a run of rows, cut to a run of entries, from `out[out_row]` on."""
    indptr, indices, values = matrix
    first_row, stop_row = rows
    first_entry, stop_entry = entries
    n_columns, width = dense.shape
    tile = _tile_size(width, dense.itemsize)
    # Two tiles at a time, so that less of a wide `dense` competes for the cache.
    for panel in range(0, width, 2 * tile):
        panel_end = min(panel + 2 * tile, width)
        for row in range(first_row, stop_row):
            start = max(load(indptr, row), first_entry)
            stop = min(load(indptr, row + 1), stop_entry)
            out_start = (out_row + row - first_row) * width
            first = panel
            while first < panel_end:
                size = min(tile, panel_end - first)
                sparse_row = indices, values, start, stop, len(indices)
                strip = dense, n_columns, width, first, size
                if not gather_tile(sparse_row, strip, (out, out_start + first)):
                    return False
                first += size
    return True


@parallel
def _product(part: int, parts: int, matrix: Matrix, dense: In, pieces: Out, out: Out) -> bool:
    """Write `A @ dense` into `out`. Each part takes as many entries, whichever rows they lie in.

    So two neighbouring parts share a row. The first puts its sum for that row into
    `pieces[2 * part]`, and the second into the next row of `pieces`.
    """
    indptr, indices, values = matrix
    n_rows = len(out)
    if not arrays_fit(indptr, indices, values, n_rows):
        return False
    entries = part_range(len(indices), part, parts)
    first, last = locate(indptr, entries[0]), locate(indptr, entries[1])
    is_sound = True
    if part == 0:
        first = 0
    elif first < n_rows:
        is_sound &= _multiply(matrix, dense, (first, first + 1), entries, pieces, 2 * part - 1)
        first += 1
    is_sound &= _multiply(matrix, dense, (first, last), entries, out, first)
    if first <= last < n_rows:
        is_sound &= _multiply(matrix, dense, (last, last + 1), entries, pieces, 2 * part)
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


@parallel
def _scatter(part: int, parts: int, matrix: Matrix, dense: In, copies: Out, out: Out) -> bool:
    """Sum `A.T @ dense` over the first team's entries into `out`, and each other's into a copy.

    The members of a team each take a strip of the columns. They clear it first, unless there is
    only one part.
    """
    indptr, indices, values = matrix
    if not arrays_fit(indptr, indices, values, len(dense)):
        return False
    n_columns, width = out.shape
    teams = len(copies) + 1
    member, team = part // teams, part % teams
    target = copies[team - 1] if team else out
    first_entry, stop_entry = part_range(len(indices), team, teams)
    left, right = part_range(width, member, parts // teams)
    if parts > 1:
        for column in range(n_columns):
            for k in range(left, right):
                store(target, column * width + k, 0)

    first_row = locate(indptr, first_entry)
    stop_row = min(locate(indptr, stop_entry) + 1, len(dense))
    tile = _tile_size(right - left, dense.itemsize)
    for first in range(left, right, tile):
        strip = target, n_columns, width, first, min(tile, right - first)
        for row in range(first_row, stop_row):
            start = max(load(indptr, row), first_entry)
            stop = min(load(indptr, row + 1), stop_entry)
            sparse_row = indices, values, start, stop, len(indices)
            if not scatter_tile(sparse_row, strip, (dense, row * width + first)):
                return False
    return True


class _Factors(NamedTuple):
    """The dense operands of a sampled product."""

    left: In
    right: In
    zero: In  # holds 0 in the type to sum in


@summing_helper
def _dot(left: np.ndarray, i: int, right: np.ndarray, j: int, width: int, total: float) -> float:
    """Add to `total` the dot product of `width` elements from `left[i]` and `right[j]` on."""
    for k in range(width):
        total += load(left, i + k) * load(right, j + k)
    return total


@parallel
def _sample(part: int, parts: int, indptr: In, indices: In, factors: _Factors, out: Out) -> bool:
    """Write for each entry the dot product of its row of `left` and its column's of `right`."""
    left, right, zero = factors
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
