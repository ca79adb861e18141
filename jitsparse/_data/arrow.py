"""Arrow columns as matrices, arrays and codes. Memory is shared where the types allow."""

import sys
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from jitsparse._csr import CSRMatrix
from jitsparse._csr.convert import from_compressed
from jitsparse._data.naming import NO_NAMES, Names

if TYPE_CHECKING:
    import pyarrow as pa

SPARK_DENSE = 1  # the `type` of a vector that lists every value and no indices


class Place(NamedTuple):
    """Where some rows of a column come from, for errors."""

    title: str  # such as "column 'genes' of part-0.parquet"
    first_row: int = 0

    def refuse(self, row: int, problem: str) -> NoReturn:
        raise ValueError(f"{self.title}, row {self.first_row + row}: {problem}")


def is_arrow(source: object) -> bool:
    pa = sys.modules.get("pyarrow")
    return pa is not None and isinstance(source, pa.Array | pa.ChunkedArray)


def is_list(kind: "pa.DataType") -> bool:
    import pyarrow as pa

    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_vector(kind: "pa.DataType") -> bool:
    """Tell whether a type is Spark's vector, or another struct of `indices` and `values`."""
    import pyarrow as pa

    return pa.types.is_struct(kind) and {"indices", "values"} <= {field.name for field in kind}


def whole_column(column: "pa.ChunkedArray", place: Place) -> tuple[CSRMatrix | np.ndarray, Names]:
    """Return the values and the names of the field that a column is."""
    import pyarrow as pa

    column = pa.chunked_array([column]) if isinstance(column, pa.Array) else column
    if is_vector(column.type):
        vectors = _one_array(column)
        return vector_rows(vectors, stated_size(vectors), None, place), NO_NAMES
    if is_list(column.type):
        lists = _one_array(column)
        return dense_rows(lists, row_shape_of(lists), place), NO_NAMES
    return scalars(column, place)


def _one_array(column: "pa.ChunkedArray") -> "pa.Array":
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def scalars(column: "pa.ChunkedArray", place: Place) -> tuple[np.ndarray, Names]:
    """Return numbers as they are, and text or dates as codes, of which -1 stands for null."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = column.type
    if _is_number(kind):
        return _numbers(_one_array(column), place), NO_NAMES
    if pa.types.is_dictionary(kind):
        coded = column.combine_chunks()  # which gives the chunks one dictionary
        categories, codes = coded.dictionary, coded.indices.cast(pa.int64())
        categories = categories if _is_number(categories.type) else _as_text(categories, place)
    else:
        text = _as_text(column, place)
        categories = text.unique().drop_null().sort()
        codes = _one_array(pc.index_in(text, categories).cast(pa.int64()))
    is_ordered = getattr(kind, "ordered", False)
    names = Names(categories=categories.to_pylist(), is_ordered=is_ordered)
    return codes.fill_null(-1).to_numpy(zero_copy_only=False, writable=True), names


def _is_number(kind: "pa.DataType") -> bool:
    from pyarrow import types

    tests = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal
    return any(test(kind) for test in tests)


def _as_text(column: "pa.ChunkedArray", place: Place) -> "pa.ChunkedArray":
    import pyarrow as pa

    try:
        return column.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise ValueError(
            f"{place.title} has the type {column.type}, which no field can hold; choose the other "
            "columns with fields="
        ) from None


def _numbers(array: "pa.Array", place: Place) -> np.ndarray:
    """Return an array of numbers. If any is null, they are floats and that one is NaN."""
    import pyarrow as pa

    if not (_is_number(array.type) or pa.types.is_null(array.type)):
        raise ValueError(
            f"{place.title} must list numbers, but lists {array.type}; number them first, or "
            "choose the other columns with fields="
        )
    has_integer_nulls = array.null_count and not pa.types.is_floating(array.type)
    if pa.types.is_decimal(array.type) or pa.types.is_null(array.type) or has_integer_nulls:
        try:
            array = array.cast(pa.float64())
        except pa.ArrowInvalid:
            raise ValueError(
                f"{place.title} has nulls, which need floats, and integers too large for those; "
                "fill the nulls first"
            ) from None
    return array.to_numpy(zero_copy_only=False)


def _lengths(lists: "pa.Array", place: Place) -> np.ndarray:
    """Return the length of each list. A null one is empty."""
    import pyarrow.compute as pc

    if not is_list(lists.type):
        raise ValueError(f"{place.title} must hold lists; got {lists.type}")
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def row_shape_of(lists: "pa.Array") -> tuple[int, ...]:
    """Return the shape of the first row of lists, which may be nested."""
    if not is_list(lists.type):
        return ()
    items = lists.slice(0, 1).flatten()
    return (getattr(lists.type, "list_size", len(items)), *row_shape_of(items))


def dense_rows(lists: "pa.Array", row_shape: tuple[int, ...], place: Place) -> np.ndarray:
    """Return lists that all have one shape as an array."""
    items = lists
    lists_per_row = 1
    for expected in row_shape:
        lengths = _lengths(items, place)
        if (lengths != expected).any():
            position = int((lengths != expected).argmax())
            place.refuse(
                position // lists_per_row,
                f"the list has {lengths[position]} items, and the first has {expected}. Lists of "
                "unequal length are a sparse field: name them in fields= as 'COLUMNS:VALUES', or "
                "as 'COLUMNS:1' for ones",
            )
        items = items.flatten()
        lists_per_row *= expected
    return _numbers(items, place).reshape(len(lists), *row_shape)


def sparse_rows(
    columns: "pa.Array", values: "pa.Array | None", width: int | None, place: Place
) -> CSRMatrix:
    """Return the matrix of each row's columns and values, or ones. Repeats add up.

    Without a `width` it is just wide enough.
    """
    lengths = _lengths(columns, place)
    indices = _column_numbers(columns, lengths, place)
    if values is None:
        return _matrix(lengths, indices, np.ones(len(indices), np.float32), width, place)
    _check_equal(lengths, _lengths(values, place), place)
    return _matrix(lengths, indices, _numbers(values.flatten(), place), width, place)


def stated_size(vectors: "pa.StructArray") -> int | None:
    """Return the size of the first vector that has one."""
    sizes = _sizes(vectors)
    known = sizes[sizes >= 0]
    return int(known[0]) if len(known) else None


def _parts_of(vectors: "pa.StructArray") -> dict[str, "pa.Array"]:
    """Return the arrays of a struct by name. They are null where it is."""
    return dict(zip((field.name for field in vectors.type), vectors.flatten(), strict=True))


def _is_spark_dense(parts: dict[str, "pa.Array"]) -> np.ndarray:
    import pyarrow as pa

    if "type" not in parts or not pa.types.is_integer(parts["type"].type):
        return np.zeros(len(parts["values"]), bool)
    return parts["type"].fill_null(0).to_numpy() == SPARK_DENSE


def _sizes(vectors: "pa.StructArray") -> np.ndarray:
    """Return the size that each vector states, or -1."""
    import pyarrow as pa
    import pyarrow.compute as pc

    parts = _parts_of(vectors)
    if "size" not in parts:
        return np.full(len(vectors), -1)
    sizes = parts["size"].cast(pa.int64()).fill_null(-1).to_numpy()
    n_values = pc.list_value_length(parts["values"]).fill_null(0).to_numpy()
    return np.where(_is_spark_dense(parts), n_values, sizes)


def vector_rows(
    vectors: "pa.StructArray", size: int | None, n_features: int | None, place: Place
) -> CSRMatrix:
    """Return the matrix of some vectors. Those that state a size must state `size`."""
    sizes = _sizes(vectors)
    is_other_size = (sizes >= 0) & (sizes != size)
    if is_other_size.any():
        row = int(is_other_size.argmax())
        place.refuse(row, f"the vector has size {sizes[row]}, and the first has size {size}")
    width = n_features if size is None else size
    parts = _parts_of(vectors)
    is_dense = _is_spark_dense(parts)
    if not is_dense.any():
        return sparse_rows(parts["indices"], parts["values"], width, place)

    # Spark stores each vector in its shorter form, so that one column has both.
    index_lengths = _lengths(parts["indices"], place)
    lengths = _lengths(parts["values"], place)
    _check_equal(index_lengths, np.where(is_dense, 0, lengths), place)
    values = _numbers(parts["values"].flatten(), place)
    rows = np.repeat(np.arange(len(vectors)), lengths)
    indices = np.arange(len(values)) - (lengths.cumsum() - lengths)[rows]
    is_listed = ~is_dense[rows]
    indices[is_listed] = _column_numbers(parts["indices"], index_lengths, place)
    is_kept = is_listed | (values != 0)
    kept_lengths = np.bincount(rows[is_kept], minlength=len(vectors))
    return _matrix(kept_lengths, indices[is_kept], values[is_kept], width, place)


def _check_equal(n_columns: np.ndarray, n_values: np.ndarray, place: Place) -> None:
    if (n_columns != n_values).any():
        row = int((n_columns != n_values).argmax())
        place.refuse(row, f"it lists {n_columns[row]} columns, but {n_values[row]} values")


def _column_numbers(columns: "pa.Array", lengths: np.ndarray, place: Place) -> np.ndarray:
    import pyarrow as pa

    indices = columns.flatten()
    if indices.null_count:
        entry = indices.is_null().index(True).as_py()
        place.refuse(_row_of(entry, lengths), "it lists a null column")
    if not len(indices):  # lists that are all empty may have no type
        return np.empty(0, np.int32)
    if not pa.types.is_integer(indices.type):
        raise ValueError(f"{place.title} must list columns by number; got {indices.type}")
    return indices.to_numpy()


def _row_of(entry: int, lengths: np.ndarray) -> int:
    return int(np.searchsorted(lengths.cumsum(), entry, "right"))


def _matrix(
    lengths: np.ndarray, indices: np.ndarray, values: np.ndarray, width: int | None, place: Place
) -> CSRMatrix:
    if indices.min(initial=0) < 0:
        entry = int((indices < 0).argmax())
        place.refuse(_row_of(entry, lengths), f"it lists the negative column {indices[entry]}")
    needed = int(indices.max()) + 1 if len(indices) else 0
    if width is not None and needed > width:
        entry = int((indices >= width).argmax())
        problem = f"it lists column {indices[entry]}, but there are only {width} columns"
        place.refuse(_row_of(entry, lengths), problem)
    indptr = np.append(0, lengths.cumsum())
    shape = len(lengths), needed if width is None else width
    return from_compressed(indptr, indices, values, shape)
