"""`SparseCollate`, and the hook that lets `default_collate` batch a `SparseDataset`."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.data import default_convert

from jitsparse._compat.torch_private import COLLATE_RULES, collate_with
from jitsparse._csr import is_sparse, select_rows
from jitsparse._csr.convert import AnyMatrix, from_rows
from jitsparse._data.samples import (
    TABLE_COLLATORS,
    DictSample,
    TableRows,
    TupleSample,
    keys_of,
    shaped_like,
)
from jitsparse._loader.transfer import map_leaves, move
from jitsparse._ops.rows import BatchFormat
from jitsparse._runtime.hints import Device, Layout
from jitsparse._runtime.tracing import uncompiled


class SparseCollate:
    """A picklable collate function that batches sparse rows.

    It serves `SparseDataset`, and any dataset whose samples hold SciPy or torch sparse rows, of
    shape ``(n,)`` or ``(1, n)``, inside tuples or dicts. All else is batched as `default_collate`
    does, with strings in lists.

    Parameters
    ----------
    layout : {"coo", "csr", "dense", "matrix"} or torch.layout
        The layout of the sparse fields.
    dtype : torch.dtype, optional
        Convert the values of the sparse fields. Other fields keep their types.
    device : torch.device or str, optional
        Move every tensor of the result here, after `transform`.
    transform : callable, optional
        Called once with the whole batch. It returns the batch to use.

    Examples
    --------
    >>> samples = [(scipy.sparse.csr_array([[0, 5]]), "a"), (scipy.sparse.csr_array([[6, 0]]), "b")]
    >>> js.SparseCollate("dense")(samples)
    [tensor([[0, 5],
            [6, 0]]), ['a', 'b']]
    """

    def __init__(
        self,
        layout: Layout = "coo",
        *,
        dtype: torch.dtype | None = None,
        device: Device | None = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable; got {type(transform).__name__}")
        self._batch_format = BatchFormat.of(layout, dtype)
        self._transform = transform
        self._device = None if device is None else torch.device(device)

    @uncompiled
    def __call__(self, samples: Sequence) -> Any:
        batch = self._stack(samples)
        if self._transform is not None:
            batch = self._transform(batch)
        return batch if self._device is None else move(batch, self._device)

    def _stack(self, samples: Sequence) -> Any:
        if not len(samples):
            raise ValueError("cannot collate a batch of no samples")
        if isinstance(samples[0], TableRows):
            return samples[0].table.read(samples[0].rows, self._batch_format)
        rules: dict[Any, Any] = {
            Tensor: self._stack_rows,
            TupleSample: self._stack_fields,
            DictSample: self._stack_fields,
            str: lambda strings, **_: list(strings),
        }
        if scipy_sparse := sys.modules.get("scipy.sparse"):
            rules[scipy_sparse.sparray, scipy_sparse.spmatrix] = self._stack_rows
        return collate_with(rules, samples)

    def _stack_fields(self, samples: Sequence, **_: object) -> Any:
        first = samples[0]
        if any(len(sample) != len(first) for sample in samples):
            raise ValueError("the samples of a batch must have the same number of fields")
        fields = []
        for key in keys_of(first):
            values = [sample[key] for sample in samples]
            fields.append(values if key in first.listed else self._stack(values))
        return shaped_like(first, fields)

    def _stack_rows(self, rows: Sequence, **options: Any) -> Any:
        if not is_sparse(rows[0]):
            return COLLATE_RULES[Tensor](rows, **options)
        return self._convert(from_rows(rows))

    def _convert(self, matrix: AnyMatrix) -> Any:
        layout = cast(Layout, self._batch_format.layout)
        return select_rows(matrix, slice(None), layout=layout, dtype=self._batch_format.dtype)


class Unbatched(SparseCollate):
    """For `batch_size=None`: converts one sample as `default_convert` does, and its sparse parts.

    A sparse vector stays a vector in the layouts that have one, and otherwise becomes a single row.
    """

    def _stack(self, samples: Any) -> Any:
        return map_leaves(self._convert_part, default_convert(samples), is_sparse)

    def _convert_part(self, part: Any) -> Any:
        if len(part.shape) != 1:
            return self._convert(part)
        row = self._convert(from_rows([part]))
        if self._batch_format.layout == "coo":
            return row[0].coalesce()
        return row[0] if self._batch_format.layout == "dense" else row


class Settings(NamedTuple):
    """The options of a `SparseCollate`."""

    batch_format: BatchFormat
    transform: Callable | None = None
    device: torch.device | None = None


def settings_of(collate: object) -> Settings:
    """Return the settings of a collate function. Any other than ours has the defaults."""
    if not isinstance(collate, SparseCollate):
        return Settings(BatchFormat())
    return Settings(collate._batch_format, collate._transform, collate._device)


def without_device(collate: SparseCollate) -> SparseCollate:
    """Return a collate function like this one that leaves its batches where they are made."""
    clone = copy.copy(collate)
    clone._device = None
    return clone


TABLE_COLLATORS.add(SparseCollate)
COLLATE_RULES[TableRows] = lambda batch, **_: SparseCollate()._stack(batch)
COLLATE_RULES[TupleSample] = COLLATE_RULES[DictSample] = SparseCollate()._stack_fields
