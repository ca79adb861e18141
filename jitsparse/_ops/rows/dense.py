"""Copying rows out of dense tensors on the host, which may stand one above another."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jitsparse._runtime import memory
from jitsparse._runtime.addresses import Addresses
from jitsparse._runtime.cpu import In, Out, kernel, locate, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import DTYPES, SIGNED, view_as
from jitsparse._runtime.interop import lender_of, resolve_neg_conj, to_torch
from jitsparse._runtime.simd import load, move, pointer, prefetch, store

AHEAD = 32  # rows


def is_addressable(tensor: Tensor) -> bool:
    """Tell whether each row of a tensor is a plain run of bytes on the host."""
    plain = tensor.is_cpu and not tensor.is_quantized and resolve_neg_conj(tensor) is tensor
    return plain and (tensor.ndim == 1 or tensor[:1].is_contiguous())


class DenseStack:
    """Addressable tensors of one type and row shape, each with the number of its first row."""

    def __init__(self, tensors: Sequence[Tensor], starts: np.ndarray) -> None:
        self._addresses, self._starts = Addresses(tensors), starts
        self._strides = np.array([tensor.stride(0) * tensor.itemsize for tensor in tensors])
        self._dtype, self._row_shape = tensors[0].dtype, tuple(tensors[0].shape[1:])
        self.row_bytes = math.prod(self._row_shape) * self._dtype.itemsize
        self._tensors, self._word = tensors, SIGNED[min(self._dtype.itemsize, 8)]
        self.refresh()

    def refresh(self, rows: np.ndarray | None = None) -> None:
        """Follow tensors that have moved: all, or at least those that hold `rows`."""
        self._addresses.refresh(None if rows is None else few_members(self._starts, rows))
        alone = len(self._tensors) == 1 and not self._row_shape and self._dtype in DTYPES
        lender = lender_of(self._tensors[0]) if alone and not self._starts[0] else None
        self._vector = None if lender is None else lender.reshape(-1).view(DTYPES[self._dtype])

    def take(self, rows: np.ndarray) -> Tensor:
        """Return a copy of rows that lie within the tensors."""
        if self._vector is not None:  # labels, in half the time of a kernel's launch
            return to_torch(self._vector.take(rows))
        shape, word = (len(rows), *self._row_shape), self._word
        if not (words := len(rows) * self.row_bytes // word.itemsize):
            return torch.empty(shape, dtype=self._dtype, device="cpu")
        among = members_of(self._starts, rows) if len(rows) < len(self._starts) else None
        out, addresses = memory.empty((words,), word), self._addresses.current(among)
        _take(parts_for(words // 2), self._starts, addresses, self._strides, rows, out)
        batch = view_as(to_torch(out), self._dtype)
        return batch.view(shape) if self._row_shape else batch

    def extents(self, rows: np.ndarray) -> np.ndarray:
        """Return the address ranges that hold rows."""
        members = members_of(self._starts, rows)
        within = (rows - self._starts[members]) * self._strides[members]
        return (self._addresses.current()[members] + within)[:, None] + [0, self.row_bytes]


def members_of(starts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the member that holds each row, given the first row of every member."""
    out = np.empty(len(rows), np.int64)
    _members_of(starts, rows, out)
    return out


def few_members(starts: np.ndarray, rows: np.ndarray) -> list[int] | None:
    """Return the members that hold `rows`, or None if it is as quick to look at all."""
    return members_of(starts, rows).tolist() if 2 * len(rows) < len(starts) else None


@kernel
def _members_of(starts: In, rows: In, out: Out) -> None:
    for i in range(len(rows)):
        store(out, i, locate(starts, load(rows, i)))


@parallel
def _take(
    part: int, parts: int, starts: In, addresses: In, strides: In, rows: In, out: Out
) -> None:
    words = len(out) // len(rows)
    first, last = part_range(len(rows), part, parts)
    sources = np.empty(AHEAD, np.int64)
    for i in range(first, last + AHEAD):
        if i >= first + AHEAD:
            source = pointer(load(sources, i & AHEAD - 1), out)
            for word in range(words):
                move(source, word, out, (i - AHEAD) * words + word, 1)
        if i < last:
            member = locate(starts, load(rows, i))
            within = (load(rows, i) - load(starts, member)) * load(strides, member)
            store(sources, i & AHEAD - 1, load(addresses, member) + within)
            prefetch(pointer(load(addresses, member) + within, out), 0)
