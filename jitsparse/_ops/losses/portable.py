"""The losses in torch's own operations, a few rows at a time. Autograd can follow them."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from jitsparse._ops.losses.formulas import LOSSES, Categorical, ZeroInflated
from jitsparse._ops.structure import Csr, expand, on_host
from jitsparse._runtime.backends import widest_float

CHUNK = 1 << 22  # elements that are computed at a time


def row_losses(name: str, target: Csr, operands: Sequence[Tensor]) -> Tensor:
    loss = LOSSES[name]
    formulas = lambda *given: (loss.zero(*given),), lambda *given: (loss.entry(*given),)
    return torch.cat([own.sum(1) for _, (own,) in _chunks(loss, *formulas, target, operands)])


def gradients(
    name: str, target: Csr, operands: Sequence[Tensor], grad: Tensor, wanted: Sequence[int]
) -> list[Tensor]:
    loss, chosen = LOSSES[name], [operands[i] for i in wanted]
    outs = [own.new_zeros(own.shape, dtype=grad.dtype if len(own) == 1 else None) for own in chosen]
    for rows, slopes in _chunks(loss, loss.zero_slopes, loss.entry_slopes, target, operands):
        for out, i in zip(outs, wanted, strict=True):
            if len(out) == 1:
                out += (slopes[i] * grad[rows, None]).sum(0)
            else:
                out[rows] = slopes[i] * grad[rows, None]
    return [out.to(own.dtype) for out, own in zip(outs, chosen, strict=True)]


def _chunks(
    loss: type, at_zero: Callable, at_entry: Callable, target: Csr, operands: Sequence[Tensor]
) -> Iterator[tuple[slice, list[Tensor]]]:
    """Yield runs of rows, each with the results of one formula, overwritten by the other's."""
    (n_rows, width), dtype = target.shape, target.values.dtype
    step, wide = max(CHUNK // max(width, 1), 1), widest_float(target.values.device)
    for first in range(0, max(n_rows, 1), step):
        run = slice(first, last := min(first + step, n_rows))
        start, stop = on_host(target.indptr)[[first, last]] if step < n_rows else (0, target.nnz)
        y, columns = target.values[start:stop], target.indices[start:stop].long()
        rows = expand(target.indptr[first : last + 1] - start, len(y))
        given = [(own if len(own) == 1 else own[run]).to(dtype) for own in operands]
        if loss is Categorical:
            x, totals = given[0].log_softmax(1), y.new_zeros(last - first).index_add(0, rows, y)
            given = [x, x[:, :1].clamp(min=-1) * 0, totals[:, None]]
        given += given[:1] * (3 - len(given))
        shape = last - first, width
        found = at_entry(y.to(wide), *(own.expand(shape)[rows, columns].to(wide) for own in given))
        results = []
        for zero, entries in zip(at_zero(*given), found, strict=True):
            if loss is ZeroInflated:  # the only one whose formulas differ at a stored zero
                entries = entries.where(y != 0, zero[rows, columns])
            results.append(zero.expand(shape).index_put((rows, columns), entries.to(dtype)))
        yield run, results
