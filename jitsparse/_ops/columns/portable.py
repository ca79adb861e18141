"""Choosing columns and transposing in torch's own operations."""

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.columns.choice import Choice
from jitsparse._ops.columns.transposing import Structure
from jitsparse._ops.entries.portable import filter_entries
from jitsparse._ops.rows import BatchFormat, gather_rows
from jitsparse._ops.rows.chunks import CHUNK, SparseChunks
from jitsparse._ops.structure import Csr, indptr_to_rows, lengths_to_indptr, rows_to_indptr
from jitsparse._runtime.cuda import check_sortable, upload
from jitsparse._runtime.dtypes import index_dtype, index_select
from jitsparse._runtime.interop import to_torch


def take_columns(matrix: Csr, choice: Choice) -> Csr:
    """Search the chosen columns for each entry. It waits once, for the size of the result."""
    device = matrix.values.device
    columns = matrix.indices.long()
    chosen, places = choice.sorted_on(device)
    first_matches = torch.searchsorted(chosen, columns)
    n_matches = torch.searchsorted(chosen, columns, right=True) - first_matches

    matches_before = lengths_to_indptr(n_matches)
    indptr = matches_before[matrix.indptr]
    nnz = int(matches_before[-1])
    sources = indptr_to_rows(matches_before, nnz)  # for each entry of the result, its entry here
    matches = (first_matches - matches_before[:-1])[sources] + torch.arange(nnz, device=device)
    indices = places[matches]
    if not choice.is_ascending:
        check_sortable(indices)
        order = (indptr_to_rows(indptr, nnz) * choice.width + indices).argsort()
        indices, sources = indices[order], sources[order]
    return Csr(indptr, indices, index_select(matrix.values, sources), choice.width)


def take_range(matrix: Csr, chosen: range) -> Csr:
    """Compute each entry's place, at a cost that does not depend on the width."""
    step = chosen.step if len(chosen) > 1 else 1
    distances = matrix.indices.long() - chosen.start
    places = distances // step
    is_chosen = (places * step == distances) & (places >= 0) & (places < len(chosen))
    indptr, places, values, _ = filter_entries(matrix._replace(indices=places), is_chosen)
    if step < 0:  # turn each row round
        rows = indptr_to_rows(indptr, len(places))
        first_plus_last = indptr[:-1] + indptr[1:] - 1
        order = first_plus_last[rows] - torch.arange(len(rows), device=rows.device)
        places, values = places[order], index_select(values, order)
    return Csr(indptr, places, values, len(chosen))


def gather_columns(
    chunks: SparseChunks,
    choice: Choice,
    shifts: np.ndarray,
    rows: np.ndarray,
    batch_format: BatchFormat,
) -> Csr:
    """Gather rows, and choose among their columns, which are numbered from each chunk's shift."""
    batch = next(gather_rows(chunks, rows, len(rows), BatchFormat("matrix", batch_format.dtype)))
    assert isinstance(batch, Csr)
    numbers = chunks.measure(rows)[:-1, CHUNK]
    row_shifts = upload(to_torch(shifts[numbers]), chunks.device)
    columns = batch.indices + row_shifts[indptr_to_rows(batch.indptr, batch.nnz)]
    return take_columns(batch._replace(indices=columns), choice)


def transpose(matrix: Csr) -> Csr:
    """Return the transpose of a matrix."""
    indptr, rows, order = transposed_structure(matrix.indptr, matrix.indices, matrix.n_columns)
    return Csr(indptr, rows, index_select(matrix.values, order), matrix.shape[0])


def transposed_structure(indptr: Tensor, indices: Tensor, n_columns: int) -> Structure:
    """Transpose the structure of a matrix whose rows may be unsorted."""
    sorted_columns, rows, order = _sort_by_column(indptr, indices, n_columns)
    return rows_to_indptr(sorted_columns, n_columns), rows, order


def group_entries(indptr: Tensor, indices: Tensor, n_columns: int) -> tuple[Tensor, Structure]:
    """Return the distinct columns, and the transposed structure of only those. It waits once."""
    sorted_columns, rows, order = _sort_by_column(indptr, indices, n_columns)
    columns, counts = sorted_columns.unique_consecutive(return_counts=True)
    return columns.long(), (lengths_to_indptr(counts), rows, order)


def _sort_by_column(indptr: Tensor, indices: Tensor, n_columns: int) -> tuple[Tensor, ...]:
    """Return the columns, rows and numbers of the entries. A GPU's sort takes a pass a byte."""
    check_sortable(indices)
    keys = indices.to(torch.int16 if n_columns < 2**15 else index_dtype(n_columns))
    columns, order = keys.sort(stable=True)
    fits_int32 = index_dtype(len(indices), len(indptr)) is torch.int32
    rows = torch.searchsorted(indptr.contiguous()[1:], order, right=True, out_int32=fits_int32)
    return columns, rows, order
