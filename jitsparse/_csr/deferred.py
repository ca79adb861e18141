"""A matrix whose arrays are put together only if something needs them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import indexing
from jitsparse._csr.matrix import CSRMatrix, arrays_of, join_values
from jitsparse._ops import sums
from jitsparse._ops.structure import Csr
from jitsparse._runtime.arguments import axis, is_scalar, positions


class DeferredMatrix(CSRMatrix, ABC):
    """Its description, its sums and a choice of its rows need no copy of it. All else makes one."""

    def __init__(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> None:
        self._description, self._n_columns = (shape, dtype, device), shape[1]

    @abstractmethod
    def read(self, rows: np.ndarray) -> CSRMatrix:
        """Return a copy of checked rows."""

    @abstractmethod
    def blocks(self) -> Iterator[CSRMatrix]:
        """Yield all rows, a bounded number at a time."""

    shape = property(lambda self: self._description[0])
    dtype = property(lambda self: self._description[1])
    device = property(lambda self: self._description[2])

    @functools.cached_property
    def nnz(self) -> int:
        return sum(block.nnz for block in self.blocks())

    @functools.cached_property
    def _whole(self) -> Csr:
        return arrays_of(self.read(np.arange(self.shape[0])))

    def __getattr__(self, name: str) -> Tensor:
        if name not in ("_indptr", "_indices", "_values"):
            raise AttributeError(f"'CSRMatrix' object has no attribute {name!r}")
        return getattr(self._whole, name[1:])

    def __getitem__(self, key: Any) -> Any:
        rows, columns = indexing.split_key(key)
        part = self.read(positions([rows] if is_scalar(rows) else rows, self.shape[0]))
        return part[0 if is_scalar(rows) else slice(None), columns]

    def sum(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        dim = None if dim is None else axis(dim, 2)
        wide = torch.float64 if self.dtype.is_floating_point else None
        if sums.summed_in(self.dtype) is not torch.float64 and self.dtype.itemsize == 8:
            return super().sum(dim, keepdim)  # only one sum over all entries can notice an overflow
        parts = (block.to(dtype=wide).sum(dim, keepdim) for block in self.blocks())
        total = join_values(list(parts)) if dim == 1 else functools.reduce(torch.add, parts)
        return total.to(self.dtype) if wide else total
