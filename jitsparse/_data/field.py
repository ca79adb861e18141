"""`Field`: one aligned column of a dataset, with its names."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from jitsparse._csr import LazyMatrix
from jitsparse._data import column_data
from jitsparse._data.naming import Names
from jitsparse._data.parts import (
    DenseParts,
    EncodedStrings,
    ListParts,
    Parts,
    SparseParts,
    parts_of,
)
from jitsparse._data.parts.base import Promotion
from jitsparse._ops.packing import Packed
from jitsparse._ops.rows import Request
from jitsparse._runtime import mapping
from jitsparse._runtime.arguments import as_position, as_positions, is_scalar

BLOCK_BYTES, BLOCK_ROWS = 16 << 20, 1 << 18  # the most that is streamed at a time


@dataclass(frozen=True, eq=False)
class Field:
    """Some rows of a stack of parts.

    However deeply selections and joins nest, they flatten into that, so a batch copies each entry
    once.
    """

    parts: Any  # `Parts`, of one kind
    names: Names = Names()  # noqa: RUF009 (a tuple)
    rows: np.ndarray | None = None  # None means all
    is_view: bool = False  # its parts are another dataset's, so the user must not write to them
    #: For a field of plain integers, the rows that an outer join filled with -1, as a mask.
    missing: np.ndarray | None = None

    @classmethod
    def of(cls, data: Any, names: Names = Names()) -> "Field":  # noqa: B008
        """Return the field that shows one matrix, array or list."""
        if isinstance(data, LazyMatrix) and isinstance(data.source, Field):
            return replace(data.source, names=names)
        return cls(parts_of(data), names)

    @classmethod
    def constant(cls, row: Any, length: int, device: torch.device) -> "Field":
        """Return the dense field that repeats one row, and stores no more than that."""
        row = torch.as_tensor(row, device=device)
        return cls(parts_of(row.expand(length, *row.shape)), is_view=True)

    def __len__(self) -> int:
        return len(self.parts if self.rows is None else self.rows)

    is_sparse = property(lambda self: isinstance(self.parts, SparseParts))
    is_dense = property(lambda self: isinstance(self.parts, DenseParts))
    is_list = property(lambda self: isinstance(self.parts, ListParts))
    width = property(lambda self: self.parts.row_shape[0])
    dtype = property(lambda self: self.parts.dtypes[0])
    device = property(lambda self: self.parts.device)

    @functools.cached_property
    def is_mapped(self) -> bool:
        return bool(self.parts.mapped.any())

    @property
    def holds_codes(self) -> bool:
        """Whether it holds one integer a row."""
        if self.parts.row_shape != ():
            return False
        return not (
            self.dtype.is_floating_point or self.dtype.is_complex or self.dtype is torch.bool
        )

    def named(self, **changes: Any) -> "Field":
        return replace(self, names=self.names._replace(**changes))

    def with_columns(self, sources: np.ndarray, columns: list[str] | None) -> "Field":
        """Return the view whose `columns` show `sources` of a sparse field, or nothing for -1."""
        data = column_data.take(self.names.column_data, sources)
        names = self.names._replace(columns=columns, column_data=data, open_ended=False)
        return replace(self, parts=self.parts.with_columns(sources), names=names)

    def recoded(self, codes: np.ndarray, categories: list) -> "Field":
        """Return the view in which the code `i` reads as `codes[i]`, one of `categories`."""
        return replace(self.named(categories=categories), parts=self.parts.recoded(codes))

    def as_coded(self) -> "Field":
        """Return codes of -1 for a field of NaN alone, as pandas stores strings that all lack."""
        numeric = self.names.categories is None and self.parts.row_shape == ()
        if numeric and self.dtype.is_floating_point and all(b.isnan().all() for b in self.blocks()):
            return Field.constant(-1, len(self), self.device).named(
                label=self.names.label, categories=[]
            )
        return self

    def batches(self, rows: np.ndarray, size: int, request: Request, pinned: bool) -> Iterator[Any]:
        """Return checked `rows` in batches of `size`. No rows make one empty batch."""
        return self.parts.batches(self._among_parts(rows), size, request, pinned)

    def extents(self, rows: np.ndarray) -> np.ndarray:
        """Return the address ranges in mapped files that hold checked `rows`."""
        return self.parts.extents(self._among_parts(rows))

    def verify(self, n_rows: int) -> None:
        """Raise if `n_rows` rows are much of a mapped file, and that fails its checksums."""
        if self.is_mapped:
            self.parts.verify(n_rows)

    def _among_parts(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.rows is None else self.rows[rows]

    def read(self, rows: np.ndarray | None = None) -> Any:
        """Return a copy of checked rows, by default all."""
        rows = np.arange(len(self)) if rows is None else rows
        self.verify(len(rows))
        return next(self.batches(rows, len(rows), Request("matrix"), False))

    def blocks(self, rows: np.ndarray | None = None) -> Iterator[Any]:
        """Yield checked rows, by default all, in bounded blocks. No rows make one empty block."""
        self.verify(len(self if rows is None else rows))
        for run in self._runs(rows):
            ends = self.parts.row_bytes(self._among_parts(run)).cumsum()
            cuts = np.flatnonzero(np.diff((ends - 1) // BLOCK_BYTES)) + 1
            yield from map(self.read, np.split(run, cuts))

    def _runs(self, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
        for first in range(0, max(count := len(self if rows is None else rows), 1), BLOCK_ROWS):
            last = min(first + BLOCK_ROWS, count)
            yield np.arange(first, last) if rows is None else rows[first:last]

    @property
    def nbytes(self) -> int:
        """About how many bytes all rows take when they are read."""
        return sum(int(self.parts.row_bytes(self._among_parts(run)).sum()) for run in self._runs())

    def row_lengths(self) -> Iterator[np.ndarray]:
        """Yield the number of entries in each row of a sparse field, some rows at a time."""
        if self.parts.shows_all_entries:
            return (self.parts.stored_lengths(self._among_parts(run)) for run in self._runs())
        return (block.indptr.diff().cpu().numpy() for block in self.blocks())

    @property
    def own_data(self) -> Any:
        """The matrix, array or list that the field was made of, or None if it shows another."""
        data = self.parts.parts[0].data
        is_own = not self.is_view and self.rows is None and self.parts.is_plain
        return data if is_own and not isinstance(data, EncodedStrings | Packed) else None

    def shown(self) -> Any:
        """Return the field as the user sees it: its own data, a lazy matrix, or else a copy."""
        if (data := self.own_data) is not None:
            return mapping.expose(data)
        return LazyMatrix(self) if self.is_sparse else self.read()


def select_rows(fields: Sequence[Field], rows: np.ndarray) -> list[Field]:
    """Return checked `rows` of each field. Fields that shared their row numbers go on doing so."""
    distinct = {id(field.rows): field.rows for field in fields}
    composed = {key: rows if own is None else own[rows] for key, own in distinct.items()}
    selected = []
    for field in fields:
        missing = None if field.missing is None else field.missing[rows]
        selected.append(replace(field, rows=composed[id(field.rows)], missing=missing))
    return selected


def stack(fields: Sequence[Field], promote: Promotion, known: dict[tuple, np.ndarray]) -> Field:
    """Return the rows of like fields as one. `known` shares row numbers among a table's fields."""
    members: list[Parts] = [field.parts for field in fields]
    stacked = Field(members[0].stack(members, promote), fields[0].names)
    if any(field.missing is not None for field in fields):
        masks = [np.zeros(len(f), bool) if f.missing is None else f.missing for f in fields]
        stacked = replace(stacked, missing=np.concatenate(masks))
    if all(field.rows is None for field in fields):
        return stacked
    if (key := (*(id(field.rows) for field in fields), *map(len, members))) not in known:
        starts = itertools.accumulate(map(len, members), initial=0)
        known[key] = np.concatenate([
            start + (np.arange(len(field)) if field.rows is None else field.rows)
            for field, start in zip(fields, starts, strict=False)
        ])  # fmt: skip
    return replace(stacked, rows=known[key])


class RowNames(Sequence[str]):
    """Names that are made into strings only when asked for. It compares as a list does."""

    def __init__(self, field: Field) -> None:
        self.field = field

    def __len__(self) -> int:
        return len(self.field)

    def __getitem__(self, index: Any) -> Any:
        if is_scalar(index):
            return self.field.read(np.array([as_position(index, len(self))]))[0]
        return self.field.read(as_positions(index, len(self)))

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.field.blocks())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | RowNames) and list(self) == list(other)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(list(self), dtype or object)

    def __repr__(self) -> str:
        return f"<{len(self):,} names: {', '.join(map(repr, self[:3]))}{', ...' * (len(self) > 3)}>"
