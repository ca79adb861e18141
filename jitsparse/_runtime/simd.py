"""Portable LLVM for what Numba lacks: explicit vectors, 16-bit floats and prefetching.

The intrinsics take arrays, which they index as if flat, or pointers. They neither check bounds nor
wrap negative indices.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

#: What an intrinsic's typing function returns: a signature and a code generator.
Lowering = tuple[Any, Callable[..., Any]]
#: Within a kernel, a typed address that `load`, `store` and `move` index like an array.
Pointer = Any

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()

STREAM_LANES = 16  # a cache line of 32-bit elements


class Buffer:
    """A kernel's array or pointer, as the code being generated sees it."""

    def __init__(self, context: Any, builder: ir.IRBuilder, kind: Any, array: ir.Value) -> None:
        self.builder = builder
        self.dtype = kind.dtype
        self.element = storage(kind.dtype)
        self.itemsize = context.get_abi_sizeof(self.element)
        if isinstance(kind, types.Array):
            array = context.make_array(kind)(context, builder, array).data
        self.data = builder.bitcast(array, self.element.as_pointer())

    def address(self, index: ir.Value, lanes: int = 1) -> ir.Value:
        pointer = self.builder.gep(self.data, [index])
        return self.builder.bitcast(pointer, vector(self.element, lanes).as_pointer())

    def read(self, index: ir.Value, dtype: Any, lanes: int = 1) -> ir.Value:
        """Load `lanes` elements, converted to `dtype`."""
        value = self.builder.load(self.address(index, lanes), align=self.itemsize)
        return convert(self.builder, value, self.dtype, dtype)

    def write(self, index: ir.Value, value: ir.Value, dtype: Any) -> None:
        """Convert a scalar or vector from `dtype` and store it."""
        value = convert(self.builder, value, dtype, self.dtype)
        self.builder.store(value, self.address(index, _lanes(value)), align=self.itemsize)

    def prefetch(self, index: ir.Value) -> None:
        """Start loading an element's cache line. Any index is safe."""
        pointer = self.builder.bitcast(self.address(index), I8.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        self.builder.call(function, [pointer, I32(0), I32(3), I32(1)])  # read, keep, data


def operands(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> list[Any]:
    """Return an intrinsic's arguments: arrays as `Buffer`s, and integers widened to 64 bits."""
    return [
        Buffer(context, builder, kind, arg)
        if isinstance(kind, types.Array | types.CPointer)
        else context.cast(builder, arg, kind, types.int64)
        for kind, arg in zip(signature.args, args, strict=True)
    ]


def storage(dtype: Any) -> ir.Type:
    """Return the LLVM type that holds one element of a Numba dtype in memory."""
    if isinstance(dtype, types.Record):
        return I16
    if isinstance(dtype, types.Float):
        return F32 if dtype.bitwidth == 32 else F64
    return I8 if dtype == types.boolean else ir.IntType(dtype.bitwidth)


def widened(dtype: Any) -> Any:
    """Return the type to compute in: float32 for 16-bit floats, and otherwise `dtype`."""
    return types.float32 if isinstance(dtype, types.Record) else dtype


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def splat(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    """Repeat a scalar in every lane."""
    if lanes == 1:
        return value
    blank = ir.Constant(vector(value.type, lanes), ir.Undefined)
    first = builder.insert_element(blank, value, I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(vector(I32, lanes), None))


def _lanes(value: ir.Value) -> int:
    return getattr(value.type, "count", 1)


def convert(builder: ir.IRBuilder, value: ir.Value, source: Any, target: Any) -> ir.Value:
    """Convert a scalar or vector between Numba dtypes as `Tensor.to` does."""
    if source == target:
        return value
    lanes = _lanes(value)
    result = vector(storage(target), lanes)
    if isinstance(source, types.Record):
        wide = _decode(
            builder, builder.zext(value, vector(I32, lanes)), "bfloat16" in source.fields
        )
        return convert(builder, wide, types.float32, target)
    if isinstance(target, types.Record):
        wide = convert(builder, value, source, types.float32)
        return builder.trunc(_encode(builder, wide, "bfloat16" in target.fields), result)
    if target == types.boolean:
        compare = builder.fcmp_unordered if source in types.real_domain else builder.icmp_unsigned
        return builder.zext(compare("!=", value, ir.Constant(value.type, None)), result)
    if source in types.real_domain:
        if target in types.real_domain:
            return (builder.fpext if target == types.float64 else builder.fptrunc)(value, result)
        whole = builder.fptosi(value, vector(I64, lanes))
        if target == types.uint64:  # negative numbers wrap, as they do for the narrower types
            negative = builder.fcmp_ordered("<", value, ir.Constant(value.type, None))
            whole = builder.select(negative, whole, builder.fptoui(value, whole.type))
        return convert(builder, whole, types.int64, target)
    signed = source in types.signed_domain
    if target in types.real_domain:
        return (builder.sitofp if signed else builder.uitofp)(value, result)
    if storage(target).width <= storage(source).width:
        return builder.trunc(value, result)
    return (builder.sext if signed else builder.zext)(value, result)


# LLVM's own half type calls library routines on some processors, and the JIT may lack them. So
# the two functions below work on bits. 112 is the difference between the exponent biases.


def _decode(b: ir.IRBuilder, bits: ir.Value, bfloat: bool) -> ir.Value:
    """Turn 16-bit floats, held in the low half of 32-bit integers, into float32."""
    ints, floats = bits.type, vector(F32, _lanes(bits))
    if bfloat:
        return b.bitcast(b.shl(bits, ints(16)), floats)
    magnitude = b.and_(bits, ints(0x7FFF))
    finite = b.icmp_signed("<", magnitude, ints(0x7C00))
    normal = b.add(b.shl(magnitude, ints(13)), b.select(finite, ints(112 << 23), ints(224 << 23)))
    subnormal = b.bitcast(b.fmul(b.sitofp(magnitude, floats), floats(2.0**-24)), ints)
    value = b.select(b.icmp_signed("<", magnitude, ints(0x0400)), subnormal, normal)
    return b.bitcast(b.or_(value, b.shl(b.xor(bits, magnitude), ints(16))), floats)


def _encode(b: ir.IRBuilder, value: ir.Value, bfloat: bool) -> ir.Value:
    """Round float32 to 16-bit floats, ties to even, in the low half of 32-bit integers."""
    ints, floats = vector(I32, _lanes(value)), value.type
    bits = b.bitcast(value, ints)
    is_nan = b.fcmp_unordered("uno", value, value)

    def drop(number: ir.Value, places: int) -> ir.Value:
        odd = b.and_(b.lshr(number, ints(places)), ints(1))
        return b.lshr(b.add(b.add(number, odd), ints((1 << places - 1) - 1)), ints(places))

    if bfloat:
        return b.select(is_nan, ints(0x7FC0), drop(bits, 16))
    magnitude = b.and_(bits, ints(0x7FFFFFFF))
    normal = drop(b.sub(magnitude, ints(112 << 23)), 13)
    # Adding 0.5 makes the hardware round to a multiple of 2**-24, the smallest subnormal.
    aligned = b.bitcast(b.fadd(b.bitcast(magnitude, floats), floats(0.5)), ints)
    tiny = b.icmp_signed("<", magnitude, ints(113 << 23))
    half = b.select(tiny, b.sub(aligned, ints(126 << 23)), normal)
    half = b.select(b.icmp_signed("<", half, ints(0x7C00)), half, ints(0x7C00))
    half = b.select(is_nan, ints(0x7E00), half)
    return b.or_(half, b.lshr(b.xor(bits, magnitude), ints(16)))


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Lowering:
    """Return an integer address as a pointer to elements of the type of the array `like`."""
    kind = types.CPointer(like.dtype)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return kind(types.int64, like), generate


@intrinsic
def load(_: Any, array: Any, index: Any) -> Lowering:
    """`array[index]`, with 16-bit floats as float32 and bools as uint8."""
    dtype = types.uint8 if array.dtype == types.boolean else widened(array.dtype)

    def generate(*call: Any) -> ir.Value:
        array, index = operands(*call)
        return array.read(index, dtype)

    return dtype(array, index), generate


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Lowering:
    """`array[index] = value`, converted."""
    dtype = types.unliteral(value)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        array, index, _ = operands(context, builder, signature, args)
        array.write(index, context.get_value_as_data(builder, dtype, args[2]), dtype)

    return types.void(array, index, dtype), generate


@intrinsic(prefer_literal=True)
def move(_: Any, source: Any, start: Any, target: Any, offset: Any, lanes: Any) -> Lowering:
    """`target[offset:offset + lanes] = source[start:start + lanes]`, converted.

    `lanes` must be a constant.
    """

    def generate(*call: Any) -> None:
        source, start, target, offset, _ = operands(*call)
        target.write(offset, source.read(start, source.dtype, lanes.literal_value), source.dtype)

    return types.void(source, start, target, offset, lanes), generate


@intrinsic(prefer_literal=True)
def fill(_: Any, target: Any, offset: Any, value: Any, lanes: Any) -> Lowering:
    """`target[offset:offset + lanes] = value`, for an integer value and constant `lanes`."""

    def generate(*call: Any) -> None:
        target, offset, value, _ = operands(*call)
        target.write(offset, splat(target.builder, value, lanes.literal_value), types.int64)

    return types.void(target, offset, value, lanes), generate


@intrinsic(prefer_literal=True)
def compress(
    _: Any, source: Any, flags: Any, start: Any, target: Any, offset: Any, lanes: Any
) -> Lowering:
    """Copy those of `lanes` elements from `start` on whose flag is set, and return their number.

    `target` has the type of `source`, and room for all of them. `lanes` must be a constant.
    """

    def generate(context: Any, b: ir.IRBuilder, *call: Any) -> ir.Value:
        source, flags, start, target, offset, _ = operands(context, b, *call)
        count, bits = lanes.literal_value, 8 * source.itemsize
        own, data = flags.read(start, flags.dtype, count), source.read(start, source.dtype, count)
        mask = b.icmp_unsigned("!=", own, ir.Constant(own.type, None))
        if (count, bits) == (16, 32) and "+avx512f" in context.codegen().magic_tuple()[2]:
            # Within a register: some processors take a hundred cycles for a compressing store.
            kind = ir.FunctionType(data.type, [data.type, data.type, mask.type])
            name = f"llvm.x86.avx512.mask.compress.v{count}i{bits}"
            function = cgutils.get_or_insert_function(b.module, kind, name)
            target.write(offset, b.call(function, [data, data, mask]), target.dtype)
        else:
            for lane in map(I32, range(count)):
                b.store(b.extract_element(data, lane), target.address(offset))
                offset = b.add(offset, b.zext(b.extract_element(mask, lane), I64))
        return b.zext(b.ctpop(b.bitcast(mask, ir.IntType(count))), I64)

    return types.int64(source, flags, start, target, offset, lanes), generate


@intrinsic
def stream(_: Any, source: Any, start: Any, target: Any, offset: Any) -> Lowering:
    """Like `move` with `STREAM_LANES`, but past the cache. Call `fence` after the last one.

    The target's address must be a multiple of `STREAM_LANES` times its element size.
    """

    def generate(*call: Any) -> None:
        source, start, target, offset = operands(*call)
        b, value = target.builder, source.read(start, target.dtype, STREAM_LANES)
        address = target.address(offset, STREAM_LANES)
        written = b.store(value, address, align=STREAM_LANES * target.itemsize)
        written.set_metadata("nontemporal", b.module.add_metadata([I32(1)]))

    return types.void(source, start, target, offset), generate


@intrinsic
def fence(_: Any) -> Lowering:
    """Make what this thread has streamed visible to the others."""

    def generate(context: Any, builder: ir.IRBuilder, *_: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def choose(_: Any, condition: Any, this: Any, that: Any) -> Lowering:
    """`this if condition else that` for integers, never turned into a branch."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        chosen = builder.select(*args)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Lowering:
    """Start loading `array[index]` into the cache. Any index is safe."""

    def generate(*call: Any) -> None:
        array, index = operands(*call)
        array.prefetch(index)

    return types.void(array, index), generate


@intrinsic(prefer_literal=True)
def ascends(_: Any, array: Any, index: Any, lanes: Any) -> Lowering:
    """Tell whether each of `lanes` integers from `index` on is below its successor.

    `lanes` must be a constant above 1.
    """

    def generate(*call: Any) -> ir.Value:
        array, index, _ = operands(*call)
        b, count = array.builder, lanes.literal_value
        these, following = (
            array.read(i, array.dtype, count) for i in (index, b.add(index, I64(1)))
        )
        compare = b.icmp_signed if array.dtype.signed else b.icmp_unsigned
        mask = b.bitcast(compare(">=", these, following), ir.IntType(count))
        return b.icmp_unsigned("==", mask, mask.type(0))

    return types.boolean(array, index, lanes), generate


@intrinsic(prefer_literal=True)
def matches(_: Any, array: Any, index: Any, value: Any, lanes: Any) -> Lowering:
    """Return a bit for each of `lanes` integers from `index` on, set where it equals `value`.

    `lanes` must be a constant above 1.
    """

    def generate(*call: Any) -> ir.Value:
        array, index, value, _ = operands(*call)
        b, count = array.builder, lanes.literal_value
        wanted = splat(b, convert(b, value, types.int64, array.dtype), count)
        equal = b.icmp_unsigned("==", array.read(index, array.dtype, count), wanted)
        return b.zext(b.bitcast(equal, ir.IntType(count)), I64)

    return types.int64(array, index, value, lanes), generate


@intrinsic(prefer_literal=True)
def exceeds(_: Any, array: Any, index: Any, bound: Any, lanes: Any) -> Lowering:
    """Return a bit for each of `lanes` floats from `index` on, set unless it is at most `bound`.

    `lanes` must be a constant above 1.
    """

    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        floats, count = Buffer(context, b, array, args[0]), lanes.literal_value
        dtype = widened(array.dtype)
        bounds = splat(b, convert(b, args[2], bound, dtype), count)
        above = b.fcmp_unordered(">", floats.read(args[1], dtype, count), bounds)
        return b.zext(b.bitcast(above, ir.IntType(count)), I64)

    return types.int64(array, types.int64, bound, lanes), generate


@intrinsic
def trailing_zeros(_: Any, bits: Any) -> Lowering:
    """The position of the lowest set bit of an int64, or 64."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.int64(types.int64), generate


@intrinsic
def bit_length(_: Any, bits: Any) -> Lowering:
    """The number of bits that an int64 needs when it is read as unsigned."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        return builder.sub(I64(64), builder.ctlz(args[0], cgutils.false_bit))

    return types.int64(types.int64), generate


@intrinsic
def bit_count(_: Any, bits: Any) -> Lowering:
    """The number of set bits in an int64."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        return builder.ctpop(args[0])

    return types.int64(types.int64), generate
