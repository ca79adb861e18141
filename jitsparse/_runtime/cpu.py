"""Compiling, caching and threading Numba kernels."""

import contextlib
import functools
import hashlib
import inspect
import multiprocessing
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, TypeVar, cast

import numba
import numpy as np
import torch
from numba import int64
from numba.core.compiler_lock import global_compiler_lock
from torch.utils.data import get_worker_info

from jitsparse._runtime.simd import choose

F = TypeVar("F", bound=Callable[..., Any])

#: A C-contiguous array that a kernel only reads. Writable arrays share its compiled code.
In = Annotated[np.ndarray, "read"]
#: A C-contiguous array that a kernel writes.
Out = Annotated[np.ndarray, "write"]

#: The work, in simple operations on one element, that pays for waking one more thread.
GRAIN = 1 << 15

_IMPORT = re.compile(rb"^from (jitsparse[\w.]*) import (\([^)]*|.*)", re.MULTILINE)

# Only explicit `prange` loops run in parallel.
_IMPLICIT = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion")

_importing_pid = os.getpid()
_pool_lock = threading.Lock()  # Numba's workqueue layer aborts if two threads enter it


def _after_fork() -> None:
    global_compiler_lock.release()
    if (
        _start_pool.cache_info().currsize
    ):  # torch shares OpenMP, and would wait for its lost threads
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):  # a child forked during a compile would inherit a held lock
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=_after_fork,
    )


def parts_for(work: int) -> int:
    """Return the number of threads that `work` is worth, at most `torch.get_num_threads()`."""
    return 1 if work < 2 * GRAIN else min(work // GRAIN, torch.get_num_threads())


def kernel(function: F) -> F:
    """Compile `function` on first use, once for each combination of array dtypes.

    Arrays are annotated `In` or `Out`, and each parameter keeps one number of dimensions. A kernel
    whose first parameter is `parts` loops over `prange(parts)`. It runs on threads when that is
    safe, and otherwise runs the same parts one after another, with the same result.
    """
    return cast(F, _Kernel(cast(FunctionType, function)))


def helper(function: F) -> F:
    """Make `function` callable from kernels."""
    return cast(F, numba.njit(error_model="numpy", no_cpython_wrapper=True)(function))


@helper
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    """Return the bounds of one of `parts` nearly equal runs of `range(total)`."""
    size, extra = total // parts, total % parts
    index = int64(part)  # prange counts in unsigned integers
    start = index * size + min(index, extra)
    return start, start + size + (index < extra)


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
    start, stop = share(indptr[len(indptr) - 1] - indptr[0], int64(part), parts)
    return locate(indptr, indptr[0] + start), locate(indptr, indptr[0] + stop)


class _Kernel:
    def __init__(self, function: FunctionType) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        parameters = inspect.signature(function).parameters
        self.annotations = [parameter.annotation for parameter in parameters.values()]
        self.arrays = [i for i, kind in enumerate(self.annotations) if kind in (In, Out)]
        self.splits = next(iter(parameters)) == "parts"
        self.builds: dict[tuple, Callable] = {}

    def __call__(self, *args: Any) -> Any:
        if not (self.splits and args[0] > 1 and _pool_is_free()):
            return self.build(args, parallel=False)(*args)
        with _pool_lock:  # unlike `acquire` and `try`, it leaves no gap for Ctrl-C
            _start_pool()
            run = self.build(args, parallel=True)
            if torch.get_num_threads() >= numba.config.NUMBA_NUM_THREADS:
                return run(*args)
            theirs = numba.get_num_threads()
            numba.set_num_threads(torch.get_num_threads())  # idle threads would spin
            try:
                return run(*args)
            finally:
                numba.set_num_threads(theirs)

    def build(self, args: tuple, parallel: bool) -> Callable:
        key = (parallel, *[args[i].dtype for i in self.arrays])
        build = self.builds.get(key)
        if build is None:
            build = self.builds[key] = self.compile(args, parallel)
        return build

    def compile(self, args: tuple, parallel: bool) -> Callable:
        _check_jit()
        signature = tuple(
            numba.types.Array(numba.from_dtype(arg.dtype), arg.ndim, "C", readonly=kind == In)
            if kind in (In, Out)
            else numba.typeof(arg)
            for arg, kind in zip(args, self.annotations, strict=True)
        )
        # Numba names cache files after the function. Builds that shared a name would share an
        # index, which processes compiling at the same time corrupt.
        source = self.function
        clone = FunctionType(source.__code__, source.__globals__, source.__name__)
        identity = repr((signature, parallel, _source_digest(source.__module__))).encode()
        clone.__qualname__ = f"{source.__name__}_{hashlib.sha256(identity).hexdigest()[:16]}"
        options = {
            "nogil": True,
            "error_model": "numpy",
            "no_cfunc_wrapper": True,
            "parallel": parallel and dict.fromkeys(_IMPLICIT, False),
        }
        dispatcher = numba.njit(cache=cache_folder() is not None, **options)(clone)
        try:
            dispatcher.compile(signature)
        except Exception as error:  # a damaged entry can raise anything; a real fault will recur
            folder = dispatcher.stats.cache_path
            if folder is None:
                raise
            for file in Path(folder).glob(f"*{clone.__qualname__}*"):
                with contextlib.suppress(OSError):
                    file.unlink()
            if isinstance(error, OSError):
                warnings.warn(
                    f"cannot cache compiled code in {folder}: {error.strerror}", stacklevel=1
                )
            dispatcher = numba.njit(**options)(clone)
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher


def _check_jit() -> None:
    if numba.config.DISABLE_JIT:
        raise RuntimeError("jitsparse's kernels run only when compiled: unset NUMBA_DISABLE_JIT")


def _pool_is_free() -> bool:
    """Tell whether the thread pool is idle and safe here: OpenMP does not survive a fork."""
    return os.getpid() == _importing_pid and get_worker_info() is None and not _pool_lock.locked()


@functools.cache
def _start_pool() -> None:
    """Start Numba's threads, and undo what that does to torch and to multiprocessing."""
    _check_jit()
    threads, method = torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True)
    numba.get_num_threads()
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    multiprocessing.set_start_method(method, force=True)


def threading_layer() -> str:
    """Return the name of Numba's threading layer, starting it if need be."""
    _start_pool()
    return numba.threading_layer()


@functools.cache
def cache_folder() -> str | None:
    """Return where Numba keeps this module's compiled code, or None if nowhere is writable."""
    _check_jit()
    try:
        return numba.njit(cache=True)(parts_for).stats.cache_path
    except RuntimeError:
        return None


@functools.cache
def _source_digest(module: str) -> str:
    """Hash a module and all that it imports from jitsparse. Numba watches only the module."""
    sources, waiting = dict[Path, bytes](), [_source_file(module)]
    while waiting:
        if (file := waiting.pop()) is not None and file not in sources:
            sources[file] = file.read_bytes()
            for origin, names in _IMPORT.findall(sources[file]):
                for name in re.findall(r"\w+", names.decode()):  # a module, or something within one
                    package = origin.decode()
                    waiting.append(_source_file(f"{package}.{name}") or _source_file(package))
    return hashlib.sha256(b"".join(map(sources.__getitem__, sorted(sources)))).hexdigest()


@functools.cache
def _source_file(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return None if file is None else Path(file)
