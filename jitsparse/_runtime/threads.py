"""Running the parts of a kernel on Numba's threads.

Compiling a `prange` takes several times as long as its body. So there is only one, in `drive`,
and a kernel hands it the address of a function that runs one part.
"""

import ctypes
import functools
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.callconv import RETCODE_NONE, RETCODE_OK
from numba.extending import intrinsic
from torch.utils.data import get_worker_info

from jitsparse._runtime.simd import I8, I32, I64, Lowering

#: Threads may save a kernel up to `CREDIT` ahead, and lose it `DEBT` before it goes without them.
#: That pause grows to `PAUSE` while they go on losing. All are in nanoseconds.
CREDIT, DEBT, PAUSE = 20_000_000, 4_000_000, 256_000_000
FAILED = -1  # a part raised an error, which in a kernel can only be for lack of memory

_ADDRESS = I8.as_pointer()
_PART = ir.FunctionType(I32, [_ADDRESS, _ADDRESS, I64, I64])  # Numba's calling convention
_DRIVER = ir.FunctionType(I64, [I64] * 4)
_MONOTONIC = getattr(time, "CLOCK_MONOTONIC", 0)
_CLOCK = 0  # where there is no such clock, threads are never given up
if os.name == "posix":
    _CLOCK = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0

_importing_pid = os.getpid()
_lock = threading.Lock()  # Numba's workqueue layer aborts if two threads enter it


class Launcher:
    """Launches the parts of one kernel, on threads while that is safe and measured to be faster.

    Beside a busy process, a thread that has lost its core holds up each launch for a time slice.
    """

    def __init__(self) -> None:
        self.balance = self.pause = self.paused_until = 0

    def launch(self, build: Callable[..., int], args: tuple, driver: Callable[[], int]) -> int:
        """Call a build of `run_parts`. `driver` returns the address of a compiled `drive`."""
        if args[0] < 2 or not is_free() or time.perf_counter_ns() < self.paused_until:
            return build(0, 0, args)
        with _lock:  # unlike `acquire` and `try`, it leaves no gap for Ctrl-C
            address, threads = driver(), torch.get_num_threads()
            began = time.perf_counter_ns()
            if threads >= numba.config.NUMBA_NUM_THREADS:
                shortest = build(address, _CLOCK, args)
            else:
                theirs = numba.get_num_threads()
                numba.set_num_threads(threads)  # idle threads would spin
                try:
                    shortest = build(address, _CLOCK, args)
                finally:
                    numba.set_num_threads(theirs)
        if _CLOCK:
            self.note(args[0] * shortest, began, time.perf_counter_ns())
        return shortest

    def note(self, serial: int, began: int, end: int) -> None:
        """Count what threads saved, given how long one would have taken."""
        self.balance = min(self.balance + serial - (end - began), CREDIT)
        if self.balance == CREDIT:
            self.pause = 0
        elif self.balance < -DEBT:
            self.pause = min(max(4 * self.pause, DEBT), PAUSE)
            self.balance, self.paused_until = 0, end + self.pause


def is_free() -> bool:
    """Tell whether the thread pool is idle and safe here: OpenMP does not survive a fork."""
    return os.getpid() == _importing_pid and get_worker_info() is None and not _lock.locked()


@functools.cache
def start() -> None:
    """Start Numba's threads, and undo what that does to torch and to multiprocessing."""
    threads, method = torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True)
    numba.get_num_threads()
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    multiprocessing.set_start_method(method, force=True)


def drive(run_part: int, arguments: int, parts: int, clock: int) -> int:
    """Run all parts. Return the nanoseconds of the shortest, or `FAILED`."""
    times = np.empty(parts, np.int64)
    for part in numba.prange(parts):
        begin = _now(clock) if clock else 0
        failed = _call_part(run_part, arguments, np.int64(part))
        times[part] = FAILED if failed else _now(clock) - begin if clock else 0
    return int(min(times))


@intrinsic
def run_parts(typing: Any, function: Any, driver: Any, clock: Any, args: Any) -> Lowering:
    """Call `function(part, *args)` for each of `args[0]` parts: by `drive`, or for 0 in turn."""
    signature = typing.resolve_function_type(function, (types.int64, *args), {})

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        _, driver, clock, arguments = values
        kind = context.call_conv.get_function_type(types.none, [types.int64] * 2)
        run_part = ir.Function(builder.module, kind, builder.module.get_unique_name("run_part"))
        run_part.linkage = "internal"
        run_part.attributes.add("noinline")
        inner = ir.IRBuilder(run_part.append_basic_block())
        address, part = run_part.args[-2:]
        given = inner.load(inner.inttoptr(address, arguments.type.as_pointer()))
        pairs = zip(args, cgutils.unpack_tuple(inner, given), strict=True)
        borrowed = [_uncounted(context, inner, *pair) for pair in pairs]
        context.get_function(function, signature)(inner, [part, *borrowed])
        context.call_conv.return_native_none(inner)

        stored = cgutils.alloca_once_value(builder, arguments)
        pointers = builder.ptrtoint(run_part, I64), builder.ptrtoint(stored, I64)
        parts = builder.extract_value(arguments, 0)
        result = cgutils.alloca_once_value(builder, I64(0))
        with builder.if_else(cgutils.is_null(builder, driver)) as (in_turn, at_once):
            with in_turn, cgutils.for_range(builder, parts) as loop:
                failed = _call(builder, *pointers, loop.index)
                builder.store(builder.select(failed, I64(FAILED), builder.load(result)), result)
            with at_once:
                callee = builder.inttoptr(driver, _DRIVER.as_pointer())
                builder.store(builder.call(callee, [*pointers, parts, clock]), result)
        return builder.load(result)

    return types.int64(function, types.int64, types.int64, args), generate


def _uncounted(context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value) -> ir.Value:
    """Return an array without its reference count, for whose cache line the threads would fight."""
    if not isinstance(kind, types.Array):
        return value
    array = context.make_array(kind)(context, builder, value)
    array.meminfo = array.meminfo.type(None)
    return array._getvalue()


def _call(
    builder: ir.IRBuilder, run_part: ir.Value, arguments: ir.Value, part: ir.Value
) -> ir.Value:
    """Call the function of one part, and tell whether it raised."""
    slots = [builder.bitcast(cgutils.alloca_once(builder, _ADDRESS), _ADDRESS) for _ in range(2)]
    status = builder.call(builder.inttoptr(run_part, _PART.as_pointer()), [*slots, arguments, part])
    return builder.and_(
        *(builder.icmp_signed("!=", status, ok) for ok in (RETCODE_OK, RETCODE_NONE))
    )


@intrinsic
def _call_part(_: Any, run_part: Any, arguments: Any, part: Any) -> Lowering:
    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        return _call(builder, *values)

    return types.boolean(types.int64, types.int64, types.int64), generate


@intrinsic
def _now(_: Any, clock: Any) -> Lowering:
    """Return nanoseconds, given the address of `clock_gettime`."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        moment = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
        kind = ir.FunctionType(I32, [I32, moment.type]).as_pointer()
        builder.call(builder.inttoptr(values[0], kind), [I32(_MONOTONIC), moment])
        seconds, rest = cgutils.unpack_tuple(builder, builder.load(moment))
        return builder.add(builder.mul(seconds, I64(10**9)), rest)

    return types.int64(types.int64), generate
