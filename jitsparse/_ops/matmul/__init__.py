"""The products of a sparse matrix: their checks, autocast and batches."""

from typing import NamedTuple

import torch
from torch import Tensor

from jitsparse._ops.matmul import cpu
from jitsparse._ops.matmul.extremes import extreme_product
from jitsparse._ops.matmul.operators import product, sampled_product, side_by_side
from jitsparse._ops.matmul.pattern import Pattern
from jitsparse._ops.structure import Csr, shape_of
from jitsparse._runtime.arguments import TypeAndRuntimeError, ValueAndRuntimeError
from jitsparse._runtime.backends import check_device
from jitsparse._runtime.dtypes import at_least_float32
from jitsparse._runtime.operators import can_skip_operator
from jitsparse._runtime.tracing import guard_or_false

_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FLOAT_DTYPES = (*_AUTOCAST_DTYPES, torch.float64)


class Operand(NamedTuple):
    """The sparse side of a product."""

    arrays: Csr
    transposed: bool = False  # whether the operand is the transpose of these arrays
    trusted: bool = True  # whether they are canonical. If not, rows may be unsorted and repeat


def multiply(sparse: Operand, dense: Tensor, *, autocast: bool = True) -> Tensor:
    """Return the product of a sparse matrix and a vector, a matrix or a batch of matrices."""
    (indptr, indices, values, n_columns), transposed, trusted = sparse
    n_rows = indptr.numel() - 1
    if not transposed and _needs_only_the_kernel(values, dense, n_columns):
        return cpu.product(Pattern(indptr, indices, (n_rows, n_columns), trusted), values, dense)
    matrix = as_wide((n_columns, n_rows) if transposed else (n_rows, n_columns), dense)
    values, matrix = match_operands(values, matrix, autocast=autocast)
    dense_by_column = not matrix.is_contiguous() and matrix.stride(0) == 1
    by_column = False
    options = transposed, trusted, dense_by_column, by_column
    out = product(indptr, indices, values, n_columns, matrix, *options)
    return out if dense.ndim == 2 else shaped_like(dense, out)


def _needs_only_the_kernel(values: Tensor, dense: Tensor, n_columns: int) -> bool:
    """Tell whether a product has nothing to refuse, convert or record.

    The general way takes longer than the kernel does on ten thousand entries.
    """
    return (
        can_skip_operator(values, dense)
        and dense.dtype is values.dtype
        and values.dtype in _FLOAT_DTYPES
        and 1 <= dense.ndim <= 2
        and dense.shape[0] == n_columns
        and not torch.is_autocast_enabled("cpu")
    )


def multiply_and_reduce(sparse: Csr, dense: Tensor, reduce: str) -> Tensor:
    """Return the "mean", "amax" or "amin" of each element's terms. Empty rows give zeros."""
    if reduce not in ("mean", "amax", "amin"):
        raise ValueAndRuntimeError(
            f"reduce must be 'sum', 'mean', 'amax' or 'amin'; got {reduce!r}"
        )
    values, matrix = match_operands(sparse.values, as_wide(shape_of(sparse), dense))
    sparse = Csr(sparse.indptr, sparse.indices, values, sparse.n_columns)
    if reduce == "mean":
        sums = multiply(Operand(sparse), matrix)
        return shaped_like(dense, mean_of_terms(sums, sparse.indptr))
    return shaped_like(dense, extreme_product(sparse, matrix, largest=reduce == "amax"))


def mean_of_terms(sums: Tensor, indptr: Tensor) -> Tensor:
    """Divide each row of a product by its number of terms."""
    n_terms = indptr.diff().clamp(min=1).to(at_least_float32(sums.dtype))
    return (sums / n_terms[:, None]).to(sums.dtype)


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
    *batch_shape, _, width = dense.shape
    return out.view(out.shape[0], *batch_shape, width).movedim(0, -2).contiguous()


def sample_product(pattern: Csr, left: Tensor, right: Tensor, *, autocast: bool = True) -> Tensor:
    """Return the elements of `left @ right.T` at the entries of a `CSRMatrix`."""
    n_rows, n_columns = shape_of(pattern)
    if (
        left.ndim != 2
        or right.ndim != 2
        or guard_or_false(left.shape[0] != n_rows)
        or guard_or_false(right.shape[0] != n_columns)
        or guard_or_false(left.shape[1] != right.shape[1])
    ):
        raise ValueAndRuntimeError(
            f"a pattern of shape {pattern.shape} needs left of shape ({n_rows}, m) and right of "
            f"shape ({n_columns}, m); got {tuple(left.shape)} and {tuple(right.shape)}"
        )
    _shared_device_type(pattern.indices, left, ("pattern", "left"))
    left, right = match_operands(left, right, names=("left", "right"), autocast=autocast)
    trusted = True
    return sampled_product(pattern.indptr, pattern.indices, n_columns, left, right, trusted)


def match_operands(
    first: Tensor,
    second: Tensor,
    *,
    names: tuple[str, str] = ("sparse", "dense"),
    autocast: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return two operands after autocast, or raise unless they share a device and a float type."""
    is_on_cpu = first.is_cpu and second.is_cpu  # several times faster than reading their devices
    device_type = "cpu" if is_on_cpu else _shared_device_type(first, second, names)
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
