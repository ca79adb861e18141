"""Writing a table as an `.npz` file. No field need fit in memory."""

import itertools
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from jitsparse._csr import arrays_of
from jitsparse._data.column_data import ColumnData
from jitsparse._data.field import Field
from jitsparse._data.naming import Names
from jitsparse._data.readers import EncodedStrings
from jitsparse._data.table import Table
from jitsparse._io import archive
from jitsparse._io.archive import Member, whole
from jitsparse._io.spills import is_spilled, read_once, running_total
from jitsparse._ops import packing
from jitsparse._ops.packing import Packed
from jitsparse._ops.structure import Csr
from jitsparse._runtime.dtypes import DTYPES, HALVES, numpy_index_dtype
from jitsparse._runtime.interop import to_host_array, to_numpy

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


class Encoded(NamedTuple):
    """What a file holds of one field. The names of its members lack its prefix."""

    entry: Entry
    members: Members


def _ignore(share: float) -> None:
    pass


@torch.no_grad()
def write(
    table: Table, path: Path, storage: Storage, *, overwrite: bool = True, report: Report = _ignore
) -> None:
    encoded = {}
    for key, field in table.fields.items():
        field_report = report if key == table.main_key else _ignore
        encoded[key] = encode_values(field, title_of(table, key), storage, field_report)
        if field.missing is not None:
            encoded[key].members["missing"] = whole(field.missing)
    members = all_members(table, encoded, table.row_names)
    with archive.creating(path, overwrite=overwrite) as writer:
        for name, member in members.items():
            writer.add(name, member)


def title_of(table: Table, key: Hashable) -> str:
    return f"field {table.label(key)!r}"


def prefix_of(table: Table, key: Hashable) -> str:
    """Return how the members of a field begin. The main one's have the names that SciPy needs."""
    return "" if key == table.main_key else f"field{list(table.fields).index(key)}_"


def all_members(
    table: Table, encoded: Mapping[Hashable, Encoded], row_names: Field | None
) -> Members:
    """Return the members of a file: a table's manifest and names, and its `encoded` values."""
    members: Members = {}
    entries = []
    for key, field in table.fields.items():
        prefix = prefix_of(table, key)
        values, names = encoded[key], _encode_field_names(field.names, title_of(table, key))
        field_members = values.members | names.members
        members |= {prefix + name: member for name, member in field_members.items()}
        entries.append({"name": key, "prefix": prefix} | values.entry | names.entry)
    if row_names is not None:
        members |= _encode_names("row", row_names)

    manifest = {
        "version": VERSION,
        "named": table.is_keyed,
        "fields": entries,
        "classes": table.stray_classes,
    }
    # It comes first: were the directory cut short, the rest must not pass for a plain SciPy file.
    return {MANIFEST: whole(_to_json(manifest, "the names of the fields and classes"))} | members


def _encode_field_names(names: Names, title: str) -> Encoded:
    _to_json(names.categories, f"the categories of {title}")  # so that an error names the field
    entry: Entry = {}
    members: Members = {}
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
    return Encoded(entry, members)


def encode_values(field: Field, title: str, storage: Storage, report: Report = _ignore) -> Encoded:
    if field.is_list:
        text = _to_json(field.read(), title)
        return Encoded({"kind": "list", "half": None}, {"json": whole(text)})
    if field.is_dense:
        empty = to_host_array(field.read(np.arange(0)))
        shape = len(field), *empty.shape[1:]
        array = Member(shape, empty.dtype, map(to_host_array, field.blocks()))
        return Encoded(dense_entry(field), {"array": array})
    if storage == "packed":
        return _encode_packed(field, report)
    read_blocks = _reporting(field, report, n_passes=3)
    return _encode_csr(field, read_blocks, compact=storage == "compact")


def dense_entry(field: Field) -> Entry:
    return {"kind": "dense", "half": _half_type(field)}


def _half_type(field: Field) -> str | None:
    return str(field.dtype) if field.dtype in HALVES else None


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


def _encode_packed(field: Field, report: Report) -> Encoded:
    """Read the field once to size its rows, and again to pack them, unless they are packed."""
    if chunks := _packed_chunks(field):
        return _encode_copy(field, chunks, report)
    read_blocks = _reporting(field, report, n_passes=2)
    row_lengths, row_sizes = [], []
    for block in read_blocks():
        row_lengths.append(np.diff(to_host_array(block.indptr)))
        row_sizes.append(np.diff(packing.row_offsets(block)))
    runs = (
        packing.pack(block, running_total([sizes]))
        for block, sizes in zip(read_blocks(), row_sizes, strict=True)
    )
    return _with_packed_bytes(field, row_lengths, row_sizes, runs)


def _packed_chunks(field: Field) -> list[Packed]:
    """Return a field's chunks if their bytes, end to end, are its packed rows."""
    chunks = field.reader.chunks
    if field.rows is not None or any(chunk.renumbering is not None for chunk in chunks):
        return []
    matrices = [chunk.data for chunk in chunks]
    are_copyable = all(
        isinstance(matrix, Packed) and matrix.dtype is field.dtype and is_spilled(matrix.data)
        for matrix in matrices
    )
    return matrices if are_copyable else []


def _encode_copy(field: Field, chunks: list[Packed], report: Report) -> Encoded:
    def runs() -> Iterator[np.ndarray]:
        for number, chunk in enumerate(chunks, 1):
            yield from read_once(to_numpy(chunk.data)[: -len(packing.TAIL)])
            report(number / len(chunks))

    row_lengths = [np.diff(to_numpy(chunk.indptr)) for chunk in chunks]
    row_sizes = [np.diff(to_numpy(chunk.offsets)) for chunk in chunks]
    return _with_packed_bytes(field, row_lengths, row_sizes, runs())


def _with_packed_bytes(
    field: Field,
    row_lengths: list[np.ndarray],
    row_sizes: list[np.ndarray],
    runs: Iterable[np.ndarray],
) -> Encoded:
    offsets = running_total(row_sizes)
    encoded = encode_packed_rows(field, running_total(row_lengths), offsets)
    n_bytes = int(offsets[-1]) + len(packing.TAIL)
    with_tail = itertools.chain(runs, [packing.TAIL])
    encoded.members["packed"] = Member((n_bytes,), packing.TAIL.dtype, with_tail)
    return encoded


def encode_packed_rows(field: Field, indptr: np.ndarray, offsets: np.ndarray) -> Encoded:
    """Return all of a packed matrix but its bytes. `field` gives its types and its width."""
    index_type = np.promote_types(numpy_index_dtype(field.width), DTYPES[field.reader.dtypes[1]])
    entry = {
        "kind": "sparse",
        "packed": True,
        "dtype": str(field.dtype),
        "index": f"torch.{index_type}",
        "half": None,
    }
    members = {
        "shape": whole(np.array([len(indptr) - 1, field.width])),
        "indptr": whole(indptr.astype(numpy_index_dtype(indptr[-1]), copy=False)),
        "offsets": whole(offsets),
    }
    return Encoded(entry, members)


def _encode_csr(field: Field, read_blocks: ReadBlocks, *, compact: bool) -> Encoded:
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
    indptr = running_total(row_lengths)
    nnz = int(indptr[-1])
    indptr = indptr.astype(np.promote_types(index_type, numpy_index_dtype(nnz)))

    entry: Entry = {"kind": "sparse", "half": _half_type(field)}
    if compact:
        entry |= {"dtype": str(field.dtype), "index": f"torch.{index_type}"}
        last_column = np.array([max(field.width - 1, 0)])
        fitting = (dtype for dtype in _NARROW_INDEX_TYPES if _spans(dtype, last_column))
        index_type = next(fitting, numpy_index_dtype(field.width))
    if narrow_types:
        value_type = narrow_types[0]
    indices = (to_host_array(block.indices) for block in read_blocks())
    values = (to_host_array(block.values) for block in read_blocks())
    members = {
        "shape": whole(np.array(field.shape)),
        "format": whole(np.array(b"csr")),
        "_is_array": whole(np.array(True)),
        "indptr": whole(indptr),
        "indices": Member((nnz,), index_type, indices),
        "data": Member((nnz,), value_type, values),
    }
    return Encoded(entry, members)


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
    offsets = running_total([EncodedStrings.encode(block)[0] for block in strings.blocks()])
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
