"""Lining a table up with the columns and categories that a model was trained on."""

import warnings
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from jitsparse._data.column_data import MEASURED
from jitsparse._data.naming import checked_names, numbers_of
from jitsparse._data.table import Table


def with_columns(table: Table, columns: Iterable[str]) -> Table:
    """Return the table with exactly these column names."""
    wanted = checked_names(columns, None, "column")
    known = table.main.names.columns
    if wanted == known:
        return table
    sources = numbers_of(wanted, known)
    if lacking := [wanted[i] for i in np.flatnonzero(sources < 0)]:
        warnings.warn(
            f"the dataset lacks {len(lacking)} of the {len(wanted)} columns, such as "
            f"{lacking[0]!r}; they are zero",
            stacklevel=3,
        )
    return table.with_columns(sources, wanted)


def with_categories(table: Table, categories: Mapping[Hashable, Iterable]) -> Table:
    """Return the table whose codes follow these categories. It need not have all their fields."""
    if not isinstance(categories, Mapping):
        raise TypeError(
            "categories must be a dict from a field's name to its categories, like "
            f"dataset.categories; got {type(categories).__name__}"
        )
    keys = {table.label(key): key for key in table.fields}
    absent = [label for label in categories if label not in keys]
    unmentioned = [
        table.label(key) for key in table.class_keys if table.label(key) not in categories
    ]
    if absent and unmentioned:
        raise ValueError(
            f"the dataset has no field {absent[0]!r}, and categories does not mention "
            f"{unmentioned}, whose codes would stay as they are. Use the dataset's own keys"
        )
    for label in categories:
        if label in keys:
            table = _recoded(table, keys[label], list(categories[label]))
    return table


def _recoded(table: Table, key: Hashable, wanted: list) -> Table:
    field = table.fields[key].as_coded()
    label = table.label(key)
    categories = field.names.categories
    new_codes = {category: code for code, category in enumerate(wanted)}
    if categories is None:
        raise ValueError(f"field {label!r} has no categories to go by; set dataset.categories")
    if len(new_codes) < len(wanted):
        raise ValueError(f"the categories for {label!r} must be distinct")
    if unknown := [category for category in categories if category not in new_codes]:
        warnings.warn(
            f"{len(unknown)} of the {len(categories)} categories of {label!r} are unknown, such as "
            f"{unknown[0]!r}; their rows get the code -1",
            stacklevel=4,
        )
    if masks := table.measured_by(key):
        no_columns = np.zeros(table.main.width, bool)
        measured = np.stack([masks.get(category, no_columns) for category in wanted], 1)
        data = (table.main.names.column_data or {}) | {MEASURED: measured}
        table = table.with_layers_named(column_data=data)
    codes = np.array([new_codes.get(category, -1) for category in categories], np.int64)
    return table.updated({key: field.recoded(codes, wanted)})
