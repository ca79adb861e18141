"""Holding once the column names and `column_data` that the datasets of a join have in common."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from jitsparse._data.column_data import MEASURED, is_missing
from jitsparse._data.field import Field
from jitsparse._data.naming import are_row_numbers
from jitsparse._data.table import Table


class _Known(NamedTuple):
    """What earlier datasets with the same columns have brought."""

    columns: list[str]
    column_data: dict[str, np.ndarray]


class SharedNames:
    """Takes the datasets of one join in order, and returns tables that join to the same result."""

    def __init__(self) -> None:
        self._known: dict[tuple[Hashable, tuple[str, ...]], _Known] = {}
        self._strings: dict[str, str] = {}

    def adopt(self, table: Table) -> Table:
        """Return a table that refers to the names of earlier datasets, in place of equal ones."""
        named = {key: field for key, field in table.fields.items() if field.names.columns}
        return table.updated({key: self._adopt_field(key, field) for key, field in named.items()})

    def _adopt_field(self, key: Hashable, field: Field) -> Field:
        columns = field.names.columns or []
        known = self._known.get((key, tuple(columns)))
        if known is None:  # lists that differ still have most of their strings in common
            columns = [self._strings.setdefault(name, name) for name in columns]
            known = self._known[key, tuple(columns)] = _Known(columns, {})
        is_numbered = are_row_numbers(columns)
        column_data = {}
        for name, values in (field.names.column_data or {}).items():
            earlier = known.column_data.setdefault(name, values)
            is_compared = name == MEASURED or is_numbered  # so the join needs each dataset's own
            is_replaced = not is_compared and _adds_nothing(values, earlier)
            column_data[name] = earlier if is_replaced else values
        return field.named(columns=known.columns, column_data=column_data or None)


def _adds_nothing(values: np.ndarray, earlier: np.ndarray) -> bool:
    """Tell whether a join, which takes each column's first known value, would ignore `values`."""
    if values.dtype != earlier.dtype or values.shape != earlier.shape:
        return False
    gaps = np.flatnonzero(is_missing(earlier))
    return len(gaps) == 0 or bool(np.all(is_missing(values[gaps])))
