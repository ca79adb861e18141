"""What all kinds of field do alike."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.rows import Request, dense
from jitsparse._runtime import mapping
from jitsparse._runtime.backends import CPU

#: Returns the type that holds values of several types.
Promotion = Callable[[Sequence[torch.dtype]], torch.dtype]


#: A `CSRMatrix`, `Packed` or `Computed` matrix; a tensor or an array; a list or `EncodedStrings`.
#: Each subclass of `Parts` holds only its own kinds.
PartData = Any
#: The rows of one field that are read together: a tensor, a `CSRMatrix` or a list.
Batch = Any


class Part(NamedTuple):
    """A matrix, array or list, and how its columns or codes are renumbered as it is read."""

    data: PartData
    renumbering: np.ndarray | None = None

    @property
    def length(self) -> int:
        return self.data.shape[0] if hasattr(self.data, "shape") else len(self.data)


class Parts(ABC):
    """Parts of one kind. A join may have thousands, so what visits all is computed on first use."""

    #: What must be equal in fields that are stacked, in words.
    schema: str
    device = CPU
    #: The shape of a row, or None for a list.
    row_shape: tuple[int, ...] | None = None

    def __init__(self, parts: Sequence[Part], *dtypes: torch.dtype) -> None:
        """`dtypes` are those of a batch: of its values, and if it is sparse, of its indices."""
        self.parts = parts
        self.dtypes = dtypes

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.array([part.length for part in self.parts])

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def __len__(self) -> int:
        return self._length

    @functools.cached_property
    def _length(self) -> int:
        return int(self.lengths.sum())

    def locate(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of the part that holds each of checked `rows`."""
        return dense.members_of(self.starts, rows)

    @functools.cached_property
    def mapped(self) -> np.ndarray:
        """For each part, whether it lies in a mapped file."""
        return np.array([self._is_mapped(part.data) for part in self.parts])

    def _is_mapped(self, data: PartData) -> bool:
        return any(mapping.file_of(tensor) is not None for tensor in self._tensors_of(data))

    @property
    @abstractmethod
    def mean_bytes(self) -> int:
        """About how many bytes a row takes in a batch."""

    def row_bytes(self, rows: np.ndarray) -> np.ndarray:
        """Return about how many bytes each of checked `rows` takes in a batch."""
        return np.full(len(rows), self.mean_bytes)

    @property
    def is_plain(self) -> bool:
        """Whether there is one part, which is read as it is."""
        if len(self.parts) > 1 or self.parts[0].renumbering is not None:
            return False
        stored_dtypes = type(self)(self.parts).dtypes
        return stored_dtypes == self.dtypes

    @classmethod
    def stack(cls, members: Sequence[Self], promote: Promotion) -> Self:
        """Return the parts of all `members`, copying no rows."""
        parts = [part for member in members for part in member.parts]
        dtypes_by_role = zip(*(member.dtypes for member in members), strict=True)
        kind = cls  # or a subclass among the members, which can read the parts of all
        for member in members:
            kind = type(member) if isinstance(member, kind) else kind
        stacked = kind(parts, *map(promote, dtypes_by_role))
        stacked.lengths = np.concatenate([member.lengths for member in members])
        return stacked

    def renumbered(
        self, compose: Callable[[np.ndarray | None], np.ndarray], *dtypes: torch.dtype
    ) -> Self:
        """Replace each part's renumbering by a function of it. Those that were shared stay so."""
        distinct = {id(part.renumbering): part.renumbering for part in self.parts}
        composed = {key: compose(renumbering) for key, renumbering in distinct.items()}
        parts = [Part(part.data, composed[id(part.renumbering)]) for part in self.parts]
        result = type(self)(parts, *(dtypes or self.dtypes))
        result.lengths = self.lengths
        return result

    @abstractmethod
    def batches(
        self, rows: np.ndarray, size: int, request: Request, *, pinned: bool
    ) -> Iterator[Batch]:
        """Return checked `rows` in batches of `size`. No rows make one empty batch."""

    def extents(self, rows: np.ndarray) -> np.ndarray:
        """Return the address ranges in mapped files that hold `rows`."""
        return np.empty((0, 2), np.int64)

    @staticmethod
    @abstractmethod
    def _tensors_of(data: PartData) -> Sequence[Tensor]:
        """Return the tensors in which a part's data lies."""


def split(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Return `rows` in batches of `size`. No rows make one empty batch."""
    return (rows[first : first + size] for first in range(0, max(len(rows), 1), max(size, 1)))
