"""How tables and their fields pickle."""

from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch

from jitsparse._csr import CSRMatrix, wrap_borrowed
from jitsparse._data.field import Field
from jitsparse._data.naming import Names
from jitsparse._data.readers import (
    Chunk,
    ComputedReader,
    DenseReader,
    EncodedStrings,
    FieldReader,
    ListReader,
    SparseReader,
)
from jitsparse._data.readers.base import ChunkData
from jitsparse._data.table import Table
from jitsparse._ops.packing import Packed
from jitsparse._ops.structure import Csr
from jitsparse._pickling.formats import Format, State
from jitsparse._pickling.matrices import describe_places
from jitsparse._runtime import mapping

_READERS: dict[str, type[FieldReader]] = {
    "sparse": SparseReader,
    "computed": ComputedReader,
    "dense": DenseReader,
    "list": ListReader,
}


def _describe_table(table: Table) -> State:
    return {
        "fields": table.fields,
        "is_keyed": table.is_keyed,
        "row_names": table.row_names,
        "classes": table.stray_classes,
        "gives_lists": table.gives_lists,
    }


def build_table(state: State) -> Table:
    renamed = {"stray_classes" if key == "classes" else key: value for key, value in state.items()}
    return Table(**renamed)


def _describe_field(field: Field) -> State:
    is_for_worker = get_spawning_popen() is not None  # which shares the memory that is there
    if field.rows is not None and not is_for_worker:
        field = _trimmed(field, field.rows)
    return {
        "kind": next(kind for kind, cls in _READERS.items() if type(field.reader) is cls),
        "parts": [(_describe_data(data), renumbering) for data, renumbering in field.reader.chunks],
        "dtypes": field.reader.dtypes,
        "names": field.names._asdict(),
        "rows": field.rows,
        "is_view": field.is_view,
        "missing": field.missing,
    }


def build_field(state: State) -> Field:
    chunks = [Chunk(_build_data(*data), renumbering) for data, renumbering in state["parts"]]
    return Field(
        _READERS[state["kind"]](chunks, *state["dtypes"]),
        Names(**state["names"]),
        rows=state["rows"],
        is_view=state["is_view"],
        missing=state.get("missing"),  # release 0.3 had none
    )


@torch.no_grad()
def _trimmed(field: Field, rows: np.ndarray) -> Field:
    """Drop the rows that a view does not show, from the chunks that travel by value."""
    reader = field.reader
    shown_rows, ranks = np.unique(rows, return_inverse=True)
    bounds = np.searchsorted(shown_rows, [*reader.starts, len(reader)])
    chunks, new_rows = [], []
    n_kept = 0
    for number, chunk in enumerate(reader.chunks):
        chunk_rows = shown_rows[bounds[number] : bounds[number + 1]] - reader.starts[number]
        length = reader.lengths[number]
        stays_whole = reader.mapped[number] or getattr(chunk.data, "requires_grad", False)
        if len(chunk_rows) < length and not stays_whole:
            dtypes = reader.dtypes if field.is_sparse else ()  # dense chunks keep their own
            alone = Field(type(reader)([Chunk(chunk.data)], *dtypes))
            chunk = chunk._replace(data=alone.read(chunk_rows))
            length = len(chunk_rows)
            chunk_rows = np.arange(length)
        chunks.append(chunk)
        new_rows.append(n_kept + chunk_rows)
        n_kept += length
    if n_kept == len(reader):
        return field
    trimmed = type(reader)(chunks, *reader.dtypes)
    return replace(field, reader=trimmed, rows=np.concatenate(new_rows)[ranks])


def _describe_data(data: ChunkData) -> tuple:
    """Return the kind of a chunk's data, and then its plain values."""
    if type(data) is CSRMatrix:
        return "matrix", *describe_places(data).values()
    if isinstance(data, Packed):
        return "packed", *map(mapping.pack, data)
    if isinstance(data, EncodedStrings):
        return "strings", mapping.pack(data.offsets), mapping.pack(data.text)
    return "plain", mapping.pack(data)


def _build_data(kind: str, *values: Any) -> ChunkData:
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
    "table": Format(Table, _describe_table, build_table),
    "field": Format(Field, _describe_field, build_field),
}
