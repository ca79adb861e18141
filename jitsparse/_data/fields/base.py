"""What every field does, and the simplest kind: a list."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from jitsparse._ops.rows import Request, dense
from jitsparse._runtime import cuda

#: Returns the type that holds values of several types.
Promotion = Callable[[Sequence[torch.dtype]], torch.dtype]


class Field(ABC):
    """One aligned column of a dataset."""

    #: What must be equal in fields that are joined, in words.
    schema: str
    device = cuda.CPU
    dtype: torch.dtype
    width = 0  # of a sparse field
    #: About how many bytes a row takes, and whether some rows lie in mapped files.
    row_bytes, is_mapped = 0, False

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        lengths = (len(part) if isinstance(part, list) else part.shape[0] for part in parts)
        self.starts = np.array([0, *itertools.accumulate(lengths)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    @classmethod
    def join(cls, fields: Sequence[Any], promote: Promotion) -> "Field":
        """Return the field that holds the rows of all `fields` of this class, copying none."""
        return cls([part for field in fields for part in field.parts])

    def with_columns(self, sources: np.ndarray) -> "Field":
        """Return the view whose columns show these of a sparse field, or nothing for -1."""
        raise NotImplementedError

    def widened(self, width: int) -> "Field":
        """Return a sparse field with empty columns added."""
        return self

    def recoded(self, codes: np.ndarray) -> "Field":
        """Return the view of a field of codes in which `i` reads as `codes[i]`, and -1 stays."""
        raise NotImplementedError

    @abstractmethod
    def batches(self, rows: np.ndarray, size: int, request: Request, pinned: bool) -> Iterator[Any]:
        """Return checked `rows` in batches of `size`. No rows make one empty batch."""

    def extents(self, rows: np.ndarray) -> np.ndarray:
        """Return the address ranges in mapped files that hold `rows`."""
        return np.empty((0, 2), np.int64)


def split(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Return `rows` in batches of `size`. No rows make one empty batch."""
    return (rows[first : first + size] for first in range(0, max(len(rows), 1), max(size, 1)))


class ListField(Field):
    schema = "list"

    def batches(self, rows: np.ndarray, size: int, request: Request, pinned: bool) -> Iterator[Any]:
        return map(self._gather, split(rows, size))

    def _gather(self, rows: np.ndarray) -> list:
        parts = dense.members_of(self.starts[:-1], rows)
        lists, rows = self.parts, rows - self.starts[parts]
        return [lists[part][row] for part, row in zip(parts.tolist(), rows.tolist(), strict=True)]
