"""What every reader returns."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jitsparse._csr import CSRMatrix, wrap_trusted
from jitsparse._data.field import Field
from jitsparse._data.naming import Names
from jitsparse._data.sources import as_stored
from jitsparse._data.table import Table
from jitsparse._io.archive import NO_ROOM
from jitsparse._io.options import Options
from jitsparse._ops.structure import Csr
from jitsparse._runtime.dtypes import numpy_index_dtype
from jitsparse._runtime.interop import as_tensor

#: About how many entries a reader that can stream puts in one block.
BLOCK_ENTRIES = 1 << 22


@dataclass
class Blocks:
    """A matrix, as blocks of rows.

    If its file does not state its shape, that grows as they are read, and they may be narrower.
    """

    blocks: Iterable[CSRMatrix]
    shape: tuple[int, int]
    entries: int = 0  # how many to expect, if the file has shown that it holds them
    dtype: np.dtype | None = None  # of the values, if the file tells it before they are read

    @classmethod
    def of(cls, matrix: CSRMatrix) -> "Blocks":
        return cls([matrix], matrix.shape)

    def collect(self) -> CSRMatrix:
        """Stack the blocks in arrays that grow in place, so that only one copy ever exists."""
        if isinstance(self.blocks, list) and len(self.blocks) == 1:
            return self.blocks[0]
        row_lengths = [np.zeros(1, np.int64)]
        indices = Growing(expected=self.entries)
        values = Growing(expected=self.entries)
        for block in self.blocks:
            index_type = numpy_index_dtype(block.shape[1])
            row_lengths.append(block.indptr.diff().numpy())
            indices.append(block.indices.numpy().astype(index_type, copy=False))
            values.append(block.values.numpy())
        indptr = np.concatenate(row_lengths).cumsum()
        return wrap_trusted(
            Csr(
                as_tensor(indptr.astype(numpy_index_dtype(indptr[-1])), "indptr"),
                as_tensor(indices.array(), "indices"),
                as_tensor(values.array(), "values"),
                self.shape[1],
            )
        )


class DenseBlocks(NamedTuple):
    """An array, as at least one block of rows."""

    blocks: Iterable[np.ndarray]
    shape: tuple[int, ...]

    def collect(self) -> np.ndarray:
        if isinstance(self.blocks, list) and len(self.blocks) == 1:
            return self.blocks[0]
        elements = Growing(expected=math.prod(self.shape))
        for block in self.blocks:
            elements.append(block.reshape(-1))
        return elements.array().reshape(self.shape)


Values = Blocks | DenseBlocks | np.ndarray
#: A field as a reader gives it: its values, and its names. In a dict, its label is its key.
NamedValues = tuple[Values, Names]
#: Stores the values of a field, or the names of the rows, and returns the field that shows them.
Store = Callable[[Values | list[str]], Field]


def store_in_memory(values: Values | list[str]) -> Field:
    if isinstance(values, Blocks):
        return Field.of(values.collect())
    array = values.collect() if isinstance(values, DenseBlocks) else values
    return Field.of(as_stored(array, "a field"))


class Contents(NamedTuple):
    """What a file holds. Each field is read to its end before the next is asked for."""

    fields: Iterable[NamedValues]
    row_names: list[str] | None = None
    is_keyed: bool = False

    @classmethod
    def of(
        cls, matrix: Blocks, names: Names, row_names: list[str] | None, options: Options
    ) -> "Contents":
        """Return the contents of a file that has just one matrix, which `fields` knows as "X"."""
        if options.fields is None:
            return cls([(matrix, names)], row_names)
        options.choose({"X": matrix})
        return cls([(matrix, names._replace(label="X"))], row_names, is_keyed=True)

    def table(self, store: Store = store_in_memory) -> Table:
        """Read all fields."""
        fields: dict[Hashable, Field] = {}
        for values, names in self.fields:
            if self.row_names is not None:
                check_count(len(self.row_names), values.shape[0], "rows")
            if names.columns is not None:
                check_count(len(names.columns), values.shape[1], "columns")
            if self.is_keyed:
                fields[names.label] = replace(store(values), names=names._replace(label=None))
            else:
                fields[len(fields)] = replace(store(values), names=names)
        row_names = None if self.row_names is None else store(self.row_names)
        return Table(fields, self.is_keyed, row_names)


def check_count(named: int, count: int, what: str) -> None:
    if named != count:
        raise ValueError(f"it names {named} {what}, but the matrix has {count}")


class Growing:
    """A vector that grows in place, and widens its type when it must.

    Only the `expected` elements lie in huge pages, from which batches are gathered faster.
    """

    def __init__(self, dtype: np.dtype | None = None, expected: int = 0) -> None:
        self._array = None if dtype is None else np.empty(expected, dtype)
        self._expected = expected
        self._size = 0

    def append(self, values: np.ndarray) -> None:
        if self._array is None:
            self._array = np.empty(self._expected, values.dtype)
        self._array = self._array.astype(np.result_type(self._array, values), copy=False)
        end = self._size + len(values)
        if end > len(self._array):
            self._array.resize(end + end // 16, refcheck=False)
        self._array[self._size : end] = values
        self._size = end

    def array(self) -> np.ndarray:
        """Return all that was appended. Nothing more may be."""
        assert self._array is not None
        self._array.resize(self._size, refcheck=False)
        return self._array


class UnreadableError(ValueError):
    """An error of reading that names its file already."""


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name on every error of reading it."""
    try:
        yield
    except (FileNotFoundError, PermissionError, Warning, UnreadableError):
        raise
    except ImportError as error:
        raise ImportError(f"cannot read {path}: {error}") from error
    except Exception as error:  # parsers and decompressors report damage in every way there is
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise UnreadableError(f"cannot read {path}: {cause}") from error
