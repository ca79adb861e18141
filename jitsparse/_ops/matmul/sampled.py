"""The Numba kernel of the sampled product: one dot product for each entry."""

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from jitsparse._compat.numba_codegen import BaseContext, Signature, cgutils
from jitsparse._ops.matmul.pattern import Pattern
from jitsparse._ops.structure.checks import is_outside, is_sound_indptr
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_rows, parts_for
from jitsparse._runtime.simd import (
    I32,
    I64,
    VECTOR_BYTES,
    Buffer,
    Lowering,
    add_scaled,
    load,
    members,
    prefetch,
    splat,
    storage,
    store,
    vector,
    widened,
)

TOGETHER = 4  # entries, which share the loads of their row and the summing of their lanes
AHEAD = 16  # entries by which the rows of `right` are prefetched
PREFETCHED_LINES = 4  # of such a row; the hardware follows a longer one by itself


def sampled_product(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """Return the elements of `left @ right.T` at the entries, for contiguous operands."""
    indptr, indices, _, _ = pattern
    nnz = indices.numel()
    out = memory.new_tensor((nnz,), left.dtype)
    parts = parts_for(nnz * (4 + left.shape[1] // 8))
    prefetches = right.nbytes > memory.CACHED
    if not _sample(parts, indptr, indices, left, right, prefetches, out):
        pattern.raise_invalid()
    return out


@parallel
def _sample(
    part: int, parts: int, indptr: In, indices: In, left: In, right: In, prefetches: bool, out: Out
) -> bool:
    """Write for each entry the dot product of its row of `left` and its column's of `right`."""
    if not (len(indptr) == len(left) + 1 and is_sound_indptr(indptr, len(indices))):
        return False
    n_columns, width = right.shape
    for row in range(*part_rows(indptr, part, parts)):
        last = load(indptr, row + 1) - 1
        for first in range(load(indptr, row), last + 1, TOGETHER):
            if prefetches:
                _prefetch_row(indices, first, right)
            if first == last:
                column = load(indices, first)
                if is_outside(column, n_columns):
                    return False
                store(out, first, _dot_products((left, row, right, width), (column,))[0])
                continue
            # Where too few entries remain, the last is repeated.
            second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
            if prefetches:
                for entry in second, third, fourth:
                    _prefetch_row(indices, entry, right)
            columns = (
                load(indices, first),
                load(indices, second),
                load(indices, third),
                load(indices, fourth),
            )
            for column in columns:
                if is_outside(column, n_columns):
                    return False
            products = _dot_products((left, row, right, width), columns)
            store(out, first, products[0])
            store(out, second, products[1])
            store(out, third, products[2])
            store(out, fourth, products[3])
    return True


@helper
def _prefetch_row(indices: np.ndarray, entry: int, right: np.ndarray) -> None:
    """Start loading the row of `right` that the entry `AHEAD` of this one names."""
    width = right.shape[1]
    column = load(indices, min(entry + AHEAD, len(indices) - 1))
    if abs(column - load(indices, entry)) > AHEAD:  # the hardware finds neighbouring rows
        for line in range(PREFETCHED_LINES):
            prefetch(right, column * width + min(line * memory.LINE // right.itemsize, width - 1))


@intrinsic
def _dot_products(_: object, factors: types.Tuple, columns: types.UniTuple) -> Lowering:
    """Return `left[row] @ right[column]` for one column, or for each of `TOGETHER`.

    `factors` holds `left`, `row`, `right` and the width of both arrays.
    """
    dtype = widened(factors[0].dtype)
    result_type = types.UniTuple(dtype, len(columns))

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        left, row, right, width = members(context, builder, factors, args[0])
        left_row = left.from_element(builder.mul(row, width))
        right_rows = [
            right.from_element(builder.mul(column, width))
            for column in members(context, builder, columns, args[1])
        ]
        zeros = context.get_constant_null(result_type)
        result = cgutils.alloca_once_value(builder, zeros)
        done = builder.append_basic_block("done")
        widest = VECTOR_BYTES * 8 // dtype.bitwidth
        for lanes in sorted({widest, TOGETHER, 1}, reverse=True):  # the widest that fits a row
            with builder.if_then(builder.icmp_signed(">=", width, I64(lanes))):
                sums = _sums_by_lane(left_row, right_rows, width, lanes)
                totals = _add_up_lanes(builder, sums, lanes)
                builder.store(context.make_tuple(builder, result_type, totals), result)
                builder.branch(done)
        builder.branch(done)
        builder.position_at_end(done)
        return builder.load(result)

    return result_type(factors, columns), generate


def _sums_by_lane(
    left_row: Buffer, right_rows: list[Buffer], width: ir.Value, lanes: int
) -> list[ir.Value]:
    """Generate, for each of the right rows, a vector whose lanes add up to its dot product."""
    builder, dtype = left_row.builder, widened(left_row.dtype)
    zero = ir.Constant(vector(storage(dtype), lanes), None)
    sums = [cgutils.alloca_once_value(builder, zero) for _ in right_rows]

    def add_vectors(start: ir.Value, is_new: ir.Value | None = None) -> None:
        factor = left_row.read(start, dtype, lanes)
        for total, right_row in zip(sums, right_rows, strict=True):
            before = builder.load(total)
            after = add_scaled(builder, before, factor, right_row.read(start, dtype, lanes))
            builder.store(after if is_new is None else builder.select(is_new, after, before), total)

    n_left_over = builder.and_(width, I64(lanes - 1))
    whole_width = builder.sub(width, n_left_over)
    with cgutils.for_range_slice(builder, I64(0), whole_width, I64(lanes)) as (start, _):
        add_vectors(start)
    if lanes > 1:
        with builder.if_then(cgutils.is_not_null(builder, n_left_over)):
            # The last vector overlaps the one before it, so only its last lanes are new.
            from_the_end = ir.Constant(vector(I32, lanes), list(reversed(range(lanes))))
            n_new = splat(builder, builder.trunc(n_left_over, I32), lanes)
            is_new = builder.icmp_signed("<", from_the_end, n_new)
            add_vectors(builder.sub(width, I64(lanes)), is_new)
    return [builder.load(total) for total in sums]


def _add_up_lanes(builder: ir.IRBuilder, vectors: list[ir.Value], lanes: int) -> list[ir.Value]:
    """Generate the sum of the lanes of one vector, or of each of `TOGETHER`."""
    if lanes == 1:
        return vectors

    def add_neighbours(first: ir.Value, second: ir.Value) -> ir.Value:
        """Return the sums of neighbouring lanes: those of `first`, then those of `second`."""
        even = ir.Constant(vector(I32, lanes), list(range(0, 2 * lanes, 2)))
        odd = ir.Constant(vector(I32, lanes), list(range(1, 2 * lanes, 2)))
        halves = (builder.shuffle_vector(first, second, chosen) for chosen in (even, odd))
        return builder.fadd(*halves)

    joined = vectors[0]
    if len(vectors) == TOGETHER:
        joined = add_neighbours(add_neighbours(*vectors[:2]), add_neighbours(*vectors[2:]))
    lanes_each = lanes // len(vectors)
    while lanes_each > 1:
        joined = add_neighbours(joined, joined)
        lanes_each //= 2
    return [builder.extract_element(joined, I32(lane)) for lane in range(len(vectors))]
