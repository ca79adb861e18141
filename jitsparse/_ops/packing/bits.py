"""The constants of the encoding, and LLVM for numbers of any width. The host is little-endian."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitsparse._runtime.simd import I32, I64, Buffer, Lowering, convert, operands, splat, vector

GROUP = 32  # entries that share their two widths
HEADER = 2  # bytes of a group: those widths
RAW = 255  # in place of the values' width: they are stored as they are
LARGEST = 1 << 30  # of the values that are packed
WIDEST = 56  # bits that lie within one word wherever they begin; anything wider takes all 64
NARROW = 16  # bits, up to which a group is unpacked in vectors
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


def _eight_numbers(data: Buffer, at: ir.Value, width: ir.Value, most: int) -> ir.Value:
    """Return the numbers in `width` bytes, each plus one, as int32.

    Each half of them lies in one word, of 32 bits if the width is at `most` 8, or else of 64. No
    step crosses between the halves of a vector, which is slow.
    """
    b, word, lanes = data.builder, ir.IntType(4 * most), 64 // most
    starts = at, b.add(at, b.lshr(width, I64(1)))
    low, high = (b.load(b.bitcast(data.address(own), word.as_pointer()), align=1) for own in starts)
    is_high = [lane >= lanes // 2 for lane in range(lanes)]
    words = b.select(
        vector(ir.IntType(1), lanes)(is_high), *(splat(b, w, lanes) for w in (high, low))
    )
    widths, pieces = splat(b, b.trunc(width, word), lanes), []
    skipped = b.and_(b.shl(widths, words.type(2)), words.type([4 * own for own in is_high]))
    for first in range(0, 4, lanes // 2):
        numbers = words.type([first + lane % (lanes // 2) for lane in range(lanes)])
        shifted = b.lshr(words, b.add(b.mul(widths, numbers), skipped))
        pieces.append(b.bitcast(shifted, vector(I32, _LANES)))
    found = (
        pieces[0] if most == 8 else _shuffle(b, pieces[0], pieces[1], (0, 2, 8, 10, 4, 6, 12, 14))
    )
    mask = b.trunc(b.sub(b.shl(I64(1), width), I64(1)), I32)
    return b.add(b.and_(found, splat(b, mask, _LANES)), found.type(1))


def _vectors(data: Buffer, at: ir.Value, width: ir.Value, first: ir.Value, most: int) -> Iterator:
    """Yield the numbers of a group, eight at a time, with the place of each eight."""
    for i in range(GROUP // _LANES):
        start = data.builder.add(at, data.builder.mul(width, I64(i)))
        yield data.builder.add(first, I64(_LANES * i)), _eight_numbers(data, start, width, most)


@intrinsic(prefer_literal=True)
def unpack_values(
    _: Any, data: Any, at: Any, width: Any, out: Any, first: Any, most: Any
) -> Lowering:
    """Write a whole group's values into `out` from `first` on. `most` is 8 or `NARROW`."""

    def generate(*call: Any) -> None:
        data, at, width, out, first, _ = operands(*call)
        for place, numbers in _vectors(data, at, width, first, most.literal_value):
            out.write(place, numbers, types.int32)

    return types.void(data, at, width, out, first, most), generate


@intrinsic
def unpack_columns(
    _: Any, data: Any, at: Any, width: Any, out: Any, first: Any, last: Any
) -> Lowering:
    """Write a whole group's columns, which follow `last`. Return how far they go beyond that."""

    def generate(*call: Any) -> ir.Value:
        data, at, width, out, first, last = operands(*call)
        b, total = data.builder, vector(I32, _LANES)(0)
        base, zeros = splat(b, b.trunc(last, out.element), _LANES), total  # lanes from 8 on
        for place, sums in _vectors(data, at, width, first, NARROW):
            for earlier in (8, 0, 8, 2, 8, 4, 8, 6), (8, 8, 1, 1, 8, 8, 5, 5):
                sums = b.add(sums, _shuffle(b, sums, zeros, earlier))
            halves = _shuffle(b, sums, zeros, (3, 3, 3, 3, 7, 7, 7, 7))
            swapped = _shuffle(b, halves, zeros, (4, 5, 6, 7, 0, 1, 2, 3))
            sums = b.add(
                b.add(sums, total), _shuffle(b, swapped, zeros, (8, 9, 10, 11, 4, 5, 6, 7))
            )
            total = b.add(total, b.add(halves, swapped))
            out.write(place, b.add(base, convert(b, sums, types.int32, out.dtype)), out.dtype)
        return b.sext(b.extract_element(total, I32(0)), I64)

    return types.int64(data, at, width, out, first, last), generate
