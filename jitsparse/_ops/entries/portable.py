"""Sorting, filtering, merging and looking up in torch's own operations. Each waits for a size."""

import torch
from torch import Tensor

from jitsparse._ops.structure import Csr, indptr_to_rows, lengths_to_indptr, rows_to_indptr
from jitsparse._ops.structure.checks import check_range
from jitsparse._runtime.cuda import check_sortable
from jitsparse._runtime.dtypes import as_signed, index_select


def sort_entries(
    rows: Tensor, columns: Tensor, shape: tuple[int, int], index: torch.dtype
) -> tuple[Tensor, ...]:
    """Do the operator of this name."""
    check_range(rows, shape[0], "row")
    check_range(columns, shape[1])
    order, starts = group_by_place(rows, columns)
    distinct = order[starts[:-1]]
    indptr = rows_to_indptr(rows[distinct].long(), shape[0])
    return order.to(index), starts.to(index), columns[distinct].to(index), indptr.to(index)


def group_by_place(rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return the stable order of entries by row and column, and where each place begins in it."""
    check_sortable(rows)
    by_column = columns.argsort(stable=True)
    rows, by_row = rows[by_column].sort(stable=True)
    order = by_column[by_row]
    is_start = rows.new_ones(len(rows) + 1, dtype=torch.bool)
    is_start[1:-1] = (rows.diff() != 0) | (columns[order].diff() != 0)
    return order, is_start.nonzero()[:, 0]


def filter_entries(matrix: Csr, mask: Tensor) -> Csr:
    """Return the matrix of the entries at which `mask` is true."""
    kept = mask.nonzero()[:, 0]
    kept_before = lengths_to_indptr(mask)
    values = index_select(matrix.values, kept)
    return Csr(kept_before[matrix.indptr], matrix.indices[kept], values, matrix.n_columns)


def merge(first: Csr, second: Csr, values: Tensor) -> Csr:
    """Return the sum of two matrices, whose `values` stand end to end."""
    rows = torch.cat([indptr_to_rows(matrix.indptr, matrix.nnz) for matrix in (first, second)])
    columns = torch.cat([first.indices, second.indices])
    order, starts, indices, indptr = sort_entries(rows, columns, first.shape, torch.int64)
    # Each place has one entry or two.
    first_terms = as_signed(values)[order[starts[:-1]]]
    last_terms = as_signed(values)[order[starts[1:] - 1]]
    sums = torch.where(starts.diff() > 1, first_terms + last_terms, first_terms)
    return Csr(indptr, indices, sums.view(values.dtype), first.n_columns)


def look_up(matrix: Csr, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return the element at each row and column, and whether it is stored, by bisection."""
    indptr, indices, values, n_columns = matrix
    if matrix.nnz == 0 or len(rows) == 0:
        return values.new_zeros(len(rows)), torch.zeros_like(rows, dtype=torch.bool)
    rows = rows % matrix.shape[0]
    columns = columns % n_columns
    last_entry = matrix.nnz - 1
    entries, stops = indptr[rows].long(), indptr[rows + 1]
    for bit in reversed(range(min(last_entry, n_columns).bit_length())):
        later = entries + (1 << bit)
        may_advance = (later < stops) & (indices[later.clamp(max=last_entry)] <= columns)
        entries = torch.where(may_advance, later, entries)

    is_in_row = entries < stops
    entries = entries.clamp(max=last_entry)
    is_stored = is_in_row & (indices[entries] == columns)
    elements = as_signed(values)[entries].masked_fill(~is_stored, 0)
    return elements.view(values.dtype), is_stored
