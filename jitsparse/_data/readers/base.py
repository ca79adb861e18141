"""What all kinds of field do alike."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.rows import BatchFormat, dense
from jitsparse._runtime import mapping
from jitsparse._runtime.backends import CPU

#: Returns the type that holds values of several types.
Promotion = Callable[[Sequence[torch.dtype]], torch.dtype]


#: A `CSRMatrix`, `Packed` or `Computed` matrix; a tensor or an array; a list or `EncodedStrings`.
#: Each subclass of `FieldReader` holds only its own kinds.
ChunkData = Any
#: The rows of one field that are read together: a tensor, a `CSRMatrix` or a list.
Batch = Any


class Chunk(NamedTuple):
    """A matrix, array or list, and how its columns or codes are renumbered as it is read."""

    data: ChunkData
    renumbering: np.ndarray | None = None

    @property
    def length(self) -> int:
        return self.data.shape[0] if hasattr(self.data, "shape") else len(self.data)


class FieldReader(ABC):
    """Reads rows from chunks of one kind, which stand one above another.

    A join may have thousands of chunks, so whatever visits them all is computed on first use.
    """

    #: What must be equal in fields that are joined, in words.
    schema: str
    device = CPU
    #: The shape of a row, or None for a list.
    row_shape: tuple[int, ...] | None = None

    def __init__(self, chunks: Sequence[Chunk], *dtypes: torch.dtype) -> None:
        """`dtypes` are those of a batch: of its values, and if it is sparse, of its indices."""
        self.chunks = chunks
        self.dtypes = dtypes

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.array([chunk.length for chunk in self.chunks])

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def __len__(self) -> int:
        return self._length

    @functools.cached_property
    def _length(self) -> int:
        return int(self.lengths.sum())

    def locate(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of the chunk that holds each of checked `rows`."""
        return dense.chunks_of(self.starts, rows)

    @functools.cached_property
    def mapped(self) -> np.ndarray:
        """For each chunk, whether it lies in a mapped file."""
        return np.array([self._is_mapped(chunk.data) for chunk in self.chunks])

    @functools.cached_property
    def is_mapped(self) -> bool:
        return bool(self.mapped.any())

    def _is_mapped(self, data: ChunkData) -> bool:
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
        """Whether there is one chunk, which is read as it is."""
        if len(self.chunks) > 1 or self.chunks[0].renumbering is not None:
            return False
        stored_dtypes = type(self)(self.chunks).dtypes
        return stored_dtypes == self.dtypes

    @classmethod
    def concatenate(cls, readers: Sequence[Self], promote: Promotion) -> Self:
        """Return the reader of the chunks of all `readers`."""
        chunks = [chunk for reader in readers for chunk in reader.chunks]
        dtypes_by_role = zip(*(reader.dtypes for reader in readers), strict=True)
        kind = cls  # or a subclass among the readers, which can read the chunks of all
        for reader in readers:
            kind = type(reader) if isinstance(reader, kind) else kind
        joined = kind(chunks, *map(promote, dtypes_by_role))
        joined.lengths = np.concatenate([reader.lengths for reader in readers])
        return joined

    def renumbered(
        self, compose: Callable[[np.ndarray | None], np.ndarray], *dtypes: torch.dtype
    ) -> Self:
        """Replace each chunk's renumbering by a function of it. Those that were shared stay so."""
        distinct = {id(chunk.renumbering): chunk.renumbering for chunk in self.chunks}
        composed = {key: compose(renumbering) for key, renumbering in distinct.items()}
        chunks = [Chunk(chunk.data, composed[id(chunk.renumbering)]) for chunk in self.chunks]
        result = type(self)(chunks, *(dtypes or self.dtypes))
        result.lengths = self.lengths
        return result

    @abstractmethod
    def batches(
        self, rows: np.ndarray, size: int, batch_format: BatchFormat, *, pinned: bool
    ) -> Iterator[Batch]:
        """Return checked `rows` in batches of `size`. No rows make one empty batch."""

    def extents(self, rows: np.ndarray) -> np.ndarray:
        """Return the address ranges in mapped files that hold `rows`."""
        return np.empty((0, 2), np.int64)

    @staticmethod
    @abstractmethod
    def _tensors_of(data: ChunkData) -> Sequence[Tensor]:
        """Return the tensors in which a chunk's data lies."""


def split(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Return `rows` in batches of `size`. No rows make one empty batch."""
    return (rows[first : first + size] for first in range(0, max(len(rows), 1), max(size, 1)))
