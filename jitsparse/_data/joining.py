"""Joining tables: lining columns up by name, and merging categories by name."""

import collections
import itertools
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from jitsparse._csr.convert import indicator
from jitsparse._data import column_data, matching, provenance
from jitsparse._data.field import Field, concatenate
from jitsparse._data.naming import are_row_numbers, numbers_of
from jitsparse._data.table import Table
from jitsparse._runtime.dtypes import common_dtype, lossless_dtype

Join = Literal["exact", "inner", "outer"]
JOINS = get_args(Join)


def check_options(how: object, source: object) -> None:
    if how not in JOINS:
        raise ValueError(f"join must be 'exact', 'inner' or 'outer'; got {how!r}")
    if source is not None and not (isinstance(source, str) and source):
        raise TypeError(f"source must be the name of a new field; got {source!r}")


def join(
    tables: Sequence[Table],
    how: Join | None,
    *,
    titles: Sequence[str] | None = None,
    source: str | None = None,
    source_names: Sequence[Hashable] = (),
) -> Table:
    """Return the table of the rows of all `tables`. Errors refer to them by their `titles`.

    A `how` of None stands for torch's `ConcatDataset`, which is an exact join that promotes types
    as torch does. `source_names` are the categories of a `source` field.
    """
    titles = titles or [f"dataset {i}" for i in range(len(tables))]
    stripped = [provenance.set_aside(table, source) for table in tables]
    alike = matching.with_same_fields(stripped, how, titles)
    joined = _Joiner(alike, how, titles).table()
    return provenance.recorded(joined, tables, source, source_names)


@dataclass
class _Joiner:
    """Joins tables that have the same keys. Its methods take the field of one key from each."""

    tables: Sequence[Table]
    how: Join | None
    titles: Sequence[str]

    def table(self) -> Table:
        promote = common_dtype if self.how is None else lossless_dtype
        shared_rows: dict[tuple, np.ndarray] = {}
        joined = {}
        for key in self.tables[0].fields:
            fields = self.fitted(key, [table.fields[key] for table in self.tables])
            names = [field.names for field in fields]
            joined[key] = concatenate(self.recoded(key, fields), promote, shared_rows).named(
                label=next((each.label for each in names if each.label), None),
                is_source=any(each.is_source for each in names),
                open_ended=all(each.open_ended for each in names),
                is_ordered=_share_an_order(fields),
            )
        row_names = None
        name_fields = [table.row_names for table in self.tables if table.row_names is not None]
        if len(name_fields) == len(self.tables):
            row_names = concatenate(name_fields, promote, shared_rows)
        return Table(joined, self.tables[0].is_keyed, row_names, self.stray_classes())

    def fitted(self, key: Hashable, fields: list[Field]) -> list[Field]:
        """Return fields whose rows are all of one shape, or raise."""
        fields = _widened(fields)
        if all(field.is_sparse for field in fields):
            fields = self.lined_up(key, fields)
        elif len({tuple(field.names.columns) for field in fields if field.names.columns}) > 1:
            raise ValueError(
                f"the dense field {key!r} has other column names in each dataset; give it the "
                "same columns in all, or leave it out with select"
            )
        for field, title in zip(fields, self.titles, strict=True):
            if field.reader.schema != fields[0].reader.schema:
                raise ValueError(
                    f"cannot join {title}: concatenated datasets need the same fields, but field "
                    f"{key!r} is {field.reader.schema}, where it is {fields[0].reader.schema} in "
                    f"{self.titles[0]}"
                )
        return fields

    def lined_up(self, key: Hashable, fields: list[Field]) -> list[Field]:
        """Return sparse fields with their columns in one order."""
        all_lists = [field.names.columns for field in fields]
        name_lists = [names for names in all_lists if names is not None]
        is_main = key == self.tables[0].main_key
        needs_names = bool(name_lists) or (is_main and self.how in ("inner", "outer"))
        if needs_names and None in all_lists:
            raise ValueError(
                f"cannot join {self.titles[all_lists.index(None)]}: field {key!r} has no column "
                "names to line it up by. Set its column_names, or to join by position, set those "
                "of all datasets to None and use join='exact'"
            )
        self.check_numbered_columns(fields)
        if all(names == name_lists[0] for names in name_lists):
            return self.by_position(fields, name_lists[0] if name_lists else None)
        self.check_names(name_lists)
        columns = self.joined_columns(name_lists)
        renumberings: dict[tuple, np.ndarray] = {}  # datasets that are named alike share one
        sources = []
        for own_names, table in zip(map(tuple, name_lists), self.tables, strict=True):
            if own_names not in renumberings:
                renumberings[own_names] = numbers_of(columns, own_names)
            if is_main:
                table.check_layers_are_named(renumberings[own_names])
            sources.append(renumberings[own_names])
        return _with_columns(fields, sources, columns)

    def check_numbered_columns(self, fields: list[Field]) -> None:
        """Raise if columns are named 0, 1, 2 and so on, and their data tells that they differ.

        An AnnData numbers its columns so if their real names were left in a column of `var`.
        """
        first: dict[str, list] = {}
        for field, title in zip(fields, self.titles, strict=True):
            if not are_row_numbers(field.names.columns or []):
                continue
            possible = column_data.possible_names(field.names.column_data)
            first = first or possible
            if possible and not any(names in first.values() for names in possible.values()):
                raise ValueError(
                    f"cannot join {title}: its columns are only numbered, and column_data"
                    f"[{next(iter(possible))!r}] shows that they are not those of the others. "
                    "Make that its column_names, or the index of its var"
                )

    def by_position(self, fields: list[Field], columns: list[str] | None) -> list[Field]:
        """Return sparse fields as they are, which all have the names `columns`, or none."""
        first, *others = fields
        for field, title in zip(fields, self.titles, strict=True):
            if field.width != first.width:
                raise ValueError(
                    f"cannot join {title}: it has {field.width} columns, but an earlier file has "
                    f"{first.width}. Without names to line them up, all need the same fields"
                )
        data = None
        if any(field.names.column_data for field in fields):  # without it, they can be very wide
            data = _merged_column_data(fields, [np.arange(first.width)] * len(fields))
        return [first.named(columns=columns, column_data=data), *others]

    def check_names(self, name_lists: list[list[str]]) -> None:
        """Raise unless the datasets' lists of columns, which differ, can be lined up."""
        first = set(name_lists[0])
        for names, title in zip(name_lists, self.titles, strict=True):
            if len(set(names)) < len(names):
                ((repeated, _),) = collections.Counter(names).most_common(1)
                problem = (
                    f"the column name {repeated!r} repeats, so they cannot be lined up. Make them "
                    "unique, as var_names_make_unique does"
                )
            elif self.how in ("exact", None) and set(names) != first:
                unshared = min(first.symmetric_difference(names))
                problem = (
                    f"only one of it and {self.titles[0]} has the column {unshared!r}. Use "
                    "jitsparse's concat or convert with join='inner' to keep the columns that all "
                    "have, or with join='outer' for every one"
                )
            else:
                continue
            raise ValueError(f"cannot join {title}: {problem}")

    def joined_columns(self, name_lists: list[list[str]]) -> list[str]:
        """Return the columns of a join of lists that differ, in the order of `anndata.concat`."""
        if self.how == "outer":
            self.warn_if_disjoint(name_lists)
            return sorted(set().union(*name_lists))
        shared = set(name_lists[0]).intersection(*name_lists)
        if not shared:
            raise ValueError(
                f"no column is in all of {', '.join(self.titles)}; are they named alike?"
            )
        return [name for name in name_lists[0] if name in shared]

    def warn_if_disjoint(self, name_lists: list[list[str]]) -> None:
        """Warn if a dataset of an outer join shares no column with the first."""
        first = set(name_lists[0])
        for names, title in zip(name_lists, self.titles, strict=True):
            if first and names and first.isdisjoint(names):
                warnings.warn(
                    f"{title} shares no column with {self.titles[0]}: they have names like "
                    f"{names[0]!r} and {name_lists[0][0]!r}. Are they named alike?",
                    stacklevel=2,
                )
                return

    def recoded(self, key: Hashable, fields: list[Field]) -> list[Field]:
        """Return fields that share their codes, which are numbered in order of appearance."""
        if all(field.names.categories == fields[0].names.categories for field in fields):
            return fields
        fields = [field.as_coded() for field in fields]
        is_named = [field.names.categories is not None for field in fields]
        if not all(is_named):
            raise ValueError(
                f"{self.titles[is_named.index(False)]} has numeric labels in field {key!r}, where "
                f"{self.titles[is_named.index(True)]} has named classes; set its classes, or load "
                "the same labels from both"
            )

        category_lists = [field.names.categories or [] for field in fields]
        categories = list(dict.fromkeys(itertools.chain.from_iterable(category_lists)))
        codes = {category: code for code, category in enumerate(categories)}
        recoded = []
        for field, old_categories in zip(fields, category_lists, strict=True):
            new_codes = np.array([codes[category] for category in old_categories], np.int64)
            recoded.append(field.recoded(new_codes, categories))
        return recoded

    def stray_classes(self) -> list | None:
        for table, title in zip(self.tables, self.titles, strict=True):
            if table.stray_classes != self.tables[0].stray_classes:
                raise ValueError(
                    f"the classes of {title} differ from those of {self.titles[0]}; say which "
                    "field they name, by setting categories"
                )
        return self.tables[0].stray_classes


def _share_an_order(fields: list[Field]) -> bool:
    """Tell whether all fields that have categories list the same ones, and as ordered."""
    coded = [field.names for field in fields if field.names.categories]
    if not coded:
        return False
    return all(names.is_ordered and names.categories == coded[0].categories for names in coded)


def _with_columns(
    fields: list[Field], sources: list[np.ndarray], columns: list[str]
) -> list[Field]:
    """Give each field the `columns`. The first gets their data too, as the join takes its names."""
    first, *others = (
        field.named(column_data=None).with_columns(field_sources, columns)
        for field, field_sources in zip(fields, sources, strict=True)
    )
    return [first.named(column_data=_merged_column_data(fields, sources)), *others]


def _merged_column_data(
    fields: list[Field], sources: list[np.ndarray]
) -> column_data.ColumnData | None:
    data = [field.names.column_data for field in fields]
    return column_data.merge(list(zip(data, sources, strict=True)))


def _widened(fields: list[Field]) -> list[Field]:
    """Give fields whose files did not state their width the largest, as matrices if any is one."""
    is_open_ended = any(field.names.open_ended for field in fields)
    if not (is_open_ended and any(field.is_sparse for field in fields)):
        return fields
    fields = [
        _as_indicator(field) if field.names.open_ended and field.is_dense else field
        for field in fields
    ]
    width = max(field.width for field in fields if field.is_sparse)
    return [
        replace(field, reader=field.sparse_reader.widened(width))
        if field.names.open_ended
        else field
        for field in fields
    ]


def _as_indicator(field: Field) -> Field:
    """Turn one label a row into a matrix with a 1 in that column."""
    return Field.of(indicator(np.arange(len(field) + 1), field.read().numpy()), field.names)
