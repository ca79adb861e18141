"""The field of one or more tensors, with its label codes renumbered or not."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._data.fields.base import Field, Promotion, split
from jitsparse._ops.rows import Request, dense
from jitsparse._ops.rows.dense import DenseStack
from jitsparse._runtime import cuda, mapping
from jitsparse._runtime.interop import (
    as_signed,
    gathered,
    to_torch,
)
from jitsparse._runtime.mapping import file_of


class DenseField(Field):
    """Its batches are read one at a time, so that they follow a tensor that is being trained."""

    def __init__(
        self,
        parts: Sequence[Any],
        codes: Sequence[np.ndarray | None] | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`codes` says for each part what its values read as. None leaves them."""
        super().__init__(parts := list(map(mapping.unpack, parts)))
        self.codes = codes or [None] * len(parts)
        self.device, self.row_shape = parts[0].device, tuple(parts[0].shape[1:])
        self.schema = f"dense {list(self.row_shape)} on {self.device}"
        self.dtype = dtype or parts[0].dtype
        self.row_bytes = math.prod(self.row_shape) * self.dtype.itemsize
        self._mapped = np.array([file_of(part) is not None for part in parts])
        self.is_mapped = bool(self._mapped.any())
        self._trained: list[bool] = []
        self._readers: list[DenseStack | _TorchReader] = []

    def batches(self, rows: np.ndarray, size: int, request: Request, pinned: bool) -> Iterator[Any]:
        self._refresh()
        whole = len(self._readers) == 1 and self.parts[0].dtype is self.dtype
        if whole and isinstance(reader := self._readers[0], _TorchReader):
            batches = map(reader.select, reader.upload(rows).split(max(size, 1)))
        else:
            batches = map(self._readers[0].take if whole else self._gather, split(rows, size))
        return batches if self._recoding is None else map(self._recode, batches, split(rows, size))

    def __reduce__(self) -> tuple:
        return DenseField, (list(map(mapping.pack, self.parts)), self.codes, self.dtype)

    @classmethod
    def join(cls, fields: Sequence[Any], promote: Promotion) -> Field:
        parts = [part for field in fields for part in field.parts]
        codes = [own for field in fields for own in field.codes]
        return cls(parts, codes, promote([field.dtype for field in fields]))

    def recoded(self, codes: np.ndarray) -> Field:
        composed = [codes if own is None else codes[own] for own in self.codes]
        return DenseField(self.parts, composed, torch.int64)

    @functools.cached_property
    def _recoding(self) -> tuple[Tensor, np.ndarray, np.ndarray] | None:
        """All parts' codes, each run after a -1, with where each run begins and its length."""
        if all(own is None for own in self.codes):
            return None
        runs = [np.append(-1, () if own is None else own).astype(np.int64) for own in self.codes]
        lengths = np.array([-1 if own is None else len(own) for own in self.codes])
        begins = np.cumsum([1, *map(len, runs[:-1])])
        return cuda.upload(to_torch(np.concatenate(runs)), self.device), begins, lengths

    def _recode(self, batch: Tensor, rows: np.ndarray) -> Tensor:
        assert self._recoding is not None
        (table, *facts), parts = self._recoding, dense.members_of(self.starts[:-1], rows)
        begins, lengths = (cuda.upload(to_torch(fact[parts]), self.device) for fact in facts)
        coded = lengths >= 0
        if batch.is_cpu and (bad := batch[coded & (batch >= lengths)]).numel():
            raise ValueError(
                f"the label code {int(bad[0])} has no name among its dataset's classes"
            )
        codes = batch.long().minimum(lengths - 1).clamp(min=-1)  # a GPU is spared the check above
        return table[begins + codes].where(coded, batch)

    def extents(self, rows: np.ndarray) -> np.ndarray:
        self._refresh()
        rows = rows[self._mapped[dense.members_of(self.starts[:-1], rows)]]
        found = [
            r.extents(rows[at]) for r, at in self._by_reader(rows) if isinstance(r, DenseStack)
        ]
        return np.concatenate([super().extents(rows), *found])

    def _refresh(self) -> None:
        """Give the parts of each type one reader, and one each to those that need torch."""
        trained = [part.requires_grad for part in self.parts]
        if trained == self._trained:
            for reader in self._readers:
                reader.refresh()
            return
        groups: dict[Any, list[int]] = {}
        for i, part in enumerate(self.parts):
            plain = not trained[i] and dense.is_addressable(part)
            groups.setdefault(part.dtype if plain else i, []).append(i)
        readers, numbers = list[DenseStack | _TorchReader](), np.empty(len(trained), np.int64)
        for key, group in groups.items():
            numbers[group] = len(readers)
            if isinstance(key, int):
                readers.append(_TorchReader(self.parts[key], self.starts[key]))
            else:
                readers.append(DenseStack([self.parts[i] for i in group], self.starts[group]))
        self._readers, self._reader_numbers, self._trained = readers, numbers, trained

    def _by_reader(self, rows: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield each reader that holds some of `rows`, with their positions."""
        numbers = self._reader_numbers[dense.members_of(self.starts[:-1], rows)]
        for number in np.unique(numbers).tolist():
            yield self._readers[number], np.flatnonzero(numbers == number)

    def _gather(self, rows: np.ndarray) -> Tensor:
        out = torch.empty((len(rows), *self.row_shape), dtype=self.dtype, device=self.device)
        for reader, at in self._by_reader(rows):
            piece = reader.take(rows[at]).to(self.dtype)
            as_signed(out)[cuda.upload(to_torch(at), self.device)] = as_signed(piece)
        return out


class _TorchReader(NamedTuple):
    """Reads a tensor that is on a GPU, is strided, or needs gradients."""

    tensor: Tensor
    start: int

    def take(self, rows: np.ndarray) -> Tensor:
        return self.select(self.upload(rows))

    def upload(self, rows: np.ndarray) -> Tensor:
        return cuda.upload(to_torch(rows - self.start), self.tensor.device)

    def select(self, uploaded: Tensor) -> Tensor:
        return gathered(self.tensor, uploaded)

    def refresh(self) -> None:
        pass
