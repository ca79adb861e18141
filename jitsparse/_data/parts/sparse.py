"""CSR or packed matrices. A renumbering gives the part's column that each shows, or -1."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import trusted, unread_arrays_of
from jitsparse._data.parts.base import Part, Parts
from jitsparse._ops.columns.batches import ColumnMap, gather_remapped
from jitsparse._ops.packing import Packed
from jitsparse._ops.rows import Request, gather_rows
from jitsparse._ops.rows.stack import OFFSET, Kind, Stack
from jitsparse._ops.structure import Csr


class SparseParts(Parts):
    row_shape: tuple[int]

    def __init__(self, parts: Sequence[Part], *dtypes: torch.dtype) -> None:
        first, sources = _arrays(parts[0].data), parts[0].renumbering
        super().__init__(parts, *(dtypes or (Kind.of(first).values, Kind.of(first).indices)))
        self.device = first.indptr.device
        self.row_shape = (first.n_columns if sources is None else len(sources),)
        self.schema = f"sparse with {self.row_shape[0]} columns on {self.device}"

    @property
    def mean_bytes(self) -> int:
        return self._bytes_of(self._stack.nnz // max(len(self), 1))

    def row_bytes(self, rows: np.ndarray) -> np.ndarray:
        return self._bytes_of(self.stored_lengths(rows))

    def _bytes_of(self, entries: Any) -> Any:
        return 4 + entries * sum(dtype.itemsize for dtype in self.dtypes)

    def stored_lengths(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of entries in each of checked `rows`, before columns are chosen."""
        return np.diff(self._stack.measure(rows)[:, OFFSET])

    @property
    def shows_all_entries(self) -> bool:
        return self._columns is None

    def with_columns(self, sources: np.ndarray) -> "SparseParts":
        """Return the view whose columns show these of ours, or nothing for -1."""
        if len(sources) == self.row_shape[0] and (sources == np.arange(len(sources))).all():
            return self
        return self.renumbered(lambda own: sources if own is None else np.append(own, -1)[sources])

    def widened(self, width: int) -> "SparseParts":
        """Return the view with empty columns added."""
        (own,) = self.row_shape
        if own == width or self._columns is not None:
            return self.with_columns(np.r_[:own, np.full(width - own, -1)])
        wide = (_arrays(data)._replace(n_columns=width) for data, _ in self.parts)
        parts = [Part(own if isinstance(own, Packed) else trusted(own)) for own in wide]
        return SparseParts(parts, *self.dtypes)

    @functools.cached_property
    def _stack(self) -> Stack:
        return Stack([_arrays(data) for data, _ in self.parts], *self.dtypes)

    @functools.cached_property
    def _columns(self) -> ColumnMap | None:
        if all(own is None for _, own in self.parts):
            return None
        same = np.arange(self.row_shape[0])
        sources = [same if own is None else own for _, own in self.parts]
        return ColumnMap(sources, [data.shape[1] for data, _ in self.parts])

    def batches(self, rows: np.ndarray, size: int, request: Request, pinned: bool) -> Iterator[Any]:
        if self._columns is None:
            batches: Iterator[Any] = gather_rows(self._stack, rows, size, request, pinned=pinned)
        else:
            batches = gather_remapped(self._stack, self._columns, rows, size, request)
        return map(trusted, batches) if request.layout == "matrix" else batches

    def extents(self, rows: np.ndarray) -> np.ndarray:
        return self._stack.extents(rows)

    @staticmethod
    def _tensors_of(data: Any) -> Sequence[Tensor]:
        return _arrays(data)[:3]

    @staticmethod
    def _checks_itself(data: Any) -> bool:
        return isinstance(data, Packed) and data.has_checks


def _arrays(data: Any) -> Csr | Packed:
    return data if isinstance(data, Packed) else unread_arrays_of(data)
