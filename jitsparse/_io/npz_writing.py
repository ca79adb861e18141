"""Turning a table into the members of an `.npz` file, none of which need fit in memory."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from jitsparse._csr import arrays_of
from jitsparse._data.column_data import ColumnData
from jitsparse._data.field import Field
from jitsparse._data.parts import EncodedStrings
from jitsparse._io.archive import Member, whole
from jitsparse._ops import packing
from jitsparse._ops.structure import Csr
from jitsparse._runtime.dtypes import DTYPES, HALVES, numpy_index_dtype
from jitsparse._runtime.interop import to_host_array

#: How sparse fields are stored.
Storage = Literal["plain", "compact", "packed"]

_WHOLE_TYPES = [np.dtype(f"{kind}{size}") for size in (1, 2, 4) for kind in "ui"]


def encode_field(
    field: Field, name: str, storage: Storage, report: Callable[[float], object]
) -> tuple[dict[str, Any], dict[str, Member]]:
    """Return what the manifest says about a field, and its members. `report` gets progress."""
    if field.is_list:
        items = field.read()
        return {"kind": "list", "half": None}, {"json": whole(to_json(items, name))}
    described: dict[str, Any] = {"half": str(field.dtype) if field.dtype in HALVES else None}
    if field.is_sparse:
        blocks = _reporting(field, 2 if storage == "packed" else 3, report)
        if storage == "packed":
            types, members = _encode_packed(field, blocks)
        else:
            types, members = _encode_sparse(field, storage == "compact", blocks)
        shape = {"shape": whole(np.array([len(field), field.width]))}
        return described | {"kind": "sparse"} | types, shape | members
    empty = to_host_array(field.read(np.arange(0)))
    array = Member((len(field), *empty.shape[1:]), empty.dtype, map(to_host_array, field.blocks()))
    return described | {"kind": "dense"}, {"array": array}


def _reporting(
    field: Field, passes: int, report: Callable[[float], object]
) -> Callable[[], Iterator[Csr]]:
    """Return what reads a field's blocks, and reports the share of all passes that is done."""
    rows_read = 0

    def blocks() -> Iterator[Csr]:
        nonlocal rows_read
        for block in field.blocks():
            yield arrays_of(block)
            rows_read += block.shape[0]
            report(rows_read / max(passes * len(field), 1))

    return blocks


def _encode_packed(
    field: Field, blocks: Callable[[], Iterator[Csr]]
) -> tuple[dict[str, Any], dict[str, Member]]:
    """Read the field once to size its rows, and again to pack them."""
    lengths, sizes = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]
    for block in blocks():
        lengths.append(np.diff(to_host_array(block.indptr)))
        sizes.append(np.diff(packing.row_offsets(block)))
    indptr, offsets = (np.concatenate(own).cumsum() for own in (lengths, sizes))
    rows = (
        packing.pack(block, np.append(0, own.cumsum()))
        for block, own in zip(blocks(), sizes[1:], strict=True)
    )
    size = int(offsets[-1]) + len(packing.TAIL)
    index = np.promote_types(DTYPES[block.indices.dtype], numpy_index_dtype(field.width))
    types = {"dtype": str(field.dtype), "index": f"torch.{index}", "half": None}
    return {"packed": True, "checks": True} | types, {
        "indptr": whole(indptr.astype(numpy_index_dtype(indptr[-1]), copy=False)),
        "offsets": whole(offsets),
        "packed": Member((size,), packing.TAIL.dtype, itertools.chain(rows, [packing.TAIL])),
    }


def _encode_sparse(
    field: Field, compact: bool, blocks: Callable[[], Iterator[Csr]]
) -> tuple[dict[str, Any], dict[str, Member]]:
    """Read the field once to size it, and again for each of its two long arrays."""
    value_type = np.dtype(np.float32) if field.dtype in HALVES else DTYPES[field.dtype]
    index = np.dtype(np.int32)
    fitting = [t for t in _WHOLE_TYPES if compact and t.itemsize < value_type.itemsize]
    lengths = [np.zeros(1, np.int64)]
    for block in blocks():
        lengths.append(np.diff(to_host_array(block.indptr)))
        index = np.promote_types(index, DTYPES[block.indices.dtype])
        while fitting and not _holds(fitting[0], to_host_array(block.values)):
            del fitting[0]
        fitting[1:] = [t for t in fitting[1:] if _spans(t, to_host_array(block.values))]
    indptr = np.concatenate(lengths).cumsum()
    nnz, narrowed = int(indptr[-1]), {}
    indptr = indptr.astype(np.promote_types(index, numpy_index_dtype(nnz)))
    if compact:
        narrowed = {"dtype": str(field.dtype), "index": f"torch.{index}"}
        last = np.array([max(field.width - 1, 0)])
        index = next(
            (t for t in _WHOLE_TYPES[:3:2] if _spans(t, last)), numpy_index_dtype(field.width)
        )
    return narrowed, {
        "format": whole(np.array(b"csr")),
        "_is_array": whole(np.array(True)),
        "indptr": whole(indptr),
        "indices": Member((nnz,), index, (to_host_array(block.indices) for block in blocks())),
        "data": Member(
            (nnz,), [*fitting, value_type][0], (to_host_array(b.values) for b in blocks())
        ),
    }


def _spans(dtype: np.dtype, values: np.ndarray) -> bool:
    limits = np.iinfo(dtype)
    return limits.min <= values.min(initial=0).item() and values.max(initial=0).item() <= limits.max


def _holds(dtype: np.dtype, values: np.ndarray) -> bool:
    """Tell whether values come back from an integer type bit for bit, as -0.0 does not."""
    return _spans(dtype, values) and (
        values.astype(dtype).astype(values.dtype).tobytes() == values.tobytes()
    )


def encode_names(axis: str, strings: Field) -> dict[str, Member]:
    lengths = [np.zeros(1, np.int64), *(EncodedStrings.encode(own)[0] for own in strings.blocks())]
    offsets = np.concatenate(lengths).cumsum()
    text = (EncodedStrings.encode(own)[1] for own in strings.blocks())
    return {
        f"{axis}_names_offsets": whole(offsets),
        f"{axis}_names_text": Member((int(offsets[-1]),), np.dtype(np.uint8), text),
    }


def encode_column_data(data: ColumnData, name: str) -> dict[str, Member]:
    """Return a member for each array, by its number: itself, or JSON if it holds objects."""
    return {
        f"column_data{number}_{'json' if array.dtype == object else 'array'}": whole(
            to_json(array.tolist(), f"column_data[{key!r}] of {name}")
            if array.dtype == object
            else array
        )
        for number, (key, array) in enumerate(data.items())
    }


def to_json(value: Any, name: str) -> np.ndarray:
    try:
        text = json.dumps(value, default=_as_python)
        faithful = _same(json.loads(text), value)
    except (TypeError, ValueError):
        faithful = False
    if not faithful:
        raise TypeError(
            f"cannot save {name}: nothing is pickled, so only strings, numbers, None, and lists "
            "and string-keyed dicts of them can be stored. Convert dates or intervals to strings"
        )
    return np.frombuffer(text.encode(), np.uint8)


def _as_python(value: Any) -> Any:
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
