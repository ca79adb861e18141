"""`Table`: what every dataset, subset and concatenation comes down to."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitsparse._data.fields import Field, ListField, SparseField
from jitsparse._data.samples import DictSample, Sample, TupleSample
from jitsparse._ops.rows import Request
from jitsparse._runtime import readahead


@dataclass(frozen=True, eq=False)
class Table:
    """Aligned fields, and which of their rows are shown.

    However deeply selections and joins nest, they flatten into one table, so a batch copies each
    entry once.
    """

    fields: tuple[Field, ...]
    keys: tuple[Hashable, ...] | None = None  # the fields' names, if batches are dicts
    rows: np.ndarray | None = None  # None shows them all

    def __len__(self) -> int:
        return len(self.fields[0] if self.rows is None else self.rows)

    @property
    def is_mapped(self) -> bool:
        return any(field.is_mapped for field in self.fields)

    def select(self, rows: np.ndarray) -> "Table":
        """Return the table that shows checked `rows` of this one."""
        return replace(self, rows=self._stored(rows))

    @staticmethod
    def join(tables: Sequence["Table"]) -> "Table":
        """Return the table that shows the rows of all `tables`, which must have like fields."""
        first = tables[0]
        schema = first._schema()
        for table in tables:
            if table._schema() != schema:
                raise ValueError(
                    f"concatenated datasets need the same fields: {schema} != {table._schema()}"
                )
        groups = zip(*(table._fields_in_order(first.keys) for table in tables), strict=True)
        joined = Table(tuple(group[0].join(group) for group in groups), first.keys)
        if all(table.rows is None for table in tables):
            return joined
        starts = np.cumsum([0, *(len(table.fields[0]) for table in tables[:-1])])
        shown = (table._stored(np.arange(len(table))) for table in tables)
        return joined.select(np.concatenate(list(map(np.add, shown, starts))))

    def batches(
        self, rows: np.ndarray, size: int, request: Request, pinned: bool = False
    ) -> Iterator[Any]:
        """Return checked `rows` in batches of `size`. No rows make one empty batch."""
        rows = self._stored(rows)
        columns = zip(*[f.batches(rows, size, request, pinned) for f in self.fields], strict=True)
        return columns if self.keys is None else map(self._record, columns)

    def read(self, rows: np.ndarray, request: Request) -> Any:
        """Return checked `rows` as one batch, for a caller that did not know them ahead."""
        self._announce(rows)
        return next(self.batches(rows, len(rows), request))

    def samples(self, rows: np.ndarray) -> list[Sample]:
        """Return each of checked `rows` as a sample, in which a sparse row is a COO vector."""
        self._announce(rows)
        keys = range(len(self.fields)) if self.keys is None else self.keys
        listed = frozenset(
            key for key, f in zip(keys, self.fields, strict=True) if isinstance(f, ListField)
        )
        rows, samples = self._stored(rows), list[Sample]()
        for values in zip(*[_elements(field, rows) for field in self.fields], strict=True):
            sample = TupleSample(values) if self.keys is None else DictSample(self._record(values))
            sample.listed = listed
            samples.append(sample)
        return samples

    def extents(self, rows: np.ndarray) -> np.ndarray:
        """Return the address ranges in mapped files that hold checked `rows`."""
        rows = self._stored(rows)
        return np.concatenate([field.extents(rows) for field in self.fields if field.is_mapped])

    def _announce(self, rows: np.ndarray) -> None:
        if self.is_mapped:
            readahead.announce_if_needed(self.extents, rows)

    def _stored(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.rows is None else self.rows[rows]

    def _record(self, values: Iterable[Any]) -> Any:
        return tuple(values) if self.keys is None else dict(zip(self.keys, values, strict=True))

    def _schema(self) -> Any:
        return self._record(field.schema for field in self.fields)

    def _fields_in_order(self, keys: tuple[Hashable, ...] | None) -> Sequence[Field]:
        return self.fields if keys is None else list(map(self._record(self.fields).get, keys))


def _elements(field: Field, rows: np.ndarray) -> Iterable[Any]:
    """Return each row of a field without the axis of a batch."""
    if not len(rows):
        return ()
    batches = field.batches(rows, 1, Request("vectors"), False)
    return batches if isinstance(field, SparseField) else (batch[0] for batch in batches)
