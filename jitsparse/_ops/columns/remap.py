"""Gathering batches from a stack whose members' columns are chosen, reordered or lined up."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from jitsparse._ops.columns import cpu, portable
from jitsparse._ops.columns.choice import LARGEST_TABLE, Choice
from jitsparse._ops.rows import Request
from jitsparse._ops.rows.operators import in_layout
from jitsparse._ops.rows.stack import Stack
from jitsparse._ops.structure import Csr
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.dtypes import index_dtype


class ColumnMap:
    """For each member of a stack, which of its columns each column of a batch shows, or -1.

    The members' columns are numbered end to end, which makes all of them one `Choice`. Members that
    are mapped alike share their numbers.
    """

    def __init__(self, sources: Sequence[np.ndarray], widths: Sequence[int]) -> None:
        firsts, shifts, total = dict[tuple[int, int], int](), [], 0
        columns, places, is_ascending = [], [], True
        for source, width in zip(sources, widths, strict=True):
            if (id(source), width) not in firsts:
                firsts[id(source), width] = total
                places.append(np.flatnonzero(source >= 0))
                columns.append(source[places[-1]] + total)
                is_ascending &= bool((np.diff(columns[-1]) > 0).all())
                total += width
            shifts.append(firsts[id(source), width])
        self.shifts = np.array(shifts)
        self.choice = Choice(
            np.concatenate(columns), total, np.concatenate(places), len(sources[0])
        )
        self.choice.is_ascending = is_ascending
        # A table takes a few bytes for each column of a member, far less than that column's name.
        self.by_table = (
            max(*widths, len(sources[0])) <= LARGEST_TABLE and not self.choice.has_repeats
        )


def gather_remapped(
    stack: Stack, columns: ColumnMap, rows: np.ndarray, size: int, request: Request
) -> Iterator[Any]:
    """Yield `rows` in batches of `size`, with columns mapped. No rows make one empty batch."""
    choice, dtype = columns.choice, stack.dtype(request.dtype)
    gather = (
        choose_backend(stack.device, cpu, portable) if columns.by_table else portable
    ).gather_columns
    for first in range(0, max(len(rows), 1), max(size, 1)):
        batch = gather(stack, choice, columns.shifts, rows[first : first + size], request, dtype)
        yield _in_layout(batch, request.layout, stack) if isinstance(batch, Csr) else batch


def _in_layout(batch: Csr, layout: str, stack: Stack) -> Any:
    if layout in ("matrix", "csr"):
        index = torch.promote_types(stack.index_dtype, index_dtype(batch.nnz, *batch.shape))
        batch = batch._replace(indptr=batch.indptr.to(index), indices=batch.indices.to(index))
    return in_layout(batch, layout)
