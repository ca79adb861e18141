"""The kinds of field. Each reads rows from one or more parts that stand one above another."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import CSRMatrix, arrays_of, trusted
from jitsparse._data.sources import Stored
from jitsparse._ops.columns.mapped import ColumnMap, cut_mapped
from jitsparse._ops.rows import Request, cut, dense
from jitsparse._ops.rows.dense import DenseStack
from jitsparse._ops.rows.stack import Stack
from jitsparse._ops.structure import Csr
from jitsparse._runtime import cuda, mapping
from jitsparse._runtime.interop import (
    as_tensor,
    common_dtype,
    movable,
    to_torch,
)
from jitsparse._runtime.mapping import file_of

#: Returns the type that holds values of several types.
Promotion = Callable[[Sequence[torch.dtype]], torch.dtype]


class Field(ABC):
    """One aligned column of a dataset."""

    #: What must be equal in fields that are joined, in words.
    schema: str
    device = cuda.CPU
    dtype: torch.dtype
    width = 0  # of a sparse field
    #: About how many bytes a row takes, and whether some rows lie in mapped files.
    row_bytes, is_mapped = 0, False

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        lengths = (len(part) if isinstance(part, list) else part.shape[0] for part in parts)
        self.starts = np.array([0, *itertools.accumulate(lengths)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    @classmethod
    def join(cls, fields: Sequence[Any], promote: Promotion) -> "Field":
        """Return the field that holds the rows of all `fields` of this class, copying none."""
        return cls([part for field in fields for part in field.parts])

    def with_columns(self, sources: np.ndarray) -> "Field":
        """Return the view whose columns show these of a sparse field, or nothing for -1."""
        raise NotImplementedError

    def widened(self, width: int) -> "Field":
        """Return a sparse field with empty columns added."""
        return self

    def recoded(self, codes: np.ndarray) -> "Field":
        """Return the view of a field of codes in which `i` reads as `codes[i]`, and -1 stays."""
        raise NotImplementedError

    @abstractmethod
    def batches(self, rows: np.ndarray, size: int, request: Request, pinned: bool) -> Iterator[Any]:
        """Return checked `rows` in batches of `size`. No rows make one empty batch."""

    def extents(self, rows: np.ndarray) -> np.ndarray:
        """Return the address ranges in mapped files that hold `rows`."""
        return np.empty((0, 2), np.int64)


def field_of(stored: Stored) -> Field:
    """Return the field that reads one matrix, array or list."""
    if isinstance(stored, CSRMatrix):
        return SparseField([arrays_of(stored)])
    if isinstance(stored, list):
        return ListField([stored])
    return DenseField([as_tensor(stored, "a field")])


def _split(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[first : first + size] for first in range(0, max(len(rows), 1), max(size, 1)))


class SparseField(Field):
    """`sources` says for each part which of its columns each of ours shows. None means the same."""

    def __init__(
        self,
        parts: Sequence[Csr],
        sources: Sequence[np.ndarray] | None = None,
        dtype: torch.dtype | None = None,
        index_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(parts)
        self.sources, self.device = sources, parts[0].values.device
        self.width = parts[0].n_columns if sources is None else len(sources[0])
        self.dtype = dtype or parts[0].values.dtype
        self.index_dtype = index_dtype or common_dtype([part.indices.dtype for part in parts])
        self.schema = f"sparse with {self.width} columns on {self.device}"
        entry_bytes = self.dtype.itemsize + self.index_dtype.itemsize
        self.row_bytes = 4 + sum(part.nnz for part in parts) * entry_bytes // max(len(self), 1)
        self.is_mapped = any(file_of(part.indices) for part in parts)

    def __reduce__(self) -> tuple:
        parts = [tuple(map(mapping.pack, part)) for part in self.parts]
        return _sparse_field, (parts, self.sources, self.dtype, self.index_dtype)

    @classmethod
    def join(cls, fields: Sequence[Any], promote: Promotion) -> Field:
        parts, sources = [part for field in fields for part in field.parts], None
        if any(field.sources is not None for field in fields):
            same = np.arange(fields[0].width)
            sources = [s for field in fields for s in field.sources or [same] * len(field.parts)]
        index = common_dtype([field.index_dtype for field in fields])
        return cls(parts, sources, promote([field.dtype for field in fields]), index)

    def with_columns(self, sources: np.ndarray) -> Field:
        if self.sources is None:
            unchanged = len(sources) == self.width and (sources == np.arange(len(sources))).all()
            composed = None if unchanged else [sources] * len(self.parts)
        else:
            distinct = {id(own): np.append(own, -1)[sources] for own in self.sources}
            composed = [distinct[id(own)] for own in self.sources]
        return SparseField(self.parts, composed, self.dtype, self.index_dtype)

    def widened(self, width: int) -> Field:
        if self.sources is not None:
            return self.with_columns(np.r_[: self.width, np.full(width - self.width, -1)])
        parts = [part._replace(n_columns=width) for part in self.parts]
        return SparseField(parts, None, self.dtype, self.index_dtype)

    @functools.cached_property
    def stack(self) -> Stack:
        return Stack(self.parts, self.dtype, self.index_dtype)

    @functools.cached_property
    def _columns(self) -> ColumnMap:
        return ColumnMap(self.sources or (), [part.n_columns for part in self.parts])

    def batches(self, rows: np.ndarray, size: int, request: Request, pinned: bool) -> Iterator[Any]:
        if self.sources is None:
            cuts: Iterator[Any] = cut(self.stack, rows, size, request, pinned)
        else:
            cuts = cut_mapped(self.stack, self._columns, rows, size, request)
        return map(trusted, cuts) if request.layout == "matrix" else cuts

    def extents(self, rows: np.ndarray) -> np.ndarray:
        return self.stack.extents(rows)


def _sparse_field(parts: list[tuple], *rest: Any) -> SparseField:
    return SparseField([Csr(*map(mapping.unpack, part)) for part in parts], *rest)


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
        batches = map(self._readers[0].take if whole else self._gather, _split(rows, size))
        return batches if self._recoding is None else map(self._recode, batches, _split(rows, size))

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
        return table[begins + batch.long().clamp(min=-1).minimum(lengths - 1).clamp(min=-1)].where(
            coded, batch
        )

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


class SelectedField(Field):
    """Checked rows of a field that is not itself a selection."""

    def __init__(self, field: Field, rows: np.ndarray) -> None:
        self.field, self.rows = field, rows
        for name in "schema", "device", "dtype", "width", "row_bytes", "is_mapped":
            setattr(self, name, getattr(field, name, None))

    def __len__(self) -> int:
        return len(self.rows)

    def with_columns(self, sources: np.ndarray) -> Field:
        return SelectedField(self.field.with_columns(sources), self.rows)

    def widened(self, width: int) -> Field:
        return SelectedField(self.field.widened(width), self.rows)

    def recoded(self, codes: np.ndarray) -> Field:
        return SelectedField(self.field.recoded(codes), self.rows)

    def batches(self, rows: np.ndarray, size: int, request: Request, pinned: bool) -> Iterator[Any]:
        return self.field.batches(self.rows[rows], size, request, pinned)

    def extents(self, rows: np.ndarray) -> np.ndarray:
        return self.field.extents(self.rows[rows])


def unselected(field: Field) -> Field:
    return field.field if isinstance(field, SelectedField) else field


def select_fields(fields: Sequence[Field], rows: np.ndarray) -> tuple[Field, ...]:
    """Return checked `rows` of each field. Fields that shared their row numbers go on doing so."""
    composed = {id(f.rows): f.rows for f in fields if isinstance(f, SelectedField)}
    composed = {key: own[rows] for key, own in composed.items()}
    return tuple(
        SelectedField(unselected(f), composed[id(f.rows)] if isinstance(f, SelectedField) else rows)
        for f in fields
    )


def join_fields(
    fields: Sequence[Field], promote: Promotion, known: dict[tuple, np.ndarray]
) -> Field:
    """Return the rows of like fields as one. `known` shares row numbers among a table's fields."""
    inner = list(map(unselected, fields))
    joined = inner[0].join(inner, promote)
    if not any(isinstance(field, SelectedField) for field in fields):
        return joined
    shown = [field.rows if isinstance(field, SelectedField) else None for field in fields]
    if (key := (*map(id, shown), *map(len, inner))) not in known:
        starts = itertools.accumulate(map(len, inner), initial=0)
        known[key] = np.concatenate([
            start + (np.arange(len(field)) if rows is None else rows)
            for field, rows, start in zip(inner, shown, starts, strict=False)
        ])  # fmt: skip
    return SelectedField(joined, known[key])
