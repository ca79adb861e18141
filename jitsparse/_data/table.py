"""`Table`: what every dataset, subset and concatenation comes down to."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from jitsparse._data.fields import Field, ListField, SparseField, select_fields, unselected
from jitsparse._data.names import Names, SelectedNames, numbers_of, take
from jitsparse._data.samples import DictSample, Sample, TupleSample
from jitsparse._ops.rows import Request
from jitsparse._runtime import readahead
from jitsparse._runtime.arguments import positions


@dataclass(frozen=True, eq=False)
class Table:
    """Aligned fields and their names.

    However deeply selections and joins nest, each field flattens into one selection from one stack
    of parts, so a batch copies each entry once.
    """

    fields: tuple[Field, ...]
    keys: tuple[Hashable, ...] | None = None  # the fields' names, if batches are dicts
    names: Names = dataclasses.field(default_factory=Names)

    def __len__(self) -> int:
        return len(self.fields[0])

    @property
    def is_mapped(self) -> bool:
        return any(field.is_mapped for field in self.fields)

    @property
    def is_resident(self) -> bool:
        """Whether some field lies on a GPU."""
        return any(field.device.type == "cuda" for field in self.fields)

    @property
    def keys_or_positions(self) -> Sequence[Hashable]:
        return range(len(self.fields)) if self.keys is None else self.keys

    def field(self, key: Hashable) -> Field:
        return self.fields[self.keys_or_positions.index(key)]

    @property
    def main_key(self) -> Hashable:
        """The key of the first sparse field, or `...`."""
        return next((k for k in self.keys_or_positions if _is_a(self.field(k), SparseField)), ...)

    @property
    def main(self) -> Field:
        if self.main_key is ...:
            raise ValueError("only a dataset with a sparse field has columns")
        return self.field(self.main_key)

    @property
    def coded_keys(self) -> list[Hashable]:
        """The keys of the fields that hold one integer a row."""
        pairs = zip(self.keys_or_positions, self.fields, strict=True)
        vectors = ((k, f.dtype) for k, f in pairs if getattr(unselected(f), "row_shape", 0) == ())
        return [
            k for k, t in vectors if not (t.is_floating_point or t.is_complex or t is torch.bool)
        ]

    def select(self, rows: np.ndarray) -> "Table":
        """Return the table that shows checked `rows` of this one."""
        shown = None if self.names.rows is None else SelectedNames(self.names.rows, rows)
        return Table(select_fields(self.fields, rows), self.keys, replace(self.names, rows=shown))

    def select_columns(self, columns: Any) -> "Table":
        """Return the table that shows some columns of the first sparse field."""
        main, known = self.main, self.names.columns
        columns = [columns] if isinstance(columns, str) else columns
        if not isinstance(columns, slice) and len(columns) and isinstance(next(iter(columns)), str):
            columns = numbers_of(list(columns), known)
        sources = positions(columns, main.width, "column").copy()
        fields = list(self.fields)
        fields[self.keys_or_positions.index(self.main_key)] = main.with_columns(sources)
        shown, open_ended = known and take(known, sources), self.names.open_ended - {self.main_key}
        return Table(
            tuple(fields), self.keys, replace(self.names, columns=shown, open_ended=open_ended)
        )

    def batches(
        self, rows: np.ndarray, size: int, request: Request, pinned: bool = False
    ) -> Iterator[Any]:
        """Return checked `rows` in batches of `size`. No rows make one empty batch."""
        columns = zip(*[f.batches(rows, size, request, pinned) for f in self.fields], strict=True)
        return columns if self.keys is None else map(self.record, columns)

    def read(self, rows: np.ndarray, request: Request) -> Any:
        """Return checked `rows` as one batch, for a caller that did not know them ahead."""
        self._prefetch(rows)
        return next(self.batches(rows, len(rows), request))

    def samples(self, rows: np.ndarray) -> list[Sample]:
        """Return each of checked `rows` as a sample, in which a sparse row is a COO vector."""
        self._prefetch(rows)
        keys = self.keys_or_positions
        listed = frozenset(
            key for key, f in zip(keys, self.fields, strict=True) if _is_a(f, ListField)
        )
        samples = list[Sample]()
        for values in zip(*[_elements(field, rows) for field in self.fields], strict=True):
            sample = TupleSample(values) if self.keys is None else DictSample(self.record(values))
            sample.listed = listed
            samples.append(sample)
        return samples

    def extents(self, rows: np.ndarray) -> np.ndarray:
        """Return the address ranges in mapped files that hold checked `rows`."""
        return np.concatenate([field.extents(rows) for field in self.fields if field.is_mapped])

    def _prefetch(self, rows: np.ndarray) -> None:
        if self.is_mapped:
            readahead.prefetch_if_needed(self.extents, rows)

    def record(self, values: Iterable[Any]) -> Any:
        return tuple(values) if self.keys is None else dict(zip(self.keys, values, strict=True))


def _is_a(field: Field, kind: type) -> bool:
    return isinstance(unselected(field), kind)


def _elements(field: Field, rows: np.ndarray) -> Iterable[Any]:
    """Return each row of a field without the axis of a batch."""
    if not len(rows):
        return ()
    batches = field.batches(rows, 1, Request("vectors"), False)
    return batches if _is_a(field, SparseField) else (batch[0] for batch in batches)
