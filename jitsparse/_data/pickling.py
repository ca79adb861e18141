"""How tables and fields pickle: as plain values with a version, never as their private classes."""

import copyreg
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from jitsparse._csr import CSRMatrix, borrowed, packed_state
from jitsparse._data.field import Field
from jitsparse._data.naming import Names
from jitsparse._data.parts import DenseParts, EncodedStrings, ListParts, Part, SparseParts
from jitsparse._data.table import Table
from jitsparse._ops.packing import Packed
from jitsparse._ops.structure import Csr
from jitsparse._runtime import mapping

VERSION = 1
_KINDS: dict[str, Any] = {"sparse": SparseParts, "dense": DenseParts, "list": ListParts}


def restore(version: int, state: dict[str, Any]) -> Table | Field:
    """Return the table or field that `state` describes. Pickles name this function, so it stays."""
    if version != VERSION:
        raise ValueError(f"the dataset was pickled in version {version}; upgrade jitsparse")
    if "fields" in state:
        return Table(**state)
    parts = [Part(_unpack(data), renumbering) for data, renumbering in state["parts"]]
    stacked = _KINDS[state["kind"]](parts, *state["dtypes"])
    return Field(
        stacked, Names(**state["names"]), state["rows"], state["is_view"], state.get("missing")
    )


def _reduce_table(table: Table) -> tuple:
    names = "fields", "is_keyed", "row_names", "classes"
    return restore, (VERSION, {name: getattr(table, name) for name in names})


def _reduce_field(field: Field) -> tuple:
    if field.rows is not None and get_spawning_popen() is None:  # a worker shares what is there
        field = _trimmed(field, field.rows)
    return restore, (VERSION, {
        "kind": next(name for name, kind in _KINDS.items() if isinstance(field.parts, kind)),
        "parts": [(_pack(data), renumbering) for data, renumbering in field.parts.parts],
        "dtypes": field.parts.dtypes,
        "names": field.names._asdict(),
        "rows": field.rows,
        "is_view": field.is_view,
        "missing": field.missing,
    })  # fmt: skip


def _trimmed(field: Field, rows: np.ndarray) -> Field:
    """Drop the rows that a view does not show, from the parts that travel by value."""
    old, (used, rows) = field.parts, np.unique(rows, return_inverse=True)
    bounds = np.searchsorted(used, [*old.starts, len(old)])
    parts, places, start = [], [], 0
    for number, part in enumerate(old.parts):
        own, length = used[bounds[number] : bounds[number + 1]], old.lengths[number]
        own = own - old.starts[number]
        stays = old.mapped[number] or getattr(part.data, "requires_grad", False)
        if len(own) < length and not stays:
            alone = type(old)([Part(part.data)], *old.dtypes * field.is_sparse)
            part = part._replace(data=Field(alone).read(own))
            own, length = np.arange(len(own)), len(own)
        parts.append(part)
        places.append(start + own)
        start += length
    if start == len(old):
        return field
    return replace(field, parts=type(old)(parts, *old.dtypes), rows=np.concatenate(places)[rows])


def _pack(data: Any) -> tuple:
    """Return a part's data in plain values, with what lies in a mapped file as its place there."""
    if isinstance(data, CSRMatrix):
        return "matrix", *packed_state(data)
    if isinstance(data, Packed):
        return "packed", *map(mapping.pack, data)
    if isinstance(data, EncodedStrings):
        return "strings", mapping.pack(data.offsets), mapping.pack(data.text)
    return "plain", mapping.pack(data)


def _unpack(packed: tuple) -> Any:
    kind, first, *rest = packed
    if kind == "matrix":
        return borrowed(Csr(*map(mapping.unpack, first)), *rest)
    if kind == "strings":
        return EncodedStrings(*map(mapping.unpack, (first, *rest)))
    if kind == "packed":
        arguments: list = [*map(mapping.unpack, (first, *rest)), False]  # release 0.3 had no checks
        return Packed(*arguments[:6])
    return mapping.unpack(first)


copyreg.pickle(Table, _reduce_table)
copyreg.pickle(Field, _reduce_field)
