"""What every reader returns."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jitsparse._csr import CSRMatrix, borrowed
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

    @classmethod
    def of(cls, matrix: CSRMatrix) -> "Blocks":
        return cls([matrix], matrix.shape)

    def collect(self) -> CSRMatrix:
        """Stack the blocks in arrays that grow in place, so that only one copy ever exists."""
        if isinstance(self.blocks, list) and len(self.blocks) == 1:
            return self.blocks[0]
        lengths = [np.zeros(1, np.int64)]
        indices, values = Growing(expected=self.entries), Growing(expected=self.entries)
        for block in self.blocks:
            lengths.append(block.indptr.diff().numpy())
            indices.append(
                block.indices.numpy().astype(numpy_index_dtype(block.shape[1]), copy=False)
            )
            values.append(block.values.numpy())
        indptr = np.concatenate(lengths).cumsum()
        arrays = indptr.astype(numpy_index_dtype(indptr[-1])), indices.array(), values.array()
        indptr_, indices_, values_ = (as_tensor(array, "the matrix") for array in arrays)
        return borrowed(Csr(indptr_, indices_, values_, self.shape[1]), read_only=False)


#: A field as a reader finds it: its values, and its names, among which a key is its label.
Found = tuple[Blocks | np.ndarray, Names]


def in_memory(values: Blocks | np.ndarray | list[str]) -> Any:
    return values.collect() if isinstance(values, Blocks) else as_stored(values, "a field")


class Contents(NamedTuple):
    """What a file holds. Each field is read to its end before the next is asked for."""

    fields: Iterable[Found]
    rows: list[str] | None = None  # their names
    is_keyed: bool = False

    @classmethod
    def of(
        cls, matrix: Blocks, names: Names, rows: list[str] | None, options: Options
    ) -> "Contents":
        """Return the contents of a file that has just one matrix, which `fields` knows as "X"."""
        if options.fields is None:
            return cls([(matrix, names)], rows)
        options.choose({"X": matrix})
        return cls([(matrix, names._replace(label="X"))], rows, is_keyed=True)

    def table(self, keep: Callable[[Any], Any] = in_memory) -> Table:
        """Read all fields. `keep` returns what to store for each, and for the names of the rows."""
        fields: dict[Hashable, Field] = {}
        for values, names in self.fields:
            if self.rows is not None:
                check_count(len(self.rows), values.shape[0], "rows")
            if names.columns is not None:
                check_count(len(names.columns), values.shape[1], "columns")
            key = names.label if self.is_keyed else len(fields)
            field = Field.of(keep(values), names._replace(label=None) if self.is_keyed else names)
            fields[key] = field
        row_names = None if self.rows is None else Field.of(keep(self.rows))
        return Table(fields, self.is_keyed, row_names)


def check_count(named: int, count: int, what: str) -> None:
    if named != count:
        raise ValueError(f"it names {named} {what}, but the matrix has {count}")


class Growing:
    """A vector that grows in place, and widens its type when it must.

    Only the `expected` elements lie in huge pages, from which batches are gathered faster.
    """

    def __init__(self, dtype: Any = None, expected: int = 0) -> None:
        self._array = None if dtype is None else np.empty(expected, dtype)
        self._size, self._expected = 0, expected

    def append(self, array: np.ndarray) -> None:
        own = np.empty(self._expected, array.dtype) if self._array is None else self._array
        own = self._array = own.astype(np.result_type(own, array), copy=False)
        if (end := self._size + len(array)) > len(own):
            own.resize(end + end // 16, refcheck=False)
        own[self._size : end], self._size = array, end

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
