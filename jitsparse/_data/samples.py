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


class TableRows(NamedTuple):
    """The rows of one batch, for a collate function that can read them from their table."""

    table: "Table"
    rows: np.ndarray


#: Besides `default_collate`, the classes of the collate functions that take `TableRows`.
TABLE_COLLATORS: set[type] = set()


def for_collation(table: "Table", rows: np.ndarray, collate: Callable | None) -> list:
    """Return what a dataset hands to `collate`: its samples, unless one gather can replace them."""
    if collate is default_collate or type(collate) in TABLE_COLLATORS:
        return [TableRows(table, rows)]
    return table.samples(rows)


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
