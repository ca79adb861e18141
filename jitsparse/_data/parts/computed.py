"""Sparse parts of which some are computed as they are read, such as normalised counts."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from jitsparse._csr.sources import Computed
from jitsparse._data.parts.base import Batch, Part, PartData, Parts
from jitsparse._data.parts.sparse import SparseParts, padded_range
from jitsparse._ops.rows import Request

if TYPE_CHECKING:
    from jitsparse._data.field import Field


class ComputedParts(SparseParts):
    """It reads the wanted rows of each part into memory, and gathers its batches from those."""

    def __init__(self, parts: Sequence[Part], *dtypes: torch.dtype) -> None:
        first = parts[0]
        if isinstance(first.data, Computed):  # a block of no rows tells the types and the width
            first = first._replace(data=first.data.read(np.arange(0)))
        super().__init__([first], *dtypes)
        self.parts = parts

    @functools.cached_property
    def _stored(self) -> list["Field | SparseParts"]:
        """For each part, the rows as they are stored."""
        return [
            cast("Field", data.stored) if isinstance(data, Computed) else SparseParts([Part(data)])
            for data, _ in self.parts
        ]

    def _by_part(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each part's number, where its share of `rows` stands, and that share."""
        numbers = self.locate(rows)
        for number in np.unique(numbers).tolist() or [0]:
            positions = np.flatnonzero(numbers == number)
            yield number, positions, rows[positions] - self.starts[number]

    def batches(
        self, rows: np.ndarray, size: int, request: Request, *, pinned: bool
    ) -> Iterator[Batch]:
        parts = []
        new_rows = np.empty(len(rows), np.int64)
        n_read = 0
        for number, positions, part_rows in self._by_part(rows):
            data, renumbering = self.parts[number]
            if isinstance(data, Computed):
                matrix = data.read(part_rows)
            else:
                stored = self._stored[number]
                (matrix,) = stored.batches(part_rows, len(rows), Request("matrix"), pinned=False)
            parts.append(Part(matrix, renumbering))
            new_rows[positions] = np.arange(n_read, n_read + len(positions))
            n_read += len(positions)
        return SparseParts(parts, *self.dtypes).batches(new_rows, size, request, pinned=pinned)

    @functools.cached_property
    def mean_bytes(self) -> int:
        return int(self.row_bytes(np.arange(len(self))).sum()) // max(len(self), 1)

    def stored_lengths(self, rows: np.ndarray) -> np.ndarray:
        lengths = np.empty(len(rows), np.int64)
        for number, positions, part_rows in self._by_part(rows):
            lengths[positions] = self._stored[number].stored_lengths(part_rows)
        return lengths

    @property
    def shows_all_entries(self) -> bool:
        for (data, renumbering), stored in zip(self.parts, self._stored, strict=True):
            drops_entries = isinstance(data, Computed) and not data.keeps_all_entries
            if drops_entries or renumbering is not None or not stored.shows_all_entries:
                return False
        return True

    def widened(self, width: int) -> SparseParts:
        return self.with_columns(padded_range(self.row_shape[0], width))

    def extents(self, rows: np.ndarray) -> np.ndarray:
        extents = [Parts.extents(self, rows)]
        for number, _, part_rows in self._by_part(rows):
            if self.mapped[number]:
                extents.append(self._stored[number].extents(part_rows))
        return np.concatenate(extents)

    def _is_mapped(self, data: PartData) -> bool:
        return data.is_mapped if isinstance(data, Computed) else super()._is_mapped(data)
