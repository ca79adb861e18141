"""The launches of the losses' kernels, and their formulas as C++. Sums repeat bit for bit."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from jitsparse._ops.losses.formulas import LOSSES, OF_COUNTS
from jitsparse._ops.reductions.cuda import sum_rows
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.rearranging import contiguous_csr
from jitsparse._runtime import cuda
from jitsparse._runtime.arguments import ceil_div
from jitsparse._runtime.expressions import Method, cpp_struct
from jitsparse._runtime.interop import resolve_neg_conj

TILE = 1024  # columns that a block takes at a time
BLOCKS = 1024  # fill a GPU. Going backward, each sums the gradient of a shared row by itself


def _formulas() -> str:
    """Return a type for each loss, and one for its slopes. Entries are computed in float64."""
    structs = []
    for name, loss in LOSSES.items():
        for suffix in "", "_slopes":
            at_zero, at_entry = getattr(loss, "zero" + suffix), getattr(loss, "entry" + suffix)
            methods = [
                Method("zero", at_zero, "float32"),
                Method("zero", at_zero, "float64"),
                Method("entry", at_entry, "float64"),
            ]
            structs.append(cpp_struct(name + suffix, methods))
    return "".join(structs)


kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"), {"TILE": TILE}, _formulas)


def row_losses(name: str, target: Csr, operands: Sequence[Tensor]) -> Tensor:
    """Return the sum of a loss over each row. A negative count raises the kernels' alarm."""
    target, operands = _contiguous(target, operands)
    return _sum_rows(name, target, operands, _normalisers(name, target, operands[0]))


def gradients(
    name: str, target: Csr, operands: Sequence[Tensor], grad: Tensor, wanted: Sequence[int]
) -> list[Tensor]:
    """Return the gradients of the `wanted` operands, given that of each row's sum."""
    target, operands = _contiguous(target, operands)
    n_rows, width = target.shape
    groups = min(n_rows, ceil_div(BLOCKS * TILE, max(width, 1)))
    # By operand: its gradient, or if it is one row for all, the sum of each group of rows.
    whole, sums = {}, {}
    for index in wanted:
        if operands[index].shape[0] == n_rows:
            whole[index] = torch.empty_like(operands[index])
        else:
            sums[index] = target.values.new_zeros(groups, width)
    kernels.launch(
        "loss_backward",
        groups * ceil_div(width, TILE) * cuda.BLOCK,
        Loss=name + "_slopes",
        **_inputs(name, target, operands),
        normalisers=_normalisers(name, target, operands[0]),
        grad=resolve_neg_conj(grad).to(target.values.dtype).contiguous(),
        groups=groups,
        x_grad=whole.get(0),
        a_grad=whole.get(1),
        b_grad=whole.get(2),
        a_sums=sums.get(1),
        b_sums=sums.get(2),
    )
    for index, group_sums in sums.items():
        whole[index] = group_sums.sum(0, keepdim=True).to(operands[index].dtype)
    return [whole[index] for index in wanted]


def _contiguous(target: Csr, operands: Sequence[Tensor]) -> tuple[Csr, list[Tensor]]:
    return contiguous_csr(*target), [resolve_neg_conj(operand).contiguous() for operand in operands]


def _normalisers(name: str, target: Csr, x: Tensor) -> Tensor | None:
    """Return for each row of a cross-entropy `max(x)`, `logsumexp(x - max(x))` and `sum(y)`."""
    if name != "Categorical" or not x.shape[1]:
        return None
    largest = x.amax(1).to(target.values.dtype)
    normalisers = torch.stack([largest, largest, sum_rows(target, target.values.dtype)], 1)
    no_entries = target._replace(indptr=torch.zeros_like(target.indptr))
    powers = _sum_rows("Poisson", no_entries, [x], normalisers)  # `exp`, at a zero
    normalisers[:, 1] = powers.log()
    return normalisers


def _sum_rows(
    name: str, target: Csr, operands: Sequence[Tensor], normalisers: Tensor | None
) -> Tensor:
    n_rows, width = target.shape
    n_tiles = ceil_div(width, TILE)
    tile_sums = target.values.new_empty(n_rows, n_tiles)
    kernels.launch(
        "loss_forward",
        n_rows * n_tiles * cuda.BLOCK,
        Loss=name,
        **_inputs(name, target, operands),
        normalisers=normalisers,
        tile_sums=tile_sums,
    )
    return tile_sums.sum(1)


def _inputs(name: str, target: Csr, operands: Sequence[Tensor]) -> dict[str, cuda.Argument]:
    """Return the arguments that both kernels take."""
    n_rows, width = operands[0].shape
    a = operands[1] if len(operands) > 1 else None
    b = operands[2] if len(operands) > 2 else None
    return {
        "indptr": target.indptr,
        "indices": target.indices,
        "values": target.values,
        "n_rows": n_rows,
        "width": width,
        "nnz": target.nnz,
        "needs_counts": name in OF_COUNTS,
        "x": operands[0],
        "a": a,
        "a_stride": width if a is not None and a.shape[0] == n_rows else 0,
        "b": b,
        "b_stride": width if b is not None and b.shape[0] == n_rows else 0,
    }
