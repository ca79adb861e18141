"""What every reader takes and returns."""

import contextlib
import importlib
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from types import ModuleType
from typing import Any

import numpy as np

from jitsparse._csr import CSRMatrix
from jitsparse._data.dataset import SparseDataset

# How parsers and decompressors report damage.
_DAMAGE = (
    ArithmeticError, EOFError, LookupError, MemoryError, OSError, RuntimeError, SyntaxError,
    TokenError, TypeError, ValueError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


@dataclass(frozen=True)
class Request:
    """The options of `load`."""

    labels: str | None = None
    layer: str | None = None
    n_features: int | None = None
    zero_based: bool = True
    #: About how many entries a block should hold. Readers that cannot stream ignore it.
    block_entries: int | None = None

    def allow(self, format: str, *names: str) -> None:
        """Raise if an option was set that `format` has no use for."""
        for name in ("labels", "layer", "n_features", "zero_based"):
            if name not in names and getattr(self, name) != getattr(Request, name):
                raise ValueError(f"{name}={getattr(self, name)!r} does not apply to {format}")


@dataclass
class Contents:
    """A matrix, as one or more blocks of rows, and what the file says about it."""

    blocks: Iterable[CSRMatrix]
    shape: tuple[int, int]
    labels: np.ndarray | CSRMatrix | None = None
    classes: list | None = None
    columns: list[str] | None = None  # their names
    open_ended: bool = False  # the file does not declare its width: it may have more columns

    @classmethod
    def of(cls, matrix: CSRMatrix, **rest: Any) -> "Contents":
        return cls([matrix], matrix.shape, **rest)


def labelled(matrix: CSRMatrix, labels: Any, classes: list | None) -> SparseDataset:
    """Return the dataset of a matrix and, unless they are None, its labels."""
    dataset = SparseDataset(matrix) if labels is None else SparseDataset(matrix, labels)
    dataset.classes = classes
    return dataset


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


def encode_labels(values: Any) -> tuple[np.ndarray, list | None]:
    """Return numbers as they are, and strings as codes with their sorted names."""
    values = np.asarray(values)
    if values.dtype.kind in "biuf":
        return values, None
    names, codes = np.unique(np.array(strings(values), object), return_inverse=True)
    return codes, names.tolist()


def strings(values: np.ndarray) -> list:
    """Return an array's elements as a list, with bytes decoded."""
    return [value.decode() if isinstance(value, bytes) else value for value in values.tolist()]
