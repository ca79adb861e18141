"""SciPy's `.npz` files, and the members that `save` adds. docs/files.md gives the format."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from jitsparse._csr import borrowed
from jitsparse._csr.convert import as_index, as_values
from jitsparse._data.dataset import SparseDataset, named
from jitsparse._data.fields import SparseField
from jitsparse._data.lazy import FieldMatrix
from jitsparse._data.names import EncodedNames, Names
from jitsparse._data.table import Table
from jitsparse._io import archive
from jitsparse._io.contents import Options
from jitsparse._io.npz_writing import encode_field, encode_names, to_json
from jitsparse._ops import structure
from jitsparse._ops.structure import Csr
from jitsparse._runtime import mapping
from jitsparse._runtime.interop import DTYPES, as_tensor

VERSIONS = (1, 2)
MANIFEST = "jitsparse"

_DTYPES = {str(dtype): dtype for dtype in DTYPES}
_INDEX_TYPES = (torch.uint8, torch.uint16, torch.int32, torch.int64)


def write(
    table: Table,
    path: Path,
    compact: bool = False,
    overwrite: bool = True,
    report: Callable[[float], object] = lambda _: None,
) -> None:
    """Write version 2, or version 1 if that holds everything, so that older releases open it."""
    archive.check_target(path)
    if table.main_key is ...:
        raise ValueError("only a dataset with a sparse field can be saved")
    names, members, described = table.names, dict[str, archive.Member](), []
    for number, (key, field) in enumerate(zip(table.keys_or_positions, table.fields, strict=True)):
        is_main = key == table.main_key
        prefix, progress = ("", report) if is_main else (f"field{number}_", lambda _: None)
        facts, own = encode_field(field, f"field {key!r}", compact, progress)
        members |= {prefix + name: member for name, member in own.items()}
        facts |= {"label": names.labels.get(key), "categories": names.categories.get(key)}
        described.append({"name": key, "prefix": prefix} | facts)
    for axis, strings in ("row", names.rows), ("column", names.columns):
        if strings is not None:
            members |= {f"{axis}_names_{k}": v for k, v in encode_names(strings).items()}
    implied = not names.categories or list(names.categories) == table.coded_keys == [1]
    plain = names.rows is names.columns is None and not (compact or names.labels) and implied
    manifest = {
        "version": 1 if plain else 2,
        "named": table.keys is not None,
        "fields": described,
        "classes": names.categories.get(1, names.classes) if plain else names.classes,
    }
    # It comes first: were the directory cut short, the rest must not pass for a plain SciPy file.
    first = {MANIFEST: archive.whole(to_json(manifest, "the names of the fields and classes"))}
    archive.write(path, first | members, overwrite)


def read(path: Path, options: Options) -> SparseDataset:
    with open(path, "rb") as file, torch.inference_mode(False):  # so that writes are counted
        reader = archive.Reader(file)
        if MANIFEST not in reader.headers:
            from scipy.sparse import load_npz

            options.allow("SciPy's .npz files")
            file.seek(0)
            return SparseDataset(load_npz(file))
        options.allow(".npz files", "labels")
        manifest = json.loads(reader.read(MANIFEST).tobytes())
        if manifest["version"] not in VERSIONS:
            raise ValueError(
                f"it has format version {manifest['version']}, and this jitsparse reads up to "
                f"version {VERSIONS[-1]}; upgrade jitsparse"
            )
        described = manifest["fields"]
        if options.labels is not None:
            described = _with_labels(described, options.label_columns, manifest["named"])
        keys = [field["name"] if manifest["named"] else i for i, field in enumerate(described)]
        fields = {k: _decode(reader, f, path) for k, f in zip(keys, described, strict=True)}
        labels, categories = (
            {k: f[fact] for k, f in zip(keys, described, strict=True) if f.get(fact) is not None}
            for fact in ("label", "categories")
        )
        names = Names(labels=labels, categories=categories)
        dataset = named(fields if manifest["named"] else tuple(fields.values()), names)
        dataset.row_names, dataset.column_names = (_names(reader, a) for a in ("row", "column"))
    if manifest["classes"] is not None:
        dataset.classes = manifest["classes"]
    return dataset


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


def _names(reader: archive.Reader, axis: str) -> EncodedNames | None:
    if f"{axis}_names_offsets" not in reader.headers:
        return None
    offsets, text = (as_tensor(reader.map(f"{axis}_names_{n}"), n) for n in ("offsets", "text"))
    return EncodedNames(offsets, text)


def _decode(reader: archive.Reader, field: dict[str, Any], path: Path) -> Any:
    prefix, half = field["prefix"], field["half"] and _DTYPES[field["half"]]
    if field["kind"] == "list":
        return json.loads(reader.read(f"{prefix}json").tobytes())
    if field["kind"] == "dense":
        dense = reader.map(f"{prefix}array")
        return as_tensor(dense, "a dense field").to(half) if half else dense
    n_rows, n_columns = map(int, reader.read(f"{prefix}shape"))
    indptr, stored = (
        as_index(reader.map(f"{prefix}indptr"), "indptr"),
        reader.map(f"{prefix}indices"),
    )
    indices = as_tensor(stored, "indices")
    if "index" not in field or indices.dtype not in _INDEX_TYPES or indices.ndim != 1:
        indices = as_index(stored, "indices")
    arrays = Csr(indptr, indices, as_values(reader.map(f"{prefix}data"), indices), n_columns)
    structure.check_ends(indptr, n_rows, len(indices))
    if "index" in field:  # compact: batches are widened as they are cut
        return FieldMatrix(
            SparseField([arrays], None, _DTYPES[field["dtype"]], _DTYPES[field["index"]])
        )
    return borrowed(arrays, True, str(path)).to(dtype=half)


def _reopen(path: Path, stamp: tuple[int, int]) -> SparseDataset:
    """Release 0.1 pickled a mapped dataset as a call of this function."""
    mapping.check_unchanged(path, stamp)
    return read(path, Options())
