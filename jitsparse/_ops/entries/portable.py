"""Filtering, merging and looking up in torch's own operations. Each waits once or twice."""

import torch
from torch import Tensor

from jitsparse._ops.coordinates.portable import sort_entries
from jitsparse._ops.structure import Csr, accumulate, expand
from jitsparse._runtime.dtypes import as_signed, index_select


def filter_entries(matrix: Csr, mask: Tensor) -> Csr:
    kept = mask.nonzero()[:, 0]
    indptr = accumulate(mask)[matrix.indptr]
    return Csr(indptr, matrix.indices[kept], index_select(matrix.values, kept), matrix.n_columns)


def merge(first: Csr, second: Csr, values: Tensor) -> Csr:
    rows = torch.cat([expand(own.indptr, own.nnz) for own in (first, second)])
    columns = torch.cat([first.indices, second.indices])
    order, starts, indices, indptr = sort_entries(rows, columns, first.shape, torch.int64)
    heads, tails = (as_signed(values)[order[at]] for at in (starts[:-1], starts[1:] - 1))
    sums = torch.where(starts.diff() > 1, heads + tails, heads)
    return Csr(indptr, indices, sums.view(values.dtype), first.n_columns)


def look_up(matrix: Csr, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Bisect all rows at once."""
    indptr, indices, values, n_columns = matrix
    if not (matrix.nnz and len(rows)):
        return values.new_zeros(len(rows)), torch.zeros_like(rows, dtype=torch.bool)
    rows, columns, last = rows % matrix.shape[0], columns % n_columns, matrix.nnz - 1
    entries, stops = indptr[rows].long(), indptr[rows + 1]
    for bit in reversed(range(min(last, n_columns).bit_length())):
        later = entries + (1 << bit)
        entries = later.where(
            (later < stops) & (indices[later.clamp(max=last)] <= columns), entries
        )
    is_stored = (entries < stops) & (indices[entries.clamp(max=last)] == columns)
    found = as_signed(values)[entries.clamp(max=last)].masked_fill(~is_stored, 0)
    return found.view(values.dtype), is_stored
