"""`SparseDataset`, and `concat`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jitsparse._data import column_data, describing, exporting, joining, reindexing
from jitsparse._data.attributes import AttributeDict, Fields
from jitsparse._data.field import Field, RowNames
from jitsparse._data.joining import Join
from jitsparse._data.naming import check_index, checked_names
from jitsparse._data.sharing import SharedNames
from jitsparse._data.sources import FieldSource, is_anndata, with_sources
from jitsparse._data.table import NO_KEY, Table
from jitsparse._data.table_dataset import TableDataset, table_behind, table_of_samples
from jitsparse._runtime.hints import Position, Positions

if TYPE_CHECKING:
    from anndata import AnnData


class SparseDataset(TableDataset):
    """A map-style dataset of aligned fields, sparse or not.

    ``dataset[i]`` is one sample, in which a sparse row is a COO vector. ``dataset[rows]`` is a
    batch, for any `rows` that `select_rows` takes. A plain `DataLoader` needs no collate function.

    Parameters
    ----------
    *fields : matrix, array, tensor, pandas column, list or SparseDataset
        Fields of equal length, which give tuples, or one mapping of them, which gives dicts.
        pandas objects are read by position. Lists of numbers become tensors, and lists of anything
        else arrive as lists. If a sparse field is on a GPU, the dense fields are moved there. A
        dataset brings its fields with their names.

    Attributes
    ----------
    fields : tuple or dict
        The fields: each a `CSRMatrix`, a tensor, a read-only NumPy array or a list. A view gives
        copies of its dense fields, and matrices that are read only when they are used.
    row_names, column_names : sequence of str, or None
        The columns are those of the first sparse field. Both can be assigned.
    column_data : dict
        Arrays with one value for each column, such as those of an AnnData's ``var``. It can be
        assigned.
    categories : dict
        For each label column of codes, their names. Assign it by column, or by a field's key.
    classes : list or None
        Short for the one list in `categories`, if there is only one.

    Examples
    --------
    >>> dataset = js.SparseDataset(scipy.sparse.eye_array(3), [7, 8, 9], ["a", "b", "c"])
    >>> x, y, names = dataset[[2, 0]]
    >>> x.shape, y, names
    (torch.Size([2, 3]), tensor([9, 7]), ['c', 'a'])
    """

    def __init__(self, *fields: FieldSource | Mapping[Any, FieldSource]) -> None:
        first = fields[0] if len(fields) == 1 else None
        sources: list[tuple[Hashable, object]]
        if isinstance(first, Mapping) and not hasattr(first, "tocsr"):  # SciPy's DOK is a dict
            sources, is_keyed = list(first.items()), True
        else:
            sources, is_keyed = [(None, field) for field in fields], False
        if not sources:
            raise ValueError("SparseDataset needs at least one field")
        self._table = with_sources(Table({}, is_keyed), sources)

    def __repr__(self) -> str:
        if "_table" not in vars(self):  # a subclass that has not called `__init__` yet
            return super().__repr__()
        return describing.describe(type(self).__name__, self._table)

    @property
    def fields(self) -> Any:
        if self._table.is_keyed:
            return Fields(self)
        return tuple(field.shown() for field in self._table.fields.values())

    @property
    def row_names(self) -> Sequence[str] | None:
        field = self._table.row_names
        if field is None:
            return None
        return RowNames(field) if field.original is None else field.original

    @row_names.setter
    def row_names(self, names: Iterable[str] | None) -> None:
        if names is None:
            field = None
        elif isinstance(names, RowNames) and len(names) == len(self._table):
            field = names.field
        else:
            field = Field.of(checked_names(names, len(self._table), "row"))
        self._table = replace(self._table, row_names=field)

    @property
    def column_names(self) -> list[str] | None:
        return self._table.main.names.columns if self._table.has_matrix else None

    @column_names.setter
    def column_names(self, names: Iterable[str] | None) -> None:
        table = self._table
        if names is not None:
            columns = checked_names(names, table.main.width, "column")
            self._table = table.with_layers_named(columns=columns)
        elif table.has_matrix:
            self._table = table.with_layers_named(columns=None)

    @property
    def column_data(self) -> dict[str, np.ndarray]:
        data = self._table.main.names.column_data if self._table.has_matrix else None
        return AttributeDict(self, "column_data", data or {})

    @column_data.setter
    def column_data(self, data: Mapping[str, Any] | None) -> None:
        main = self._table.main
        arrays = None
        if data is not None:
            arrays = column_data.checked(data, main.width)
            for key, values in data.items():
                check_index(values, main.names.columns, f"column_data[{key!r}]", "column")
        self._table = self._table.with_layers_named(column_data=arrays)

    @property
    def categories(self) -> dict[Hashable, list]:
        categories = {
            self._table.label(key): field.names.categories
            for key, field in self._table.fields.items()
            if field.names.categories is not None
        }
        return AttributeDict(self, "categories", categories)

    @categories.setter
    def categories(self, categories: Mapping[Any, Iterable]) -> None:
        table = self._table
        keys = {table.label(key): key for key, field in table.fields.items() if field.holds_codes}
        if unknown := [label for label in categories if label not in keys]:
            raise ValueError(f"{unknown[0]!r} is not among the fields of integer codes, {[*keys]}")
        by_key = {keys[label]: list(names) for label, names in categories.items()}
        fields = {
            key: field.named(categories=by_key.get(key)) for key, field in table.fields.items()
        }
        self._table = replace(table, fields=fields, stray_classes=None)

    @property
    def classes(self) -> list | None:
        keys = self._table.class_keys
        if len(keys) == 1:
            return self._table.fields[keys[0]].names.categories
        return self._table.stray_classes

    @classes.setter
    def classes(self, classes: Iterable | None) -> None:
        if "_table" not in vars(self):
            raise AttributeError("set classes after calling SparseDataset.__init__ with the fields")
        if classes is not None and self._table.key_for_classes is NO_KEY:
            raise ValueError(
                "classes names the codes of a dataset's only field of integers, and this one has "
                "none or several; assign categories[key] instead"
            )
        self._table = self._table.with_classes(None if classes is None else list(classes))

    def select(
        self,
        rows: Position | Positions | Sequence[str] | None = None,
        columns: Position | Positions | Sequence[str] | None = None,
        *,
        fields: Hashable | Iterable[Hashable] | None = None,
    ) -> "SparseDataset":
        """Return a view of some rows, columns and fields, with their names. No entry is copied.

        Parameters
        ----------
        rows : names, numbers, slice or mask, optional
        columns : names, numbers, slice or mask, optional
            Of the first sparse field, in any order, and of any other with the same column names.
        fields : list, optional
            By key, by the column that they came from, or by position.

        Examples
        --------
        >>> cells = js.SparseDataset(js.as_csr([[1, 2], [3, 4]]))
        >>> cells.column_names = ["CD4", "CD8"]
        >>> cells.select([1], ["CD8", "CD4"])[0][0].to_dense()
        tensor([4, 3])
        """
        table = table_of_samples(self)
        if fields is not None:
            table = table.select_fields(fields)
        if rows is not None:
            table = table.select_rows(table.choose_rows(rows))
        if columns is not None:
            table = table.select_columns(columns)
        return dataset_of(table.as_view())

    def with_fields(self, /, *fields: FieldSource, **named: FieldSource) -> "SparseDataset":
        """Return a view with more fields. All names stay.

        Parameters
        ----------
        *fields
            For a dataset of tuples: anything that `SparseDataset` takes.
        **named
            For a dataset of dicts. A key that exists is replaced.

        Examples
        --------
        >>> cells = js.SparseDataset({"X": js.as_csr([[1, 2], [3, 4]])})
        >>> cells.with_fields(total=cells.fields["X"].sum(1))[:]["total"]
        tensor([3, 7])
        """
        table = table_of_samples(self)
        if named and not table.is_keyed:
            raise TypeError(
                f"this dataset gives tuples, so pass {next(iter(named))!r} by position. To get "
                "dicts, load with fields=, or make the dataset of a dict"
            )
        by_position = [(None, field) for field in fields]
        return dataset_of(with_sources(table, [*by_position, *named.items()]).as_view())

    def reindex(
        self,
        columns: Iterable[str] | None = None,
        *,
        categories: Mapping[Any, Iterable] | None = None,
    ) -> "SparseDataset":
        """Return a view that has another dataset's columns and codes, as a trained model needs.

        It warns of how many columns it lacks, and of how many of its categories are unknown.

        Parameters
        ----------
        columns : list of str, optional
            The names of the view's columns. Those that this dataset lacks are zero.
        categories : dict, optional
            Like `categories`. Codes are renumbered to these, and unknown ones become -1.

        Examples
        --------
        >>> cells = js.SparseDataset({"X": js.as_csr([[4, 8]]), "type": [0]})
        >>> cells.column_names, cells.classes = ["CD4", "CD8"], ["T"]
        >>> batch = cells.reindex(["CD8", "CD4"], categories={"type": ["B", "T"]})[:]
        >>> batch["X"].to_dense(), batch["type"]
        (tensor([[8, 4]]), tensor([1]))
        """
        table = table_of_samples(self)
        if columns is not None:
            table = reindexing.with_columns(table, columns)
        if categories is not None:
            table = reindexing.with_categories(table, categories)
        return dataset_of(table.as_view())

    def to_anndata(self, *, lazy: bool = False) -> "AnnData":
        """Return a copy as an `AnnData`, with all names.

        The first sparse field is ``X``, and others with its columns are layers. Fields with one
        value a row go to ``obs``, the rest to ``obsm``, and `column_data` to ``var``.

        Parameters
        ----------
        lazy : bool
            Read no sparse field. Each becomes a dask array of CSR blocks of rows, which scanpy can
            stream. The other fields are read into memory.

        Examples
        --------
        >>> cells = js.SparseDataset({"X": js.as_csr([[4, 8]]), "type": [0]})
        >>> cells.classes = ["T"]
        >>> cells.to_anndata().obs["type"].tolist()
        ['T']
        """
        return exporting.to_anndata(table_of_samples(self), lazy=lazy)


def concat(
    datasets: Iterable[SparseDataset] | Mapping[Any, SparseDataset],
    *,
    join: Join = "exact",
    source: str | None = None,
) -> SparseDataset:
    """Return a view of the rows of several datasets, with columns and categories matched by name.

    Parameters
    ----------
    datasets : iterable or mapping of SparseDataset
        Types are promoted as NumPy promotes them.
    join : {"exact", "inner", "outer"}
        Require the same columns, in any order; keep those that all have; or keep every one. The
        same goes for the fields of dict datasets, which an outer join fills with -1, NaN, None or
        empty rows.
    source : str, optional
        The name of one more coded field, which tells each row's dataset by its key or its number.
        ``column_data["measured"]`` then tells which columns each had. A dataset that is itself a
        join with a source of this name keeps the categories that it has.

    Examples
    --------
    >>> a, b = js.SparseDataset(js.as_csr([[4, 8]])), js.SparseDataset(js.as_csr([[8, 19]]))
    >>> a.column_names, b.column_names = ["CD4", "CD8"], ["CD8", "CD19"]
    >>> both = js.concat([a, b], join="outer")
    >>> both.column_names, both[:][0].to_dense().tolist()
    (['CD19', 'CD4', 'CD8'], [[0, 4, 8], [19, 0, 8]])
    """
    joining.check_options(join, source)
    if isinstance(datasets, SparseDataset):
        raise ValueError("concat takes a list of datasets, not a single one")
    by_key = datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets)
    shared_names = SharedNames()
    tables = {}
    for key, dataset in by_key:
        tables[key] = shared_names.adopt(table_of_samples(checked_dataset(dataset)))
    if not tables:
        raise ValueError("concat takes a list of at least one dataset")
    titles = [f"dataset {key!r}" for key in tables]
    joined = joining.join(
        list(tables.values()), join, titles=titles, source=source, source_names=list(tables)
    )
    return dataset_of(joined.as_view())


def table_of(dataset: object) -> Table:
    """Return the table behind a `SparseDataset`."""
    return table_behind(checked_dataset(dataset))


def checked_dataset(dataset: object) -> SparseDataset:
    if not isinstance(dataset, SparseDataset):
        advice = "; convert it with from_anndata" if is_anndata(dataset) else ""
        raise TypeError(f"dataset must be a SparseDataset; got {type(dataset).__name__}{advice}")
    return dataset


def dataset_of(table: Table) -> SparseDataset:
    """Return the dataset that shows a table."""
    dataset = object.__new__(SparseDataset)
    TableDataset.__init__(dataset, table)
    return dataset
