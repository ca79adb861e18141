"""Copying rows in torch's own operations. The host sizes the batches, so nothing waits."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.rows.chunks import CHUNK, OFFSET, START, SparseChunks
from jitsparse._ops.structure import Csr, indptr_to_rows
from jitsparse._ops.structure.checks import recheck
from jitsparse._runtime import memory
from jitsparse._runtime.cuda import upload
from jitsparse._runtime.dtypes import as_signed, convert_dtype, index_select
from jitsparse._runtime.interop import to_torch


class Copier(NamedTuple):
    """Copies some measured rows. It has the methods of `cuda.Copier`."""

    chunks: SparseChunks
    spans: np.ndarray

    @classmethod
    def of(cls, chunks: SparseChunks, spans: np.ndarray) -> "Copier":
        if chunks.device.type != "cpu":  # on the host, rows are checked as they are read
            for matrix in chunks.matrices:
                assert isinstance(matrix, Csr)  # Numba reads a packed one
                recheck(matrix.indptr, matrix.indices, matrix.n_columns)
        return cls(chunks, spans)

    def between(self, start: int, stop: int) -> "Copier":
        return self._replace(spans=self.spans[start : stop + 1])

    def copy(self, size: int, indices: Tensor, values: Tensor, coordinates: bool) -> Tensor:
        gathered = self._gather(values.dtype)
        values.copy_(gathered.values)
        n_rows, device = gathered.shape[0], values.device
        first_rows = torch.arange(0, max(n_rows, 1), size, device=device)
        batch_rows = first_rows[:, None] + torch.arange(size + 1, device=device)
        bounds = gathered.indptr[batch_rows.clamp(max=n_rows)]  # a row for each batch

        indices = indices.data  # so that filling them does not count as a change to the structure
        if coordinates:
            rows = indptr_to_rows(gathered.indptr, len(values))
            batches = rows // size
            entries = torch.arange(len(values), device=device)
            indices[entries + bounds[batches, 0]] = rows % size
            indices[entries + bounds[batches, size]] = gathered.indices
        else:
            indices.copy_(gathered.indices)
        return (bounds - bounds[:, :1]).to(indices.dtype)

    def densify(self, out: Tensor) -> None:
        _scatter(self._gather(out.dtype), out)

    def _gather(self, dtype: torch.dtype) -> Csr:
        """Return the rows as one matrix, reading a chunk at a time."""
        chunks, spans = self
        device = chunks.device
        offsets = spans[:, OFFSET] - spans[0, OFFSET]
        columns = torch.empty(int(offsets[-1]), dtype=torch.int64, device=device)
        values = torch.empty(len(columns), dtype=dtype, device=device)
        for chunk in np.unique(spans[:-1, CHUNK]).tolist():
            matrix = chunks.matrices[chunk]
            rows = np.flatnonzero(spans[:-1, CHUNK] == chunk)
            host_indptr = np.append(0, np.cumsum(offsets[rows + 1] - offsets[rows]))
            nnz = int(host_indptr[-1])
            indptr = upload(to_torch(host_indptr), device)

            # For each of this chunk's entries, its place in the chunk and in the result.
            row_shifts = np.stack([spans[rows, START], offsets[rows]]) - host_indptr[:-1]
            shifts = upload(to_torch(row_shifts), device)[:, indptr_to_rows(indptr, nnz)]
            sources, targets = shifts + torch.arange(nnz, device=device)

            chunk_columns = index_select(matrix.indices, sources).long()
            chunk_values = convert_dtype(index_select(matrix.values, sources), dtype)
            columns[targets] = chunk_columns
            as_signed(values)[targets] = as_signed(chunk_values)
            rows_read = Csr(indptr, chunk_columns, chunk_values, matrix.n_columns)
            if chunk_columns.is_cpu and not rows_read.is_canonical():
                matrix.raise_invalid()  # a mapped file is checked only as it is read
        return Csr(upload(to_torch(offsets), device), columns, values, chunks.n_columns)


def to_dense(matrix: Csr, advice: str) -> Tensor:
    """Return a whole matrix as a dense one. `advice` ends the error if that does not fit."""
    out = memory.empty_on(matrix.values.device, matrix.shape, matrix.values.dtype, advice)
    _scatter(matrix, out)
    return out


def _scatter(matrix: Csr, out: Tensor) -> None:
    rows = indptr_to_rows(matrix.indptr, matrix.nnz)
    out = as_signed(out).zero_()
    out[rows, matrix.indices.long()] = as_signed(matrix.values)
