"""SciPy's `.npz` files, and the members that `save` adds. docs/format.md gives the format."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jitsparse._csr import LazyMatrix, as_csr, borrowed
from jitsparse._csr.convert import as_index, as_values
from jitsparse._data import column_data
from jitsparse._data.field import Field, RowNames
from jitsparse._data.naming import Names, checked_names
from jitsparse._data.parts import EncodedStrings, Part, SparseParts
from jitsparse._data.sources import as_stored
from jitsparse._data.table import Table
from jitsparse._io import archive
from jitsparse._io.contents import Blocks, Contents
from jitsparse._io.npz_writing import (
    Storage,
    encode_column_data,
    encode_field,
    encode_names,
    to_json,
)
from jitsparse._io.options import Options
from jitsparse._ops.packing import Packed
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import check_ends
from jitsparse._runtime import mapping
from jitsparse._runtime.dtypes import DTYPES
from jitsparse._runtime.interop import as_tensor

VERSIONS = (1, 2, 3, 4)
MANIFEST = "jitsparse"

_DTYPES = {str(dtype): dtype for dtype in DTYPES}
_INDEX_TYPES = (torch.uint8, torch.uint16, torch.int32, torch.int64)


def write(
    table: Table,
    path: Path,
    storage: Storage = "plain",
    overwrite: bool = True,
    report: Callable[[float], object] = lambda _: None,
) -> None:
    """Write the oldest version that holds everything, so that older releases open it."""
    if table.main_key is ...:
        raise ValueError("only a dataset with a sparse field can be saved")
    members, described = dict[str, archive.Member](), []
    for number, (key, field) in enumerate(table.fields.items()):
        is_main = key == table.main_key
        prefix, progress = ("", report) if is_main else (f"field{number}_", lambda _: None)
        name = f"field {table.label(key)!r}"
        to_json(field.names.categories, f"the categories of {name}")  # so that an error names it
        facts, own = encode_field(field, name, storage, progress)
        if field.missing is not None:
            own["missing"] = archive.whole(field.missing)
        if field.names.columns is not None:
            own |= encode_names("column", Field.of(field.names.columns))
        if data := field.names.column_data:
            own |= encode_column_data(data, name)
            facts["column_data"] = list(data)
        members |= {prefix + name: member for name, member in own.items()}
        facts |= {"label": field.names.label, "categories": field.names.categories}
        facts |= {"source": True} if field.names.is_source else {}
        facts |= {"ordered": True} if field.names.is_ordered else {}
        described.append({"name": key, "prefix": prefix} | facts)
    if table.row_names is not None:
        members |= encode_names("row", table.row_names)
    classes = {
        k: f.names.categories for k, f in table.fields.items() if f.names.categories is not None
    }
    implied = not classes or [*classes] == [
        k for k, f in table.fields.items() if f.holds_codes
    ] == [1]
    names = [field.names for field in table.fields.values()]
    has_names = any(n.label or n.column_data or n.is_source or n.columns is not None for n in names)
    plain = implied and table.row_names is None and storage == "plain" and not has_names
    manifest = {
        "version": 1 if plain else 4 if storage == "packed" else 2,
        "named": table.is_keyed,
        "fields": described,
        "classes": classes.get(1, table.classes) if plain else table.classes,
    }
    # It comes first: were the directory cut short, the rest must not pass for a plain SciPy file.
    first = {MANIFEST: archive.whole(to_json(manifest, "the names of the fields and classes"))}
    archive.write(path, first | members, overwrite)


def read(path: Path, options: Options) -> Table | Contents:
    with open(path, "rb") as file, torch.inference_mode(False):  # so that writes are counted
        reader = archive.Reader(file)
        if MANIFEST not in reader.headers:
            from scipy.sparse import load_npz

            options.allow("SciPy's .npz files", "fields")
            file.seek(0)
            return Contents.of(Blocks.of(as_csr(load_npz(file))), Names(), None, options)
        options.allow(".npz files", "labels", "fields")
        manifest = _json(reader, MANIFEST)
        if manifest["version"] not in VERSIONS:
            raise ValueError(
                f"it has format version {manifest['version']}, and this jitsparse reads up to "
                f"version {VERSIONS[-1]}; upgrade jitsparse"
            )
        described, is_keyed = manifest["fields"], manifest["named"]
        if options.labels is not None:
            described = _with_labels(described, options.label_columns, is_keyed)
        chosen: dict = {f["name"] if is_keyed else i: f for i, f in enumerate(described)}
        if options.fields is not None:
            chosen, is_keyed = options.choose(_catalogue(reader, described)), True
        fields = [(key, _decode(reader, facts, path)) for key, facts in chosen.items()]
        table = Table({}, True).extended(fields) if is_keyed else Table(dict(fields))
        if (rows := _strings(reader, "row")) is not None and len(rows) != len(table):
            raise ValueError(f"it names {len(rows)} rows, but the matrix has {len(table)}")
        table = replace(table, row_names=None if rows is None else rows.field)
    # Classes that fit no one field may have been meant for any of those that were left out.
    left_out = [facts for facts in manifest["fields"] if facts not in chosen.values()]
    if manifest["classes"] is None or any(_holds_codes(reader, facts) for facts in left_out):
        return table
    return table.with_classes(manifest["classes"])


def _holds_codes(reader: archive.Reader, facts: dict[str, Any]) -> bool:
    """Tell whether a field holds one integer a row, without reading it."""
    if facts["kind"] != "dense":
        return False
    shape, _, dtype, _ = reader.headers[f"{facts['prefix']}array"]
    return len(shape) == 1 and dtype.kind in "iu"


def _catalogue(reader: archive.Reader, described: list[dict]) -> dict[str, dict]:
    """Return the fields by the places that they could have come from in an AnnData."""
    catalogue = {"X": next(facts for facts in described if not facts["prefix"])}
    for facts in described:
        shape, *_ = reader.headers.get(f"{facts['prefix']}array", [()])
        name = facts.get("label") or facts["name"]
        parts = (
            ["layers", "obsm"] if facts["kind"] == "sparse" else ["obsm" if shape[1:] else "obs"]
        )
        if isinstance(name, str) and catalogue.get(name) is not facts:
            catalogue |= {f"{part}/{name}": facts for part in parts}
    return catalogue


def _with_labels(described: list[dict], wanted: list[str], is_named: bool) -> list[dict]:
    """Return the first field and those of the `wanted` label columns."""
    first, *others = described
    known = {f.get("label") or (f["name"] if is_named else None): f for f in others}
    if list(known) == [None] and len(others) == len(wanted) == 1:  # it was saved without its name
        return described
    if missing := [name for name in wanted if name not in known]:
        raise ValueError(
            f"it has no label {missing[0]!r}, only {[name for name in known if name]}; convert its "
            "source again with that label"
        )
    return [first, *map(known.__getitem__, wanted)]


def _strings(reader: archive.Reader, axis: str) -> RowNames | None:
    if f"{axis}_names_offsets" not in reader.headers:
        return None
    # Column names are decoded at once. Mapped, their pages would stay for as long as the matrix.
    fetch = reader.map if axis == "row" else reader.read
    offsets = as_tensor(fetch(f"{axis}_names_offsets"), "offsets")
    text = as_tensor(fetch(f"{axis}_names_text"), "text")
    return RowNames(Field.of(EncodedStrings(offsets, text)))


def _decode(reader: archive.Reader, facts: dict[str, Any], path: Path) -> Field:
    field, prefix = Field.of(_data(reader, facts, path)), facts["prefix"]
    if f"{prefix}missing" in reader.headers:
        missing = reader.read(f"{prefix}missing")
        if missing.shape != (len(field),) or missing.dtype != bool:
            raise ValueError(f"{prefix}missing must hold a bool for each of {len(field)} rows")
        field = replace(field, missing=missing)
    columns, data = _strings(reader, f"{prefix}column"), {}
    for number, key in enumerate(facts.get("column_data", ())):
        name = f"{prefix}column_data{number}"
        if f"{name}_array" in reader.headers:
            data[key] = reader.read(f"{name}_array")
        else:
            data[key] = np.array(_json(reader, f"{name}_json"), object)
    return field.named(
        label=facts.get("label"),
        categories=facts.get("categories"),
        columns=None if columns is None else checked_names(columns, field.width, "column"),
        column_data=column_data.checked(data, field.width) if data else None,
        is_source=facts.get("source", False),
        is_ordered=facts.get("ordered", False),
    )


def _json(reader: archive.Reader, name: str) -> Any:
    return json.loads(reader.read(name).tobytes())


def _data(reader: archive.Reader, field: dict[str, Any], path: Path) -> Any:
    prefix, half = field["prefix"], field["half"] and _DTYPES[field["half"]]
    if field["kind"] == "list":
        return list(_json(reader, f"{prefix}json"))
    if field["kind"] == "dense":
        dense = reader.map(f"{prefix}array")
        if not half:
            return as_stored(dense, "a dense field")
        widened = as_tensor(dense, "a dense field")
        mapping.verify(widened)
        return widened.to(half)
    n_rows, n_columns = map(int, reader.read(f"{prefix}shape"))
    indptr = as_index(reader.map(f"{prefix}indptr"), "indptr")
    if field.get("packed"):
        offsets, data = (as_tensor(reader.map(prefix + own), own) for own in ("offsets", "packed"))
        dtype, has_checks = _DTYPES[field["dtype"]], field.get("checks", False)
        packed = Packed(indptr, offsets, data, n_columns, dtype, has_checks)
        packed.check_sizes(n_rows)
        return _lazy(packed, field)
    indices = as_tensor(stored := reader.map(f"{prefix}indices"), "indices")
    if "index" not in field or indices.dtype not in _INDEX_TYPES or indices.ndim != 1:
        indices = as_index(stored, "indices")
    arrays = Csr(indptr, indices, as_values(reader.map(f"{prefix}data"), indices), n_columns)
    check_ends(indptr, n_rows, len(indices))
    matrix = borrowed(arrays, True, str(path))
    if "index" in field:
        return _lazy(matrix, field)
    return matrix.to(dtype=half) if half else matrix


def _lazy(matrix: Any, field: dict[str, Any]) -> LazyMatrix:
    """Return a compact or packed matrix, whose batches get their types as they are read."""
    parts = SparseParts([Part(matrix)], _DTYPES[field["dtype"]], _DTYPES[field["index"]])
    return LazyMatrix(Field(parts, is_view=True))
