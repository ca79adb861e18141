"""The constants of the encoding, and LLVM for numbers of any width. The host is little-endian."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitsparse._runtime.simd import I32, I64, Buffer, Lowering, operands, splat, vector

GROUP = 32  # entries that share their two widths
HEADER = 2  # bytes of a group: those widths
RAW = 255  # in place of the values' width: they are stored as they are
LARGEST = 1 << 30  # of the values that are packed
WIDEST = 56  # bits that lie within one word wherever they begin; anything wider takes all 64
NARROW = 16  # bits, up to which `unpack_group` works
PADDING = 64  # bytes that may be read from where any numbers begin

_LANES = 8


def _word(data: Buffer, at: ir.Value) -> ir.Value:
    return data.builder.bitcast(data.address(at), I64.as_pointer())


@intrinsic
def read_word(_: Any, data: Any, at: Any) -> Lowering:
    """The eight bytes from `at` on, as an int64."""

    def generate(*call: Any) -> ir.Value:
        data, at = operands(*call)
        return data.builder.load(_word(data, at), align=1)

    return types.int64(data, at), generate


@intrinsic
def write_word(_: Any, data: Any, at: Any, word: Any) -> Lowering:
    def generate(*call: Any) -> None:
        data, at, word = operands(*call)
        data.builder.store(word, _word(data, at), align=1)

    return types.void(data, at, word), generate


def _shuffle(b: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Any) -> ir.Value:
    return b.shuffle_vector(first, second, ir.Constant(vector(I32, _LANES), list(lanes)))


def _eight_numbers(data: Buffer, at: ir.Value, width: ir.Value) -> ir.Value:
    """Return the numbers in `width` bytes, as int32. Each half of them lies within one word."""
    b, halves = data.builder, []
    shifts = b.mul(splat(b, width, 4), ir.Constant(vector(I64, 4), [0, 1, 2, 3]))
    for bit in I64(0), b.mul(width, I64(4)):
        word = b.load(_word(data, b.add(at, b.lshr(bit, I64(3)))), align=1)
        own = b.lshr(splat(b, word, 4), b.add(shifts, splat(b, b.and_(bit, I64(7)), 4)))
        halves.append(b.bitcast(own, vector(I32, _LANES)))
    mask = b.trunc(b.sub(b.shl(I64(1), width), I64(1)), I32)
    return b.and_(_shuffle(b, halves[0], halves[1], range(0, 16, 2)), splat(b, mask, _LANES))


def _running_sums(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    zeros = ir.Constant(x.type, None)  # lanes from 8 on
    for earlier in (8, 0, 8, 2, 8, 4, 8, 6), (8, 8, 1, 1, 8, 8, 5, 5), (8, 8, 8, 8, 3, 3, 3, 3):
        x = b.add(x, _shuffle(b, x, zeros, earlier))
    return x


@intrinsic
def unpack_group(
    _: Any, data: Any, at: Any, width: Any, out: Any, first: Any, last: Any
) -> Lowering:
    """Write `GROUP` numbers of a `NARROW` width, each plus one, into `out` from `first` on.

    Unless `last` is None, each is also added to the one before, beginning with that.
    """
    accumulates = last != types.none

    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        data, at, width, out, first = operands(
            context, b, types.void(*signature.args[:5]), args[:5]
        )
        total = accumulates and splat(b, b.trunc(args[5], out.element), _LANES)
        for i in range(GROUP // _LANES):
            numbers = _eight_numbers(data, b.add(at, b.mul(width, I64(i))), width)
            numbers, place = b.add(numbers, numbers.type(1)), b.add(first, I64(_LANES * i))
            if not accumulates:
                out.write(place, numbers, types.int32)
                continue
            sums = _running_sums(b, numbers)
            sums = b.sext(sums, total.type) if out.itemsize > 4 else sums
            out.write(place, b.add(total, sums), out.dtype)
            total = b.add(total, _shuffle(b, sums, sums, [_LANES - 1] * _LANES))

    return types.void(data, at, width, out, first, types.int64 if accumulates else last), generate
