"""Turning what the user gives for a field into one of the few things that a dataset stores."""

import sys
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from jitsparse._csr import CSRMatrix, LazyMatrix, as_csr, is_sparse, unread_arrays_of
from jitsparse._csr.convert import AnyMatrix
from jitsparse._data import arrow
from jitsparse._data.field import Field, RowNames
from jitsparse._data.naming import NO_NAMES, check_index
from jitsparse._data.table import Table
from jitsparse._data.table_dataset import TableDataset, table_of_samples
from jitsparse._runtime.backends import CPU
from jitsparse._runtime.interop import as_tensor

#: What a user may give for a field.
FieldSource: TypeAlias = AnyMatrix | Sequence[object] | TableDataset
#: A dense field stays a NumPy array where a tensor could not share its memory safely.
Stored = CSRMatrix | Tensor | np.ndarray | list

_INTEGERS = (int, np.integer, np.bool_)
_NUMBERS = (*_INTEGERS, float, np.number)


def as_field(source: object, key: Hashable, old: Field | None = None) -> Field:
    """Return the field for what the user gives. It takes the names of an `old` one that fit it."""
    if isinstance(source, LazyMatrix) and isinstance(source.source, Field):  # another dataset's
        field = replace(source.source, names=NO_NAMES)
    elif isinstance(source, LazyMatrix):
        field = replace(Field.of(source.source), is_view=True)
    elif arrow.is_arrow(source):
        values, names = arrow.whole_column(source, arrow.Place(f"field {key!r}"))
        field = Field.of(as_stored(values, f"field {key!r}"), names)
        if names.categories is not None:
            return field.named(label=None if old is None else old.names.label)
    else:
        field = Field.of(as_stored(source, f"field {key!r}"))
    if old is None:
        return field
    if field.is_sparse and old.is_sparse and field.width == old.width:
        return replace(field, names=old.names)
    if old.names.columns is not None and old.is_sparse:
        warnings.warn(f"field {key!r} loses its column names, as its width changes", stacklevel=3)
    if not _codes_fit(field, old.names.categories):
        return field.named(label=old.names.label)
    return replace(field, names=old.names)


def _codes_fit(field: Field, categories: list | None) -> bool:
    """Tell whether each row of a field is one of some categories, or -1 for a missing one."""
    if categories is None or not field.holds_codes:
        return False
    codes = field.read().long()
    return bool(((codes >= -1) & (codes < len(categories))).all())


def with_sources(table: Table, sources: Iterable[tuple[Hashable, object]]) -> Table:
    """Add what the user gives by key, which is None for a position. A dataset brings its names."""
    for key, source in sources:
        if isinstance(source, TableDataset):
            other = table_of_samples(source).as_view()
            table = replace(table, row_names=_shared_row_names(table, other))
            table = replace(table, stray_classes=table.stray_classes or other.stray_classes)
            table = table.extended(_fields_from(other, key, table.is_keyed))
        elif table.is_keyed and key is None:
            raise TypeError("the fields of a dict dataset need keys: with_fields(name=values)")
        else:
            name = len(table.fields) if key is None else key
            if table.row_names is not None:
                check_index(source, RowNames(table.row_names), f"field {name!r}", "row")
            table = table.extended([(key, as_field(source, name, table.fields.get(key)))])
    return on_one_device(table)


def _fields_from(other: Table, key: Hashable, is_keyed: bool) -> list[tuple[Hashable, Field]]:
    """Return the fields of a dataset that is given as a field, each with its new key or label."""
    fields = [(other.label(old_key), field) for old_key, field in other.fields.items()]
    if not is_keyed or (key is None and other.is_keyed):
        return fields
    if key is None or len(fields) > 1:
        raise TypeError(
            f"each field of a dict dataset needs a key of its own, but got a dataset of "
            f"{[label for label, _ in fields]}; choose one with select(fields=), and name it"
        )
    return [(key, fields[0][1])]


def _shared_row_names(table: Table, other: Table) -> Field | None:
    ours, theirs = table.row_names, other.row_names
    if ours is None or theirs is None:
        return theirs if ours is None else ours
    is_same = ours.reader is theirs.reader and ours.rows is theirs.rows
    if not is_same and len(ours) == len(theirs):
        for row, (first, second) in enumerate(zip(RowNames(ours), RowNames(theirs), strict=True)):
            if first != second:
                raise ValueError(
                    f"row {row} is {first!r} in one dataset and {second!r} in the other. Line "
                    "them up with select, or set row_names to None to go by position"
                )
    return ours


def on_one_device(table: Table) -> Table:
    """Move the dense fields to the device of the sparse ones, unless that is the CPU."""
    devices = {field.device for field in table.fields.values() if field.is_sparse}
    if len(devices) > 1:
        raise ValueError(f"the sparse fields must share a device; got {sorted(map(str, devices))}")
    device = devices.pop() if devices else CPU
    if device.type == "cpu":
        return table
    moved = {}
    for key, field in table.fields.items():
        if field.is_dense and field.device != device:
            tensor = as_tensor(field.shown(), "a field").to(device)
            moved[key] = replace(Field.of(tensor, field.names), missing=field.missing)
    return table.updated(moved)


def as_stored(source: Any, name: str) -> Stored:
    """Return one field in the form that `SparseDataset.fields` shows."""
    if is_anndata(source):
        raise TypeError(f"{name} is an AnnData; use from_anndata(adata, labels=...) instead")
    if hasattr(source, "iloc"):
        source = _from_pandas(source)
    if is_sparse(source):
        matrix = as_csr(source)
        as_tensor(unread_arrays_of(matrix).values, name)  # which refuses a wrapper
        return matrix
    if isinstance(source, Sequence) and not isinstance(source, str | bytes):
        are_numbers = len(source) > 0 and all(isinstance(item, _NUMBERS) for item in source)
        if not are_numbers:
            return list(source)
        source = _from_numbers(source)
    if isinstance(source, str | bytes | Mapping) or not hasattr(source, "shape"):
        raise TypeError(
            f"{name} must be a sparse matrix, an array, a tensor, a pandas column or a list; "
            f"got {type(source).__name__}"
        )
    if not len(source.shape):
        raise ValueError(f"{name} must have one element for each row; got a scalar")
    if not hasattr(source, "__dlpack__"):
        source = np.asarray(source)
    if isinstance(source, np.ndarray):
        if source.dtype.kind not in "biufc":  # `tolist` would turn some dates into integers
            return list(source) if source.dtype.kind in "mM" else source.tolist()
        tensor = as_tensor(source, name)
        is_shared = tensor.data_ptr() == source.ctypes.data
        return np.asarray(source) if is_shared and not source.flags.writeable else tensor
    return as_tensor(source, name)


def is_anndata(source: object) -> bool:
    return isinstance(source, getattr(sys.modules.get("anndata"), "AnnData", ()))


def _from_numbers(numbers: Sequence) -> np.ndarray:
    """Return numbers as an array. Integers stay exact where NumPy would choose floats for them."""
    array = np.asarray(numbers)
    if array.dtype.kind != "f" or not all(isinstance(item, _INTEGERS) for item in numbers):
        return array
    integers = list(map(int, numbers))
    if max(integers) < 2**63:
        return np.array(integers, np.int64)
    return np.array(integers, np.uint64 if min(integers) >= 0 else object)


def _from_pandas(column: Any) -> Any:
    if column.ndim == 2 and hasattr(column, "sparse"):
        return column.sparse.to_coo()
    array = column.to_numpy()
    if column.ndim == 2 and all(dtype.kind in "biuf" for dtype in column.dtypes):
        # pandas falls back on objects when bools stand beside numbers
        return column.to_numpy(np.float64, na_value=np.nan) if array.dtype == object else array
    return array
