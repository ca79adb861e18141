"""The formulas as compiled loops. The kernel calls them by address, so all losses share it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitsparse._compat.numba_codegen import BaseContext, Signature, cgutils
from jitsparse._ops.losses import formulas
from jitsparse._runtime.cpu import In, kernel
from jitsparse._runtime.dtypes import DTYPES
from jitsparse._runtime.lanes import Lanes
from jitsparse._runtime.simd import F64, I8, I64, Buffer, Lowering, convert, splat

TILE = 2048  # columns
STRIDE = TILE + 16  # between the rows of scratch memory, so that they share no cache set
LANES = 16
WIDE_LANES = 8  # for a loop that computes in float64 what is stored in float32

#: A loop takes pointers to the targets, three operands, its results and something to prefetch. Then
#: come the number of elements, and a row's largest element, its logsumexp and its targets' sum.
_LOOP = ir.FunctionType(I64, [*[I8.as_pointer()] * 6, I64, F64, F64, F64])


class _Loop(NamedTuple):
    """What one loop computes."""

    formula: Callable
    #: The types of the three operands, after that of the targets if it runs over gathered entries.
    dtypes: list[types.Type]
    computed_in: types.Type


@functools.cache
def loops_of(name: str, *dtypes: torch.dtype, slopes: bool) -> tuple[int, int, int, int]:
    """Return the addresses of the loops for zeros, small counts, entries and powers, or 0 for none.

    They compute the loss `name`, or its `slopes`. `dtypes` are those of the targets and of the
    three operands. The sum of the powers is what normalises a row.
    """
    suffix = "_slopes" if slopes else ""
    tag = np.empty(0, [(f"{name}.{suffix}", np.uint8)])  # a type, so each is compiled by itself
    return _compiled(tag, *(np.empty(0, DTYPES[dtype]) for dtype in dtypes))


@kernel
def _compiled(tag: In, targets: In, x: In, a: In, b: In) -> tuple[int, int, int, int]:
    """Return the loops' addresses. Only the types of the arguments matter."""
    return _define_loops(tag, targets, (x, a, b))


@intrinsic
def _define_loops(
    _: object, tag: types.Array, targets: types.Array, operands: types.Tuple
) -> Lowering:
    (tag_name,) = tag.dtype.fields
    name, suffix = tag_name.split(".")
    loss = getattr(formulas, name)
    real = targets.dtype
    in_place = [operand.dtype for operand in operands]
    gathered = [real] * 4
    normalises = loss is formulas.Categorical

    at_zeros = _Loop(getattr(loss, "zero" + suffix), in_place, real)
    at_entries = _Loop(getattr(loss, "entry" + suffix), gathered, real)
    at_small_counts = None
    if hasattr(loss, "few"):
        at_small_counts = _Loop(getattr(loss, "few" + suffix), gathered, real)
        at_entries = at_entries._replace(computed_in=types.float64)
    powers = _Loop(loss.zero_slopes, in_place, real) if normalises else None
    result_type = types.UniTuple(types.int64, 4)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        addresses = []
        for loop in at_zeros, at_small_counts, at_entries, powers:
            if loop is None:
                addresses.append(I64(0))
            else:
                function = _define(context, builder.module, loop, real, normalises=normalises)
                addresses.append(builder.ptrtoint(function, I64))
        return context.make_tuple(builder, result_type, addresses)

    return result_type(tag, targets, operands), generate


def _define(
    context: BaseContext, module: ir.Module, loop: _Loop, stored_in: types.Type, *, normalises: bool
) -> ir.Function:
    """Define a loop that writes its results `STRIDE` apart, and returns how many each element has.

    Gathered entries lie in scratch memory, so it may run on past them to the end of a vector.
    """
    function = ir.Function(module, _LOOP, module.get_unique_name("formula"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    *source_pointers, out_pointer, upcoming_pointer, size = function.args[:7]
    real = loop.computed_in
    is_gathered = len(loop.dtypes) == 4

    def buffer(dtype: types.Type, pointer: ir.Value) -> Buffer:
        return Buffer(context, builder, types.CPointer(dtype), pointer)

    sources = list(
        map(buffer, loop.dtypes, source_pointers if is_gathered else source_pointers[1:])
    )
    out = buffer(stored_in, out_pointer)
    upcoming = buffer(loop.dtypes[-3], upcoming_pointer)

    def apply(index: ir.Value, lanes: int) -> int:
        arguments = [Lanes(builder, source.read(index, real, lanes)) for source in sources]
        if normalises:
            numbers = [
                convert(builder, number, types.float64, real) for number in function.args[7:]
            ]
            largest, logsumexp, total = [Lanes(builder, splat(builder, n, lanes)) for n in numbers]
            arguments[-3:] = arguments[-3] - largest, logsumexp, total
        results = loop.formula(*arguments)
        if not isinstance(results, tuple):
            results = (results,)
        for number, result in enumerate(results):
            out.write(builder.add(index, I64(number * STRIDE)), result.value, real)
        return len(results)

    lanes = LANES if real is stored_in else WIDE_LANES
    vectors_end = size if is_gathered else builder.and_(size, I64(-lanes))
    with cgutils.for_range_slice(builder, I64(0), vectors_end, I64(lanes)) as (index, _):
        if not is_gathered:
            sources[0].prefetch(builder.add(index, I64(TILE)))
            upcoming.prefetch(index)
        n_results = apply(index, lanes)
    if not is_gathered:
        with cgutils.for_range_slice(builder, vectors_end, size, I64(1)) as (index, _):
            apply(index, 1)
    builder.ret(I64(n_results))
    return function


@intrinsic
def run_loop(
    _: object,
    address: types.Type,
    pointers: types.Tuple,
    size: types.Type,
    normalisers: types.Tuple,
) -> Lowering:
    """Call a loop, and return the number of its results for each element."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        address, pointers, size, normalisers = args
        untyped = [
            builder.bitcast(p, I8.as_pointer()) for p in cgutils.unpack_tuple(builder, pointers)
        ]
        arguments = [*untyped, size, *cgutils.unpack_tuple(builder, normalisers)]
        return builder.call(builder.inttoptr(address, _LOOP.as_pointer()), arguments)

    return types.int64(types.int64, pointers, types.int64, normalisers), generate
