"""The best columns in torch's own operations, a few rows at a time. It does not wait."""

import torch
from torch import Tensor

from jitsparse._ops.structure import Csr, expand
from jitsparse._ops.unique.portable import encoded

CHUNK = 1 << 22  # scores that are ranked at a time


def top_columns(scores: Tensor, k: int, excluded: Csr) -> Tensor:
    """Return the columns of each row's `k` best scores, and -1 where too few are not excluded."""
    n_rows, width = scores.shape
    keys = encoded(scores.flatten()).view(scores.shape)  # integers, so there is room below -inf
    lowest = torch.iinfo(keys.dtype).min
    places = expand(excluded.indptr, excluded.nnz) * width + excluded.indices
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
