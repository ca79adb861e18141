"""Numba kernels of the product. They check each column as they read it."""

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import sound_indptr
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_range, part_rows, parts_for
from jitsparse._runtime.dtypes import DTYPES
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.memory import LINE
from jitsparse._runtime.simd import load, move, prefetch, store

AHEAD = 8  # entries
LONGEST_PREFETCH = 512  # bytes of a row; the hardware follows a longer one by itself


def find_winners(matrix: Csr, dense: Tensor, largest: bool, keep: bool) -> tuple[Tensor, Tensor]:
    indptr = sound_indptr(matrix.indptr, matrix.indices)
    n_rows, width = matrix.shape[0], dense.shape[1]
    out = memory.empty((n_rows, width), dense.dtype)
    winners = memory.empty((n_rows if keep else 0, width), matrix.indptr.dtype)
    sign, fault = np.array([1 if largest else -1], DTYPES[_wide(dense)]), np.zeros(1, bool)
    operands = to_numpy(matrix.indices), to_numpy(matrix.values), to_numpy(dense.contiguous())
    _find(parts_for(matrix.nnz * width // 2), indptr, *operands, sign, out, winners, fault)
    if fault[0]:
        matrix.raise_invalid()
    return to_torch(out), to_torch(winners)


def pay_winners(
    indptr: Tensor, indices: Tensor, values: Tensor, dense: Tensor, winners: Tensor, grad: Tensor,
    to_values: bool,
) -> Tensor:  # fmt: skip
    out = memory.cache_aligned(tuple((values if to_values else dense).shape), _wide(grad))
    arrays = sound_indptr(indptr, indices), to_numpy(indices), to_numpy(winners)
    parts, grads = parts_for(4 * grad.numel()), to_numpy(grad.contiguous())
    to_torch(out).zero_()
    if to_values:
        _pay_values(parts, *arrays, grads, to_numpy(dense.contiguous()), out)
    else:
        strips = min(parts, max(grad.shape[1] * out.itemsize // LINE, 1))
        _pay_dense(strips, *arrays, grads, to_numpy(values), out)
    return to_torch(out).to(grad.dtype)


def _wide(dense: Tensor) -> torch.dtype:
    return torch.promote_types(dense.dtype, torch.float32)


@helper
def _fetch(indices: np.ndarray, entry: int, dense: np.ndarray, left: int, right: int) -> None:
    """Start loading a strip of the row of `dense` that an entry names. Any entry is safe."""
    at = load(indices, min(entry, len(indices) - 1)) * dense.shape[1]
    stop = min(right, left + LONGEST_PREFETCH // dense.itemsize)
    for k in range(left, stop, LINE // dense.itemsize):
        prefetch(dense, at + k)
    prefetch(dense, at + stop - 1)


@parallel
def _find(
    part: int, parts: int, indptr: In, indices: In, values: In, dense: In, sign: In, out: Out,
    winners: Out, fault: Out,
) -> None:  # fmt: skip
    n_columns, width = dense.shape
    best, entries = np.empty(width, sign.dtype), np.empty(width, winners.dtype)
    first, last = part_rows(indptr, part, parts)
    for row in range(first if part else 0, last):
        start, stop = indptr[row], indptr[row + 1]
        for k in range(width):
            store(best, k, -np.inf if start < stop else 0 * sign[0])
            store(entries, k, start if start < stop else -1)
        for entry in range(start, stop):
            _fetch(indices, entry + AHEAD, dense, 0, width)
            column, value = load(indices, entry), sign[0] * load(values, entry)
            if not 0 <= column < n_columns:
                fault[0] = True
                return
            for k in range(width):
                term, so_far, holder = (
                    value * load(dense, column * width + k),
                    load(best, k),
                    load(entries, k),
                )
                wins = (not term <= so_far) & (so_far == so_far)  # the first NaN stays
                store(best, k, term if wins else so_far)
                store(entries, k, entry if wins else holder)
        for k in range(width):
            store(out, row * width + k, sign[0] * load(best, k))
        for k in range(width if len(winners) else 0):
            move(entries, k, winners, row * width + k, 1)


@parallel
def _pay_values(
    part: int, parts: int, indptr: In, indices: In, winners: In, grad: In, dense: In, out: Out
) -> None:
    n_columns, width = dense.shape
    for row in range(*part_rows(indptr, part, parts)):
        start, stop = indptr[row], indptr[row + 1]
        for entry in range(stop, min(stop + stop - start, stop + width)):
            _fetch(indices, entry, dense, 0, width)
        for k in range(width):
            entry = load(winners, row * width + k)
            if start <= entry < stop and 0 <= load(indices, entry) < n_columns:
                term = load(grad, row * width + k) * load(dense, load(indices, entry) * width + k)
                store(out, entry, load(out, entry) + term)


@parallel
def _pay_dense(
    part: int, parts: int, indptr: In, indices: In, winners: In, grad: In, values: In, out: Out
) -> None:
    """Give each part a strip of the columns, so that none shares an element."""
    n_columns, width = out.shape
    left, right = part_range(width, part, parts)
    for row in range(len(indptr) - 1):
        start, stop = indptr[row], indptr[row + 1]
        for entry in range(start, min(stop, start + width)):
            _fetch(indices, entry + 2 * AHEAD, out, left, right)
        for k in range(left, right):
            entry = load(winners, row * width + k)
            if start <= entry < stop and 0 <= load(indices, entry) < n_columns:
                at = load(indices, entry) * width + k
                store(out, at, load(out, at) + load(grad, row * width + k) * load(values, entry))
