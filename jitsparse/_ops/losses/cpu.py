"""The Numba kernel of all losses.

It takes a tile of a row at a time: it applies the formula for zeros to all of it, gathers the
operands at the entries, applies the other formula to those, and puts the results in their
places. So nothing has to be subtracted.
"""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np
from numba import int64
from torch import Tensor

from jitsparse._ops.losses.formulas import MODERATE_LOG_THETA, OF_COUNTS, check_counts, pad_to_three
from jitsparse._ops.losses.functions import FEW
from jitsparse._ops.losses.loops import LANES, STRIDE, TILE, loops_of, run_loop
from jitsparse._ops.reductions.cpu import add_up
from jitsparse._ops.structure import Csr, CsrIn
from jitsparse._ops.structure.checks import arrays_fit, check_one_value_each, is_canonical_row
from jitsparse._runtime import memory
from jitsparse._runtime.addresses import pointer_into
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import DTYPES
from jitsparse._runtime.interop import to_numpy, to_torch
from jitsparse._runtime.lanes import extreme
from jitsparse._runtime.simd import Pointer, load, move, store

WORK_PER_ENTRY = 16  # in that for one zero

#: For each floating type, what stands in for a gradient that the kernel is not to write.
_NO_GRADIENT = {
    dtype: np.empty((0, 0), DTYPES[dtype]) for dtype in DTYPES if dtype.is_floating_point
}
_NO_SUMS = np.empty((0, 0))


class _Loss(NamedTuple):
    """Which loss the kernel computes."""

    loops: tuple  # from `loops_of`
    n_operands: int
    needs_counts: bool  # whether a negative target is a fault


class _Operands(NamedTuple):
    x: In
    a: In
    b: In
    row_grads: In  # the gradient of each row's sum, which is read only going backward


class _Results(NamedTuple):
    """Either `row_sums` is written, or if that is empty, the gradients that have any rows."""

    row_sums: Out
    x_grad: Out
    a_grad: Out
    b_grad: Out
    shared_sums: Out  # for operands that all rows share: a row for each of them in each part


def row_losses(name: str, target: Csr, operands: Sequence[Tensor]) -> Tensor:
    """Return the sum of a loss over each row."""
    values = target.values
    parts, loops, (x, a, b) = _prepare(name, target, operands, slopes=False)
    row_sums = np.empty(x.shape[0], DTYPES[values.dtype])
    gradients = _NO_GRADIENT[x.dtype], _NO_GRADIENT[a.dtype], _NO_GRADIENT[b.dtype]
    loss = loops, len(operands), name in OF_COUNTS
    if not _apply(parts, loss, target, (x, a, b, values), (row_sums, *gradients, _NO_SUMS)):
        _raise_fault(name, target)
    return to_torch(row_sums)


def gradients(
    name: str, target: Csr, operands: Sequence[Tensor], grad: Tensor, wanted: Sequence[int]
) -> list[Tensor]:
    """Return the gradients of the `wanted` operands, given that of each row's sum."""
    parts, loops, padded = _prepare(name, target, operands, slopes=True)
    n_rows, width = padded[0].shape
    outputs = [_NO_GRADIENT[operand.dtype] for operand in padded]
    shared_sums = _NO_SUMS
    for index in wanted:
        if padded[index].shape[0] == n_rows:
            outputs[index] = memory.empty((n_rows, width), padded[index].dtype)
        else:  # an operand that all rows share gets its gradient from per-thread sums
            shared_sums = np.zeros((3 * parts, width))
    no_row_sums = np.empty(0, DTYPES[target.values.dtype])
    loss = _Loss(loops, len(operands), needs_counts=False)
    if not _apply(parts, loss, target, (*padded, grad), (no_row_sums, *outputs, shared_sums)):
        _raise_fault(name, target)
    results = []
    for index in wanted:
        if padded[index].shape[0] == n_rows:
            results.append(to_torch(outputs[index]))
        else:
            total = shared_sums[index::3].sum(0, keepdims=True)
            results.append(to_torch(total).to(padded[index].dtype))
    return results


def _prepare(
    name: str, target: Csr, operands: Sequence[Tensor], *, slopes: bool
) -> tuple[int, tuple, list[Tensor]]:
    """Return the number of parts, the addresses of a loss's loops, and its three operands."""
    n_rows, width = operands[0].shape
    values = target.values
    if name == "NegativeBinomial" and operands[1].shape[0] < n_rows:
        log_theta = operands[1].to(values.dtype)
        if (np.abs(to_numpy(log_theta)) <= MODERATE_LOG_THETA).all():
            name, operands = "GivenTheta", [*operands, log_theta.exp()]
    x, a, b = padded = pad_to_three(operands)
    parts = min(parts_for(n_rows * width + WORK_PER_ENTRY * values.numel()), max(n_rows, 1))
    return parts, loops_of(name, values.dtype, x.dtype, a.dtype, b.dtype, slopes=slopes), padded


def _raise_fault(name: str, target: Csr) -> NoReturn:
    check_counts(name, target.values)
    check_one_value_each(target.indices, target.values)
    target.raise_invalid()


@helper
def _row_from(matrix: np.ndarray, row: int, column: int) -> Pointer:
    """Return a pointer to `matrix[row, column]`. A matrix of one row stands for all rows."""
    return pointer_into(matrix, min(row, len(matrix) - 1) * matrix.shape[1] + column)


@helper
def _logsumexp(powers: int, x: np.ndarray, row: int, largest: float, tile: np.ndarray) -> float:
    """Return `logsumexp(x[row] - largest)`. `powers` is the loop that exponentiates."""
    total, results = 0.0, _row_from(tile, 0, 0)
    for first in range(0, x.shape[1], TILE):
        size, source = min(TILE, x.shape[1] - first), _row_from(x, row, first)
        pointers = source, source, source, source, results, source
        run_loop(powers, pointers, size, (largest, 0.0, 1.0))
        total = add_up(tile, 0, size, total)
    return np.log(total)


@helper
def _apply_at_entries(
    loop: int, sources: tuple, n_operands: int, normalisers: tuple, scratch: tuple, count: int
) -> None:
    """Replace the results in a tile, at its first `count` entries, by those of `loop`.

    `scratch` holds the places of the entries, the gathered rows, and the tile. The first gathered
    row holds the targets. The next three get the operands, from `sources`, and the last three the
    results.
    """
    places, gathered, tile = scratch
    for k in range(count):
        move(sources[0], load(places, k), gathered, STRIDE + k, 1)
    if n_operands > 1:
        for k in range(count):
            move(sources[1], load(places, k), gathered, 2 * STRIDE + k, 1)
    if n_operands > 2:
        for k in range(count):
            move(sources[2], load(places, k), gathered, 3 * STRIDE + k, 1)
    targets, x = _row_from(gathered, 0, 0), _row_from(gathered, 1, 0)
    a, b = _row_from(gathered, 2, 0), _row_from(gathered, 3, 0)
    results = _row_from(gathered, 4, 0)
    n_results = run_loop(loop, (targets, x, a, b, results, results), count, normalisers)
    for i in range(n_results):
        for k in range(count):
            move(results, i * STRIDE + k, tile, i * STRIDE + load(places, k), 1)


@helper
def _drop_small_counts(places: np.ndarray, count: int, targets: np.ndarray) -> int:
    """Drop the entries that are whole counts up to `FEW`, and return how many remain."""
    kept = 0
    for k in range(count):
        target = load(targets, k)
        if not (target <= FEW and target == np.floor(target)):
            store(places, kept, load(places, k))
            store(targets, kept, target)
            kept += 1
    return kept


@helper
def _write_gradient(
    slopes: Pointer,
    scale: float,
    span: tuple,
    gradient: np.ndarray,
    sums: np.ndarray,
    sums_row: int,
) -> None:
    """Write `slopes`, times `scale`, into a `span` of `gradient`: a row, a column and a size.

    If `gradient` has no rows, add them to a row of `sums` instead, if that has any.
    """
    row, first, size = span
    if len(gradient):
        out = _row_from(gradient, row, first)
        for k in range(size):
            store(out, k, scale * load(slopes, k))
    elif len(sums):
        totals = _row_from(sums, sums_row, first)
        for k in range(size):
            store(totals, k, load(totals, k) + scale * load(slopes, k))


@parallel
def _apply(
    part: int, parts: int, loss: _Loss, target: CsrIn, operands: _Operands, results: _Results
) -> bool:
    """Compute a loss or its gradients, a tile of a row at a time. Tell whether all was sound."""
    (at_zeros, at_small_counts, at_entries, powers), n_operands, needs_counts = loss
    indptr, indices, values, _ = target
    x, a, b, row_grads = operands
    row_sums, x_grad, a_grad, b_grad, shared_sums = results
    n_rows, width = x.shape
    if not arrays_fit(indptr, indices, values, n_rows):
        return False
    tile = np.empty((3, STRIDE), values.dtype)
    gathered = np.empty((7, STRIDE), values.dtype)
    for row in range(4):  # the loops run on to the end of a vector, and are slow on garbage
        for k in range(min(width + LANES, STRIDE)):
            store(gathered, row * STRIDE + k, 1)
    places = np.empty(TILE + 1, np.int32)
    normalisers = 0.0, 0.0, 0.0
    has_negative = False
    start_row, stop_row = part_range(n_rows, part, parts)
    for row in range(start_row, stop_row):
        entry, stop = int64(load(indptr, row)), int64(load(indptr, row + 1))
        if not is_canonical_row(indices, entry, stop, width):
            return False
        if powers and width:
            largest = np.float64(extreme(x, row * width, (row + 1) * width, ">"))
            total = add_up(values, entry, stop, 0.0)
            normalisers = largest, _logsumexp(powers, x, row, largest, tile), total
        row_sum = 0.0
        for first in range(0, width, TILE):
            size, count = min(TILE, width - first), 0
            while entry < stop and load(indices, entry) < first + size:  # without stored zeros
                store(places, count, load(indices, entry) - first)
                move(values, entry, gathered, count, 1)
                has_negative |= load(values, entry) < 0
                count += load(values, entry) != 0
                entry += 1

            sources = _row_from(x, row, first), _row_from(a, row, first), _row_from(b, row, first)
            prefetched = _row_from(x_grad, row, first) if len(x_grad) else sources[0]
            pointers = prefetched, *sources, _row_from(tile, 0, 0), prefetched
            n_results = run_loop(at_zeros, pointers, size, normalisers)
            if at_small_counts:
                _apply_at_entries(
                    at_small_counts,
                    sources,
                    n_operands,
                    normalisers,
                    (places, gathered, tile),
                    count,
                )
                count = _drop_small_counts(places, count, gathered)
            _apply_at_entries(
                at_entries, sources, n_operands, normalisers, (places, gathered, tile), count
            )

            if len(row_sums):
                row_sum += add_up(tile, 0, size, 0.0)
                continue
            scale = tile.dtype.type(load(row_grads, row))
            span = row, first, size
            _write_gradient(_row_from(tile, 0, 0), scale, span, x_grad, shared_sums, 3 * part)
            if n_results > 1:
                _write_gradient(
                    _row_from(tile, 1, 0), scale, span, a_grad, shared_sums, 3 * part + 1
                )
            if n_results > 2:
                _write_gradient(
                    _row_from(tile, 2, 0), scale, span, b_grad, shared_sums, 3 * part + 2
                )
        if len(row_sums):
            store(row_sums, row, row_sum)
    return not (needs_counts and has_negative)
