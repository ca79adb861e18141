"""Arithmetic, comparisons and the functions that keep zeros."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor

from jitsparse._compat.torch_private import check_in_graph, check_sizes
from jitsparse._csr.advice import DenseResultError, instead_of
from jitsparse._csr.base import MatrixBase
from jitsparse._csr.operands import as_matrix_if_sparse, is_sparse
from jitsparse._ops import reductions
from jitsparse._ops.entries import filter_entries, look_up, merge_entries
from jitsparse._ops.rows.stacking import join_values
from jitsparse._ops.structure import Csr, rearranging
from jitsparse._runtime.arguments import ValueAndRuntimeError
from jitsparse._runtime.backends import CPU
from jitsparse._runtime.dtypes import as_signed, check_dtype, index_select, multiply_any, view_as
from jitsparse._runtime.hints import Array, SciPyMatrix
from jitsparse._runtime.interop import as_operand
from jitsparse._runtime.tracing import guard_or_false, is_plain

if TYPE_CHECKING:
    from jitsparse._csr.matrix import CSRMatrix

NUMBERS = int, float, np.number, np.bool_  # Dynamo in torch 2.8 takes no union

#: A number, or an array that broadcasts to a matrix's shape.
Dense: TypeAlias = float | Array
#: A sparse matrix of any library.
Sparse: TypeAlias = "CSRMatrix | Tensor | SciPyMatrix"


def _elementwise_method(name: str) -> Callable[["Elementwise"], "CSRMatrix"]:
    def method(self: "Elementwise") -> "CSRMatrix":
        return self._on_values(name)

    method.__name__ = name
    method.__doc__ = f"Apply `torch.Tensor.{name}` to the entries."
    return method


def _conversion_method(dtype: torch.dtype) -> Callable[[Any], "CSRMatrix"]:
    def method(self: "CSRMatrix") -> "CSRMatrix":
        return self.to(dtype)

    method.__doc__ = f"Return the matrix with values of `{dtype}`."
    return method


class Elementwise(MatrixBase):
    """The members of `CSRMatrix` that work on each element by itself."""

    def __mul__(self, other: "Dense | Sparse") -> "CSRMatrix":
        other = as_matrix_if_sparse(other, self)
        if not isinstance(other, MatrixBase):
            return self._loaded()._scaled(torch.mul, other)
        ours, theirs = self._paired(other)
        rows = reductions.row_indices(ours.indptr, ours.indices)
        factors, is_shared = look_up(*theirs, rows, ours.indices)
        products = ours.with_values(multiply_any(ours.values, factors))
        return self._like(rearranging.apply(filter_entries, products, is_shared))

    def __truediv__(self, other: Dense) -> "CSRMatrix":
        if is_sparse(other):
            raise DenseResultError(instead_of("A / B"))
        return self._loaded()._scaled(torch.div, other)

    def __rtruediv__(self, other: object) -> NoReturn:
        raise DenseResultError(_fills_in("s / A"))

    def __add__(self, other: "Sparse | float") -> "CSRMatrix":
        other = as_matrix_if_sparse(other, self)
        if isinstance(other, MatrixBase):
            return self._like(add_matrices(*self._paired(other)))
        if not isinstance(other, NUMBERS):
            raise DenseResultError(instead_of("A + dense"))
        return self._keeping_zeros("adding a number", torch.add, other)

    def __sub__(self, other: "Sparse | float") -> "CSRMatrix":
        other = as_matrix_if_sparse(other, self)
        if not isinstance(other, MatrixBase):
            return self + other  # which is refused unless it is 0
        ours, theirs = self._paired(other)
        values = theirs.values.to(torch.promote_types(self.dtype, other.dtype))
        negated = view_as(as_signed(values).neg(), values.dtype)
        return self._like(add_matrices(ours, theirs.with_values(negated)))

    def __rsub__(self, other: "Sparse | float") -> "CSRMatrix":
        other = as_matrix_if_sparse(other, self)
        if isinstance(other, Elementwise):
            return other.__sub__(self._loaded())
        return (self + other).neg()

    def __pow__(self, exponent: Dense) -> "CSRMatrix":
        return self._keeping_zeros("this power", torch.pow, exponent)

    def __eq__(self, other: object) -> "CSRMatrix":  # type: ignore[override]
        return self._compared(torch.eq, "==", other)

    def __ne__(self, other: object) -> "CSRMatrix":  # type: ignore[override]
        return self._compared(torch.ne, "!=", other)

    def __gt__(self, other: "Dense | CSRMatrix") -> "CSRMatrix":
        return self._compared(torch.gt, ">", other)

    def __lt__(self, other: "Dense | CSRMatrix") -> "CSRMatrix":
        return self._compared(torch.lt, "<", other)

    def __ge__(self, other: Dense) -> "CSRMatrix":
        return self._compared(torch.ge, ">=", other)

    def __le__(self, other: Dense) -> "CSRMatrix":
        return self._compared(torch.le, "<=", other)

    __radd__ = __add__
    __rmul__ = __mul__
    __hash__ = object.__hash__

    def clamp(self, min: Dense | None = None, max: Dense | None = None) -> "CSRMatrix":
        """Apply `torch.clamp`, with bounds that include zero."""
        return self._keeping_zeros("clamping to these bounds", torch.clamp, min, max)

    def clone(self) -> "CSRMatrix":
        """Return a copy that shares no memory. Gradients flow through it."""
        self._verify()
        indptr, indices, values, n_columns = self._arrays()
        return self._like(Csr(indptr.clone(), indices.clone(), values.clone(), n_columns))

    def _on_values(self, name: str) -> "CSRMatrix":
        """Apply the method of tensors that has this name. It must keep zeros."""
        matrix = self._loaded()
        return matrix.with_values(getattr(matrix._arrays().values, name)())

    def _paired(self, other: MatrixBase) -> tuple[Csr, Csr]:
        """Return the arrays of this matrix and of another, which must fit it."""
        heights_differ = guard_or_false(self.shape[0] != other.shape[0])
        if heights_differ or guard_or_false(self.shape[1] != other.shape[1]):
            raise ValueAndRuntimeError(
                f"two matrices need one shape; got {self.shape} and {other.shape}"
            )
        self._check_device(other.device, "the other matrix")
        return self._arrays(), other._arrays()

    def _check_device(self, device: torch.device, name: str) -> None:
        if device != self.device:
            raise ValueError(f"{name} is on {device}, but the matrix is on {self.device}")

    def _scaled(self, function: Callable[..., Tensor], scale: Dense) -> "CSRMatrix":
        """Multiply or divide, as `function` says."""
        values = self._arrays().values
        factors, is_new = self._for_each_entry(scale)
        fits_result = is_new and values.is_floating_point() and factors.dtype is values.dtype
        is_eager = not torch.compiler.is_compiling()
        if fits_result and is_eager and is_plain(values) and is_plain(factors):
            return self.with_values(function(values, factors, out=factors))  # it is in the cache
        if function is torch.mul:
            return self.with_values(multiply_any(values, factors))
        return self.with_values(function(values, factors))

    def _keeping_zeros(
        self, name: str, function: Callable[..., Tensor], *operands: Dense | None
    ) -> "CSRMatrix":
        """Apply a function of the values and `operands`, or raise if it does not keep zeros."""
        _check_zeros(name, function, self.dtype, *operands)
        matrix = self._loaded()
        arguments = [None if x is None else matrix._for_each_entry(x)[0] for x in operands]
        return matrix.with_values(function(matrix._arrays().values, *arguments))

    def _compared(self, compare: Callable[..., Tensor], symbol: str, other: Any) -> "CSRMatrix":
        """Return the matrix that stores True wherever a comparison holds."""
        other = as_matrix_if_sparse(other, self)
        if isinstance(other, MatrixBase):
            if symbol in ("==", "<=", ">="):
                raise DenseResultError(instead_of("A == B").replace("==", symbol, 1))
            first, second = self._paired(other)
            matrix = self._like(add_matrices(_pattern_of(first), _pattern_of(second)))
            rows = matrix.row_indices()
            ours, _ = look_up(*first, rows, matrix.indices)
            theirs, _ = look_up(*second, rows, matrix.indices)
        elif isinstance(other, NUMBERS) or hasattr(other, "shape"):
            compare_exactly = functools.partial(_compare_exactly, compare)
            _check_zeros(f"A {symbol} s, with this s,", compare_exactly, self.dtype, other)
            matrix = self._loaded()
            ours = matrix._arrays().values
            theirs, _ = matrix._for_each_entry(other)
        else:
            return NotImplemented
        is_true = _compare_exactly(compare, ours, theirs)
        return matrix.with_values(is_true).filter(is_true)

    def _for_each_entry(self, operand: Dense) -> tuple[Any, bool]:
        """Broadcast an operand to one number, or to a vector over the entries.

        Also tell whether the result is such a vector, which is new, and so may be overwritten.
        """
        if isinstance(operand, NUMBERS):
            return operand, False
        tensor = as_operand(operand, "the operand")
        by_row, by_column = self._broadcast_axes(tensor)
        if not (by_row or by_column):
            return tensor.flatten() if tensor.ndim else tensor, False
        indptr, indices, _, n_columns = self._arrays()
        if not by_column:
            return reductions.repeat_along_rows(indptr, indices, tensor[:, 0]), True
        check_sizes(tensor.shape[-1] == n_columns)
        if not by_row:
            return index_select(tensor.flatten(), indices), True
        check_sizes(tensor.shape[0] == self.shape[0])
        return tensor[self.row_indices(), indices], True

    def _broadcast_axes(self, operand: Tensor) -> tuple[bool, bool]:
        """Tell whether an operand varies by row, and by column. Raise if it does not fit."""
        n_rows, n_columns = self.shape
        height, width = (1, 1, *operand.shape)[-2:]
        by_row = not guard_or_false(height == 1)
        by_column = not guard_or_false(width == 1)
        has_other_height = by_row and guard_or_false(height != n_rows)
        has_other_width = by_column and guard_or_false(width != n_columns)
        if has_other_height or has_other_width or operand.ndim > 2:
            raise ValueError(
                f"cannot combine a matrix of shape {self.shape} with shape {tuple(operand.shape)}: "
                f"use a scalar, its own shape, ({n_columns},) for the columns, or ({n_rows}, 1) "
                "for the rows: s[:, None]"
            )
        if by_row or by_column:
            self._check_device(operand.device, "the operand")
            check_dtype(operand.dtype, "the operand's dtype")
        return by_row, by_column

    __abs__ = abs = _elementwise_method("abs")
    __neg__ = neg = _elementwise_method("neg")
    log1p = _elementwise_method("log1p")
    expm1 = _elementwise_method("expm1")
    sqrt = _elementwise_method("sqrt")
    square = _elementwise_method("square")
    sign = _elementwise_method("sign")
    tanh = _elementwise_method("tanh")
    relu = _elementwise_method("relu")
    detach = _elementwise_method("detach")
    # These come last, since they hide Python's own types within the class.
    half = _conversion_method(torch.float16)
    bfloat16 = _conversion_method(torch.bfloat16)
    double = _conversion_method(torch.float64)
    float = _conversion_method(torch.float32)
    bool = _conversion_method(torch.bool)


def without_repeats(operand: Tensor) -> Tensor:
    """Undo `expand`: return the least tensor that broadcasts to the same elements."""
    for dim in range(operand.ndim):
        if guard_or_false(operand.stride(dim) == 0) and guard_or_false(operand.shape[dim] > 1):
            operand = operand.narrow(dim, 0, 1)
    return operand


def _pattern_of(matrix: Csr) -> Csr:
    return matrix.with_values(torch.ones_like(matrix.indices, dtype=torch.bool))


def add_matrices(first: Csr, second: Csr) -> Csr:
    """Return the sum of two matrices of one shape."""
    with_all_values = first.with_values(join_values([first.values, second.values]))
    return rearranging.apply(merge_entries, with_all_values, second.indptr, second.indices)


def _compare_exactly(compare: Callable[..., Tensor], values: Tensor, other: Any) -> Tensor:
    """Compare values with a tensor or a number, without wrapping an integer into another type."""
    values = _widened(values)
    other = _widened(other) if isinstance(other, Tensor) else other
    if values.dtype is not torch.uint64 and getattr(other, "dtype", None) is not torch.uint64:
        return compare(values, other)
    # torch cannot order uint64.
    if _is_float(values) or _is_float(other):
        return compare(values.double(), other.double() if isinstance(other, Tensor) else other)
    high, low = _halves(values)
    other_high, other_low = _halves(other)
    difference = (low - other_low).where(high == other_high, high - other_high)
    return compare(difference, 0)


def _widened(values: Tensor) -> Tensor:
    return values if values.is_floating_point() or values.itemsize == 8 else values.long()


def _is_float(operand: Tensor | float) -> bool:
    if isinstance(operand, Tensor):
        return operand.is_floating_point()
    return isinstance(operand, (float, np.floating))


def _halves(integers: Any) -> tuple[Any, Any]:
    """Return the upper bits of 64-bit integers, with their sign, and the lower 32 bits."""
    mask = 2**32 - 1
    if not isinstance(integers, Tensor):
        return int(integers) >> 32, int(integers) & mask
    high = as_signed(integers) >> 32
    if integers.dtype is torch.uint64:
        high &= mask
    return high, as_signed(integers) & mask


def _fills_in(name: str) -> str:
    return (
        f"{name} would fill in the zeros of a CSRMatrix. Compute it on A.to_dense(), or for the "
        "entries alone on A.values, and pass that to A.with_values or A.filter"
    )


def _check_zeros(
    name: str, function: Callable[..., Tensor], dtype: torch.dtype, *operands: Dense | None
) -> None:
    """Raise unless `function` turns a zero of `dtype`, with `operands`, into zero."""
    device = CPU
    arguments: list[object] = []
    for operand in operands:
        if operand is None or isinstance(operand, NUMBERS):
            arguments.append(operand)
        else:
            tensor = without_repeats(as_operand(operand, "the operand"))
            arguments.append(tensor)
            device = tensor.device if device == CPU else device
    changes = function(torch.zeros(1, dtype=dtype, device=device), *arguments).any()
    if torch.compiler.is_compiling():
        check_in_graph(~changes.cpu(), _fills_in(name))
    elif changes:
        raise DenseResultError(_fills_in(name))
