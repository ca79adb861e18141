"""Choosing columns and transposing in torch's own operations."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.columns.choice import Choice
from jitsparse._ops.entries.portable import filter_entries
from jitsparse._ops.rows import Request, gather_rows
from jitsparse._ops.rows.stack import MEMBER, Stack
from jitsparse._ops.structure import Csr, indptr_to_rows, lengths_to_indptr, rows_to_indptr
from jitsparse._runtime.cuda import check_sortable, upload
from jitsparse._runtime.dtypes import index_dtype, index_select
from jitsparse._runtime.interop import to_torch


def take_columns(matrix: Csr, choice: Choice) -> Csr:
    """Search the chosen columns for each entry. It waits once, for the size of the result."""
    device, columns = matrix.values.device, matrix.indices.long()
    ascending, places = choice.sorted_on(device)
    first = torch.searchsorted(ascending, columns)
    copies = torch.searchsorted(ascending, columns, right=True) - first
    offsets = lengths_to_indptr(copies)
    indptr, size = offsets[matrix.indptr], int(offsets[-1])
    entries = indptr_to_rows(offsets, size)
    indices = places[(first - offsets[:-1])[entries] + torch.arange(size, device=device)]
    if not choice.is_ascending:
        check_sortable(indices)
        order = (indptr_to_rows(indptr, size) * choice.width + indices).argsort()
        indices, entries = indices[order], entries[order]
    return Csr(indptr, indices, index_select(matrix.values, entries), choice.width)


def take_range(matrix: Csr, chosen: range) -> Csr:
    """Compute each entry's place, at a cost that does not depend on the width."""
    distances, step = matrix.indices.long() - chosen.start, chosen.step if len(chosen) > 1 else 1
    places = distances // step
    mask = (places * step == distances) & (places >= 0) & (places < len(chosen))
    indptr, places, values, _ = filter_entries(matrix._replace(indices=places), mask)
    if step < 0:  # turn each row round
        rows = indptr_to_rows(indptr, len(places))
        order = (indptr[:-1] + indptr[1:] - 1)[rows] - torch.arange(len(rows), device=rows.device)
        places, values = places[order], index_select(values, order)
    return Csr(indptr, places, values, len(chosen))


def transpose(matrix: Csr) -> Csr:
    indptr, rows, order = transposed_structure(matrix.indptr, matrix.indices, matrix.n_columns)
    return Csr(indptr, rows, index_select(matrix.values, order), matrix.shape[0])


def transposed_structure(indptr: Tensor, indices: Tensor, n_columns: int) -> tuple[Tensor, ...]:
    """Return the `indptr` and indices of the transpose, and for each of its entries the source."""
    columns, rows, order = _sorted_by_column(indptr, indices, n_columns)
    return rows_to_indptr(columns, n_columns), rows, order


def group_entries(indptr: Tensor, indices: Tensor, n_columns: int) -> tuple[Tensor, ...]:
    """Sort the entries by column. It waits once, for the number of columns."""
    ascending, rows, order = _sorted_by_column(indptr, indices, n_columns)
    columns, counts = ascending.unique_consecutive(return_counts=True)
    return columns.long(), lengths_to_indptr(counts), rows, order


def _sorted_by_column(indptr: Tensor, indices: Tensor, n_columns: int) -> tuple[Tensor, ...]:
    """Return the columns, rows and numbers of the entries. A GPU's sort takes a pass a byte."""
    check_sortable(indices)
    keys = indices.to(torch.int16 if n_columns < 2**15 else index_dtype(n_columns))
    columns, order = keys.sort(stable=True)
    fits_int32 = index_dtype(len(indices), len(indptr)) is torch.int32
    rows = torch.searchsorted(indptr[1:], order, right=True, out_int32=fits_int32)
    return columns, rows, order


def gather_columns(
    stack: Stack, choice: Choice, shifts: np.ndarray, rows: np.ndarray, request: Request,
    dtype: torch.dtype,
) -> Csr:  # fmt: skip
    """Gather rows of a stack, and choose among their columns, numbered from each member's shift."""
    batch: Any = next(gather_rows(stack, rows, len(rows), Request("matrix", dtype)))
    by_row = upload(to_torch(shifts[stack.measure(rows)[:-1, MEMBER]]), stack.device)
    columns = batch.indices + by_row[indptr_to_rows(batch.indptr, batch.nnz)]
    return take_columns(batch._replace(indices=columns), choice)
