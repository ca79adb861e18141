"""Lists of any objects, and strings that are decoded as they are read."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from jitsparse._data.readers.base import Batch, ChunkData, FieldReader, split
from jitsparse._ops.rows import BatchFormat
from jitsparse._runtime.interop import to_numpy
from jitsparse._runtime.mapped_rows import MappedRows, element_extents


@dataclass(frozen=True, eq=False)
class EncodedStrings:
    """UTF-8 strings end to end, and where each begins. Both arrays may be mapped."""

    offsets: Tensor
    text: Tensor

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, rows: np.ndarray) -> list[str]:
        mapped_offsets, mapped_text = self._mapped_rows
        mapped_offsets.verify(rows, lambda: element_extents(self.offsets, rows, rows + 2))
        offsets, text = to_numpy(self.offsets), to_numpy(self.text).data
        starts, stops = offsets[rows], offsets[rows + 1]
        mapped_text.verify(rows, lambda: element_extents(self.text, starts, stops))
        bounds = zip(starts.tolist(), stops.tolist(), strict=True)
        return [str(text[start:stop], "utf-8") for start, stop in bounds]

    @functools.cached_property
    def _mapped_rows(self) -> list[MappedRows]:
        return [MappedRows([[array]], np.array([0])) for array in (self.offsets, self.text)]

    @staticmethod
    def encode(strings: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the length of each string, and the bytes of all."""
        encoded = [string.encode() for string in strings]
        return np.fromiter(map(len, encoded), np.int64), np.frombuffer(b"".join(encoded), np.uint8)


class ListReader(FieldReader):
    schema = "list"
    mean_bytes = 64

    def batches(
        self, rows: np.ndarray, size: int, batch_format: BatchFormat, *, pinned: bool
    ) -> Iterator[Batch]:
        return map(self._gather, split(rows, size))

    def _gather(self, rows: np.ndarray) -> list:
        if len(self.chunks) == 1:
            return _take(self.chunks[0].data, rows)
        chunk_numbers = self.locate(rows)
        items = np.empty(len(rows), object)
        for number in np.unique(chunk_numbers).tolist():
            is_in_chunk = chunk_numbers == number
            chunk_rows = rows[is_in_chunk] - self.starts[number]
            chunk_items = _take(self.chunks[number].data, chunk_rows)
            items[is_in_chunk] = np.fromiter(chunk_items, object, len(chunk_rows))
        return items.tolist()

    @staticmethod
    def _tensors_of(data: ChunkData) -> Sequence[Tensor]:
        return [data.offsets, data.text] if isinstance(data, EncodedStrings) else []


def _take(data: list | EncodedStrings, rows: np.ndarray) -> list:
    return [data[row] for row in rows.tolist()] if isinstance(data, list) else data.take(rows)
