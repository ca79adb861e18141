"""`Table`: what every dataset, subset and concatenation comes down to."""

import copy
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from jitsparse._data.column_data import MEASURED
from jitsparse._data.field import Field, RowNames, select_rows
from jitsparse._data.naming import are_names, check_order, numbers_of, numbers_of_rows
from jitsparse._data.samples import DictSample, Sample, TupleSample
from jitsparse._ops.rows import BatchFormat
from jitsparse._runtime import readahead
from jitsparse._runtime.arguments import as_positions, is_scalar

#: Stands for a key that no field has. None cannot, since a dict dataset may use it.
NO_KEY: Hashable = ...


@dataclass(frozen=True, eq=False)
class Table:
    """Aligned fields, by key. Unless batches are dicts, the keys are positions."""

    fields: Mapping[Hashable, Field]
    is_keyed: bool = False
    row_names: Field | None = None
    #: Names of classes that a file or pickle of release 0.4 or earlier holds for no one field.
    stray_classes: list | None = None
    gives_lists: bool = False  # instead of tuples, as torch's collate function does

    def __post_init__(self) -> None:
        if len(set(map(len, self.fields.values()))) > 1:
            lengths = [f"field {key!r} has {len(field)}" for key, field in self.fields.items()]
            raise ValueError(
                f"all fields must have the same length (number of rows), but {', '.join(lengths)}"
            )

    def __len__(self) -> int:
        return self._length

    @functools.cached_property
    def _length(self) -> int:
        return len(next(iter(self.fields.values())))

    @functools.cached_property
    def is_mapped(self) -> bool:
        return any(field.is_mapped for field in self.fields.values())

    @functools.cached_property
    def accelerator(self) -> torch.device | None:
        """The GPU on which some field lies, if any does."""
        devices = (field.device for field in self.fields.values())
        return next((device for device in devices if device.type != "cpu"), None)

    @property
    def has_matrix(self) -> bool:
        """Whether some field is sparse. The first that is, the *main* one, defines the columns."""
        return self.main_key is not NO_KEY

    @property
    def main_key(self) -> Hashable:
        return next((key for key, field in self.fields.items() if field.is_sparse), NO_KEY)

    @property
    def main(self) -> Field:
        if not self.has_matrix:
            raise ValueError("only a dataset with a sparse field has columns")
        return self.fields[self.main_key]

    @property
    def layers(self) -> dict[Hashable, Field]:
        """The main field, and the other sparse ones that have its column names."""
        columns = self.main.names.columns
        layers = {self.main_key: self.main}
        for key, field in self.fields.items():
            if field.is_sparse and columns is not None and field.names.columns == columns:
                layers[key] = field
        return layers

    def with_layers_named(self, **changes: Any) -> "Table":
        """Change some of the `Names` of all `layers`."""
        return self.updated({key: field.named(**changes) for key, field in self.layers.items()})

    @property
    def class_keys(self) -> list[Hashable]:
        """The keys of the fields with categories. A join's source counts only if it is alone."""
        coded = [key for key, field in self.fields.items() if field.names.categories is not None]
        return [key for key in coded if not self.fields[key].names.is_source] or coded

    def measured_by(self, key: Hashable) -> dict[Any, np.ndarray]:
        """Return the columns that each category had, if this field is the source of a join."""
        names = self.fields[key].names
        if not names.is_source or not self.has_matrix:
            return {}
        masks = (self.main.names.column_data or {}).get(MEASURED, np.empty(0))
        categories = names.categories or []
        fits = masks.shape[1:] == (len(categories),)
        return dict(zip(categories, masks.T, strict=True)) if fits else {}

    def label(self, key: Hashable) -> Hashable:
        """Return what the user calls a field: the column that it came from, or else its key."""
        return self.fields[key].names.label or key

    def updated(self, fields: Mapping[Hashable, Field]) -> "Table":
        return replace(self, fields={**self.fields, **fields})

    def extended(self, fields: Iterable[tuple[Hashable, Field]]) -> "Table":
        """Add fields by key, or after the others with those keys as labels where these are free."""
        if self.is_keyed:
            return self.updated({key: field.named(label=None) for key, field in fields})
        table = self
        for label, field in fields:
            is_free = isinstance(label, str) and label not in map(table.label, table.fields)
            labelled = field.named(label=label if is_free else None)
            table = table.updated({len(table.fields): labelled})
        return table

    @property
    def key_for_classes(self) -> Hashable:
        """The key of the one field whose codes `classes` can mean, or else `NO_KEY`."""
        integer_keys = [
            key
            for key, field in self.fields.items()
            if field.holds_codes and not field.names.is_source
        ]
        candidates = [key for key in self.class_keys if key in integer_keys] or integer_keys
        return candidates[0] if len(candidates) == 1 else NO_KEY

    def with_classes(self, classes: list | None) -> "Table":
        """Name the codes of that field. What was stored for no one field stays beside them all."""
        key = self.key_for_classes
        if key is NO_KEY:
            return replace(self, stray_classes=classes)
        named = self.fields[key].named(categories=classes)
        return replace(self.updated({key: named}), stray_classes=None)

    def as_view(self) -> "Table":
        """Return the table through which nothing of this one can be changed."""
        fields = {
            key: replace(field, names=field.names.copy(), is_view=True)
            for key, field in self.fields.items()
        }
        row_names = None if self.row_names is None else replace(self.row_names, is_view=True)
        return Table(fields, self.is_keyed, row_names, copy.copy(self.stray_classes))

    def check_row_order(self, values: object, what: str) -> None:
        """Raise if a pandas object has the names of the rows, but in another order."""
        if self.row_names is not None and hasattr(values, "iloc"):
            check_order(values, RowNames(self.row_names), what, "row")

    def row_positions(self, rows: Any) -> np.ndarray:
        """Return the checked numbers of the rows that a user chooses."""
        self.check_row_order(rows, "rows")
        return as_positions(rows, len(self))

    def choose_rows(self, rows: Any) -> np.ndarray:
        """Return a new array of the numbers of one row or several, which may be given by name."""
        if isinstance(rows, str) or is_scalar(rows):
            rows = [rows]
        if not are_names(rows):
            return self.row_positions(rows).copy()
        if self.row_names is None:
            raise ValueError("the rows have no names; set row_names, or choose them by number")
        return numbers_of_rows(list(rows), RowNames(self.row_names))

    def select_rows(self, rows: np.ndarray) -> "Table":
        """Return the table that shows checked `rows` of this one."""
        fields = list(self.fields.values())
        if self.row_names is None:
            selected, row_names = select_rows(fields, rows), None
        else:
            *selected, row_names = select_rows([*fields, self.row_names], rows)
        by_key = dict(zip(self.fields, selected, strict=True))
        return replace(self, fields=by_key, row_names=row_names)

    def select_fields(self, wanted: Any) -> "Table":
        """Return the table of some fields, each given by its key, its label or its position."""
        keys_by_name: dict[Hashable, Hashable] = {}
        for position, key in enumerate(self.fields):
            keys_by_name[position] = keys_by_name[position - len(self.fields)] = key
        keys_by_name |= {self.label(key): key for key in self.fields}
        wanted = [wanted] if isinstance(wanted, str) or is_scalar(wanted) else list(wanted)
        if unknown := [name for name in wanted if name not in keys_by_name]:
            choices = list(map(self.label, self.fields))
            raise ValueError(f"there is no field {unknown[0]!r}; choose fields from {choices}")
        keys = [keys_by_name[name] for name in wanted]
        if not keys or len(set(keys)) < len(keys):
            raise ValueError(f"fields must name at least one field, and none twice; got {wanted}")
        new_keys = keys if self.is_keyed else range(len(keys))
        fields = {new: self.fields[old] for new, old in zip(new_keys, keys, strict=True)}
        # Classes that fit no one field may have been meant for any of those that go.
        drops_codes = any(self.fields[key].holds_codes for key in self.fields if key not in keys)
        return replace(
            self, fields=fields, stray_classes=None if drops_codes else self.stray_classes
        )

    def select_columns(self, columns: Any) -> "Table":
        """Return the table whose layers show some columns, by name or as `as_positions` takes."""
        names = self.main.names.columns
        if isinstance(columns, str) or is_scalar(columns):
            columns = [columns]
        if are_names(columns):
            columns = _numbers_of_columns(list(columns), names)
        check_order(columns, names, "columns", "column")
        sources = as_positions(columns, self.main.width, "column").copy()
        chosen_names = None if names is None else [names[i] for i in sources.tolist()]
        return self.with_columns(sources, chosen_names)

    def with_columns(self, sources: np.ndarray, names: list[str] | None) -> "Table":
        """Do `Field.with_columns` on all `layers`."""
        self.check_layers_are_named(sources)
        layers = self.layers.items()
        return self.updated({key: field.with_columns(sources, names) for key, field in layers})

    def check_layers_are_named(self, sources: np.ndarray) -> None:
        """Raise if the main field is to show other columns, which another may or may not share."""
        width = self.main.width
        for key, field in self.fields.items():
            is_unnamed = field.is_sparse and field.names.columns is None and key != self.main_key
            is_ambiguous = is_unnamed and field.width == width
            if is_ambiguous and not np.array_equal(sources, np.arange(width)):
                raise ValueError(
                    f"field {key!r} is as wide as field {self.main_key!r} but has no column names, "
                    "so it is unknown whether their columns go together. Give it as a dataset: "
                    "layer = SparseDataset(matrix), with layer.column_names set to the same names "
                    "if they do, and to others if not"
                )

    def batches(
        self, rows: np.ndarray, size: int, batch_format: BatchFormat, *, pinned: bool = False
    ) -> Iterator[tuple | list | dict]:
        """Return checked `rows` in batches of `size`. No rows make one empty batch."""
        streams = [
            field.batches(rows, size, batch_format, pinned=pinned) for field in self.fields.values()
        ]
        tuples = zip(*streams, strict=True)
        if self.gives_lists:
            return map(list, tuples)
        return map(self.record, tuples) if self.is_keyed else tuples

    def read(self, rows: np.ndarray, batch_format: BatchFormat) -> tuple | list | dict:
        """Return checked `rows` as one batch, for a caller that did not know them ahead."""
        self._prefetch(rows)
        return next(self.batches(rows, len(rows), batch_format))

    def samples(self, rows: np.ndarray) -> list[Sample]:
        """Return each of checked `rows` as a sample, in which a sparse row is a COO vector."""
        self._prefetch(rows)
        listed = frozenset(key for key, field in self.fields.items() if field.is_list)
        samples = list[Sample]()
        for values in zip(*[_elements(field, rows) for field in self.fields.values()], strict=True):
            sample = DictSample(self.record(values)) if self.is_keyed else TupleSample(values)
            sample.listed = listed
            samples.append(sample)
        return samples

    def extents(self, rows: np.ndarray) -> np.ndarray:
        """Return the address ranges in mapped files that hold checked `rows`."""
        mapped = [field for field in self.fields.values() if field.is_mapped]
        return np.concatenate([field.extents(rows) for field in mapped])

    def _prefetch(self, rows: np.ndarray) -> None:
        """Prefetch what mapped files hold of rows that are about to be read."""
        if self.is_mapped:
            readahead.prefetch_if_needed(self.extents, rows)

    def record(self, values: Iterable[Any]) -> tuple | dict:
        """Return one value for each field, as a tuple or a dict."""
        return dict(zip(self.fields, values, strict=True)) if self.is_keyed else tuple(values)


def _numbers_of_columns(wanted: list[str], names: list[str] | None) -> np.ndarray:
    numbers = numbers_of(wanted, names)
    if unknown := [wanted[i] for i in np.flatnonzero(numbers < 0)]:
        raise ValueError(
            f"{len(unknown)} of the columns are unknown, such as {unknown[0]!r}; choose from "
            f"column_names, which begins {(names or [])[:3]}, or use reindex"
        )
    return numbers


def _elements(field: Field, rows: np.ndarray) -> Iterable[Any]:
    """Return each row of a field without the axis of a batch."""
    if not len(rows):
        return ()
    batches = field.batches(rows, 1, BatchFormat("vectors"))
    return batches if field.is_sparse else (batch[0] for batch in batches)
