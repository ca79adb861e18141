"""The `CSRMatrix` of a view or a compact file, which has no arrays of its own."""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import indexing
from jitsparse._csr.copies import as_copy
from jitsparse._csr.matrix import CSRMatrix, arrays_of, register_container, trusted
from jitsparse._ops.matmul import Operand, as_wide, match_operands, multiply, shaped_like
from jitsparse._ops.structure import Csr, lengths_to_indptr
from jitsparse._ops.structure.rearranging import Arrays
from jitsparse._runtime.arguments import as_positions, is_scalar
from jitsparse._runtime.dtypes import as_signed, index_dtype
from jitsparse._runtime.interop import from_numpy
from jitsparse._runtime.operators import Call, dynamic_size, operator

LARGE = 256 << 20  # bytes; reading all of a matrix this large into memory is warned about
KEPT = 16 << 20  # bytes; a larger result is computed twice, first for its size


class Source(Protocol):
    """Where the rows of a lazy matrix come from."""

    width: Any
    dtype: Any
    device: Any

    @property
    def is_mapped(self) -> bool: ...

    def __len__(self) -> int: ...

    def read(self, rows: np.ndarray | None = None) -> CSRMatrix:
        """Return a copy of checked rows, by default all."""

    def blocks(self, rows: np.ndarray | None = None) -> Iterator[CSRMatrix]:
        """Yield checked rows, by default all, a bounded number of bytes at a time."""

    def row_lengths(self) -> Iterator[np.ndarray]:
        """Yield the number of entries in each row, some rows at a time."""

    @property
    def nbytes(self) -> int:
        """At most how many bytes `read` returns."""


_sources = weakref.WeakValueDictionary[int, Source]()  # by the number in a matrix's handle
_numbers = itertools.count()


class LazyMatrix(CSRMatrix):
    """A lazy matrix. Indexing, reductions and products work a block of rows at a time.

    Anything else reads it all. It keeps nothing, so it always shows what its source holds now.
    """

    def __init__(self, source: Source) -> None:
        self.source, self._shape = source, (len(source), source.width)
        self._dtype, self._device = source.dtype, source.device
        _sources[number := next(_numbers)] = source
        self._handle = torch.tensor(number, device="cpu")  # a compiled graph takes only tensors
        vars(self._handle)["source"] = source  # backward may outlive the matrix

    shape = property(lambda self: self._shape)
    dtype = property(lambda self: self._dtype)
    device = property(lambda self: self._device)

    @property
    def nnz(self) -> int:
        if torch.compiler.is_compiling():
            return self._arrays().indices.shape[0]
        return sum(int(lengths.sum()) for lengths in self.source.row_lengths())

    @property
    def indptr(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self._arrays().indptr
        offsets = lengths_to_indptr(from_numpy(np.concatenate(list(self.source.row_lengths()))))
        return offsets.to(self.device, self._index_dtype(int(offsets[-1])))

    def _index_dtype(self, nnz: int) -> torch.dtype:
        own = self.source.read(np.arange(0)).indices.dtype
        return torch.promote_types(own, index_dtype(nnz, *self.shape))

    def _arrays(self) -> Csr:
        if not torch.compiler.is_compiling():
            return _read_all(self.source)
        values, indices, indptr = read_lazy(self._handle, self.shape[0], self.dtype, self.device)
        return Csr(indptr, indices, values, self.shape[1])

    def _shown(self, number: int) -> Tensor:
        array: Any = self._arrays()[number]
        return as_copy(array)

    def _blocks(self) -> Iterable[Csr]:
        return super()._blocks() if torch.compiler.is_compiling() else _Blocks(self.source)

    def _loaded(self) -> CSRMatrix:
        return trusted(self._arrays())

    def __repr__(self) -> str:
        return f"CSRMatrix(shape={self.shape}, lazy, dtype={self.dtype}, device='{self.device}')"

    def __reduce__(self) -> tuple:
        return (LazyMatrix, (self.source,)) if self.source.is_mapped else super().__reduce__()

    def __getitem__(self, key: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._loaded()[key]
        rows, columns = indexing.split_key(key)
        if indexing.picks_elements(rows, columns):
            found = self._elements(*indexing.paired(self.shape, rows, columns))
            return found[0] if is_scalar(rows) else found
        chosen = as_positions([rows] if is_scalar(rows) else rows, self.shape[0])
        if indexing.is_all(columns):
            return self.source.read(chosen)
        return self._mapped(chosen, lambda block: block[:, columns])

    def _elements(self, rows: Tensor, columns: Tensor) -> Tensor:
        if rows.shape != columns.shape:
            return self.source.read(np.arange(0))[rows, columns]  # which raises
        distinct, places = np.unique(as_positions(rows, self.shape[0]), return_inverse=True)
        order = np.argsort(places)
        ascending, first = places[order], 0
        found = torch.empty(len(rows), dtype=self.dtype, device=self.device)
        for block in self.source.blocks(distinct):
            own = order[slice(*ascending.searchsorted([first, first + block.shape[0]]))]
            at = from_numpy(own)
            as_signed(found)[at] = as_signed(block[places[own] - first, columns[at]])
            first += block.shape[0]
        return found

    def sample(
        self, k: int, rows: Any = None, *, generator: torch.Generator | None = None
    ) -> CSRMatrix:
        if torch.compiler.is_compiling():
            return super().sample(k, rows, generator=generator)
        rows = slice(None) if rows is None else [rows] if is_scalar(rows) else rows
        blocks = self.source.blocks(as_positions(rows, self.shape[0]))
        return torch.cat([block.sample(k, generator=generator) for block in blocks])  # type: ignore

    def _mapped(self, rows: np.ndarray, function: Callable[[CSRMatrix], CSRMatrix]) -> CSRMatrix:
        """Stack a function of each block of `rows`, in memory for the result and little more."""
        kept, lengths, size = list[CSRMatrix](), [], 0
        for piece in map(function, self.source.blocks(rows)):
            lengths.append(piece.indptr.diff())
            size += piece.indices.nbytes + piece.values.nbytes
            kept = [*kept, piece] if size <= KEPT else []
        indptr = lengths_to_indptr(torch.cat(lengths))
        nnz, first, width = int(indptr[-1]), 0, piece.shape[1]
        index = torch.promote_types(self._index_dtype(nnz), index_dtype(len(rows), width))
        indices, values = piece.indices.new_empty(nnz, dtype=index), piece.values.new_empty(nnz)
        for piece in kept or map(function, self.source.blocks(rows)):
            span = slice(first, first := first + piece.nnz)
            indices[span], values[span] = piece.indices, piece.values
        return trusted(Csr(indptr.to(index), indices, values, width))

    def _product(self, dense: Tensor, transposed: bool) -> Tensor:
        height, width = self.shape[::-1] if transposed else self.shape
        like_ours = torch.empty(0, dtype=self.dtype, device=self.device)
        _, wide = match_operands(like_ours, as_wide((height, width), dense))
        return shaped_like(dense, lazy_product(self._handle, wide, height, width, transposed))

    def to(self, *args: Any, **kwargs: Any) -> CSRMatrix:
        like_ours = torch.empty(0, dtype=self.dtype, device=self.device)
        return self if like_ours.to(*args, **kwargs) is like_ours else super().to(*args, **kwargs)


class _Blocks:
    def __init__(self, source: Source) -> None:
        self.source = source

    def __iter__(self) -> Iterator[Csr]:
        return map(arrays_of, self.source.blocks())


def _read_all(source: Source) -> Csr:
    if (size := source.nbytes) > LARGE:
        warnings.warn(
            f"this reads all of a lazy matrix into memory, up to {size / 2**30:,.1f} GiB. "
            "Indexing, reductions, products and loaders do not. To read it on purpose, write A[:]",
            stacklevel=4,
        )
    return arrays_of(source.read())


def _transposed_product(call: Call, grad: Tensor) -> Tensor:
    return lazy_product(call.handle, grad, call.width, call.height, not call.transposed)


@operator(
    fake=lambda a: a.dense.new_empty(a.height, a.dense.shape[1]),
    gradients={"dense": _transposed_product},
    capturable=False,
)
def lazy_product(
    handle: Tensor, dense: Tensor, height: int, width: int, transposed: bool
) -> Tensor:
    """Return `A @ dense`, or `A.T @ dense`, where that left operand is `height` × `width`."""
    wide = torch.promote_types(dense.dtype, torch.float32)  # so that blocks add up precisely
    out, first = dense.new_zeros(height, dense.shape[1], dtype=wide), 0
    operand = dense.detach().to(wide).contiguous()
    for block in _Blocks(_sources[int(handle)]):
        rows = slice(first, first + block.shape[0])
        first = rows.stop
        block = block.with_values(block.values.to(wide))
        if transposed:
            out += multiply(Operand(block, transposed=True), operand[rows], autocast=False)
        else:
            out[rows] = multiply(Operand(block), operand, autocast=False)
    return out.to(dense.dtype)


def _fake_read(call: Call) -> Arrays:
    nnz, new = dynamic_size(), functools.partial(torch.empty, device=call.device)
    indices, indptr = (new(size, dtype=torch.int64) for size in (nnz, call.n_rows + 1))
    return new(nnz, dtype=call.dtype), indices, indptr


@operator(fake=_fake_read, capturable=False)
def read_lazy(handle: Tensor, n_rows: int, dtype: torch.dtype, device: torch.device) -> Arrays:
    """Return all of a lazy matrix, to a compiled function."""
    indptr, indices, values, _ = _read_all(_sources[int(handle)])
    return values, indices.long(), indptr.long()


register_container(LazyMatrix, "jitsparse.LazyMatrix")
