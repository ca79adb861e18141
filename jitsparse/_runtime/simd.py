"""Portable LLVM for what Numba lacks: explicit vectors, 16-bit floats and prefetching.

The intrinsics take arrays, which they index as if flat, or pointers. They neither check bounds nor
wrap negative indices.
"""

import copy
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitsparse._compat.numba_codegen import BaseContext, Signature, cgutils
from jitsparse._runtime.compiling import processor_features

#: What an intrinsic's typing function returns: a signature and a code generator.
Lowering = tuple[Signature, Callable[..., ir.Value | None]]
#: Within a kernel, a typed address that `load`, `store` and `move` index like an array.
Pointer = Any

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()

HAS_AVX_512 = "+avx512f" in processor_features()
#: The bytes of a vector: one register of AVX-512 or of AVX2, or two of Arm's.
VECTOR_BYTES = 64 if HAS_AVX_512 else 32
STREAM_LANES = 16  # a cache line of 32-bit elements


class Buffer:
    """A kernel's array or pointer, as the code being generated sees it."""

    def __init__(
        self, context: BaseContext, builder: ir.IRBuilder, kind: types.Type, array: ir.Value
    ) -> None:
        self.builder = builder
        self.dtype = kind.dtype
        self.element = storage(kind.dtype)
        self.itemsize = context.get_abi_sizeof(self.element)
        if isinstance(kind, types.Array):
            array = context.make_array(kind)(context, builder, array).data
        self.data = builder.bitcast(array, self.element.as_pointer())

    def address(self, index: ir.Value, lanes: int = 1) -> ir.Value:
        """Return a pointer to `lanes` elements from `index` on."""
        pointer = self.builder.gep(self.data, [index])
        return self.builder.bitcast(pointer, vector(self.element, lanes).as_pointer())

    def from_element(self, index: ir.Value) -> "Buffer":
        """Return the buffer that begins at one of this one's elements."""
        later = copy.copy(self)
        later.data = self.address(index)
        return later

    def read(self, index: ir.Value, dtype: types.Type, lanes: int = 1) -> ir.Value:
        """Load `lanes` elements, converted to `dtype`."""
        value = self.builder.load(self.address(index, lanes), align=self.itemsize)
        return convert(self.builder, value, self.dtype, dtype)

    def write(self, index: ir.Value, value: ir.Value, dtype: types.Type) -> None:
        """Convert a scalar or vector from `dtype` and store it."""
        value = convert(self.builder, value, dtype, self.dtype)
        self.builder.store(value, self.address(index, _lanes(value)), align=self.itemsize)

    def prefetch(self, index: ir.Value) -> None:
        """Start loading an element's cache line. Any index is safe."""
        pointer = self.builder.bitcast(self.address(index), I8.as_pointer())
        hints = [I32(0), I32(3), I32(1)]  # read, keep, data
        call_llvm(self.builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, *hints])


def call_llvm(
    builder: ir.IRBuilder, name: str, result: ir.Type, arguments: list[ir.Value]
) -> ir.Value:
    """Declare one of LLVM's own functions, which returns the type `result`, and call it."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def operands(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
) -> list[Any]:
    """Return an intrinsic's arguments: arrays as `Buffer`s, and integers widened to 64 bits."""
    converted = []
    for kind, value in zip(signature.args, args, strict=True):
        if isinstance(kind, types.Array | types.CPointer):
            converted.append(Buffer(context, builder, kind, value))
        else:
            converted.append(context.cast(builder, value, kind, types.int64))
    return converted


def members(
    context: BaseContext, builder: ir.IRBuilder, kind: types.BaseTuple, value: ir.Value
) -> list[Any]:
    """Do `operands` for the members of a tuple."""
    return operands(context, builder, types.void(*kind), cgutils.unpack_tuple(builder, value))


def storage(dtype: types.Type) -> ir.Type:
    """Return the LLVM type that holds one element of a Numba dtype in memory."""
    if isinstance(dtype, types.Record):
        return I16
    if isinstance(dtype, types.Float):
        return F32 if dtype.bitwidth == 32 else F64
    return I8 if dtype == types.boolean else ir.IntType(dtype.bitwidth)


def widened(dtype: types.Type) -> types.Type:
    """Return the type to compute in: float32 for 16-bit floats, and otherwise `dtype`."""
    return types.float32 if isinstance(dtype, types.Record) else dtype


def vector(element: ir.Type, lanes: int) -> ir.Type:
    """Return the type of `lanes` elements. A single one is a scalar."""
    return element if lanes == 1 else ir.VectorType(element, lanes)


def splat(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    """Repeat a scalar in every lane."""
    if lanes == 1:
        return value
    blank = ir.Constant(vector(value.type, lanes), ir.Undefined)
    first = builder.insert_element(blank, value, I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(vector(I32, lanes), None))


def add_scaled(
    builder: ir.IRBuilder, total: ir.Value, scale: ir.Value, value: ir.Value
) -> ir.Value:
    """Return `total + scale * value`, in one instruction where the processor has it."""
    may_fuse = ("contract",)
    return builder.fadd(total, builder.fmul(scale, value, flags=may_fuse), flags=may_fuse)


def _lanes(value: ir.Value) -> int:
    return getattr(value.type, "count", 1)


def _mask_as_bits(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    """Return a vector of up to 64 bools as the lowest bits of an int64."""
    return builder.zext(builder.bitcast(mask, ir.IntType(_lanes(mask))), I64)


def convert(
    builder: ir.IRBuilder, value: ir.Value, source: types.Type, target: types.Type
) -> ir.Value:
    """Convert a scalar or vector between Numba dtypes as `Tensor.to` does."""
    if source == target:
        return value
    lanes = _lanes(value)
    result = vector(storage(target), lanes)
    if isinstance(source, types.Record):
        bits = builder.zext(value, vector(I32, lanes))
        decode = _decode_bfloat16 if "bfloat16" in source.fields else _decode_float16
        return convert(builder, decode(builder, bits), types.float32, target)
    if isinstance(target, types.Record):
        encode = _encode_bfloat16 if "bfloat16" in target.fields else _encode_float16
        return builder.trunc(
            encode(builder, convert(builder, value, source, types.float32)), result
        )

    zero = ir.Constant(value.type, None)
    if target == types.boolean:
        compare = builder.fcmp_unordered if source in types.real_domain else builder.icmp_unsigned
        return builder.zext(compare("!=", value, zero), result)
    if source in types.real_domain and target in types.real_domain:
        resize = builder.fpext if target == types.float64 else builder.fptrunc
        return resize(value, result)
    if source in types.real_domain:
        whole = builder.fptosi(value, vector(I64, lanes))
        if target == types.uint64:  # negative numbers wrap, as they do for the narrower types
            is_negative = builder.fcmp_ordered("<", value, zero)
            whole = builder.select(is_negative, whole, builder.fptoui(value, whole.type))
        return convert(builder, whole, types.int64, target)

    is_signed = source in types.signed_domain
    if target in types.real_domain:
        to_float = builder.sitofp if is_signed else builder.uitofp
        return to_float(value, result)
    if storage(target).width <= storage(source).width:
        return builder.trunc(value, result)
    extend = builder.sext if is_signed else builder.zext
    return extend(value, result)


# LLVM's own half type calls library routines on some processors, and the JIT may lack them. So the
# functions below work on bits. A 16-bit float lies in the low half of a 32-bit integer.

_BIAS_GAP = 112 << 23  # between the exponents of float16 and float32, in the place of the latter's
_HALF_INFINITY = 0x7C00


def _decode_bfloat16(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(bits, bits.type(16)), vector(F32, _lanes(bits)))


def _decode_float16(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    ints, floats = bits.type, vector(F32, _lanes(bits))
    magnitude = builder.and_(bits, ints(0x7FFF))
    sign = builder.shl(builder.xor(bits, magnitude), ints(16))

    is_finite = builder.icmp_signed("<", magnitude, ints(_HALF_INFINITY))
    bias = builder.select(is_finite, ints(_BIAS_GAP), ints(2 * _BIAS_GAP))
    normal = builder.add(builder.shl(magnitude, ints(13)), bias)
    subnormal = builder.fmul(builder.sitofp(magnitude, floats), floats(2.0**-24))
    is_subnormal = builder.icmp_signed("<", magnitude, ints(0x0400))
    unsigned = builder.select(is_subnormal, builder.bitcast(subnormal, ints), normal)
    return builder.bitcast(builder.or_(unsigned, sign), floats)


def _encode_bfloat16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    ints = vector(I32, _lanes(value))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.select(
        is_nan, ints(0x7FC0), _round_off(builder, builder.bitcast(value, ints), 16)
    )


def _encode_float16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    ints, floats = vector(I32, _lanes(value)), value.type
    bits = builder.bitcast(value, ints)
    magnitude = builder.and_(bits, ints(0x7FFFFFFF))
    sign = builder.lshr(builder.xor(bits, magnitude), ints(16))

    normal = _round_off(builder, builder.sub(magnitude, ints(_BIAS_GAP)), 13)
    # Adding 0.5 makes the hardware round to a multiple of 2**-24, the smallest subnormal.
    plus_half = builder.fadd(builder.bitcast(magnitude, floats), floats(0.5))
    subnormal = builder.sub(builder.bitcast(plus_half, ints), ints(126 << 23))
    is_subnormal = builder.icmp_signed("<", magnitude, ints(113 << 23))
    half = builder.select(is_subnormal, subnormal, normal)

    is_finite = builder.icmp_signed("<", half, ints(_HALF_INFINITY))
    half = builder.select(is_finite, half, ints(_HALF_INFINITY))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.or_(builder.select(is_nan, ints(0x7E00), half), sign)


def _round_off(builder: ir.IRBuilder, number: ir.Value, places: int) -> ir.Value:
    """Drop the lowest `places` bits of integers, rounding to the nearest and ties to even."""
    ints = number.type
    is_odd = builder.and_(builder.lshr(number, ints(places)), ints(1))
    just_under_half = ints((1 << (places - 1)) - 1)
    return builder.lshr(builder.add(builder.add(number, is_odd), just_under_half), ints(places))


@intrinsic
def pointer(_: object, address: types.Type, like: types.Type) -> Lowering:
    """Return an integer address as a pointer to elements of the type of the array `like`."""
    kind = types.CPointer(like.dtype)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return kind(types.int64, like), generate


@intrinsic
def load(_: object, array: types.Type, index: types.Type) -> Lowering:
    """`array[index]`, with 16-bit floats as float32 and bools as uint8."""
    dtype = types.uint8 if array.dtype == types.boolean else widened(array.dtype)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        array, index = operands(context, builder, signature, args)
        return array.read(index, dtype)

    return dtype(array, index), generate


@intrinsic
def zero_of(_: object, array: types.Type) -> Lowering:
    """Zero, in the type that `load` gives for an array of numbers."""
    dtype = widened(array.dtype)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        return context.get_constant_null(dtype)

    return dtype(array), generate


@intrinsic
def store(_: object, array: types.Type, index: types.Type, value: types.Type) -> Lowering:
    """`array[index] = value`, converted."""
    dtype = types.unliteral(value)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> None:
        array, index, _ = operands(context, builder, signature, args)
        array.write(index, context.get_value_as_data(builder, dtype, args[2]), dtype)

    return types.void(array, index, dtype), generate


@intrinsic(prefer_literal=True)
def move(
    _: object,
    source: types.Type,
    start: types.Type,
    target: types.Type,
    offset: types.Type,
    lanes: types.IntegerLiteral,
) -> Lowering:
    """`target[offset:offset + lanes] = source[start:start + lanes]`, converted.

    `lanes` must be a constant.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> None:
        source, start, target, offset, _ = operands(context, builder, signature, args)
        elements = source.read(start, source.dtype, lanes.literal_value)
        target.write(offset, elements, source.dtype)

    return types.void(source, start, target, offset, lanes), generate


@intrinsic
def move_within(
    _: object, array: types.Type, start: types.Type, offset: types.Type, count: types.Type
) -> Lowering:
    """`array[offset:offset + count] = array[start:start + count]`. The two may overlap."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> None:
        array, start, offset, count = operands(context, builder, signature, args)
        source, target = array.address(start), array.address(offset)
        cgutils.raw_memmove(builder, target, source, count, array.itemsize)

    return types.void(array, start, offset, count), generate


@intrinsic(prefer_literal=True)
def fill(
    _: object,
    target: types.Type,
    offset: types.Type,
    value: types.Type,
    lanes: types.IntegerLiteral,
) -> Lowering:
    """`target[offset:offset + lanes] = value`, for an integer value and constant `lanes`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> None:
        target, offset, value, _ = operands(context, builder, signature, args)
        target.write(offset, splat(builder, value, lanes.literal_value), types.int64)

    return types.void(target, offset, value, lanes), generate


@intrinsic(prefer_literal=True)
def compress(
    _: object,
    source: types.Type,
    flags: types.Type,
    start: types.Type,
    target: types.Type,
    offset: types.Type,
    lanes: types.IntegerLiteral,
) -> Lowering:
    """Copy those of `lanes` elements from `start` on whose flag is set, and return their number.

    `target` has the type of `source`, and room for all of them. `lanes` must be a constant.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        source, flags, start, target, offset, _ = operands(context, builder, signature, args)
        count = lanes.literal_value
        data = source.read(start, source.dtype, count)
        flag_bytes = flags.read(start, flags.dtype, count)
        mask = builder.icmp_unsigned("!=", flag_bytes, ir.Constant(flag_bytes.type, None))
        if count == 16 and source.itemsize == 4 and HAS_AVX_512:
            # Within a register: some processors take a hundred cycles for a compressing store.
            name = "llvm.x86.avx512.mask.compress.v16i32"
            kept = call_llvm(builder, name, data.type, [data, data, mask])
            target.write(offset, kept, target.dtype)
        else:
            for lane in map(I32, range(count)):
                builder.store(builder.extract_element(data, lane), target.address(offset))
                is_kept = builder.zext(builder.extract_element(mask, lane), I64)
                offset = builder.add(offset, is_kept)
        return builder.ctpop(_mask_as_bits(builder, mask))

    return types.int64(source, flags, start, target, offset, lanes), generate


@intrinsic
def stream(
    _: object, source: types.Type, start: types.Type, target: types.Type, offset: types.Type
) -> Lowering:
    """Like `move` with `STREAM_LANES`, but past the cache. Call `fence` after the last one.

    The target's address must be a multiple of `STREAM_LANES` times its element size.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> None:
        source, start, target, offset = operands(context, builder, signature, args)
        value = source.read(start, target.dtype, STREAM_LANES)
        address = target.address(offset, STREAM_LANES)
        written = builder.store(value, address, align=STREAM_LANES * target.itemsize)
        written.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.void(source, start, target, offset), generate


@intrinsic
def fence(_: object) -> Lowering:
    """Make what this thread has streamed visible to the others."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def select(_: object, condition: types.Type, if_true: types.Type, if_false: types.Type) -> Lowering:
    """`if_true if condition else if_false` for integers, never turned into a branch."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        chosen = builder.select(*args)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), generate


@intrinsic
def prefetch(_: object, array: types.Type, index: types.Type) -> Lowering:
    """Start loading `array[index]` into the cache. Any index is safe."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> None:
        array, index = operands(context, builder, signature, args)
        array.prefetch(index)

    return types.void(array, index), generate


@intrinsic(prefer_literal=True)
def falls(_: object, array: types.Type, index: types.Type, lanes: types.IntegerLiteral) -> Lowering:
    """Return a bit for each of `lanes` integers from `index` on, set unless the next is larger.

    `lanes` must be a constant above 1.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        array, index, _ = operands(context, builder, signature, args)
        count = lanes.literal_value
        numbers = array.read(index, array.dtype, count)
        successors = array.read(builder.add(index, I64(1)), array.dtype, count)
        compare = builder.icmp_signed if array.dtype.signed else builder.icmp_unsigned
        return _mask_as_bits(builder, compare(">=", numbers, successors))

    return types.int64(array, index, lanes), generate


@intrinsic(prefer_literal=True)
def matches(
    _: object, array: types.Type, index: types.Type, value: types.Type, lanes: types.IntegerLiteral
) -> Lowering:
    """Return a bit for each of `lanes` integers from `index` on, set where it equals `value`.

    `lanes` must be a constant above 1.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        array, index, value, _ = operands(context, builder, signature, args)
        count = lanes.literal_value
        wanted = splat(builder, convert(builder, value, types.int64, array.dtype), count)
        is_equal = builder.icmp_unsigned("==", array.read(index, array.dtype, count), wanted)
        return _mask_as_bits(builder, is_equal)

    return types.int64(array, index, value, lanes), generate


@intrinsic(prefer_literal=True)
def exceeds(
    _: object, array: types.Type, index: types.Type, bound: types.Type, lanes: types.IntegerLiteral
) -> Lowering:
    """Return a bit for each of `lanes` floats from `index` on, set unless it is at most `bound`.

    `lanes` must be a constant above 1.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        array_value, index_value, bound_value, _ = args
        count = lanes.literal_value
        dtype = widened(array.dtype)
        floats = Buffer(context, builder, array, array_value).read(index_value, dtype, count)
        bounds = splat(builder, convert(builder, bound_value, bound, dtype), count)
        return _mask_as_bits(builder, builder.fcmp_unordered(">", floats, bounds))

    return types.int64(array, types.int64, bound, lanes), generate


@intrinsic
def trailing_zeros(_: object, bits: types.Type) -> Lowering:
    """The position of the lowest set bit of an int64, or 64."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.int64(types.int64), generate


@intrinsic
def bit_length(_: object, bits: types.Type) -> Lowering:
    """The number of bits that an int64 needs when it is read as unsigned."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        return builder.sub(I64(64), builder.ctlz(args[0], cgutils.false_bit))

    return types.int64(types.int64), generate


@intrinsic
def bit_count(_: object, bits: types.Type) -> Lowering:
    """The number of set bits in an int64."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        return builder.ctpop(args[0])

    return types.int64(types.int64), generate


@intrinsic
def lowest_bits(_: object, count: types.Type) -> Lowering:
    """An int64 whose lowest `count` bits are set. `count` must be from 0 to 63."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        return builder.not_(builder.shl(I64(-1), args[0]))

    return types.int64(types.int64), generate
