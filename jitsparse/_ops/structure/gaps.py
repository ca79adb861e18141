"""Rows that threads have written before their lengths were known, and so with gaps between them."""

from typing import NamedTuple

import numpy as np
import torch
from numba import int64

from jitsparse._ops.structure import Csr, RawCsrOut
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, RawOut, kernel, parallel, part_rows, parts_for
from jitsparse._runtime.dtypes import index_dtype
from jitsparse._runtime.simd import load, move, store


class Gapped(NamedTuple):
    """Entries, and where each row's begin and end among them."""

    indices: Out
    values: Out
    starts: Out
    stops: Out

    @classmethod
    def empty(cls, n_rows: int, room: int, index: torch.dtype, dtype: torch.dtype) -> "Gapped":
        """Allocate `room` entries, whose indices and values have these types."""
        indices, values = memory.new_tensor((room,), index), memory.new_tensor((room,), dtype)
        starts, stops = np.empty(n_rows, np.int64), np.empty(n_rows, np.int64)
        return cls(indices, values, starts, stops)  # type: ignore[arg-type]

    def closed(self, n_columns: int, index: torch.dtype, dtype: torch.dtype) -> Csr:
        """Return the matrix of the rows. `dtype` is that of the values."""
        offset_dtype = index if index is torch.int64 else index_dtype(self.indices.shape[0])
        indptr = memory.new_tensor((len(self.starts) + 1,), offset_dtype)
        nnz = _write_indptr(self.starts, self.stops, indptr)
        indices, values = memory.new_tensor((nnz,), index), memory.new_tensor((nnz,), dtype)
        _close(parts_for(nnz), self, (indptr, indices, values))
        return Csr(indptr, indices, values, n_columns)


class RawGapped(NamedTuple):
    """`Gapped`, as a kernel takes it that only moves the values."""

    indices: Out
    values: RawOut
    starts: Out
    stops: Out


@kernel
def _write_indptr(starts: In, stops: In, indptr: Out) -> int:
    """Write the `indptr` of the rows without their gaps, and return the number of entries."""
    nnz = indptr[0] = 0
    for row in range(len(starts)):
        nnz += load(stops, row) - load(starts, row)
        store(indptr, row + 1, nnz)
    return nnz


@parallel
def _close(part: int, parts: int, rows: RawGapped, out: RawCsrOut) -> None:
    """Copy rows into `out`, whose `indptr` is filled in. Those without a gap go as one run."""
    indices, values, starts, stops = rows
    indptr, out_indices, out_values = out
    row, stop_row = part_rows(indptr, part, parts)
    while row < stop_row:
        source, target = load(starts, row), int64(load(indptr, row))
        row += 1
        while row < stop_row and load(starts, row) == load(stops, row - 1):
            row += 1
        for k in range(load(indptr, row) - target):
            move(indices, source + k, out_indices, target + k, 1)
            move(values, source + k, out_values, target + k, 1)
