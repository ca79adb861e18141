"""Sorting entries in torch's own operations. It waits once, for the number of places."""

import torch
from torch import Tensor

from jitsparse._ops.structure import compress
from jitsparse._runtime.cuda import check_sortable


def sort_entries(
    rows: Tensor, columns: Tensor, shape: tuple[int, int], index: torch.dtype
) -> tuple[Tensor, ...]:
    check_sortable(rows)
    order = columns.argsort(stable=True)
    rows, again = rows[order].sort(stable=True)
    columns = columns[order := order[again]]
    is_start = rows.new_ones(len(rows) + 1, dtype=torch.bool)
    is_start[1:-1] = (rows.diff() != 0) | (columns.diff() != 0)
    starts = is_start.nonzero()[:, 0]
    indptr = compress(rows[starts[:-1]].long(), shape[0])
    return tuple(own.to(index) for own in (order, starts, columns[starts[:-1]], indptr))
