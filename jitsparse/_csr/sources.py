"""Where the rows of a lazy matrix come from: any source, or arithmetic on the rows of another."""

import warnings
from collections.abc import Hashable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr.matrix import CSRMatrix, arrays_of
from jitsparse._ops.structure import Csr
from jitsparse._runtime.dtypes import index_select
from jitsparse._runtime.interop import from_numpy

LARGE = 256 << 20  # bytes; reading all of a matrix this large into memory is warned about

#: The name of a method of `CSRMatrix` that works on each entry by itself, and its arguments.
Step = tuple[str, tuple]

COMPARISONS = ("__eq__", "__ne__", "__gt__", "__lt__", "__ge__", "__le__")


class RowSource(Protocol):
    """Something that gives blocks of rows. `rows` are checked numbers, and None means all."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def nbytes(self) -> int:
        """About how many bytes all rows take when they are read."""

    @property
    def is_mapped(self) -> bool:
        """Whether the rows lie in a file, so that a pickle need only name that."""

    def read(self, rows: np.ndarray | None = None) -> CSRMatrix:
        """Return a copy of rows."""

    def blocks(self, rows: np.ndarray | None = None) -> Iterator[CSRMatrix]:
        """Yield rows in their order, a bounded number of bytes at a time, and at least once."""

    def row_lengths(self) -> Iterator[np.ndarray]:
        """Yield the number of entries in each row, some rows at a time."""

    def snapshot(self) -> "RowSource":
        """Return the rows as they are now, where no later write reaches them."""

    def count_writes(self) -> Hashable:
        """Return something that changes whenever torch writes into the rows."""


class Computed:
    """The `RowSource` that applies some `steps` to each block of a `stored` one, as it is read.

    Like any result, it does not follow later writes to what it was computed from.
    """

    stored: RowSource
    steps: list[Step]

    def __init__(self, source: RowSource, step: Step, dtype: torch.dtype) -> None:
        """`dtype` is that of the step's result."""
        self.stored = source.stored if isinstance(source, Computed) else source.snapshot()
        self.steps = [*source.steps, step] if isinstance(source, Computed) else [step]
        self.dtype = dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape

    @property
    def device(self) -> torch.device:
        return self.stored.device

    @property
    def nbytes(self) -> int:
        return self.stored.nbytes

    @property
    def is_mapped(self) -> bool:
        return self.stored.is_mapped

    @property
    def keeps_all_entries(self) -> bool:
        """Whether the rows have the stored ones' entries. A comparison keeps only true ones."""
        return not any(method in COMPARISONS for method, _ in self.steps)

    def read(self, rows: np.ndarray | None = None) -> CSRMatrix:
        rows = np.arange(self.shape[0]) if rows is None else rows
        return self._apply(self.stored.read(rows), rows)

    def blocks(self, rows: np.ndarray | None = None) -> Iterator[CSRMatrix]:
        start = 0
        for block in self.stored.blocks(rows):
            stop = start + block.shape[0]
            yield self._apply(block, np.arange(start, stop) if rows is None else rows[start:stop])
            start = stop

    def row_lengths(self) -> Iterator[np.ndarray]:
        if self.keeps_all_entries:
            return self.stored.row_lengths()
        return (block.indptr.diff().cpu().numpy() for block in self.blocks())

    def snapshot(self) -> "Computed":
        return self

    def count_writes(self) -> Hashable:
        return 0

    def _apply(self, block: CSRMatrix, rows: np.ndarray) -> CSRMatrix:
        for method, operands in self.steps:
            block = getattr(block, method)(*[_for_rows(operand, rows) for operand in operands])
        return block


def _for_rows(operand: object, rows: np.ndarray) -> object:
    """Return the part of an operand that broadcasts to some rows of its matrix."""
    if isinstance(operand, Tensor) and operand.ndim == 2 and len(operand) != 1:
        return index_select(operand, from_numpy(rows).to(operand.device))
    return operand


def is_large(source: RowSource) -> bool:
    """Tell whether reading all rows of a source would be warned about."""
    return source.nbytes > LARGE


def warn_if_large(source: RowSource, advice: str) -> None:
    """Warn that all rows of a source are about to be read, if they are many."""
    if is_large(source):
        warnings.warn(
            f"this reads all of a lazy matrix into memory, up to {source.nbytes / 2**30:,.1f} GiB. "
            f"{advice}",
            stacklevel=5,
        )


def read_all(source: RowSource) -> Csr:
    """Return all rows of a source, with a warning if they are many."""
    warn_if_large(
        source,
        "Indexing, scaling, reductions, products and loaders do not. To read it on purpose, write "
        "A[:]",
    )
    return arrays_of(source.read())
