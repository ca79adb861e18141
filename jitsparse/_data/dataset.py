"""`SparseDataset`, and `concat`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jitsparse._data import joining, pickling  # noqa: F401 (it says how tables pickle)
from jitsparse._data.field import Field, RowNames
from jitsparse._data.live import LiveDict, live_attribute
from jitsparse._data.naming import checked_names
from jitsparse._data.sources import as_field, is_anndata, on_one_device
from jitsparse._data.table import Table
from jitsparse._data.wrappers import TableDataset, reads_like, table_behind
from jitsparse._runtime.arguments import is_scalar, positions


class SparseDataset(TableDataset):
    """A map-style dataset of aligned fields, sparse or not.

    ``dataset[i]`` is one sample, in which a sparse row is a COO vector. ``dataset[rows]`` is a
    batch, for any `rows` that `select_rows` takes. A plain `DataLoader` needs no collate function.

    Parameters
    ----------
    *fields : matrix, array, tensor, pandas column or list
        Fields of equal length, which give tuples, or one mapping of them, which gives dicts.
        pandas objects are read by position. Lists of numbers become tensors, and lists of anything
        else arrive as lists. If a sparse field is on a GPU, the dense fields are moved there.

    Attributes
    ----------
    fields : tuple or dict
        The fields: each a `CSRMatrix`, a tensor, a read-only NumPy array or a list. A view gives
        copies of its dense fields, and matrices that are read only when they are used.
    row_names, column_names : sequence of str, or None
        The columns are those of the first sparse field. Both can be assigned.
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
        given = fields[0].items() if is_keyed else enumerate(fields)
        self._table = on_one_device(Table({k: as_field(v, k) for k, v in given}, is_keyed))
        if "classes" in vars(self):  # a subclass may name them before it calls `__init__`
            self.classes = vars(self).pop("classes")

    @property
    def fields(self) -> Any:
        if not self._table.is_keyed:
            return tuple(field.shown() for field in self._table.fields.values())

        def put(key: Hashable, value: Any) -> None:
            old = self._table.fields.get(key)
            self._table = on_one_device(self._table.updated({key: as_field(value, key, old)}))

        def drop(key: Hashable) -> None:
            kept = {k: field for k, field in self._table.fields.items() if k != key}
            self._table = replace(self._table, fields=kept)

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
        named = list(self.categories.values())
        return named[0] if len(named) == 1 else self._table.classes

    @classes.setter
    def classes(self, classes: Iterable | None) -> None:
        classes = classes if classes is None or isinstance(classes, list) else list(classes)
        if "_table" not in vars(self):
            vars(self)["classes"] = classes
        else:
            self._table = self._table.with_classes(classes)

    def select(self, rows: Any = None, columns: Any = None) -> "SparseDataset":
        """Return a view of some rows and columns, with their names. No entry is copied.

        Parameters
        ----------
        rows : numbers, slice or mask, optional
        columns : names, numbers, slice or mask, optional
            Of the first sparse field, in any order, and of any other with the same column names.

        Examples
        --------
        >>> cells = js.SparseDataset(js.as_csr([[1, 2], [3, 4]]))
        >>> cells.column_names = ["CD4", "CD8"]
        >>> cells.select([1], ["CD8", "CD4"])[0][0].to_dense()
        tensor([4, 3])
        """
        table = _table_of_samples(self)
        if rows is not None:
            rows = positions([rows] if is_scalar(rows) else rows, len(table))
            table = table.select_rows(rows.copy())
        return dataset_of((table if columns is None else table.select_columns(columns)).as_view())

    def __setstate__(self, state: dict[str, Any]) -> None:
        from jitsparse import _legacy

        vars(self).update(state if "_table" in state else _legacy.dataset_state(state))


def concat(datasets: Iterable[SparseDataset], *, join: str = "exact") -> SparseDataset:
    """Return a view of the rows of several datasets, with columns and categories matched by name.

    Parameters
    ----------
    datasets : iterable of SparseDataset
        With the same fields. Types are promoted as NumPy promotes them.
    join : {"exact", "inner", "outer"}
        Require the same columns, in any order; keep those that all have; or keep every one.

    Examples
    --------
    >>> a, b = js.SparseDataset(js.as_csr([[4, 8]])), js.SparseDataset(js.as_csr([[8, 19]]))
    >>> a.column_names, b.column_names = ["CD4", "CD8"], ["CD8", "CD19"]
    >>> both = js.concat([a, b], join="outer")
    >>> both.column_names, both[:][0].to_dense().tolist()
    (['CD19', 'CD4', 'CD8'], [[0, 4, 8], [19, 0, 8]])
    """
    joining.check_join(join)
    if isinstance(datasets, SparseDataset) or not (datasets := list(datasets)):
        raise ValueError("concat takes a list of at least one dataset")
    return dataset_of(joining.join(list(map(_table_of_samples, datasets)), join).as_view())


def table_of(dataset: object) -> Table:
    """Return the table behind a `SparseDataset`."""
    if not isinstance(dataset, SparseDataset):
        advice = "; convert it with from_anndata" * is_anndata(dataset)
        raise TypeError(f"dataset must be a SparseDataset; got {type(dataset).__name__}{advice}")
    return table_behind(dataset)


def _table_of_samples(dataset: object) -> Table:
    """Return the table behind a dataset, unless the dataset's samples are not that table's."""
    table = table_of(dataset)
    if not reads_like(dataset, TableDataset):
        raise TypeError(
            f"{type(dataset).__name__} makes its own samples, which a view would not give. Make "
            "the view first and wrap that, or use torch's Subset and ConcatDataset"
        )
    return table


def dataset_of(table: Table) -> SparseDataset:
    """Return the dataset that shows a table."""
    dataset = object.__new__(SparseDataset)
    TableDataset.__init__(dataset, table)
    return dataset
