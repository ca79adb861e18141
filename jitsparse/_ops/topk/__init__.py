"""The columns of each row's largest scores, without some that are excluded."""

import torch
from torch import Tensor

from jitsparse._ops import rearranging
from jitsparse._ops.topk import cpu, portable
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.operators import operator


@operator(fake=lambda a: a.scores.new_empty(a.scores.shape[0], a.k, dtype=torch.int64))
def top_columns(scores: Tensor, k: int, indptr: Tensor, indices: Tensor) -> Tensor:
    """Return `k` columns for each row, best first, and -1 where too few remain."""
    if scores.ndim != 2 or len(scores) != len(indptr) - 1:
        raise ValueError("the shapes of the scores and of what is excluded do not fit each other")
    excluded = rearranging.plain(indptr, indices, indices, scores.shape[1])
    return choose_backend(scores.device, cpu, portable).top_columns(scores, k, excluded)
