"""The Numba kernel of all losses.

It takes a tile of a row at a time: it applies the formula for zeros to all of it, gathers the
operands at the entries, applies the other formula to those in float64, and puts the results in
their places. Both loops vectorise, and nothing has to be subtracted.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba import int64
from numba.extending import overload
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.losses.formulas import LOSSES
from jitsparse._ops.structure import Csr, is_canonical_row
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, helper, parallel, parts_for, share
from jitsparse._runtime.functions import INLINED, exp, log
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.simd import load, move, store

TILE = 2048  # columns
STRIDE = TILE + 16  # between the operands in scratch memory, so that they share no cache set
LANES = 8  # entries are computed in multiples of this, which leaves no scalar remainder


def row_losses(name: str, target: Csr, operands: Sequence[Tensor]) -> Tensor:
    sums = np.zeros(target.shape[0])
    _run(name, "", target, operands, sums, [])
    return to_torch(sums).to(target.values.dtype)


def gradients(
    name: str, target: Csr, operands: Sequence[Tensor], grad: Tensor, wanted: Sequence[int]
) -> list[Tensor]:
    return _run(name, "_slopes", target, operands, np.array(to_numpy(grad.double())), wanted)


def _run(
    name: str, suffix: str, target: Csr, operands: Sequence[Tensor], by_row: np.ndarray,
    wanted: Sequence[int],
) -> list[Tensor]:  # fmt: skip
    (n_rows, width), fault = target.shape, np.zeros(1, bool)
    parts = min(parts_for(n_rows * width + 16 * target.nnz), max(n_rows, 1))
    given = [own.contiguous() for own in (*operands, *[operands[0][:0]] * (3 - len(operands)))]
    is_full = [i in wanted and len(own) == n_rows for i, own in enumerate(given)]
    outs = [
        memory.empty((n_rows * full, width), own.dtype)
        for full, own in zip(is_full, given, strict=True)
    ]
    shared = np.zeros((parts, 3, width if sum(is_full) < len(wanted) else 0))
    # The names of the formulas travel in a type, so that only those in use are compiled.
    tag = np.empty(0, [(f"{name}.zero{suffix}", np.uint8), (f"{name}.entry{suffix}", np.uint8)])
    indptr = structure.sound_indptr(target.indptr, target.indices)
    arrays: Any = *map(to_numpy, (*target[1:3], *given)), by_row, *outs, shared, fault
    _apply(parts, tag, bool(suffix), name == "Categorical", indptr, *arrays)
    if fault[0]:
        target.raise_invalid()
    return [
        to_torch(outs[i] if is_full[i] else shared[:, i].sum(0)[None]).to(given[i].dtype)
        for i in wanted
    ]


def _named_by_tag(position: int) -> Callable[..., tuple]:
    """Make a function for kernels that calls one of the formulas that a tag names."""

    def call(tag: np.ndarray, operands: tuple) -> Any: ...

    @overload(call, jit_options=INLINED, strict=False)
    def choose(tag: Any, operands: Any) -> Callable:
        loss, member = tag.dtype.members[position][0].split(".")
        compiled = numba.njit(**INLINED)(getattr(LOSSES[loss], member))
        if member.endswith("slopes"):
            return lambda tag, operands: compiled(*operands)
        return lambda tag, operands: (compiled(*operands),)

    return call


_at_zero, _at_entry = _named_by_tag(0), _named_by_tag(1)


@numba.njit(fastmath={"reassoc"}, no_cpython_wrapper=True)
def _total(values: np.ndarray, start: int, stop: int) -> float:
    total = 0.0
    for i in range(start, stop):
        total += load(values, i)
    return total


@numba.njit(fastmath={"nnan", "nsz"}, no_cpython_wrapper=True)
def _largest(values: np.ndarray, start: int, stop: int) -> float:
    largest = load(values, start)
    for i in range(start, stop):
        largest = load(values, i) if load(values, i) > largest else largest
    return largest


@helper
def _normaliser(x: np.ndarray, row: int, tile: np.ndarray) -> tuple[float, float]:
    """Return the largest element of a row, and the `logsumexp` of the row less that."""
    start, stop = row * x.shape[1], (row + 1) * x.shape[1]
    largest, total = -np.inf, 0.0
    for first in range(start, stop, TILE):
        size = min(TILE, stop - first)
        for k in range(size):
            value = load(x, first + k)
            store(tile, k, value if value == value else np.float32(np.inf))  # the sum will be NaN
        largest = max(largest, _largest(tile, 0, size))
    tile[0] = largest
    shift = tile[0]
    for first in range(start, stop, TILE):
        size = min(TILE, stop - first)
        for k in range(size):
            store(tile, k, exp(load(x, first + k) - shift))
        total += _total(tile, 0, size)
    return largest, log(total)


@helper
def _fetch(operand: np.ndarray, row: int, first: int, size: int, tile: np.ndarray, at: int) -> None:
    start = min(row, len(operand) - 1) * operand.shape[1] + first
    for k in range(size if len(operand) else 0):
        move(operand, start + k, tile, at + k, 1)


@helper
def _deliver(
    results: np.ndarray, at: int, scale: float, row: int, first: int, size: int, out: np.ndarray,
    shared: np.ndarray,
) -> None:  # fmt: skip
    """Write a tile of a gradient into `out`, or if that has no rows, add it to `shared`."""
    if len(out):
        for k in range(size):
            store(out, row * out.shape[1] + first + k, scale * load(results, at + k))
    elif len(shared):
        for k in range(size):
            store(shared, first + k, load(shared, first + k) + scale * load(results, at + k))


@helper
def _compute(
    tag: np.ndarray,
    tile: np.ndarray,
    size: int,
    places: np.ndarray,
    entries: np.ndarray,
    count: int,
) -> int:
    """Replace the operands in `tile` by the results, and return how many kinds there are.

    `entries` holds the `count` targets, which belong at `places`.
    """
    for k in range(count):
        for i in range(3):
            move(tile, i * STRIDE + load(places, k), entries, (i + 1) * STRIDE + k, 1)
    kinds = 0
    for k in range(size):
        operands = load(tile, k), load(tile, STRIDE + k), load(tile, 2 * STRIDE + k)
        results = _at_zero(tag, operands)
        kinds = len(results)
        for i in range(kinds):
            store(tile, i * STRIDE + k, results[i])
    padded = count + -count % LANES
    for k in range(count, padded):
        for i in range(4):
            store(entries, i * STRIDE + k, 1)
    for k in range(padded):
        y, x = load(entries, k), load(entries, STRIDE + k)
        exact = _at_entry(tag, (y, x, load(entries, 2 * STRIDE + k), load(entries, 3 * STRIDE + k)))
        for i in range(len(exact)):
            store(entries, i * STRIDE + k, exact[i])
    for i in range(kinds):
        for k in range(count):
            move(entries, i * STRIDE + k, tile, i * STRIDE + load(places, k), 1)
    return kinds


@parallel
def _apply(
    part: int, parts: int, tag: In, backward: bool, normalises: bool, indptr: In, indices: In,
    values: In, x: In, a: In, b: In, by_row: Out, for_x: Out, for_a: Out, for_b: Out, shared: Out,
    fault: Out,
) -> None:  # fmt: skip
    """Write each row's sum into `by_row`, or going `backward`, read its gradient from there."""
    tile, entries = np.zeros(3 * STRIDE, values.dtype), np.zeros(4 * STRIDE)
    places, width = np.empty(TILE, np.int32), x.shape[1]
    facts = np.zeros(4, values.dtype)  # of a row, in the type of the tile
    for row in range(*share(len(x), part, parts)):
        entry, stop = int64(indptr[row]), int64(indptr[row + 1])
        if not is_canonical_row(indices, entry, stop, width):
            fault[0] = True
            return
        if normalises:
            facts[0], facts[1] = _normaliser(x, row, tile)
            facts[2] = _total(values, entry, stop)
        facts[3] = by_row[row]
        largest, logsumexp, total, scale = facts[0], facts[1], facts[2], facts[3]
        for first in range(0, width, TILE):
            size, count = min(TILE, width - first), 0
            for k in range(size):
                store(tile, k, load(x, row * width + first + k) - largest)
            _fetch(a, row, first, size, tile, STRIDE)
            _fetch(b, row, first, size, tile, 2 * STRIDE)
            for k in range(size if normalises else 0):
                store(tile, STRIDE + k, logsumexp)
                store(tile, 2 * STRIDE + k, total)
            while entry < stop and load(indices, entry) < first + size:
                store(places, count, load(indices, entry) - first)
                move(values, entry, entries, count, 1)
                count, entry = count + (load(values, entry) != 0), entry + 1
            kinds = _compute(tag, tile, size, places, entries, count)
            if not backward:
                by_row[row] += _total(tile, 0, size)
                continue
            _deliver(tile, 0, scale, row, first, size, for_x, shared[part, 0])
            if kinds > 1:
                _deliver(tile, STRIDE, scale, row, first, size, for_a, shared[part, 1])
            if kinds > 2:
                _deliver(tile, 2 * STRIDE, scale, row, first, size, for_b, shared[part, 2])
