"""Preparing the Numba kernels of sparse products: their widths, their threads and their memory."""

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.sparse_product import bitsets, kernels, limits, ranking
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.gaps import Gapped
from jitsparse._ops.structure.rearranging import result_index_dtype
from jitsparse._ops.unique import unique
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import parts_for
from jitsparse._runtime.dtypes import DTYPES, SUMMED_IN, at_least_float32
from jitsparse._runtime.interop import to_numpy, to_torch

# A product is narrowed to the columns that have entries if it is wider than both of these.
ALWAYS_NARROW_ENOUGH = 1 << 16
MOST_COLUMNS_PER_ENTRY = 8
WORK_PER_TERM = 4
MOST_TERMS_AT_ONCE = 1 << 24  # `product_at_once` has room for an entry for each


def product_at_once(left: Csr, right: Csr) -> Csr | None:
    """Return a product from one pass over its terms, or None if it is better to count it first."""
    parts, work = _shared_out(left, right)
    n_terms, width = work.item(-1), right.n_columns
    if n_terms > MOST_TERMS_AT_ONCE or width > ALWAYS_NARROW_ENOUGH:
        return None
    if bitsets.pays(left, right, n_terms):
        return None
    index = torch.promote_types(result_index_dtype(left), result_index_dtype(right))
    dtype = left.values.dtype
    rows = Gapped.empty(len(work) - 1, n_terms, index, dtype)
    scratch = np.zeros((parts, width), SUMMED_IN[dtype])
    if not kernels.list_and_sum(parts, left, right, work, scratch, rows):
        right.raise_invalid()
    return rows.closed(width, index, dtype)


def pattern(left: Csr, right: Csr) -> tuple[Tensor, Tensor]:
    """Return the `indptr` and the indices of a product. It is counted before it is allocated."""
    columns, (right,) = _narrowed(right)
    parts, work = _shared_out(left, right)
    limit = limits.most_entries(left.indptr.device)

    # Both methods have the same two kernels, and differ in how those get the right matrix.
    if bitsets.pays(left, right, n_terms=int(work[-1])):
        count_columns, list_columns = bitsets.count_columns, bitsets.list_columns
        right_rows: np.ndarray | Csr = bitsets.of_rows(parts, right)
    else:
        count_columns, list_columns = kernels.count_columns, kernels.list_columns
        right_rows = right

    indptr = np.zeros(len(work), np.int64)
    if not count_columns(parts, left, right_rows, work, limit, indptr[1:]):
        right.raise_invalid()
    np.cumsum(indptr, out=indptr)
    limits.check_entries(int(indptr[-1]), limit)

    indices = memory.empty((int(indptr[-1]),), right.indices.dtype)
    if not list_columns(parts, left, right_rows, work, indptr, indices):
        right.raise_invalid()
    narrow_indices = to_torch(indices)
    return to_torch(indptr), narrow_indices if columns is None else columns[narrow_indices]


def sum_terms(left: Csr, right: Csr, product: Csr, wanted: str, dtype: torch.dtype) -> Tensor:
    """Do the operator of this name, in at least float32."""
    _, (right, product) = _narrowed(right, product)
    product.check_indptr()
    parts, work = _shared_out(left, right)
    kernel, target = {
        "left": (kernels.sum_for_left, left),
        "right": (kernels.sum_for_right, right),
        "product": (kernels.sum_for_product, product),
    }[wanted]
    out = memory.empty((target.nnz,), at_least_float32(dtype))
    scratch = np.zeros((parts, right.n_columns), out.dtype)
    if not kernel(parts, left, right, product, work, scratch, out):
        product.verify()
        right.raise_invalid()
    return to_torch(out)


def top_entries(
    left: Csr, right: Csr, k: int, excluded: Csr, bias: Tensor | None, min_score: float
) -> tuple[Tensor, Tensor]:
    """Return the values and the columns of each row's `k` largest entries."""
    columns, (right, excluded) = _narrowed(right, excluded)
    excluded.check_indptr()
    parts, work = _shared_out(left, right)
    dtype = at_least_float32(left.values.dtype)
    shape = left.shape[0], k
    best = ranking.Best(memory.empty(shape, dtype), memory.empty(shape, torch.int64))
    scratch = np.zeros((parts, right.n_columns), DTYPES[dtype])
    if bias is None:
        bias = torch.empty(0, dtype=dtype, device="cpu")
    elif columns is not None:
        bias = bias[columns]
    least = torch.tensor(min_score, dtype=dtype, device="cpu")
    below_least = least.nextafter(least.new_tensor(-torch.inf))
    rules = ranking.Rules(to_numpy(bias.contiguous()), least.item(), below_least.item())
    if not ranking.rank_rows(parts, left, right, excluded, rules, work, scratch, best):
        excluded.verify()
        right.raise_invalid()
    values, chosen = map(to_torch, best)
    if columns is not None:
        padded_columns = torch.nn.functional.pad(columns.long(), (0, 1), value=-1)
        chosen = padded_columns[chosen]
    return values, chosen


def _narrowed(*matrices: Csr) -> tuple[Tensor | None, list[Csr]]:
    """Drop the columns that are empty in all of some matrices, if those are nearly all columns.

    Return the columns that remain, or None if all do, and the matrices.
    """
    sizes = [matrix.nnz for matrix in matrices]
    width = matrices[0].n_columns
    if width <= max(ALWAYS_NARROW_ENOUGH, MOST_COLUMNS_PER_ENTRY * sum(sizes)):
        return None, list(matrices)
    all_indices = torch.cat([matrix.indices for matrix in matrices])
    columns, places = unique(all_indices, return_inverse=True)
    if len(columns) and not 0 <= int(columns[0]) <= int(columns[-1]) < width:
        for matrix in matrices:
            matrix.verify()
    narrow = [
        Csr(matrix.indptr, indices.to(matrix.indices.dtype), matrix.values, len(columns))
        for matrix, indices in zip(matrices, places.split(sizes), strict=True)
    ]
    return columns, narrow


def _shared_out(left: Csr, right: Csr) -> tuple[int, np.ndarray]:
    """Return the threads that a product is worth, and the work before each row and in all.

    It checks the left matrix, and the `indptr` of the right one.
    """
    work = np.empty(left.indptr.numel(), np.int64)
    if not kernels.count_work(left.indptr, left.indices, right.indptr, right.nnz, work):
        right.check_indptr()
        left.raise_invalid()
    total = work.item(-1)
    scratch_pays_for = max(total // max(right.n_columns, 1), 1)  # each thread clears its own
    return min(parts_for(WORK_PER_TERM * total), scratch_pays_for), work
