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

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch.utils.data import get_worker_info

from jitsparse._compat.numba_codegen import (
    RETCODE_OK,
    BaseContext,
    Signature,
    TypingContext,
    cgutils,
)
from jitsparse._compat.numba_private import without_reference_counts
from jitsparse._runtime.simd import I8, I32, I64, Lowering

# A kernel runs serially for a while once threading has cost it 4 ms more than it saved.
MOST_LOSS = 4_000_000  # nanoseconds
MOST_SAVINGS = 20_000_000  # nanoseconds that count against later losses
LONGEST_PAUSE = 256_000_000  # nanoseconds; a pause grows while threads go on losing

# How a part can go wrong.
FAULTY = -1  # it returned False
RAISED = -2  # it raised, which can only be for lack of memory

_ADDRESS = I8.as_pointer()
_PART = ir.FunctionType(I32, [_ADDRESS, _ADDRESS, I64, I64])  # Numba's calling convention
_DRIVER = ir.FunctionType(I64, [I64] * 4)
_MONOTONIC = getattr(time, "CLOCK_MONOTONIC", 0)
_CLOCK = 0  # where there is no such clock, threads are never given up
if os.name == "posix":
    _CLOCK = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0

_is_forked = False
_lock = threading.Lock()  # Numba's workqueue layer aborts if two threads enter it


class Launcher:
    """Launches the parts of one kernel, on threads while that is safe and measured to be faster.

    Beside a busy process, a thread that has lost its core holds up each launch for a time slice.
    """

    def __init__(self) -> None:
        self.savings = 0
        self.pause = 0
        self.paused_until = 0

    def launch(self, build: Callable[..., int], args: tuple, driver: Callable[[], int]) -> int:
        """Call a build of `run_parts`. `driver` returns the address of a compiled `drive`."""
        parts = args[0]
        if not is_free() or (self.pause and time.perf_counter_ns() < self.paused_until):
            return build(0, 0, args)
        with _lock:  # unlike `acquire` and `try`, it leaves no gap for Ctrl-C
            address = driver()
            torch_threads = torch.get_num_threads()
            began = time.perf_counter_ns()
            if torch_threads >= numba.config.NUMBA_NUM_THREADS:
                shortest = build(address, _CLOCK, args)
            else:
                numba_threads = numba.get_num_threads()
                numba.set_num_threads(torch_threads)  # idle threads would spin
                try:
                    shortest = build(address, _CLOCK, args)
                finally:
                    numba.set_num_threads(numba_threads)
        if _CLOCK and shortest >= 0:
            self.note(parts * shortest, began, time.perf_counter_ns())
        return shortest

    def note(self, serial_time: int, began: int, ended: int) -> None:
        """Count what threads saved in one launch, given how long one thread would have taken."""
        saved = serial_time - (ended - began)
        self.savings = min(self.savings + saved, MOST_SAVINGS)
        if self.savings == MOST_SAVINGS:
            self.pause = 0
        elif self.savings < -MOST_LOSS:
            self.pause = min(max(4 * self.pause, MOST_LOSS), LONGEST_PAUSE)
            self.paused_until = ended + self.pause
            self.savings = 0


def is_free() -> bool:
    """Tell whether the thread pool is idle and safe here: OpenMP does not survive a fork."""
    return not _is_forked and get_worker_info() is None and not _lock.locked()


def after_fork() -> None:
    """Keep a forked child from waiting for its parent's threads, which torch shares."""
    global _is_forked
    _is_forked = True
    if start.cache_info().currsize:
        torch.set_num_threads(1)


@functools.cache
def start() -> None:
    """Start Numba's threads, and undo what that does to torch and to multiprocessing."""
    threads = torch.get_num_threads()
    method = multiprocessing.get_start_method(allow_none=True)
    numba.get_num_threads()
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    multiprocessing.set_start_method(method, force=True)


def drive(run_part: int, arguments: int, parts: int, clock: int) -> int:
    """Run all parts. Return the nanoseconds of the shortest, or `FAULTY` or `RAISED`."""
    outcomes = np.empty(parts, np.int64)
    for part in numba.prange(parts):
        begin = _now(clock) if clock else 0
        outcome = _call_part(run_part, arguments, np.int64(part))
        if clock and not outcome:
            outcome = _now(clock) - begin
        outcomes[part] = outcome
    least = outcomes[0]
    for part in range(parts):
        if outcomes[part] < least:
            least = outcomes[part]
    return least


@intrinsic
def run_parts(
    typing_context: TypingContext,
    function: types.Type,
    driver: types.Type,
    clock: types.Type,
    arguments: types.Tuple,
) -> Lowering:
    """Call `function(part, *arguments)` for `arguments[0]` parts, and return what `drive` does.

    `driver` is the address of a compiled `drive`, or 0 to run the parts in turn.
    """
    part_signature = typing_context.resolve_function_type(function, (types.int64, *arguments), {})
    if part_signature.return_type not in (types.none, types.boolean):
        raise TypeError(f"a part returns a bool on every path, or nothing; got {part_signature}")

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        _, driver, clock, arguments = args
        run_part = _define_run_part(
            context, builder.module, function, part_signature, arguments.type
        )
        stored = cgutils.alloca_once_value(builder, arguments)
        pointers = builder.ptrtoint(run_part, I64), builder.ptrtoint(stored, I64)
        parts = builder.extract_value(arguments, 0)
        result = cgutils.alloca_once_value(builder, I64(0))
        with builder.if_else(cgutils.is_null(builder, driver)) as (in_turn, at_once):
            with in_turn, cgutils.for_range(builder, parts) as loop:
                outcome = _call(builder, *pointers, loop.index)
                is_worse = builder.icmp_signed("<", outcome, builder.load(result))
                builder.store(builder.select(is_worse, outcome, builder.load(result)), result)
            with at_once:
                callee = builder.inttoptr(driver, _DRIVER.as_pointer())
                builder.store(builder.call(callee, [*pointers, parts, clock]), result)
        return builder.load(result)

    return types.int64(function, types.int64, types.int64, arguments), generate


def _define_run_part(
    context: BaseContext,
    module: ir.Module,
    function: types.Type,
    signature: Signature,
    arguments_type: ir.Type,
) -> ir.Function:
    """Define `run_part(address of the arguments, part)`, which returns 0 or `FAULTY`."""
    kind = context.call_conv.get_function_type(types.int64, [types.int64] * 2)
    run_part = ir.Function(module, kind, module.get_unique_name("run_part"))
    run_part.linkage = "internal"
    run_part.attributes.add("noinline")
    builder = ir.IRBuilder(run_part.append_basic_block())
    address, part = run_part.args[-2:]
    stored = builder.load(builder.inttoptr(address, arguments_type.as_pointer()))
    arguments = cgutils.unpack_tuple(builder, stored)
    for position, kind in enumerate(signature.args[1:]):  # threads would fight over a count
        arguments[position] = without_reference_counts(context, builder, kind, arguments[position])
    returned = context.get_function(function, signature)(builder, [part, *arguments])
    is_sound = returned if signature.return_type == types.boolean else cgutils.true_bit
    context.call_conv.return_value(builder, builder.select(is_sound, I64(0), I64(FAULTY)))
    return run_part


def _call(
    builder: ir.IRBuilder, run_part: ir.Value, arguments: ir.Value, part: ir.Value
) -> ir.Value:
    """Generate a call of `run_part`, which gives 0, `FAULTY` or `RAISED`."""
    returned = cgutils.alloca_once(builder, I64)
    exception = cgutils.alloca_once(builder, _ADDRESS)
    slots = [builder.bitcast(slot, _ADDRESS) for slot in (returned, exception)]
    status = builder.call(builder.inttoptr(run_part, _PART.as_pointer()), [*slots, arguments, part])
    has_returned = builder.icmp_signed("==", status, RETCODE_OK)
    return builder.select(has_returned, builder.load(returned), I64(RAISED))


@intrinsic
def _call_part(
    _: object, run_part: types.Type, arguments: types.Type, part: types.Type
) -> Lowering:
    """Call the function at the address `run_part`, and return 0, `FAULTY` or `RAISED`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        return _call(builder, *args)

    return types.int64(types.int64, types.int64, types.int64), generate


@intrinsic
def _now(_: object, clock: types.Type) -> Lowering:
    """Return nanoseconds, given the address of `clock_gettime`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple
    ) -> ir.Value:
        moment = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
        kind = ir.FunctionType(I32, [I32, moment.type]).as_pointer()
        builder.call(builder.inttoptr(args[0], kind), [I32(_MONOTONIC), moment])
        seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(moment))
        return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)

    return types.int64(types.int64), generate
