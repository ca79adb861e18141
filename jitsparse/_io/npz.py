"""SciPy's `.npz` files, and the members that `save` adds. docs/files.md gives the format."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import CSRMatrix, arrays_of, borrowed
from jitsparse._csr.convert import as_index, as_values
from jitsparse._data.dataset import SparseDataset
from jitsparse._data.samples import keys_of
from jitsparse._io import archive
from jitsparse._ops import structure
from jitsparse._ops.structure import Csr
from jitsparse._runtime import mapping
from jitsparse._runtime.interop import HALVES, as_tensor, literal

VERSION = 1
MANIFEST = "jitsparse"

_HALVES = {str(dtype): dtype for dtype in HALVES}


def write(dataset: SparseDataset, path: Path, overwrite: bool = True) -> None:
    fields, members, described = dataset.fields, dict[str, np.ndarray](), []
    main = next((key for key in keys_of(fields) if isinstance(fields[key], CSRMatrix)), ...)
    if main is ...:
        raise ValueError("only a dataset with a sparse field can be saved")
    for number, key in enumerate(keys_of(fields)):
        field, prefix = fields[key], "" if key == main else f"field{number}_"
        kind, arrays = _encode(field, f"field {key!r}")
        members |= {prefix + name: array for name, array in arrays.items()}
        half = str(field.dtype) if getattr(field, "dtype", None) in HALVES else None
        described.append({"name": key, "kind": kind, "prefix": prefix, "half": half})
    manifest = {
        "version": VERSION,
        "named": isinstance(fields, dict),
        "fields": described,
        "classes": dataset.classes,
    }
    # It comes first: were the directory cut short, the rest must not pass for a plain SciPy file.
    first = {MANIFEST: _to_json(manifest, "the names of the fields and classes")}
    archive.write(path, first | members, overwrite)


def _encode(field: Any, name: str) -> tuple[str, dict[str, np.ndarray]]:
    if isinstance(field, list):
        return "list", {"json": _to_json(field, name)}
    if not isinstance(field, CSRMatrix):
        return "dense", {"array": _to_array(as_tensor(field, name))}
    arrays_of(field).verify()
    indptr, indices, data = map(_to_array, arrays_of(field)[:3])
    arrays = {
        "format": np.array(b"csr"),
        "shape": np.array(field.shape),
        "_is_array": np.array(True),
    }
    return "sparse", arrays | {"indptr": indptr, "indices": indices, "data": data}


def _to_array(tensor: Tensor) -> np.ndarray:
    tensor = literal(tensor.detach().cpu())
    return np.from_dlpack(tensor.float() if tensor.dtype in HALVES else tensor)


def _to_json(value: Any, name: str) -> np.ndarray:
    try:
        text = json.dumps(value)
        faithful = _same(json.loads(text), value)
    except (TypeError, ValueError):
        faithful = False
    if not faithful:
        raise TypeError(
            f"cannot save {name}: nothing is pickled, so only strings, numbers, None, and lists "
            "and string-keyed dicts of them can be stored"
        )
    return np.frombuffer(text.encode(), np.uint8)


def _same(loaded: Any, value: Any) -> bool:
    """Tell whether JSON kept a value. It turns tuples into lists, and keys into strings."""
    if isinstance(loaded, list):
        return isinstance(value, list) and all(map(_same, loaded, value))
    if isinstance(loaded, dict):
        return list(loaded) == list(value) and all(map(_same, loaded.values(), value.values()))
    return True


def read(path: Path) -> SparseDataset:
    with open(path, "rb") as file, torch.inference_mode(False):  # so that writes are counted
        reader = archive.Reader(file)
        if MANIFEST not in reader.headers:
            from scipy.sparse import load_npz

            file.seek(0)
            return SparseDataset(load_npz(file))
        manifest = json.loads(reader.read(MANIFEST).tobytes())
        if manifest["version"] != VERSION:
            raise ValueError(
                f"it has format version {manifest['version']}, and this jitsparse reads version "
                f"{VERSION}; upgrade jitsparse"
            )
        fields = {field["name"]: _decode(reader, field, path) for field in manifest["fields"]}
        dataset = SparseDataset(fields) if manifest["named"] else SparseDataset(*fields.values())
    dataset.classes = manifest["classes"]
    return dataset


def _decode(reader: archive.Reader, field: dict[str, Any], path: Path) -> Any:
    prefix, half = field["prefix"], field["half"] and _HALVES[field["half"]]
    if field["kind"] == "list":
        return json.loads(reader.read(f"{prefix}json").tobytes())
    if field["kind"] == "dense":
        dense = reader.map(f"{prefix}array")
        return as_tensor(dense, "a dense field").to(half) if half else dense
    n_rows, n_columns = map(int, reader.read(f"{prefix}shape"))
    indptr, indices = (as_index(reader.map(prefix + n), n) for n in ("indptr", "indices"))
    values = as_values(reader.map(f"{prefix}data"), indices)
    structure.check_ends(indptr, n_rows, len(indices))
    return borrowed(Csr(indptr, indices, values, n_columns), True, str(path)).to(dtype=half)


def _reopen(path: Path, stamp: tuple[int, int]) -> SparseDataset:
    """Release 0.1 pickled a mapped dataset as a call of this function."""
    mapping.check_unchanged(path, stamp)
    return read(path)
