"""The types of values and indices, and what torch lacks for unsigned integers past 8 bits."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# Numba has no 16-bit floats. They travel as one-field records, so that a kernel's signature still
# says which kind it holds and `simd.convert` can decode the bits.
FLOAT16 = np.dtype([("float16", np.uint16)], align=True)
BFLOAT16 = np.dtype([("bfloat16", np.uint16)], align=True)
HALVES = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}

#: The supported value types, each with the dtype that kernels see.
DTYPES: dict[torch.dtype, np.dtype] = {
    torch.float16: FLOAT16,
    torch.bfloat16: BFLOAT16,
    torch.bool: np.dtype(np.bool_),
    torch.int8: np.dtype(np.int8),
    torch.int16: np.dtype(np.int16),
    torch.int32: np.dtype(np.int32),
    torch.int64: np.dtype(np.int64),
    torch.uint8: np.dtype(np.uint8),
    torch.uint16: np.dtype(np.uint16),
    torch.uint32: np.dtype(np.uint32),
    torch.uint64: np.dtype(np.uint64),
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}

#: For each floating type, the dtype in which kernels add it up.
SUMMED_IN = {
    torch.float16: DTYPES[torch.float32],
    torch.bfloat16: DTYPES[torch.float32],
    torch.float32: DTYPES[torch.float32],
    torch.float64: DTYPES[torch.float64],
}

#: By size in bytes, an integer type that all of torch's operations accept.
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def check_dtype(dtype: object, name: str = "dtype") -> None:
    """Raise unless `dtype` is a supported value type."""
    if not isinstance(dtype, torch.dtype) or dtype not in DTYPES:
        raise TypeError(
            f"{name} must be torch.bool, a torch integer type, or torch.float16, bfloat16, "
            f"float32 or float64; got {dtype!r}"
        )


def index_dtype(*sizes: int) -> torch.dtype:
    """Return int32 if it holds all `sizes`, and otherwise int64."""
    return torch.int32 if max(sizes) < 2**31 else torch.int64


def numpy_index_dtype(*sizes: int) -> np.dtype:
    """Return `index_dtype` as NumPy names it."""
    return DTYPES[index_dtype(*sizes)]


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which floats of `dtype` are computed."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def common_dtype(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """Return the type to which torch promotes all `dtypes`."""
    try:
        return functools.reduce(torch.promote_types, dtypes)
    except RuntimeError as error:
        names = ", ".join(map(str, set(dtypes)))
        raise TypeError(f"no one type holds {names}") from error


def lossless_dtype(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """Return the type to which NumPy promotes `dtypes`. torch's would round int32 to float32."""
    if len(set(dtypes)) == 1 or not all(dtype in DTYPES for dtype in dtypes):
        return common_dtype(dtypes)
    numpy_dtypes = {SUMMED_IN.get(dtype, DTYPES[dtype]) for dtype in dtypes}
    return getattr(torch, np.result_type(*numpy_dtypes).name)


def as_words(array: np.ndarray) -> np.ndarray:
    """View elements as integers of their size, so kernels that only move them compile less."""
    return array.view(DTYPES[SIGNED[array.itemsize]])


def as_signed(tensor: Tensor) -> Tensor:
    """View wide unsigned integers, which torch can hardly index or add, as signed ones."""
    if tensor.dtype in _WIDE_UNSIGNED:
        return tensor.view(SIGNED[tensor.itemsize])
    return tensor


def view_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """View a tensor as `dtype`, unless it is that: autograd and `vmap` stop at such a view."""
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Do `Tensor.to`, which takes microseconds to find that there is nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def convert_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Do `Tensor.to` as the CPU does. A GPU would clamp a negative float to an unsigned 0."""
    if not (tensor.is_floating_point() and dtype in _WIDE_UNSIGNED):
        return tensor.to(dtype)
    if dtype is not torch.uint64:
        return tensor.long().to(dtype)
    bits = torch.where(tensor < 0, tensor.long(), as_signed(tensor.to(dtype)))
    return bits.view(dtype)


def multiply_any(first: Tensor, second: Tensor | float) -> Tensor:
    """Do `torch.mul`, which a GPU lacks for wide unsigned integers. Signed ones wrap alike."""
    if first.dtype not in _WIDE_UNSIGNED and getattr(second, "dtype", None) not in _WIDE_UNSIGNED:
        return first * second
    dtype = torch.result_type(first, second)
    if dtype not in _WIDE_UNSIGNED:
        return first * second
    if isinstance(second, Tensor):
        second = as_signed(second.to(dtype))
    product = as_signed(first.to(dtype)) * second
    return product.view(dtype)


def index_select(tensor: Tensor, positions: Tensor) -> Tensor:
    """Return the elements, or rows, of a tensor of any type at `positions`."""
    if tensor.dtype in _WIDE_UNSIGNED:
        return as_signed(tensor).index_select(0, positions).view(tensor.dtype)
    return tensor.index_select(0, positions)
