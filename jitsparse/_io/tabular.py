"""The fields of an Arrow table or of Parquet files, read one column at a time."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jitsparse._csr import CSRMatrix
from jitsparse._data import arrow
from jitsparse._data.arrow import Place
from jitsparse._data.naming import Names
from jitsparse._io.contents import Blocks, Contents, DenseBlocks, NamedValues
from jitsparse._io.options import Options

if TYPE_CHECKING:
    import pyarrow as pa

ONES = "1"  # in "tags:1"

#: Some rows of each of the columns that were asked for, and where they come from.
Rows = tuple[list["pa.Array"], Place]


class Source(Protocol):
    schema: "pa.Schema"
    n_rows: int

    def read(self, columns: list[str]) -> Iterator[Rows]:
        """Yield all rows of some columns, in at least one piece."""


class InMemory:
    def __init__(self, table: "pa.Table") -> None:
        self.table = table
        self.schema = table.schema
        self.n_rows = len(table)

    def read(self, columns: list[str]) -> Iterator[Rows]:
        first_row = 0
        batches = [batch for batch in self.table.select(columns).to_batches() if len(batch)]
        for batch in batches or [no_rows(self.schema, columns)]:
            yield batch.columns, Place(f"column {columns[0]!r}", first_row)
            first_row += len(batch)


def no_rows(schema: "pa.Schema", columns: list[str]) -> "pa.RecordBatch":
    import pyarrow as pa

    return pa.record_batch([pa.array([], schema.field(name).type) for name in columns], columns)


class _Wanted(NamedTuple):
    """A field: one column, or a list of columns and what holds their values."""

    column: str
    values: str | None = None


def read(source: Source, options: Options) -> Contents:
    options.allow("Parquet and Arrow", "labels", "layer", "n_features", "fields")
    options.refuse_layer_with_fields(options.layer)
    is_keyed = options.labels is None and options.layer is None
    if not is_keyed:
        places = [options.layer or _only_vectors(source.schema), *options.label_columns]
        options = Options(n_features=options.n_features, fields=places, file=options.file)
    fields = (_field(source, wanted, options) for wanted in _choose(source.schema, options))
    return Contents(fields, is_keyed=is_keyed)


def _only_vectors(schema: "pa.Schema") -> str:
    names = [field.name for field in schema if arrow.is_vector(field.type)]
    if len(names) != 1:
        raise ValueError(
            f"say which of {schema.names} is the matrix: pass layer='NAME' for vectors, or "
            "layer='COLUMNS:VALUES' for two lists"
        )
    return names[0]


def _choose(schema: "pa.Schema", options: Options) -> list[_Wanted]:
    names = schema.names
    catalogue = {name: _Wanted(name) for name in names}
    if not names or len(catalogue) < len(names):
        raise ValueError(f"it must have columns, each with a name of its own; got {names}")
    if options.fields is None:
        return list(catalogue.values())
    for place in options.places:
        column, _, values = place.rpartition(":")
        if place not in catalogue and column in names and values in (*names, ONES):
            catalogue[place] = _Wanted(column, values)
    chosen = list(options.choose(catalogue).values())
    if len({wanted.column for wanted in chosen}) < len(chosen):
        raise ValueError(f"each field is keyed by its first column, so {options.places} collide")
    return chosen


def _field(source: Source, wanted: _Wanted, options: Options) -> NamedValues:
    import pyarrow as pa

    name = wanted.column
    kind = source.schema.field(name).type
    if wanted.values is not None:
        return _paired_lists(source, wanted, options.n_features)
    if arrow.is_vector(kind):
        return _vectors(source, name, options.n_features)
    if arrow.is_list(kind):
        return _dense_lists(source, name), Names(label=name)
    column = pa.chunked_array([array for (array,), _ in source.read([name])], kind)
    values, names = arrow.scalars(column, Place(f"column {name!r}"))
    return values, names._replace(label=name)


def _paired_lists(source: Source, wanted: _Wanted, n_features: int | None) -> NamedValues:
    def block_of(rows: Rows) -> CSRMatrix:
        arrays, place = rows
        values = None if wanted.values == ONES else arrays[1]
        return arrow.sparse_rows(arrays[0], values, n_features, place)

    columns = [wanted.column] if wanted.values == ONES else [wanted.column, str(wanted.values)]
    blocks = map(block_of, source.read(columns))
    names = Names(label=wanted.column, open_ended=n_features is None)
    return _as_wide_as_needed(blocks, source.n_rows), names


def _vectors(source: Source, name: str, n_features: int | None) -> NamedValues:
    size = None
    if "size" in [field.name for field in source.schema.field(name).type]:
        sizes = (arrow.stated_size(vectors) for (vectors,), _ in source.read([name]))
        size = next((size for size in sizes if size is not None), None)
    blocks = (
        arrow.vector_rows(vectors, size, n_features, place)
        for (vectors,), place in source.read([name])
    )
    names = Names(label=name, open_ended=size is None and n_features is None)
    return _as_wide_as_needed(blocks, source.n_rows), names


def _as_wide_as_needed(blocks: Iterator[CSRMatrix], n_rows: int) -> Blocks:
    first = next(blocks)
    if first.shape[0] == n_rows:
        return Blocks.of(first)
    matrix = Blocks([], (n_rows, 0))

    def widen(block: CSRMatrix) -> CSRMatrix:
        matrix.shape = n_rows, max(matrix.shape[1], block.shape[1])
        return block

    matrix.blocks = map(widen, itertools.chain([first], blocks))
    return matrix


def _dense_lists(source: Source, name: str) -> DenseBlocks:
    pieces = source.read([name])
    first_piece = next(pieces)
    (first_lists,), _ = first_piece
    row_shape = arrow.row_shape_of(first_lists)
    blocks = (
        arrow.dense_rows(lists, row_shape, place)
        for (lists,), place in itertools.chain([first_piece], pieces)
    )
    is_whole = len(first_lists) == source.n_rows
    return DenseBlocks(list(blocks) if is_whole else blocks, (source.n_rows, *row_shape))
