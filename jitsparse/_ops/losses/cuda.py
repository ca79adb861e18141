"""The launch of the losses' kernel, and their formulas as C++. Sums repeat bit for bit."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from jitsparse._ops.losses.formulas import LOSSES
from jitsparse._ops.structure import Csr
from jitsparse._ops.sums.cuda import sum_rows
from jitsparse._runtime import cuda
from jitsparse._runtime.expressions import structure_of
from jitsparse._runtime.interop import literal

TILE = 1024  # columns, as in kernels.cu
BLOCKS = 1024  # fill a GPU. Going backward, each sums the gradient of a shared row by itself


def _formulas() -> str:
    """Return a type for each loss, and one for its slopes. Entries are computed in float64."""
    return "".join(
        structure_of(
            name + suffix,
            ("zero", getattr(loss, "zero" + suffix), "float32"),
            ("zero", getattr(loss, "zero" + suffix), "float64"),
            ("entry", getattr(loss, "entry" + suffix), "float64"),
        )
        for name, loss in LOSSES.items()
        for suffix in ("", "_slopes")
    )


kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"), _formulas)


def row_losses(name: str, target: Csr, operands: Sequence[Tensor]) -> Tensor:
    return _sum_rows(name, target, _three(operands), _facts(name, target, operands[0]))


def gradients(
    name: str, target: Csr, operands: Sequence[Tensor], grad: Tensor, wanted: Sequence[int]
) -> list[Tensor]:
    given, (n_rows, width) = _three(operands), target.shape
    groups = min(n_rows, -(-BLOCKS * TILE // max(width, 1)))
    shared = [i for i in wanted if len(given[i]) != n_rows]
    sums = target.values.new_zeros(len(operands), groups, width) if shared else target.values
    outs = [torch.empty_like(a) if i in {*wanted} - {*shared} else a for i, a in enumerate(given)]
    facts, bits = _facts(name, target, given[0]), sum(1 << i for i in wanted)
    grad = literal(grad).to(sums.dtype).contiguous()
    _launch(name + "_slopes", target, given, facts, groups, bits, grad, *outs, sums)
    return [sums[i].sum(0, True).to(given[i].dtype) if i in shared else outs[i] for i in wanted]


def _three(operands: Sequence[Tensor]) -> list[Tensor]:
    given = [own.contiguous() for own in operands]
    return given + given[:1] * (3 - len(given))


def _facts(name: str, target: Csr, x: Tensor) -> Tensor | None:
    """Return what normalises each row: its largest, the `logsumexp` of the rest, and its total."""
    if name != "Categorical" or not x.shape[1]:
        return None
    largest, totals = x.amax(1).to(target.values.dtype), sum_rows(target, target.values.dtype)
    facts = torch.stack([largest, largest, totals], 1)
    zeros = target._replace(indptr=torch.zeros_like(target.indptr))
    facts[:, 1] = _sum_rows("Poisson", zeros, _three([x]), facts).log()  # its loss at 0 is `exp`
    return facts


def _sum_rows(name: str, target: Csr, given: list[Tensor], facts: Tensor | None) -> Tensor:
    n_rows, width = target.shape
    sums = target.values.new_empty(n_rows, -(-width // TILE))
    _launch(name, target, given, facts, n_rows, 0, sums, *given, sums)
    return sums.sum(1)


def _launch(
    name: str, target: Csr, given: list[Tensor], facts: Tensor | None, groups: int,
    *rest: Tensor | int,
) -> None:  # fmt: skip
    """Any tensor of the right type stands in for one that the kernel will not touch."""
    (n_rows, width), (x, a, b) = target.shape, given
    operands = x, a, width * (len(a) == n_rows), b, width * (len(b) == n_rows)
    known = (False, target.values) if facts is None else (True, facts)
    arguments = *target[:3], n_rows, width, target.nnz, *operands, *known, groups, *rest
    kernels.launch("apply", groups * -(-width // TILE) * cuda.BLOCK, *arguments, Loss=name)
