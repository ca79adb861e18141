"""Selections of rows, and the joins of fields that may be such selections."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jitsparse._data.fields.base import Field, Promotion
from jitsparse._ops.rows import Request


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
