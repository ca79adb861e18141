"""Sparse chunks of which some are computed as they are read, such as normalised counts."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from jitsparse._csr.sources import Computed
from jitsparse._data.readers.base import Batch, Chunk, ChunkData, FieldReader
from jitsparse._data.readers.sparse import SparseReader, padded_range
from jitsparse._ops.rows import BatchFormat

if TYPE_CHECKING:
    from jitsparse._data.field import Field


class ComputedReader(SparseReader):
    """It reads the wanted rows of each chunk into memory, and gathers its batches from those."""

    def __init__(self, chunks: Sequence[Chunk], *dtypes: torch.dtype) -> None:
        first = chunks[0]
        if isinstance(first.data, Computed):  # a block of no rows tells the types and the width
            first = first._replace(data=first.data.read(np.arange(0)))
        super().__init__([first], *dtypes)
        self.chunks = chunks

    @functools.cached_property
    def _stored(self) -> list["Field | SparseReader"]:
        """For each chunk, the rows as they are stored."""
        return [
            cast("Field", data.stored)
            if isinstance(data, Computed)
            else SparseReader([Chunk(data)])
            for data, _ in self.chunks
        ]

    def _by_chunk(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each chunk's number, where its share of `rows` stands, and that share."""
        numbers = self.locate(rows)
        for number in np.unique(numbers).tolist() or [0]:
            positions = np.flatnonzero(numbers == number)
            yield number, positions, rows[positions] - self.starts[number]

    def batches(
        self, rows: np.ndarray, size: int, batch_format: BatchFormat, *, pinned: bool
    ) -> Iterator[Batch]:
        chunks = []
        new_rows = np.empty(len(rows), np.int64)
        n_read = 0
        for number, positions, chunk_rows in self._by_chunk(rows):
            data, renumbering = self.chunks[number]
            if isinstance(data, Computed):
                matrix = data.read(chunk_rows)
            else:
                stored = self._stored[number]
                (matrix,) = stored.batches(
                    chunk_rows, len(rows), BatchFormat("matrix"), pinned=False
                )
            chunks.append(Chunk(matrix, renumbering))
            new_rows[positions] = np.arange(n_read, n_read + len(positions))
            n_read += len(positions)
        return SparseReader(chunks, *self.dtypes).batches(
            new_rows, size, batch_format, pinned=pinned
        )

    @functools.cached_property
    def mean_bytes(self) -> int:
        return int(self.row_bytes(np.arange(len(self))).sum()) // max(len(self), 1)

    def stored_lengths(self, rows: np.ndarray) -> np.ndarray:
        lengths = np.empty(len(rows), np.int64)
        for number, positions, chunk_rows in self._by_chunk(rows):
            lengths[positions] = self._stored[number].stored_lengths(chunk_rows)
        return lengths

    @property
    def shows_all_entries(self) -> bool:
        for (data, renumbering), stored in zip(self.chunks, self._stored, strict=True):
            drops_entries = isinstance(data, Computed) and not data.keeps_all_entries
            if drops_entries or renumbering is not None or not stored.shows_all_entries:
                return False
        return True

    def widened(self, width: int) -> SparseReader:
        return self.with_columns(padded_range(self.row_shape[0], width))

    def extents(self, rows: np.ndarray) -> np.ndarray:
        extents = [FieldReader.extents(self, rows)]
        for number, _, chunk_rows in self._by_chunk(rows):
            if self.mapped[number]:
                extents.append(self._stored[number].extents(chunk_rows))
        return np.concatenate(extents)

    def _is_mapped(self, data: ChunkData) -> bool:
        return data.is_mapped if isinstance(data, Computed) else super()._is_mapped(data)
