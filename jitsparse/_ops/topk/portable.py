"""The best columns in torch's own operations, by sorting a few rows at a time. It does not wait."""

import torch
from torch import Tensor

from jitsparse._ops.structure import Csr, expand
from jitsparse._ops.unique.portable import encoded

CHUNK = 1 << 22  # scores that are sorted at a time


def top_columns(scores: Tensor, k: int, excluded: Csr) -> Tensor:
    keys = encoded(scores.flatten()).view(scores.shape)  # integers, so there is room below -inf
    lowest = torch.iinfo(keys.dtype).min
    keys[expand(excluded.indptr, excluded.nnz), excluded.indices.long()] = lowest
    out, step = (
        excluded.indptr.new_full((len(scores), k), -1, dtype=torch.int64),
        max(CHUNK // max(scores.shape[1], 1), 1),
    )
    for own, columns in zip(keys.split(step), out.split(step), strict=True):
        best, order = (found[:, :k] for found in own.sort(stable=True, descending=True))
        columns[:, : order.shape[1]] = order.where(best > lowest, -1)
    return out
