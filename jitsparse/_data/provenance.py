"""Recording which dataset of a join each row came from, and which columns each dataset had."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from jitsparse._data import column_data
from jitsparse._data.column_data import MEASURED
from jitsparse._data.field import Field, concatenate
from jitsparse._data.naming import numbers_of
from jitsparse._data.readers.sparse import padded_range
from jitsparse._data.table import NO_KEY, Table
from jitsparse._runtime.dtypes import common_dtype


def set_aside(table: Table, source: str | None) -> Table:
    """Return a dataset without what `recorded` joins: its "measured", and its own `source`."""
    stripped = table
    if _masks_of(table):
        data = dict(table.main.names.column_data or {})
        del data[MEASURED]
        stripped = table.with_layers_named(column_data=data)
    if _kept_source(table, source) is None:
        return stripped
    others = [table.label(key) for key in table.fields if key != _source_key(table)]
    return replace(stripped.select_fields(others), stray_classes=table.stray_classes)


def recorded(
    joined: Table, tables: Sequence[Table], source: str | None, source_names: Sequence[Hashable]
) -> Table:
    """Add a `source` field and "measured", or else carry on those that the `tables` have."""
    if source is not None:
        joined = _with_source(joined, tables, source, source_names)
    key = _source_key(joined)
    if key is NO_KEY or not joined.has_matrix:
        return joined
    if source is None and not any(map(_masks_of, tables)):
        return joined
    main = joined.main

    def masks_and_sources() -> Iterator[tuple[dict, np.ndarray]]:
        """Yield them a dataset at a time, since each is as long as the join is wide."""
        for number, table in enumerate(tables):
            field = table.fields.get(joined.main_key)
            if field is None:
                continue
            if source is None:
                yield _masks_of(table), _sources(field, main)
            else:
                yield (
                    _new_masks(table, source, source_names[number], field.width),
                    _sources(field, main),
                )

    categories = joined.fields[key].names.categories or []
    measured = column_data.measured_in(masks_and_sources(), categories, main.width)
    return joined.with_layers_named(
        column_data=(main.names.column_data or {}) | {MEASURED: measured}
    )


def _source_key(table: Table) -> Hashable:
    return next((key for key, field in table.fields.items() if field.names.is_source), NO_KEY)


def _kept_source(table: Table, source: str | None) -> Field | None:
    """Return a table's own source field, if it has the name that a new join asks for."""
    key = _source_key(table)
    return table.fields[key] if key is not NO_KEY and table.label(key) == source else None


def _masks_of(table: Table) -> dict[Hashable, np.ndarray]:
    """Return the columns that each dataset had, if the table is a join with a source."""
    key = _source_key(table)
    return {} if key is NO_KEY else table.measured_by(key)


def _new_masks(
    table: Table, source: str, source_name: Hashable, width: int
) -> dict[Hashable, np.ndarray]:
    """Return the columns that a table had, by each category that it has in the new `source`."""
    masks = _masks_of(table)
    all_columns = np.ones(width, bool)
    kept = _kept_source(table, source)
    if kept is not None:
        return masks or dict.fromkeys(kept.names.categories or [], all_columns)
    return {source_name: np.any(list(masks.values()), 0) if masks else all_columns}


def _with_source(
    joined: Table, tables: Sequence[Table], source: str, source_names: Sequence[Hashable]
) -> Table:
    """Add the field that tells each row's dataset. A source of another name becomes a label."""
    if source in map(joined.label, joined.fields):
        raise ValueError(f"there is a field {source!r} already; give source another name")
    leading = joined.main if joined.has_matrix else next(iter(joined.fields.values()))
    kept_fields = [_kept_source(table, source) for table in tables]
    category_lists = [
        [source_name] if kept is None else kept.names.categories or []
        for source_name, kept in zip(source_names, kept_fields, strict=True)
    ]
    categories = list(dict.fromkeys(itertools.chain.from_iterable(category_lists)))
    codes = {category: code for code, category in enumerate(categories)}

    runs = []
    for table, kept, old_categories in zip(tables, kept_fields, category_lists, strict=True):
        new_codes = [codes[category] for category in old_categories]
        if kept is None:
            runs.append(Field.constant(new_codes[0], len(table), leading.device))
        else:
            runs.append(kept.recoded(np.array(new_codes, np.int64), categories))
    field = concatenate(runs, common_dtype, {}).named(categories=categories, is_source=True)
    earlier = {key: other.named(is_source=False) for key, other in joined.fields.items()}
    return joined.updated(earlier).extended([(source, field)])


def _sources(own: Field, joined: Field) -> np.ndarray:
    """Return which of a dataset's columns each column of the join shows, or -1."""
    columns = joined.names.columns
    if columns is None or own.names.columns in (None, columns):
        return padded_range(own.width, joined.width)
    return numbers_of(columns, own.names.columns)
