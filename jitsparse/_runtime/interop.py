"""Moving arrays between torch, NumPy and other DLPack speakers without copies."""

import functools
import importlib
import weakref
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from jitsparse._compat.torch_private import is_zero_tensor
from jitsparse._runtime.dtypes import DTYPES, HALVES, as_signed, view_as
from jitsparse._runtime.tracing import is_wrapper

_HALF_OF_RECORD = {record: dtype for dtype, record in HALVES.items()}

#: By address and size, the NumPy arrays whose memory tensors share.
_lenders: dict[tuple[int, int], weakref.ref] = {}


def as_operand(source: object, name: str) -> Tensor:
    """Return any array as a dense tensor, sharing memory where torch can describe it.

    The result may alias read-only memory: never write to it or hand it to the user. It may also
    wrap another tensor, so only an operator, which torch's dispatcher unwraps for, may read it.
    """
    if isinstance(source, Tensor):
        if source.layout is not torch.strided or source.is_nested:
            raise TypeError(f"{name} must be a dense tensor; got a nested or {source.layout} one")
        return source
    if hasattr(source, "nnz"):
        raise TypeError(
            f"{name} must be dense; got a sparse {type(source).__name__}. Convert it with "
            "as_csr(A).to_dense(), a batch of rows at a time if it is large"
        )
    if torch.compiler.is_compiling():
        return torch.as_tensor(source)
    return _share(source, name)


def as_tensor(source: object, name: str) -> Tensor:
    """Return any array as a dense tensor that has memory of its own, for a kernel to read."""
    tensor = as_operand(source, name)
    if is_wrapper(tensor):
        raise TypeError(
            f"{name} must be a plain tensor; got {type(tensor).__name__}, which wraps its data"
        )
    return tensor


def _share(source: Any, name: str) -> Tensor:
    if isinstance(source, np.ndarray):
        return _share_numpy(source, name)
    if hasattr(source, "__dlpack__"):
        return _share_dlpack(source)
    if hasattr(source, "__array__"):  # pandas and its like
        return _share_numpy(np.asarray(source), name)
    raise TypeError(f"{name} must be a tensor or an array; got {type(source).__name__}")


def _share_dlpack(source: Any) -> Tensor:
    """torch aborts on negative strides, so a reversed view is shared forwards, and then flipped.

    A copy that CuPy made would lie in its own pool, which does not know of torch's streams, and
    could hand it out again before a kernel has read it.
    """
    strides = getattr(source, "strides", None) or ()
    reversed_axes = [axis for axis, stride in enumerate(strides) if stride < 0]
    if not reversed_axes:
        return from_dlpack(source)
    steps = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)
    forwards = from_dlpack(source[steps])
    return view_as(as_signed(forwards).flip(reversed_axes), forwards.dtype)


def _share_numpy(array: np.ndarray, name: str) -> Tensor:
    is_long_double = array.dtype.char in "gG"
    if array.dtype.kind not in "biufc" or is_long_double:
        raise TypeError(f"{name} must hold numbers of a type that torch has; got {array.dtype}")
    if np.ma.is_masked(array):
        raise TypeError(f"{name} has masked elements; choose their value with .filled()")
    strides_fit = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (strides_fit and array.dtype.isnative and array.flags.aligned):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    tensor = from_numpy(array)
    if array.flags.c_contiguous:
        key = tensor.data_ptr(), array.nbytes
        forget = functools.partial(_lenders.pop, key)  # it runs no Python code, as in `Memo`
        _lenders.setdefault(key, weakref.ref(array, forget))
    return tensor


def lender_of(tensor: Tensor) -> np.ndarray | None:
    """Return the array whose memory `as_tensor` gave to `tensor`, if it has not moved since.

    Unlike a view of the tensor, that array outlives `Tensor.share_memory_`.
    """
    if not (tensor.is_cpu and tensor.is_contiguous()):
        return None
    reference = _lenders.get((tensor.data_ptr(), tensor.nbytes))
    return None if reference is None else reference()


def lasting_view(tensor: Tensor) -> np.ndarray:
    """Return a vector as an array that is safe to keep: the one that lent its memory, or a copy."""
    lender = lender_of(as_tensor(tensor, "each array"))
    if lender is None:
        return np.array(to_numpy(tensor.cpu()))
    return lender.reshape(-1).view(DTYPES[tensor.dtype])


def is_read_only(source: object) -> bool:
    """Tell whether `source` is a NumPy array that must not be written."""
    return isinstance(source, np.ndarray) and not source.flags.writeable


def resolve_neg_conj(tensor: Tensor) -> Tensor:
    """Return a tensor whose memory holds its values, with no flag that negates or zeroes them."""
    has_flag = tensor.is_neg() or tensor.is_conj() or is_zero_tensor(tensor)
    return tensor.clone() if has_flag else tensor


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
    tensor = resolve_neg_conj(tensor)
    record = HALVES.get(tensor.dtype)
    if record is None:
        return np.from_dlpack(_Export(tensor))
    bits = np.from_dlpack(_Export(tensor.view(torch.int16)))
    return bits.view(record)


def to_host_array(tensor: Tensor) -> np.ndarray:
    """Return a tensor of any device for NumPy to compute with, with 16-bit floats as float32."""
    tensor = resolve_neg_conj(tensor.detach().cpu())
    return np.from_dlpack(tensor.float() if tensor.dtype in HALVES else tensor)


def to_torch(array: np.ndarray) -> Tensor:
    """Hand a writable array with no negative strides, such as a kernel's output, to torch."""
    if array.dtype.names is not None:
        bits = to_torch(array.view(np.int16))
        return bits.view(_HALF_OF_RECORD[array.dtype])
    tensor = from_dlpack(array.__dlpack__())
    # NumPy gives an empty array strides of 0, which torch 2.10 takes for not contiguous.
    return tensor if array.size else tensor.new_empty(array.shape)


def from_numpy(array: np.ndarray) -> Tensor:
    """Do `to_torch` on an array that may be read-only. Never write to the result."""
    if not array.flags.writeable:
        # Only DLPack 1.0 can export read-only memory, and torch drops the flag anyway.
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return to_torch(array)


def import_optional(module: str, package: str) -> ModuleType:
    """Import a module of the `io` extra, or say which package to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {package}: run `pip install {package}`") from error
