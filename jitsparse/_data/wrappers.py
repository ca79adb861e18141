"""Seeing through torch's `Subset` and `ConcatDataset`, so that their batches are read in bulk."""

import inspect
import itertools
import warnings
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from jitsparse._compat.call_stack import Fetcher, callers_of
from jitsparse._data import joining
from jitsparse._data.samples import Row, Selection, collates_rows
from jitsparse._data.table import Table
from jitsparse._ops.rows import Request
from jitsparse._runtime.arguments import as_position, as_positions, is_scalar
from jitsparse._runtime.tracing import uncompiled


class TableDataset(Dataset):
    """A dataset that shows a table, and hands torch's fetcher whole batches."""

    _table: Table

    def __init__(self, table: Table) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: Any) -> Any:
        return _item(self, index, inspect.currentframe().f_back)  # type: ignore[union-attr]

    def __getitems__(self, rows: Any) -> list:
        """Return the samples of a batch, which the collate function then gathers in one go."""
        rows = as_positions(rows, len(self._table))
        if type(self).__getitem__ is not TableDataset.__getitem__:
            return [self[row] for row in rows.tolist()]
        return Selection(self._table, rows)


def table_behind(dataset: TableDataset) -> Table:
    return dataset._table


def table_of_samples(dataset: TableDataset) -> Table:
    """Return the table behind a dataset, unless the dataset's samples are not that table's."""
    if not reads_like(dataset, TableDataset):
        raise TypeError(
            f"{type(dataset).__name__} makes its own samples, which a view would not give. Make "
            "the view first and wrap that, or use torch's Subset and ConcatDataset"
        )
    return dataset._table


def resolve(dataset: Any) -> Table | None:
    """Return the table behind a dataset, or None if any of the user's code makes its samples."""
    if reads_like(dataset, TableDataset):
        return dataset._table
    if reads_like(dataset, Subset) and (inner := resolve(dataset.dataset)) is not None:
        rows = inner.row_positions(dataset.indices)
        if len(rows) != len(dataset):
            raise TypeError("a Subset's indices must be row numbers; got a boolean mask")
        return inner.select_rows(rows.copy())  # they were checked, so the user must not change them
    if reads_like(dataset, ConcatDataset):
        tables = [table for table in map(resolve, dataset.datasets) if table is not None]
        return joining.join(tables, None) if len(tables) == len(dataset.datasets) else None
    return None


def reads_like(dataset: object, base: type) -> bool:
    """Tell whether a dataset is of a class, and makes its samples as that class does."""
    return isinstance(dataset, base) and all(
        getattr(type(dataset), name, None) is getattr(base, name, None)
        for name in ("__getitem__", "__getitems__")
    )


@uncompiled
def _item(dataset: TableDataset, index: Any, caller: FrameType | None) -> Any:
    table = dataset._table
    if not is_scalar(index):
        return table.read(table.row_positions(index), Request())
    row, (concatenation, fetcher) = as_position(index, len(table)), callers_of(caller)
    if concatenation is not None:
        members = vars(concatenation).get("_jitsparse") or _Members(concatenation)
        if fetcher is None or not members.line_up(concatenation, fetcher):
            members.warn_if_unlike()
        elif members.joined is not None:
            table, row = members.joined, members.firsts[id(dataset)] + row
            if members.are_gathered:
                return Row(table, row)
    return table.samples(np.array([row]))[0]


class _Members:
    """What is known of the members of a ConcatDataset. It lives on that, and is not pickled."""

    def __init__(self, concatenation: ConcatDataset) -> None:
        vars(concatenation)["_jitsparse"] = self
        self.tables = {
            id(m): m._table for m in _leaves(concatenation) if isinstance(m, TableDataset)
        }
        self.joined: Table | None = None
        self.firsts: dict[int, int] = {}  # by a member's id, its first row in `joined`
        self.are_plain = self.are_gathered = self.are_compared = False
        self.fetcher: weakref.ref | None = None

    def __reduce__(self) -> tuple:
        return type(None), ()

    def line_up(self, concatenation: ConcatDataset, fetcher: Fetcher) -> bool:
        """Join the members as they stand when a pass begins. Tell whether that can be tried."""
        if self.fetcher != fetcher.identity:
            self.are_plain = _is_plain(concatenation)
            tables = {id(m): m._table for m in _leaves(concatenation) if self.are_plain}
            if self.are_plain and not (self.firsts and tables == self.tables):
                self.joined, self.tables = _join_if_alike(list(tables.values())), tables
                starts = itertools.accumulate(map(len, tables.values()), initial=0)
                self.firsts = dict(zip(tables, starts, strict=False))
            in_batches = fetcher.collate is not None and collates_rows(fetcher.collate)
            self.are_gathered = in_batches and _is_plain(fetcher.dataset, concatenation)
            self.fetcher = fetcher.identity
        return self.are_plain

    def warn_if_unlike(self) -> None:
        if not self.are_compared:
            self.are_compared = True
            first, *others = map(_names_of, self.tables.values())
            if any(names != first for names in others):
                warnings.warn(
                    "the members of a ConcatDataset differ in their column names or classes, and "
                    "read in this way they are not lined up; use jitsparse.concat",
                    stacklevel=2,
                )


def _names_of(table: Table) -> list[tuple]:
    return [(field.names.columns, field.names.categories) for field in table.fields.values()]


def _join_if_alike(tables: list[Table]) -> Table | None:
    """Return the join, or None for unlike members, whose batches may each come from just one."""
    try:
        return joining.join(tables, None)
    except (TypeError, ValueError) as error:
        if any(any(names) for table in tables for names in _names_of(table)):
            warnings.warn(f"the members of a ConcatDataset are not lined up: {error}", stacklevel=2)
        return None


def _leaves(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, Subset | ConcatDataset):
        for member in dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset.dataset]:
            yield from _leaves(member)
    else:
        yield dataset


def _is_plain(dataset: Any, known: Any = None) -> bool:
    """Tell whether all samples come from tables through torch's wrappers, or all from `known`."""
    if reads_like(dataset, Subset):
        return _is_plain(dataset.dataset, known)
    if known is not None:
        return dataset is known
    if reads_like(dataset, ConcatDataset):
        return all(map(_is_plain, dataset.datasets))
    return reads_like(dataset, TableDataset)
