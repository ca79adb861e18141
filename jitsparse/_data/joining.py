"""Joining tables: lining columns up by name, and merging categories by name."""

import collections
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitsparse._csr.convert import indicator
from jitsparse._data import column_data, matching, provenance
from jitsparse._data.field import Field, stack
from jitsparse._data.naming import numbers_of
from jitsparse._data.table import Table
from jitsparse._runtime.dtypes import common_dtype, lossless_dtype

JOINS = ("exact", "inner", "outer")


def check_options(how: object, source: object) -> None:
    if how not in JOINS:
        raise ValueError(f"join must be 'exact', 'inner' or 'outer'; got {how!r}")
    if source is not None and not (isinstance(source, str) and source):
        raise TypeError(f"source must be the name of a new field; got {source!r}")


def join(
    tables: Sequence[Table],
    how: str | None,
    titles: Sequence[str] | None = None,
    source: str | None = None,
    members: Sequence[Hashable] = (),
) -> Table:
    """Return the table of the rows of all `tables`. Errors refer to them by their `titles`.

    A `how` of None stands for torch's `ConcatDataset`, which promotes types as torch does, and can
    only warn of columns that cannot be lined up. `members` are the categories of a `source` field.
    """
    titles = titles or [f"dataset {i}" for i in range(len(tables))]
    alike = matching.with_same_fields(list(map(provenance.without_masks, tables)), how, titles)
    joined = _Join(alike, how, titles).table()
    return provenance.recorded(joined, tables, source, members)


@dataclass
class _Join:
    """Its methods take a group: one field of each member."""

    tables: Sequence[Table]
    how: str | None
    titles: Sequence[str]

    def table(self) -> Table:
        tables, shared_rows = self.tables, dict[tuple, np.ndarray]()
        promote, fields = lossless_dtype if self.how else common_dtype, {}
        for key in tables[0].fields:
            group = _widened([table.fields[key] for table in tables])
            if all(field.is_sparse for field in group):
                group = self.lined_up(key, group)
            elif len({tuple(f.names.columns) for f in group if f.names.columns}) > 1:
                self.object(f"the dense field {key!r} has other column names in each dataset")
            for field, title in zip(group, self.titles, strict=True):
                if field.parts.schema != group[0].parts.schema:
                    raise ValueError(
                        f"cannot join {title}: concatenated datasets need the same fields, but "
                        f"field {key!r} is {field.parts.schema}, where it is "
                        f"{group[0].parts.schema} in {self.titles[0]}"
                    )
            fields[key] = stack(self.recoded(key, group), promote, shared_rows).named(
                label=next((field.names.label for field in group if field.names.label), None),
                is_source=any(field.names.is_source for field in group),
                open_ended=all(field.names.open_ended for field in group),
                is_ordered=_share_an_order(group),
            )
        named = [table.row_names for table in tables if table.row_names is not None]
        row_names = stack(named, promote, shared_rows) if len(named) == len(tables) else None
        return Table(fields, tables[0].is_keyed, row_names, self.classes())

    def object(self, problem: str) -> None:
        """Raise, or for a `ConcatDataset` warn that it goes on as torch would."""
        if self.how is not None:
            raise ValueError(problem)
        warnings.warn(f"ConcatDataset joins by position, though {problem}", stacklevel=2)

    def lined_up(self, key: Hashable, group: list[Field]) -> list[Field]:
        """Return sparse fields with their columns in one order."""
        names: list[Any] = [field.names.columns for field in group]
        known = [own for own in names if own is not None]
        is_main = key == self.tables[0].main_key
        if len(known) < len(names) and self.how in ("inner", "outer") and (known or is_main):
            raise ValueError(
                f"cannot join {self.titles[names.index(None)]}: join={self.how!r} needs the names "
                "of columns; set column_names, or use join='exact'"
            )
        if all(own == known[0] for own in known):
            return self.by_position(key, group, known[0] if known else None)
        try:
            columns = self.columns(names)
        except ValueError as error:
            if len({field.width for field in group}) > 1:
                raise
            self.object(str(error))
            return [field.named(columns=None, column_data=None) for field in group]
        if self.how is None and is_main:
            warnings.warn(
                "the members of a ConcatDataset have their columns in different orders. Loaders "
                "line them up by name, but indexing it does not; use jitsparse.concat",
                stacklevel=2,
            )
        maps: dict[tuple, np.ndarray] = {}  # members that are named alike share one
        for own, table in zip(map(tuple, names), self.tables, strict=True):
            if own not in maps:
                maps[own] = numbers_of(columns, own)
                if is_main:
                    table.warn_of_unnamed_twins()
        return _with_columns(group, [maps[tuple(own)] for own in names], columns)

    def by_position(self, key: Hashable, group: list[Field], columns: Any) -> list[Field]:
        for field, title in zip(group, self.titles, strict=True):
            if field.width != group[0].width:
                raise ValueError(
                    f"cannot join {title}: it has {field.width} columns, but an earlier file has "
                    f"{group[0].width}. Without names to line them up, all need the same fields"
                )
            if columns is not None and field.names.columns is None:
                warnings.warn(
                    f"field {key!r} of {title} has no column names, so it is joined by position "
                    "to the others, which have; set its column_names",
                    stacklevel=2,
                )
        is_named = any(field.names.column_data for field in group)  # unnamed ones can be very wide
        sources = [np.arange(group[0].width if is_named else 0)] * len(group)
        return [group[0].named(columns=columns, column_data=_merged(group, sources)), *group[1:]]

    def columns(self, names: list[Any]) -> list[str]:
        """Return the columns of a join of lists that differ, in the order of `anndata.concat`."""
        for own, title in zip(names, self.titles, strict=True):
            problem = None
            if own is None:
                problem = "the others' columns differ, so it needs column_names too"
            elif len(set(own)) < len(own):
                problem = (
                    f"the column name {collections.Counter(own).most_common(1)[0][0]!r} repeats, "
                    "so they cannot be lined up. Make them unique, as var_names_make_unique does"
                )
            elif self.how in ("exact", None) and (odd := set(own) ^ set(names[0])):
                problem = (
                    f"only one of it and {self.titles[0]} has the column {min(odd)!r}. Use "
                    "join='inner' to keep the columns that all have, or join='outer' for every one"
                )
            if problem:
                raise ValueError(f"cannot join {title}: {problem}")
        if self.how == "outer":
            self.warn_of_strangers(names)
            return sorted(set().union(*names))
        if not (shared := set(names[0]).intersection(*names)):
            raise ValueError(
                f"no column is in all of {', '.join(self.titles)}; are they named alike?"
            )
        return [name for name in names[0] if name in shared]

    def warn_of_strangers(self, names: list[list[str]]) -> None:
        """Warn if a member of an outer join shares no column with the first."""
        first = set(names[0])
        for columns, title in zip(names, self.titles, strict=True):
            if first and columns and first.isdisjoint(columns):
                warnings.warn(
                    f"{title} shares no column with {self.titles[0]}: they have names like "
                    f"{columns[0]!r} and {names[0][0]!r}. Are they named alike?",
                    stacklevel=2,
                )
                return

    def recoded(self, key: Hashable, group: list[Field]) -> list[Field]:
        """Return fields that share their codes, which are numbered in order of appearance."""
        if all(field.names.categories == group[0].names.categories for field in group):
            return group
        group = [field.as_coded() for field in group]
        known: list[Any] = [field.names.categories for field in group]
        if any(names is None for names in known):
            named = next(
                t for t, names in zip(self.titles, known, strict=True) if names is not None
            )
            self.object(
                f"{self.titles[known.index(None)]} has numeric labels in field {key!r}, where "
                f"{named} has named classes; set its classes, or load the same labels from both"
            )
            return [field.named(categories=None) for field in group]
        codes: dict[Any, int] = {}
        maps = [np.array([codes.setdefault(n, len(codes)) for n in own], np.int64) for own in known]
        categories = list(codes)
        return [field.recoded(own, categories) for field, own in zip(group, maps, strict=True)]

    def classes(self) -> list | None:
        for table, title in zip(self.tables, self.titles, strict=True):
            if table.classes != self.tables[0].classes:
                problem = f"the classes of {title} differ from those of {self.titles[0]}"
                self.object(f"{problem}; say which field they name, by setting categories")
                return None
        return self.tables[0].classes


def _share_an_order(group: list[Field]) -> bool:
    """Tell whether all fields that have categories list the same ones, and as ordered."""
    coded = [field.names for field in group if field.names.categories]
    if not coded:
        return False
    return all(names.is_ordered and names.categories == coded[0].categories for names in coded)


def _with_columns(group: list[Field], sources: list[np.ndarray], columns: list[str]) -> list[Field]:
    first, *others = (
        field.named(column_data=None).with_columns(own, columns)
        for field, own in zip(group, sources, strict=True)
    )
    return [first.named(column_data=_merged(group, sources)), *others]


def _merged(group: list[Field], sources: list[np.ndarray]) -> column_data.ColumnData | None:
    return column_data.merge(
        [(f.names.column_data, s) for f, s in zip(group, sources, strict=True)]
    )


def _widened(group: list[Field]) -> list[Field]:
    """Give fields whose files did not state their width the largest, as matrices if any is one."""
    if not (any(f.names.open_ended for f in group) and any(f.is_sparse for f in group)):
        return group
    group = [_as_indicator(f) if f.names.open_ended and f.is_dense else f for f in group]
    width = max(field.width for field in group if field.is_sparse)
    return [replace(f, parts=f.parts.widened(width)) if f.names.open_ended else f for f in group]


def _as_indicator(field: Field) -> Field:
    return Field.of(indicator(np.arange(len(field) + 1), field.read().numpy()), field.names)
