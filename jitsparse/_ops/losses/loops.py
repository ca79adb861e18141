"""The formulas as compiled loops. The kernel calls them by address, so all losses share it."""

import functools
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jitsparse._ops.losses import formulas
from jitsparse._runtime.cpu import In, kernel
from jitsparse._runtime.dtypes import DTYPES
from jitsparse._runtime.lanes import Lanes
from jitsparse._runtime.simd import F64, I8, I64, Buffer, Lowering, convert, splat

TILE = 2048  # columns
STRIDE = TILE + 16  # between the rows of scratch memory, so that they share no cache set
LANES, WIDE_LANES = 16, 8

#: A loop takes the targets, three operands, its results' place and a place to prefetch. Then come
#: the number of elements, and the three facts that normalise a row.
_LOOP = ir.FunctionType(I64, [*[I8.as_pointer()] * 6, I64, F64, F64, F64])


@functools.cache
def loops_of(name: str, slopes: bool, *dtypes: torch.dtype) -> tuple[int, int, int, int]:
    """Return the addresses of the loops for zeros, small counts, entries and powers, or 0 for none.

    They compute the loss `name`, or its `slopes`. `dtypes` are those of the targets and of the
    three operands. The sum of the powers is what normalises a row.
    """
    suffix = "_slopes" if slopes else ""
    tag = np.empty(0, [(f"{name}.{suffix}", np.uint8)])  # a type, so each is compiled by itself
    return _compiled(tag, *(np.empty(0, DTYPES[dtype]) for dtype in dtypes))


@kernel
def _compiled(tag: In, targets: In, x: In, a: In, b: In) -> Any:
    return _define(tag, targets, (x, a, b))


@intrinsic
def _define(_: Any, tag: Any, targets: Any, operands: Any) -> Lowering:
    (name, suffix), real = tag.dtype.members[0][0].split("."), targets.dtype
    loss, direct, gathered = getattr(formulas, name), [own.dtype for own in operands], [real] * 4
    has_few, normalises = hasattr(loss, "few"), loss is formulas.Categorical
    loops = [
        (getattr(loss, "zero" + suffix), direct, real),
        has_few and (getattr(loss, "few" + suffix), gathered, real),
        (getattr(loss, "entry" + suffix), gathered, types.float64 if has_few else real),
        normalises and (loss.zero_slopes, direct, real),
    ]
    result = types.UniTuple(types.int64, len(loops))

    def generate(context: Any, b: ir.IRBuilder, *_: Any) -> ir.Value:
        defined = (own and _loop(context, b.module, normalises, real, *own) for own in loops)
        addresses = [b.ptrtoint(own, I64) if own else I64(0) for own in defined]
        return context.make_tuple(b, result, addresses)

    return result(tag, targets, operands), generate


def _loop(
    context: Any, module: ir.Module, normalises: bool, stored: Any, formula: Any, dtypes: list,
    real: Any,
) -> ir.Function:  # fmt: skip
    """Define a loop that computes in `real`. It writes its results `STRIDE` apart, and counts them.

    Gathered entries lie in scratch memory, so it may run on past them to the end of a vector.
    """
    function = ir.Function(module, _LOOP, module.get_unique_name("formula"))
    function.linkage, b = "internal", ir.IRBuilder(function.append_basic_block())
    *pointers, size, largest, logsumexp, total = function.args
    typed = zip([*dtypes, stored, dtypes[-3]], pointers[4 - len(dtypes) :], strict=True)
    *sources, out, ahead = (Buffer(context, b, types.CPointer(dtype), own) for dtype, own in typed)

    def apply(at: ir.Value, count: int) -> int:
        given = [Lanes(b, source.read(at, real, count)) for source in sources]
        if normalises:
            facts = (convert(b, own, types.float64, real) for own in (largest, logsumexp, total))
            shift, *others = (Lanes(b, splat(b, own, count)) for own in facts)
            given[-3:] = given[-3] - shift, *others
        results = formula(*given)
        for i, result in enumerate(results := results if isinstance(results, tuple) else [results]):
            out.write(b.add(at, I64(i * STRIDE)), result.value, real)
        return len(results)

    is_gathered, lanes = len(dtypes) == 4, LANES if real is stored else WIDE_LANES
    stop = size if is_gathered else b.and_(size, I64(-lanes))
    with cgutils.for_range_slice(b, I64(0), stop, I64(lanes)) as (at, _):
        if not is_gathered:
            sources[0].prefetch(b.add(at, I64(TILE)))
            ahead.prefetch(at)
        count = apply(at, lanes)
    if not is_gathered:
        with cgutils.for_range_slice(b, stop, size, I64(1)) as (at, _):
            apply(at, 1)
    b.ret(I64(count))
    return function


@intrinsic
def run_loop(_: Any, address: Any, pointers: Any, size: Any, facts: Any) -> Lowering:
    """Call a loop, and return the number of its results for each element."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        places = [b.bitcast(own, I8.as_pointer()) for own in cgutils.unpack_tuple(b, args[1])]
        given = *places, args[2], *cgutils.unpack_tuple(b, args[3])
        return b.call(b.inttoptr(args[0], _LOOP.as_pointer()), given)

    return types.int64(types.int64, pointers, types.int64, facts), generate
