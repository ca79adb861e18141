"""The products of a sparse matrix: their checks, autocast and batches."""

import torch
from torch import Tensor

from jitsparse._ops.extreme_product import extreme_product
from jitsparse._ops.matmul.operators import product, sampled_product, side_by_side
from jitsparse._ops.structure import Csr, shape_of
from jitsparse._runtime.arguments import TypeAndRuntimeError, ValueAndRuntimeError
from jitsparse._runtime.backends import check_device
from jitsparse._runtime.tracing import guard_or_false

_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FLOAT_DTYPES = (*_AUTOCAST_DTYPES, torch.float64)


def multiply(
    sparse: Csr, dense: Tensor, transposed: bool, trusted: bool, autocast: bool = True
) -> Tensor:
    """Return the product of a matrix, or its transpose, and a vector, matrix or batch of them.

    The arrays of a `CSRMatrix` are `trusted` to be canonical. Others may be in any order.
    """
    indptr, indices, values, n_columns = sparse
    n_rows = indptr.numel() - 1
    matrix = as_wide((n_columns, n_rows) if transposed else (n_rows, n_columns), dense)
    values, matrix = alike(values, matrix, autocast=autocast)
    by_column = not matrix.is_contiguous() and matrix.stride(0) == 1
    out = product(indptr, indices, values, n_columns, matrix, transposed, trusted, by_column, False)
    return out if dense.ndim == 2 else shaped_like(dense, out)


def multiply_and_reduce(sparse: Csr, dense: Tensor, reduce: str) -> Tensor:
    """Return the "mean", "amax" or "amin" of each element's terms. Empty rows give zeros."""
    values, matrix = alike(sparse.values, as_wide(shape_of(sparse), dense))
    sparse = Csr(sparse.indptr, sparse.indices, values, sparse.n_columns)
    if reduce == "mean":
        sums = multiply(sparse, matrix, transposed=False, trusted=True)
        return shaped_like(dense, per_entry(sums, sparse.indptr))
    return shaped_like(dense, extreme_product(sparse, matrix, reduce == "amax"))


def per_entry(sums: Tensor, indptr: Tensor) -> Tensor:
    """Divide each row of a product by its number of terms."""
    lengths = indptr.diff().clamp(min=1)[:, None].to(torch.promote_types(sums.dtype, torch.float32))
    return (sums / lengths).to(sums.dtype)


def as_wide(shape: tuple[int, int], dense: Tensor) -> Tensor:
    """Return a vector, matrix or batch as one matrix. Raise unless it fits a matrix of `shape`."""
    sizes = dense.shape
    if len(sizes) == 2 and not guard_or_false(sizes[0] != shape[1]):
        return dense
    if not sizes or guard_or_false(sizes[max(len(sizes) - 2, 0)] != shape[1]):
        raise ValueAndRuntimeError(
            f"cannot multiply sparse of shape {shape} by dense of shape {tuple(sizes)}: "
            f"dense must be a vector, matrix or batch of matrices with {shape[1]} rows"
        )
    return dense[:, None] if len(sizes) == 1 else side_by_side(dense)


def shaped_like(dense: Tensor, out: Tensor) -> Tensor:
    """Undo `as_wide` on a product."""
    if dense.ndim <= 2:
        return out if dense.ndim == 2 else out[:, 0]
    return out.view(out.shape[0], *dense.shape[:-2], dense.shape[-1]).movedim(0, -2).contiguous()


def sample(pattern: Csr, left: Tensor, right: Tensor, autocast: bool = True) -> Tensor:
    """Return the elements of `left @ right.T` at the entries of a `CSRMatrix`."""
    n_rows, n_columns = shape_of(pattern)
    sizes = zip((n_rows, n_columns, *left.shape[1:]), (*left.shape[:1], *right.shape), strict=False)
    if left.ndim != 2 or right.ndim != 2 or any(guard_or_false(a != b) for a, b in sizes):
        raise ValueAndRuntimeError(
            f"a pattern of shape {pattern.shape} needs left of shape ({n_rows}, m) and right of "
            f"shape ({n_columns}, m); got {tuple(left.shape)} and {tuple(right.shape)}"
        )
    _shared_device_type(pattern.indices, left, ("pattern", "left"))
    left, right = alike(left, right, ("left", "right"), autocast)
    return sampled_product(pattern.indptr, pattern.indices, n_columns, left, right, True)


def alike(
    first: Tensor,
    second: Tensor,
    names: tuple[str, str] = ("sparse", "dense"),
    autocast: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return two operands after autocast, or raise unless they share a device and a float type."""
    device_type = (
        "cpu" if first.is_cpu and second.is_cpu else _shared_device_type(first, second, names)
    )
    if autocast and torch.is_autocast_enabled(device_type):
        lower = torch.get_autocast_dtype(device_type)
        first = first.to(lower) if first.dtype in _AUTOCAST_DTYPES else first
        second = second.to(lower) if second.dtype in _AUTOCAST_DTYPES else second
    dtype = first.dtype
    if second.dtype != dtype or dtype not in _FLOAT_DTYPES:
        raise TypeAndRuntimeError(
            f"{names[0]} has dtype {first.dtype} and {names[1]} has {second.dtype}, but they need "
            "one floating type; as_csr and the loader convert with dtype="
        )
    return first, second


def _shared_device_type(first: Tensor, second: Tensor, names: tuple[str, str]) -> str:
    """Return the type of the device of two tensors, or raise if they are on different ones."""
    device = first.device
    if second.device != device:
        raise ValueAndRuntimeError(
            f"{names[0]} is on {device} but {names[1]} is on {second.device}; move one"
        )
    check_device(device)
    return device.type
