"""`SparseDataset`."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from jitsparse._csr import CSRMatrix
from jitsparse._data.fields import field_of
from jitsparse._data.samples import Selection, keys_of, shaped_like, values_of
from jitsparse._data.sources import Stored, as_stored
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
        The fields: each a `CSRMatrix`, a tensor, a read-only NumPy array or a list.
    classes : list or None
        The name of each label code, if `load` made the codes.

    Examples
    --------
    >>> dataset = js.SparseDataset(scipy.sparse.eye_array(3), [7, 8, 9], ["a", "b", "c"])
    >>> x, y, names = dataset[[2, 0]]
    >>> x.shape, y, names
    (torch.Size([2, 3]), tensor([9, 7]), ['c', 'a'])
    """

    classes: list | None = None

    def __init__(self, *fields: Any) -> None:
        named = len(fields) == 1 and isinstance(fields[0], Mapping)
        self._adopt(dict(fields[0]) if named and not hasattr(fields[0], "tocsr") else fields)

    def _adopt(self, given: tuple | dict) -> None:
        if not given:
            raise ValueError("SparseDataset needs at least one field")
        stored = _on_one_device([as_stored(given[k], f"field {k!r}") for k in keys_of(given)])
        fields = tuple(map(field_of, stored))
        if len(set(map(len, fields))) > 1:
            pairs = zip(keys_of(given), fields, strict=True)
            found = ", ".join(f"field {key!r} has {len(field)}" for key, field in pairs)
            raise ValueError(f"all fields must have the same length (number of rows), but {found}")
        self._fields, self._stored = shaped_like(given, stored), stored
        self._built = Table(fields, tuple(given) if isinstance(given, dict) else None)

    @property
    def fields(self) -> Any:
        return self._fields

    @property
    def _table(self) -> Table:
        """The reader of `fields`, built again if the user has changed that dict."""
        fields = self._fields
        if isinstance(fields, dict) and (
            tuple(fields) != self._built.keys
            or not all(map(operator.is_, fields.values(), self._stored))
        ):
            self._adopt(fields)
        return self._built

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
        state = {k: v for k, v in vars(self).items() if k not in ("_stored", "_built")}
        return state | {"_fields": _converted(mapping.pack, self._fields)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        reopen = vars(self).pop("_reopen", None)  # how release 0.1 pickled a mapped dataset
        self._adopt(reopen().fields if reopen else _converted(mapping.unpack, self._fields))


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
