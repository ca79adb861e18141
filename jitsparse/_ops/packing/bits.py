"""The constants of the encoding, and LLVM for numbers of any width. The host is little-endian."""

from collections.abc import Iterator, Sequence

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitsparse._compat.numba_codegen import BaseContext, Signature
from jitsparse._runtime.simd import I32, I64, Buffer, Lowering, convert, operands, splat, vector

GROUP = 32  # entries that share their two widths
HEADER = 2  # bytes of a group: those widths
CHECK = 4  # bytes of the check value that ends a row in format 4
RAW = 255  # in place of the values' width: they are stored as they are
LARGEST = 1 << 30  # of the values that are packed
WIDEST = 56  # bits that lie within one word wherever they begin; anything wider takes all 64
NARROW = 16  # bits, up to which a group is unpacked in vectors
PADDING = 64  # bytes that may be read from where any numbers begin

_LANES = 8


@intrinsic
def read_word(_: object, data: types.Type, position: types.Type) -> Lowering:
    """Return the eight bytes from `data[position]` on, as an int64."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        data, position = operands(context, builder, signature, args)
        return builder.load(_unaligned_pointer(data, position, I64), align=1)

    return types.int64(data, position), generate


@intrinsic
def write_word(_: object, data: types.Type, position: types.Type, word: types.Type) -> Lowering:
    """Write an int64 into the eight bytes from `data[position]` on."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> None:
        data, position, word = operands(context, builder, signature, args)
        builder.store(word, _unaligned_pointer(data, position, I64), align=1)

    return types.void(data, position, word), generate


@intrinsic(prefer_literal=True)
def unpack_values(
    _: object,
    data: types.Type,
    position: types.Type,
    width: types.Type,
    out: types.Type,
    first: types.Type,
    max_width: types.IntegerLiteral,
) -> Lowering:
    """Unpack a whole group's values from `data[position]` into `out`, from `first` on.

    Each has `width` bits, and at most `max_width`, which is the constant 8 or `NARROW`.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> None:
        data, position, width, out, first, _ = operands(context, builder, signature, args)
        for index, numbers in _group(data, position, width, max_width.literal_value):
            out.write(builder.add(first, I64(index)), numbers, types.int32)

    return types.void(data, position, width, out, first, max_width), generate


@intrinsic
def unpack_columns(
    _: object,
    data: types.Type,
    position: types.Type,
    width: types.Type,
    out: types.Type,
    first: types.Type,
    previous: types.Type,
) -> Lowering:
    """Unpack a whole group's gaps from `data[position]`, and write its columns from `out[first]`.

    They follow the column `previous`. Return how far the last of them lies beyond that.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        data, position, width, out, first, previous = operands(context, builder, signature, args)
        base = splat(builder, builder.trunc(previous, out.element), _LANES)
        total = vector(I32, _LANES)(0)
        for index, steps in _group(data, position, width, NARROW):
            distances, total = _running_sums(builder, steps, total)
            columns = builder.add(base, convert(builder, distances, types.int32, out.dtype))
            out.write(builder.add(first, I64(index)), columns, out.dtype)
        return builder.sext(builder.extract_element(total, I32(0)), I64)

    return types.int64(data, position, width, out, first, previous), generate


def _unaligned_pointer(data: Buffer, position: ir.Value, kind: ir.Type) -> ir.Value:
    return data.builder.bitcast(data.address(position), kind.as_pointer())


def _shuffle(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int]
) -> ir.Value:
    """Pick eight lanes. Those of `first` have the numbers 0 to 7, and those of `second` 8 to 15."""
    return builder.shuffle_vector(first, second, ir.Constant(vector(I32, _LANES), list(lanes)))


def _running_sums(
    builder: ir.IRBuilder, steps: ir.Value, total: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """Return `total + cumsum(steps)`, and its last element in every lane."""
    zeros = steps.type(0)
    # Sum within each pair of lanes, and then within each half of the vector.
    sums = builder.add(steps, _shuffle(builder, steps, zeros, (8, 0, 8, 2, 8, 4, 8, 6)))
    sums = builder.add(sums, _shuffle(builder, sums, zeros, (8, 8, 1, 1, 8, 8, 5, 5)))
    # Then carry the sum of the lower half into the upper one.
    half_sums = _shuffle(builder, sums, zeros, (3, 3, 3, 3, 7, 7, 7, 7))
    other_half_sums = _shuffle(builder, half_sums, zeros, (4, 5, 6, 7, 0, 1, 2, 3))
    carry = _shuffle(builder, other_half_sums, zeros, (8, 9, 10, 11, 4, 5, 6, 7))
    sums = builder.add(builder.add(sums, total), carry)
    return sums, builder.add(total, builder.add(half_sums, other_half_sums))


def _group(
    data: Buffer, position: ir.Value, width: ir.Value, max_width: int
) -> Iterator[tuple[int, ir.Value]]:
    """Yield a group's numbers plus one, eight at a time, each vector with its index there."""
    builder = data.builder
    for count in range(GROUP // _LANES):
        start = builder.add(position, builder.mul(width, I64(count)))  # eight take `width` bytes
        yield _LANES * count, _eight_numbers(data, start, width, max_width)


def _eight_numbers(data: Buffer, position: ir.Value, width: ir.Value, max_width: int) -> ir.Value:
    """Return eight numbers of `width` bits, each plus one, as a vector of int32.

    Four of them lie in one word: of 32 bits if `max_width` is 8, and otherwise of 64. Each half of
    the vector gets one such word, since moving data between the halves is slow.
    """
    builder = data.builder
    word_type, n_words = ir.IntType(4 * max_width), 64 // max_width
    words_per_half = n_words // 2
    middle = builder.add(position, builder.lshr(width, I64(1)))
    low_word = builder.load(_unaligned_pointer(data, position, word_type), align=1)
    high_word = builder.load(_unaligned_pointer(data, middle, word_type), align=1)
    is_high = [lane >= words_per_half for lane in range(n_words)]
    words = builder.select(
        vector(ir.IntType(1), n_words)(is_high),
        splat(builder, high_word, n_words),
        splat(builder, low_word, n_words),
    )

    # With an odd width, the upper four numbers begin in the middle of a byte.
    widths = splat(builder, builder.trunc(width, word_type), n_words)
    four_numbers = builder.shl(widths, words.type(2))
    skipped_bits = builder.and_(four_numbers, words.type([4 if high else 0 for high in is_high]))
    pieces = []
    for first in range(0, 4, words_per_half):
        places = words.type([first + lane % words_per_half for lane in range(n_words)])
        shifts = builder.add(builder.mul(widths, places), skipped_bits)
        pieces.append(builder.bitcast(builder.lshr(words, shifts), vector(I32, _LANES)))
    if len(pieces) == 1:
        numbers = pieces[0]
    else:  # keep the low half of each 64-bit word
        numbers = _shuffle(builder, pieces[0], pieces[1], (0, 2, 8, 10, 4, 6, 12, 14))

    mask = builder.trunc(builder.sub(builder.shl(I64(1), width), I64(1)), I32)
    return builder.add(builder.and_(numbers, splat(builder, mask, _LANES)), numbers.type(1))
