"""Joining files into one that `load` maps, without holding their matrices in memory."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from jitsparse._csr import CSRMatrix, arrays_of, borrowed, concatenate, trusted
from jitsparse._data.dataset import SparseDataset
from jitsparse._io import npz
from jitsparse._io.contents import Contents, Request, encode_labels, labelled
from jitsparse._io.formats import opened
from jitsparse._ops.structure import Csr
from jitsparse._runtime.interop import from_numpy, index_type

BLOCK_ENTRIES = 1 << 22


def convert(
    inputs: Sequence[Path],
    output: Path,
    request: Request,
    force: bool,
    report: Callable[[float], object],
) -> None:
    """Stack the rows of `inputs` into `output`, calling `report` with each share of a file read."""
    if output.exists() and not force:
        raise FileExistsError(f"{output} exists; pass --force to replace it")
    folder = output.resolve().parent
    if output.is_dir() or not folder.is_dir():
        raise ValueError(f"cannot write {output}: it must be a file in a folder that exists")
    for path in inputs:
        path.stat()  # a mistyped name should fail before hours of work

    with tempfile.TemporaryFile(dir=folder) as first, tempfile.TemporaryFile(dir=folder) as second:
        indices, values = _Spill(first), _Spill(second)
        lengths, parts = [np.zeros(1, np.int64)], list[Contents]()
        for path in inputs:
            for block in _read(path, request, parts):
                rows = block.to_scipy()
                lengths.append(np.diff(rows.indptr))
                indices.append(rows.indices, index_type(rows.shape[1]))
                values.append(rows.data, rows.dtype)
                report(rows.shape[0] / parts[-1].shape[0] if rows.shape[0] else 0)
        indptr, width = np.concatenate(lengths).cumsum(), max(part.shape[1] for part in parts)
        indptr = indptr.astype(index_type(indptr[-1]))
        arrays = from_numpy(indptr), from_numpy(indices.map()), from_numpy(values.map())
        matrix = borrowed(Csr(*arrays, width), read_only=True)
        npz.write(labelled(matrix, *_join_labels(parts)), output, overwrite=force)


def _read(path: Path, request: Request, parts: list[Contents]) -> Iterator[CSRMatrix]:
    """Yield a file's blocks, having checked it against `parts` and added the rest of it to them."""
    with opened(path, dataclasses.replace(request, block_entries=BLOCK_ENTRIES)) as found:
        part = found if isinstance(found, Contents) else _unpack(found)
        for earlier in parts:
            _check_alike(earlier, part)
        named = any(earlier.columns for earlier in parts)  # one copy of the names is enough
        parts.append(dataclasses.replace(part, blocks=(), columns=None if named else part.columns))
        yield from part.blocks


def _unpack(dataset: SparseDataset) -> Contents:
    fields = dataset.fields
    if isinstance(fields, dict) or len(fields) > 2 or not isinstance(fields[0], CSRMatrix):
        raise ValueError("only a matrix, alone or followed by its labels, can be joined")
    contents = Contents.of(fields[0], classes=dataset.classes)
    if len(fields) == 2 and isinstance(fields[1], CSRMatrix):
        arrays_of(fields[1]).verify()
        contents.labels = fields[1]
    elif len(fields) == 2:
        contents.labels, names = encode_labels(fields[1])
        contents.classes = names or dataset.classes
    return contents


def _check_alike(earlier: Contents, part: Contents) -> None:
    narrow, wide = sorted((earlier, part), key=lambda contents: contents.shape[1])
    if narrow.shape[1] != wide.shape[1] and not narrow.open_ended:
        raise ValueError(
            f"it has {part.shape[1]} columns, but an earlier file has {earlier.shape[1]}"
        )
    if earlier.columns and part.columns and earlier.columns != part.columns:
        theirs, ours = next(
            p for p in zip(earlier.columns, part.columns, strict=True) if p[0] != p[1]
        )
        raise ValueError(f"it has the column {ours!r} where an earlier file has {theirs!r}")
    if _label_kind(earlier) != _label_kind(part):
        raise ValueError(
            f"it has {_label_kind(part)}, but an earlier file has {_label_kind(earlier)}"
        )


def _label_kind(part: Contents) -> str:
    if part.labels is None:
        return "no labels"
    if isinstance(part.labels, CSRMatrix):
        return "several labels a row"
    return "numeric labels" if part.classes is None else "named classes"


def _join_labels(parts: list[Contents]) -> tuple[Any, list | None]:
    labels: list[Any] = [part.labels for part in parts]
    if labels[0] is None:
        return None, None
    if isinstance(labels[0], CSRMatrix):
        width = max(matrix.shape[1] for matrix in labels)
        return concatenate([trusted(Csr(*arrays_of(m)[:3], width)) for m in labels]), None
    if parts[0].classes is None:
        return np.concatenate(labels), None
    codes: dict[Any, int] = {}  # files number the same classes differently
    for i, part in enumerate(parts):
        renumbered = [codes.setdefault(name, len(codes)) for name in part.classes or ()]
        labels[i] = np.array([*renumbered, -1])[labels[i]]
    return np.concatenate(labels), list(codes)


class _Spill:
    """An array that grows in a file, and widens its type when it must."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.dtype, self.start, self.size = file, np.dtype(bool), 0, 0

    def append(self, array: np.ndarray, dtype: Any) -> None:
        wider = np.result_type(self.dtype, dtype)
        if wider != self.dtype:
            narrow = self.map()
            self.file.write(bytes(-self.file.tell() % 64))
            self.dtype, self.start, self.size = wider, self.file.tell(), 0
            self.append(narrow, wider)
        for first in range(0, len(array), BLOCK_ENTRIES):
            self.file.write(np.ascontiguousarray(array[first : first + BLOCK_ENTRIES], wider).data)
        self.size += len(array)

    def map(self) -> np.ndarray:
        self.file.flush()
        if not self.size:
            return np.empty(0, self.dtype)
        return np.asarray(np.memmap(self.file, self.dtype, "r", self.start, (self.size,)))
