"""Numba kernels of the product that takes extremes. They check each column as they read it."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from jitsparse._ops.structure import Csr, CsrIn
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_range, part_rows, parts_for
from jitsparse._runtime.dtypes import SUMMED_IN, at_least_float32
from jitsparse._runtime.interop import to_torch
from jitsparse._runtime.memory import LINE
from jitsparse._runtime.simd import load, move, prefetch, store

AHEAD = 8  # entries by which the dense rows are prefetched
LONGEST_PREFETCH = 512  # bytes of a row; the hardware follows a longer one by itself


class _Result(NamedTuple):
    product: Out
    argmax: Out  # it has no rows unless it is kept


def argmax_product(
    matrix: Csr, dense: Tensor, *, largest: bool, keep: bool
) -> tuple[Tensor, Tensor]:
    """Do the operator of this name."""
    matrix.check_indptr()
    n_rows, width = matrix.shape[0], dense.shape[1]
    product = memory.empty((n_rows, width), dense.dtype)
    argmax = memory.empty((n_rows if keep else 0, width), matrix.indptr.dtype)
    sign = np.array([1 if largest else -1], SUMMED_IN[dense.dtype])
    parts = parts_for(matrix.nnz * width // 2)
    if not _argmax_product(parts, matrix, dense, sign, _Result(product, argmax)):
        matrix.raise_invalid()
    return to_torch(product), to_torch(argmax)


def argmax_backward(
    matrix: Csr, dense: Tensor, argmax: Tensor, grad: Tensor, *, to_values: bool
) -> Tensor:
    """Do the operator of this name."""
    matrix.check_indptr()
    shape = matrix.values.shape if to_values else dense.shape
    out = memory.cache_aligned(tuple(shape), at_least_float32(grad.dtype))
    result = to_torch(out).zero_()
    parts = parts_for(4 * grad.numel())
    if to_values:
        _values_backward(parts, matrix, argmax, grad, dense, out)
    else:
        lines_in_a_row = max(grad.shape[1] * out.itemsize // LINE, 1)
        _dense_backward(min(parts, lines_in_a_row), matrix, argmax, grad, out)
    return result.to(grad.dtype)


@helper
def _prefetch_row(
    indices: np.ndarray, entry: int, dense: np.ndarray, left: int, right: int
) -> None:
    """Start loading a strip of the row of `dense` that an entry names. Any entry is safe."""
    row_start = load(indices, min(entry, len(indices) - 1)) * dense.shape[1]
    stop = min(right, left + LONGEST_PREFETCH // dense.itemsize)
    for k in range(left, stop, LINE // dense.itemsize):
        prefetch(dense, row_start + k)
    prefetch(dense, row_start + stop - 1)


@parallel
def _argmax_product(
    part: int, parts: int, matrix: CsrIn, dense: In, sign: In, out: _Result
) -> bool:
    """Find the largest of each element's terms, times `sign[0]`, which is 1 or -1."""
    indptr, indices, values, n_columns = matrix
    product, argmax = out
    width = dense.shape[1]
    best_terms = np.empty(width, sign.dtype)
    best_entries = np.empty(width, argmax.dtype)
    first_row, stop_row = part_rows(indptr, part, parts)
    for row in range(first_row if part else 0, stop_row):
        start, stop = indptr[row], indptr[row + 1]
        for k in range(width):
            store(best_terms, k, -np.inf if start < stop else 0 * sign[0])
            store(best_entries, k, start if start < stop else -1)
        for entry in range(start, stop):
            _prefetch_row(indices, entry + AHEAD, dense, 0, width)
            column = load(indices, entry)
            value = sign[0] * load(values, entry)
            if not 0 <= column < n_columns:
                return False
            for k in range(width):
                term = value * load(dense, column * width + k)
                best_term, best_entry = load(best_terms, k), load(best_entries, k)
                is_better = (not term <= best_term) & (
                    best_term == best_term
                )  # the first NaN stays
                store(best_terms, k, term if is_better else best_term)
                store(best_entries, k, entry if is_better else best_entry)
        for k in range(width):
            store(product, row * width + k, sign[0] * load(best_terms, k))
        if len(argmax):
            for k in range(width):
                move(best_entries, k, argmax, row * width + k, 1)
    return True


@parallel
def _values_backward(
    part: int, parts: int, matrix: CsrIn, argmax: In, grad: In, dense: In, out: Out
) -> None:
    """Add to `out`, at each element's entry, its gradient times the other factor of its term."""
    indptr, indices, _, n_columns = matrix
    width = dense.shape[1]
    for row in range(*part_rows(indptr, part, parts)):
        start, stop = indptr[row], indptr[row + 1]
        for entry in range(stop, stop + min(stop - start, width)):  # about the next row's
            _prefetch_row(indices, entry, dense, 0, width)
        for k in range(width):
            entry = load(argmax, row * width + k)
            if start <= entry < stop and 0 <= load(indices, entry) < n_columns:
                factor = load(dense, load(indices, entry) * width + k)
                store(out, entry, load(out, entry) + load(grad, row * width + k) * factor)


@parallel
def _dense_backward(part: int, parts: int, matrix: CsrIn, argmax: In, grad: In, out: Out) -> None:
    """Do the same for the dense operand. Each part takes a strip of its columns."""
    indptr, indices, values, n_columns = matrix
    width = out.shape[1]
    left, right = part_range(width, part, parts)
    for row in range(len(indptr) - 1):
        start, stop = indptr[row], indptr[row + 1]
        for entry in range(start, min(stop, start + width)):
            _prefetch_row(indices, entry + 2 * AHEAD, out, left, right)
        for k in range(left, right):
            entry = load(argmax, row * width + k)
            if start <= entry < stop and 0 <= load(indices, entry) < n_columns:
                element = load(indices, entry) * width + k
                term = load(grad, row * width + k) * load(values, entry)
                store(out, element, load(out, element) + term)
