"""Gathering batches of rows from CSR matrices, in any layout."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.rows import cpu, cuda, portable
from jitsparse._ops.rows.stack import OFFSET, Stack
from jitsparse._ops.structure import Csr, coo_tensor, csr_tensor
from jitsparse._runtime import readahead
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.dtypes import check_dtype, index_dtype
from jitsparse._runtime.interop import to_torch
from jitsparse._runtime.memory import Allocator, Block, as_result

#: Small batches share a launch and its memory up to this many bytes, which stay in the cache.
GROUP_BYTES = 4 << 20
ADVICE = "Use fewer rows, or a sparse layout."

_LAYOUTS = {torch.sparse_coo: "coo", torch.sparse_csr: "csr", torch.strided: "dense"}


class Request(NamedTuple):
    """What a batch should be. Without a `dtype`, its values keep the source's.

    Besides the layouts that users can ask for, "vectors" gives samples.
    """

    layout: str = "coo"
    dtype: torch.dtype | None = None

    @classmethod
    def of(cls, layout: object, dtype: torch.dtype | None) -> "Request":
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
    stack: Stack, rows: np.ndarray, size: int, request: Request, *, pinned: bool = False
) -> Iterator[Tensor | Csr]:
    """Yield `rows` in batches of `size`, several at a time. No rows make one empty batch."""
    spans = stack.measure(rows)
    n_rows = len(rows)
    size = max(min(size, n_rows), 1)
    dtype = stack.dtype(request.dtype)
    # The rows and the entries before each batch, and in all.
    row_bounds = [*range(0, max(n_rows, 1), size), n_rows]
    entry_bounds = spans[row_bounds, OFFSET].tolist()
    if request.layout == "dense":
        bounds = row_bounds
        most_in_group = GROUP_BYTES // max(stack.n_columns * dtype.itemsize, 1)
    else:
        index_bytes = 16 if request.layout == "coo" else stack.index_dtype.itemsize
        bounds = entry_bounds
        most_in_group = GROUP_BYTES // (index_bytes + dtype.itemsize)

    allocator = Allocator(stack.device, pinned)
    plan = _plan(stack, spans)
    first = 0  # the group's first batch
    rewrites = structure.rewrites.count
    while first < len(bounds) - 1:
        if structure.rewrites.count != rewrites:  # the rows may no longer lie where they did
            yield from gather_rows(stack, rows[row_bounds[first] :], size, request, pinned=pinned)
            return
        stop = max(bisect.bisect_right(bounds, bounds[first] + most_in_group) - 1, first + 1)
        group_spans = spans[row_bounds[first] : row_bounds[stop] + 1]
        stack.verify(rows[row_bounds[first] : row_bounds[stop]], group_spans)
        group = _Group(
            stack=stack,
            spans=group_spans,
            size=size,
            entries=[entry - entry_bounds[first] for entry in entry_bounds[first : stop + 1]],
            dtype=dtype,
            allocator=allocator,
            plan=None if plan is None else plan.between(row_bounds[first], row_bounds[stop]),
        )
        yield from getattr(group, request.layout)()
        first = stop


def gather_batch(stack: Stack, rows: np.ndarray, request: Request) -> Any:
    """Return `rows` as one `Csr` or tensor, for a caller that did not know them ahead."""
    if stack.is_mapped:
        readahead.prefetch_if_needed(stack.extents, rows)
    spans = stack.measure(rows)
    stack.verify(rows, spans)
    size = max(len(rows), 1)
    entries = [0, spans.item(-1, OFFSET)]
    dtype = stack.dtype(request.dtype)
    group = _Group(stack, spans, size, entries, dtype, Allocator(stack.device), _plan(stack, spans))
    (batch,) = getattr(group, request.layout)()
    return batch


def _plan(stack: Stack, spans: np.ndarray) -> cuda.Plan | portable.Plan | None:
    """Return what copies rows on the stack's device, or None if Numba does."""
    backend = cpu if stack.has_packed else choose_backend(stack.device, cpu, portable, cuda)
    return None if backend is cpu else backend.Plan.of(stack, spans)


class _Group(NamedTuple):
    """Batches that one launch copies. Each method yields them in the layout of its name."""

    stack: Stack
    spans: np.ndarray
    size: int  # the rows in a batch
    entries: list[int]  # before each batch, and in all
    dtype: torch.dtype
    allocator: Allocator
    plan: cuda.Plan | portable.Plan | None  # unless Numba copies

    def dense(self) -> Iterator[Tensor]:
        shape = len(self.spans) - 1, self.stack.n_columns
        out, holds_zeros = self.allocator.recycled(shape, self.dtype, ADVICE)
        if self.plan is None:
            cpu.densify(self.stack, self.spans, out, holds_zeros=holds_zeros)
        else:
            self.plan.densify(as_result(out))
        for first in range(0, max(len(out), 1), self.size):
            yield as_result(out[first : first + self.size])

    def coo(self) -> Iterator[Tensor]:
        indices, values, _ = self._copy(torch.int64, coordinates=True)
        for height, start, stop in self._batches():
            coordinates = indices[2 * start : 2 * stop].reshape(2, stop - start)
            shape = height, self.stack.n_columns
            yield coo_tensor(as_result(coordinates), as_result(values[start:stop]), shape)

    def vectors(self) -> Iterator[Tensor]:
        """Yield batches of one row as COO vectors."""
        indices, values, _ = self._copy(torch.int64, coordinates=False)
        for start, stop in itertools.pairwise(self.entries):
            entries = as_result(indices[None, start:stop]), as_result(values[start:stop])
            yield coo_tensor(*entries, (self.stack.n_columns,))

    def csr(self) -> Iterator[Tensor]:
        return map(csr_tensor, self.matrix())

    def matrix(self) -> Iterator[Csr]:
        stack = self.stack
        fits_int32 = index_dtype(self.entries[-1], self.size, stack.n_columns) is torch.int32
        index = stack.index_dtype if fits_int32 else torch.int64
        indices, values, device_indptrs = self._copy(index, coordinates=False)
        indptrs = cpu.indptrs(self.spans, self.size, index)
        for number, (height, start, stop) in enumerate(self._batches()):
            indptr = to_torch(indptrs[number, : height + 1])
            if device_indptrs is not None:
                indptr = structure.mirrored(device_indptrs[number, : height + 1], indptr)
            entries = as_result(indices[start:stop]), as_result(values[start:stop])
            yield Csr(indptr, *entries, stack.n_columns)

    def _batches(self) -> Iterator[tuple[int, int, int]]:
        """Return each batch's number of rows, and the bounds of its entries."""
        n_rows = len(self.spans) - 1
        n_full = len(self.entries) - 2
        heights = [self.size] * n_full + [n_rows - n_full * self.size]
        return zip(heights, self.entries, self.entries[1:], strict=False)

    def _copy(self, index: torch.dtype, *, coordinates: bool) -> tuple[Block, Block, Tensor | None]:
        """Return the indices and values of all batches, and with a plan their `indptr`s."""
        nnz = self.entries[-1]
        indices = self.allocator.empty((2 * nnz if coordinates else nnz,), index)
        values = self.allocator.empty((nnz,), self.dtype)
        if self.plan is None:
            cpu.copy(self.stack, self.spans, self.size, indices, values)
            return indices, values, None
        indptrs = self.plan.copy(self.size, as_result(indices), as_result(values), coordinates)
        return indices, values, indptrs
