"""The `CSRMatrix` of a view or a compact file, which has no arrays of its own."""

import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import indexing
from jitsparse._csr.matrix import CSRMatrix, arrays_of, join_values, register_container, trusted
from jitsparse._ops.rearranging import Arrays
from jitsparse._ops.structure import Csr
from jitsparse._runtime.arguments import axis, is_scalar, positions
from jitsparse._runtime.backends import widest_float
from jitsparse._runtime.operators import Call, dynamic_size, operator


class Source(Protocol):
    """Where the rows of a lazy matrix come from."""

    width: Any
    dtype: Any
    device: Any

    @property
    def is_mapped(self) -> bool: ...

    def __len__(self) -> int: ...

    def read(self, rows: np.ndarray | None = None) -> CSRMatrix:
        """Return a copy of checked rows, by default all."""

    def blocks(self) -> Iterator[CSRMatrix]:
        """Yield all rows, a bounded number at a time."""


_sources = weakref.WeakValueDictionary[int, Source]()  # by the number in a matrix's handle
_numbers = itertools.count()


class LazyMatrix(CSRMatrix):
    """A lazy matrix. Its shape, sums and rows are streamed; anything else reads it all.

    It keeps nothing that it has read, so it always shows what its source holds now.
    """

    def __init__(self, source: Source) -> None:
        self.source, self._shape = source, (len(source), source.width)
        self._dtype, self._device = source.dtype, source.device
        _sources[number := next(_numbers)] = source
        self._handle = torch.tensor(number, device="cpu")  # a compiled graph takes only tensors

    shape = property(lambda self: self._shape)
    dtype = property(lambda self: self._dtype)
    device = property(lambda self: self._device)

    @property
    def nnz(self) -> int:
        if torch.compiler.is_compiling():
            return self._arrays().indices.shape[0]
        return sum(block.nnz for block in self.source.blocks())

    def _arrays(self) -> Csr:
        if not torch.compiler.is_compiling():
            return arrays_of(self.source.read())
        values, indices, indptr = read_lazy(self._handle, self.shape[0], self.dtype, self.device)
        return Csr(indptr, indices, values, self.shape[1])

    def _loaded(self) -> CSRMatrix:
        return trusted(self._arrays())

    def __repr__(self) -> str:
        return f"CSRMatrix(shape={self.shape}, lazy, dtype={self.dtype}, device='{self.device}')"

    def __reduce__(self) -> tuple:
        return (LazyMatrix, (self.source,)) if self.source.is_mapped else super().__reduce__()

    def __getitem__(self, key: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._loaded()[key]
        rows, columns = indexing.split_key(key)
        part = self.source.read(positions([rows] if is_scalar(rows) else rows, self.shape[0]))
        return part[0 if is_scalar(rows) else slice(None), columns]

    def sum(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        dim = None if dim is None else axis(dim, 2)
        wide = widest_float(self.device) if self.dtype.is_floating_point else None
        may_overflow = wide is None and self.dtype.itemsize == 8
        if may_overflow or torch.compiler.is_compiling():  # only a sum of all entries notices that
            return super().sum(dim, keepdim)
        parts = (block.to(dtype=wide).sum(dim, keepdim) for block in self.source.blocks())
        total = join_values(list(parts)) if dim == 1 else functools.reduce(torch.add, parts)
        return total.to(self.dtype) if wide else total


def _fake_read(call: Call) -> Arrays:
    nnz, new = dynamic_size(), functools.partial(torch.empty, device=call.device)
    indices, indptr = (new(size, dtype=torch.int64) for size in (nnz, call.n_rows + 1))
    return new(nnz, dtype=call.dtype), indices, indptr


@operator(_fake_read, capturable=False)
def read_lazy(handle: Tensor, n_rows: int, dtype: torch.dtype, device: torch.device) -> Arrays:
    """Return all of a lazy matrix, to a compiled function."""
    indptr, indices, values, _ = arrays_of(_sources[int(handle)].read())
    return values, indices.long(), indptr.long()


register_container(LazyMatrix, "jitsparse.LazyMatrix")
