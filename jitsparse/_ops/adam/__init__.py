"""Adam's update of the rows that a sparse gradient holds."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.adam import cpu, cuda, portable
from jitsparse._runtime.backends import choose
from jitsparse._runtime.interop import as_tensor, literal


class Constants(NamedTuple):
    first_rate: float  # 1 - beta1
    second_rate: float  # 1 - beta2
    eps: float
    step_size: float  # the learning rate with both bias corrections
    sign: float  # of the gradient


def update_rows(
    weight: Tensor, first: Tensor, second: Tensor, grad: Tensor, constants: Constants
) -> None:
    """Update a weight and its two moments in place, from a COO gradient of one sparse dimension."""
    arrays = [as_tensor(array, "a parameter or its state") for array in (weight, first, second)]
    if len({(a.shape, a.dtype, a.device) for a in (*arrays, grad)}) > 1:
        found = ", ".join(f"{tuple(a.shape)} {a.dtype} on {a.device}" for a in (*arrays, grad))
        raise ValueError(
            f"a parameter, its two moments and its gradient must be alike; got {found}"
        )
    backend = choose(weight.device, cpu, portable, cuda)
    rows, values = _distinct_rows(grad)
    values = literal(values).reshape(len(rows), math.prod(weight.shape[1:])).contiguous()
    if all(array.is_contiguous() for array in arrays):
        backend.update(arrays, rows, values, constants)
        torch.autograd.graph.increment_version(arrays)
        return
    touched = [array.index_select(0, rows).contiguous() for array in arrays]
    backend.update(touched, torch.arange(len(rows), device=rows.device), values, constants)
    for array, updated in zip(arrays, touched, strict=True):
        array.index_copy_(0, rows, updated)


def _distinct_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return a gradient's rows and values, with repeats summed: the update is not linear."""
    if grad.is_cpu:  # looking costs no wait here, and threads must never share a row
        rows = grad._indices()[0]
        structure.check_range(rows, len(grad), "row")
        if (rows[1:] > rows[:-1]).all():
            return rows.contiguous(), grad._values()
        grad = torch.sparse_coo_tensor(
            rows[None], grad._values(), grad.shape, check_invariants=False
        )
    grad = grad.coalesce()
    return grad.indices()[0].contiguous(), grad.values()
