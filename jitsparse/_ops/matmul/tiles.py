"""The inner loops of the product, which hold a tile of one dense row in vector registers.

A tile is covered by a few equal vectors, the last of which overlaps the one before it, so no width
needs masks or a scalar tail. Every covering is generated at once and chosen at run time, so a new
width compiles nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jitsparse._runtime.memory import LINE
from jitsparse._runtime.simd import I64, Buffer, Lowering, operands, splat, storage, vector, widened

VECTOR_BYTES = 32  # one AVX2 register, or two of Arm's
MOST_VECTORS = 8
TILE_BYTES = VECTOR_BYTES * MOST_VECTORS
AHEAD, STREAM_AHEAD = 16, 512  # entries


def _add_scaled(b: ir.IRBuilder, total: ir.Value, scale: ir.Value, value: ir.Value) -> ir.Value:
    fuse = ("contract",)
    return b.fadd(total, b.fmul(scale, value, flags=fuse), flags=fuse)


class _Tile:
    """Generates code for one sparse row and a tile covered by `count` vectors of `lanes`."""

    def __init__(self, args: list[Any], lanes: int, count: int, fault: ir.Block) -> None:
        self.indices, self.values, self.start, self.stop, self.nnz = args[:5]
        self.many, self.n_columns, self.width, self.first, self.size, self.one, self.at = args[5:]
        self.b, self.lanes, self.fault = self.many.builder, lanes, fault
        self.dtype = widened(self.values.dtype)
        room = self.b.icmp_signed("<=", self.b.add(self.stop, I64(AHEAD)), self.nnz)
        self.ahead = self.b.select(room, I64(AHEAD), I64(0))
        self.offsets = [I64(i * lanes) for i in range(count - 1)]
        self.offsets.append(self.b.sub(self.size, I64(lanes)))

    def read(self, array: Buffer, at: ir.Value) -> list[ir.Value]:
        return [array.read(self.b.add(at, i), self.dtype, self.lanes) for i in self.offsets]

    def write(self, array: Buffer, at: ir.Value, vectors: list[ir.Value]) -> None:
        for offset, value in zip(self.offsets, vectors, strict=True):
            array.write(self.b.add(at, offset), value, self.dtype)

    def add_scaled(self, totals: list, scale: ir.Value, vectors: list) -> list[ir.Value]:
        pairs = zip(totals, vectors, strict=True)
        return [_add_scaled(self.b, total, scale, value) for total, value in pairs]

    def each_entry(self, visit: Callable[[ir.Value, ir.Value, int], None], ways: int = 1) -> None:
        """Call `visit` with each value, its tile's place in `many`, and a turn in `range(ways)`."""
        b = self.b
        rest = b.sub(self.stop, b.and_(b.sub(self.stop, self.start), I64(ways - 1)))
        loops = [(self.start, rest, ways)] + [(rest, self.stop, 1)] * (ways > 1)
        for start, stop, step in loops:
            with cgutils.for_range_slice(b, start, stop, I64(step)) as (first, _):
                if step > 1:  # the entries go by faster than the hardware fetches them
                    self.indices.prefetch(b.add(first, I64(STREAM_AHEAD)))
                    self.values.prefetch(b.add(first, I64(STREAM_AHEAD)))
                for turn in range(step):
                    entry = b.add(first, I64(turn))
                    self.prefetch(entry)
                    column = self.indices.read(entry, types.int64)
                    with cgutils.if_unlikely(b, b.icmp_unsigned(">=", column, self.n_columns)):
                        b.branch(self.fault)
                    value = splat(b, self.values.read(entry, self.dtype), self.lanes)
                    visit(value, self.place(column), turn)

    def place(self, column: ir.Value) -> ir.Value:
        return self.b.add(self.b.mul(column, self.width), self.first)

    def prefetch(self, entry: ir.Value) -> None:
        if self.lanes == 1:  # the loop is so short that the processor runs far enough ahead
            return
        b = self.b
        at = self.place(self.indices.read(b.add(entry, self.ahead), types.int64))
        for offset in range(0, self.lanes * len(self.offsets), LINE // self.many.itemsize):
            self.many.prefetch(b.add(at, I64(offset)))
        if self.lanes * len(self.offsets) * self.many.itemsize > LINE // 2:
            self.many.prefetch(b.add(at, b.sub(self.size, I64(1))))  # rows do not start on a line

    def gather(self) -> None:
        b, zero = self.b, ir.Constant(vector(storage(self.dtype), self.lanes), None)
        ways = (
            4 if self.lanes * len(self.offsets) <= 8 else 1
        )  # a single sum would wait for its own additions
        sums = [[cgutils.alloca_once_value(b, zero) for _ in self.offsets] for _ in range(ways)]

        def visit(value: ir.Value, at: ir.Value, turn: int) -> None:
            totals = self.add_scaled(list(map(b.load, sums[turn])), value, self.read(self.many, at))
            for register, total in zip(sums[turn], totals, strict=True):
                b.store(total, register)

        self.each_entry(visit, ways)
        totals = [functools.reduce(b.fadd, map(b.load, same)) for same in zip(*sums, strict=True)]
        self.write(self.one, self.at, totals)

    def scatter(self) -> None:
        source = self.read(self.one, self.at)

        def visit(value: ir.Value, at: ir.Value, _: int) -> None:
            # All loads come before the stores, so overlapping lanes get the same sum twice.
            self.write(self.many, at, self.add_scaled(self.read(self.many, at), value, source))

        self.each_entry(visit)


def _lowering(body: Callable[[_Tile], None], kinds: tuple) -> Lowering:
    widest = VECTOR_BYTES * 8 // widened(kinds[1].dtype).bitwidth
    # Lanes, vectors, and the largest tile that they are used for.
    coverings = [(1, 1, 1)]
    coverings += [(n, k, k * n - (k - 1)) for n in (2, 4) if n < widest for k in (1, 2)]
    coverings += [(widest, k, k * widest) for k in range(1, MOST_VECTORS + 1)]

    def generate(context: Any, b: ir.IRBuilder, signature: Any, raw: Any) -> ir.Value:
        args = operands(context, b, signature, raw)
        fault, done = b.append_basic_block("fault"), b.append_basic_block("done")
        good = cgutils.alloca_once_value(b, cgutils.true_bit)
        switch, least = b.switch(args[9], fault), 1
        for lanes, count, most in coverings:
            b.position_at_end(b.append_basic_block(f"tile.{count}x{lanes}"))
            for size in range(least, most + 1):
                switch.add_case(I64(size), b.block)
            body(_Tile(args, lanes, count, fault))
            b.branch(done)
            least = most + 1
        b.position_at_end(fault)
        b.store(cgutils.false_bit, good)
        b.branch(done)
        b.position_at_end(done)
        return b.load(good)

    return types.boolean(*kinds), generate


def _intrinsic(body: Callable[[_Tile], None]) -> Callable[..., bool]:
    """Make a function for kernels that returns False, early, on a column out of range.

    The sparse row is entries `start` to `stop` of `nnz`. `many` is a dense array of `n_columns`
    rows and `width` columns, of which the tile covers `size` from `first` on. The tile that stays
    in registers is `one[at:at + size]`.
    """

    def tile(
        _: Any, indices: Any, values: Any, start: Any, stop: Any, nnz: Any,
        many: Any, n_columns: Any, width: Any, first: Any, size: Any, one: Any, at: Any,
    ) -> Lowering:  # fmt: skip
        kinds = indices, values, start, stop, nnz, many, n_columns, width, first, size, one, at
        return _lowering(body, kinds)

    return intrinsic(tile)


#: `one = sum(value * many[column])` over the entries of a row.
gather_tile = _intrinsic(_Tile.gather)
#: `many[column] += value * one` for each entry of a row.
scatter_tile = _intrinsic(_Tile.scatter)


def _block_intrinsic(scatters: bool) -> Callable[..., int]:
    """Make a function for kernels that works on whole tiles, and returns the entry it stopped at.

    It takes entries from `start` on while their columns lie among the `count` from `base`, and
    stops at `stop`. `block` has a tile for each of those columns, and `tiles[row]` is held in
    registers.
    """

    def generate(context: Any, b: ir.IRBuilder, signature: Any, raw: Any) -> ir.Value:
        indices, values, start, stop, block, base, count, tiles, row = operands(
            context, b, signature, raw
        )
        dtype, lanes = block.dtype, VECTOR_BYTES // block.itemsize

        def places(tile: ir.Value) -> list[ir.Value]:
            first = b.mul(tile, I64(lanes * MOST_VECTORS))
            return [b.add(first, I64(i * lanes)) for i in range(MOST_VECTORS)]

        held = [cgutils.alloca_once_value(b, tiles.read(at, dtype, lanes)) for at in places(row)]
        cursor = cgutils.alloca_once_value(b, start)
        check, look, work, done = (
            b.append_basic_block(n) for n in ("check", "look", "work", "done")
        )
        b.branch(check)
        b.position_at_end(check)
        entry = b.load(cursor)
        b.cbranch(b.icmp_signed("<", entry, stop), look, done)
        b.position_at_end(look)
        column = b.sub(indices.read(entry, types.int64), base)
        b.cbranch(b.icmp_unsigned("<", column, count), work, done)
        b.position_at_end(work)
        value = splat(b, values.read(entry, dtype), lanes)
        for register, at in zip(held, places(column), strict=True):
            ours, theirs = b.load(register), block.read(at, dtype, lanes)
            if scatters:
                block.write(at, _add_scaled(b, theirs, value, ours), dtype)
            else:
                b.store(_add_scaled(b, ours, value, theirs), register)
        b.store(b.add(entry, I64(1)), cursor)
        b.branch(check)
        b.position_at_end(done)
        if not scatters:
            for register, at in zip(held, places(row), strict=True):
                tiles.write(at, b.load(register), dtype)
        return b.load(cursor)

    def run(
        _: Any, indices: Any, values: Any, start: Any, stop: Any,
        block: Any, base: Any, count: Any, tiles: Any, row: Any,
    ) -> Lowering:  # fmt: skip
        return types.int64(indices, values, start, stop, block, base, count, tiles, row), generate

    return intrinsic(run)


#: `tiles[row] += sum(value * block[column - base])`
gather_block = _block_intrinsic(scatters=False)
#: `block[column - base] += value * tiles[row]` for each entry
scatter_block = _block_intrinsic(scatters=True)
