"""Vectors of floats with Python's arithmetic, which generates LLVM as it runs.

An intrinsic can therefore call a formula that was written for tensors, and get vector code without
branches. A Python number takes the type of the vector that it meets.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitsparse._compat.numba_codegen import BaseContext, Signature, cgutils
from jitsparse._runtime.simd import F64, I32, I64, Lowering, operands, vector, widened

FOLDED = 32  # elements that `extreme` takes at a time

# log(2) in two parts. The first has so few bits that its product with an exponent is exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.693145751953125, 1.42860682030941723212e-6

#: `Lanes`, or anything else with Python's arithmetic.
Number = TypeVar("Number", bound=Any)
Operand: TypeAlias = "Lanes | float | ir.Value"


def polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    """Evaluate a polynomial by Horner's rule. The first coefficient is the constant."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _arithmetic(instruction: str, *, reflected: bool = False) -> Callable[..., "Lanes"]:
    """Return the method for one of Python's operators. A product and a sum may be fused."""

    def method(self: "Lanes", other: Operand) -> "Lanes":
        left, right = self.value, self.like(other).value
        if reflected:
            left, right = right, left
        return self.like(getattr(self.builder, instruction)(left, right, flags=("contract",)))

    return method


class Lanes:
    """One or more float32 or float64. `exp` and `log` are good to about that precision."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value
        self.count = getattr(value.type, "count", 1)
        self.is_double = getattr(value.type, "element", value.type) == F64
        self.integers = vector(I64 if self.is_double else I32, self.count)  # of the same size
        self.mantissa_bits = 52 if self.is_double else 23
        self.exponent_bias = 1023 if self.is_double else 127

    def like(self, other: Operand) -> "Lanes":
        """Return a number or a value of LLVM as lanes of this type."""
        if isinstance(other, int | float):
            other = self.value.type(float(other))
        return other if isinstance(other, Lanes) else Lanes(self.builder, other)

    __add__ = __radd__ = _arithmetic("fadd")
    __mul__ = __rmul__ = _arithmetic("fmul")
    __sub__ = _arithmetic("fsub")
    __rsub__ = _arithmetic("fsub", reflected=True)
    __truediv__ = _arithmetic("fdiv")
    __rtruediv__ = _arithmetic("fdiv", reflected=True)

    def __neg__(self) -> "Lanes":
        return self.like(self.builder.fneg(self.value))

    def __abs__(self) -> "Lanes":
        sign_bit = 1 << (63 if self.is_double else 31)
        return self._from_bits(self.builder.and_(self._bits(), self.integers(sign_bit - 1)))

    def __lt__(self, other: Operand) -> ir.Value:
        return self.builder.fcmp_ordered("<", self.value, self.like(other).value)

    def __gt__(self, other: Operand) -> ir.Value:
        return self.like(other) < self

    def where(self, condition: ir.Value, other: Operand) -> "Lanes":
        """Keep the lanes where `condition` holds, and take `other` elsewhere, as a tensor does."""
        return self.like(self.builder.select(condition, self.value, self.like(other).value))

    def _bits(self) -> ir.Value:
        return self.builder.bitcast(self.value, self.integers)

    def _from_bits(self, bits: ir.Value) -> "Lanes":
        return self.like(self.builder.bitcast(bits, self.value.type))

    def exp(self) -> "Lanes":
        """Compute it as `2**n * exp(rest)`, with a small rest. A subnormal result becomes 0."""
        rounder = 1.5 * 2.0**self.mantissa_bits  # adding it leaves a whole number in the low bits
        shifted = self * (1 / math.log(2)) + rounder
        n = shifted - rounder
        rest = self - n * _LOG_2_HIGH - n * _LOG_2_LOW

        # The series is doubled and the power halved, so that the largest power does not overflow.
        series = [2 / math.factorial(i) for i in range(14 if self.is_double else 8)]
        exponent = self.builder.add(shifted._bits(), self.integers(self.exponent_bias - 1))
        half_power = self._from_bits(self.builder.shl(exponent, self.integers(self.mantissa_bits)))
        result = polynomial(rest, series) * half_power

        underflows = self < (2 - self.exponent_bias) * math.log(2)
        overflows = self > (self.exponent_bias + 1.25) * math.log(2)
        return self.like(math.inf).where(overflows, self.like(0).where(underflows, result))

    def log(self, less_one: "Lanes | None" = None) -> "Lanes":
        """Compute it for positive numbers, as `n * log(2) + log(1 + rest)` with a small rest.

        `less_one` may give `self - 1` with more precision.
        """
        builder = self.builder
        shift = self.integers(self.mantissa_bits)
        n = builder.ashr(builder.sub(self._bits(), self.like(math.sqrt(0.5))._bits()), shift)
        rest = self._from_bits(builder.sub(self._bits(), builder.shl(n, shift))) - 1
        if less_one is not None:
            rest = less_one.where(builder.icmp_signed("==", n, self.integers(0)), rest)

        ratio = rest / (rest + 2)  # log(1 + rest) is 2 * atanh of this
        series = [2 / (2 * i + 1) for i in range(11 if self.is_double else 5)]
        float_n = builder.sitofp(builder.trunc(n, vector(I32, self.count)), self.value.type)
        result = self.like(float_n) * math.log(2) + polynomial(ratio * ratio, series) * ratio
        return result.where(self < math.inf, self)

    def log1p(self) -> "Lanes":
        return (self + 1).log(less_one=self)


@intrinsic(prefer_literal=True)
def add(
    _: object,
    source: types.Type,
    start: types.Type,
    target: types.Type,
    offset: types.Type,
    lanes: types.IntegerLiteral,
) -> Lowering:
    """Like `move`, but `+=` in the floats of `target`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> None:
        source, start, target, offset, _ = operands(context, builder, signature, args)
        addends = source.read(start, target.dtype, lanes.literal_value)
        totals = target.read(offset, target.dtype, lanes.literal_value)
        target.write(offset, builder.fadd(totals, addends), target.dtype)

    return types.void(source, start, target, offset, lanes), generate


@intrinsic(prefer_literal=True)
def extreme(
    _: object, array: types.Type, start: types.Type, stop: types.Type, relation: types.Type
) -> Lowering:
    """The element of a non-empty range that stands in the `relation` ">" or "<" to all others.

    A NaN wins. The result has the type that `load` gives.
    """
    dtype = types.uint8 if array.dtype == types.boolean else widened(array.dtype)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        array, start, stop = operands(context, builder, types.void(*signature.args[:3]), args[:3])

        def better(new: ir.Value, old: ir.Value) -> ir.Value:
            if dtype in types.real_domain:
                wins = builder.fcmp_ordered(relation.literal_value, new, old)
                is_nan = builder.fcmp_unordered("uno", new, new)
                return builder.select(builder.or_(wins, is_nan), new, old)
            compare = builder.icmp_signed if dtype.signed else builder.icmp_unsigned
            return builder.select(compare(relation.literal_value, new, old), new, old)

        def best_in_each_lane(lanes: int) -> ir.Value:
            last = builder.sub(stop, I64(lanes))  # the last vector overlaps the one before it
            best = cgutils.alloca_once_value(builder, array.read(last, dtype, lanes))
            with cgutils.for_range_slice(builder, start, last, I64(lanes)) as (index, _):
                builder.store(better(array.read(index, dtype, lanes), builder.load(best)), best)
            return builder.load(best)

        def best_lane(values: ir.Value) -> ir.Value:
            while values.type.count > 2:
                half = values.type.count // 2
                lower = vector(I32, half)(list(range(half)))
                upper = vector(I32, half)(list(range(half, 2 * half)))
                values = better(
                    builder.shuffle_vector(values, values, lower),
                    builder.shuffle_vector(values, values, upper),
                )
            first = builder.extract_element(values, I32(0))
            return better(first, builder.extract_element(values, I32(1)))

        result = cgutils.alloca_once(builder, context.get_value_type(dtype))
        is_short = builder.icmp_signed("<", builder.sub(stop, start), I64(FOLDED))
        with builder.if_else(is_short) as (if_short, if_long):
            with if_short:
                builder.store(best_in_each_lane(1), result)
            with if_long:
                builder.store(best_lane(best_in_each_lane(FOLDED)), result)
        return builder.load(result)

    return dtype(array, start, stop, relation), generate
