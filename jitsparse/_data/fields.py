"""The kinds of field. Each reads rows from one or more parts that stand one above another."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import CSRMatrix, arrays_of, batches, stack_of
from jitsparse._data.sources import Stored
from jitsparse._ops.rows import Request, dense
from jitsparse._ops.rows.dense import DenseStack
from jitsparse._ops.rows.stack import Stack
from jitsparse._runtime import cuda
from jitsparse._runtime.interop import (
    as_tensor,
    common_dtype,
    movable,
    to_torch,
)
from jitsparse._runtime.mapping import file_of


class Field(ABC):
    """One aligned column of a dataset."""

    #: What must be equal in fields that are joined, in words.
    schema: str
    device = cuda.CPU
    #: About how many bytes a row takes, and whether some rows lie in mapped files.
    row_bytes, is_mapped = 0, False

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        lengths = (len(part) if isinstance(part, list) else part.shape[0] for part in parts)
        self.starts = np.array([0, *itertools.accumulate(lengths)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    @classmethod
    def join(cls, fields: Sequence[Self]) -> Self:
        """Return the field that holds the rows of all `fields`, copying none."""
        return cls([part for field in fields for part in field.parts])

    @abstractmethod
    def batches(self, rows: np.ndarray, size: int, request: Request, pinned: bool) -> Iterator[Any]:
        """Return checked `rows` in batches of `size`. No rows make one empty batch."""

    def extents(self, rows: np.ndarray) -> np.ndarray:
        """Return the address ranges in mapped files that hold `rows`."""
        return np.empty((0, 2), np.int64)


def field_of(stored: Stored) -> Field:
    """Return the field that reads one matrix, array or list."""
    if isinstance(stored, CSRMatrix):
        return SparseField([stored])
    if isinstance(stored, list):
        return ListField([stored])
    return DenseField([as_tensor(stored, "a field")])


def _split(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[first : first + size] for first in range(0, max(len(rows), 1), max(size, 1)))


class SparseField(Field):
    def __init__(self, parts: Sequence[CSRMatrix]) -> None:
        super().__init__(parts)
        self.device = parts[0].device
        self.schema = f"sparse [{parts[0].shape[1]}] on {self.device}"
        size = sum(array.nbytes for part in parts for array in arrays_of(part)[:3])
        self.row_bytes = size // max(len(self), 1)
        self.is_mapped = any(file_of(arrays_of(part).indices) for part in parts)

    @functools.cached_property
    def stack(self) -> Stack:
        return stack_of(*self.parts)

    def batches(self, rows: np.ndarray, size: int, request: Request, pinned: bool) -> Iterator[Any]:
        return batches(self.stack, rows, size, request, pinned)

    def extents(self, rows: np.ndarray) -> np.ndarray:
        return self.stack.extents(rows)


class DenseField(Field):
    """Its batches are read one at a time, so that they follow a tensor that is being trained."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        super().__init__(parts)
        self.device, self.row_shape = parts[0].device, tuple(parts[0].shape[1:])
        self.schema = f"dense {list(self.row_shape)} on {self.device}"
        self.dtype = common_dtype([part.dtype for part in parts])
        self.row_bytes = math.prod(self.row_shape) * self.dtype.itemsize
        self._mapped = np.array([file_of(part) is not None for part in parts])
        self.is_mapped = bool(self._mapped.any())
        self._trained: list[bool] = []
        self._readers: list[DenseStack | _TorchReader] = []

    def batches(self, rows: np.ndarray, size: int, request: Request, pinned: bool) -> Iterator[Any]:
        self._refresh()
        whole = len(self._readers) == 1 and self._readers[0].take
        return map(whole or self._gather, _split(rows, size))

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
            movable(out)[cuda.upload(to_torch(at), self.device)] = movable(piece)
        return out


class _TorchReader(NamedTuple):
    """Reads a tensor that is on a GPU, is strided, or needs gradients."""

    tensor: Tensor
    start: int

    def take(self, rows: np.ndarray) -> Tensor:
        tensor, source = self.tensor, movable(self.tensor)
        batch = source.index_select(0, cuda.upload(to_torch(rows - self.start), tensor.device))
        return batch if source is tensor else batch.view(tensor.dtype)

    def refresh(self) -> None:
        pass


class ListField(Field):
    schema = "list"

    def batches(self, rows: np.ndarray, size: int, request: Request, pinned: bool) -> Iterator[Any]:
        return map(self._gather, _split(rows, size))

    def _gather(self, rows: np.ndarray) -> list:
        parts = dense.members_of(self.starts[:-1], rows)
        lists, rows = self.parts, rows - self.starts[parts]
        return [lists[part][row] for part, row in zip(parts.tolist(), rows.tolist(), strict=True)]
