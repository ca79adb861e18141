"""Moving arrays between torch, NumPy and other DLPack speakers without copies."""

import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from jitsparse._compat.torch_private import COMPILER_MODULE, is_zero_tensor

P = ParamSpec("P")
R = TypeVar("R")

# Numba has no 16-bit floats. They travel as one-field records, so that a kernel's signature still
# says which kind it holds and `simd.convert` can decode the bits.
FLOAT16 = np.dtype([("float16", np.uint16)], align=True)
BFLOAT16 = np.dtype([("bfloat16", np.uint16)], align=True)
HALVES = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

#: The supported value types, each with the dtype that kernels see.
DTYPES: dict[torch.dtype, np.dtype] = HALVES | {
    getattr(torch, name): np.dtype(name) for name in ("bool", *_INTEGERS, "float32", "float64")
}

#: For each floating type, the dtype in which kernels add it up.
SUMMED_IN = dict.fromkeys([*HALVES, torch.float32], DTYPES[torch.float32])
SUMMED_IN[torch.float64] = DTYPES[torch.float64]

#: By size in bytes, an integer type that all of torch's operations accept.
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_FROM_RECORD = {record: dtype for dtype, record in HALVES.items()}
_lenders = dict[tuple[int, int], weakref.ref]()  # by address and size; see Memo for the callback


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


def index_type(*sizes: int) -> np.dtype:
    """Return `index_dtype` as kernels see it."""
    return DTYPES[index_dtype(*sizes)]


def common_dtype(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """Return the type to which torch promotes all `dtypes`."""
    try:
        return functools.reduce(torch.promote_types, dtypes)
    except RuntimeError as error:
        raise TypeError(f"no one type holds {', '.join(map(str, set(dtypes)))}") from error


def lossless_dtype(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """Return the type to which NumPy promotes `dtypes`. torch's would round int32 to float32."""
    if len(set(dtypes)) == 1 or not all(dtype in DTYPES for dtype in dtypes):
        return common_dtype(dtypes)
    seen = {np.dtype(np.float32) if dtype in HALVES else DTYPES[dtype] for dtype in dtypes}
    return getattr(torch, np.result_type(*seen).name)


def as_signed(tensor: Tensor) -> Tensor:
    """View wide unsigned integers, which torch can hardly index or add, as signed ones."""
    if tensor.dtype in _WIDE_UNSIGNED:
        return tensor.view(SIGNED[tensor.itemsize])
    return tensor


def reinterpreted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """View a tensor as `dtype`, unless it is that: autograd and `vmap` stop at such a view."""
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Do `Tensor.to` as the CPU does. A GPU would clamp a negative float to an unsigned 0."""
    if not (tensor.is_floating_point() and dtype in _WIDE_UNSIGNED):
        return tensor.to(dtype)
    if dtype is not torch.uint64:
        return tensor.long().to(dtype)
    return tensor.long().where(tensor < 0, as_signed(tensor.to(dtype))).view(dtype)


def multiplied(first: Tensor, second: Tensor | float) -> Tensor:
    """Do `torch.mul`, which a GPU lacks for wide unsigned integers. Signed ones wrap alike."""
    if first.dtype not in _WIDE_UNSIGNED and getattr(second, "dtype", None) not in _WIDE_UNSIGNED:
        return first * second
    dtype = torch.result_type(first, second)
    if dtype not in _WIDE_UNSIGNED:
        return first * second
    if isinstance(second, Tensor):
        second = as_signed(second.to(dtype))
    return (as_signed(first.to(dtype)) * second).view(dtype)


def gathered(tensor: Tensor, positions: Tensor) -> Tensor:
    """Return the elements, or rows, of a tensor of any type at `positions`."""
    if tensor.dtype in _WIDE_UNSIGNED:
        return as_signed(tensor).index_select(0, positions).view(tensor.dtype)
    return tensor.index_select(0, positions)


def as_words(array: np.ndarray) -> np.ndarray:
    """View elements as integers of their size, so kernels that only move them compile less."""
    return array.view(DTYPES[SIGNED[array.itemsize]])


def as_operand(source: Any, name: str) -> Tensor:
    """Return any array as a dense tensor, sharing memory where torch can describe it.

    The result may alias read-only memory: never write to it or hand it to the user. It may also
    wrap another tensor, so only an operator, which torch's dispatcher unwraps for, may read it.
    """
    if not isinstance(source, Tensor):
        if hasattr(source, "nnz"):
            raise TypeError(
                f"{name} must be dense; got a sparse {type(source).__name__}. Convert it with "
                "as_csr(A).to_dense(), a batch of rows at a time if it is large"
            )
        return torch.as_tensor(source) if torch.compiler.is_compiling() else _share(source, name)
    if source.layout is not torch.strided or source.is_nested:
        raise TypeError(f"{name} must be a dense tensor; got a nested or {source.layout} one")
    return source


def as_tensor(source: Any, name: str) -> Tensor:
    """Return any array as a dense tensor that has memory of its own, for a kernel to read."""
    tensor = as_operand(source, name)
    if is_wrapper(tensor):
        raise TypeError(
            f"{name} must be a plain tensor; got {type(tensor).__name__}, which wraps its data"
        )
    return tensor


def is_wrapper(tensor: Tensor) -> bool:
    """Tell whether a tensor is of a class that keeps its data elsewhere, as distributed ones do."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _share(source: Any, name: str) -> Tensor:
    if isinstance(source, np.ndarray):
        return _share_numpy(source, name)
    if hasattr(source, "__dlpack__"):
        if any(stride < 0 for stride in getattr(source, "strides", None) or ()):
            source = source.copy()  # torch aborts the process on negative strides
        return from_dlpack(source)
    if hasattr(source, "__array__"):  # pandas and its like
        return _share_numpy(np.asarray(source), name)
    raise TypeError(f"{name} must be a tensor or an array; got {type(source).__name__}")


def _share_numpy(array: np.ndarray, name: str) -> Tensor:
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        raise TypeError(f"{name} must hold numbers of a type that torch has; got {array.dtype}")
    if np.ma.is_masked(array):
        raise TypeError(f"{name} has masked elements; choose their value with .filled()")
    describable = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (describable and array.dtype.isnative and array.flags.aligned):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    tensor = from_numpy(array)
    if array.flags.c_contiguous:
        key = tensor.data_ptr(), array.nbytes
        _lenders.setdefault(key, weakref.ref(array, functools.partial(_lenders.pop, key)))
    return tensor


def lender_of(tensor: Tensor) -> np.ndarray | None:
    """Return the array whose memory `as_tensor` gave to `tensor`, if it has not moved since.

    Unlike a view of the tensor, that array outlives `Tensor.share_memory_`.
    """
    plain = tensor.is_cpu and tensor.is_contiguous()
    found = _lenders.get((tensor.data_ptr(), tensor.nbytes)) if plain else None
    return found() if found else None


def lasting_view(tensor: Tensor) -> np.ndarray:
    """Return a vector as an array that is safe to keep: the one that lent its memory, or a copy."""
    lender = lender_of(as_tensor(tensor, "each array"))
    if lender is None:
        return np.array(to_numpy(tensor.cpu()))
    return lender.reshape(-1).view(DTYPES[tensor.dtype])


def from_numpy(array: np.ndarray) -> Tensor:
    """Do `to_torch` on an array that may be read-only. Never write to the result."""
    if not array.flags.writeable:
        # Only DLPack 1.0 can export read-only memory, and torch drops the flag anyway.
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return to_torch(array)


def is_read_only(source: Any) -> bool:
    """Tell whether `source` is a NumPy array that must not be written."""
    return isinstance(source, np.ndarray) and not source.flags.writeable


def literal(tensor: Tensor) -> Tensor:
    """Return a tensor whose memory holds its values, with no flag that negates or zeroes them."""
    lazy = tensor.is_neg() or tensor.is_conj() or is_zero_tensor(tensor)
    return tensor.clone() if lazy else tensor


class _Export:
    """A tensor's DLPack capsule, without the checks that triple `Tensor.__dlpack__`'s cost."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: object) -> Any:
        return to_dlpack(self.tensor)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return a read-only view of a CPU tensor, in the dtype that kernels see.

    Do not keep the view: `Tensor.share_memory_` frees the memory under it.
    """
    tensor = literal(tensor)
    record = HALVES.get(tensor.dtype)
    if record is None:
        return np.from_dlpack(_Export(tensor))
    return np.from_dlpack(_Export(tensor.view(torch.int16))).view(record)


def as_array(tensor: Tensor) -> np.ndarray:
    """Return any tensor for NumPy to read, with 16-bit floats as float32."""
    tensor = literal(tensor.detach().cpu())
    return np.from_dlpack(tensor.float() if tensor.dtype in HALVES else tensor)


def to_torch(array: np.ndarray) -> Tensor:
    """Hand a writable array with no negative strides, such as a kernel's output, to torch."""
    if array.dtype.names is not None:
        return to_torch(array.view(np.int16)).view(_FROM_RECORD[array.dtype])
    tensor = from_dlpack(array.__dlpack__())
    # NumPy gives an empty array strides of 0, which torch 2.10 takes for not contiguous.
    return tensor if array.size else tensor.new_empty(array.shape)


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """Keep `torch.compile` out of `function`, without paying seconds to import it."""
    disabled: Callable[P, R] | None = None

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal disabled
        if disabled is None and COMPILER_MODULE in sys.modules:
            disabled = torch.compiler.disable(function)
        return (disabled or function)(*args, **kwargs)

    return call


def optional(module: str, package: str) -> ModuleType:
    """Import a package of the `io` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {package}: run `pip install {package}`") from error
