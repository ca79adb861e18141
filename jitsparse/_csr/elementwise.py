"""Arithmetic, comparisons and the functions that keep zeros."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._compat.torch_private import check_in_graph, check_sizes
from jitsparse._csr.advice import DenseResultError, instead_of
from jitsparse._csr.base import MatrixBase
from jitsparse._ops import reductions
from jitsparse._ops.entries import filter_entries, look_up, merge_entries
from jitsparse._ops.rows.stacking import join_values
from jitsparse._ops.structure import Csr, rearranging
from jitsparse._runtime.arguments import ValueAndRuntimeError
from jitsparse._runtime.dtypes import as_signed, check_dtype, index_select, multiply_any, view_as
from jitsparse._runtime.interop import as_operand
from jitsparse._runtime.tracing import guard_or_false, is_plain

if TYPE_CHECKING:
    from jitsparse._csr.matrix import CSRMatrix

_NUMBERS = int, float, np.number, np.bool_  # Dynamo in torch 2.8 takes no union


def _on_values(name: str) -> Callable[[Any], "CSRMatrix"]:
    def method(self: "Elementwise") -> "CSRMatrix":
        matrix = self._loaded()
        return matrix.with_values(getattr(matrix._arrays().values, name)())

    method.__name__, method.__doc__ = name, f"Apply `torch.Tensor.{name}` to the entries."
    return method


def _conversion(dtype: torch.dtype) -> Callable[[Any], "CSRMatrix"]:
    def method(self: "CSRMatrix") -> "CSRMatrix":
        return self.to(dtype)

    method.__doc__ = f"Return the matrix with values of `{dtype}`."
    return method


def _comparison(compare: Callable[..., Tensor], symbol: str) -> Callable[[Any, Any], Any]:
    def method(self: "Elementwise", other: Any) -> Any:
        if not (isinstance(other, _NUMBERS) or hasattr(other, "shape")):
            return NotImplemented
        return self._compared(compare, symbol, other)

    return method


class Elementwise(MatrixBase):
    def __mul__(self, other: Any) -> "CSRMatrix":
        if not isinstance(other, MatrixBase):
            return self._loaded()._scaled(torch.mul, other)
        ours, theirs = self._paired(other)
        rows = reductions.row_indices(ours.indptr, ours.indices)
        factors, is_shared = look_up(*theirs, rows, ours.indices)
        products = ours.with_values(multiply_any(ours.values, factors))
        return self._like(rearranging.apply(filter_entries, products, is_shared))

    def __truediv__(self, other: Any) -> "CSRMatrix":
        if isinstance(other, MatrixBase):
            raise DenseResultError(instead_of("A / B"))
        return self._loaded()._scaled(torch.div, other)

    def __rtruediv__(self, other: Any) -> "CSRMatrix":
        raise DenseResultError(_fills_in("s / A"))

    def __add__(self, other: Any) -> "CSRMatrix":
        if isinstance(other, MatrixBase):
            return self._like(_merged(*self._paired(other)))
        if not isinstance(other, _NUMBERS):
            raise DenseResultError(instead_of("A + dense"))
        return self._keeping_zeros("adding a number", torch.add, other)

    def __sub__(self, other: Any) -> "CSRMatrix":
        if not isinstance(other, MatrixBase):
            return self + other  # which is refused unless it is 0
        ours, theirs = self._paired(other)
        values = theirs.values.to(torch.promote_types(self.dtype, other.dtype))
        negated = as_signed(values).neg()
        negated = view_as(negated, values.dtype)
        return self._like(_merged(ours, theirs.with_values(negated)))

    def __rsub__(self, other: Any) -> "CSRMatrix":
        return (self + other).neg()

    def __pow__(self, exponent: Any) -> "CSRMatrix":
        return self._keeping_zeros("this power", torch.pow, exponent)

    def clamp(self, min: Any = None, max: Any = None) -> "CSRMatrix":
        """Apply `torch.clamp`, with bounds that include zero."""
        return self._keeping_zeros("clamping to these bounds", torch.clamp, min, max)

    def clone(self) -> "CSRMatrix":
        """Return a copy that shares no memory. Gradients flow through it."""
        self._verify()
        indptr, indices, values, n_columns = self._arrays()
        return self._like(Csr(indptr.clone(), indices.clone(), values.clone(), n_columns))

    def _paired(self, other: MatrixBase) -> tuple[Csr, Csr]:
        if guard_or_false(self.shape[0] != other.shape[0]) or guard_or_false(
            self.shape[1] != other.shape[1]
        ):
            raise ValueAndRuntimeError(
                f"two matrices need one shape; got {self.shape} and {other.shape}"
            )
        self._check_device(other.device, "the other matrix")
        return self._arrays(), other._arrays()

    def _check_device(self, device: torch.device, name: str) -> None:
        if device != self.device:
            raise ValueError(f"{name} is on {device}, but the matrix is on {self.device}")

    def _scaled(self, apply: Callable, scale: Any) -> "CSRMatrix":
        values, (factors, is_ours) = self._csr.values, self._by_entry(scale)
        reuse = is_ours and values.is_floating_point() and factors.dtype is values.dtype
        if reuse and not torch.compiler.is_compiling() and is_plain(values) and is_plain(factors):
            return self.with_values(apply(values, factors, out=factors))  # it is still in the cache
        return self.with_values((multiply_any if apply is torch.mul else apply)(values, factors))

    def _keeping_zeros(
        self, name: str, apply: Callable[..., Tensor], *operands: Any
    ) -> "CSRMatrix":
        _check_zeros(name, apply, self.dtype, *operands)
        matrix = self._loaded()
        spread = [None if own is None else matrix._by_entry(own)[0] for own in operands]
        return matrix.with_values(apply(matrix._csr.values, *spread))

    def _compared(self, compare: Callable[..., Tensor], symbol: str, other: Any) -> "CSRMatrix":
        if isinstance(other, MatrixBase):
            if symbol in ("==", "<=", ">="):
                raise DenseResultError(instead_of("A == B").replace("==", symbol, 1))
            pair = self._paired(other)
            flags = [
                own.with_values(torch.ones_like(own.indices, dtype=torch.bool)) for own in pair
            ]
            matrix = self._like(_merged(*flags))
            places = matrix.row_indices(), matrix.indices
            ours, theirs = (look_up(*own, *places)[0] for own in pair)
        else:
            exact = functools.partial(_compare_exactly, compare)
            _check_zeros(f"A {symbol} s, with this s,", exact, self.dtype, other)
            matrix = self._loaded()
            ours, theirs = matrix._csr.values, matrix._by_entry(other)[0]
        is_true = _compare_exactly(compare, ours, theirs)
        return matrix.with_values(is_true).filter(is_true)

    def _by_entry(self, operand: Any) -> tuple[Any, Any]:
        """Broadcast an operand to one number, or to a new vector over the entries. Tell which."""
        if isinstance(operand, _NUMBERS):
            return operand, False
        operand, (n_rows, n_columns) = as_operand(operand, "the operand"), self.shape
        height, width = (1, 1, *operand.shape)[-2:]
        by_row, by_column = not guard_or_false(height == 1), not guard_or_false(width == 1)
        if operand.ndim <= 2 and not (by_row or by_column):
            return operand.flatten() if operand.ndim else operand, False
        misfit = (by_row and guard_or_false(height != n_rows)) or (
            by_column and guard_or_false(width != n_columns)
        )
        if misfit or operand.ndim > 2:
            raise ValueError(
                f"cannot combine a matrix of shape {self.shape} with shape {tuple(operand.shape)}: "
                f"use a scalar, its own shape, ({n_columns},) for the columns, or ({n_rows}, 1) "
                "for the rows: s[:, None]"
            )
        self._check_device(operand.device, "the operand")
        check_dtype(operand.dtype, "the operand's dtype")
        if not by_column:
            return reductions.repeat_along_rows(
                self._csr.indptr, self._csr.indices, operand[:, 0]
            ), True
        check_sizes(width == n_columns)
        if not by_row:
            return index_select(operand.flatten(), self._csr.indices), True
        check_sizes(height == n_rows)
        return operand[self.row_indices(), self._csr.indices], True

    __radd__, __rmul__, __hash__ = __add__, __mul__, object.__hash__
    __eq__, __ne__ = _comparison(torch.eq, "=="), _comparison(torch.ne, "!=")
    __gt__, __lt__ = _comparison(torch.gt, ">"), _comparison(torch.lt, "<")
    __ge__, __le__ = _comparison(torch.ge, ">="), _comparison(torch.le, "<=")
    __abs__ = abs = _on_values("abs")
    __neg__ = neg = _on_values("neg")
    log1p, expm1, sqrt, square = map(_on_values, ("log1p", "expm1", "sqrt", "square"))
    sign, tanh, relu, detach = map(_on_values, ("sign", "tanh", "relu", "detach"))
    float, double, bool = map(_conversion, (torch.float32, torch.float64, torch.bool))
    half, bfloat16 = map(_conversion, (torch.float16, torch.bfloat16))


def _merged(first: Csr, second: Csr) -> Csr:
    both = first.with_values(join_values([first.values, second.values]))
    return rearranging.apply(merge_entries, both, second.indptr, second.indices)


def _compare_exactly(compare: Callable[..., Tensor], values: Tensor, other: Any) -> Tensor:
    """Compare values with a tensor or a number, without wrapping an integer into another type."""
    values = _widened(values)
    other = _widened(other) if isinstance(other, Tensor) else other
    if values.dtype is not torch.uint64 and getattr(other, "dtype", None) is not torch.uint64:
        return compare(values, other)
    # torch cannot order uint64.
    if _is_float(values) or _is_float(other):
        return compare(values.double(), other.double() if isinstance(other, Tensor) else other)
    (high, low), (other_high, other_low) = _halves(values), _halves(other)
    return compare((low - other_low).where(high == other_high, high - other_high), 0)


def _widened(values: Tensor) -> Tensor:
    return values if values.is_floating_point() or values.itemsize == 8 else values.long()


def _is_float(operand: Any) -> bool:
    if isinstance(operand, Tensor):
        return operand.is_floating_point()
    return isinstance(operand, (float, np.floating))


def _halves(integers: Any) -> tuple[Any, Any]:
    """Return the upper bits of 64-bit integers, with their sign, and the lower 32 bits."""
    mask = 2**32 - 1
    if not isinstance(integers, Tensor):
        return int(integers) >> 32, int(integers) & mask
    high = as_signed(integers) >> 32
    return high & mask if integers.dtype is torch.uint64 else high, as_signed(integers) & mask


def _fills_in(name: str) -> str:
    return (
        f"{name} would fill in the zeros of a CSRMatrix. Compute it on A.to_dense(), or for the "
        "entries alone on A.values, and pass that to A.with_values or A.filter"
    )


def _check_zeros(
    name: str, apply: Callable[..., Tensor], dtype: torch.dtype, *operands: Any
) -> None:
    """Raise unless `apply` turns a zero into zero."""
    given = [
        x if x is None or isinstance(x, _NUMBERS) else as_operand(x, "the operand")
        for x in operands
    ]
    devices = [x.device for x in given if isinstance(x, Tensor)]
    changes = apply(
        torch.zeros(1, dtype=dtype, device=devices[0] if devices else "cpu"), *given
    ).any()
    if torch.compiler.is_compiling():
        check_in_graph(~changes.cpu(), _fills_in(name))
    elif changes:
        raise DenseResultError(_fills_in(name))
