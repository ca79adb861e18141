"""Joining tables: lining columns up by name, and merging categories by name."""

import collections
import contextlib
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from jitsparse._csr import arrays_of
from jitsparse._csr.convert import indicator
from jitsparse._data.fields import DenseField, Field, SparseField, join_fields, unselected
from jitsparse._data.names import JoinedNames, Names
from jitsparse._data.table import Table
from jitsparse._ops.rows import Request
from jitsparse._runtime.interop import common_dtype, lossless_dtype

JOINS = ("exact", "inner", "outer")


def check_join(how: object) -> None:
    if how not in JOINS:
        raise ValueError(f"join must be 'exact', 'inner' or 'outer'; got {how!r}")


def join(tables: Sequence[Table], how: str | None, titles: Sequence[str] | None = None) -> Table:
    """Return the table of the rows of all `tables`. Errors refer to them by their `titles`.

    A `how` of None stands for torch's `ConcatDataset`, which promotes types as torch does, and can
    only warn of columns that cannot be lined up.
    """
    titles = titles or [f"dataset {i}" for i in range(len(tables))]
    first, groups, columns = tables[0], {}, None
    main = first.main_key
    if all(main in table.keys_or_positions and _is_sparse(table.field(main)) for table in tables):
        group = _widened([table.field(main) for table in tables], tables, main)
        groups[main], columns = _lined_up(
            group, [t.names.columns if t.main_key == main else None for t in tables], how, titles
        )
    for table, title in zip(tables, titles, strict=True):
        with _blaming(title):
            _check_keys(first, table)
    fields, categories, composites = [], {}, dict[tuple, np.ndarray]()
    for key in first.keys_or_positions:
        group = groups.get(key) or _widened([table.field(key) for table in tables], tables, key)
        for field, title in zip(group, titles, strict=True):
            if field.schema != group[0].schema:
                raise ValueError(
                    f"cannot join {title}: concatenated datasets need the same fields, but field "
                    f"{key!r} is {field.schema}, where it is {group[0].schema} in {titles[0]}"
                )
        known = [table.names.categories.get(key) for table in tables]
        if any(names is not None for names in known):
            group, categories[key] = _merged(group, known, how, titles)
        fields.append(join_fields(group, lossless_dtype if how else common_dtype, composites))
    rows: list[Any] = [table.names.rows for table in tables]
    names = Names(
        None if any(part is None for part in rows) else JoinedNames(rows),
        columns,
        {key: name for table in reversed(tables) for key, name in table.names.labels.items()},
        {key: names for key, names in categories.items() if names is not None},
        _common_classes(tables, how, titles),
        frozenset.intersection(*(table.names.open_ended for table in tables)),
    )
    return Table(tuple(fields), first.keys, names)


@contextlib.contextmanager
def _blaming(title: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot join {title}: {error}") from None


def _object(problem: str, how: str | None) -> None:
    """Raise, or for a `ConcatDataset` warn that it goes on as torch would."""
    if how is not None:
        raise ValueError(problem)
    warnings.warn(f"ConcatDataset joins by position, though {problem}", stacklevel=2)


def _check_keys(first: Table, table: Table) -> None:
    def describe(table: Table) -> str:
        labels = [table.names.labels.get(key, key) for key in table.keys_or_positions]
        if table.keys is not None:
            return f"the fields {labels}"
        return f"the labels {labels[1:]}" if labels[1:] else "no labels"

    places = {name: key for key, name in first.names.labels.items()}
    moved = any(places.get(name, key) != key for key, name in table.names.labels.items())
    if moved or set(first.keys_or_positions) != set(table.keys_or_positions):
        raise ValueError(
            f"it has {describe(table)}, but the first has {describe(first)}. All need the same "
            "fields, so load the same labels from each, in the same order"
        )


def _widened(group: list[Field], tables: Sequence[Table], key: Hashable) -> list[Field]:
    """Give fields whose files did not state their width the largest, as matrices if any is one."""
    is_open = [key in table.names.open_ended for table in tables]
    if not (any(is_open) and any(map(_is_sparse, group))):
        return group
    group = [_as_indicator(f) if o else f for f, o in zip(group, is_open, strict=True)]
    width = max(field.width for field in group)
    return [f.widened(width) if o else f for f, o in zip(group, is_open, strict=True)]


def _is_sparse(field: Field) -> bool:
    return isinstance(unselected(field), SparseField)


def _as_indicator(field: Field) -> Field:
    if not isinstance(unselected(field), DenseField):
        return field
    labels = next(field.batches(np.arange(len(field)), len(field), Request(), False)).numpy()
    return SparseField([arrays_of(indicator(np.arange(len(labels) + 1), labels))])


def _lined_up(
    group: list[Field], names: list[Any], how: str | None, titles: Sequence[str]
) -> tuple[list[Field], Sequence[str] | None]:
    """Return the fields with their columns in one order, and the names of those."""
    named = [i for i, own in enumerate(names) if own is not None]
    if how in ("inner", "outer") and len(named) < len(names):
        raise ValueError(
            f"cannot join {titles[names.index(None)]}: join={how!r} needs the names of columns; "
            "set column_names, or use join='exact'"
        )
    if all(names[i] == names[named[0]] for i in named):
        for field, title in zip(group, titles, strict=True):
            if field.width != group[0].width:
                raise ValueError(
                    f"cannot join {title}: it has {field.width} columns, but an earlier file has "
                    f"{group[0].width}. Without names to line them up, all need the same fields"
                )
        return group, names[named[0]] if named else None
    try:
        columns = _joined_columns(names, how or "exact", titles)
    except ValueError as error:
        if len({field.width for field in group}) > 1:
            raise
        _object(str(error), how)
        return group, None
    if how is None:
        warnings.warn(
            "the members of a ConcatDataset have their columns in different orders. Loaders line "
            "them up by name, but indexing it does not; use jitsparse.concat",
            stacklevel=2,
        )
    maps: dict[tuple, np.ndarray] = {}  # members that are named alike share one
    for own in map(tuple, names):
        if own not in maps:
            numbers = {name: number for number, name in enumerate(own)}
            maps[own] = np.array([numbers.get(name, -1) for name in columns], np.int64)
    return [f.with_columns(maps[tuple(own)]) for f, own in zip(group, names, strict=True)], columns


def _joined_columns(names: list[Any], how: str, titles: Sequence[str]) -> list[str]:
    """Return the columns of a join of lists that differ, in the order of `anndata.concat`."""
    for own, title in zip(names, titles, strict=True):
        with _blaming(title):
            if own is None:
                raise ValueError("the others' columns differ, so it needs column_names too")
            if len(set(own)) < len(own):
                raise ValueError(
                    f"the column name {collections.Counter(own).most_common(1)[0][0]!r} repeats, "
                    "so they cannot be lined up. Make them unique, as var_names_make_unique does"
                )
            if how == "exact" and (odd := set(own) ^ set(names[0])):
                raise ValueError(
                    f"only one of it and {titles[0]} has the column {min(odd)!r}. Use join='inner' "
                    "to keep the columns that all have, or join='outer' to keep every one"
                )
    if how == "outer":
        return sorted(set().union(*names))
    shared = set(names[0]).intersection(*names)
    if not shared:
        raise ValueError(
            f"no column is in all of {', '.join(titles)}; check that they name columns alike"
        )
    return [name for name in names[0] if name in shared]


def _merged(
    group: list[Field], known: list[Any], how: str | None, titles: Sequence[str]
) -> tuple[list[Field], list | None]:
    """Return label fields that share their codes, and their names in order of appearance."""
    if any(names is None for names in known):
        named = next(title for title, names in zip(titles, known, strict=True) if names is not None)
        problem = f"{titles[known.index(None)]} has numeric labels where {named} has named classes"
        _object(f"{problem}; set its classes, or load the same labels from both", how)
        return group, None
    if all(names == known[0] for names in known):
        return group, known[0]
    codes: dict[Any, int] = {}
    maps = [np.array([codes.setdefault(n, len(codes)) for n in own], np.int64) for own in known]
    return [field.recoded(own) for field, own in zip(group, maps, strict=True)], list(codes)


def _common_classes(tables: Sequence[Table], how: str | None, titles: Sequence[str]) -> list | None:
    for table, title in zip(tables, titles, strict=True):
        if table.names.classes != tables[0].names.classes:
            problem = f"the classes of {title} differ from those of {titles[0]}"
            _object(f"{problem}; say which field they name, by setting categories", how)
            return None
    return tables[0].names.classes
