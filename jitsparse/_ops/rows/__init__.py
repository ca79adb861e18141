"""Gathering batches of rows from CSR matrices, in any layout."""

import bisect
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.rows import cpu, cuda, portable
from jitsparse._ops.rows.chunks import OFFSET, SparseChunks
from jitsparse._ops.structure import Csr, coo_tensor, csr_tensor
from jitsparse._runtime import readahead
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.dtypes import check_dtype, index_dtype
from jitsparse._runtime.interop import to_torch
from jitsparse._runtime.memory import Allocator, Block, as_result

#: Small batches share a launch and its memory up to this many bytes, which stay in the cache.
LAUNCH_BYTES = 4 << 20
ADVICE = "Use fewer rows, or a sparse layout."

_LAYOUTS = {torch.sparse_coo: "coo", torch.sparse_csr: "csr", torch.strided: "dense"}


class BatchFormat(NamedTuple):
    """What a batch should be. Without a `dtype`, its values keep the source's.

    Besides the layouts that users can ask for, "vectors" gives samples.
    """

    layout: str = "coo"
    dtype: torch.dtype | None = None

    @classmethod
    def of(cls, layout: object, dtype: torch.dtype | None) -> "BatchFormat":
        """Check a user's `layout` and `dtype` arguments."""
        if dtype is not None:
            check_dtype(dtype)
        name = _LAYOUTS.get(layout) if isinstance(layout, torch.layout) else layout
        if isinstance(name, str) and name in (*_LAYOUTS.values(), "matrix"):
            return cls(name, dtype)
        raise ValueError(
            "layout must be 'coo', 'csr', 'dense', 'matrix' or the matching torch.layout; "
            f"got {layout!r}"
        )


def gather_rows(
    chunks: SparseChunks,
    rows: np.ndarray,
    size: int,
    batch_format: BatchFormat,
    *,
    pinned: bool = False,
) -> Iterator[Tensor | Csr]:
    """Yield `rows` in batches of `size`, several to a launch. No rows make one empty batch."""
    spans = chunks.measure(rows)
    rewrites = structure.rewrites.count
    size = max(min(size, len(rows)), 1)
    batch_format = BatchFormat(batch_format.layout, chunks.dtype(batch_format.dtype))
    allocator = Allocator(chunks.device, pinned)
    copier = _copier(chunks, spans)
    for start, stop in _launch_bounds(chunks, spans, size, batch_format):
        if structure.rewrites.count != rewrites:  # the rows may no longer lie where they did
            yield from gather_rows(chunks, rows[start:], size, batch_format, pinned=pinned)
            return
        launch_spans = spans[start : stop + 1]
        chunks.verify(rows[start:stop], launch_spans)
        launch_copier = None if copier is None else copier.between(start, stop)
        yield from _Launch(chunks, launch_spans, size, batch_format, allocator, launch_copier).run()


def _launch_bounds(
    chunks: SparseChunks, spans: np.ndarray, size: int, batch_format: BatchFormat
) -> Iterator[tuple[int, int]]:
    """Yield the bounds of the rows of each launch: as many batches as fit in `LAUNCH_BYTES`."""
    n_rows = len(spans) - 1
    row_bounds = [*range(0, max(n_rows, 1), size), n_rows]
    itemsize = chunks.dtype(batch_format.dtype).itemsize
    if batch_format.layout == "dense":
        byte_bounds = [row * chunks.n_columns * itemsize for row in row_bounds]
    else:
        index_bytes = 16 if batch_format.layout == "coo" else chunks.index_dtype.itemsize
        byte_bounds = (spans[row_bounds, OFFSET] * (index_bytes + itemsize)).tolist()
    first = 0
    while first < len(row_bounds) - 1:
        last_fitting = bisect.bisect_right(byte_bounds, byte_bounds[first] + LAUNCH_BYTES) - 1
        stop = max(last_fitting, first + 1)
        yield row_bounds[first], row_bounds[stop]
        first = stop


def gather_batch(chunks: SparseChunks, rows: np.ndarray, batch_format: BatchFormat) -> Any:
    """Return `rows` as one `Csr` or tensor, for a caller that did not know them ahead."""
    if chunks.is_mapped:
        readahead.prefetch_if_needed(chunks.extents, rows)
    spans = chunks.measure(rows)
    chunks.verify(rows, spans)
    size = max(len(rows), 1)
    allocator = Allocator(chunks.device)
    (batch,) = _Launch(chunks, spans, size, batch_format, allocator, _copier(chunks, spans)).run()
    return batch


def _copier(chunks: SparseChunks, spans: np.ndarray) -> cuda.Copier | portable.Copier | None:
    """Return what copies rows on the chunks' device, or None if Numba does."""
    backend = cpu if chunks.has_packed else choose_backend(chunks.device, cpu, portable, cuda)
    return None if backend is cpu else backend.Copier.of(chunks, spans)


class _Launch(NamedTuple):
    """The batches that one launch of a kernel copies. They share their memory."""

    chunks: SparseChunks
    spans: np.ndarray
    size: int  # the rows in a batch
    batch_format: BatchFormat
    allocator: Allocator
    copier: cuda.Copier | portable.Copier | None  # unless Numba copies

    def run(self) -> Iterator[Tensor | Csr]:
        match self.batch_format.layout:
            case "matrix":
                return self._as_matrices()
            case "csr":
                return map(csr_tensor, self._as_matrices())
            case "coo":
                return self._as_coo()
            case "dense":
                return self._as_dense()
            case _:
                return self._as_vectors()

    def _as_matrices(self) -> Iterator[Csr]:
        chunks, batches = self.chunks, self._batches()
        fits_int32 = index_dtype(self._nnz, self.size, chunks.n_columns) is torch.int32
        index = chunks.index_dtype if fits_int32 else torch.int64
        indices, values, device_indptrs = self._copy(index, coordinates=False)
        indptrs = cpu.indptrs(self.spans, self.size, index)
        for number, (height, start, stop) in enumerate(batches):
            indptr = to_torch(indptrs[number, : height + 1])
            if device_indptrs is not None:
                indptr = structure.mirrored(device_indptrs[number, : height + 1], indptr)
            entries = as_result(indices[start:stop]), as_result(values[start:stop])
            yield Csr(indptr, *entries, chunks.n_columns)

    def _as_coo(self) -> Iterator[Tensor]:
        indices, values, _ = self._copy(torch.int64, coordinates=True)
        for height, start, stop in self._batches():
            coordinates = indices[2 * start : 2 * stop].reshape(2, stop - start)
            shape = height, self.chunks.n_columns
            yield coo_tensor(as_result(coordinates), as_result(values[start:stop]), shape)

    def _as_dense(self) -> Iterator[Tensor]:
        shape = len(self.spans) - 1, self.chunks.n_columns
        dtype = self.chunks.dtype(self.batch_format.dtype)
        out, holds_zeros = self.allocator.recycled(shape, dtype, ADVICE)
        if self.copier is None:
            cpu.densify(self.chunks, self.spans, out, holds_zeros=holds_zeros)
        else:
            self.copier.densify(as_result(out))
        for first in range(0, max(len(out), 1), self.size):
            yield as_result(out[first : first + self.size])

    def _as_vectors(self) -> Iterator[Tensor]:
        """Yield batches of one row as COO vectors."""
        indices, values, _ = self._copy(torch.int64, coordinates=False)
        for _, start, stop in self._batches():
            entries = as_result(indices[None, start:stop]), as_result(values[start:stop])
            yield coo_tensor(*entries, (self.chunks.n_columns,))

    @property
    def _nnz(self) -> int:
        return self.spans.item(-1, OFFSET) - self.spans.item(0, OFFSET)

    def _batches(self) -> list[tuple[int, int, int]]:
        """Return each batch's number of rows, and the bounds of its entries."""
        n_rows = len(self.spans) - 1
        offsets = self.spans[: max(n_rows, 1) : self.size, OFFSET]
        starts = (offsets - offsets[0]).tolist()
        n_full = len(starts) - 1
        heights = [self.size] * n_full + [n_rows - n_full * self.size]
        return list(zip(heights, starts, [*starts[1:], self._nnz], strict=True))

    def _copy(self, index: torch.dtype, *, coordinates: bool) -> tuple[Block, Block, Tensor | None]:
        """Return the indices and values of all batches, and from a copier their `indptr`s."""
        nnz = self._nnz
        indices = self.allocator.empty((2 * nnz if coordinates else nnz,), index)
        values = self.allocator.empty((nnz,), self.chunks.dtype(self.batch_format.dtype))
        if self.copier is None:
            cpu.copy(self.chunks, self.spans, self.size, indices, values)
            return indices, values, None
        indptrs = self.copier.copy(self.size, as_result(indices), as_result(values), coordinates)
        return indices, values, indptrs
