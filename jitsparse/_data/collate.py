"""`SparseCollate`, and the hook that lets `default_collate` batch a `SparseDataset`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from jitsparse._csr import is_sparse
from jitsparse._csr.convert import from_rows
from jitsparse._data.samples import DictSample, Selection, TupleSample, keys_of, shaped_like
from jitsparse._data.transfer import move
from jitsparse._ops.rows import Form, as_layout, gather
from jitsparse._runtime.interop import check_dtype, uncompiled


class SparseCollate:
    """A picklable collate function that batches sparse rows.

    It serves `SparseDataset`, and any dataset whose samples hold SciPy or torch sparse rows, of
    shape ``(n,)`` or ``(1, n)``, inside tuples or dicts. All else is batched as `default_collate`
    does, with strings in lists.

    Parameters
    ----------
    layout : {"coo", "csr", "dense"} or torch.layout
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
        layout: str | torch.layout = "coo",
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if dtype is not None:
            check_dtype(dtype)
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable; got {type(transform).__name__}")
        self._form: Form = as_layout(layout)
        self._dtype, self._transform = dtype, transform
        self._device = None if device is None else torch.device(device)

    @uncompiled
    def __call__(self, samples: Sequence) -> Any:
        batch = self._stack(samples)
        if self._transform is not None:
            batch = self._transform(batch)
        return batch if self._device is None else move(batch, self._device)

    def _stack(self, samples: Sequence) -> Any:
        if isinstance(samples, Selection):
            return samples.source._gather(samples.rows, self._form, self._dtype)
        if not len(samples):
            raise ValueError("cannot collate a batch of no samples")
        rules: dict[Any, Callable] = dict(default_collate_fn_map)
        rules[Tensor] = self._stack_rows
        rules[TupleSample] = rules[DictSample] = self._stack_fields
        rules[str] = lambda strings, **_: list(strings)
        if scipy_sparse := sys.modules.get("scipy.sparse"):
            rules[scipy_sparse.sparray, scipy_sparse.spmatrix] = self._stack_rows
        return collate(samples, collate_fn_map=rules)

    def _stack_fields(self, samples: Sequence, **_: object) -> Any:
        if isinstance(samples, Selection):
            return self._stack(samples)
        first = samples[0]
        if any(len(sample) != len(first) for sample in samples):
            raise ValueError("the samples of a batch must have the same number of fields")
        columns = {key: [sample[key] for sample in samples] for key in keys_of(first)}
        return shaped_like(
            first, [c if key in first.listed else self._stack(c) for key, c in columns.items()]
        )

    def _stack_rows(self, rows: Sequence, **options: Any) -> Any:
        if not is_sparse(rows[0]):
            return default_collate_fn_map[Tensor](rows, **options)
        return gather(from_rows(rows), np.arange(len(rows)), self._form, self._dtype)


default_collate_fn_map[TupleSample] = SparseCollate()._stack_fields
default_collate_fn_map[DictSample] = SparseCollate()._stack_fields
