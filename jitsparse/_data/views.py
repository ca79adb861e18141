"""Gathering whole batches through `Subset` and `ConcatDataset`, instead of sample by sample."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from jitsparse._csr import CSRMatrix, concatenate
from jitsparse._data.dataset import gathers_in_bulk
from jitsparse._data.fields import take
from jitsparse._data.samples import Selection, keys_of, shaped_like
from jitsparse._ops.rows import Form
from jitsparse._runtime.arguments import positions


def resolve(dataset: Any) -> Any:
    """Return a dataset like `dataset` that gathers in bulk, or None if there can be none."""
    if gathers_in_bulk(dataset):
        return dataset
    getter = getattr(type(dataset), "__getitem__", None)
    if getter is Subset.__getitem__:
        inner = resolve(dataset.dataset)
        return None if inner is None else _SubsetView(dataset, inner)
    if getter is ConcatDataset.__getitem__:
        members = [resolve(member) for member in dataset.datasets]
        return None if any(m is None for m in members) else _ConcatView(dataset, members)
    return None


def empty_batch(source: Any, form: Form = "matrix", dtype: torch.dtype | None = None) -> Any:
    """Gather no rows from a resolved dataset, which shows what its batches are made of."""
    return source._gather(np.empty(0, np.int64), form, dtype)


class _View(Dataset, ABC):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def __getitems__(self, rows: Any) -> Selection:
        return Selection(self, positions(rows, len(self)))

    @abstractmethod
    def _gather(self, rows: np.ndarray, form: Form, dtype: torch.dtype | None) -> tuple | dict: ...


class _SubsetView(_View):
    def __init__(self, dataset: Subset, inner: Any) -> None:
        super().__init__(dataset)
        self.inner, self.rows = inner, positions(dataset.indices, len(inner))
        if len(self.rows) != len(dataset):
            raise TypeError("a Subset's indices must be row numbers; got a boolean mask")

    def _gather(self, rows: np.ndarray, form: Form, dtype: torch.dtype | None) -> tuple | dict:
        return self.inner._gather(self.rows[rows], form, dtype)


class _ConcatView(_View):
    def __init__(self, dataset: ConcatDataset, members: list) -> None:
        super().__init__(dataset)
        self.members, self.starts = members, np.array([0, *dataset.cumulative_sizes])
        blanks = [empty_batch(member) for member in members]
        # One member for each mix of types. Every batch includes them, so that all promote alike.
        mixes = (tuple(getattr(b[key], "dtype", None) for key in keys_of(b)) for b in blanks)
        self.witnesses = set({mix: m for m, mix in enumerate(mixes)}.values())
        first, *others = map(_describe, blanks)
        for other in others:
            if other != first:
                raise ValueError(f"concatenated datasets need the same fields: {first} != {other}")

    def _gather(self, rows: np.ndarray, form: Form, dtype: torch.dtype | None) -> tuple | dict:
        order = np.argsort(rows)
        ascending = rows[order]
        cuts = np.searchsorted(ascending, self.starts)
        pieces = [
            self.members[m]._gather(
                ascending[cuts[m] : cuts[m + 1]] - self.starts[m], "matrix", dtype
            )
            for m in sorted(self.witnesses.union(np.flatnonzero(np.diff(cuts)).tolist()))
        ]
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        joined = (_join([piece[key] for piece in pieces]) for key in keys_of(pieces[0]))
        return shaped_like(pieces[0], [take(field, places, form, None) for field in joined])


def _describe(batch: tuple | dict) -> tuple | dict:
    def describe(field: Any) -> str:
        if isinstance(field, list):
            return "list"
        return f"{'sparse' if isinstance(field, CSRMatrix) else 'dense'} {list(field.shape[1:])}"

    return shaped_like(batch, [describe(batch[key]) for key in keys_of(batch)])


def _join(pieces: list) -> Any:
    if isinstance(pieces[0], list):
        return [item for piece in pieces for item in piece]
    return concatenate(pieces) if isinstance(pieces[0], CSRMatrix) else torch.cat(pieces)
