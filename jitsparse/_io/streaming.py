"""Saving pieces as they come, without holding more than one.

An archive can take one member at a time. So the largest field goes straight into it, and the others
wait in spills.
"""

import contextlib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import CSRMatrix, arrays_of
from jitsparse._data import joining
from jitsparse._data.dataset import SparseDataset
from jitsparse._data.field import Field
from jitsparse._data.naming import NO_NAMES
from jitsparse._data.readers import Chunk, DenseReader, EncodedStrings, SparseReader
from jitsparse._data.table import NO_KEY, Table
from jitsparse._data.table_dataset import table_of_samples
from jitsparse._io import archive, npz_writing
from jitsparse._io.archive import whole
from jitsparse._io.npz_writing import Encoded, Storage, encode_values, prefix_of, title_of
from jitsparse._io.spills import Packer, Spill, SpilledMatrix, running_total
from jitsparse._ops import packing
from jitsparse._runtime.interop import to_host_array

NO_ROWS = np.arange(0)


def write(pieces: Iterable[object], path: Path, storage: Storage) -> None:
    """Write batches or datasets as one file."""
    with archive.creating(path) as writer, contextlib.ExitStack() as files:
        stream: _Stream | None = None
        empty_table = None
        number = 0
        for piece in pieces:  # `enumerate` would keep a piece while the next is being made
            with torch.no_grad():
                table = _table_of(piece, number)
                if len(table):
                    stream = stream or _Stream(table, writer, path, storage, files)
                    stream.add(table, number)
                elif empty_table is None:  # an empty list has no type, so it need not fit
                    empty_table = table
            del piece, table
            number += 1  # noqa: SIM113
        if stream is None:
            if empty_table is None:
                raise ValueError("there is nothing to save: the iterable gave no piece")
            stream = _Stream(empty_table, writer, path, storage, files)
        with torch.no_grad():
            stream.finish()


def _table_of(piece: object, number: int) -> Table:
    if isinstance(piece, SparseDataset):
        return table_of_samples(piece)
    try:
        if isinstance(piece, Mapping) and not hasattr(piece, "tocsr"):  # SciPy's DOK is a dict
            dataset = SparseDataset({key: _on_host(value) for key, value in piece.items()})
        else:
            fields = piece if isinstance(piece, tuple | list) else [piece]
            dataset = SparseDataset(*map(_on_host, fields))
    except (TypeError, ValueError) as error:
        error.add_note(f"It was raised for piece {number}, which must be a batch or a dataset.")
        raise
    return table_of_samples(dataset)


def _on_host(value: object) -> Any:
    return value.detach().to("cpu") if isinstance(value, Tensor | CSRMatrix) else value


class _Stream:
    """The file so far."""

    def __init__(
        self,
        first: Table,
        writer: archive.Writer,
        path: Path,
        storage: Storage,
        files: contextlib.ExitStack,
    ) -> None:
        """`files` closes whatever is opened here."""
        self.writer = writer
        self.storage = storage
        #: A table of no rows that has the types and names of all pieces so far.
        self.header = _without_rows(first)
        self.missing: dict[Hashable, list[np.ndarray]] = {key: [] for key in first.fields}
        self.n_rows = 0
        self.open_member = files.enter_context(contextlib.ExitStack())

        def new_spill() -> Spill:
            return files.enter_context(Spill(path.resolve().parent))

        self.row_names = _SpilledStrings(new_spill())
        self.sinks: dict[Hashable, _Sink] = {}
        direct_key = _largest_key(first, storage)
        for key, field in self.header.fields.items():
            prefix = prefix_of(first, key)
            if field.is_list:
                self.sinks[key] = _KeptList()
            elif key != direct_key:
                kind = _SpilledSparse if field.is_sparse else _SpilledDense
                self.sinks[key] = kind(new_spill(), field)
            else:
                direct = _DirectSparse if field.is_sparse else _DirectDense
                self.sinks[key] = direct(writer, prefix, field, self.open_member)

    def add(self, piece: Table, number: int) -> None:
        if not _are_alike_and_unnamed(piece, self.header):
            piece = self._fitted(piece, number)
            self.header = _without_rows(piece)
        for key, field in piece.fields.items():
            for block in _blocks_of(field):
                self.sinks[key].add(block)
            if field.missing is not None:
                self.missing[key].append(self.n_rows + np.flatnonzero(field.missing))
        if piece.row_names is not None:
            for names in piece.row_names.blocks():
                self.row_names.add(names)
        self.n_rows += len(piece)

    def _fitted(self, piece: Table, number: int) -> Table:
        """Return a piece with the columns, codes and types of the earlier ones, or raise."""
        titles = ["the first piece", f"piece {number}"]
        joined = joining.join([self.header, piece], "exact", titles=titles)
        for key, field in joined.fields.items():
            first = self.header.fields[key]
            if not field.is_list and (field.dtype, field.is_sparse) != (
                first.dtype,
                first.is_sparse,
            ):
                raise ValueError(
                    f"{title_of(joined, key)} is {_type_of(piece.fields[key])} in piece {number}, "
                    f"but {_type_of(first)} in the first piece; give all pieces the same types"
                )
        return joined

    def finish(self) -> None:
        header = self.header
        encoded = {}
        for key, field in header.fields.items():
            values = self.sinks[key].finish(field)
            if isinstance(values, Field):
                values = encode_values(values, title_of(header, key), self.storage)
            if self.missing[key]:
                is_missing = np.zeros(self.n_rows, bool)
                is_missing[np.concatenate(self.missing[key])] = True
                values.members["missing"] = whole(is_missing)
            encoded[key] = values
        self.open_member.close()
        row_names = None if header.row_names is None else self.row_names.finish()
        for name, member in npz_writing.all_members(header, encoded, row_names).items():
            self.writer.add(name, member)


def _blocks_of(field: Field) -> Iterable[Any]:
    """Return checked blocks of a field. A matrix that it shows as it is needs no copy."""
    if not isinstance(field.original, CSRMatrix):
        return field.blocks()
    arrays_of(field.original).verify()
    return [field.original]


def _are_alike_and_unnamed(first: Table, second: Table) -> bool:
    """Tell whether two tables need no lining up, as is usual for batches."""
    for table in first, second:
        has_names = any(field.names != NO_NAMES for field in table.fields.values())
        if has_names or table.row_names is not None:
            return False
    return _types_of(first) == _types_of(second)


def _types_of(table: Table) -> dict[Hashable, tuple]:
    return {key: (field.reader.schema, field.reader.dtypes) for key, field in table.fields.items()}


def _type_of(field: Field) -> str:
    return f"{'sparse' if field.is_sparse else 'dense'} {field.dtype}"


def _without_rows(table: Table) -> Table:
    """Return a table that has the types and names of another, and none of its memory."""
    fields = {}
    for key, field in table.fields.items():
        no_rows = field.read(NO_ROWS)
        if field.names.categories is not None:  # later pieces may bring any number of them
            no_rows = no_rows.long()
        fields[key] = Field.of(no_rows, field.names)
    row_names = None if table.row_names is None else Field.of([])
    return replace(table, fields=fields, row_names=row_names)


def _largest_key(table: Table, storage: Storage) -> Hashable:
    """Return the key of the largest field that is one member of a file, or else `NO_KEY`."""
    sizes = {
        key: field.nbytes
        for key, field in table.fields.items()
        if field.is_dense or (field.is_sparse and storage == "packed")
    }
    return max(sizes, key=sizes.__getitem__, default=NO_KEY)


class _Sink(Protocol):
    """Takes the blocks of one field."""

    def add(self, block: Any) -> None: ...

    def finish(self, header: Field) -> Field | Encoded:
        """Return a field of all blocks, or if they are in the file already, what it still lacks."""


class _DirectDense:
    def __init__(
        self, writer: archive.Writer, prefix: str, header: Field, stack: contextlib.ExitStack
    ) -> None:
        no_rows = to_host_array(header.read())
        self.append = stack.enter_context(writer.growing(f"{prefix}array", no_rows))

    def add(self, block: Tensor) -> None:
        self.append(to_host_array(block))

    def finish(self, header: Field) -> Encoded:
        return Encoded(npz_writing.dense_entry(header), {})


class _DirectSparse:
    def __init__(
        self, writer: archive.Writer, prefix: str, header: Field, stack: contextlib.ExitStack
    ) -> None:
        append = stack.enter_context(writer.growing(f"{prefix}packed", packing.TAIL[:0]))
        self.packer = Packer(append)

    def add(self, block: CSRMatrix) -> None:
        self.packer.add(arrays_of(block))

    def finish(self, header: Field) -> Encoded:
        return npz_writing.encode_packed_rows(header, *self.packer.finish())


class _SpilledDense:
    def __init__(self, spill: Spill, header: Field) -> None:
        self.spill = spill
        spill.add(to_host_array(header.read()))

    def add(self, block: Tensor) -> None:
        self.spill.append(to_host_array(block))

    def finish(self, header: Field) -> Field:
        (rows,) = self.spill.mapped()
        return Field(DenseReader([Chunk(rows)], header.dtype))


class _SpilledSparse:
    def __init__(self, spill: Spill, header: Field) -> None:
        self.matrix = SpilledMatrix(spill)

    def add(self, block: CSRMatrix) -> None:
        self.matrix.add(arrays_of(block))

    def finish(self, header: Field) -> Field:
        packed = self.matrix.finish(header.width, header.dtype)
        return Field(SparseReader([Chunk(packed)], *header.reader.dtypes))


class _KeptList:
    """A file holds a list as one JSON text, so it stays in memory."""

    def __init__(self) -> None:
        self.items: list = []

    def add(self, block: list) -> None:
        self.items += block

    def finish(self, header: Field) -> Field:
        return Field.of(self.items)


class _SpilledStrings:
    def __init__(self, spill: Spill) -> None:
        self.spill = spill
        self.lengths: list[np.ndarray] = []
        spill.add(np.empty(0, np.uint8))

    def add(self, strings: list[str]) -> None:
        lengths, text = EncodedStrings.encode(strings)
        self.lengths.append(lengths)
        self.spill.append(text)

    def finish(self) -> Field:
        self.spill.add(running_total(self.lengths))
        text, offsets = self.spill.mapped()
        return Field.of(EncodedStrings(offsets, text))
