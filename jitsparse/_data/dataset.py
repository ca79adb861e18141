"""`SparseDataset`, and `concat`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

import jitsparse._data.pickling  # noqa: F401 (it says how tables pickle)
from jitsparse._data import column_data, exporting, joining, reindexing
from jitsparse._data.field import Field, RowNames
from jitsparse._data.live import LiveDict, live_attribute
from jitsparse._data.naming import check_index, checked_names
from jitsparse._data.sharing import SharedNames
from jitsparse._data.sources import is_anndata, with_given
from jitsparse._data.table import Table
from jitsparse._data.wrappers import TableDataset, table_behind, table_of_samples
from jitsparse._runtime.arguments import is_scalar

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
        The names of the codes, if only one field has any.

    Examples
    --------
    >>> dataset = js.SparseDataset(scipy.sparse.eye_array(3), [7, 8, 9], ["a", "b", "c"])
    >>> x, y, names = dataset[[2, 0]]
    >>> x.shape, y, names
    (torch.Size([2, 3]), tensor([9, 7]), ['c', 'a'])
    """

    def __init__(self, *fields: Any) -> None:
        is_keyed = len(fields) == 1 and isinstance(fields[0], Mapping)
        is_keyed = is_keyed and not hasattr(fields[0], "tocsr")
        given = list(fields[0].items()) if is_keyed else [(None, field) for field in fields]
        if not given:
            raise ValueError("SparseDataset needs at least one field")
        self._table = with_given(Table({}, is_keyed), given)
        if "classes" in vars(self):  # a subclass may name them before it calls `__init__`
            self.classes = vars(self).pop("classes")

    @property
    def fields(self) -> Any:
        if not self._table.is_keyed:
            return tuple(field.shown() for field in self._table.fields.values())

        def put(key: Hashable, value: Any) -> None:
            self._table = with_given(self._table, [(key, value)])

        def drop(key: Hashable) -> None:
            kept = [own for own in self._table.fields if own != key]
            self._table = self._table.select_fields(kept)

        return LiveDict(self._table.fields, lambda key: self._table.fields[key].shown(), put, drop)

    @property
    def row_names(self) -> Sequence[str] | None:
        field = self._table.row_names
        if field is None:
            return None
        return RowNames(field) if field.own_data is None else field.own_data

    @row_names.setter
    def row_names(self, names: Iterable[str] | None) -> None:
        if isinstance(names, RowNames) and len(names) == len(self._table):
            field = names.field
        elif names is not None:
            field = Field.of(checked_names(names, len(self._table), "row"))
        self._table = replace(self._table, row_names=None if names is None else field)

    @property
    def column_names(self) -> list[str] | None:
        return None if self._table.main_key is ... else self._table.main.names.columns

    @column_names.setter
    def column_names(self, names: Iterable[str] | None) -> None:
        table = self._table
        if names is not None or table.main_key is not ...:
            columns = None if names is None else checked_names(names, table.main.width, "column")
            renamed = {key: field.named(columns=columns) for key, field in table.like_main.items()}
            self._table = table.updated(renamed)

    @property
    def column_data(self) -> dict[str, np.ndarray]:
        data = None if self._table.main_key is ... else self._table.main.names.column_data
        return live_attribute(self, "column_data", dict(data or {}))

    @column_data.setter
    def column_data(self, data: Mapping[str, Any] | None) -> None:
        table = self._table
        arrays = None if data is None else column_data.checked(data, table.main.width)
        for key, values in () if data is None else data.items():
            check_index(values, table.main.names.columns, f"column_data[{key!r}]", "column")
        changed = {key: field.named(column_data=arrays) for key, field in table.like_main.items()}
        self._table = table.updated(changed)

    @property
    def categories(self) -> dict[Hashable, list]:
        table = self._table
        named = {table.label(key): field.names.categories for key, field in table.fields.items()}
        return live_attribute(self, "categories", {k: v for k, v in named.items() if v is not None})

    @categories.setter
    def categories(self, categories: Mapping[Hashable, Iterable]) -> None:
        table = self._table
        keys = {table.label(key): key for key, field in table.fields.items() if field.holds_codes}
        if unknown := [label for label in categories if label not in keys]:
            raise ValueError(f"{unknown[0]!r} is not among the fields of integer codes, {[*keys]}")
        lists = {keys[label]: list(names) for label, names in categories.items()}
        fields = {
            key: field.named(categories=lists.get(key)) for key, field in table.fields.items()
        }
        self._table = replace(table, fields=fields, classes=None)

    @property
    def classes(self) -> list | None:
        table, keys = self._table, self._table.class_keys
        return table.fields[keys[0]].names.categories if len(keys) == 1 else table.classes

    @classes.setter
    def classes(self, classes: Iterable | None) -> None:
        classes = classes if classes is None or isinstance(classes, list) else list(classes)
        if "_table" not in vars(self):
            vars(self)["classes"] = classes
        else:
            self._table = self._table.with_classes(classes)

    def select(
        self, rows: Any = None, columns: Any = None, *, fields: Any = None
    ) -> "SparseDataset":
        """Return a view of some rows, columns and fields, with their names. No entry is copied.

        Parameters
        ----------
        rows : numbers, slice or mask, optional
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
        table = table if fields is None else table.select_fields(fields)
        if rows is not None:
            rows = table.row_positions([rows] if is_scalar(rows) else rows)
            table = table.select_rows(rows.copy())
        return dataset_of((table if columns is None else table.select_columns(columns)).as_view())

    def with_fields(self, /, *fields: Any, **named: Any) -> "SparseDataset":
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
        given = [*((None, field) for field in fields), *named.items()]
        return dataset_of(with_given(table, given).as_view())

    def reindex(
        self,
        columns: Iterable[str] | None = None,
        *,
        categories: Mapping[Hashable, Iterable] | None = None,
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

    def to_anndata(self) -> "AnnData":
        """Return a copy in memory as an `AnnData`, with all names.

        The first sparse field is ``X``, and others with its columns are layers. Fields with one
        value a row go to ``obs``, the rest to ``obsm``, and `column_data` to ``var``.

        Examples
        --------
        >>> cells = js.SparseDataset({"X": js.as_csr([[4, 8]]), "type": [0]})
        >>> cells.classes = ["T"]
        >>> cells.to_anndata().obs["type"].tolist()
        ['T']
        """
        return exporting.to_anndata(table_of_samples(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        from jitsparse import _legacy

        vars(self).update(state if "_table" in state else _legacy.dataset_state(state))


def concat(
    datasets: Iterable[SparseDataset] | Mapping[Hashable, SparseDataset],
    *,
    join: str = "exact",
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
        ``column_data["measured"]`` then tells which columns each had.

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
    members = datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets)
    shared_names, tables = SharedNames(), {}
    for key, dataset in members:
        tables[key] = shared_names.adopt(table_of_samples(_checked(dataset)))
    if not tables:
        raise ValueError("concat takes a list of at least one dataset")
    titles = [f"dataset {key!r}" for key in tables]
    joined = joining.join(list(tables.values()), join, titles, source, list(tables))
    return dataset_of(joined.as_view())


def table_of(dataset: object) -> Table:
    """Return the table behind a `SparseDataset`."""
    return table_behind(_checked(dataset))


def _checked(dataset: object) -> SparseDataset:
    if not isinstance(dataset, SparseDataset):
        advice = "; convert it with from_anndata" * is_anndata(dataset)
        raise TypeError(f"dataset must be a SparseDataset; got {type(dataset).__name__}{advice}")
    return dataset


def dataset_of(table: Table) -> SparseDataset:
    """Return the dataset that shows a table."""
    dataset = object.__new__(SparseDataset)
    TableDataset.__init__(dataset, table)
    return dataset
