"""Temporary files that hold what is to be saved, until all of it is known."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from jitsparse._io.archive import ALIGNMENT, bytes_of
from jitsparse._ops import packing
from jitsparse._ops.packing import Packed
from jitsparse._ops.structure import Csr
from jitsparse._runtime import mapping
from jitsparse._runtime.interop import as_tensor, to_host_array

COPY_BYTES = 16 << 20  # that are read from a spill at a time

#: Appends rows to an array that lies in a file.
Append = Callable[[np.ndarray], None]


class Spill:
    """Arrays, one after another in a file that the system deletes once nothing maps it."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.NamedTemporaryFile(dir=folder, prefix=".jitsparse-")  # noqa: SIM115
        self._places: list[tuple[list[int], np.dtype, int]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def add(self, array: np.ndarray) -> None:
        """Begin a new array."""
        self._file.write(bytes(ALIGNMENT - self._file.tell() % ALIGNMENT))
        self._places.append(([0, *array.shape[1:]], array.dtype, self._file.tell()))
        self.append(array)

    def append(self, rows: np.ndarray) -> None:
        """Make the last array longer."""
        shape, _, _ = self._places[-1]
        shape[0] += len(rows)
        self._file.write(bytes_of(rows))

    def mapped(self) -> list[Tensor]:
        """Return the arrays as they lie in the file."""
        self._file.flush()
        memory = np.asarray(mapping.MappedFile.of(self._file))
        return [
            as_tensor(np.ndarray(shape, dtype, memory, offset), "a field")
            for shape, dtype, offset in self._places
        ]


class Packer:
    """Packs blocks of rows as they come, and keeps only the length and the size of each row."""

    def __init__(self, append: Append) -> None:
        self._append = append
        self._row_lengths: list[np.ndarray] = []
        self._row_sizes: list[np.ndarray] = []

    def add(self, block: Csr) -> None:
        offsets = packing.row_offsets(block)
        self._append(packing.pack(block, offsets))
        self._row_lengths.append(np.diff(to_host_array(block.indptr)))
        self._row_sizes.append(np.diff(offsets))

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """End the bytes, and return the `indptr` and the offsets of all rows."""
        self._append(packing.TAIL)
        return running_total(self._row_lengths), running_total(self._row_sizes)


class SpilledMatrix:
    """A matrix that grows, packed, in a spill of its own."""

    def __init__(self, spill: Spill) -> None:
        spill.add(packing.TAIL[:0])
        self._spill = spill
        self._packer = Packer(spill.append)
        self.add = self._packer.add

    def finish(self, n_columns: int, dtype: torch.dtype) -> Packed:
        for array in self._packer.finish():
            self._spill.add(array)
        data, indptr, offsets = self._spill.mapped()
        return Packed(indptr, offsets, data, n_columns, dtype)


def running_total(runs: list[np.ndarray]) -> np.ndarray:
    """Return where each item begins and the last one ends, given runs of their lengths."""
    return np.concatenate([np.zeros(1, np.int64), *runs]).cumsum()


def is_spilled(tensor: Tensor) -> bool:
    file = mapping.file_of(tensor)
    return file is not None and file.verifier is None


def read_once(data: np.ndarray) -> Iterator[np.ndarray]:
    """Yield spilled bytes a piece at a time, and let each piece leave memory afterwards."""
    for start in range(0, len(data), COPY_BYTES):
        piece = data[start : start + COPY_BYTES]
        yield piece
        mapping.release_pages(piece)
