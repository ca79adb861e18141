"""`SparseDataset`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from jitsparse._csr import CSRMatrix
from jitsparse._data.fields import Field, as_field, count_rows, take, take_one
from jitsparse._data.samples import DictSample, Selection, TupleSample, keys_of, shaped_like
from jitsparse._ops.rows import Form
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

    #: Set by `load` for a mapped file: reopens the fields, so that pickles need not hold them.
    _reopen: Callable[[], "SparseDataset"] | None = None

    def __init__(self, *fields: Any) -> None:
        named = len(fields) == 1 and isinstance(fields[0], Mapping)
        given = dict(fields[0]) if named and not hasattr(fields[0], "tocsr") else fields
        if not given:
            raise ValueError("SparseDataset needs at least one field")
        made = {key: as_field(given[key], f"field {key!r}") for key in keys_of(given)}
        lengths = {key: count_rows(field) for key, field in made.items()}
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"field {key!r} has {n}" for key, n in lengths.items())
            raise ValueError(f"all fields must have the same length (number of rows), but {found}")
        self._fields = shaped_like(given, _on_one_device(list(made.values())))
        self._length = max(lengths.values())

    @property
    def fields(self) -> Any:
        return self._fields

    def __len__(self) -> int:
        return self._length

    @uncompiled
    def __getitem__(self, index: Any) -> Any:
        if not is_scalar(index):
            return self._gather(positions(index, self._length), torch.sparse_coo, None)
        row, fields = position(index, self._length), self._fields
        values = shaped_like(fields, [take_one(fields[key], row) for key in keys_of(fields)])
        sample = TupleSample(values) if isinstance(values, tuple) else DictSample(values)
        sample.listed = frozenset(key for key in keys_of(fields) if isinstance(fields[key], list))
        return sample

    def __getitems__(self, rows: Any) -> Sequence:
        """Return the samples of a batch, which the collate function then gathers in one go."""
        selection = Selection(self, positions(rows, self._length))
        return selection if gathers_in_bulk(self) else list(selection)

    def _gather(self, rows: np.ndarray, form: Form, dtype: torch.dtype | None) -> tuple | dict:
        fields = self._fields
        return shaped_like(fields, [take(fields[k], rows, form, dtype) for k in keys_of(fields)])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if self._reopen is None else {**vars(self), "_fields": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._reopen is not None:
            self._fields = self._reopen().fields


def gathers_in_bulk(dataset: object) -> bool:
    """Tell whether `dataset` is a `SparseDataset` whose samples no subclass has redefined."""
    return getattr(type(dataset), "__getitem__", None) is SparseDataset.__getitem__


def _on_one_device(fields: list[Field]) -> list[Field]:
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
