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
    decay: float  # the share of a weight that is taken away


def moment_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the type of a parameter's moments. In float16, squared gradients would underflow."""
    return torch.float32 if dtype is torch.float16 else dtype


def update_rows(
    weight: Tensor, first: Tensor, second: Tensor, grad: Tensor, constants: Constants
) -> None:
    """Update a weight and its two moments in place, where a COO gradient has entries."""
    arrays = [as_tensor(array, "a parameter or its state") for array in (weight, first, second)]
    dtypes = [weight.dtype, *[moment_dtype(weight.dtype)] * 2, weight.dtype]
    everything = *arrays, grad
    if (
        len({(a.shape, a.device) for a in everything}) > 1
        or [a.dtype for a in everything] != dtypes
    ):
        found = ", ".join(f"{tuple(a.shape)} {a.dtype} on {a.device}" for a in everything)
        raise ValueError(
            f"a parameter, its two moments and its gradient must be alike; got {found}"
        )
    backend, dims = choose(weight.device, cpu, portable, cuda), grad.sparse_dim()
    places, values = _distinct_places(grad)
    count, width = places.shape[1], math.prod(weight.shape[dims:])
    values = literal(values).reshape(count, width).contiguous()
    if all(array.is_contiguous() for array in arrays):
        tables = [array.flatten(0, dims - 1) for array in arrays]
        backend.update(tables, _rows(places, weight.shape), values, constants)
        torch.autograd.graph.increment_version(arrays)
        return
    touched = [array[tuple(places)].contiguous() for array in arrays]
    backend.update(touched, torch.arange(count, device=places.device), values, constants)
    for array, updated in zip(arrays, touched, strict=True):
        array[tuple(places)] = updated


def _rows(places: Tensor, shape: torch.Size) -> Tensor:
    """Return the numbers of places, with all sparse dimensions read as one."""
    rows = places[0]
    for dim in range(1, len(places)):
        rows = rows * shape[dim] + places[dim]
    return rows.contiguous()


def _distinct_places(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return a gradient's indices and values, with repeats summed: the update is not linear."""
    if grad.is_cpu:  # looking costs no wait here, and threads must never share a row
        places = grad._indices()
        for dim in range(len(places)):
            structure.check_range(places[dim], grad.shape[dim], "column" if dim else "row")
        rows = _rows(places, grad.shape)
        if (rows[1:] > rows[:-1]).all():
            return places, grad._values()
        grad = torch.sparse_coo_tensor(places, grad._values(), grad.shape, check_invariants=False)
    grad = grad.coalesce()
    return grad.indices(), grad.values()
