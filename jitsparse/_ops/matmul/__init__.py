"""The products of a sparse matrix: their checks, autocast and batches."""

import torch
from torch import Tensor

from jitsparse._ops.matmul.operators import product, sampled_product, side_by_side
from jitsparse._ops.structure import Csr, shape_of
from jitsparse._runtime.arguments import TypeAndRuntimeError, ValueAndRuntimeError
from jitsparse._runtime.backends import check_device

_AUTOCAST = (torch.float16, torch.bfloat16, torch.float32)


def multiply(sparse: Csr, dense: Tensor, transposed: bool, trusted: bool) -> Tensor:
    """Return the product of a matrix, or its transpose, and a vector, matrix or batch of them."""
    shape = shape_of(sparse)[::-1] if transposed else shape_of(sparse)
    if not dense.ndim or dense.shape[max(dense.ndim - 2, 0)] != shape[1]:
        raise ValueAndRuntimeError(
            f"cannot multiply sparse of shape {shape} by dense of shape {tuple(dense.shape)}: "
            f"dense must be a vector, matrix or batch of matrices with {shape[1]} rows"
        )
    values, dense = alike(sparse.values, dense, ("sparse", "dense"))
    wide = dense if dense.ndim == 2 else dense[:, None] if dense.ndim == 1 else side_by_side(dense)
    by_column = not wide.is_contiguous() and wide.stride(0) == 1
    indptr, indices, _, n_columns = sparse
    out = product(indptr, indices, values, n_columns, wide, transposed, trusted, by_column, False)
    if dense.ndim <= 2:
        return out if dense.ndim == 2 else out[:, 0]
    return out.view(shape[0], *dense.shape[:-2], dense.shape[-1]).movedim(0, -2).contiguous()


def sample(pattern: Csr, left: Tensor, right: Tensor) -> Tensor:
    """Return the elements of `left @ right.T` at the entries of a `CSRMatrix`."""
    n_rows, n_columns = shape_of(pattern)
    if left.ndim != 2 or left.shape[0] != n_rows or right.shape != (n_columns, left.shape[1]):
        raise ValueAndRuntimeError(
            f"a pattern of shape {pattern.shape} needs left of shape ({n_rows}, m) and right of "
            f"shape ({n_columns}, m); got {tuple(left.shape)} and {tuple(right.shape)}"
        )
    _check_devices(pattern.indices, left, ("pattern", "left"))
    left, right = alike(left, right, ("left", "right"))
    return sampled_product(pattern.indptr, pattern.indices, n_columns, left, right, True)


def alike(first: Tensor, second: Tensor, names: tuple[str, str]) -> tuple[Tensor, Tensor]:
    """Return two operands after autocast, or raise unless they share a device and a float type."""
    _check_devices(first, second, names)
    check_device(first.device)
    kind = "cpu" if first.is_cpu else first.device.type
    if torch.is_autocast_enabled(kind):
        lower = torch.get_autocast_dtype(kind)
        first, second = (x.to(lower) if x.dtype in _AUTOCAST else x for x in (first, second))
    if first.dtype != second.dtype or first.dtype not in (*_AUTOCAST, torch.float64):
        raise TypeAndRuntimeError(
            f"{names[0]} has dtype {first.dtype} and {names[1]} has {second.dtype}, but they need "
            "one floating type; as_csr and the loader convert with dtype="
        )
    return first, second


def _check_devices(first: Tensor, second: Tensor, names: tuple[str, str]) -> None:
    if first.device != second.device:
        raise ValueAndRuntimeError(
            f"{names[0]} is on {first.device} but {names[1]} is on {second.device}; move one"
        )
