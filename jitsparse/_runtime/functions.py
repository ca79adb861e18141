"""Mathematical functions that take tensors, or within a kernel floats.

Numba would call `exp` and `log` for one element at a time. These are polynomials without branches
instead, so a loop over them vectorises. They keep the type of their argument, to about its
precision. A Python number in a formula would turn float32 into float64, and halve its speed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from llvmlite import ir
from numba.extending import intrinsic, overload, register_jitable

from jitsparse._runtime.simd import Lowering

F = TypeVar("F", bound=Callable[..., Any])

INLINED = {"error_model": "numpy", "forceinline": True}
_SHIFT = 8  # from here on, the series below are exact in float64
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6
_LGAMMA_SERIES = tuple(b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1))[::-1]
_DIGAMMA_SERIES = tuple(b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))[::-1]


def formula(function: F) -> F:
    """Let kernels call a function of arithmetic and of this module's functions."""
    return register_jitable(**INLINED)(function)


def _in_kernels(function: Callable) -> Callable[[F], F]:
    """Name what kernels run in place of a function of tensors."""

    def register(body: F) -> F:
        overload(function, jit_options=INLINED, strict=False)(lambda *_: body)
        return body

    return register


class _Float:
    """Generates arithmetic on one floating type."""

    def __init__(self, builder: ir.IRBuilder, x: ir.Value) -> None:
        self.b, self.real, self.is_double = builder, x.type, isinstance(x.type, ir.DoubleType)
        self.whole = ir.IntType(64 if self.is_double else 32)
        self.digits, self.bias = (52, 1023) if self.is_double else (23, 127)

    def fma(self, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
        return self.b.fadd(self.b.fmul(x, y, flags=("contract",)), z, flags=("contract",))

    def polynomial(self, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
        total = self.real(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self.fma(total, x, self.real(coefficient))
        return total

    def exp(self, x: ir.Value) -> ir.Value:
        """Return `2**n * exp(rest)`. A result that would be subnormal is 0."""
        b, real, whole = self.b, self.real, self.whole
        rounder = real(1.5 * 2.0**self.digits)  # adding it leaves n in the lowest bits
        shifted = self.fma(x, real(1 / math.log(2)), rounder)
        n, rest = b.fsub(shifted, rounder), x
        for piece in 0.693145751953125, 1.42860682030941723212e-6:  # log(2), the first part exact
            rest = self.fma(n, real(-piece), rest)
        terms = [2 / math.factorial(i) for i in range(14 if self.is_double else 8)]
        half = b.shl(b.add(b.bitcast(shifted, whole), whole(self.bias - 1)), whole(self.digits))
        result = b.fmul(self.polynomial(rest, terms), b.bitcast(half, real))
        low, high = (real(own * math.log(2)) for own in (2 - self.bias, self.bias + 1.25))
        result = b.select(b.fcmp_ordered("<", x, low), real(0), result)
        return b.select(b.fcmp_ordered(">", x, high), real(math.inf), result)

    def log(self, x: ir.Value, excess: ir.Value | None = None) -> ir.Value:
        """Return `n * log(2) + log(rest)` of a positive x, whose `excess` over 1 may be known."""
        b, real, whole = self.b, self.real, self.whole
        bits = b.bitcast(x, whole)
        n = b.ashr(b.sub(bits, b.bitcast(real(math.sqrt(0.5)), whole)), whole(self.digits))
        rest = b.fsub(b.bitcast(b.sub(bits, b.shl(n, whole(self.digits))), real), real(1))
        if excess is not None:
            rest = b.select(b.icmp_signed("==", n, whole(0)), excess, rest)
        ratio = b.fdiv(rest, b.fadd(rest, real(2)))
        terms = [2 / (2 * i + 1) for i in range(11 if self.is_double else 5)]
        small = b.fmul(self.polynomial(b.fmul(ratio, ratio), terms), ratio)
        result = self.fma(b.sitofp(b.trunc(n, ir.IntType(32)), real), real(math.log(2)), small)
        return b.select(b.fcmp_ordered("<", x, real(math.inf)), result, x)

    def log1p(self, x: ir.Value) -> ir.Value:
        return self.log(self.b.fadd(x, self.real(1)), x)

    def positive(self, x: ir.Value) -> ir.Value:
        return self.b.select(self.b.fcmp_ordered("<", x, self.real(0)), self.real(0), x)

    def one(self, _: ir.Value) -> ir.Value:
        return self.real(1)


def _generated(method: Callable[[_Float, ir.Value], ir.Value]) -> Callable[[float], float]:
    def function(_: Any, x: Any) -> Lowering:
        return x(x), lambda context, b, signature, args: method(_Float(b, *args), *args)

    return intrinsic(function)


_exp, log, _log1p, _positive, _one = map(
    _generated, (_Float.exp, _Float.log, _Float.log1p, _Float.positive, _Float.one)
)


def exp(x: Any) -> Any:
    return x.exp()


_in_kernels(exp)(lambda x: _exp(x))


def softplus(x: Any) -> Any:
    return torch.nn.functional.softplus(x, threshold=40)


_in_kernels(softplus)(lambda x: _positive(x) + _log1p(_exp(-abs(x))))


def sigmoid(x: Any) -> Any:
    return x.sigmoid()


@_in_kernels(sigmoid)
def _sigmoid(x: float) -> float:
    small, one = _exp(-abs(x)), _one(x)  # as in `softplus`, so that a formula with both shares it
    return (small if x < 0 else one) * (one / (one + small))


def softplus_fall(x: Any, step: Any) -> Any:
    """Return `softplus(x) - softplus(x - step)` for a step that is not negative."""
    return softplus(x) - softplus(x - step)


@_in_kernels(softplus_fall)
def _softplus_fall(x: float, step: float) -> float:
    curved = _log1p(_exp(-abs(x))) - _log1p(_exp(-abs(x - step)))
    return curved + (step if step < x else _positive(x))


def log_rising(start: Any, count: Any) -> Any:
    """Return `lgamma(start + count) - lgamma(start)`. Kernels need float64."""
    return (start + count).lgamma() - torch.as_tensor(start, dtype=count.dtype).lgamma()


@formula
def _series(coefficients: tuple, z: float) -> float:
    total, square = 0.0, (1 / z) * (1 / z)
    for i in range(len(coefficients)):
        total = total * square + coefficients[i]
    return total / z


@_in_kernels(log_rising)
def _log_rising(start: float, count: float) -> float:
    """Use Stirling's series, in a form that cancels nothing, after raising a small start."""
    low = start + _SHIFT if start < _SHIFT else start
    high, above, below = low + count, 1.0, 1.0
    for i in range(_SHIFT):
        above, below = above * (start + count + i) * (1 / high), below * (start + i)
    raised = log(above / below) + _SHIFT * log(high)
    main = (low - 0.5) * _log1p(count / low) + count * (log(high) - 1)
    series = _series(_LGAMMA_SERIES, high) - _series(_LGAMMA_SERIES, low)
    return main + series - (raised if start < _SHIFT else 0.0)


def digamma_rise(start: Any, count: Any) -> Any:
    """Return `digamma(start + count) - digamma(start)`. Kernels need float64."""
    return (start + count).digamma() - start.digamma()


@_in_kernels(digamma_rise)
def _digamma_rise(start: float, count: float) -> float:
    low = start + _SHIFT if start < _SHIFT else start
    high, raised = low + count, 0.0
    for i in range(_SHIFT):
        raised += count / ((start + i) * (start + count + i))
    series = _series(_DIGAMMA_SERIES, low) / low - _series(_DIGAMMA_SERIES, high) / high
    main = _log1p(count / low) + count / (2 * low * high)
    return main + series + (raised if start < _SHIFT else 0.0)
