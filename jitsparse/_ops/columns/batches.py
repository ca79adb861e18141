"""Gathering batches from chunks whose columns are chosen, reordered or lined up."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.columns import cpu, portable
from jitsparse._ops.columns.choice import LARGEST_TABLE, Choice
from jitsparse._ops.rows import BatchFormat
from jitsparse._ops.rows.chunks import SparseChunks
from jitsparse._ops.rows.operators import in_layout
from jitsparse._ops.structure import Csr
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.dtypes import index_dtype


class ColumnMap:
    """For each chunk, which of its columns each column of a batch shows, or -1.

    The chunks' columns are numbered end to end, each chunk's from its *shift* on, which makes all
    of them one `Choice`. Chunks that are mapped alike share their numbers.
    """

    def __init__(self, sources: Sequence[np.ndarray], widths: Sequence[int]) -> None:
        shift_of: dict[tuple[int, int], int] = {}
        shifts, columns, places = [], [], []
        n_numbered = 0
        for chunk_sources, width in zip(sources, widths, strict=True):
            key = id(chunk_sources), width
            if key not in shift_of:
                shift_of[key] = n_numbered
                places.append(np.flatnonzero(chunk_sources >= 0))
                columns.append(chunk_sources[places[-1]] + n_numbered)
                n_numbered += width
            shifts.append(shift_of[key])

        batch_width = len(sources[0])
        self.shifts = np.array(shifts)
        self.choice = Choice(
            np.concatenate(columns), n_numbered, np.concatenate(places), batch_width
        )
        # A row comes from one chunk, so only the order within each matters.
        self.choice.is_ascending = all((np.diff(numbers) > 0).all() for numbers in columns)
        # A table takes a few bytes for each column of a chunk, far less than that column's name.
        self.by_table = max(*widths, batch_width) <= LARGEST_TABLE and not self.choice.has_repeats


def gather_remapped(
    chunks: SparseChunks, columns: ColumnMap, rows: np.ndarray, size: int, batch_format: BatchFormat
) -> Iterator[Csr | Tensor]:
    """Yield `rows` in batches of `size`, with columns mapped. No rows make one empty batch."""
    batch_format = BatchFormat(batch_format.layout, chunks.dtype(batch_format.dtype))
    backend = choose_backend(chunks.device, cpu, portable) if columns.by_table else portable
    for first in range(0, max(len(rows), 1), max(size, 1)):
        batch_rows = rows[first : first + size]
        batch = backend.gather_columns(
            chunks, columns.choice, columns.shifts, batch_rows, batch_format
        )
        yield _in_layout(batch, batch_format.layout, chunks) if isinstance(batch, Csr) else batch


def _in_layout(batch: Csr, layout: str, chunks: SparseChunks) -> Csr | Tensor:
    if layout in ("matrix", "csr"):
        dtype = torch.promote_types(chunks.index_dtype, index_dtype(batch.nnz, *batch.shape))
        batch = batch._replace(indptr=batch.indptr.to(dtype), indices=batch.indices.to(dtype))
    return in_layout(batch, layout)
