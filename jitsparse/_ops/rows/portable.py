"""Copying rows in torch's own operations. The host sizes the batches, so nothing waits."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.rows.stack import MEMBER, OFFSET, START, Stack
from jitsparse._ops.structure import Csr, indptr_to_rows
from jitsparse._ops.structure.checks import recheck
from jitsparse._runtime import memory
from jitsparse._runtime.cuda import upload
from jitsparse._runtime.dtypes import as_signed, convert_dtype, index_select
from jitsparse._runtime.interop import to_torch


class Plan(NamedTuple):
    """The spans of some rows of a stack. It has the methods of `cuda.Plan`."""

    stack: Stack
    spans: np.ndarray

    @classmethod
    def of(cls, stack: Stack, spans: np.ndarray) -> "Plan":
        for matrix in () if stack.device.type == "cpu" else stack.matrices:
            recheck(matrix.indptr, matrix[1], matrix.n_columns)
        return cls(stack, spans)

    def between(self, first: int, last: int) -> "Plan":
        return self._replace(spans=self.spans[first : last + 1])

    def copy(self, size: int, indices: Tensor, values: Tensor, coordinates: bool) -> Tensor:
        offsets, columns, taken, _ = self._gather(values.dtype)
        values.copy_(taken)
        count, device = len(offsets) - 1, values.device
        firsts = torch.arange(0, max(count, 1), size, device=device)[:, None]
        bounds = offsets[(firsts + torch.arange(size + 1, device=device)).clamp(max=count)]
        indices = indices.data  # so that filling them does not count as a change to the structure
        if coordinates:
            rows, entries = (
                indptr_to_rows(offsets, len(values)),
                torch.arange(len(values), device=device),
            )
            indices[entries + bounds[rows // size, 0]] = rows % size
            indices[entries + bounds[rows // size, size]] = columns
        else:
            indices.copy_(columns)
        return (bounds - bounds[:, :1]).to(indices.dtype)

    def densify(self, out: Tensor) -> None:
        _scatter(self._gather(out.dtype), out)

    def _gather(self, dtype: torch.dtype) -> Csr:
        """Return the rows as one matrix, reading a member at a time."""
        stack, spans = self
        offsets = spans[:, OFFSET] - spans[0, OFFSET]
        columns, values = (
            torch.empty(int(offsets[-1]), dtype=own, device=stack.device)
            for own in (torch.int64, dtype)
        )
        for member in np.unique(spans[:-1, MEMBER]).tolist():
            matrix, rows = stack.matrices[member], np.flatnonzero(spans[:-1, MEMBER] == member)
            own = np.append(0, (offsets[rows + 1] - offsets[rows]).cumsum())
            indptr = upload(to_torch(own), stack.device)
            shifts = np.stack([spans[rows, START], offsets[rows]]) - own[:-1]
            entries = upload(to_torch(shifts), stack.device)[
                :, indptr_to_rows(indptr, int(own[-1]))
            ]
            sources, targets = entries + torch.arange(int(own[-1]), device=stack.device)
            columns[targets] = found = index_select(matrix.indices, sources).long()
            as_signed(values)[targets] = as_signed(
                convert_dtype(index_select(matrix.values, sources), dtype)
            )
            if found.is_cpu and not Csr(indptr, found, found, matrix.n_columns).is_canonical():
                matrix.raise_invalid()  # a mapped file is checked only as it is read
        return Csr(upload(to_torch(offsets), stack.device), columns, values, stack.n_columns)


def to_dense(matrix: Csr, advice: str) -> Tensor:
    out = memory.empty_on(matrix.values.device, matrix.shape, matrix.values.dtype, advice)
    _scatter(matrix, out)
    return out


def _scatter(matrix: Csr, out: Tensor) -> None:
    rows = indptr_to_rows(matrix.indptr, matrix.nnz)
    as_signed(out).zero_()[rows, matrix.indices.long()] = as_signed(matrix.values)
