"""`Field`: one aligned column of a dataset, with its names."""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import LazyMatrix
from jitsparse._data import column_data
from jitsparse._data.naming import NO_NAMES, Names
from jitsparse._data.readers import (
    DenseReader,
    EncodedStrings,
    FieldReader,
    ListReader,
    SparseReader,
    reader_of,
)
from jitsparse._data.readers.base import Batch, ChunkData, Promotion
from jitsparse._ops.packing import Packed
from jitsparse._ops.rows import BatchFormat
from jitsparse._runtime import mapping
from jitsparse._runtime.arguments import as_position, as_positions, is_scalar
from jitsparse._runtime.hints import Position, Positions

# The most that is streamed at a time.
BLOCK_BYTES = 16 << 20
BLOCK_ROWS = 1 << 18


@dataclass(frozen=True, eq=False)
class Field:
    """Some rows of the chunks that a reader holds.

    However deeply selections and joins nest, they flatten into that, so a batch copies each entry
    once.
    """

    reader: FieldReader
    names: Names = NO_NAMES
    rows: np.ndarray | None = None  # None means all
    is_view: bool = False  # its chunks are another dataset's, so the user must not write to them
    #: For a field of plain integers, the rows that an outer join filled with -1, as a mask.
    missing: np.ndarray | None = None

    @classmethod
    def of(cls, data: ChunkData, names: Names = NO_NAMES) -> "Field":
        """Return the field that shows one matrix, array or list."""
        return cls(reader_of(data), names)

    @classmethod
    def constant(cls, row: Tensor | int, length: int, device: torch.device) -> "Field":
        """Return the dense field that repeats one row, and stores no more than that."""
        row = torch.as_tensor(row, device=device)
        return cls(reader_of(row.expand(length, *row.shape)), is_view=True)

    def __len__(self) -> int:
        return len(self.reader if self.rows is None else self.rows)

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.reader, SparseReader)

    @property
    def is_dense(self) -> bool:
        return isinstance(self.reader, DenseReader)

    @property
    def is_list(self) -> bool:
        return isinstance(self.reader, ListReader)

    @property
    def sparse_reader(self) -> SparseReader:
        """The reader of a field that is known to be sparse."""
        assert isinstance(self.reader, SparseReader)
        return self.reader

    @property
    def width(self) -> int:
        """The number of columns, in a field that has any."""
        assert self.reader.row_shape
        return self.reader.row_shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> torch.dtype:
        return self.reader.dtypes[0]

    @property
    def device(self) -> torch.device:
        return self.reader.device

    @property
    def is_mapped(self) -> bool:
        return self.reader.is_mapped

    @property
    def holds_codes(self) -> bool:
        """Whether it holds one integer a row."""
        if self.reader.row_shape != () or self.dtype is torch.bool:
            return False
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    def named(self, **changes: Any) -> "Field":
        """Return the field with some of its `Names` changed."""
        return replace(self, names=self.names._replace(**changes))

    def with_columns(self, sources: np.ndarray, columns: list[str] | None) -> "Field":
        """Return the view whose `columns` show `sources` of a sparse field, or nothing for -1."""
        data = column_data.take(self.names.column_data, sources)
        names = self.names._replace(columns=columns, column_data=data, open_ended=False)
        return replace(self, reader=self.sparse_reader.with_columns(sources), names=names)

    def recoded(self, codes: np.ndarray, categories: list) -> "Field":
        """Return the view in which the code `i` reads as `codes[i]`, one of `categories`."""
        assert isinstance(self.reader, DenseReader)
        return replace(self.named(categories=categories), reader=self.reader.recoded(codes))

    def as_coded(self) -> "Field":
        """Turn a field of NaN alone into codes of -1. pandas stores absent strings as such."""
        is_numeric = self.names.categories is None and self.reader.row_shape == ()
        if not (is_numeric and self.dtype.is_floating_point):
            return self
        if not all(block.isnan().all() for block in self.blocks()):
            return self
        codes = Field.constant(-1, len(self), self.device)
        return codes.named(label=self.names.label, categories=[])

    def batches(
        self, rows: np.ndarray, size: int, batch_format: BatchFormat, *, pinned: bool = False
    ) -> Iterator[Batch]:
        """Return checked `rows` in batches of `size`. No rows make one empty batch."""
        return self.reader.batches(self._stored_rows(rows), size, batch_format, pinned=pinned)

    def extents(self, rows: np.ndarray) -> np.ndarray:
        """Return the address ranges in mapped files that hold checked `rows`."""
        return self.reader.extents(self._stored_rows(rows))

    def _stored_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the numbers that some of the field's rows have among those of its chunks."""
        return rows if self.rows is None else self.rows[rows]

    def excerpt(self, rows: np.ndarray) -> "Field":
        """Return a view of checked `rows` that has no names, and only the chunks that hold them."""
        reader = self.reader
        stored_rows = self._stored_rows(rows)
        numbers = reader.locate(stored_rows)
        kept = np.unique(numbers) if len(rows) else np.array([0])
        smaller = type(reader)([reader.chunks[number] for number in kept], *reader.dtypes)
        new_starts = smaller.starts[np.searchsorted(kept, numbers)]
        return Field(smaller, rows=stored_rows - reader.starts[numbers] + new_starts, is_view=True)

    def read(self, rows: np.ndarray | None = None) -> Batch:
        """Return a copy of checked rows, by default all."""
        rows = np.arange(len(self)) if rows is None else rows
        return next(self.batches(rows, len(rows), BatchFormat("matrix")))

    def blocks(self, rows: np.ndarray | None = None) -> Iterator[Batch]:
        """Yield checked rows, by default all, in bounded blocks. No rows make one empty block."""
        for run in self._runs(rows):
            byte_ends = self.reader.row_bytes(self._stored_rows(run)).cumsum()
            block_numbers = (byte_ends - 1) // BLOCK_BYTES
            cuts = np.flatnonzero(np.diff(block_numbers)) + 1
            yield from map(self.read, np.split(run, cuts))

    def _runs(self, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Yield rows, by default all, at most `BLOCK_ROWS` at a time and at least once."""
        count = len(self if rows is None else rows)
        for first in range(0, max(count, 1), BLOCK_ROWS):
            last = min(first + BLOCK_ROWS, count)
            yield np.arange(first, last) if rows is None else rows[first:last]

    @functools.cached_property
    def nbytes(self) -> int:
        """About how many bytes all rows take when they are read."""
        runs = map(self._stored_rows, self._runs())
        return sum(int(self.reader.row_bytes(run).sum()) for run in runs)

    @property
    def shows_all_entries(self) -> bool:
        """Whether the rows of a sparse field have their `stored_lengths`."""
        return self.sparse_reader.shows_all_entries

    def stored_lengths(self, rows: np.ndarray) -> np.ndarray:
        """Return the most entries that each of checked `rows` can have, without reading them."""
        return self.sparse_reader.stored_lengths(self._stored_rows(rows))

    def snapshot(self) -> "Field":
        """Return a sparse field's rows as they are now, where no later write reaches them."""
        return replace(self, reader=self.sparse_reader.snapshot(), is_view=True)

    def count_writes(self) -> Hashable:
        """Return something that changes whenever torch writes into a sparse field's matrices."""
        return self.sparse_reader.count_writes()

    def count_stored_entries(self) -> int:
        return sum(int(self.stored_lengths(run).sum()) for run in self._runs())

    def row_lengths(self) -> Iterator[np.ndarray]:
        """Yield the number of entries in each row of a sparse field, some rows at a time."""
        if self.shows_all_entries:
            return map(self.stored_lengths, self._runs())
        return (block.indptr.diff().cpu().numpy() for block in self.blocks())

    @property
    def original(self) -> ChunkData | None:
        """The matrix, array or list that the field was made of, if the user may have that."""
        if self.is_view or self.rows is not None or not self.reader.is_plain:
            return None
        data = self.reader.chunks[0].data
        return None if isinstance(data, EncodedStrings | Packed) else data

    def shown(self) -> Any:
        """Return the field as the user sees it: its original, a lazy matrix, or else a copy."""
        original = self.original
        if original is not None:
            return mapping.expose(original)
        return LazyMatrix(self) if self.is_sparse else self.read()


def select_rows(fields: Sequence[Field], rows: np.ndarray) -> list[Field]:
    """Return checked `rows` of each field. Fields that shared their row numbers go on doing so."""
    distinct = {id(field.rows): field.rows for field in fields}
    composed = {key: rows if shown is None else shown[rows] for key, shown in distinct.items()}
    selected = []
    for field in fields:
        missing = None if field.missing is None else field.missing[rows]
        selected.append(replace(field, rows=composed[id(field.rows)], missing=missing))
    return selected


def concatenate(
    fields: Sequence[Field], promote: Promotion, shared_rows: dict[tuple, np.ndarray]
) -> Field:
    """Return the rows of like fields as one.

    `shared_rows` remembers the row numbers of earlier calls, so that a table holds them once.
    """
    readers = [field.reader for field in fields]
    joined = Field(readers[0].concatenate(readers, promote), fields[0].names)
    if any(field.missing is not None for field in fields):
        masks = [
            np.zeros(len(field), bool) if field.missing is None else field.missing
            for field in fields
        ]
        joined = replace(joined, missing=np.concatenate(masks))
    if all(field.rows is None for field in fields):
        return joined
    key = tuple((id(field.rows), len(field.reader)) for field in fields)
    if key not in shared_rows:
        shared_rows[key] = _joined_rows(fields)
    return replace(joined, rows=shared_rows[key])


def _joined_rows(fields: Sequence[Field]) -> np.ndarray:
    """Return the numbers that the rows of several fields have once all their chunks are joined."""
    runs = []
    start = 0
    for field in fields:
        rows = np.arange(len(field)) if field.rows is None else field.rows
        runs.append(start + rows)
        start += len(field.reader)
    return np.concatenate(runs)


class RowNames(Sequence[str]):
    """Names that are made into strings only when asked for. It compares as a list does."""

    def __init__(self, field: Field) -> None:
        self.field = field

    def __len__(self) -> int:
        return len(self.field)

    @overload
    def __getitem__(self, index: Position) -> str: ...
    @overload
    def __getitem__(self, index: Positions) -> list[str]: ...
    def __getitem__(self, index: Position | Positions) -> str | list[str]:
        if is_scalar(index):
            return self.field.read(np.array([as_position(index, len(self))]))[0]
        return self.field.read(as_positions(index, len(self)))

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.field.blocks())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | RowNames) and list(self) == list(other)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(list(self), dtype or object)

    def __repr__(self) -> str:
        first_names = [repr(name) for name in self[:3]]
        if len(self) > len(first_names):
            first_names.append("...")
        return f"<{len(self):,} names: {', '.join(first_names)}>"
