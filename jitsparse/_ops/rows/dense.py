"""Copying rows out of dense tensors on the host, which may stand one above another."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._runtime import memory
from jitsparse._runtime.addresses import Addresses
from jitsparse._runtime.cpu import In, Out, kernel, locate, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import DTYPES, SIGNED, view_as
from jitsparse._runtime.interop import lender_of, resolve_neg_conj, to_torch
from jitsparse._runtime.simd import load, move, pointer, prefetch, store

AHEAD = 32  # rows by which a source is prefetched; a power of two


def is_addressable(tensor: Tensor) -> bool:
    """Tell whether each row of a tensor is a plain run of bytes on the host."""
    if not tensor.is_cpu or tensor.is_quantized or resolve_neg_conj(tensor) is not tensor:
        return False
    return tensor.ndim == 1 or tensor[:1].is_contiguous()


class _Chunks(NamedTuple):
    """For each chunk: the number of its first row, its address, and a row's stride."""

    first_rows: In
    addresses: In
    strides: In  # in bytes


class DenseChunks:
    """Addressable tensors of one type and row shape, each with the number of its first row."""

    def __init__(self, tensors: Sequence[Tensor], first_rows: np.ndarray) -> None:
        self._tensors = tensors
        self._first_rows = first_rows
        self._addresses = Addresses(tensors)
        self._strides = np.array([tensor.stride(0) * tensor.itemsize for tensor in tensors])
        self._dtype = tensors[0].dtype
        self._row_shape = tuple(tensors[0].shape[1:])
        self._word = SIGNED[min(self._dtype.itemsize, 8)]  # the unit in which rows are copied
        self.row_bytes = math.prod(self._row_shape) * self._dtype.itemsize
        self.refresh()

    def refresh(self, rows: np.ndarray | None = None) -> None:
        """Follow tensors that have moved: all, or at least those that hold `rows`."""
        self._addresses.refresh(None if rows is None else few_chunks(self._first_rows, rows))
        self._vector = None  # a lone vector as NumPy's own array, if it came from one
        is_lone_vector = (
            len(self._tensors) == 1 and self._first_rows[0] == 0 and not self._row_shape
        )
        if is_lone_vector and self._dtype in DTYPES:
            lender = lender_of(self._tensors[0])
            if lender is not None:
                self._vector = lender.reshape(-1).view(DTYPES[self._dtype])

    def take(self, rows: np.ndarray) -> Tensor:
        """Return a copy of rows that lie within the tensors."""
        if self._vector is not None:  # labels, in half the time of a kernel's launch
            return to_torch(self._vector.take(rows))
        shape = len(rows), *self._row_shape
        n_words = len(rows) * self.row_bytes // self._word.itemsize
        if n_words == 0:
            return torch.empty(shape, dtype=self._dtype, device="cpu")
        used = chunks_of(self._first_rows, rows) if len(rows) < len(self._first_rows) else None
        chunks = self._first_rows, self._addresses.current(used), self._strides
        out = memory.empty((n_words,), self._word)
        _take(parts_for(n_words // 2), chunks, rows, out)
        batch = view_as(to_torch(out), self._dtype)
        return batch.view(shape) if self._row_shape else batch

    def extents(self, rows: np.ndarray) -> np.ndarray:
        """Return the address ranges that hold rows."""
        chunks = chunks_of(self._first_rows, rows)
        offsets = (rows - self._first_rows[chunks]) * self._strides[chunks]
        starts = self._addresses.current()[chunks] + offsets
        return np.stack([starts, starts + self.row_bytes], 1)


def chunks_of(first_rows: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the chunk that holds each row, given the first row of every chunk."""
    out = np.empty(len(rows), np.int64)
    _chunks_of(first_rows, rows, out)
    return out


def few_chunks(first_rows: np.ndarray, rows: np.ndarray) -> list[int] | None:
    """Return the chunks that hold `rows`, or None if it is as quick to look at all."""
    if 2 * len(rows) >= len(first_rows):
        return None
    return chunks_of(first_rows, rows).tolist()


@kernel
def _chunks_of(first_rows: In, rows: In, out: Out) -> None:
    for i in range(len(rows)):
        store(out, i, locate(first_rows, load(rows, i)))


@parallel
def _take(part: int, parts: int, chunks: _Chunks, rows: In, out: Out) -> None:
    """Copy `rows` into the flat `out`. Each is found and prefetched `AHEAD` rows earlier."""
    first_rows, addresses, strides = chunks
    row_words = len(out) // len(rows)
    pending = np.empty(AHEAD, np.int64)  # a ring of the addresses that were found
    start, stop = part_range(len(rows), part, parts)
    for i in range(start, stop + AHEAD):
        slot = i & (AHEAD - 1)
        if i >= start + AHEAD:
            source = pointer(load(pending, slot), out)
            for word in range(row_words):
                move(source, word, out, (i - AHEAD) * row_words + word, 1)
        if i < stop:
            chunk = locate(first_rows, load(rows, i))
            row_in_chunk = load(rows, i) - load(first_rows, chunk)
            address = load(addresses, chunk) + row_in_chunk * load(strides, chunk)
            store(pending, slot, address)
            prefetch(pointer(address, out), 0)
