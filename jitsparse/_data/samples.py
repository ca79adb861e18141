"""What a dataset hands to a collate function."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

if TYPE_CHECKING:
    from jitsparse._data.table import Table


class Sample:
    """Marks one row of a `SparseDataset`, so that `default_collate` passes it to jitsparse."""

    #: The positions or names of the fields that are batched as lists.
    listed: frozenset[Hashable]


class TupleSample(Sample, tuple):
    pass


class DictSample(Sample, dict):
    pass


class Row(NamedTuple):
    """A sample that is yet to be read, on its way to a collate function that can do so."""

    table: "Table"
    number: int


#: The classes of collate function that read a batch of `Row`s in one go, as `default_collate` does.
ROW_COLLATORS: set[type] = set()


def collates_rows(collate: Callable) -> bool:
    return collate is default_collate or type(collate) in ROW_COLLATORS


class Selection(list):
    """The samples of one batch: a list that fills itself when it is first used.

    Until then `rows` is not None, and jitsparse's collation reads them from `table` in one go.
    `default_collate` asks for the first sample to learn its type, so that alone fills nothing.
    """

    def __init__(self, table: "Table", rows: np.ndarray) -> None:
        self.table = table
        self._first: list[Sample] = []
        self.rows: np.ndarray | None = rows

    def __len__(self) -> int:
        return super().__len__() if self.rows is None else len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if self.rows is not None and len(self.rows) > 1 and not self._first and index == 0:
            self._first = self.table.samples(self.rows[:1])
            return self._first[0]
        return list.__getitem__(self._filled(), index)

    def __radd__(self, other: list) -> list:
        return other + self[:]

    def __reduce__(self) -> tuple:
        return list, (self[:],)  # a worker sends the samples, not the dataset

    def _filled(self) -> list:
        if self.rows is not None:
            list.extend(self, self._first + self.table.samples(self.rows[len(self._first) :]))
            self.rows = None
        return self


def _filling(method: Callable) -> Callable:
    """Wrap a method of `list`, so that it fills each `Selection` that it is given."""

    def call(*arguments: Any, **options: Any) -> Any:
        filled = [item._filled() if isinstance(item, Selection) else item for item in arguments]
        return method(*filled, **options)

    return call


_INHERITED = {"__new__", "__getattribute__", "__class_getitem__", "__sizeof__"}
for _name, _method in vars(list).items():
    if callable(_method) and _name not in {*vars(Selection), *_INHERITED}:
        setattr(Selection, _name, _filling(_method))


def keys_of(record: tuple | list | Mapping) -> Iterable[Any]:
    """Return the positions of a sequence or the keys of a mapping."""
    return range(len(record)) if isinstance(record, tuple | list) else record.keys()


def values_of(record: tuple | list | Mapping) -> Iterable[Any]:
    """Return the elements of a sequence or the values of a mapping."""
    return record if isinstance(record, tuple | list) else record.values()


def shaped_like(record: tuple | list | Mapping, values: Iterable[Any]) -> Any:
    """Return `values` as a plain tuple or dict. torch 2.8 makes a list of a tuple that it pins."""
    if isinstance(record, tuple | list):
        return tuple(values)
    return dict(zip(record, values, strict=True))
