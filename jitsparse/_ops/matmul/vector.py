"""The Numba kernel of a product with a vector."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import int64, types
from numba.extending import intrinsic, overload

from jitsparse._compat.numba_codegen import BaseContext, Signature, cgutils
from jitsparse._compat.numba_helpers import overload_options
from jitsparse._ops.matmul.pattern import Matrix
from jitsparse._ops.structure.checks import are_within, arrays_fit
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_rows, summing_helper
from jitsparse._runtime.memory import CACHED, LINE
from jitsparse._runtime.simd import (
    HAS_AVX_512,
    I8,
    I32,
    I64,
    VECTOR_BYTES,
    Buffer,
    Lowering,
    add_scaled,
    call_llvm,
    load,
    operands,
    prefetch,
    store,
    zero_of,
)

PIECE = 256  # entries of a long row that are summed between two rounds of prefetching
CHECKED_AHEAD = 512  # entries whose columns are checked before they are needed


@parallel
def vector_product(part: int, parts: int, matrix: Matrix, vector: In, out: Out) -> bool:
    """Write `A @ vector` into `out`. Columns are checked a run at a time, in vectors."""
    indptr, indices, values = matrix
    if not arrays_fit(indptr, indices, values, len(out)):
        return False
    first_row, stop_row = part_rows(indptr, part, parts)
    checked = int64(load(indptr, first_row))
    is_cached = indices.size * indices.itemsize <= CACHED
    for row in range(first_row, stop_row):
        start, stop = int64(load(indptr, row)), int64(load(indptr, row + 1))
        if stop > checked:
            run_end = min(stop + CHECKED_AHEAD, len(indices))
            if not are_within(indices, checked, run_end, len(vector)):
                return False
            checked = run_end
        if is_cached:
            store(out, row, _sum_of_terms(indices, values, start, stop, vector))
        else:
            store(out, row, _sum_and_prefetch(indices, values, start, stop, vector))
    return True


@summing_helper
def _sum_and_prefetch(
    indices: np.ndarray, values: np.ndarray, start: int, stop: int, vector: np.ndarray
) -> float:
    """Do `_sum_of_terms` for a row, and start loading the entries that follow it.

    A long row is taken in pieces. Asking for all of the next at once would leave the processor
    idle until it had arrived.
    """
    if stop - start <= PIECE:  # setting up the loop below would slow a short row down
        _prefetch_entries(indices, values, start, stop, 2 * CHECKED_AHEAD)
        return _sum_of_terms(indices, values, start, stop, vector)
    columns_ahead = stop - start + 2 * CHECKED_AHEAD
    total = zero_of(vector)
    for first in range(start, stop, PIECE):
        piece_stop = min(first + PIECE, stop)
        _prefetch_entries(indices, values, first, piece_stop, columns_ahead)
        total += _sum_of_terms(indices, values, first, piece_stop, vector)
    return total


@helper
def _prefetch_entries(
    indices: np.ndarray, values: np.ndarray, start: int, stop: int, columns_ahead: int
) -> None:
    """Start loading as many later entries as a range holds. Their columns are needed sooner."""
    for entry in range(start, stop, LINE // 4):
        prefetch(indices, entry + columns_ahead)
        prefetch(values, entry + CHECKED_AHEAD)


def _sum_of_terms(
    indices: np.ndarray, values: np.ndarray, start: int, stop: int, vector: np.ndarray
) -> float:
    """Within a kernel, sum `values[entry] * vector[indices[entry]]` over a range of entries."""
    raise NotImplementedError


@overload(_sum_of_terms, jit_options=overload_options(allocates=False), strict=False)
def _choose_sum(*argument_types: types.Type) -> Callable:
    can_gather = HAS_AVX_512 and isinstance(argument_types[1].dtype, types.Float)
    chosen = _masked_sum if can_gather else _plain_sum
    return lambda indices, values, start, stop, vector: chosen(indices, values, start, stop, vector)


@summing_helper
def _plain_sum(
    indices: np.ndarray, values: np.ndarray, start: int, stop: int, vector: np.ndarray
) -> float:
    total = zero_of(vector)
    for entry in range(start, stop):
        total += load(values, entry) * load(vector, load(indices, entry))
    return total


@intrinsic
def _masked_sum(
    _: object,
    indices: types.Array,
    values: types.Array,
    start: types.Type,
    stop: types.Type,
    vector: types.Array,
) -> Lowering:
    """Do `_plain_sum` in whole vectors of AVX-512, with a mask in place of a tail.

    A short row is then one step whatever its length, so the processor mispredicts nothing.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        indices, values, start, stop, vector = operands(context, builder, signature, args)
        lanes = VECTOR_BYTES // max(indices.itemsize, values.itemsize)
        sums = cgutils.alloca_once_value(builder, ir.VectorType(values.element, lanes)(None))
        with cgutils.for_range_slice(builder, start, stop, I64(lanes)) as (entry, _):
            mask = _first_lanes(builder, builder.sub(stop, entry), lanes)
            columns = _read_masked(indices, entry, mask)
            weights = _read_masked(values, entry, mask)
            factors = _gather(vector, columns, mask)
            builder.store(add_scaled(builder, builder.load(sums), weights, factors), sums)
        return _sum_of_lanes(builder, builder.load(sums))

    return values.dtype(indices, values, start, stop, vector), generate


def _first_lanes(builder: ir.IRBuilder, count: ir.Value, lanes: int) -> ir.Value:
    """Return the mask in which the first `count` lanes are set, or all if there are fewer."""
    n_set = builder.select(builder.icmp_signed("<", count, I64(lanes)), count, I64(lanes))
    bits = builder.sub(builder.shl(I64(1), n_set), I64(1))
    mask_type = ir.VectorType(cgutils.bool_t, lanes)
    return builder.bitcast(builder.trunc(bits, ir.IntType(lanes)), mask_type)


def _read_masked(array: Buffer, first: ir.Value, mask: ir.Value) -> ir.Value:
    """Load the elements from `first` on whose lane is set in a mask. The other lanes are zero."""
    lanes = mask.type.count
    zeros = ir.VectorType(array.element, lanes)(None)
    name = f"llvm.masked.load.v{lanes}{array.element.intrinsic_name}.p0"
    arguments = [array.address(first, lanes), I32(array.itemsize), mask, zeros]
    return call_llvm(array.builder, name, zeros.type, arguments)


def _gather(array: Buffer, positions: ir.Value, mask: ir.Value) -> ir.Value:
    """Load the elements at the positions whose lane is set in a mask. The other lanes are zero."""
    zeros = ir.VectorType(array.element, mask.type.count)(None)
    position_size = "d" if positions.type.element == I32 else "q"
    precision = "s" if array.itemsize == 4 else "d"
    name = f"llvm.x86.avx512.mask.gather.{position_size}p{precision}.512"
    address = array.builder.bitcast(array.data, I8.as_pointer())
    arguments = [zeros, address, positions, mask, I32(array.itemsize)]
    return call_llvm(array.builder, name, zeros.type, arguments)


def _sum_of_lanes(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    element = sums.type.element
    name = f"llvm.vector.reduce.fadd.v{sums.type.count}{element.intrinsic_name}"
    total = call_llvm(builder, name, element, [element(-0.0), sums])
    total.fastmath.add("reassoc")
    return total
