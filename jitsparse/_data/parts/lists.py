"""Lists of any objects, and strings that are decoded as they are read."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from jitsparse._data.parts.base import Batch, PartData, Parts, split
from jitsparse._ops.rows import Request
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


class ListParts(Parts):
    schema = "list"
    mean_bytes = 64

    def batches(
        self, rows: np.ndarray, size: int, request: Request, *, pinned: bool
    ) -> Iterator[Batch]:
        return map(self._gather, split(rows, size))

    def _gather(self, rows: np.ndarray) -> list:
        if len(self.parts) == 1:
            return _take(self.parts[0].data, rows)
        part_numbers = self.locate(rows)
        items = np.empty(len(rows), object)
        for number in np.unique(part_numbers).tolist():
            is_in_part = part_numbers == number
            part_rows = rows[is_in_part] - self.starts[number]
            part_items = _take(self.parts[number].data, part_rows)
            items[is_in_part] = np.fromiter(part_items, object, len(part_rows))
        return items.tolist()

    @staticmethod
    def _tensors_of(data: PartData) -> Sequence[Tensor]:
        return [data.offsets, data.text] if isinstance(data, EncodedStrings) else []


def _take(data: list | EncodedStrings, rows: np.ndarray) -> list:
    return [data[row] for row in rows.tolist()] if isinstance(data, list) else data.take(rows)
