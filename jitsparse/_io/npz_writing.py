"""Writing a table as an `.npz` file. No field need fit in memory."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from jitsparse._csr import arrays_of
from jitsparse._data.column_data import ColumnData
from jitsparse._data.field import Field
from jitsparse._data.readers import EncodedStrings
from jitsparse._data.table import Table
from jitsparse._io import archive
from jitsparse._io.archive import Member, whole
from jitsparse._ops import packing
from jitsparse._ops.structure import Csr
from jitsparse._runtime.dtypes import DTYPES, HALVES, numpy_index_dtype
from jitsparse._runtime.interop import to_host_array

#: How sparse fields are stored.
Storage = Literal["plain", "compact", "packed"]

#: What the manifest says about one field.
Entry = dict[str, Any]
Members = dict[str, Member]
#: Is told the share of the work that is done.
Report = Callable[[float], object]
#: Reads a matrix once more, a block of rows at a time.
ReadBlocks = Callable[[], Iterator[Csr]]

MANIFEST = "jitsparse"
VERSION = 5

_NARROW_VALUE_TYPES = [np.dtype(name) for name in ("u1", "i1", "u2", "i2", "u4", "i4")]
_NARROW_INDEX_TYPES: list[np.dtype] = [np.dtype("u1"), np.dtype("u2")]


def _ignore(share: float) -> None:
    pass


@torch.no_grad()
def write(
    table: Table, path: Path, storage: Storage, *, overwrite: bool = True, report: Report = _ignore
) -> None:
    members: Members = {}
    entries = []
    for number, (key, field) in enumerate(table.fields.items()):
        is_main = key == table.main_key  # its members have the names that SciPy looks for
        prefix = "" if is_main else f"field{number}_"
        title = f"field {table.label(key)!r}"
        entry, field_members = _encode_field(field, title, storage, report if is_main else _ignore)
        members |= {prefix + name: member for name, member in field_members.items()}
        entries.append({"name": key, "prefix": prefix} | entry)
    if table.row_names is not None:
        members |= _encode_names("row", table.row_names)

    manifest = {
        "version": VERSION,
        "named": table.is_keyed,
        "fields": entries,
        "classes": table.stray_classes,
    }
    # It comes first: were the directory cut short, the rest must not pass for a plain SciPy file.
    first = {MANIFEST: whole(_to_json(manifest, "the names of the fields and classes"))}
    archive.write(path, first | members, overwrite=overwrite)


def _encode_field(
    field: Field, title: str, storage: Storage, report: Report
) -> tuple[Entry, Members]:
    names = field.names
    _to_json(names.categories, f"the categories of {title}")  # so that an error names the field
    entry, members = _encode_values(field, title, storage, report)
    if field.missing is not None:
        members["missing"] = whole(field.missing)
    if names.columns is not None:
        members |= _encode_names("column", Field.of(names.columns))
    if names.column_data:
        members |= _encode_column_data(names.column_data, title)
        entry["column_data"] = list(names.column_data)
    entry |= {"label": names.label, "categories": names.categories}
    if names.is_source:
        entry["source"] = True
    if names.is_ordered:
        entry["ordered"] = True
    return entry, members


def _encode_values(
    field: Field, title: str, storage: Storage, report: Report
) -> tuple[Entry, Members]:
    if field.is_list:
        return {"kind": "list", "half": None}, {"json": whole(_to_json(field.read(), title))}
    half = str(field.dtype) if field.dtype in HALVES else None
    if field.is_dense:
        empty = to_host_array(field.read(np.arange(0)))
        shape = len(field), *empty.shape[1:]
        array = Member(shape, empty.dtype, map(to_host_array, field.blocks()))
        return {"half": half, "kind": "dense"}, {"array": array}
    if storage == "packed":
        entry, members = _encode_packed(field, _reporting(field, report, n_passes=2))
    else:
        read_blocks = _reporting(field, report, n_passes=3)
        entry, members = _encode_csr(field, read_blocks, compact=storage == "compact")
    shape_member = {"shape": whole(np.array(field.shape))}
    return {"half": half, "kind": "sparse"} | entry, shape_member | members


def _reporting(field: Field, report: Report, *, n_passes: int) -> ReadBlocks:
    """Return what reads a field's blocks, and reports the share of all passes that is done."""
    rows_read = 0

    def read_blocks() -> Iterator[Csr]:
        nonlocal rows_read
        for block in field.blocks():
            yield arrays_of(block)
            rows_read += block.shape[0]
            report(rows_read / max(n_passes * len(field), 1))

    return read_blocks


def _running_total(runs: list[np.ndarray]) -> np.ndarray:
    """Return where each item begins and the last one ends, given runs of their lengths."""
    return np.concatenate([np.zeros(1, np.int64), *runs]).cumsum()


def _encode_packed(field: Field, read_blocks: ReadBlocks) -> tuple[Entry, Members]:
    """Read the field once to size its rows, and again to pack them."""
    row_lengths, row_sizes = [], []
    index_type = numpy_index_dtype(field.width)
    for block in read_blocks():
        row_lengths.append(np.diff(to_host_array(block.indptr)))
        row_sizes.append(np.diff(packing.row_offsets(block)))
        index_type = np.promote_types(index_type, DTYPES[block.indices.dtype])
    indptr = _running_total(row_lengths)
    offsets = _running_total(row_sizes)

    def packed_runs() -> Iterator[np.ndarray]:
        for block, sizes in zip(read_blocks(), row_sizes, strict=True):
            yield packing.pack(block, _running_total([sizes]))
        yield packing.TAIL

    entry = {
        "packed": True,
        "dtype": str(field.dtype),
        "index": f"torch.{index_type}",
        "half": None,
    }
    n_bytes = int(offsets[-1]) + len(packing.TAIL)
    return entry, {
        "indptr": whole(indptr.astype(numpy_index_dtype(indptr[-1]), copy=False)),
        "offsets": whole(offsets),
        "packed": Member((n_bytes,), packing.TAIL.dtype, packed_runs()),
    }


def _encode_csr(field: Field, read_blocks: ReadBlocks, *, compact: bool) -> tuple[Entry, Members]:
    """Read the field once to size it, and again for each of its two long arrays."""
    value_type = np.dtype(np.float32) if field.dtype in HALVES else DTYPES[field.dtype]
    index_type = np.dtype(np.int32)
    candidates = _NARROW_VALUE_TYPES if compact else []
    narrow_types = [dtype for dtype in candidates if dtype.itemsize < value_type.itemsize]
    row_lengths = []
    for block in read_blocks():
        row_lengths.append(np.diff(to_host_array(block.indptr)))
        index_type = np.promote_types(index_type, DTYPES[block.indices.dtype])
        if narrow_types:
            narrow_types = _types_that_hold(narrow_types, to_host_array(block.values))
    indptr = _running_total(row_lengths)
    nnz = int(indptr[-1])
    indptr = indptr.astype(np.promote_types(index_type, numpy_index_dtype(nnz)))

    entry = {}
    if compact:
        entry = {"dtype": str(field.dtype), "index": f"torch.{index_type}"}
        last_column = np.array([max(field.width - 1, 0)])
        fitting = (dtype for dtype in _NARROW_INDEX_TYPES if _spans(dtype, last_column))
        index_type = next(fitting, numpy_index_dtype(field.width))
    if narrow_types:
        value_type = narrow_types[0]
    indices = (to_host_array(block.indices) for block in read_blocks())
    values = (to_host_array(block.values) for block in read_blocks())
    return entry, {
        "format": whole(np.array(b"csr")),
        "_is_array": whole(np.array(True)),
        "indptr": whole(indptr),
        "indices": Member((nnz,), index_type, indices),
        "data": Member((nnz,), value_type, values),
    }


def _types_that_hold(dtypes: list[np.dtype], values: np.ndarray) -> list[np.dtype]:
    """Return the integer types from which values come back bit for bit, as -0.0 does not."""
    spanning = [dtype for dtype in dtypes if _spans(dtype, values)]
    if not spanning:
        return []
    round_trip = values.astype(spanning[0]).astype(values.dtype)
    return spanning if round_trip.tobytes() == values.tobytes() else []


def _spans(dtype: np.dtype, values: np.ndarray) -> bool:
    limits = np.iinfo(dtype)
    return limits.min <= values.min(initial=0).item() and values.max(initial=0).item() <= limits.max


def _encode_names(axis: str, strings: Field) -> Members:
    offsets = _running_total([EncodedStrings.encode(block)[0] for block in strings.blocks()])
    text = (EncodedStrings.encode(block)[1] for block in strings.blocks())
    return {
        f"{axis}_names_offsets": whole(offsets),
        f"{axis}_names_text": Member((int(offsets[-1]),), np.dtype(np.uint8), text),
    }


def _encode_column_data(data: ColumnData, title: str) -> Members:
    """Return a member for each array, by its number: itself, or JSON if it holds objects."""
    members = {}
    for number, (key, array) in enumerate(data.items()):
        if array.dtype == object:
            text = _to_json(array.tolist(), f"column_data[{key!r}] of {title}")
            members[f"column_data{number}_json"] = whole(text)
        else:
            members[f"column_data{number}_array"] = whole(array)
    return members


def _to_json(value: object, name: str) -> np.ndarray:
    try:
        text = json.dumps(value, default=_as_python)
        is_faithful = _same(json.loads(text), value)
    except (TypeError, ValueError):
        is_faithful = False
    if not is_faithful:
        raise TypeError(
            f"cannot save {name}: nothing is pickled, so only strings, numbers, None, and lists "
            "and string-keyed dicts of them can be stored. Convert dates or intervals to strings"
        )
    return np.frombuffer(text.encode(), np.uint8)


def _as_python(value: object) -> object:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    raise TypeError


def _same(loaded: Any, value: Any) -> bool:
    """Tell whether JSON kept a value. It turns tuples into lists, and keys into strings."""
    if isinstance(loaded, list):
        return isinstance(value, list) and all(map(_same, loaded, value))
    if isinstance(loaded, dict):
        return list(loaded) == list(value) and all(map(_same, loaded.values(), value.values()))
    return True
