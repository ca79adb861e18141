"""The inner loops of the product, which hold a *tile* of one dense row in vector registers.

A tile is covered by a few equal vectors, the last of which overlaps the one before it, so no width
needs masks or a scalar tail. A loop over rows is generated for every such *covering*, and one of
them is chosen at run time, so a new width compiles nothing.

Every element of a result is summed in the order of the entries, whichever loop computes it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitsparse._compat.numba_codegen import BaseContext, Signature, cgutils
from jitsparse._runtime.memory import LINE
from jitsparse._runtime.simd import (
    I64,
    VECTOR_BYTES,
    Buffer,
    Lowering,
    add_scaled,
    members,
    splat,
    storage,
    vector,
    widened,
)

MOST_VECTORS = 8
TILE_BYTES = VECTOR_BYTES * MOST_VECTORS
AHEAD = 16  # entries by which the dense rows are prefetched
PANEL_BYTES = 256  # of a row of a block


class _Rows(NamedTuple):
    """The first argument of the tiles' intrinsics: a matrix, and a run of its rows."""

    indptr: Buffer
    indices: Buffer
    values: Buffer
    first: ir.Value
    stop: ir.Value
    prefetch_stop: ir.Value  # the entries before this one prefetch for the one `AHEAD` of them


class _Strip(NamedTuple):
    """The second: two dense arrays of one `width`, and `size` of their columns from `first` on."""

    by_column: Buffer  # it has a row for each column of the matrix
    n_columns: ir.Value
    by_row: Buffer  # it has a row for each row of the matrix
    width: ir.Value
    first: ir.Value
    size: ir.Value


class _Covering(NamedTuple):
    lanes: int
    n_vectors: int
    largest_tile: int


class _Tile:
    """Generates the loop over some rows, for one covering of the tile."""

    def __init__(self, rows: _Rows, strip: _Strip, covering: _Covering) -> None:
        self.rows = rows
        self.strip = strip._replace(
            by_column=strip.by_column.from_element(strip.first),
            by_row=strip.by_row.from_element(strip.first),
        )
        self.lanes = covering.lanes
        self.builder = builder = rows.values.builder
        self.dtype = widened(rows.values.dtype)
        self.offsets = [I64(i * self.lanes) for i in range(covering.n_vectors - 1)]
        self.offsets.append(builder.sub(strip.size, I64(self.lanes)))
        self.n_covered = self.lanes * covering.n_vectors

    def gather(self) -> None:
        builder, strip = self.builder, self.strip
        zero = ir.Constant(vector(storage(self.dtype), self.lanes), None)
        with self.each_row() as row:
            sums = [cgutils.alloca_once_value(builder, zero) for _ in self.offsets]
            with self.each_entry(row) as (column, value):
                for total, factor in zip(sums, self.read(strip.by_column, column), strict=True):
                    builder.store(add_scaled(builder, builder.load(total), value, factor), total)
            self.write(strip.by_row, row, [builder.load(total) for total in sums])

    def scatter(self) -> None:
        builder, strip = self.builder, self.strip
        with self.each_row() as row:
            factors = self.read(strip.by_row, row)
            with self.each_entry(row) as (column, value):
                # All loads come before the stores, so overlapping lanes get the same sum twice.
                pairs = zip(self.read(strip.by_column, column), factors, strict=True)
                totals = [add_scaled(builder, total, value, factor) for total, factor in pairs]
                self.write(strip.by_column, column, totals)

    @contextlib.contextmanager
    def each_row(self) -> Iterator[ir.Value]:
        rows = self.rows
        with cgutils.for_range_slice(self.builder, rows.first, rows.stop, I64(1)) as (row, _):
            yield row

    @contextlib.contextmanager
    def each_entry(self, row: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
        """Loop over a row. Yield each entry's checked column, and its value in all lanes."""
        builder, rows = self.builder, self.rows
        start = rows.indptr.read(row, types.int64)
        stop = rows.indptr.read(builder.add(row, I64(1)), types.int64)
        with cgutils.for_range_slice(builder, start, stop, I64(1)) as (entry, _):
            with cgutils.if_unlikely(builder, builder.icmp_signed("<", entry, rows.prefetch_stop)):
                self.prefetch_tile(rows.indices.read(builder.add(entry, I64(AHEAD)), types.int64))
            column = rows.indices.read(entry, types.int64)
            is_outside = builder.icmp_unsigned(">=", column, self.strip.n_columns)
            with cgutils.if_unlikely(builder, is_outside):
                builder.ret(cgutils.false_bit)
            yield column, splat(builder, rows.values.read(entry, self.dtype), self.lanes)

    def tile_start(self, dense_row: ir.Value) -> ir.Value:
        return self.builder.mul(dense_row, self.strip.width)

    def read(self, array: Buffer, dense_row: ir.Value) -> list[ir.Value]:
        start = self.tile_start(dense_row)
        places = [self.builder.add(start, offset) for offset in self.offsets]
        return [array.read(place, self.dtype, self.lanes) for place in places]

    def write(self, array: Buffer, dense_row: ir.Value, vectors: list[ir.Value]) -> None:
        start = self.tile_start(dense_row)
        for offset, value in zip(self.offsets, vectors, strict=True):
            array.write(self.builder.add(start, offset), value, self.dtype)

    def prefetch_tile(self, column: ir.Value) -> None:
        builder, array = self.builder, self.strip.by_column
        start = self.tile_start(column)
        for offset in range(0, self.n_covered, LINE // array.itemsize):
            array.prefetch(builder.add(start, I64(offset)))
        if self.n_covered * array.itemsize > LINE // 2:  # rows do not start on a line
            array.prefetch(builder.add(start, builder.sub(self.strip.size, I64(1))))


def _coverings(dtype: types.Type) -> list[_Covering]:
    """Return the coverings for tiles of every size, smallest first."""
    widest = VECTOR_BYTES * 8 // widened(dtype).bitwidth
    single = _Covering(1, 1, 1)
    narrow = [_Covering(lanes, 2, 2 * lanes - 1) for lanes in (2, 4, 8) if lanes < widest]
    wide = [_Covering(widest, n, n * widest) for n in range(1, MOST_VECTORS + 1)]
    return [single, *narrow, *wide]


def _tile_lowering(
    method: Callable[[_Tile], None], rows_type: types.Tuple, strip_type: types.Tuple
) -> Lowering:
    """Generate a method of `_Tile` for each covering, and a switch that chooses by the size."""

    def define_loop(
        context: BaseContext, module: ir.Module, kind: ir.FunctionType, covering: _Covering
    ) -> ir.Function:
        """Each loop is a function of its own, or else they would compete for the registers."""
        function = ir.Function(module, kind, module.get_unique_name("tile"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        builder = ir.IRBuilder(function.append_basic_block())
        rows = _Rows(*members(context, builder, rows_type, function.args[0]))
        strip = _Strip(*members(context, builder, strip_type, function.args[1]))
        method(_Tile(rows, strip, covering))
        builder.ret(cgutils.true_bit)
        return function

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        kind = ir.FunctionType(cgutils.bool_t, [argument.type for argument in args])
        size = _Strip(*members(context, builder, strip_type, args[1])).size
        is_sound = cgutils.alloca_once_value(builder, cgutils.false_bit)
        done = builder.append_basic_block("done")
        switch = builder.switch(size, done)
        smallest_tile = 1
        for covering in _coverings(rows_type[2].dtype):
            builder.position_at_end(builder.append_basic_block("tile"))
            for tile_size in range(smallest_tile, covering.largest_tile + 1):
                switch.add_case(I64(tile_size), builder.block)
            loop = define_loop(context, builder.module, kind, covering)
            builder.store(builder.call(loop, args), is_sound)
            builder.branch(done)
            smallest_tile = covering.largest_tile + 1
        builder.position_at_end(done)
        return builder.load(is_sound)

    return types.boolean(rows_type, strip_type), generate


@intrinsic
def gather_tiles(_: object, rows: types.Tuple, strip: types.Tuple) -> Lowering:
    """`by_row[row] = sum(value * by_column[column])` over the entries of each row, within a strip.

    The arguments have the fields of `_Rows` and `_Strip`. It returns False at a faulty column.
    """
    return _tile_lowering(_Tile.gather, rows, strip)


@intrinsic
def scatter_tiles(_: object, rows: types.Tuple, strip: types.Tuple) -> Lowering:
    """`by_column[column] += value * by_row[row]` for each entry. Otherwise as `gather_tiles`."""
    return _tile_lowering(_Tile.scatter, rows, strip)


def _block_lowering(*argument_types: types.Type, scatters: bool) -> Lowering:
    row_type, block_type, tile_type = argument_types

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        indices, values, start, stop = members(context, builder, row_type, args[0])
        block, first_column, n_columns = members(context, builder, block_type, args[1])
        tiles, tile_number = members(context, builder, tile_type, args[2])
        dtype, lanes = block.dtype, VECTOR_BYTES // block.itemsize
        panel = PANEL_BYTES // block.itemsize

        def vectors_of(tile: ir.Value) -> list[ir.Value]:
            first = builder.mul(tile, I64(panel))
            return [builder.add(first, I64(offset)) for offset in range(0, panel, lanes)]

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
                block.write(place, add_scaled(builder, in_block, value, held), dtype)
            else:
                builder.store(add_scaled(builder, held, value, in_block), register)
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
    """`block[column] += value * tile` for those entries. Otherwise as `gather_block`."""
    return _block_lowering(row, block, tile, scatters=True)
