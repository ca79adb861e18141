"""The inner loops of the product, which hold a tile of one dense row in vector registers.

A tile is covered by a few equal vectors, the last of which overlaps the one before it, so no width
needs masks or a scalar tail. Every covering is generated at once and chosen at run time, so a new
width compiles nothing.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from jitsparse._runtime.memory import LINE
from jitsparse._runtime.simd import I64, Buffer, Lowering, operands, splat, storage, vector, widened

VECTOR_BYTES = 32  # one AVX2 register, or two of Arm's
MOST_VECTORS = 8
TILE_BYTES = VECTOR_BYTES * MOST_VECTORS
AHEAD = 16  # entries by which the dense rows are prefetched
STREAM_AHEAD = 512  # entries by which the sparse row itself is prefetched


class _Row(NamedTuple):
    """The first argument of each intrinsic: the entries from `start` to `stop`, out of `nnz`."""

    indices: Buffer
    values: Buffer
    start: ir.Value
    stop: ir.Value
    nnz: ir.Value


class _Strip(NamedTuple):
    """The second: `size` columns, from `first` on, of a dense array that the entries index."""

    array: Buffer
    n_rows: ir.Value
    width: ir.Value
    first: ir.Value
    size: ir.Value


class _Covering(NamedTuple):
    lanes: int
    n_vectors: int
    largest_tile: int


def _add_scaled(
    builder: ir.IRBuilder, total: ir.Value, scale: ir.Value, value: ir.Value
) -> ir.Value:
    may_fuse = ("contract",)
    return builder.fadd(total, builder.fmul(scale, value, flags=may_fuse), flags=may_fuse)


class _Tile:
    """Generates the loop over one sparse row, for one covering of the tile."""

    def __init__(self, row: _Row, strip: _Strip, covering: _Covering, fault: ir.Block) -> None:
        self.row = row
        self.strip = strip
        self.lanes = covering.lanes
        self.fault = fault
        self.builder = builder = strip.array.builder
        self.dtype = widened(row.values.dtype)
        has_room = builder.icmp_signed("<=", builder.add(row.stop, I64(AHEAD)), row.nnz)
        self.ahead = builder.select(has_room, I64(AHEAD), I64(0))
        self.offsets = [I64(i * self.lanes) for i in range(covering.n_vectors - 1)]
        self.offsets.append(builder.sub(strip.size, I64(self.lanes)))
        self.n_covered = self.lanes * covering.n_vectors

    def gather(self, out: Buffer, out_start: ir.Value) -> None:
        builder = self.builder
        zero = ir.Constant(vector(storage(self.dtype), self.lanes), None)
        n_sums = 4 if self.n_covered <= 8 else 1  # a single short sum would wait for its additions
        sums = [
            [cgutils.alloca_once_value(builder, zero) for _ in self.offsets] for _ in range(n_sums)
        ]

        def add_entry(value: ir.Value, tile_start: ir.Value, turn: int) -> None:
            for total, factor in zip(
                sums[turn], self.read(self.strip.array, tile_start), strict=True
            ):
                builder.store(_add_scaled(builder, builder.load(total), value, factor), total)

        self.for_each_entry(add_entry, n_sums)
        totals = []
        for partial_sums in zip(*sums, strict=True):
            totals.append(functools.reduce(builder.fadd, map(builder.load, partial_sums)))
        self.write(out, out_start, totals)

    def scatter(self, source: Buffer, source_start: ir.Value) -> None:
        factors = self.read(source, source_start)

        def add_entry(value: ir.Value, tile_start: ir.Value, turn: int) -> None:
            # All loads come before the stores, so overlapping lanes get the same sum twice.
            pairs = zip(self.read(self.strip.array, tile_start), factors, strict=True)
            totals = [_add_scaled(self.builder, total, value, factor) for total, factor in pairs]
            self.write(self.strip.array, tile_start, totals)

        self.for_each_entry(add_entry, 1)

    def read(self, array: Buffer, start: ir.Value) -> list[ir.Value]:
        places = [self.builder.add(start, offset) for offset in self.offsets]
        return [array.read(place, self.dtype, self.lanes) for place in places]

    def write(self, array: Buffer, start: ir.Value, vectors: list[ir.Value]) -> None:
        for offset, value in zip(self.offsets, vectors, strict=True):
            array.write(self.builder.add(start, offset), value, self.dtype)

    def for_each_entry(self, visit: Callable[[ir.Value, ir.Value, int], None], unroll: int) -> None:
        """Call `visit` with each value, the start of its tile, and a turn in `range(unroll)`."""
        builder, row = self.builder, self.row
        n_left_over = builder.and_(builder.sub(row.stop, row.start), I64(unroll - 1))
        unrolled_stop = builder.sub(row.stop, n_left_over)
        with cgutils.for_range_slice(builder, row.start, unrolled_stop, I64(unroll)) as (first, _):
            if unroll > 1:  # the entries go by faster than the hardware fetches them
                row.indices.prefetch(builder.add(first, I64(STREAM_AHEAD)))
                row.values.prefetch(builder.add(first, I64(STREAM_AHEAD)))
            for turn in range(unroll):
                visit(*self.read_entry(builder.add(first, I64(turn))), turn)
        if unroll > 1:
            with cgutils.for_range_slice(builder, unrolled_stop, row.stop, I64(1)) as (entry, _):
                visit(*self.read_entry(entry), 0)

    def read_entry(self, entry: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return an entry's value in all lanes, and the start of its tile. Check its column."""
        builder = self.builder
        if self.lanes > 1:  # otherwise the loop is so short that the processor runs far ahead
            self.prefetch_tile(builder.add(entry, self.ahead))
        column = self.row.indices.read(entry, types.int64)
        with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", column, self.strip.n_rows)):
            builder.branch(self.fault)
        value = splat(builder, self.row.values.read(entry, self.dtype), self.lanes)
        return value, self.tile_start(column)

    def tile_start(self, column: ir.Value) -> ir.Value:
        return self.builder.add(self.builder.mul(column, self.strip.width), self.strip.first)

    def prefetch_tile(self, entry: ir.Value) -> None:
        builder, array = self.builder, self.strip.array
        start = self.tile_start(self.row.indices.read(entry, types.int64))
        for offset in range(0, self.n_covered, LINE // array.itemsize):
            array.prefetch(builder.add(start, I64(offset)))
        if self.n_covered * array.itemsize > LINE // 2:  # rows do not start on a line
            array.prefetch(builder.add(start, builder.sub(self.strip.size, I64(1))))


def _coverings(dtype: types.Type) -> list[_Covering]:
    """Return the coverings for tiles of every size, smallest first."""
    widest = VECTOR_BYTES * 8 // widened(dtype).bitwidth
    coverings = [_Covering(1, 1, 1)]
    for lanes in 2, 4:
        if lanes < widest:
            coverings += [_Covering(lanes, 1, lanes), _Covering(lanes, 2, 2 * lanes - 1)]
    return coverings + [_Covering(widest, n, n * widest) for n in range(1, MOST_VECTORS + 1)]


def _members(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Type, value: ir.Value
) -> list:
    """Do `operands` for the members of a tuple."""
    return operands(context, builder, types.void(*kind), cgutils.unpack_tuple(builder, value))


def _tile_lowering(method: Callable[..., None], *argument_types: types.Type) -> Lowering:
    """Generate a method of `_Tile` for each covering, and a switch that chooses by the size."""
    row_type, strip_type, tile_type = argument_types

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        row = _Row(*_members(context, builder, row_type, args[0]))
        strip = _Strip(*_members(context, builder, strip_type, args[1]))
        tile = _members(context, builder, tile_type, args[2])
        fault, done = builder.append_basic_block("fault"), builder.append_basic_block("done")
        is_sound = cgutils.alloca_once_value(builder, cgutils.true_bit)
        switch = builder.switch(strip.size, fault)
        smallest_tile = 1
        for covering in _coverings(row.values.dtype):
            builder.position_at_end(builder.append_basic_block("tile"))
            for size in range(smallest_tile, covering.largest_tile + 1):
                switch.add_case(I64(size), builder.block)
            method(_Tile(row, strip, covering, fault), *tile)
            builder.branch(done)
            smallest_tile = covering.largest_tile + 1
        builder.position_at_end(fault)
        builder.store(cgutils.false_bit, is_sound)
        builder.branch(done)
        builder.position_at_end(done)
        return builder.load(is_sound)

    return types.boolean(*argument_types), generate


@intrinsic
def gather_tile(_: object, row: types.Tuple, strip: types.Tuple, tile: types.Tuple) -> Lowering:
    """`tile = sum(value * strip[column])` over a row. Stop with False at a column out of range.

    `row` and `strip` have the fields of `_Row` and `_Strip`. `tile` is an array and an index.
    """
    return _tile_lowering(_Tile.gather, row, strip, tile)


@intrinsic
def scatter_tile(_: object, row: types.Tuple, strip: types.Tuple, tile: types.Tuple) -> Lowering:
    """`strip[column] += value * tile` for each entry of a row. All else is as for `gather_tile`."""
    return _tile_lowering(_Tile.scatter, row, strip, tile)


def _block_lowering(*argument_types: types.Type, scatters: bool) -> Lowering:
    row_type, block_type, tile_type = argument_types

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        indices, values, start, stop = _members(context, builder, row_type, args[0])
        block, first_column, n_columns = _members(context, builder, block_type, args[1])
        tiles, tile_number = _members(context, builder, tile_type, args[2])
        dtype, lanes = block.dtype, VECTOR_BYTES // block.itemsize

        def vectors_of(tile: ir.Value) -> list[ir.Value]:
            first = builder.mul(tile, I64(lanes * MOST_VECTORS))
            return [builder.add(first, I64(i * lanes)) for i in range(MOST_VECTORS)]

        registers = [
            cgutils.alloca_once_value(builder, tiles.read(place, dtype, lanes))
            for place in vectors_of(tile_number)
        ]
        cursor = cgutils.alloca_once_value(builder, start)
        check_entry = builder.append_basic_block("check_entry")
        check_column = builder.append_basic_block("check_column")
        add_entry = builder.append_basic_block("add_entry")
        done = builder.append_basic_block("done")
        builder.branch(check_entry)

        builder.position_at_end(check_entry)
        entry = builder.load(cursor)
        builder.cbranch(builder.icmp_signed("<", entry, stop), check_column, done)

        builder.position_at_end(check_column)
        column = builder.sub(indices.read(entry, types.int64), first_column)
        builder.cbranch(builder.icmp_unsigned("<", column, n_columns), add_entry, done)

        builder.position_at_end(add_entry)
        value = splat(builder, values.read(entry, dtype), lanes)
        for register, place in zip(registers, vectors_of(column), strict=True):
            held, in_block = builder.load(register), block.read(place, dtype, lanes)
            if scatters:
                block.write(place, _add_scaled(builder, in_block, value, held), dtype)
            else:
                builder.store(_add_scaled(builder, held, value, in_block), register)
        builder.store(builder.add(entry, I64(1)), cursor)
        builder.branch(check_entry)

        builder.position_at_end(done)
        if not scatters:
            for register, place in zip(registers, vectors_of(tile_number), strict=True):
                tiles.write(place, builder.load(register), dtype)
        return builder.load(cursor)

    return types.int64(*argument_types), generate


@intrinsic
def gather_block(_: object, row: types.Tuple, block: types.Tuple, tile: types.Tuple) -> Lowering:
    """`tile += value * block[column]` while a row's columns lie in a block. Return the next entry.

    `row` holds the indices, the values, a start and a stop. `block` holds an array of whole tiles,
    the column of its first, and their number. `tile` holds such an array and the number of one.
    """
    return _block_lowering(row, block, tile, scatters=False)


@intrinsic
def scatter_block(_: object, row: types.Tuple, block: types.Tuple, tile: types.Tuple) -> Lowering:
    """`block[column] += value * tile` for those entries. All else is as for `gather_block`."""
    return _block_lowering(row, block, tile, scatters=True)
