"""Tensors and read-only arrays. A renumbering says what each code reads as."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._data.parts.base import Part, Parts, split
from jitsparse._ops.rows import Request, dense
from jitsparse._ops.rows.dense import DenseStack
from jitsparse._runtime import cuda
from jitsparse._runtime.dtypes import as_signed, index_select
from jitsparse._runtime.interop import as_tensor, to_torch


class DenseParts(Parts):
    """Its batches are read one at a time, so that they follow a tensor that is being trained."""

    row_shape: tuple[int, ...]

    def __init__(self, parts: Sequence[Part], *dtypes: torch.dtype) -> None:
        first = as_tensor(parts[0].data, "a field")
        super().__init__(parts, *(dtypes or (first.dtype,)))
        self.device, self.row_shape = first.device, tuple(first.shape[1:])
        self.schema = f"dense {list(self.row_shape)} on {self.device}"
        self._trained: list[bool] = []
        self._readers: list[DenseStack | _TorchReader] = []

    @property
    def mean_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtypes[0].itemsize

    @functools.cached_property
    def _tensors(self) -> list[Tensor]:
        return [as_tensor(data, "a field") for data, _ in self.parts]

    def batches(self, rows: np.ndarray, size: int, request: Request, pinned: bool) -> Iterator[Any]:
        self._refresh(rows)
        whole = len(self._readers) == 1 and self._tensors[0].dtype is self.dtypes[0]
        if whole and isinstance(reader := self._readers[0], _TorchReader):
            batches = map(reader.select, reader.upload(rows).split(max(size, 1)))
        else:
            batches = map(self._readers[0].take if whole else self._gather, split(rows, size))
        return batches if self._recoding is None else map(self._recode, batches, split(rows, size))

    def recoded(self, codes: np.ndarray) -> "DenseParts":
        """Return the view in which the code `i` reads as `codes[i]`. Negative ones stay."""

        def compose(own: np.ndarray | None) -> np.ndarray:
            if own is not None and own.max(initial=-1) >= len(codes):
                raise _nameless(own.max())
            return codes if own is None else np.append(codes, -1)[own]

        return self.renumbered(compose, torch.int64)

    @functools.cached_property
    def _recoding(self) -> tuple[Tensor, np.ndarray, np.ndarray] | None:
        """All parts' codes, each run after a -1, with where each run begins and its length."""
        codes = [own for _, own in self.parts]
        if all(own is None for own in codes):
            return None
        runs = [np.append(-1, () if own is None else own).astype(np.int64) for own in codes]
        lengths = np.array([-1 if own is None else len(own) for own in codes])
        begins = np.cumsum([1, *map(len, runs[:-1])])
        return to_torch(np.concatenate(runs)), begins, lengths

    def _recode(self, batch: Tensor, rows: np.ndarray) -> Tensor:
        assert self._recoding is not None
        (table, *facts), parts = self._recoding, self.locate(rows)
        begins, lengths = (cuda.upload(to_torch(fact[parts]), self.device) for fact in facts)
        coded = (lengths >= 0) & (batch >= 0)
        if batch.is_cpu and (bad := batch[coded & (batch >= lengths)]).numel():
            raise _nameless(bad[0])
        codes = batch.long().minimum(lengths - 1).clamp(min=-1)  # a GPU is spared the check above
        return cuda.upload(table, self.device)[begins + codes].where(coded, batch)

    def extents(self, rows: np.ndarray) -> np.ndarray:
        self._refresh(rows)
        rows = rows[self.mapped[self.locate(rows)]]
        found = [
            r.extents(rows[at]) for r, at in self._by_reader(rows) if isinstance(r, DenseStack)
        ]
        return np.concatenate([super().extents(rows), *found])

    @staticmethod
    def _tensors_of(data: Any) -> Sequence[Tensor]:
        return [as_tensor(data, "a field")]

    def _refresh(self, rows: np.ndarray) -> None:
        """Give the parts of each type one reader, and one each to those that need torch."""
        tensors, known = self._tensors, self._trained
        among = dense.few_members(self.starts, rows) or range(len(tensors))
        if known and all(tensors[i].requires_grad is known[i] for i in among):
            for reader in self._readers:
                reader.refresh(rows)
            return
        trained = [tensor.requires_grad for tensor in tensors]
        groups: dict[Any, list[int]] = {}
        for i, tensor in enumerate(tensors):
            plain = not trained[i] and dense.is_addressable(tensor)
            groups.setdefault(tensor.dtype if plain else i, []).append(i)
        readers, numbers = list[DenseStack | _TorchReader](), np.empty(len(trained), np.int64)
        for key, group in groups.items():
            numbers[group] = len(readers)
            if isinstance(key, int):
                readers.append(_TorchReader(tensors[key], self.starts[key]))
            else:
                readers.append(DenseStack([tensors[i] for i in group], self.starts[group]))
        self._readers, self._reader_numbers, self._trained = readers, numbers, trained

    def _by_reader(self, rows: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield each reader that holds some of `rows`, with their positions."""
        numbers = self._reader_numbers[self.locate(rows)]
        for number in np.unique(numbers).tolist():
            yield self._readers[number], np.flatnonzero(numbers == number)

    def _gather(self, rows: np.ndarray) -> Tensor:
        out = torch.empty((len(rows), *self.row_shape), dtype=self.dtypes[0], device=self.device)
        for reader, at in self._by_reader(rows):
            piece = reader.take(rows[at]).to(out.dtype)
            as_signed(out)[cuda.upload(to_torch(at), self.device)] = as_signed(piece)
        return out


def _nameless(code: Any) -> ValueError:
    return ValueError(f"the label code {int(code)} has no name among its dataset's classes")


class _TorchReader(NamedTuple):
    """Reads a tensor that is on a GPU, is strided, or needs gradients."""

    tensor: Tensor
    start: int

    def take(self, rows: np.ndarray) -> Tensor:
        return self.select(self.upload(rows))

    def upload(self, rows: np.ndarray) -> Tensor:
        return cuda.upload(to_torch(rows - self.start), self.tensor.device)

    def select(self, uploaded: Tensor) -> Tensor:
        return index_select(self.tensor, uploaded)

    def refresh(self, rows: np.ndarray) -> None:
        pass
