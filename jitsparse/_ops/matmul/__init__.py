"""The products of a sparse matrix: their checks, autocast and batches."""

import torch
from torch import Tensor

from jitsparse._ops.extreme_product import extreme_product
from jitsparse._ops.matmul.operators import product, sampled_product, side_by_side
from jitsparse._ops.structure import Csr, shape_of
from jitsparse._runtime.arguments import TypeAndRuntimeError, ValueAndRuntimeError
from jitsparse._runtime.backends import check_device
from jitsparse._runtime.operators import is_certain

_AUTOCAST = (torch.float16, torch.bfloat16, torch.float32)


def multiply(sparse: Csr, dense: Tensor, transposed: bool, trusted: bool) -> Tensor:
    """Return the product of a matrix, or its transpose, and a vector, matrix or batch of them."""
    wide = as_wide(shape_of(sparse)[::-1] if transposed else shape_of(sparse), dense)
    values, wide = alike(sparse.values, wide, ("sparse", "dense"))
    by_column = not wide.is_contiguous() and wide.stride(0) == 1
    indptr, indices, _, n_columns = sparse
    out = product(indptr, indices, values, n_columns, wide, transposed, trusted, by_column, False)
    return shaped_like(dense, out)


def multiply_and_reduce(sparse: Csr, dense: Tensor, reduce: str) -> Tensor:
    """Return the "mean", "amax" or "amin" of each element's terms. Empty rows give zeros."""
    values, wide = alike(sparse.values, as_wide(shape_of(sparse), dense), ("sparse", "dense"))
    indptr, indices, _, n_columns = sparse
    if reduce != "mean":
        out = extreme_product(Csr(indptr, indices, values, n_columns), wide, reduce == "amax")
        return shaped_like(dense, out)
    sums = multiply(Csr(indptr, indices, values, n_columns), wide, False, True)
    return shaped_like(dense, per_entry(sums, indptr))


def per_entry(sums: Tensor, indptr: Tensor) -> Tensor:
    """Divide each row of a product by its number of terms."""
    lengths = indptr.diff().clamp(min=1)[:, None].to(torch.promote_types(sums.dtype, torch.float32))
    return (sums / lengths).to(sums.dtype)


def as_wide(shape: tuple[int, int], dense: Tensor) -> Tensor:
    """Return what a sparse matrix of `shape` multiplies as one matrix. Raise unless it fits."""
    if not dense.ndim or is_certain(dense.shape[max(dense.ndim - 2, 0)] != shape[1]):
        raise ValueAndRuntimeError(
            f"cannot multiply sparse of shape {shape} by dense of shape {tuple(dense.shape)}: "
            f"dense must be a vector, matrix or batch of matrices with {shape[1]} rows"
        )
    return dense if dense.ndim == 2 else dense[:, None] if dense.ndim == 1 else side_by_side(dense)


def shaped_like(dense: Tensor, out: Tensor) -> Tensor:
    """Undo `as_wide` on a product."""
    if dense.ndim <= 2:
        return out if dense.ndim == 2 else out[:, 0]
    return out.view(out.shape[0], *dense.shape[:-2], dense.shape[-1]).movedim(0, -2).contiguous()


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
