"""What a dataset hands to a collate function."""

import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data._utils.collate import collate

from jitsparse._ops.rows import Form


class Source(Protocol):
    """A dataset that can gather a whole batch at once."""

    def __getitem__(self, index: Any) -> Any: ...

    def _gather(self, rows: np.ndarray, form: Form, dtype: torch.dtype | None) -> tuple | dict: ...


class Sample:
    """Marks one row of a `SparseDataset`, so that `default_collate` passes it to jitsparse."""

    #: The positions or names of the fields that are batched as lists.
    listed: frozenset[Hashable]


class TupleSample(Sample, tuple):
    pass


class DictSample(Sample, dict):
    pass


class Selection(Sequence):
    """The samples of one batch. None is built unless a foreign collate function asks for it."""

    def __init__(self, source: Source, rows: np.ndarray) -> None:
        self.source, self.rows = source, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self.source[row] for row in self.rows[index].tolist()]
        # `default_collate` takes the first sample only to look up its type, which leads back here.
        # Building a real one would add a quarter to the time of the whole batch.
        caller = sys._getframe(1)
        if caller.f_code is collate.__code__ and TupleSample in (
            caller.f_locals.get("collate_fn_map") or ()
        ):
            return TupleSample()
        return self.source[int(self.rows[index])]

    def __reduce__(self) -> tuple:
        return list, (self[:],)  # a worker sends the samples, not the dataset


def keys_of(record: tuple | Mapping) -> Iterable[Any]:
    """Return the positions of a tuple or the keys of a mapping."""
    return range(len(record)) if isinstance(record, tuple) else record.keys()


def shaped_like(record: tuple | Mapping, values: Iterable[Any]) -> Any:
    """Return `values` as a plain tuple or dict, with the keys of `record`."""
    return tuple(values) if isinstance(record, tuple) else dict(zip(record, values, strict=True))
