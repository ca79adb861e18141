"""What every reader takes and returns."""

import contextlib
import importlib
import lzma
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jitsparse._csr import CSRMatrix, borrowed
from jitsparse._data.dataset import SparseDataset, dataset_of
from jitsparse._data.field import Field
from jitsparse._data.naming import Names
from jitsparse._data.sources import as_stored
from jitsparse._data.table import Table
from jitsparse._ops.structure import Csr
from jitsparse._runtime.arguments import integer
from jitsparse._runtime.interop import as_tensor, index_type

#: About how many entries a reader that can stream puts in one block.
BLOCK_ENTRIES = 1 << 22

# How parsers and decompressors report damage.
_DAMAGE = (
    ArithmeticError, EOFError, LookupError, MemoryError, OSError, RuntimeError, SyntaxError,
    TokenError, TypeError, ValueError, lzma.LZMAError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


@dataclass(frozen=True)
class Options:
    """The options of `load`."""

    labels: str | Sequence[str] | None = None
    layer: str | None = None
    n_features: int | None = None
    zero_based: bool = True
    feature_type: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.zero_based, bool):
            raise TypeError(f"zero_based must be True or False; got {self.zero_based!r}")
        if self.n_features is not None:
            integer(self.n_features, "n_features", 1)
        if len(set(self.label_columns)) < len(self.label_columns):
            raise ValueError(f"labels names a column twice: {self.labels}")

    @property
    def label_columns(self) -> list[str]:
        labels = self.labels
        return [] if labels is None else [labels] if isinstance(labels, str) else list(labels)

    def allow(self, format: str, *names: str) -> None:
        """Raise if an option was set that `format` has no use for."""
        for name, value in vars(self).items():
            if name not in names and value is not getattr(Options, name):
                raise ValueError(f"{name}={value!r} does not apply to {format}")


class Label(NamedTuple):
    values: np.ndarray | CSRMatrix
    name: str | None = None
    categories: list | None = None


@dataclass
class Contents:
    """A matrix, as blocks of rows, and what the file says about it.

    A file that does not state its size or keeps its labels among its rows fills those in as its
    blocks are read, and its blocks may be narrower than the matrix.
    """

    blocks: Iterable[CSRMatrix]
    shape: tuple[int, int]
    labels: list[Label] = field(default_factory=list)
    rows: Any = None  # their names
    columns: list[str] | None = None
    open_ended: frozenset[int] = frozenset()  # the fields whose width the file does not state
    entries: int = 0  # how many to expect, if the file has shown that it holds them

    @classmethod
    def of(cls, matrix: CSRMatrix, **rest: Any) -> "Contents":
        return cls([matrix], matrix.shape, **rest)

    def dataset(self, matrix: CSRMatrix | None = None) -> SparseDataset:
        """Return the dataset of `matrix`, by default all blocks in memory, and the labels."""
        if matrix is None:
            matrix = self._collect()
        for axis, own in enumerate((self.rows, self.columns)):
            if own is not None and len(own) != (count := self.shape[axis]):
                what = "columns" if axis else "rows"
                raise ValueError(f"it names {len(own)} {what}, but the matrix has {count}")
        main = Field.of(matrix, Names(columns=self.columns, open_ended=0 in self.open_ended))
        fields: dict[Any, Field] = {0: main}
        for key, (values, label, categories) in enumerate(self.labels, 1):
            names = Names(label, categories, open_ended=key in self.open_ended)
            fields[key] = Field.of(as_stored(values, "labels"), names)
        row_names = None if self.rows is None else Field.of(self.rows)
        return dataset_of(Table(fields, row_names=row_names))

    def _collect(self) -> CSRMatrix:
        """Stack the blocks in arrays that grow in place, so that only one copy ever exists."""
        if isinstance(self.blocks, list) and len(self.blocks) == 1:
            return self.blocks[0]
        lengths, indices, values = (
            [np.zeros(1, np.int64)],
            Growing(expected=self.entries),
            Growing(expected=self.entries),
        )
        for block in self.blocks:
            lengths.append(block.indptr.diff().numpy())
            indices.append(block.indices.numpy().astype(index_type(block.shape[1]), copy=False))
            values.append(block.values.numpy())
        indptr = np.concatenate(lengths).cumsum()
        arrays = indptr.astype(index_type(indptr[-1])), indices.array(), values.array()
        indptr_, indices_, values_ = (as_tensor(array, "the matrix") for array in arrays)
        return borrowed(Csr(indptr_, indices_, values_, self.shape[1]), read_only=False)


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


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name on every error of reading it."""
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except ImportError as error:
        raise ImportError(f"cannot read {path}: {error}") from error
    except _DAMAGE as error:
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ValueError(f"cannot read {path}: {cause}") from error


def optional(module: str, package: str) -> ModuleType:
    """Import a parser of the `io` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this format needs {package}: run `pip install {package}`") from error
