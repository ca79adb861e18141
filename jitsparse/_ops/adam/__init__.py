"""Adam's update of the rows that a sparse gradient holds."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from jitsparse._compat.torch_private import coo_indices, coo_values
from jitsparse._ops.adam import cpu, cuda, portable
from jitsparse._ops.structure.checks import ascends_within, check_range
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.interop import as_tensor, resolve_neg_conj


class Constants(NamedTuple):
    """The numbers of one step."""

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
    weight: Tensor, first_moment: Tensor, second_moment: Tensor, grad: Tensor, constants: Constants
) -> None:
    """Update a weight and its two moments in place, where a COO gradient has entries."""
    arrays = [weight, first_moment, second_moment]
    for array in arrays:
        as_tensor(array, "a parameter or its state")
    _check_alike(weight, first_moment, second_moment, grad)
    backend = choose_backend(weight.device, cpu, portable, cuda)

    coordinates, rows, values = _distinct_rows(grad)
    sparse_dims = coordinates.shape[0]
    if values.ndim != 2:
        values = values.reshape(rows.numel(), math.prod(weight.shape[sparse_dims:]))
    values = resolve_neg_conj(values).contiguous()

    if weight.is_contiguous() and first_moment.is_contiguous() and second_moment.is_contiguous():
        tables = arrays if sparse_dims == 1 else [a.flatten(0, sparse_dims - 1) for a in arrays]
        backend.update(tables, rows, values, constants)
        torch.autograd.graph.increment_version(arrays)
        return
    index = tuple(coordinates)
    copies = [array[index].contiguous() for array in arrays]
    backend.update(copies, torch.arange(rows.numel(), device=rows.device), values, constants)
    for array, updated in zip(arrays, copies, strict=True):
        array[index] = updated


def _check_alike(weight: Tensor, first: Tensor, second: Tensor, grad: Tensor) -> None:
    shapes_agree = weight.shape == first.shape == second.shape == grad.shape
    devices_agree = weight.device == first.device == second.device == grad.device
    moments_fit = first.dtype is second.dtype is moment_dtype(weight.dtype)
    if not (shapes_agree and devices_agree and moments_fit and grad.dtype is weight.dtype):
        arrays = weight, first, second, grad
        described = ", ".join(f"{tuple(a.shape)} {a.dtype} on {a.device}" for a in arrays)
        raise ValueError(
            f"a parameter, its two moments and its gradient must be alike; got {described}"
        )


def _distinct_rows(grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a gradient's coordinates, its row numbers and its values, with repeats summed.

    The update is not linear, and threads must never share a row.
    """
    coordinates, shape = coo_indices(grad), grad.shape
    if grad.is_cpu:  # looking costs no wait here, so torch's mark of "coalesced" is not trusted
        if coordinates.shape[0] == 1:
            rows = coordinates.view(-1)
            if ascends_within(rows, shape[0]):
                return coordinates, rows, coo_values(grad)
        for dim, index in enumerate(coordinates):
            check_range(index, shape[dim], "column" if dim else "row")
        grad = torch.sparse_coo_tensor(coordinates, coo_values(grad), shape, check_invariants=False)
    grad = grad.coalesce()
    coordinates = coo_indices(grad)
    rows = coordinates[0]
    for dim in range(1, coordinates.shape[0]):  # all sparse dimensions are read as one
        rows = rows * shape[dim] + coordinates[dim]
    return coordinates, rows.contiguous(), coo_values(grad)
