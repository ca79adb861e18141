"""Numba kernels: how they are declared, how they get their arrays, and how they share out work."""

import functools
import inspect
import os
from collections.abc import Callable
from types import FunctionType
from typing import Annotated, Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array
from torch import Tensor

from jitsparse._compat.numba_helpers import allocating_helper, helper, summing_helper
from jitsparse._compat.numba_private import array_value, compiler_lock, without_reference_counts
from jitsparse._runtime import threads
from jitsparse._runtime.compiling import check_jit, compile_cached, source_digest
from jitsparse._runtime.interop import DTYPES
from jitsparse._runtime.simd import I64, Lowering, choose

__all__ = [
    "In",
    "Out",
    "allocating_helper",
    "helper",
    "kernel",
    "locate",
    "parallel",
    "parts_for",
    "share",
    "share_rows",
    "summing_helper",
    "threading_layer",
]

#: An array that a kernel only reads. Its caller gives a C-contiguous array or any CPU tensor.
In = Annotated[np.ndarray, "read"]
#: A C-contiguous array that a kernel writes.
Out = Annotated[np.ndarray, "write"]

#: The work, in simple operations on one element, that pays for waking one more thread.
GRAIN = 1 << 15


def _after_fork() -> None:
    compiler_lock.release()
    if threads.start.cache_info().currsize:  # torch shares OpenMP, and would wait for lost threads
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):  # a child forked during a compile would inherit a held lock
    os.register_at_fork(
        before=compiler_lock.acquire,
        after_in_parent=compiler_lock.release,
        after_in_child=_after_fork,
    )


def parts_for(work: int) -> int:
    """Return the number of threads that `work` is worth, at most `torch.get_num_threads()`."""
    return 1 if work < 2 * GRAIN else min(work // GRAIN, torch.get_num_threads())


def kernel(function: Callable) -> Callable:
    """Compile `function` on first use, once for each combination of array dtypes.

    Arrays are annotated `In` or `Out`, and each parameter keeps one number of dimensions.
    """
    return _Kernel(function)


def parallel(function: Callable[..., bool | None]) -> Callable[..., bool]:
    """Make a `kernel` of a function that does one `part` of `parts`. A call gives only `parts`.

    The parts run on threads when that is safe and pays, and otherwise in turn, with the same
    result. A part that meets broken input returns False, and then so does the call.
    """
    return _ParallelKernel(function)


@helper
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    """Return the bounds of one of `parts` nearly equal runs of `range(total)`."""
    size, extra = total // parts, total % parts
    start = part * size + min(part, extra)
    return start, start + size + (part < extra)


@helper
def locate(offsets: np.ndarray, position: int) -> int:
    """Return the last `i` with `offsets[i] <= position`, or 0 if there is none."""
    low, size = 0, len(offsets)
    while size > 1:
        half = size >> 1
        low = choose(offsets[low + half] <= position, low + half, low)
        size -= half
    return low


@helper
def share_rows(indptr: np.ndarray, part: int, parts: int) -> tuple[int, int]:
    """Return one of `parts` runs of rows with nearly equal entries. Empty rows may be left out."""
    start, stop = share(indptr[len(indptr) - 1] - indptr[0], part, parts)
    return locate(indptr, indptr[0] + start), locate(indptr, indptr[0] + stop)


class _Kernel:
    def __init__(self, function: Callable, skipped_parameters: int = 0) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        parameters = list(inspect.signature(function).parameters.values())[skipped_parameters:]
        self.annotations = [parameter.annotation for parameter in parameters]
        self.array_positions = [i for i, kind in enumerate(self.annotations) if kind in (In, Out)]
        self.builds: dict[tuple, Callable] = {}

    def __call__(self, *args: Any) -> Any:
        """Find the build for the arrays' dtypes, and hand it each tensor as address and shape.

        That takes a third of the time of viewing the tensor as a NumPy array.
        """
        lowered = list(args)
        dtypes = []
        copies = []  # they must live until the kernel returns
        for position in self.array_positions:
            array = args[position]
            dtypes.append(array.dtype)
            if type(array) is not np.ndarray and isinstance(array, Tensor):
                address = array.data_ptr()
                if not (address and array.is_cpu and array.is_contiguous()) or array.is_neg():
                    copies.append(_plain_copy(array))
                    address = copies[-1].data_ptr()
                lowered[position] = (address, *array.shape)
        key = tuple(dtypes)
        if (build := self.builds.get(key)) is None:
            build = self.builds[key] = self.compile(args)
        return self.run(build, tuple(lowered))

    def run(self, build: Callable, lowered: tuple) -> Any:
        return build(lowered)

    def entry_point(self, lowered: types.Type) -> tuple[Callable, tuple]:
        """Return the function that Python calls, and its signature."""
        return _call_body, (lowered,)

    def compile(self, args: tuple) -> Callable:
        pairs = [_types_of(*pair) for pair in zip(args, self.annotations, strict=True)]
        lowered, received = (types.Tuple(column) for column in zip(*pairs, strict=True))
        template, signature = self.entry_point(lowered)
        names = globals() | {"body": allocating_helper(self.function), "received": received}
        function = FunctionType(template.__code__, names, self.function.__name__)
        module = self.function.__module__
        identity = module, source_digest(module), source_digest(__name__), lowered, received
        jit = functools.partial(
            numba.njit, [signature], nogil=True, error_model="numpy", no_cfunc_wrapper=True
        )
        return compile_cached(function, self.function.__name__, identity, jit)


class _ParallelKernel(_Kernel):
    def __init__(self, function: Callable) -> None:
        super().__init__(function, skipped_parameters=1)
        self.launcher = threads.Launcher()

    def run(self, build: Callable, lowered: tuple) -> bool:
        if lowered[0] == 1:
            outcome = build(0, 0, lowered)
        else:
            outcome = self.launcher.launch(build, lowered, _driver_address)
        if outcome == threads.RAISED:
            raise MemoryError(f"{self.function.__name__} could not allocate its scratch memory")
        return outcome != threads.FAULTY

    def entry_point(self, lowered: types.Type) -> tuple[Callable, tuple]:
        return _call_parts, (int64, int64, lowered)


# The two entry points. Each build gets a copy of one, in whose globals `body` is the kernel's
# function and `received` is the type of its arguments.
body: Any = None
received: Any = None


def _call_body(lowered: tuple) -> Any:
    return body(*_as_arrays(lowered, received))


def _call_parts(driver: int, clock: int, lowered: tuple) -> int:
    return threads.run_parts(body, driver, clock, _as_arrays(lowered, received))


def _plain_copy(tensor: Tensor) -> Tensor:
    """Return a copy whose memory holds a tensor's elements in order."""
    if not tensor.is_cpu:
        raise ValueError(f"a CPU kernel cannot read a tensor on {tensor.device}")
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _types_of(argument: Any, annotation: Any) -> tuple[types.Type, types.Type]:
    """Return the Numba types in which an argument leaves Python and reaches the kernel."""
    if annotation not in (In, Out):
        return numba.typeof(argument), numba.typeof(argument)
    is_tensor = annotation == In and isinstance(argument, Tensor)
    dtype = numba.from_dtype(DTYPES[argument.dtype] if is_tensor else argument.dtype)
    array = types.Array(dtype, argument.ndim, "C", readonly=annotation == In)
    return types.UniTuple(int64, 1 + argument.ndim) if is_tensor else array, array


@intrinsic
def _as_arrays(_: Any, lowered: Any, received: Any) -> Lowering:
    """Return the arguments with each address and shape as an array. None counts references."""
    result = received.instance_type

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        values = cgutils.unpack_tuple(builder, args[0])
        for position, kind in enumerate(result):
            if not isinstance(kind, types.Array):
                continue
            if isinstance(lowered[position], types.Array):
                values[position] = without_reference_counts(
                    context, builder, kind, values[position]
                )
            else:
                values[position] = array_value(_array_at(context, builder, kind, values[position]))
        return context.make_tuple(builder, result, values)

    return result(lowered, received), generate


def _array_at(context: Any, builder: ir.IRBuilder, kind: types.Array, place: ir.Value) -> Any:
    """Generate the C-contiguous array that a tuple of an address and a shape describes."""
    address, *shape = cgutils.unpack_tuple(builder, place)
    itemsize = I64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides = [itemsize]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], size))
    array = context.make_array(kind)(context, builder)
    data = builder.inttoptr(address, array.data.type)
    populate_array(array, data, shape, strides, itemsize, meminfo=None)
    return array


@functools.cache
def _compiled_driver() -> Any:
    check_jit()
    threads.start()
    function = FunctionType(threads.drive.__code__, vars(threads), "drive")
    jit = functools.partial(numba.cfunc, int64(int64, int64, int64, int64), parallel=True)
    return compile_cached(function, "drive", source_digest(threads.__name__), jit)


def _driver_address() -> int:
    return _compiled_driver().address


def threading_layer() -> str:
    """Return the name of Numba's threading layer, starting it if need be."""
    check_jit()
    threads.start()
    return numba.threading_layer()
