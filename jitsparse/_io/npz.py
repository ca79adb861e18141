"""Reading SciPy's `.npz` files, and those of `save`. docs/format.md gives the format."""

import json
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import CSRMatrix, as_csr, wrap_borrowed
from jitsparse._csr.convert import as_index, as_values
from jitsparse._data import column_data
from jitsparse._data.field import Field, RowNames
from jitsparse._data.naming import Names, checked_names
from jitsparse._data.readers import Chunk, EncodedStrings, SparseReader
from jitsparse._data.sources import as_stored
from jitsparse._data.table import Table
from jitsparse._io.archive import Reader
from jitsparse._io.contents import Blocks, Contents
from jitsparse._io.npz_writing import MANIFEST, VERSION, Entry
from jitsparse._io.options import Options
from jitsparse._ops.packing import Packed
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import check_ends
from jitsparse._runtime import mapping
from jitsparse._runtime.dtypes import DTYPES
from jitsparse._runtime.interop import as_tensor

VERSIONS = range(1, VERSION + 1)

_DTYPES = {str(dtype): dtype for dtype in DTYPES}
_COMPACT_INDEX_TYPES = (torch.uint8, torch.uint16, torch.int32, torch.int64)


def read(path: Path, options: Options) -> Table | Contents:
    with open(path, "rb") as file, torch.inference_mode(False):  # so that writes are counted
        reader = Reader(file)
        if MANIFEST in reader.headers:
            return _read_table(reader, options)
        from scipy.sparse import load_npz

        options.allow("SciPy's .npz files", "fields")
        file.seek(0)
        return Contents.of(Blocks.of(as_csr(load_npz(file))), Names(), None, options)


def _read_table(reader: Reader, options: Options) -> Table:
    options.allow(".npz files", "labels", "fields")
    manifest = _read_json(reader, MANIFEST)
    if manifest["version"] not in VERSIONS:
        raise ValueError(
            f"it has format version {manifest['version']}, and this jitsparse reads up to version "
            f"{VERSIONS[-1]}; upgrade jitsparse"
        )
    entries = _choose_entries(reader, manifest, options)
    fields = {key: _read_field(reader, entry) for key, entry in entries.items()}
    if manifest["named"] or options.fields is not None:
        table = Table({}, is_keyed=True).extended(fields.items())
    else:
        table = Table(fields)

    row_names = _read_names(reader, "row")
    if row_names is not None:
        if len(row_names) != len(table):
            raise ValueError(f"it names {len(row_names)} rows, but the matrix has {len(table)}")
        table = replace(table, row_names=row_names.field)

    # Classes that fit no one field may have been meant for any of those that were left out.
    left_out = [entry for entry in manifest["fields"] if entry not in entries.values()]
    if manifest["classes"] is None or any(_holds_codes(reader, entry) for entry in left_out):
        return table
    return table.with_classes(manifest["classes"])


def _choose_entries(
    reader: Reader, manifest: dict[str, Any], options: Options
) -> dict[Hashable, Entry]:
    """Return the manifest's entries of the fields that are asked for, by their keys."""
    entries = manifest["fields"]
    sources = [
        entry for entry in entries if entry.get("source") and _name_of(entry) == options.source
    ]
    if options.fields is not None:
        chosen: dict[Hashable, Entry] = {}
        chosen.update(options.choose(_catalogue(reader, entries)).items())
        for entry in sources:
            chosen[_name_of(entry)] = entry
        return chosen
    if options.labels is not None:
        entries = _with_labels(entries, options.label_columns, is_keyed=manifest["named"])
        entries = entries + [entry for entry in sources if entry not in entries]
    if manifest["named"]:
        return {entry["name"]: entry for entry in entries}
    return dict(enumerate(entries))


def _name_of(entry: Entry) -> Hashable:
    return entry.get("label") or entry["name"]


def _holds_codes(reader: Reader, entry: Entry) -> bool:
    """Tell whether a field holds one integer a row, without reading it."""
    if entry["kind"] != "dense":
        return False
    header = reader.headers[f"{entry['prefix']}array"]
    return len(header.shape) == 1 and header.dtype.kind in "iu"


def _catalogue(reader: Reader, entries: list[Entry]) -> dict[str, Entry]:
    """Return the fields by the places that they could have come from in an AnnData."""
    catalogue = {}
    for entry in entries:
        if not entry["prefix"]:
            catalogue["X"] = entry
    for entry in entries:
        name = _name_of(entry)
        if not isinstance(name, str) or catalogue.get(name) is entry:
            continue
        if entry["kind"] == "sparse":
            groups = ["layers", "obsm"]
        elif entry["kind"] == "dense" and len(reader.headers[f"{entry['prefix']}array"].shape) > 1:
            groups = ["obsm"]
        else:
            groups = ["obs"]
        catalogue |= {f"{group}/{name}": entry for group in groups}
    return catalogue


def _with_labels(entries: list[Entry], wanted: list[str], *, is_keyed: bool) -> list[Entry]:
    """Return the first field, if the file has a matrix, and the `wanted` label columns."""
    n_leading = int(any(entry["kind"] == "sparse" for entry in entries))
    others = entries[n_leading:]
    by_label = {}
    for entry in others:
        key = entry["name"] if is_keyed else None
        by_label[entry.get("label") or key] = entry
    if list(by_label) == [None] and len(others) == len(wanted) == 1:  # saved without its name
        return entries
    if missing := [label for label in wanted if label not in by_label]:
        raise ValueError(
            f"it has no label {missing[0]!r}, only {[label for label in by_label if label]}; "
            "convert its source again with that label"
        )
    return entries[:n_leading] + [by_label[label] for label in wanted]


def _read_json(reader: Reader, name: str) -> Any:
    return json.loads(reader.read(name).tobytes())


def _read_names(reader: Reader, axis: str) -> RowNames | None:
    if f"{axis}_names_offsets" not in reader.headers:
        return None
    # Column names are decoded at once. Mapped, their pages would stay for as long as the matrix.
    fetch = reader.map if axis == "row" else reader.read
    offsets = as_tensor(fetch(f"{axis}_names_offsets"), "offsets")
    text = as_tensor(fetch(f"{axis}_names_text"), "text")
    return RowNames(Field.of(EncodedStrings(offsets, text)))


def _read_field(reader: Reader, entry: Entry) -> Field:
    prefix = entry["prefix"]
    if entry["kind"] == "list":
        field = Field.of(list(_read_json(reader, f"{prefix}json")))
    elif entry["kind"] == "dense":
        field = Field.of(_map_dense(reader, entry))
    else:
        field = _map_sparse(reader, entry)

    if f"{prefix}missing" in reader.headers:
        missing = reader.read(f"{prefix}missing")
        if missing.shape != (len(field),) or missing.dtype != bool:
            raise ValueError(f"{prefix}missing must hold a bool for each of {len(field)} rows")
        field = replace(field, missing=missing)
    columns = _read_names(reader, f"{prefix}column")
    data = _read_column_data(reader, entry)
    return field.named(
        label=entry.get("label"),
        categories=entry.get("categories"),
        columns=None if columns is None else checked_names(columns, field.width, "column"),
        column_data=column_data.checked(data, field.width) if data else None,
        is_source=entry.get("source", False),
        is_ordered=entry.get("ordered", False),
    )


def _read_column_data(reader: Reader, entry: Entry) -> column_data.ColumnData:
    data = {}
    for number, key in enumerate(entry.get("column_data", ())):
        name = f"{entry['prefix']}column_data{number}"
        if f"{name}_array" in reader.headers:
            data[key] = reader.read(f"{name}_array")
        else:
            data[key] = np.array(_read_json(reader, f"{name}_json"), object)
    return data


def _map_dense(reader: Reader, entry: Entry) -> object:
    array = reader.map(f"{entry['prefix']}array")
    if not entry["half"]:
        return as_stored(array, "a dense field")
    widened = as_tensor(array, "a dense field")
    mapping.verify(widened)
    return widened.to(_DTYPES[entry["half"]])


def _map_sparse(reader: Reader, entry: Entry) -> Field:
    prefix = entry["prefix"]
    n_rows, n_columns = map(int, reader.read(f"{prefix}shape"))
    indptr = as_index(reader.map(f"{prefix}indptr"), "indptr")
    if entry.get("packed"):
        offsets = as_tensor(reader.map(f"{prefix}offsets"), "offsets")
        data = as_tensor(reader.map(f"{prefix}packed"), "packed")
        dtype = _DTYPES[entry["dtype"]]
        packed = Packed(indptr, offsets, data, n_columns, dtype, entry.get("checks", False))
        packed.check_sizes(n_rows)
        return _widening_field(packed, entry)

    is_compact = "index" in entry
    indices = _as_indices(reader.map(f"{prefix}indices"), is_compact=is_compact)
    values = as_values(reader.map(f"{prefix}data"), indices)
    check_ends(indptr, n_rows, len(indices))
    arrays = Csr(indptr, indices, values, n_columns)
    matrix = wrap_borrowed(arrays, read_only=True, file=str(reader.file.name))
    if is_compact:
        return _widening_field(matrix, entry)
    return Field.of(matrix.to(_DTYPES[entry["half"]]) if entry["half"] else matrix)


def _as_indices(stored: np.ndarray, *, is_compact: bool) -> Tensor:
    indices = as_tensor(stored, "indices")
    if is_compact and indices.dtype in _COMPACT_INDEX_TYPES and indices.ndim == 1:
        return indices
    return as_index(stored, "indices")


def _widening_field(matrix: CSRMatrix | Packed, entry: Entry) -> Field:
    """Return a compact or packed matrix, whose batches get their types as they are read."""
    reader = SparseReader([Chunk(matrix)], _DTYPES[entry["dtype"]], _DTYPES[entry["index"]])
    return Field(reader, is_view=True)
