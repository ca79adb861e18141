"""How tables and their fields pickle."""

from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch

from jitsparse._csr import CSRMatrix, wrap_borrowed
from jitsparse._data.field import Field
from jitsparse._data.naming import Names
from jitsparse._data.parts import (
    ComputedParts,
    DenseParts,
    EncodedStrings,
    ListParts,
    Part,
    Parts,
    SparseParts,
)
from jitsparse._data.parts.base import PartData
from jitsparse._data.table import Table
from jitsparse._ops.packing import Packed
from jitsparse._ops.structure import Csr
from jitsparse._pickling.formats import Format, State
from jitsparse._pickling.matrices import describe_places
from jitsparse._runtime import mapping

_PARTS: dict[str, type[Parts]] = {
    "sparse": SparseParts,
    "computed": ComputedParts,
    "dense": DenseParts,
    "list": ListParts,
}


def _describe_table(table: Table) -> State:
    return {
        "fields": table.fields,
        "is_keyed": table.is_keyed,
        "row_names": table.row_names,
        "classes": table.classes,
        "gives_lists": table.gives_lists,
    }


def _describe_field(field: Field) -> State:
    is_for_worker = get_spawning_popen() is not None  # which shares the memory that is there
    if field.rows is not None and not is_for_worker:
        field = _trimmed(field, field.rows)
    return {
        "kind": next(kind for kind, cls in _PARTS.items() if type(field.parts) is cls),
        "parts": [(_describe_data(data), renumbering) for data, renumbering in field.parts.parts],
        "dtypes": field.parts.dtypes,
        "names": field.names._asdict(),
        "rows": field.rows,
        "is_view": field.is_view,
        "missing": field.missing,
    }


def build_field(state: State) -> Field:
    parts = [Part(_build_data(*data), renumbering) for data, renumbering in state["parts"]]
    return Field(
        _PARTS[state["kind"]](parts, *state["dtypes"]),
        Names(**state["names"]),
        rows=state["rows"],
        is_view=state["is_view"],
        missing=state.get("missing"),  # release 0.3 had none
    )


@torch.no_grad()
def _trimmed(field: Field, rows: np.ndarray) -> Field:
    """Drop the rows that a view does not show, from the parts that travel by value."""
    stacked = field.parts
    shown_rows, ranks = np.unique(rows, return_inverse=True)
    bounds = np.searchsorted(shown_rows, [*stacked.starts, len(stacked)])
    parts, new_rows = [], []
    n_kept = 0
    for number, part in enumerate(stacked.parts):
        part_rows = shown_rows[bounds[number] : bounds[number + 1]] - stacked.starts[number]
        length = stacked.lengths[number]
        stays_whole = stacked.mapped[number] or getattr(part.data, "requires_grad", False)
        if len(part_rows) < length and not stays_whole:
            dtypes = stacked.dtypes if field.is_sparse else ()  # dense parts keep their own
            alone = Field(type(stacked)([Part(part.data)], *dtypes))
            part = part._replace(data=alone.read(part_rows))
            length = len(part_rows)
            part_rows = np.arange(length)
        parts.append(part)
        new_rows.append(n_kept + part_rows)
        n_kept += length
    if n_kept == len(stacked):
        return field
    trimmed = type(stacked)(parts, *stacked.dtypes)
    return replace(field, parts=trimmed, rows=np.concatenate(new_rows)[ranks])


def _describe_data(data: PartData) -> tuple:
    """Return the kind of a part's data, and then its plain values."""
    if type(data) is CSRMatrix:
        return "matrix", *describe_places(data).values()
    if isinstance(data, Packed):
        return "packed", *map(mapping.pack, data)
    if isinstance(data, EncodedStrings):
        return "strings", mapping.pack(data.offsets), mapping.pack(data.text)
    return "plain", mapping.pack(data)


def _build_data(kind: str, *values: Any) -> PartData:
    if kind == "matrix":
        arrays, read_only, file = values
        return wrap_borrowed(Csr(*map(mapping.unpack, arrays)), read_only=read_only, file=file)
    unpacked = [mapping.unpack(value) for value in values]
    if kind == "strings":
        return EncodedStrings(*unpacked)
    if kind == "packed":
        return Packed(*unpacked)
    return unpacked[0]


FORMATS = {
    "table": Format(Table, _describe_table, lambda state: Table(**state)),
    "field": Format(Field, _describe_field, build_field),
}
