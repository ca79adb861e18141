"""The Numba kernel of all losses.

It takes a tile of a row at a time: it applies the formula for zeros to all of it, gathers the
operands at the entries, applies the other formula to those, and puts the results in their
places. So nothing has to be subtracted.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.losses import formulas
from jitsparse._ops.losses.formulas import Categorical
from jitsparse._ops.losses.functions import FEW
from jitsparse._ops.structure import Csr, is_canonical_row
from jitsparse._runtime import memory
from jitsparse._runtime.addresses import pointer_into
from jitsparse._runtime.cpu import In, Out, helper, parallel, parts_for, share
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.lanes import Lanes, extreme
from jitsparse._runtime.simd import (
    I64,
    Buffer,
    Lowering,
    convert,
    load,
    move,
    prefetch,
    splat,
    store,
)

TILE = 2048  # columns
STRIDE = TILE + 16  # between the operands in scratch memory, so that they share no cache set
LANES, ENTRY_LANES = 16, 8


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
    # The name of the loss travels in a type, so that only the formulas in use are compiled.
    tag = np.empty(0, [(f"{name}.{suffix}", np.uint8)])
    indptr = structure.sound_indptr(target.indptr, target.indices)
    arrays: Any = *map(to_numpy, (*target[1:3], *given)), by_row, *outs, shared, fault
    has_few = hasattr(getattr(formulas, name), "few")
    flags = len(operands), has_few, name == "Categorical", bool(suffix)
    _apply(parts, tag, *flags, indptr, *arrays)
    if fault[0]:
        target.raise_invalid()
    return [
        to_torch(outs[i] if is_full[i] else shared[i::3].sum(0)[None]).to(given[i].dtype)
        for i in wanted
    ]


@intrinsic(prefer_literal=True)
def _evaluate(
    _: Any, tag: Any, member: Any, sources: Any, facts: Any, out: Any, at: Any, lanes: Any
) -> Lowering:
    """Apply a formula to `lanes` elements of each source, from `at` on, in the type of `out`.

    The results go `STRIDE` apart into `out`, and their number is returned. The tag may add
    "_slopes" to `member`. Beside "few", "entry" is computed in float64. "powers" are those whose
    sum normalises a row. A formula that the loss lacks has no results.
    """
    (name, suffix), own = tag.dtype.members[0][0].split("."), member.literal_value
    loss = getattr(formulas, name)
    formula = getattr(loss, "zero_slopes" if own == "powers" else own + suffix, None)
    real = types.float64 if own == "entry" and hasattr(loss, "few") else out.dtype

    def generate(context: Any, b: Any, _: Any, args: Any) -> Any:
        if formula is None or (own == "powers" and loss is not Categorical):
            return I64(0)
        count, (_, _, pointers, known, target, first, _) = lanes.literal_value, args
        given = [
            Lanes(b, Buffer(context, b, *source).read(first, real, count))
            for source in zip(sources, cgutils.unpack_tuple(b, pointers), strict=True)
        ]
        if loss is Categorical:
            scalars = (convert(b, f, types.float64, real) for f in cgutils.unpack_tuple(b, known))
            largest, *others = (Lanes(b, splat(b, fact, count)) for fact in scalars)
            given[-3:] = given[-3] - largest, *others
        results = formula(*given)
        for i, result in enumerate(results := results if isinstance(results, tuple) else [results]):
            place = b.add(first, I64(i * STRIDE))
            Buffer(context, b, out, target).write(place, result.value, real)
        return I64(len(results))

    return types.int64(tag, member, sources, facts, out, types.int64, lanes), generate


@numba.njit(fastmath={"reassoc"}, no_cpython_wrapper=True)
def _total(values: np.ndarray, start: int, stop: int) -> float:
    total = 0.0
    for i in range(start, stop):
        total += load(values, i)
    return total


@helper
def _from(array: np.ndarray, row: int, column: int) -> Any:
    """Return a pointer into a row of a matrix, or into its only one."""
    return pointer_into(array, min(row, len(array) - 1) * array.shape[1] + column)


@helper
def _logsumexp(tag: np.ndarray, x: np.ndarray, row: int, largest: float, tile: np.ndarray) -> float:
    """Return that of a row less its largest element."""
    total, facts = 0.0, (largest, 0.0, 1.0)
    for first in range(0, x.shape[1], TILE):
        size, own = min(TILE, x.shape[1] - first), _from(x, row, first)
        for k in range(0, size - LANES + 1, LANES):
            _evaluate(tag, "powers", (own, own, own), facts, tile, k, LANES)
        for k in range(size - size % LANES, size):
            _evaluate(tag, "powers", (own, own, own), facts, tile, k, 1)
        total += _total(tile, 0, size)
    return np.log(total)


@helper
def _at_zeros(
    tag: np.ndarray, sources: tuple, facts: tuple, size: int, tile: np.ndarray, out: Any
) -> int:
    """Meanwhile, start loading the next tile, and the place `out` where this one will go."""
    kinds = 0
    for k in range(0, size - LANES + 1, LANES):
        prefetch(sources[0], k + TILE)
        prefetch(out, k)
        kinds = _evaluate(tag, "zero", sources, facts, tile, k, LANES)
    for k in range(size - size % LANES, size):
        kinds = _evaluate(tag, "zero", sources, facts, tile, k, 1)
    return kinds


@helper
def _at_entries(
    tag: np.ndarray, sources: tuple, n_operands: int, facts: tuple, are_few: bool,
    places: np.ndarray, count: int, entries: np.ndarray, tile: np.ndarray,
) -> None:  # fmt: skip
    """Replace the results at `count` `places`, whose targets lie in the first row of `entries`."""
    given = _from(entries, 0, 0), _from(entries, 1, 0), _from(entries, 2, 0), _from(entries, 3, 0)
    for k in range(count):
        move(sources[0], load(places, k), given[1], k, 1)
    for k in range(count * (n_operands > 1)):
        move(sources[1], load(places, k), given[2], k, 1)
    for k in range(count * (n_operands > 2)):
        move(sources[2], load(places, k), given[3], k, 1)
    kinds, results = 0, _from(entries, 4, 0)
    if are_few:  # what lies beyond them is stale, and harmless
        for k in range(0, count, LANES):
            kinds = _evaluate(tag, "few", given, facts, results, k, LANES)
    else:
        for k in range(0, count, ENTRY_LANES):
            kinds = _evaluate(tag, "entry", given, facts, results, k, ENTRY_LANES)
    for i in range(kinds):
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
    part: int, parts: int, tag: In, n_operands: int, has_few: bool, normalises: bool,
    backward: bool, indptr: In, indices: In, values: In, x: In, a: In, b: In, by_row: Out,
    for_x: Out, for_a: Out, for_b: Out, shared: Out, fault: Out,
) -> None:  # fmt: skip
    """Write each row's sum into `by_row`, or going `backward`, read its gradient from there."""
    tile, entries = np.empty((3, STRIDE), values.dtype), np.ones((7, STRIDE), values.dtype)
    places, width, facts = np.empty(TILE + 1, np.int32), x.shape[1], (0.0, 0.0, 0.0)
    for row in range(*share(len(x), part, parts)):
        entry, stop = int64(indptr[row]), int64(indptr[row + 1])
        if not is_canonical_row(indices, entry, stop, width):
            fault[0] = True
            return
        if normalises and width:
            largest = np.float64(extreme(x, row * width, (row + 1) * width, ">"))
            facts = largest, _logsumexp(tag, x, row, largest, tile), _total(values, entry, stop)
        for first in range(0, width, TILE):
            size, count = min(TILE, width - first), 0
            while entry < stop and load(indices, entry) < first + size:
                store(places, count, load(indices, entry) - first)
                move(values, entry, entries, count, 1)
                count, entry = count + (load(values, entry) != 0), entry + 1
            sources = _from(x, row, first), _from(a, row, first), _from(b, row, first)
            ahead = _from(for_x, row, first) if len(for_x) else sources[0]
            kinds = _at_zeros(tag, sources, facts, size, tile, ahead)
            for turn in range(1 + has_few):
                count = _keep_others(places, count, entries) if turn else count
                are_few = has_few and not turn
                _at_entries(tag, sources, n_operands, facts, are_few, places, count, entries, tile)
            if not backward:
                by_row[row] += _total(tile, 0, size)
                continue
            where = tile.dtype.type(by_row[row]), row, first, size, tile, shared, 3 * part
            _deliver(0, for_x, *where)
            if kinds > 1:
                _deliver(1, for_a, *where)
            if kinds > 2:
                _deliver(2, for_b, *where)
