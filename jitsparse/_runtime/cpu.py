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
from numba.extending import intrinsic
from torch import Tensor

from jitsparse._compat.numba_codegen import BaseContext, CFunc, Signature, cgutils, populate_array
from jitsparse._compat.numba_helpers import allocating_helper, helper, summing_helper
from jitsparse._compat.numba_private import array_value, compiler_lock, without_reference_counts
from jitsparse._runtime import threads
from jitsparse._runtime.compiling import check_jit, compile_cached
from jitsparse._runtime.dtypes import DTYPES, SIGNED, as_words
from jitsparse._runtime.simd import I64, Lowering, select
from jitsparse._runtime.source_files import source_digest

__all__ = [
    "In",
    "Out",
    "RawIn",
    "RawOut",
    "allocating_helper",
    "helper",
    "kernel",
    "locate",
    "parallel",
    "part_range",
    "part_rows",
    "parts_for",
    "summing_helper",
    "threading_layer",
]

#: An array that a kernel only reads. Its caller gives a C-contiguous array or any CPU tensor.
In = Annotated[np.ndarray, "read"]
#: A C-contiguous array, or a new CPU tensor, that a kernel writes.
Out = Annotated[np.ndarray, "write"]
#: The same two, for elements that a kernel only moves. It gets them as integers of their size, so
#: one build serves all types of that size.
RawIn = Annotated[np.ndarray, "read", "raw"]
RawOut = Annotated[np.ndarray, "write", "raw"]
_ARRAYS = In, Out, RawIn, RawOut

#: The work, in simple operations on one element, that pays for waking one more thread.
GRAIN = 1 << 15
#: What it costs to begin a row, counted in entries.
ROW_WORK = 4


def _after_fork() -> None:
    compiler_lock.release()
    threads.after_fork()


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

    Arrays are annotated `In` or `Out`, and each parameter keeps one number of dimensions. Arguments
    that belong together may form a *record*: a `NamedTuple` whose fields are annotated in the same
    way. The caller gives any tuple with those fields, and the kernel receives the `NamedTuple`.
    """
    return _Kernel(function)


def parallel(function: Callable[..., bool | None]) -> Callable[..., bool]:
    """Make a `kernel` of a function that does one `part` of `parts`. A call gives only `parts`.

    The parts run on threads when that is safe and pays, and otherwise in turn, with the same
    result. A part that meets broken input returns False, and then so does the call.
    """
    return _ParallelKernel(function)


@helper
def part_range(total: int, part: int, parts: int) -> tuple[int, int]:
    """Return the bounds of one of `parts` nearly equal runs of `range(total)`."""
    size = total // parts
    n_longer = total % parts  # the first runs are one longer
    start = part * size + min(part, n_longer)
    return start, start + size + (part < n_longer)


@helper
def locate(offsets: np.ndarray, position: int) -> int:
    """Return the last `i` with `offsets[i] <= position`, or 0 if there is none."""
    low = 0
    size = len(offsets)
    while size > 1:
        half = size >> 1
        low = select(offsets[low + half] <= position, low + half, low)
        size -= half
    return low


@helper
def part_rows(indptr: np.ndarray, part: int, parts: int) -> tuple[int, int]:
    """Return one of `parts` runs of rows with nearly equal work. Every row is in one of them."""
    n_rows = len(indptr) - 1
    work = indptr[n_rows] - indptr[0] + ROW_WORK * n_rows
    start, stop = part_range(work, part, parts)
    return _rows_within(indptr, start), _rows_within(indptr, stop)


@helper
def _rows_within(indptr: np.ndarray, work: int) -> int:
    """Return how many of the first rows take at most `work` together."""
    low = 0
    size = len(indptr)
    while size > 1:
        middle = low + (size >> 1)
        work_before = indptr[middle] - indptr[0] + ROW_WORK * middle
        low = select(work_before <= work, middle, low)
        size -= size >> 1
    return low


class _Kernel:
    """A function with its builds.

    A call *lowers* its arguments into one flat tuple of numbers and NumPy arrays: a record becomes
    its fields, and a tensor its address and shape. That takes a third of the time of viewing the
    tensor as a NumPy array. The compiled entry point turns them into records and arrays again.
    """

    def __init__(self, function: Callable, skipped_parameters: int = 0) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        parameters = list(inspect.signature(function).parameters.values())[skipped_parameters:]
        self.annotations = [parameter.annotation for parameter in parameters]
        self.builds: dict[tuple, Callable] = {}

        self.record_positions: list[int] = []  # last first, so that spreading one moves no other
        flat_annotations = []
        for position, annotation in enumerate(self.annotations):
            if _is_record(annotation):
                self.record_positions.insert(0, position)
                flat_annotations += annotation.__annotations__.values()
            else:
                flat_annotations.append(annotation)
        self.array_positions = [i for i, kind in enumerate(flat_annotations) if kind in _ARRAYS]
        self.raw_positions = {i for i, kind in enumerate(flat_annotations) if _is_raw(kind)}

    def __call__(self, *args: Any) -> Any:
        lowered = list(args)
        for position in self.record_positions:
            lowered[position : position + 1] = args[position]
        dtypes = []
        copies = []  # they must live until the kernel returns
        for position in self.array_positions:
            array = lowered[position]
            is_raw = position in self.raw_positions
            if type(array) is np.ndarray or not isinstance(array, Tensor):
                if is_raw:
                    array = lowered[position] = as_words(array)
                dtypes.append(array.dtype)
                continue
            dtypes.append(array.itemsize if is_raw else array.dtype)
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

    def entry_point(self, lowered_type: types.Type) -> tuple[Callable, tuple]:
        """Return the function that Python calls, and its signature."""
        return _call_body, (lowered_type,)

    def compile(self, args: tuple) -> Callable:
        """Return the build for arguments of the types of `args`."""
        lowered_type, received_type = _argument_types(args, self.annotations)
        template, signature = self.entry_point(lowered_type)
        names = globals() | {"body": allocating_helper(self.function), "received": received_type}
        function = FunctionType(template.__code__, names, self.function.__name__)
        module = self.function.__module__
        sources = source_digest(module), source_digest(__name__)
        identity = module, sources, lowered_type, received_type
        jit = functools.partial(
            numba.njit, [signature], nogil=True, error_model="numpy", no_cfunc_wrapper=True
        )
        return compile_cached(function, self.function.__name__, identity, jit)


class _ParallelKernel(_Kernel):
    def __init__(self, function: Callable) -> None:
        super().__init__(function, skipped_parameters=1)
        self.launcher = threads.Launcher()

    def run(self, build: Callable, lowered: tuple) -> bool:
        parts = lowered[0]
        if parts < 2:
            outcome = build(0, 0, lowered)
        else:
            outcome = self.launcher.launch(build, lowered, _driver_address)
        if outcome == threads.RAISED:
            raise MemoryError(f"{self.function.__name__} could not allocate its scratch memory")
        return outcome != threads.FAULTY

    def entry_point(self, lowered_type: types.Type) -> tuple[Callable, tuple]:
        return _call_parts, (int64, int64, lowered_type)


# The two entry points. Each build gets a copy of one, in whose globals `body` is the kernel's
# function and `received` is the type of its arguments.
body: Any = None
received: types.Type = None


def _call_body(lowered: tuple) -> Any:
    return body(*_restore_arguments(lowered, received))


def _call_parts(driver: int, clock: int, lowered: tuple) -> int:
    return threads.run_parts(body, driver, clock, _restore_arguments(lowered, received))


def _is_record(annotation: object) -> bool:
    return hasattr(annotation, "_fields")


def _is_raw(annotation: object) -> bool:
    return annotation in (RawIn, RawOut)


def _plain_copy(tensor: Tensor) -> Tensor:
    """Return a copy whose memory holds a tensor's elements in order."""
    if not tensor.is_cpu:
        raise ValueError(f"a CPU kernel cannot read a tensor on {tensor.device}")
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _argument_types(args: tuple, annotations: list) -> tuple[types.Tuple, types.Tuple]:
    """Return the Numba types in which arguments leave Python, and reach the kernel."""
    lowered_types = []
    received_types = []
    for argument, annotation in zip(args, annotations, strict=True):
        if _is_record(annotation):
            fields = list(annotation.__annotations__.values())
            lowered_fields, received_fields = _argument_types(argument, fields)
            lowered_types += list(lowered_fields)
            received_types.append(types.BaseTuple.from_types(list(received_fields), annotation))
        elif annotation in _ARRAYS:
            is_tensor = isinstance(argument, Tensor)
            dtype = DTYPES[argument.dtype] if is_tensor else argument.dtype
            if _is_raw(annotation):
                dtype = DTYPES[SIGNED[dtype.itemsize]]
            is_read_only = annotation in (In, RawIn)
            array = types.Array(numba.from_dtype(dtype), argument.ndim, "C", readonly=is_read_only)
            lowered_types.append(types.UniTuple(int64, 1 + argument.ndim) if is_tensor else array)
            received_types.append(array)
        else:
            lowered_types.append(numba.typeof(argument))
            received_types.append(numba.typeof(argument))
    return types.Tuple(lowered_types), types.Tuple(received_types)


@intrinsic
def _restore_arguments(_: object, lowered: types.Tuple, received: types.TypeRef) -> Lowering:
    """Undo the lowering of a call's arguments. No array in the result counts references."""
    result_type = received.instance_type

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        remaining = zip(lowered, cgutils.unpack_tuple(builder, args[0]), strict=True)

        def restore(kind: types.Type) -> ir.Value:
            if isinstance(kind, types.BaseNamedTuple):
                return context.make_tuple(builder, kind, [restore(field) for field in kind])
            lowered_type, value = next(remaining)
            if lowered_type == kind:
                return without_reference_counts(context, builder, kind, value)
            return _array_at(context, builder, kind, value)

        return context.make_tuple(builder, result_type, [restore(kind) for kind in result_type])

    return result_type(lowered, received), generate


def _array_at(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Array, address_and_shape: ir.Value
) -> ir.Value:
    """Generate the C-contiguous array that a tuple of an address and a shape describes."""
    address, *shape = cgutils.unpack_tuple(builder, address_and_shape)
    itemsize = I64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides = [itemsize]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], size))
    array = context.make_array(kind)(context, builder)
    data = builder.inttoptr(address, array.data.type)
    populate_array(array, data, shape, strides, itemsize, meminfo=None)
    return array_value(array)


@functools.cache
def _compiled_driver() -> CFunc:
    """Compile `threads.drive`, the one function that runs on Numba's threads."""
    check_jit()
    threads.start()
    function = FunctionType(threads.drive.__code__, vars(threads), "drive")
    jit = functools.partial(numba.cfunc, int64(int64, int64, int64, int64), parallel=True)
    return compile_cached(function, "drive", source_digest(threads.__name__), jit)


@functools.cache
def _driver_address() -> int:
    return _compiled_driver().address


def threading_layer() -> str:
    """Return the name of Numba's threading layer, starting it if need be."""
    check_jit()
    threads.start()
    return numba.threading_layer()
