"""The check value of some bytes, as docs/format.md defines it.

Each 32-bit word is scrambled together with its position, and the results are added up. Scrambling
is one-to-one, so damage within one word always changes the sum. Unlike a CRC, it runs in the
vectors of any processor.
"""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitsparse._compat.numba_codegen import BaseContext, Signature, cgutils
from jitsparse._runtime.simd import I8, I32, I64, Lowering, operands, splat, vector

POSITION_FACTOR = 0x9E3779B9
SCRAMBLING_FACTOR = 0x7FEB352D

_WORDS = 8  # in one vector
_BYTES = OVERREAD = 4 * _WORDS
_VECTOR = vector(I32, _WORDS)


@intrinsic
def check_value(_: object, data: types.Type, size: types.Type, seed: types.Type) -> Lowering:
    """Return the check value of `data[:size]`, whose sum begins at `seed`.

    It reads, and ignores, up to `OVERREAD` bytes after those.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        data, size, seed = operands(context, builder, signature, args)
        first_salts = [(word + 1) * POSITION_FACTOR % 2**32 for word in range(_WORDS)]
        salts = cgutils.alloca_once_value(builder, _VECTOR(first_salts))
        sums = cgutils.alloca_once_value(builder, _VECTOR(0))

        whole = builder.and_(size, I64(-_BYTES))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(_BYTES)) as (position, _):
            words = builder.bitcast(data.read(position, types.uint8, _BYTES), _VECTOR)
            terms = _scrambled(builder, words, builder.load(salts))
            builder.store(builder.add(builder.load(sums), terms), sums)
            step = _VECTOR(_WORDS * POSITION_FACTOR % 2**32)
            builder.store(builder.add(builder.load(salts), step), salts)

        last_bytes = data.read(whole, types.uint8, _BYTES)
        terms = _last_terms(builder, last_bytes, builder.sub(size, whole), builder.load(salts))
        lane_sums = builder.add(builder.load(sums), terms)
        total = builder.trunc(seed, I32)
        for lane in range(_WORDS):
            total = builder.add(total, builder.extract_element(lane_sums, I32(lane)))
        return builder.zext(total, I64)

    return types.int64(data, size, seed), generate


def _scrambled(builder: ir.IRBuilder, words: ir.Value, salts: ir.Value) -> ir.Value:
    bits = builder.add(words, salts)
    bits = builder.xor(bits, builder.lshr(bits, _VECTOR(16)))
    bits = builder.mul(bits, _VECTOR(SCRAMBLING_FACTOR))
    return builder.xor(bits, builder.lshr(bits, _VECTOR(15)))


def _last_terms(
    builder: ir.IRBuilder, last_bytes: ir.Value, count: ir.Value, salts: ir.Value
) -> ir.Value:
    """Scramble the words that hold the first `count` of `last_bytes`. All other lanes are 0."""
    byte_numbers = last_bytes.type(list(range(_BYTES)))
    byte_count = splat(builder, builder.trunc(count, I8), _BYTES)
    is_counted = builder.icmp_signed("<", byte_numbers, byte_count)
    words = builder.bitcast(builder.select(is_counted, last_bytes, last_bytes.type(0)), _VECTOR)

    word_starts = _VECTOR(list(range(0, _BYTES, 4)))
    word_count = splat(builder, builder.trunc(count, I32), _WORDS)
    holds_counted = builder.icmp_signed("<", word_starts, word_count)
    return builder.select(holds_counted, _scrambled(builder, words, salts), _VECTOR(0))
