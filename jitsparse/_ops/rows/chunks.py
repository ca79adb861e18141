"""The chunks of a sparse field as kernels see them, and where given rows lie in those.

Kernels reach the chunks through a table of addresses, so one launch serves any number of them.
A second table, the *spans*, tells where each wanted row lies.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.packing import TAIL, Packed
from jitsparse._ops.packing.bits import CHECK
from jitsparse._ops.rows.dense import chunks_of, few_chunks
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import check_one_value_each
from jitsparse._runtime.addresses import Addresses
from jitsparse._runtime.backends import CPU
from jitsparse._runtime.cpu import In, Out, helper, kernel, locate, parallel, part_range, parts_for
from jitsparse._runtime.cuda import is_capturing
from jitsparse._runtime.dtypes import common_dtype, index_dtype
from jitsparse._runtime.mapped_rows import MappedRows
from jitsparse._runtime.mapping import file_of
from jitsparse._runtime.simd import load, pointer, prefetch, store

# The columns of the table of chunks.
INDICES = 0  # the address of the chunk's indices, or if it is packed, of its offsets
VALUES = 1  # the address of its values, or of its packed bytes
KIND = 2  # its position in `SparseChunks.kinds`
WIDTH = 3
NNZ = 4
INDPTR_SIZE, INDEX_SIZE, VALUE_SIZE = 5, 6, 7  # bytes of one element of each array
PACKED_BYTES = 8  # of all its rows, or -1 unless it is packed
CHECK_BYTES = 9  # at the end of each packed row
CHUNK_COLUMNS = 10

# The columns of the table of spans.
CHUNK = 0  # the chunk that holds the row
START = 1  # the row's first entry there, or if the chunk is packed, its row number there
OFFSET = 2  # the number of entries in the wanted rows before it
SPAN_COLUMNS = 3

AHEAD = 32  # rows whose bounds are prefetched

_INT32, _INT64 = np.empty(0, np.int32), np.empty(0, np.int64)


class Kind(NamedTuple):
    """What the chunks that one launch reads have in common: their types, and their storage."""

    indices: torch.dtype
    values: torch.dtype
    is_packed: bool = False

    @classmethod
    def of(cls, matrix: Csr | Packed) -> "Kind":
        if isinstance(matrix, Packed):
            return cls(index_dtype(matrix.n_columns), matrix.dtype, is_packed=True)
        check_one_value_each(matrix.indices, matrix.values)
        return cls(matrix.indices.dtype, matrix.values.dtype)


class SparseChunks:
    """Matrices on one device, whose rows are numbered from the first matrix to the last."""

    def __init__(
        self,
        matrices: Sequence[Csr | Packed],
        dtype: torch.dtype | None = None,
        index_dtype: torch.dtype | None = None,
    ) -> None:
        """Batches get `dtype` and `index_dtype`, by default those that hold all chunks'."""
        self.matrices = matrices
        self.device = matrices[0].indptr.device
        _check_not_capturing(self.device)
        chunk_kinds = [Kind.of(matrix) for matrix in matrices]
        self.kinds = list(dict.fromkeys(chunk_kinds))
        self.has_packed = any(kind.is_packed for kind in self.kinds)
        self._dtype = dtype
        self.index_dtype = index_dtype or common_dtype([k.indices for k in self.kinds])

        self._first_rows = np.cumsum([0] + [matrix.shape[0] for matrix in matrices])
        self._is_chunk_mapped = np.array([file_of(matrix[1]) is not None for matrix in matrices])
        self.is_mapped = bool(self._is_chunk_mapped.any())
        if self.is_mapped:
            first_rows = self._first_rows[:-1]
            self._mapped_bounds = MappedRows(list(map(_bounds_of, matrices)), first_rows)
            self._mapped_entries = MappedRows(list(map(_entries_of, matrices)), first_rows)
            self._mapped_bounds.check_unchanged()

        self._host_indptrs = [structure.on_host(matrix.indptr) for matrix in matrices]
        self._indptrs = Addresses(self._host_indptrs)
        self._indices = Addresses([matrix[1] for matrix in matrices])
        self._values = Addresses([matrix[2] for matrix in matrices])
        self._descriptions = np.zeros((len(matrices), CHUNK_COLUMNS), np.int64)
        for number, matrix in enumerate(matrices):
            self._descriptions[number, KIND:] = _describe(
                matrix, self.kinds.index(chunk_kinds[number])
            )

        self.n_rows = int(self._first_rows[-1])
        self.n_columns = max(matrix.n_columns for matrix in matrices)
        self.nnz = int(self._descriptions[:, NNZ].sum())

    def is_current(self) -> bool:
        """Tell whether the chunks' values have their types still. `Module.to` changes those."""
        return self._values.have_their_types()

    def needs_gradients(self, rows: np.ndarray) -> bool:
        """Tell whether the values of a chunk need gradients. It may skip those without `rows`."""
        chunks = few_chunks(self._first_rows[:-1], rows) or range(len(self.matrices))
        return any(self.matrices[chunk][2].requires_grad for chunk in chunks)

    def dtype(self, wanted: torch.dtype | None = None) -> torch.dtype:
        """Return `wanted`, or else the type that holds the values of all chunks."""
        if wanted is not None:
            return wanted
        if self._dtype is None:
            self._dtype = common_dtype([kind.values for kind in self.kinds])
        return self._dtype

    def describe(self, spans: np.ndarray) -> np.ndarray:
        """Return the table of chunks. The addresses for `spans` hold until the caller yields."""
        used = spans[:-1, CHUNK] if len(spans) < len(self.matrices) else None
        self._descriptions[:, INDICES] = self._indices.current(used)
        self._descriptions[:, VALUES] = self._values.current(used)
        return self._descriptions

    def measure(self, rows: np.ndarray) -> np.ndarray:
        """Return the spans of `rows`, and one more whose `OFFSET` counts all their entries."""
        if self.device != CPU:
            self._follow_device()
        used = few_chunks(self._first_rows[:-1], rows)
        if self._values.refresh(used):  # the structure may have moved too, though it cannot change
            self._indptrs.refresh()
            self._indices.refresh()
        indptrs = self._indptrs.current(None if used is None else np.array(used, np.int64))
        if self.is_mapped:
            self._mapped_bounds.verify(rows, lambda: self._extents_of_bounds(rows, indptrs))

        spans = np.empty((len(rows) + 1, SPAN_COLUMNS), np.int64)
        spans[-1] = 0
        _measure(
            parts_for(16 * len(rows)), self._descriptions, self._first_rows, indptrs, rows, spans
        )
        faulty = _accumulate(spans)
        if faulty >= 0:
            self.raise_invalid(spans[faulty])
        return spans

    def _follow_device(self) -> None:
        """Size batches by what each `indptr` holds now."""
        _check_not_capturing(self.device)
        current = [structure.on_host(matrix.indptr) for matrix in self.matrices]
        if any(map(operator.is_not, current, self._host_indptrs)):
            self._host_indptrs = current
            self._indptrs = Addresses(current)

    def verify(self, rows: np.ndarray, spans: np.ndarray) -> None:
        """Verify the entries of measured `rows` in their files, just before they are read."""
        if self.is_mapped:
            self._mapped_entries.verify(rows, lambda: self._extents_of_entries(spans))

    def extents(self, rows: np.ndarray) -> np.ndarray:
        """Return the address ranges in mapped files that hold the entries of `rows`."""
        return self._extents_of_entries(self.measure(rows))

    def _extents_of_entries(self, spans: np.ndarray) -> np.ndarray:
        ranges = np.empty((2 * len(spans), 2), np.int64)
        count = _find_extents(self.describe(spans), spans, self._is_chunk_mapped, ranges)
        return ranges[:count]

    def _extents_of_bounds(self, rows: np.ndarray, indptrs: np.ndarray) -> np.ndarray:
        """Return the address ranges of the two elements of `indptr`, and of any offsets, by row."""
        chunks = chunks_of(self._first_rows[:-1], rows)
        own_rows = rows - self._first_rows[chunks]
        is_packed = self._descriptions[chunks, PACKED_BYTES] >= 0
        addresses = np.append(indptrs[chunks], self._indices.current()[chunks[is_packed]])
        itemsizes = np.append(self._descriptions[chunks, INDPTR_SIZE], np.full(is_packed.sum(), 8))
        starts = addresses + np.append(own_rows, own_rows[is_packed]) * itemsizes
        return np.stack([starts, starts + 2 * itemsizes], 1)

    def raise_invalid(self, span: np.ndarray) -> NoReturn:
        """Raise the error for the row of one span, in which a kernel met a fault."""
        matrix = self.matrices[span[CHUNK]]
        if isinstance(matrix, Packed):
            Packed.raise_damaged(matrix, int(span[START]))
        Csr.raise_invalid(matrix)


def _bounds_of(matrix: Csr | Packed) -> list[Tensor]:
    """Return the arrays that tell where a matrix's rows lie."""
    return [matrix.indptr, matrix.offsets] if isinstance(matrix, Packed) else [matrix.indptr]


def _entries_of(matrix: Csr | Packed) -> list[Tensor]:
    """Return the arrays to verify before a matrix's entries are read."""
    if not isinstance(matrix, Packed):
        return [matrix.indices, matrix.values]
    return [matrix.offsets] if matrix.has_checks else [matrix.data]  # such rows check themselves


def _describe(matrix: Csr | Packed, kind: int) -> list[int]:
    """Return a chunk's row in the table of chunks, from `KIND` on."""
    itemsizes = [array.itemsize for array in matrix[:3]]
    packed_bytes, check_bytes = -1, 0
    if isinstance(matrix, Packed):
        packed_bytes = len(matrix.data) - len(TAIL)
        check_bytes = CHECK if matrix.has_checks else 0
    return [kind, matrix.n_columns, matrix.nnz, *itemsizes, packed_bytes, check_bytes]


def _check_not_capturing(device: torch.device) -> None:
    if device != CPU and is_capturing(device):
        raise RuntimeError(
            "rows cannot be chosen within a CUDA graph, since the host sizes the batch. Choose "
            "them before it, and copy the batch into the graph's input"
        )


@parallel
def _measure(
    part: int, parts: int, chunks: In, first_rows: In, indptrs: In, rows: In, spans: Out
) -> None:
    """Fill the spans of `rows`, but with each row's length as its `OFFSET`, or -1 if it is faulty.

    `first_rows` numbers each chunk's first row, and `indptrs` holds the address of its `indptr`.
    A row's bounds are located and prefetched `AHEAD` rows before they are read.
    """
    start, stop = part_range(len(rows), part, parts)
    for i in range(start, stop + AHEAD):
        if i < stop:
            _locate_bounds(chunks, first_rows, indptrs, load(rows, i), spans, i)
        if i >= start + AHEAD:
            _read_bounds(chunks, indptrs, spans, i - AHEAD)


@helper
def _locate_bounds(
    chunks: np.ndarray,
    first_rows: np.ndarray,
    indptrs: np.ndarray,
    row: int,
    spans: np.ndarray,
    i: int,
) -> None:
    """Note a row's chunk in span `i`, and as its `START` the address of its bounds, or 0."""
    chunk = locate(first_rows[:-1], row)
    itemsize = load(chunks, chunk * CHUNK_COLUMNS + INDPTR_SIZE)
    address = load(indptrs, chunk) + (row - load(first_rows, chunk)) * itemsize
    prefetch(pointer(address, _INT32), 0)
    is_in_chunk = load(first_rows, chunk) <= row < load(first_rows, chunk + 1)
    store(spans, i * SPAN_COLUMNS + CHUNK, chunk)
    store(spans, i * SPAN_COLUMNS + START, address * is_in_chunk)


@helper
def _read_bounds(chunks: np.ndarray, indptrs: np.ndarray, spans: np.ndarray, i: int) -> None:
    """Read the bounds that `_locate_bounds` found, and note the row's `START` and its length."""
    chunk = load(spans, i * SPAN_COLUMNS + CHUNK)
    address = load(spans, i * SPAN_COLUMNS + START)
    is_int32 = load(chunks, chunk * CHUNK_COLUMNS + INDPTR_SIZE) == 4
    start = stop = -1
    if address and is_int32:
        start, stop = load(pointer(address, _INT32), 0), load(pointer(address, _INT32), 1)
    elif address:
        start, stop = load(pointer(address, _INT64), 0), load(pointer(address, _INT64), 1)
    is_sound = 0 <= start <= stop <= load(chunks, chunk * CHUNK_COLUMNS + NNZ)
    store(spans, i * SPAN_COLUMNS + OFFSET, stop - start if is_sound else -1)
    if load(chunks, chunk * CHUNK_COLUMNS + PACKED_BYTES) >= 0:
        start = (address - load(indptrs, chunk)) >> (2 if is_int32 else 3)
    store(spans, i * SPAN_COLUMNS + START, start)


@kernel
def _accumulate(spans: Out) -> int:
    """Turn the lengths that `_measure` wrote into offsets. Return the first faulty span, or -1."""
    n_rows = len(spans) - 1
    offset = 0
    for i in range(n_rows):
        length = load(spans, i * SPAN_COLUMNS + OFFSET)
        if length < 0:
            return i
        store(spans, i * SPAN_COLUMNS + OFFSET, offset)
        offset += length
    store(spans, n_rows * SPAN_COLUMNS + OFFSET, offset)
    return -1


@kernel
def _find_extents(chunks: In, spans: In, is_mapped: In, ranges: Out) -> int:
    """Write the address ranges of the spans whose chunk `is_mapped`, and return their number.

    A packed row has one range, and a plain row one for its indices and one for its values.
    """
    count = 0
    for i in range(len(spans) - 1):
        chunk, start = chunks[spans[i, CHUNK]], spans[i, START]
        if not is_mapped[spans[i, CHUNK]]:
            continue
        if chunk[PACKED_BYTES] >= 0:
            for end in range(2):
                offset = load(pointer(chunk[INDICES], _INT64), start + end)
                ranges[count, end] = chunk[VALUES] + min(max(offset, 0), chunk[PACKED_BYTES])
            count += 1
            continue
        length = spans[i + 1, OFFSET] - spans[i, OFFSET]
        for array, itemsize in (INDICES, chunk[INDEX_SIZE]), (VALUES, chunk[VALUE_SIZE]):
            ranges[count, 0] = chunk[array] + start * itemsize
            ranges[count, 1] = ranges[count, 0] + length * itemsize
            count += 1
    return count
