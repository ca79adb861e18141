"""Numba kernels of the product. They check each column as they read it."""

import math
from collections.abc import Callable

import numba
import numpy as np
import torch
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.matmul import blocked
from jitsparse._ops.matmul.pattern import Pattern
from jitsparse._ops.matmul.tiles import AHEAD, TILE_BYTES, gather_tile, scatter_tile
from jitsparse._ops.unique import unique
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, kernel, locate, parallel, parts_for, share
from jitsparse._runtime.interop import DTYPES, to_numpy, to_torch
from jitsparse._runtime.simd import load, move, prefetch, store

ENTRIES_PER_SUM = 4  # the fewest for each row of the result that pay for one thread's own copy


def product(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """Return `A @ dense`."""
    width = dense.shape[1]
    if blocked.pays(pattern, dense):
        packable = dense if dense.t().is_contiguous() else _contiguous_tensor(dense)
        if (result := blocked.product(pattern, _contiguous(values), packable)) is not None:
            return result
    if not dense.is_contiguous() and _touches_few(pattern):  # copy only the rows that are needed
        columns, pattern = _compact(pattern)
        dense = dense[columns]
    out, parts = memory.empty((pattern.shape[0], width), dense.dtype), _parts(pattern, width)
    ends = np.zeros((2 * parts, width), DTYPES[_summed_in(dense)])
    end_rows = np.empty(2 * parts, np.int64)
    _run(_product, parts, pattern, _contiguous(values), _contiguous(dense), ends, end_rows, out)
    _add_ends(ends, end_rows, out)
    return to_torch(out)


def transposed_product(pattern: Pattern, values: Tensor, dense: Tensor, by_column: bool) -> Tensor:
    """Return `A.T @ dense`, stored `by_column` if that comes cheaper than a copy afterwards."""
    if blocked.pays(pattern, dense):
        operands = _contiguous(values), _contiguous_tensor(dense)
        if (result := blocked.transposed_product(pattern, *operands, by_column)) is not None:
            return result
    if not (by_column and _touches_few(pattern)):
        return _scattered(pattern, values, dense)
    columns, compact = _compact(pattern)
    out = to_torch(np.zeros((dense.shape[1], pattern.shape[1]), DTYPES[dense.dtype]))
    return out.index_copy_(1, columns, _scattered(compact, values, dense).t()).t()


def _touches_few(pattern: Pattern) -> bool:
    return 2 * len(pattern.indices) < pattern.shape[1]


def _compact(pattern: Pattern) -> tuple[Tensor, Pattern]:
    """Return the columns that have entries, and the pattern without the others."""
    columns, indices = unique(pattern.indices, return_inverse=True)
    if len(columns) and not (columns[0] >= 0 and columns[-1] < pattern.shape[1]):
        pattern.raise_invalid()
    structure.sound_indptr(pattern.indptr, pattern.indices, pattern.trusted)
    shape = pattern.shape[0], len(columns)
    return columns.long(), Pattern(pattern.indptr, indices.to(pattern.indices.dtype), shape, False)


def _scattered(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """Return `A.T @ dense`, stored by row.

    Threads share out the tiles of a wide result. Beyond that, each team of them takes some of the
    entries, and adds into its own copy. Where those copies would outweigh the work, as in a large
    graph, a matrix that is used again is transposed once instead.
    """
    (_, n_columns), width, summed_in = pattern.shape, dense.shape[1], _summed_in(dense)
    parts = _parts(pattern, width)
    team = math.gcd(parts, max(width * summed_in.itemsize // TILE_BYTES, 1))
    teams = min(parts // team, max(1, len(values) // (ENTRIES_PER_SUM * max(n_columns, 1))))
    if teams * team < parts and pattern.trusted:
        transposed, order = pattern.transposed()
        return product(transposed, values.index_select(0, order), dense)
    out = memory.cache_aligned((n_columns, width), summed_in)
    copies = memory.cache_aligned((teams - 1, n_columns, width), summed_in)
    _run(_scatter, teams * team, pattern, _contiguous(values), _contiguous(dense), copies, out)
    result = to_torch(out)
    for copy in copies:
        result += to_torch(copy)
    return result.to(dense.dtype)


def sampled_product(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """Return the elements of `left @ right.T` at the entries."""
    out = memory.empty((len(pattern.indices),), left.dtype)
    zero = np.zeros(1, DTYPES[_summed_in(left)])
    parts = _parts(pattern, left.shape[1])
    _run(_sample, parts, pattern, _contiguous(left), _contiguous(right), zero, out)
    return to_torch(out)


def _summed_in(dense: Tensor) -> torch.dtype:
    return torch.float64 if dense.dtype is torch.float64 else torch.float32


def _parts(pattern: Pattern, width: int) -> int:
    return parts_for(len(pattern.indices) * (2 + width // 4))


def _contiguous(dense: Tensor) -> np.ndarray:
    return to_numpy(_contiguous_tensor(dense))


def _contiguous_tensor(dense: Tensor) -> Tensor:
    if dense.is_contiguous():
        return dense
    return to_torch(memory.empty(tuple(dense.shape), dense.dtype)).copy_(dense.detach())


def _run(function: Callable, parts: int, pattern: Pattern, *arrays: np.ndarray) -> None:
    # Checked every time: the arrays are the caller's, and may change before backward.
    indptr = structure.sound_indptr(pattern.indptr, pattern.indices, pattern.trusted)
    fault = np.zeros(1, bool)
    function(parts, indptr, to_numpy(pattern.indices), fault, *arrays)
    if fault[0]:
        pattern.raise_invalid()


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
    part: int, parts: int, indptr: In, indices: In, fault: Out, values: In, dense: In, ends: Out,
    end_rows: Out, out: Out,
) -> None:  # fmt: skip
    """Give each part as many entries. Its first and last rows may be shared, and go to `ends`."""
    n_rows = len(out)
    entries, end = share(len(indices), part, parts), 2 * part
    first = locate(indptr, entries[0]) if part else 0
    last = locate(indptr, entries[1])
    end_rows[end], end_rows[end + 1] = first, last
    head, tail = (first, min(first + 1, n_rows)), (max(last, first + 1), min(last + 1, n_rows))
    if not (
        _multiply(indptr, indices, values, dense, head, entries, ends, end)
        and _multiply(indptr, indices, values, dense, (first + 1, last), entries, out, first + 1)
        and _multiply(indptr, indices, values, dense, tail, entries, ends, end + 1)
    ):
        fault[0] = True


@kernel
def _add_ends(ends: Out, end_rows: In, out: Out) -> None:
    """Write the rows that parts have shared."""
    n_rows, width = out.shape
    for piece in range(len(ends)):
        if end_rows[piece] < n_rows:
            for k in range(width):
                if piece and end_rows[piece] == end_rows[piece - 1]:
                    ends[piece, k] += ends[piece - 1, k]
                move(ends, piece * width + k, out, end_rows[piece] * width + k, 1)


@helper
def _scatter_entries(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, dense: np.ndarray,
    entries: tuple[int, int], strip: tuple[int, int], out: np.ndarray,
) -> bool:  # fmt: skip
    """Write a strip of the columns of `out`, summed over a run of entries."""
    (n_columns, width), nnz, (left, right) = out.shape, len(indices), strip
    for column in range(n_columns):
        for k in range(left, right):
            store(out, column * width + k, 0)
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
    part: int,
    parts: int,
    indptr: In,
    indices: In,
    fault: Out,
    values: In,
    dense: In,
    copies: Out,
    out: Out,
) -> None:
    """Sum the first team's entries into `out`, and each other team's into one of `copies`."""
    teams = len(copies) + 1
    member, team = divmod(part, teams)
    target = copies[team - 1] if team else out
    entries = share(len(indices), team, teams)
    strip = share(out.shape[1], member, parts // teams)
    if not _scatter_entries(indptr, indices, values, dense, entries, strip, target):
        fault[0] = True


@numba.njit(fastmath={"reassoc", "contract"}, no_cpython_wrapper=True)
def _dot(left: np.ndarray, i: int, right: np.ndarray, j: int, width: int, total: float) -> float:
    for k in range(width):
        total += load(left, i + k) * load(right, j + k)
    return total


@parallel
def _sample(
    part: int,
    parts: int,
    indptr: In,
    indices: In,
    fault: Out,
    left: In,
    right: In,
    zero: In,
    out: Out,
) -> None:
    (n_columns, width), line = right.shape, memory.LINE // right.itemsize
    start, stop = share(len(indices), part, parts)
    row = locate(indptr, start)
    for entry in range(start, stop):
        while load(indptr, row + 1) <= entry:
            row += 1
        later = load(indices, min(entry + AHEAD, stop - 1)) * width
        for k in range(0, min(width + line - 1, 4 * line), line):
            prefetch(right, later + k)
        column = load(indices, entry)
        if 0 <= column < n_columns:
            store(out, entry, _dot(left, row * width, right, column * width, width, zero[0]))
        else:
            fault[0] = True
