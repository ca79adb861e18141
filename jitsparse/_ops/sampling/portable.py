"""Drawing in torch's own operations, by shuffling all entries of the rows. It waits for sizes."""

import torch
from torch import Tensor

from jitsparse._ops.structure import accumulate, expand
from jitsparse._runtime.cuda import check_sortable, upload


def draw(starts: Tensor, stops: Tensor, offsets: Tensor, seed: int) -> Tensor:
    bounds = accumulate(stops - starts)
    rows = expand(bounds, int(bounds[-1]))
    check_sortable(rows)
    generator = torch.Generator().manual_seed(seed)
    shuffled = upload(torch.randperm(len(rows), generator=generator, device="cpu"), rows.device)
    ranks = (
        shuffled[rows[shuffled].argsort(stable=True)] - bounds[rows]
    )  # a permutation of each row
    entries = torch.arange(len(rows), device=rows.device) + (starts - bounds[:-1])[rows]
    return entries[ranks < offsets.diff()[rows]]
