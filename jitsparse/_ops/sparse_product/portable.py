"""Sparse products in torch's own operations, a bounded block of terms at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from jitsparse._ops.entries import portable as entries
from jitsparse._ops.picking.portable import pad
from jitsparse._ops.sparse_product import limits
from jitsparse._ops.structure import Csr, indptr_to_rows, lengths_to_indptr
from jitsparse._runtime.dtypes import at_least_float32

BLOCK = 1 << 20  # terms


class _Terms(NamedTuple):
    """For each of some terms, its place in the product and its entries in the two matrices."""

    rows: Tensor
    columns: Tensor
    left_entries: Tensor
    right_entries: Tensor


def _terms_before_each_entry(left: Csr, right: Csr) -> Tensor:
    return lengths_to_indptr(right.indptr.diff().long()[left.indices])


def _terms(left: Csr, right: Csr) -> Iterator[_Terms]:
    """Yield all terms, in the order of their left entries."""
    starts = _terms_before_each_entry(left, right)
    rows = indptr_to_rows(left.indptr, left.nnz)
    n_terms = int(starts[-1])
    for start in range(0, n_terms, BLOCK):
        numbers = torch.arange(start, min(start + BLOCK, n_terms), device=starts.device)
        left_entries = torch.searchsorted(starts, numbers, right=True) - 1
        right_entries = right.indptr[left.indices[left_entries]] + numbers - starts[left_entries]
        yield _Terms(rows[left_entries], right.indices[right_entries], left_entries, right_entries)


def _places(left: Csr, right: Csr) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the rows and the columns of the product's entries, in order, and at least once."""
    open_rows = left.indices.new_empty(0, dtype=torch.int64)  # the last row may go on
    open_columns = right.indices[:0]
    for terms in _terms(left, right):
        rows = torch.cat([open_rows, terms.rows])
        columns = torch.cat([open_columns, terms.columns])
        order, starts = entries.group_by_place(rows, columns)
        distinct = order[starts[:-1]]
        rows, columns = rows[distinct], columns[distinct]
        n_finished = int(torch.searchsorted(rows, rows[-1]))
        yield rows[:n_finished], columns[:n_finished]
        open_rows, open_columns = rows[n_finished:], columns[n_finished:]
    yield open_rows, open_columns


def pattern(left: Csr, right: Csr) -> tuple[Tensor, Tensor]:
    """Return the `indptr` and the indices of a product. One that may not fit is counted first."""
    limit = limits.most_entries(left.indptr.device)
    n_terms = int(_terms_before_each_entry(left, right)[-1])
    if min(n_terms, left.shape[0] * right.n_columns) > limit:
        count = 0
        for rows, _ in _places(left, right):
            count += len(rows)
            limits.check_entries(count, limit)

    lengths = left.indptr.new_zeros(left.shape[0], dtype=torch.int64)
    pieces = []
    for rows, columns in _places(left, right):
        lengths.index_add_(0, rows, torch.ones_like(rows))
        pieces.append(columns)
    return lengths_to_indptr(lengths), torch.cat(pieces)


def sum_terms(left: Csr, right: Csr, product: Csr, wanted: str, dtype: torch.dtype) -> Tensor:
    """Do the operator of this name, in at least float32."""
    matrices = {"left": left, "right": right, "product": product}
    out = left.indptr.new_zeros(matrices[wanted].nnz, dtype=at_least_float32(dtype))
    numbered = product.with_values(torch.arange(product.nnz, device=out.device))
    for terms in _terms(left, right):
        product_entries, is_stored = entries.look_up(numbered, terms.rows, terms.columns.long())
        entries_by_role = {
            "left": terms.left_entries[is_stored],
            "right": terms.right_entries[is_stored],
            "product": product_entries[is_stored],
        }
        targets = entries_by_role.pop(wanted)
        first, second = (matrices[role].values[at] for role, at in entries_by_role.items())
        out.index_add_(0, targets, first.to(out.dtype) * second.to(out.dtype))
    return out


def top_entries(
    left: Csr, right: Csr, k: int, excluded: Csr, bias: Tensor | None, min_score: float
) -> tuple[Tensor, Tensor]:
    """Return the values and the columns of each row's `k` largest entries."""
    n_rows = left.shape[0]
    dtype = at_least_float32(left.values.dtype)
    values = left.values.new_full((n_rows, k), -torch.inf, dtype=dtype)
    columns = torch.full_like(values, -1, dtype=torch.int64)
    terms_before_row = _terms_before_each_entry(left, right)[left.indptr]
    start = 0
    while start < n_rows:
        fitting = torch.searchsorted(terms_before_row, terms_before_row[start] + BLOCK, right=True)
        stop = max(int(fitting) - 1, start + 1)
        block = _row_range(left, start, stop)
        indptr, indices = pattern(block, right)
        product = Csr(indptr, indices, indices, right.n_columns)
        scores = sum_terms(block, right, product, "product", dtype)
        product = product.with_values(scores if bias is None else scores + bias[indices])

        rows = indptr_to_rows(indptr, product.nnz) + start
        _, is_excluded = entries.look_up(excluded, rows, indices.long())
        remaining = entries.filter_entries(product, ~is_excluded & ~(product.values < min_score))
        block_values, block_columns, is_entry = pad(remaining, k, keys=remaining.values)
        values[start:stop] = block_values.where(is_entry, -torch.inf)
        columns[start:stop] = block_columns.where(is_entry, -1)
        start = stop
    return values, columns


def _row_range(matrix: Csr, start: int, stop: int) -> Csr:
    indptr = matrix.indptr[start : stop + 1]
    held = slice(int(indptr[0]), int(indptr[-1]))
    return Csr(indptr - indptr[0], matrix.indices[held], matrix.values[held], matrix.n_columns)
