"""Vectors of floats with Python's arithmetic, which generates LLVM as it runs.

An intrinsic can therefore call a formula that was written for tensors, and get vector code without
branches. A Python number takes the type of the vector that it meets.
"""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jitsparse._runtime.simd import F64, I32, I64, Lowering, operands, vector, widened

FOLDED = 32  # elements that `extreme` takes at a time


def _arithmetic(name: str, is_reflected: bool = False) -> Any:
    def method(self: "Lanes", other: Any) -> "Lanes":
        pair = self.value, self.like(other).value
        operation = getattr(self.builder, name)
        return self.like(operation(*pair[:: -1 if is_reflected else 1], flags=("contract",)))

    return method


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """The first coefficient is the constant."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


class Lanes:
    """One or more float32 or float64. `exp` and `log` are good to about that precision."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value, self.count = builder, value, getattr(value.type, "count", 1)
        self.is_double = getattr(value.type, "element", value.type) == F64
        self.whole = vector(I64 if self.is_double else I32, self.count)
        self.digits, self.bias = (52, 1023) if self.is_double else (23, 127)

    def like(self, other: Any) -> "Lanes":
        """Return a number or a value of LLVM as lanes of this type."""
        if isinstance(other, int | float):
            other = self.value.type(float(other))
        return other if isinstance(other, Lanes) else Lanes(self.builder, other)

    __add__ = __radd__ = _arithmetic("fadd")
    __mul__ = __rmul__ = _arithmetic("fmul")
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv"), _arithmetic("fdiv", True)

    def __neg__(self) -> "Lanes":
        return self.like(self.builder.fneg(self.value))

    def __abs__(self) -> "Lanes":
        sign = 1 << (63 if self.is_double else 31)
        return self._from_bits(self.builder.and_(self._bits(), self.whole(sign - 1)))

    def __lt__(self, other: Any) -> ir.Value:
        return self.builder.fcmp_ordered("<", self.value, self.like(other).value)

    def __gt__(self, other: Any) -> ir.Value:
        return self.like(other) < self

    def where(self, condition: ir.Value, other: Any) -> "Lanes":
        return self.like(self.builder.select(condition, self.value, self.like(other).value))

    def _bits(self) -> ir.Value:
        return self.builder.bitcast(self.value, self.whole)

    def _from_bits(self, bits: ir.Value) -> "Lanes":
        return self.like(self.builder.bitcast(bits, self.value.type))

    def exp(self) -> "Lanes":
        """Return `2**n * exp(rest)`. A result that would be subnormal is 0."""
        b, rounder = self.builder, 1.5 * 2.0**self.digits  # adding it leaves n in the lowest bits
        low, high = (own * math.log(2) for own in (2 - self.bias, self.bias + 1.25))
        shifted = self * (1 / math.log(2)) + rounder
        n = shifted - rounder
        rest = self - n * 0.693145751953125 - n * 1.42860682030941723212e-6  # log(2), exactly
        terms = [2 / math.factorial(i) for i in range(14 if self.is_double else 8)]
        half = b.shl(b.add(shifted._bits(), self.whole(self.bias - 1)), self.whole(self.digits))
        result = self.like(0).where(self < low, polynomial(rest, terms) * self._from_bits(half))
        return self.like(math.inf).where(self > high, result)

    def log(self, excess: "Lanes | None" = None) -> "Lanes":
        """Return `n * log(2) + log(rest)` of a positive number. Its `excess` over 1 may help."""
        b, digits = self.builder, self.whole(self.digits)
        n = b.ashr(b.sub(self._bits(), self.like(math.sqrt(0.5))._bits()), digits)
        rest = self._from_bits(b.sub(self._bits(), b.shl(n, digits))) - 1
        if excess is not None:
            rest = excess.where(b.icmp_signed("==", n, self.whole(0)), rest)
        ratio = rest / (rest + 2)
        terms = [2 / (2 * i + 1) for i in range(11 if self.is_double else 5)]
        twos = self.like(b.sitofp(b.trunc(n, vector(I32, self.count)), self.value.type))
        result = twos * math.log(2) + polynomial(ratio * ratio, terms) * ratio
        return result.where(self < math.inf, self)

    def log1p(self) -> "Lanes":
        return (self + 1).log(self)


@intrinsic(prefer_literal=True)
def add(_: Any, source: Any, start: Any, target: Any, offset: Any, lanes: Any) -> Lowering:
    """Like `move`, but `+=` in the floats of `target`."""

    def generate(*call: Any) -> None:
        source, start, target, offset, _ = operands(*call)
        like = target.dtype, lanes.literal_value
        total = target.builder.fadd(target.read(offset, *like), source.read(start, *like))
        target.write(offset, total, target.dtype)

    return types.void(source, start, target, offset, lanes), generate


@intrinsic(prefer_literal=True)
def extreme(_: Any, array: Any, start: Any, stop: Any, relation: Any) -> Lowering:
    """The element of a non-empty range that stands in the `relation` ">" or "<" to all others.

    A NaN wins. The result has the type that `load` gives.
    """
    dtype = types.uint8 if array.dtype == types.boolean else widened(array.dtype)

    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        array, start, stop = operands(context, b, types.void(*signature.args[:3]), args[:3])

        def better(new: ir.Value, old: ir.Value) -> ir.Value:
            if dtype in types.real_domain:
                wins = b.fcmp_ordered(relation.literal_value, new, old)
                return b.select(b.or_(wins, b.fcmp_unordered("uno", new, new)), new, old)
            compare = b.icmp_signed if dtype.signed else b.icmp_unsigned
            return b.select(compare(relation.literal_value, new, old), new, old)

        def fold(lanes: int) -> ir.Value:
            """The last vector overlaps the one before it."""
            last = b.sub(stop, I64(lanes))
            best = cgutils.alloca_once_value(b, array.read(last, dtype, lanes))
            with cgutils.for_range_slice(b, start, last, I64(lanes)) as (at, _):
                b.store(better(array.read(at, dtype, lanes), b.load(best)), best)
            found = b.load(best)
            while (lanes := lanes // 2) > 1:
                halves = (vector(I32, lanes)([*range(at, at + lanes)]) for at in (0, lanes))
                found = better(*(b.shuffle_vector(found, found, own) for own in halves))
            return better(*(b.extract_element(found, I32(i)) for i in (0, 1))) if lanes else found

        result = cgutils.alloca_once(b, context.get_value_type(dtype))
        with b.if_else(b.icmp_signed("<", b.sub(stop, start), I64(FOLDED))) as branches:
            for branch, lanes in zip(branches, (1, FOLDED), strict=True):
                with branch:
                    b.store(fold(lanes), result)
        return b.load(result)

    return dtype(array, start, stop, relation), generate
