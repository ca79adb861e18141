"""`SparseDataset`, and `concat`."""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from jitsparse._csr import CSRMatrix
from jitsparse._data import joining, lazy
from jitsparse._data.fields import Field, SparseField, field_of, unselected
from jitsparse._data.names import Names, checked_names
from jitsparse._data.samples import Selection, keys_of, shaped_like, values_of
from jitsparse._data.sources import Stored, as_stored, is_anndata
from jitsparse._data.table import Table
from jitsparse._ops.rows import Request
from jitsparse._runtime import mapping
from jitsparse._runtime.arguments import is_scalar, position, positions
from jitsparse._runtime.interop import as_tensor, uncompiled


class SparseDataset(Dataset):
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
        copies of its dense fields, and matrices that are copied only if their arrays are needed.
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

    _built: Table
    _fields: Any = None  # as the user sees them; a view makes them when they are asked for
    _stored: list[Stored] | None = None  # what `_built` reads; None in a view

    def __init__(self, *fields: Any) -> None:
        named = len(fields) == 1 and isinstance(fields[0], Mapping)
        self._adopt(
            dict(fields[0]) if named and not hasattr(fields[0], "tocsr") else fields, Names()
        )

    def _adopt(self, given: tuple | dict, names: Names) -> None:
        if not given:
            raise ValueError("SparseDataset needs at least one field")
        stored = _on_one_device([as_stored(given[k], f"field {k!r}") for k in keys_of(given)])
        fields = tuple(s.field if isinstance(s, lazy.FieldMatrix) else field_of(s) for s in stored)
        if len(set(map(len, fields))) > 1:
            pairs = zip(keys_of(given), fields, strict=True)
            found = ", ".join(f"field {key!r} has {len(field)}" for key, field in pairs)
            raise ValueError(f"all fields must have the same length (number of rows), but {found}")
        self._fields, self._stored = shaped_like(given, stored), stored
        self._built = Table(fields, tuple(given) if isinstance(given, dict) else None, names)
        if "classes" in vars(self):  # set early, or pickled by release 0.1
            self.classes = vars(self).pop("classes")

    @property
    def fields(self) -> Any:
        if self._fields is None:
            shown = self._built.record(map(_shown, self._built.fields))
            self._fields = MappingProxyType(shown) if isinstance(shown, dict) else shown
        return self._fields

    @property
    def _table(self) -> Table:
        """The reader of `fields`, built again if the user has changed that dict."""
        fields = self._fields
        if isinstance(fields, dict) and (
            tuple(fields) != self._built.keys
            or not all(map(operator.is_, fields.values(), self._stored or ()))
        ):
            self._adopt(fields, self._built.names)
            self.row_names, self.column_names = self.row_names, self.column_names  # do they fit?
        return self._built

    def _rename(self, **changes: Any) -> None:
        self._built = replace(self._table, names=replace(self._built.names, **changes))

    @property
    def row_names(self) -> Sequence[str] | None:
        return self._built.names.rows

    @row_names.setter
    def row_names(self, names: Iterable[str] | None) -> None:
        self._rename(rows=checked_names(names, len(self._table), "row"))

    @property
    def column_names(self) -> Sequence[str] | None:
        return self._built.names.columns

    @column_names.setter
    def column_names(self, names: Iterable[str] | None) -> None:
        found = None if names is None else checked_names(names, self._table.main.width, "column")
        self._rename(columns=None if found is None else list(found))

    @property
    def categories(self) -> dict[Hashable, list]:
        names = self._built.names
        return {names.labels.get(key, key): codes for key, codes in names.categories.items()}

    @categories.setter
    def categories(self, categories: Mapping[Hashable, Iterable]) -> None:
        table = self._table
        keys = {table.names.labels.get(key, key): key for key in table.coded_keys}
        if unknown := [label for label in categories if label not in keys]:
            raise ValueError(f"{unknown[0]!r} is not among the fields of integer codes, {[*keys]}")
        self._rename(categories={keys[k]: list(v) for k, v in categories.items()}, classes=None)

    @property
    def classes(self) -> list | None:
        names = self._built.names
        return (
            next(iter(names.categories.values())) if len(names.categories) == 1 else names.classes
        )

    @classes.setter
    def classes(self, classes: Iterable | None) -> None:
        classes = classes if classes is None or isinstance(classes, list) else list(classes)
        if "_built" not in vars(self):  # a subclass may name them before it calls `__init__`
            vars(self)["classes"] = classes
            return
        table = self._table
        keys = list(table.names.categories) or table.coded_keys
        if len(keys) == 1:
            self._rename(categories={} if classes is None else {keys[0]: classes}, classes=None)
        else:
            self._rename(classes=classes)

    def select(self, rows: Any = None, columns: Any = None) -> "SparseDataset":
        """Return a view of some rows and columns, with their names. No entry is copied.

        Parameters
        ----------
        rows : numbers, slice or mask, optional
        columns : names, numbers, slice or mask, optional
            Of the first sparse field, in any order.

        Examples
        --------
        >>> cells = js.SparseDataset(js.as_csr([[1, 2], [3, 4]]))
        >>> cells.column_names = ["CD4", "CD8"]
        >>> cells.select([1], ["CD8", "CD4"])[0][0].to_dense()
        tensor([4, 3])
        """
        table = self._table
        if rows is not None:
            table = table.select(positions(rows, len(table)).copy())
        return view_of(table if columns is None else table.select_columns(columns))

    def __len__(self) -> int:
        return len(self._built)

    @uncompiled
    def __getitem__(self, index: Any) -> Any:
        table = self._table
        if is_scalar(index):
            return table.samples(np.array([position(index, len(table))]))[0]
        return table.read(positions(index, len(table)), Request())

    def __getitems__(self, rows: Any) -> list:
        """Return the samples of a batch, which the collate function then gathers in one go."""
        table = self._table
        rows = positions(rows, len(table))
        if type(self).__getitem__ is not SparseDataset.__getitem__:
            return [self[row] for row in rows.tolist()]
        return Selection(table, rows)

    def __getstate__(self) -> dict[str, Any]:
        if self._stored is None:
            return vars(self) | {"_fields": None}
        state = {"_names": self._table.names, "_fields": _converted(mapping.pack, self._fields)}
        return {k: v for k, v in vars(self).items() if k not in ("_stored", "_built")} | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = vars(self)
        own.update(state)
        if "_built" not in own:
            reopen = own.pop("_reopen", None)  # how release 0.1 pickled a mapped dataset
            fields = reopen().fields if reopen else _converted(mapping.unpack, self._fields)
            self._adopt(fields, own.pop("_names", Names()))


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
    return view_of(joining.join(list(map(table_of, datasets)), join))


def table_of(dataset: object) -> Table:
    """Return the table behind a `SparseDataset`."""
    if not isinstance(dataset, SparseDataset):
        advice = "; convert it with from_anndata" * is_anndata(dataset)
        raise TypeError(f"dataset must be a SparseDataset; got {type(dataset).__name__}{advice}")
    return dataset._table


def view_of(table: Table) -> SparseDataset:
    """Return the dataset that shows a table."""
    dataset = object.__new__(SparseDataset)
    dataset._built = table
    return dataset


def named(fields: tuple | dict, names: Names) -> SparseDataset:
    """Return the dataset of some fields, with names that are known to fit them."""
    dataset = object.__new__(SparseDataset)
    dataset._adopt(fields, names)
    return dataset


def _shown(field: Field) -> Stored:
    if isinstance(unselected(field), SparseField):
        return lazy.FieldMatrix(field)
    return lazy.read(field, np.arange(len(field)))


def _converted(function: Callable[[Any], Any], fields: tuple | dict) -> tuple | dict:
    return shaped_like(fields, map(function, values_of(fields)))


def _on_one_device(fields: list[Stored]) -> list[Stored]:
    devices = {field.device for field in fields if isinstance(field, CSRMatrix)}
    if len(devices) > 1:
        raise ValueError(f"the sparse fields must share a device; got {sorted(map(str, devices))}")
    device = devices.pop() if devices else None
    if device is None or device.type == "cpu":
        return fields
    return [
        field if isinstance(field, CSRMatrix | list) else as_tensor(field, "a field").to(device)
        for field in fields
    ]
