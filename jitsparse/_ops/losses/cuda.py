"""The launch of the losses' kernel, and their formulas as C++. Sums repeat bit for bit."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from jitsparse._ops.losses.formulas import LOSSES, OF_COUNTS, pad_to_three
from jitsparse._ops.reductions.cuda import sum_rows
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.rearranging import contiguous_csr
from jitsparse._runtime import cuda
from jitsparse._runtime.arguments import ceil_div
from jitsparse._runtime.expressions import Method, cpp_struct
from jitsparse._runtime.interop import resolve_neg_conj

TILE = 1024  # columns, as in kernels.cu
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


kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"), _formulas)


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
    values = target.values
    groups = min(n_rows, ceil_div(BLOCKS * TILE, max(width, 1)))
    outputs, shared_sums = list(operands), values  # stand-ins, which the kernel does not write
    for index in wanted:
        if operands[index].shape[0] == n_rows:
            outputs[index] = torch.empty_like(operands[index])
        elif shared_sums is values:
            shared_sums = values.new_zeros(3, groups, width)
    wanted_bits = sum(1 << index for index in wanted)
    grad = resolve_neg_conj(grad).to(values.dtype).contiguous()
    normalisers = _normalisers(name, target, operands[0])
    results: list[Tensor | int] = [wanted_bits, grad, *outputs, shared_sums]
    _launch(name + "_slopes", target, operands, normalisers, groups, results)
    for index in wanted:
        if outputs[index] is operands[index]:
            outputs[index] = shared_sums[index].sum(0, keepdim=True).to(operands[index].dtype)
    return [outputs[index] for index in wanted]


def _contiguous(target: Csr, operands: Sequence[Tensor]) -> tuple[Csr, list[Tensor]]:
    """Return the target and three operands, as the kernel reads them."""
    return contiguous_csr(*target), pad_to_three(
        [resolve_neg_conj(operand).contiguous() for operand in operands]
    )


def _normalisers(name: str, target: Csr, x: Tensor) -> Tensor | None:
    """Return for each row of a cross-entropy `max(x)`, `logsumexp(x - max(x))` and `sum(y)`."""
    if name != "Categorical" or not x.shape[1]:
        return None
    largest = x.amax(1).to(target.values.dtype)
    normalisers = torch.stack([largest, largest, sum_rows(target, target.values.dtype)], 1)
    no_entries = target._replace(indptr=torch.zeros_like(target.indptr))
    powers = _sum_rows("Poisson", no_entries, pad_to_three([x]), normalisers)  # `exp`, at a zero
    normalisers[:, 1] = powers.log()
    return normalisers


def _sum_rows(name: str, target: Csr, operands: list[Tensor], normalisers: Tensor | None) -> Tensor:
    n_rows, width = target.shape
    tile_sums = target.values.new_empty(n_rows, ceil_div(width, TILE))
    results: list[Tensor | int] = [0, tile_sums, *operands, tile_sums]  # only the last is written
    _launch(name, target, operands, normalisers, n_rows, results)
    return tile_sums.sum(1)


def _launch(
    name: str,
    target: Csr,
    operands: list[Tensor],
    normalisers: Tensor | None,
    groups: int,
    results: list[Tensor | int],
) -> None:
    """Launch `apply` of kernels.cu, whose parameters from `wanted` on are `results`."""
    x, a, b = operands
    n_rows, width = x.shape
    a_stride = width if a.shape[0] == n_rows else 0
    b_stride = width if b.shape[0] == n_rows else 0
    kernels.launch(
        "apply",
        groups * ceil_div(width, TILE) * cuda.BLOCK,
        *(target.indptr, target.indices, target.values, n_rows, width, target.nnz),
        *(x, a, a_stride, b, b_stride),
        *(normalisers is not None, target.values if normalisers is None else normalisers),
        *(name in OF_COUNTS, groups),
        *results,
        Loss=name,
    )
