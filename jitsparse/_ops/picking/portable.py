"""Padding, drawing and the top k in torch's own operations. Only drawing waits, for sizes."""

import torch
from torch import Tensor

from jitsparse._ops.structure import Csr, indptr_to_rows, lengths_to_indptr
from jitsparse._ops.unique.portable import encoded
from jitsparse._runtime.cuda import check_sortable, upload
from jitsparse._runtime.dtypes import as_signed, index_select

CHUNK = 1 << 22  # scores that are ranked at a time


def pad(matrix: Csr, length: int, keys: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Do `pad_rows`."""
    indptr, indices, values, _ = matrix
    if keys is not None:
        check_sortable(keys)
        by_key = encoded(keys).argsort(descending=True, stable=True)  # a GPU sorts -NaN first
        rows = indptr_to_rows(indptr, matrix.nnz)
        order = by_key[rows[by_key].argsort(stable=True)]
        indices, values = indices[order], index_select(values, order)

    entries = indptr[:-1, None] + torch.arange(length, device=values.device)
    mask = entries < indptr[1:, None]
    entries = entries.where(mask, matrix.nnz)  # padding reads the zero that is appended
    columns = _with_zero(indices)[entries].long()
    padded = _with_zero(as_signed(values))[entries].view(values.dtype)
    return padded, columns, mask


def _with_zero(vector: Tensor) -> Tensor:
    return torch.cat([vector, vector.new_zeros(1)])


def draw(starts: Tensor, stops: Tensor, drawn_indptr: Tensor, seed: int) -> Tensor:
    """Return ascending entries between each start and stop, as many as `drawn_indptr` says.

    Each of the rows' entries gets a random rank within its row, and the lowest ranks are drawn.
    """
    indptr = lengths_to_indptr(stops - starts)
    rows = indptr_to_rows(indptr, int(indptr[-1]))
    check_sortable(rows)
    generator = torch.Generator().manual_seed(seed)
    shuffled = upload(torch.randperm(len(rows), generator=generator, device="cpu"), rows.device)
    shuffled_within_rows = shuffled[rows[shuffled].argsort(stable=True)]
    ranks = shuffled_within_rows - indptr[rows]
    entries = torch.arange(len(rows), device=rows.device) + (starts - indptr[:-1])[rows]
    return entries[ranks < drawn_indptr.diff()[rows]]


def top_columns(scores: Tensor, k: int, excluded: Csr) -> Tensor:
    """Do the operator of this name, a few rows at a time."""
    n_rows, width = scores.shape
    keys = encoded(scores.flatten()).view(scores.shape)  # integers, so there is room below -inf
    lowest = torch.iinfo(keys.dtype).min
    places = indptr_to_rows(excluded.indptr, excluded.nnz) * width + excluded.indices
    keys.view(-1).index_fill_(0, places, lowest)

    out = keys.new_full((n_rows, k), -1, dtype=torch.int64)
    count = min(k, width)
    if count:
        step = max(CHUNK // width, 1)
        for row_keys, row_out in zip(keys.split(step), out.split(step), strict=True):
            best, columns = _stable_topk(row_keys, count)
            row_out[:, :count] = columns.where(best > lowest, -1)
    return out


def _stable_topk(keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Do `torch.topk` on each row, but break ties by column. Only the chosen keys are sorted."""
    threshold = keys.topk(k).values[:, -1:]
    is_above, is_tied = keys > threshold, keys == threshold
    ties_wanted = k - is_above.sum(1, keepdim=True)
    is_chosen = is_above | (is_tied & (is_tied.cumsum(1) <= ties_wanted))
    ranks = torch.arange(1, k + 1, device=keys.device).repeat(len(keys), 1)
    columns = torch.searchsorted(is_chosen.cumsum(1), ranks)
    best, order = keys.gather(1, columns).sort(stable=True, descending=True)
    return best, columns.gather(1, order)
