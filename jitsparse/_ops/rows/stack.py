"""Matrices that stand one above another, and where given rows lie in them.

Kernels reach the members through a table of addresses, so one launch serves any number of them.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from jitsparse._ops import structure
from jitsparse._ops.packing import TAIL, Packed
from jitsparse._ops.rows.dense import few_members
from jitsparse._ops.structure import Csr
from jitsparse._runtime.addresses import Addresses
from jitsparse._runtime.backends import CPU
from jitsparse._runtime.cpu import In, Out, helper, kernel, locate, parallel, parts_for, share
from jitsparse._runtime.cuda import is_capturing
from jitsparse._runtime.interop import common_dtype
from jitsparse._runtime.interop import index_dtype as index_for
from jitsparse._runtime.mapping import file_of
from jitsparse._runtime.simd import load, pointer, prefetch, store

FACTS = 9
#: The columns of `Stack.members`. A packed member's offsets and data stand for the first two.
INDICES, VALUES, KIND, WIDTH, NNZ, INDPTR_SIZE, INDEX_SIZE, VALUE_SIZE, PACKED_BYTES = range(FACTS)
#: The columns of spans: a row's member, its first entry there (if it is packed, its number there),
#: and the entries of the rows before.
MEMBER, START, OFFSET = range(3)

AHEAD = 32  # rows

_INT32, _INT64 = np.empty(0, np.int32), np.empty(0, np.int64)


class Kind(NamedTuple):
    """What the members that one launch reads have in common."""

    indices: torch.dtype
    values: torch.dtype
    is_packed: bool = False

    @classmethod
    def of(cls, matrix: Csr | Packed) -> "Kind":
        if isinstance(matrix, Packed):
            return cls(index_for(matrix.n_columns), matrix.dtype, True)
        structure.check_one_value_each(matrix.indices, matrix.values)
        return cls(matrix.indices.dtype, matrix.values.dtype)


class Stack:
    """CSR matrices on one device, whose rows are numbered from the first matrix to the last."""

    def __init__(
        self,
        matrices: Sequence[Csr | Packed],
        dtype: torch.dtype | None = None,
        index_dtype: torch.dtype | None = None,
    ) -> None:
        """Batches get `dtype` and `index_dtype`, by default those that hold all members'."""
        self.matrices: Sequence[Any] = matrices
        self._dtype: Any = dtype
        kinds = list(map(Kind.of, matrices))
        indptrs, indices, values, widths = zip(*(matrix[:4] for matrix in matrices), strict=True)
        _check_not_capturing(values[0].device)
        self._on_host = list(map(structure.on_host, indptrs))
        self._indptrs = Addresses(self._on_host)
        self._indices, self._values = Addresses(indices), Addresses(values)
        self.device, self.n_columns = values[0].device, max(widths)
        self.kinds = list(dict.fromkeys(kinds))
        self.has_packed = any(kind.is_packed for kind in self.kinds)
        self.index_dtype = index_dtype or common_dtype([kind.indices for kind in self.kinds])
        self._members = np.array([
            (
                0, 0, self.kinds.index(kind), m.n_columns, m.nnz, *(a.itemsize for a in m[:3]),
                len(m[2]) - len(TAIL) if kind.is_packed else -1,
            )
            for m, kind in zip(matrices, kinds, strict=True)
        ])  # fmt: skip
        self._starts = np.cumsum([0, *(m.shape[0] for m in matrices)])
        self.n_rows, self.nnz = int(self._starts[-1]), int(self._members[:, NNZ].sum())
        self.mapped = np.array([file_of(array) is not None for array in indices])
        self.is_mapped = bool(self.mapped.any())

    def dtype(self, wanted: torch.dtype | None = None) -> torch.dtype:
        """Return `wanted`, or else the type that holds the values of all members."""
        if wanted is None and self._dtype is None:
            self._dtype = common_dtype([kind.values for kind in self.kinds])
        return wanted or self._dtype

    def members(self, spans: np.ndarray) -> np.ndarray:
        """Return the table of members. The addresses for `spans` hold until the caller yields."""
        among = spans[:-1, MEMBER] if len(spans) < len(self.matrices) else None
        self._members[:, INDICES] = self._indices.current(among)
        self._members[:, VALUES] = self._values.current(among)
        return self._members

    def measure(self, rows: np.ndarray) -> np.ndarray:
        """Return a span for each row, within its member's bounds, and one more for the end."""
        if self.device != CPU:
            self._follow_device()
        spans = np.empty((len(rows) + 1, 3), np.int64)
        spans[-1] = 0
        among = few_members(self._starts[:-1], rows)
        if self._values.refresh(among):  # the structure may have moved too, though it cannot change
            self._indptrs.refresh(), self._indices.refresh()
        indptrs = self._indptrs.current(None if among is None else np.array(among, np.int64))
        parts = parts_for(16 * len(rows))
        _measure(parts, self._members, self._starts, indptrs, rows, spans)
        if (faulty := _accumulate(spans)) >= 0:
            self.raise_invalid(faulty)
        return spans

    def _follow_device(self) -> None:
        """Size batches by what each `indptr` holds now."""
        _check_not_capturing(self.device)
        current = [structure.on_host(matrix.indptr) for matrix in self.matrices]
        if any(map(operator.is_not, current, self._on_host)):
            self._on_host, self._indptrs = current, Addresses(current)

    def extents(self, rows: np.ndarray) -> np.ndarray:
        """Return the address ranges in mapped files that hold the entries of `rows`."""
        spans, out = self.measure(rows), np.empty((2 * len(rows), 2), np.int64)
        return out[: _extents(self.members(spans), spans, self.mapped, out)]

    def raise_invalid(self, member: int) -> NoReturn:
        """Raise the error for a fault that a kernel met in a member."""
        matrix: Csr | Packed = self.matrices[member]
        matrix.raise_invalid()


def _check_not_capturing(device: torch.device) -> None:
    if device != CPU and is_capturing(device):
        raise RuntimeError(
            "rows cannot be chosen within a CUDA graph, since the host sizes the batch. Choose "
            "them before it, and copy the batch into the graph's input"
        )


@parallel
def _measure(
    part: int, parts: int, members: In, starts: In, indptrs: In, rows: In, spans: Out
) -> None:
    """Fill `spans`, with each row's length as its offset, or -1 if it or its bounds are faulty."""
    first, last = share(len(rows), part, parts)
    for i in range(first, last + AHEAD):
        if i < last:
            _find_bounds(members, starts, indptrs, load(rows, i), spans, 3 * i)
        if i >= first + AHEAD:
            _read_bounds(members, indptrs, spans, 3 * (i - AHEAD))


@kernel
def _accumulate(spans: Out) -> int:
    """Turn lengths into offsets. Return the member of the first faulty row, or -1."""
    offset = 0
    for span in range(0, spans.size - 3, 3):
        length = load(spans, span + OFFSET)
        if length < 0:
            return load(spans, span + MEMBER)
        store(spans, span + OFFSET, offset)
        offset += length
    store(spans, spans.size - 3 + OFFSET, offset)
    return -1


@helper
def _find_bounds(
    members: np.ndarray, starts: np.ndarray, indptrs: np.ndarray, row: int, spans: np.ndarray,
    span: int,
) -> None:  # fmt: skip
    """Note a row's member, and as its start the address of its bounds, or 0. Start loading them."""
    member = locate(starts[:-1], row)
    size = load(members, member * members.shape[1] + INDPTR_SIZE)
    address = load(indptrs, member) + (row - load(starts, member)) * size
    prefetch(pointer(address, _INT32), 0)
    store(spans, span + MEMBER, member)
    store(spans, span + START, address * (load(starts, member) <= row < load(starts, member + 1)))


@helper
def _read_bounds(members: np.ndarray, indptrs: np.ndarray, spans: np.ndarray, span: int) -> None:
    """Replace that address by the row's start. Note as its offset its length, or -1 if faulty."""
    facts, address = load(spans, span + MEMBER) * members.shape[1], load(spans, span + START)
    start, stop = -1, -1
    if address and load(members, facts + INDPTR_SIZE) == 4:
        start, stop = load(pointer(address, _INT32), 0), load(pointer(address, _INT32), 1)
    elif address:
        start, stop = load(pointer(address, _INT64), 0), load(pointer(address, _INT64), 1)
    good = 0 <= start <= stop <= load(members, facts + NNZ)
    store(spans, span + OFFSET, stop - start if good else -1)
    if load(members, facts + PACKED_BYTES) >= 0:
        distance = address - load(indptrs, load(spans, span + MEMBER))
        start = distance >> (2 if load(members, facts + INDPTR_SIZE) == 4 else 3)
    store(spans, span + START, start)


@kernel
def _extents(members: In, spans: In, mapped: In, out: Out) -> int:
    """Write the address ranges of the rows that are mapped, and return how many there are."""
    count = 0
    for i in range(len(spans) - 1):
        facts, start = members[spans[i, MEMBER]], spans[i, START]
        if not mapped[spans[i, MEMBER]]:
            continue
        if facts[PACKED_BYTES] >= 0:
            for end in range(2):
                offset = load(pointer(facts[INDICES], _INT64), start + end)
                out[count, end] = facts[VALUES] + min(max(offset, 0), facts[PACKED_BYTES])
            count += 1
            continue
        for array, size in (INDICES, facts[INDEX_SIZE]), (VALUES, facts[VALUE_SIZE]):
            out[count, 0] = facts[array] + start * size
            out[count, 1] = out[count, 0] + (spans[i + 1, OFFSET] - spans[i, OFFSET]) * size
            count += 1
    return count
