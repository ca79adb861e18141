"""The `CSRMatrix` that has no arrays of its own, and reads blocks of rows from a source."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._compat.scipy_callers import dtype_for_caller
from jitsparse._csr import indexing
from jitsparse._csr.copies import as_copy
from jitsparse._csr.elementwise import NUMBERS, Dense, without_repeats
from jitsparse._csr.indexing import Index
from jitsparse._csr.matrix import CSRMatrix, arrays_of, register_container, wrap_trusted
from jitsparse._csr.operands import is_sparse
from jitsparse._csr.sources import COMPARISONS, Computed, RowSource, is_large, read_all
from jitsparse._csr.sparse_products import sum_over_blocks
from jitsparse._ops.matmul import Operand, as_wide, match_operands, multiply, shaped_like
from jitsparse._ops.rows.stacking import concatenate
from jitsparse._ops.structure import Csr, lengths_to_indptr
from jitsparse._ops.structure.rearranging import Arrays
from jitsparse._runtime.arguments import as_positions, is_scalar
from jitsparse._runtime.dtypes import as_signed, at_least_float32, index_dtype
from jitsparse._runtime.interop import as_operand, from_numpy
from jitsparse._runtime.operators import Call, dynamic_size, operator
from jitsparse._runtime.tracing import is_plain

KEPT = 16 << 20  # bytes; a larger result is computed twice, first for its size


#: A compiled graph takes only tensors, so it knows a source by the number in a *handle*.
_sources = weakref.WeakValueDictionary[int, RowSource]()
_numbers = itertools.count()


class LazyMatrix(CSRMatrix):
    """A lazy matrix. Indexing, reductions and products work a block of rows at a time.

    It keeps nothing, so it always shows what its source holds now. Arithmetic on a large one gives
    a lazy matrix of a snapshot of that source. Anything else reads it all.
    """

    _has_arrays = False

    def __init__(self, source: RowSource) -> None:
        self.source = source
        # Dynamo cannot follow a source, so what it may ask for is copied.
        self._shape = source.shape
        self._dtype = source.dtype
        self._device = source.device
        number = next(_numbers)
        _sources[number] = source
        self._handle = torch.tensor(number, device="cpu")
        vars(self._handle)["source"] = source  # backward may outlive the matrix

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def dtype(self) -> torch.dtype:
        return dtype_for_caller(self._dtype)

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def nnz(self) -> int:
        if torch.compiler.is_compiling():
            return self._arrays().indices.shape[0]
        return sum(int(lengths.sum()) for lengths in self.source.row_lengths())

    @property
    def indptr(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self._arrays().indptr
        lengths = np.concatenate(list(self.source.row_lengths()))
        indptr = lengths_to_indptr(from_numpy(lengths))
        return as_copy(indptr.to(self.device, self._index_dtype(int(indptr[-1]))))

    @property
    def indices(self) -> Tensor:
        return as_copy(self._arrays().indices)

    @property
    def values(self) -> Tensor:
        return as_copy(self._arrays().values)

    def __repr__(self) -> str:
        return f"CSRMatrix(shape={self.shape}, lazy, dtype={self.dtype}, device='{self.device}')"

    def sample(
        self, k: int, rows: Index | None = None, *, generator: torch.Generator | None = None
    ) -> CSRMatrix:
        if torch.compiler.is_compiling():
            return self._loaded().sample(k, rows, generator=generator)
        blocks = self.source.blocks(None if rows is None else self._row_numbers(rows))
        samples = [arrays_of(block.sample(k, generator=generator)) for block in blocks]
        return wrap_trusted(concatenate(samples, 0))

    def to(self, *args: Any, **kwargs: Any) -> CSRMatrix:
        example = self._example_values()
        converted = example.to(*args, **kwargs)
        if converted is example:
            return self
        if converted.device == self.device and self._should_defer():
            return self._deferred("to", converted.dtype)
        return super().to(*args, **kwargs)

    def clamp(self, min: Dense | None = None, max: Dense | None = None) -> CSRMatrix:
        if self._should_defer(min, max):
            return self._deferred("clamp", min, max)
        return super().clamp(min, max)

    def _on_values(self, name: str) -> CSRMatrix:
        return self._deferred(name) if self._should_defer() else super()._on_values(name)

    def _should_defer(self, *operands: object) -> bool:
        """Tell whether arithmetic with `operands` should wait until rows are read."""
        if torch.compiler.is_compiling() or any(map(is_sparse, operands)):
            return False
        are_plain = all(is_plain(operand) for operand in operands if isinstance(operand, Tensor))
        return are_plain and is_large(self.source)

    def _deferred(self, method: str, *operands: object) -> CSRMatrix:
        """Return the lazy matrix that calls a method on each block of this one."""
        # A matrix of this shape without entries raises what this one would, and tells the type.
        empty = arrays_of(self._no_rows())
        indptr = empty.indptr.new_zeros(self.shape[0] + 1)
        example = getattr(wrap_trusted(empty._replace(indptr=indptr)), method)(*operands)
        if example is NotImplemented:
            return example
        step = method, tuple(map(_snapshot, operands))
        return LazyMatrix(Computed(self.source, step, example.dtype))

    def _example_values(self) -> Tensor:
        """Return an empty tensor of this matrix's type, on its device."""
        return torch.empty(0, dtype=self.dtype, device=self.device)

    def _no_rows(self) -> CSRMatrix:
        return self.source.read(np.arange(0))

    def _row_numbers(self, rows: Index) -> np.ndarray:
        return as_positions([rows] if is_scalar(rows) else rows, self.shape[0])

    def _index_dtype(self, nnz: int) -> torch.dtype:
        return torch.promote_types(self._no_rows().indices.dtype, index_dtype(nnz, *self.shape))

    def _arrays(self) -> Csr:
        if not torch.compiler.is_compiling():
            return read_all(self.source)
        values, indices, indptr = read_lazy(self._handle, self.shape[0], self.dtype, self.device)
        return Csr(indptr, indices, values, self.shape[1])

    def _blocks(self) -> Iterable[Csr]:
        return super()._blocks() if torch.compiler.is_compiling() else _Blocks(self.source)

    def _loaded(self) -> CSRMatrix:
        return wrap_trusted(self._arrays())

    def _index(self, rows: Index, columns: Index) -> CSRMatrix | Tensor:
        if torch.compiler.is_compiling():
            return self._loaded()._index(rows, columns)
        if indexing.picks_elements(rows, columns):
            elements = self._elements(*indexing.paired(self.shape, rows, columns))
            return elements[0] if is_scalar(rows) else elements
        if indexing.is_all(columns):
            return self.source.read(self._row_numbers(rows))

        def choose_columns(block: Csr) -> Csr:
            return indexing.select_columns(block, columns)

        return wrap_trusted(self._stack_results(choose_columns, self._row_numbers(rows)))

    def _elements(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Look up single elements, reading each of their rows once."""
        if rows.shape != columns.shape:
            return self._no_rows()[rows, columns]  # which raises
        distinct_rows, ranks = np.unique(self._row_numbers(rows), return_inverse=True)
        by_row = np.argsort(ranks)
        sorted_ranks = ranks[by_row]
        elements = torch.empty(len(rows), dtype=self.dtype, device=self.device)
        first_rank = 0
        for block in self.source.blocks(distinct_rows):
            start, stop = sorted_ranks.searchsorted([first_rank, first_rank + block.shape[0]])
            queries = from_numpy(by_row[start:stop])
            block_elements = block[sorted_ranks[start:stop] - first_rank, columns[queries]]
            as_signed(elements)[queries] = as_signed(block_elements)
            first_rank += block.shape[0]
        return elements

    def _stack_results(self, function: Callable[[Csr], Csr], rows: np.ndarray) -> Csr:
        """Stack a function of each block of `rows`, in memory for the result and little more."""

        def results() -> Iterator[Csr]:
            return (function(arrays_of(block)) for block in self.source.blocks(rows))

        kept: list[Csr] = []
        lengths = []
        n_bytes = 0
        for piece in results():
            lengths.append(piece.indptr.diff())
            n_bytes += piece.indices.nbytes + piece.values.nbytes
            kept = [*kept, piece] if n_bytes <= KEPT else []

        indptr = lengths_to_indptr(torch.cat(lengths))
        nnz, width = int(indptr[-1]), piece.n_columns
        dtype = torch.promote_types(self._index_dtype(nnz), index_dtype(len(rows), width))
        indices = piece.indices.new_empty(nnz, dtype=dtype)
        values = piece.values.new_empty(nnz)
        start = 0
        for piece in kept or results():
            indices[start : start + piece.nnz] = piece.indices
            values[start : start + piece.nnz] = piece.values
            start += piece.nnz
        return Csr(indptr.to(dtype), indices, values, width)

    def _premultiplied(self, left: Csr) -> Csr:
        if torch.compiler.is_compiling():
            return super()._premultiplied(left)

        def read_blocks(rows: Tensor) -> Iterator[Csr]:
            return map(arrays_of, self.source.blocks(self._row_numbers(rows)))

        return sum_over_blocks(left, read_blocks)

    def _product(self, dense: Tensor, *, transposed: bool) -> Tensor:
        height, width = self.shape[::-1] if transposed else self.shape
        _, wide = match_operands(self._example_values(), as_wide((height, width), dense))
        version = lazy_version(self._handle)
        out = lazy_product(self._handle, version, wide, height, width, transposed)
        return shaped_like(dense, out)


def _deferring(method: str) -> Callable[[LazyMatrix, object], CSRMatrix]:
    """Return the binary operator of this name for a lazy matrix."""
    eager = getattr(CSRMatrix, method)

    @functools.wraps(eager)
    def lazy(self: LazyMatrix, other: object) -> CSRMatrix:
        return self._deferred(method, other) if self._should_defer(other) else eager(self, other)

    return lazy


for _method in "__mul__", "__rmul__", "__truediv__", "__pow__", *COMPARISONS:
    setattr(LazyMatrix, _method, _deferring(_method))


def _snapshot(operand: object) -> object:
    """Return an operand in a form that a later write to it does not change."""
    if operand is None or isinstance(operand, (*NUMBERS, torch.dtype)):
        return operand
    return without_repeats(as_operand(operand, "the operand").detach()).clone()


class _Blocks:
    """The arrays of a source's blocks, which can be walked more than once."""

    def __init__(self, source: RowSource) -> None:
        self.source = source

    def __iter__(self) -> Iterator[Csr]:
        return map(arrays_of, self.source.blocks())


def _fake_product(call: Call) -> Tensor:
    return call.dense.new_empty(call.height, call.dense.shape[1])


def _product_backward(call: Call, grad: Tensor) -> Tensor:
    return call.again(
        dense=grad, height=call.width, width=call.height, transposed=not call.transposed
    )


@operator(fake=lambda call: torch.empty_like(call.handle), capturable=False)
def lazy_version(handle: Tensor) -> Tensor:
    """Return a number that changes when the source of a lazy matrix is written."""
    return torch.tensor(hash(_sources[int(handle)].count_writes()), device="cpu")


@operator(fake=_fake_product, gradients={"dense": _product_backward}, capturable=False)
def lazy_product(
    handle: Tensor, version: Tensor, dense: Tensor, height: int, width: int, transposed: bool
) -> Tensor:
    """Return `A @ dense`, or `A.T @ dense`, where that left operand is `height` × `width`."""
    if version != lazy_version(handle):
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            "operation: the source of a lazy matrix was written after the product"
        )
    dtype = at_least_float32(dense.dtype)  # so that blocks add up precisely
    right = dense.detach().to(dtype).contiguous()
    out = right.new_zeros(height, right.shape[1])
    first_row = 0
    for block in _Blocks(_sources[int(handle)]):
        rows = slice(first_row, first_row + block.shape[0])
        left = Operand(block.with_values(block.values.to(dtype)), transposed)
        if transposed:
            out += multiply(left, right[rows], autocast=False)
        else:
            out[rows] = multiply(left, right, autocast=False)
        first_row = rows.stop
    return out.to(dense.dtype)


def _fake_read(call: Call) -> Arrays:
    nnz = dynamic_size()
    values = torch.empty(nnz, dtype=call.dtype, device=call.device)
    indices = values.new_empty(nnz, dtype=torch.int64)
    return values, indices, indices.new_empty(call.n_rows + 1)


@operator(fake=_fake_read, capturable=False)
def read_lazy(handle: Tensor, n_rows: int, dtype: torch.dtype, device: torch.device) -> Arrays:
    """Return all of a lazy matrix, to a compiled function."""
    indptr, indices, values, _ = read_all(_sources[int(handle)])
    return values, indices.long(), indptr.long()


register_container(LazyMatrix, "jitsparse.LazyMatrix")
