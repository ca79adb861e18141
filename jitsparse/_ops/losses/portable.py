"""The losses in torch's own operations. Autograd can follow them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from jitsparse._ops.losses.formulas import (
    LOSSES,
    Categorical,
    NegativeBinomial,
    ZeroInflated,
    check_counts,
    pad_to_three,
)
from jitsparse._ops.losses.functions import LARGEST_LOG
from jitsparse._ops.structure import Csr, indptr_to_rows, on_host
from jitsparse._ops.structure.checks import recheck
from jitsparse._runtime.backends import widest_float

CHUNK = 1 << 22  # elements that are computed at a time on the host, or where memory is short

T = TypeVar("T")
#: Takes the operands of a loss, after any targets, and returns one result or one for each operand.
Formula = Callable[..., Sequence[Tensor]]


def row_losses(name: str, target: Csr, operands: Sequence[Tensor]) -> Tensor:
    """Return the sum of a loss over each row."""
    recheck(target.indptr, target.indices, target.n_columns)
    check_counts(name, target.values)
    return differentiable_row_losses(name, target, operands)


def differentiable_row_losses(name: str, target: Csr, operands: Sequence[Tensor]) -> Tensor:
    """Do `row_losses` without the checks, which `torch.func` cannot follow."""
    loss = LOSSES[name]

    def at_zero(*arguments: Tensor) -> list[Tensor]:
        return [loss.zero(*arguments)]

    def at_entry(*arguments: Tensor) -> list[Tensor]:
        return [loss.entry(*arguments)]

    def compute(runs: list[slice]) -> Tensor:
        sums = [_evaluate(loss, at_zero, at_entry, target, operands, run)[0].sum(1) for run in runs]
        return torch.cat(sums)

    return _in_runs(compute, target)


def gradients(
    name: str, target: Csr, operands: Sequence[Tensor], grad: Tensor, wanted: Sequence[int]
) -> list[Tensor]:
    """Return the gradients of the `wanted` operands, given that of each row's sum."""
    recheck(target.indptr, target.indices, target.n_columns)
    loss = LOSSES[name]

    def compute(runs: list[slice]) -> list[Tensor]:
        totals = {}
        for index in wanted:
            operand = operands[index]
            dtype = grad.dtype if len(operand) == 1 else operand.dtype
            totals[index] = operand.new_zeros(operand.shape, dtype=dtype)
        for run in runs:
            slopes = _evaluate(loss, loss.zero_slopes, loss.entry_slopes, target, operands, run)
            for index, total in totals.items():
                scaled = slopes[index] * grad[run, None]
                if len(total) == 1:
                    total += scaled.sum(0)
                else:
                    total[run] = scaled
        return [total.to(operands[index].dtype) for index, total in totals.items()]

    return _in_runs(compute, target)


def _in_runs(compute: Callable[[list[slice]], T], target: Csr) -> T:
    """Call a function of runs of rows. A GPU takes all rows at once if its memory allows that."""
    n_rows, width = target.shape
    if not target.values.is_cpu:
        with contextlib.suppress(torch.OutOfMemoryError):
            return compute([slice(0, n_rows)])
    step = max(CHUNK // max(width, 1), 1)
    firsts = range(0, max(n_rows, 1), step)
    return compute([slice(first, min(first + step, n_rows)) for first in firsts])


def _evaluate(
    loss: type,
    at_zero: Formula,
    at_entry: Formula,
    target: Csr,
    operands: Sequence[Tensor],
    run: slice,
) -> list[Tensor]:
    """Return the results of `at_zero` for a run of rows, and of `at_entry` at its entries."""
    n_rows, width = target.shape
    shape = run.stop - run.start, width
    dtype, wide = target.values.dtype, widest_float(target.values.device)
    start, stop = 0, target.nnz
    if shape[0] < n_rows:
        start, stop = on_host(target.indptr)[[run.start, run.stop]].tolist()
    targets, columns = target.values[start:stop], target.indices[start:stop].long()
    rows = indptr_to_rows(target.indptr[run.start : run.stop + 1] - start, len(targets))

    dense = [(operand if len(operand) == 1 else operand[run]).to(dtype) for operand in operands]
    if loss is Categorical:
        x = dense[0].log_softmax(1)
        zero_unless_nan = x[:, :1].clamp(min=-1) * 0
        totals = targets.new_zeros(shape[0]).index_add(0, rows, targets)
        dense = [x, zero_unless_nan, totals[:, None]]
    dense = pad_to_three(dense)
    gathered = [operand.expand(shape)[rows, columns].to(wide) for operand in dense]
    is_zero = _zeros_for_their_own_formula(loss, targets, gathered)
    # Harmless arguments keep NaN out of the gradients of what `where` then discards.
    arguments = [targets.to(wide).where(~is_zero, 1), *(x.where(~is_zero, 0) for x in gathered)]

    results = []
    for zeros, entries in zip(at_zero(*dense), at_entry(*arguments), strict=True):
        zeros = zeros.expand(shape)
        entries = entries.to(dtype).where(~is_zero, zeros[rows, columns])
        results.append(zeros.index_put((rows, columns), entries))
    return results


def _zeros_for_their_own_formula(loss: type, targets: Tensor, operands: list[Tensor]) -> Tensor:
    """Tell which entries are stored zeros at which the formula for entries would be wrong.

    The other stored zeros keep that formula, since it gives a learned target its gradient.
    """
    if loss is ZeroInflated:
        return targets == 0
    is_extreme = operands[0].isinf()
    if loss is NegativeBinomial:  # theta may be 0
        is_extreme = is_extreme | (operands[1] < -LARGEST_LOG)
    return (targets == 0) & is_extreme
