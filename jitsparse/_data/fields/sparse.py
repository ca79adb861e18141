"""The field of one or more CSR matrices, with its columns mapped or not."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from jitsparse._csr import trusted
from jitsparse._data.fields.base import Field, Promotion
from jitsparse._ops.columns.remap import ColumnMap, gather_remapped
from jitsparse._ops.rows import Request, gather_rows
from jitsparse._ops.rows.stack import Stack
from jitsparse._ops.structure import Csr
from jitsparse._runtime import mapping
from jitsparse._runtime.interop import (
    common_dtype,
)
from jitsparse._runtime.mapping import file_of


class SparseField(Field):
    """`sources` says for each part which of its columns each of ours shows. None means the same."""

    def __init__(
        self,
        parts: Sequence[Csr],
        sources: Sequence[np.ndarray] | None = None,
        dtype: torch.dtype | None = None,
        index_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(parts)
        self.sources, self.device = sources, parts[0].values.device
        self.width = parts[0].n_columns if sources is None else len(sources[0])
        self.dtype = dtype or parts[0].values.dtype
        self.index_dtype = index_dtype or common_dtype([part.indices.dtype for part in parts])
        self.schema = f"sparse with {self.width} columns on {self.device}"
        entry_bytes = self.dtype.itemsize + self.index_dtype.itemsize
        self.row_bytes = 4 + sum(part.nnz for part in parts) * entry_bytes // max(len(self), 1)
        self.is_mapped = any(file_of(part.indices) for part in parts)

    def __reduce__(self) -> tuple:
        parts = [tuple(map(mapping.pack, part)) for part in self.parts]
        return _sparse_field, (parts, self.sources, self.dtype, self.index_dtype)

    @classmethod
    def join(cls, fields: Sequence[Any], promote: Promotion) -> Field:
        parts, sources = [part for field in fields for part in field.parts], None
        if any(field.sources is not None for field in fields):
            same = np.arange(fields[0].width)
            sources = [s for field in fields for s in field.sources or [same] * len(field.parts)]
        index = common_dtype([field.index_dtype for field in fields])
        return cls(parts, sources, promote([field.dtype for field in fields]), index)

    def with_columns(self, sources: np.ndarray) -> Field:
        if self.sources is None:
            unchanged = len(sources) == self.width and (sources == np.arange(len(sources))).all()
            composed = None if unchanged else [sources] * len(self.parts)
        else:
            distinct = {id(own): np.append(own, -1)[sources] for own in self.sources}
            composed = [distinct[id(own)] for own in self.sources]
        return SparseField(self.parts, composed, self.dtype, self.index_dtype)

    def widened(self, width: int) -> Field:
        if self.sources is not None:
            return self.with_columns(np.r_[: self.width, np.full(width - self.width, -1)])
        parts = [part._replace(n_columns=width) for part in self.parts]
        return SparseField(parts, None, self.dtype, self.index_dtype)

    @functools.cached_property
    def stack(self) -> Stack:
        return Stack(self.parts, self.dtype, self.index_dtype)

    @functools.cached_property
    def _columns(self) -> ColumnMap:
        return ColumnMap(self.sources or (), [part.n_columns for part in self.parts])

    def batches(self, rows: np.ndarray, size: int, request: Request, pinned: bool) -> Iterator[Any]:
        if self.sources is None:
            cuts: Iterator[Any] = gather_rows(self.stack, rows, size, request, pinned)
        else:
            cuts = gather_remapped(self.stack, self._columns, rows, size, request)
        return map(trusted, cuts) if request.layout == "matrix" else cuts

    def extents(self, rows: np.ndarray) -> np.ndarray:
        return self.stack.extents(rows)


def _sparse_field(parts: list[tuple], *rest: Any) -> SparseField:
    return SparseField([Csr(*map(mapping.unpack, part)) for part in parts], *rest)
