"""The Numba kernel of all losses.

It takes a tile of a row at a time: it applies the formula for zeros to all of it, gathers the
operands at the entries, applies the other formula to those, and puts the results in their
places. So nothing has to be subtracted.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import int64
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.losses.functions import FEW
from jitsparse._ops.losses.loops import STRIDE, TILE, loops_of, run_loop
from jitsparse._ops.structure import Csr, is_canonical_row
from jitsparse._ops.sums.cpu import add_up
from jitsparse._runtime import memory
from jitsparse._runtime.addresses import pointer_into
from jitsparse._runtime.cpu import In, Out, helper, parallel, parts_for, share
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.lanes import extreme
from jitsparse._runtime.simd import load, move, store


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
    given = [own.contiguous() for own in operands]
    if name == "NegativeBinomial" and len(given[1]) < n_rows:
        name, given = "GivenTheta", [*given, given[1].to(target.values.dtype).exp()]
    given += given[:1] * (3 - len(given))
    is_full = [i in wanted and len(own) == n_rows for i, own in enumerate(given)]
    outs = [
        memory.empty((n_rows * full, width), own.dtype)
        for full, own in zip(is_full, given, strict=True)
    ]
    shared = np.zeros((3 * parts, width if sum(is_full) < len(wanted) else 0))
    indptr = structure.sound_indptr(target.indptr, target.indices)
    indices, values, *dense = map(to_numpy, (*target[1:3], *given))
    loops = loops_of(name, suffix, values, dense)
    arrays: Any = indptr, indices, values, *dense, by_row, *outs, shared, fault
    _apply(parts, loops, len(operands), bool(suffix), *arrays)
    if fault[0]:
        target.raise_invalid()
    return [
        to_torch(outs[i] if is_full[i] else shared[i::3].sum(0)[None]).to(given[i].dtype)
        for i in wanted
    ]


@helper
def _from(array: np.ndarray, row: int, column: int) -> Any:
    """Return a pointer into a row of a matrix, or into its only one."""
    return pointer_into(array, min(row, len(array) - 1) * array.shape[1] + column)


@helper
def _logsumexp(powers: int, x: np.ndarray, row: int, largest: float, tile: np.ndarray) -> float:
    """Return that of a row less its largest element."""
    total, results = 0.0, _from(tile, 0, 0)
    for first in range(0, x.shape[1], TILE):
        size, own = min(TILE, x.shape[1] - first), _from(x, row, first)
        run_loop(powers, (own, own, own, own, results, own), size, (largest, 0.0, 1.0))
        total = add_up(tile, 0, size, total)
    return np.log(total)


@helper
def _at_entries(
    loop: int, sources: tuple, n_operands: int, facts: tuple, places: np.ndarray, count: int,
    entries: np.ndarray, tile: np.ndarray,
) -> None:  # fmt: skip
    """Replace the results at `count` `places`, whose targets lie in the first row of `entries`."""
    for k in range(count):
        move(sources[0], load(places, k), entries, STRIDE + k, 1)
    for k in range(count * (n_operands > 1)):
        move(sources[1], load(places, k), entries, 2 * STRIDE + k, 1)
    for k in range(count * (n_operands > 2)):
        move(sources[2], load(places, k), entries, 3 * STRIDE + k, 1)
    given = _from(entries, 0, 0), _from(entries, 1, 0), _from(entries, 2, 0), _from(entries, 3, 0)
    results = _from(entries, 4, 0)
    for i in range(run_loop(loop, (*given, results, results), count, facts)):
        for k in range(count):
            move(results, i * STRIDE + k, tile, i * STRIDE + load(places, k), 1)


@helper
def _keep_others(places: np.ndarray, count: int, targets: np.ndarray) -> int:
    """Drop the entries that are a few whole counts, and return how many remain."""
    kept = 0
    for k in range(count):
        y = load(targets, k)
        if not (y <= FEW and y == np.floor(y)):
            store(places, kept, load(places, k))
            store(targets, kept, y)
            kept += 1
    return kept


@helper
def _deliver(
    kind: int, out: np.ndarray, scale: float, row: int, first: int, size: int, tile: np.ndarray,
    shared: np.ndarray, own: int,
) -> None:  # fmt: skip
    """Write a tile of a gradient into `out`, or if that has no rows, add it to one of `shared`."""
    results, full, sums = (
        _from(tile, kind, 0),
        _from(out, row, first),
        _from(shared, own + kind, first),
    )
    if len(out):
        for k in range(size):
            store(full, k, scale * load(results, k))
    elif shared.size:
        for k in range(size):
            store(sums, k, load(sums, k) + scale * load(results, k))


@parallel
def _apply(
    part: int, parts: int, loops: tuple, n_operands: int, backward: bool, indptr: In, indices: In,
    values: In, x: In, a: In, b: In, by_row: Out, for_x: Out, for_a: Out, for_b: Out, shared: Out,
    fault: Out,
) -> None:  # fmt: skip
    """Write each row's sum into `by_row`, or going `backward`, read its gradient from there."""
    at_zeros, at_few, at_entries, powers = loops
    tile, entries = np.empty((3, STRIDE), values.dtype), np.ones((7, STRIDE), values.dtype)
    places, width, facts = np.empty(TILE + 1, np.int32), x.shape[1], (0.0, 0.0, 0.0)
    for row in range(*share(len(x), part, parts)):
        entry, stop = int64(indptr[row]), int64(indptr[row + 1])
        if not is_canonical_row(indices, entry, stop, width):
            fault[0] = True
            return
        if powers and width:
            largest = np.float64(extreme(x, row * width, (row + 1) * width, ">"))
            total = add_up(values, entry, stop, 0.0)
            facts = largest, _logsumexp(powers, x, row, largest, tile), total
        for first in range(0, width, TILE):
            size, count = min(TILE, width - first), 0
            while entry < stop and load(indices, entry) < first + size:
                store(places, count, load(indices, entry) - first)
                move(values, entry, entries, count, 1)
                count, entry = count + (load(values, entry) != 0), entry + 1
            sources = _from(x, row, first), _from(a, row, first), _from(b, row, first)
            ahead = _from(for_x, row, first) if len(for_x) else sources[0]
            kinds = run_loop(at_zeros, (ahead, *sources, _from(tile, 0, 0), ahead), size, facts)
            if at_few:
                _at_entries(at_few, sources, n_operands, facts, places, count, entries, tile)
                count = _keep_others(places, count, entries)
            _at_entries(at_entries, sources, n_operands, facts, places, count, entries, tile)
            if not backward:
                by_row[row] += add_up(tile, 0, size, 0.0)
                continue
            where = tile.dtype.type(by_row[row]), row, first, size, tile, shared, 3 * part
            _deliver(0, for_x, *where)
            if kinds > 1:
                _deliver(1, for_a, *where)
            if kinds > 2:
                _deliver(2, for_b, *where)
