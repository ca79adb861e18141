"""A dataset in a few lines of text. No entry of a matrix is read."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import cast

import torch

from jitsparse._csr import CSRMatrix, unread_arrays_of
from jitsparse._csr.sources import Computed
from jitsparse._data.field import Field
from jitsparse._data.table import Table
from jitsparse._ops.packing import Packed
from jitsparse._runtime import mapping

MOST_SHOWN = 4  # categories or files


def describe(title: str, table: Table) -> str:
    """Return the size of a table, and a line for each field."""
    lines = {table.label(key): describe_field(field) for key, field in table.fields.items()}
    n_columns = table.main.width if table.has_matrix else None
    return layout(title, len(table), n_columns, lines)


def layout(title: str, n_rows: int, n_columns: int | None, lines: Mapping[Hashable, str]) -> str:
    """Put the descriptions of some fields below a heading, each beside its label."""
    heading = f"{title}: {counted(n_rows, 'row')}"
    if n_columns is not None:
        heading += f", {counted(n_columns, 'column')}"
    width = max(len(str(label)) for label in lines)
    return "\n".join([heading, *(f"  {label!s:<{width}}  {line}" for label, line in lines.items())])


def describe_field(field: Field) -> str:
    if field.is_list:
        return "list"
    dtype = str(field.dtype).removeprefix("torch.")
    if field.is_sparse:
        entries = counted(field.count_stored_entries(), "entry", "entries")
        entries = entries if field.shows_all_entries else f"at most {entries}"
        return f"sparse {dtype}, {counted(field.width, 'column')}, {entries}, {_storage(field)}"
    categories = field.names.categories
    if categories is not None:
        count = counted(len(categories), "category", "categories")
        return f"{dtype}, {count}: {_first_few(map(repr, categories[: MOST_SHOWN + 1]))}"
    row_shape = " x ".join(map(str, field.reader.row_shape or ()))
    return f"{dtype}, {row_shape} a row" if row_shape else dtype


def counted(count: int, one: str, several: str | None = None) -> str:
    """Return a number with its noun."""
    return f"1 {one}" if count == 1 else f"{count:,} {several or one + 's'}"


def _first_few(items: Iterable[str]) -> str:
    listed = list(items)
    return ", ".join(listed if len(listed) <= MOST_SHOWN else [*listed[:MOST_SHOWN], "..."])


def _storage(field: Field) -> str:
    return _first_few(dict.fromkeys(_storage_of_chunks(field)))


def _storage_of_chunks(field: Field) -> Iterator[str]:
    for data, _ in field.reader.chunks:
        if isinstance(data, Computed):
            yield f"computed from rows {_storage(cast(Field, data.stored))}"
        else:
            yield _storage_of_matrix(data, field.reader.dtypes)


def _storage_of_matrix(matrix: CSRMatrix | Packed, batch_dtypes: Sequence[torch.dtype]) -> str:
    arrays = matrix if isinstance(matrix, Packed) else unread_arrays_of(matrix)
    if not arrays.indptr.is_cpu:
        return f"on {arrays.indptr.device}"
    file = mapping.file_of(arrays.indptr)
    place = "memory" if file is None else file.path.name
    if isinstance(arrays, Packed):
        return f"packed in {place}"
    if file is None:
        return "in memory"
    stored_bytes = arrays.values.itemsize + arrays.indices.itemsize
    is_narrowed = stored_bytes < sum(dtype.itemsize for dtype in batch_dtypes)
    return f"compact in {place}" if is_narrowed else f"mapped from {place}"
