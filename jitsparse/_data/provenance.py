"""Recording which member of a join each row came from, and which columns each member had."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from jitsparse._data import column_data
from jitsparse._data.column_data import MEASURED
from jitsparse._data.field import Field, stack
from jitsparse._data.naming import numbers_of
from jitsparse._data.parts.sparse import padded_range
from jitsparse._data.table import NO_KEY, Table
from jitsparse._runtime.dtypes import common_dtype


def recorded(
    joined: Table, tables: Sequence[Table], source: str | None, members: Sequence[Hashable]
) -> Table:
    """Add a `source` field and "measured", or else carry on those that the `tables` have."""
    if source is not None:
        joined = _with_source(joined, tables, source, members)
    key = _source_key(joined)
    if key is NO_KEY or not joined.has_matrix:
        return joined
    if source is None and not any(map(_masks_of, tables)):
        return joined
    main = joined.main

    def masks_and_sources() -> Iterator[tuple[dict, np.ndarray]]:
        """Yield them a member at a time, since each is as long as the join is wide."""
        for number, table in enumerate(tables):
            field = table.fields.get(joined.main_key)
            if field is None:
                continue
            masks = _masks_of(table)
            if source is not None:
                had = np.any(list(masks.values()), 0) if masks else np.ones(field.width, bool)
                masks = {members[number]: had}
            yield masks, _sources(field, main)

    categories = joined.fields[key].names.categories or []
    measured = column_data.measured_in(masks_and_sources(), categories, main.width)
    return joined.with_layers_named(
        column_data=(main.names.column_data or {}) | {MEASURED: measured}
    )


def _masks_of(table: Table) -> dict[Hashable, np.ndarray]:
    """Return the columns that each member had, if the table is a join with a source."""
    key = _source_key(table)
    return {} if key is NO_KEY else table.measured_by(key)


def without_masks(table: Table) -> Table:
    """Return a table without its "measured", which is not joined as other `column_data` is."""
    if not _masks_of(table):
        return table
    data = dict(table.main.names.column_data or {})
    del data[MEASURED]
    return table.with_layers_named(column_data=data)


def _source_key(table: Table) -> Hashable:
    return next((key for key, field in table.fields.items() if field.names.is_source), NO_KEY)


def _with_source(
    joined: Table, tables: Sequence[Table], source: str, members: Sequence[Hashable]
) -> Table:
    """Add the field that tells each row's member. Any earlier source becomes a plain label."""
    if source in map(joined.label, joined.fields):
        raise ValueError(f"there is a field {source!r} already; give source another name")
    leading = joined.main if joined.has_matrix else next(iter(joined.fields.values()))
    codes = {member: code for code, member in enumerate(dict.fromkeys(members))}
    runs = [
        Field.constant(codes[member], len(table), leading.device)
        for member, table in zip(members, tables, strict=True)
    ]
    field = stack(runs, common_dtype, {}).named(categories=list(codes), is_source=True)
    earlier = {key: other.named(is_source=False) for key, other in joined.fields.items()}
    return joined.updated(earlier).extended([(source, field)])


def _sources(member: Field, joined: Field) -> np.ndarray:
    """Return which of a member's columns each column of the join shows, or -1."""
    columns = joined.names.columns
    if columns is None or member.names.columns in (None, columns):
        return padded_range(member.width, joined.width)
    return numbers_of(columns, member.names.columns)
