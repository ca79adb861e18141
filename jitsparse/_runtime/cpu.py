"""Compiling and caching Numba kernels, and sharing out their work."""

import contextlib
import functools
import hashlib
import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, Concatenate, ParamSpec, TypeVar, cast

import numba
import numpy as np
import torch
from numba import int64
from numba.core.compiler_lock import global_compiler_lock

from jitsparse._runtime import threads
from jitsparse._runtime.simd import choose

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")

#: A C-contiguous array that a kernel only reads. Writable arrays share its compiled code.
In = Annotated[np.ndarray, "read"]
#: A C-contiguous array that a kernel writes.
Out = Annotated[np.ndarray, "write"]

#: The work, in simple operations on one element, that pays for waking one more thread.
GRAIN = 1 << 15

_IMPORT = re.compile(rb"^from (jitsparse[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


def _after_fork() -> None:
    global_compiler_lock.release()
    if threads.start.cache_info().currsize:  # torch shares OpenMP, and would wait for lost threads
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

    Arrays are annotated `In` or `Out`, and each parameter keeps one number of dimensions.
    """
    return cast(F, _Kernel(cast(FunctionType, function)))


def parallel(function: Callable[Concatenate[int, P], None]) -> Callable[P, None]:
    """Make a `kernel` of a function that does one `part` of `parts`. A call gives only `parts`.

    They run on threads when that is safe and pays, and otherwise in turn, with the same result.
    """
    return cast(Callable[P, None], _ParallelKernel(cast(FunctionType, function)))


def helper(function: F) -> F:
    """Make `function` callable from kernels."""
    return cast(F, numba.njit(error_model="numpy", no_cpython_wrapper=True)(function))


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
    def __init__(self, function: FunctionType, skipped: int = 0) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        parameters = list(inspect.signature(function).parameters.values())[skipped:]
        self.annotations = [parameter.annotation for parameter in parameters]
        self.arrays = [i for i, kind in enumerate(self.annotations) if kind in (In, Out)]
        self.builds: dict[tuple, Callable] = {}

    def __call__(self, *args: Any) -> Any:
        return self.build(args)(*args)

    def build(self, args: tuple) -> Callable:
        key = tuple([args[i].dtype for i in self.arrays])
        if (build := self.builds.get(key)) is None:
            signature = tuple(
                numba.types.Array(numba.from_dtype(arg.dtype), arg.ndim, "C", readonly=kind == In)
                if kind in (In, Out)
                else numba.typeof(arg)
                for arg, kind in zip(args, self.annotations, strict=True)
            )
            build = self.builds[key] = self.compile(signature)
        return build

    def compile(self, signature: tuple) -> Callable:
        return _compile(self.function, signature, self.function, self.function.__globals__)


class _ParallelKernel(_Kernel):
    def __init__(self, function: FunctionType) -> None:
        super().__init__(function, skipped=1)
        self.launcher = threads.Launcher()

    def __call__(self, *args: Any) -> None:
        if self.launcher.launch(self.build(args), args, _driver) == threads.FAILED:
            raise MemoryError(f"{self.function.__name__} could not allocate its scratch memory")

    def compile(self, signature: tuple) -> Callable:
        names = {"run_parts": threads.run_parts, "one_part": helper(self.function)}
        given = int64, int64, numba.types.Tuple(signature)
        return _compile(cast(FunctionType, _all_parts), given, self.function, globals() | names)


def _all_parts(driver: int, clock: int, args: tuple) -> int:
    return run_parts(one_part, driver, clock, args)  # type: ignore[name-defined]  # noqa: F821


def _driver() -> int:
    return _compiled_driver().address


@functools.cache
def _compiled_driver() -> Any:
    _check_jit()
    threads.start()
    drive = cast(FunctionType, threads.drive)
    return _compile(drive, (int64,) * 4, drive, drive.__globals__, is_driver=True)


def _compile(
    code: FunctionType, signature: tuple, source: FunctionType, names: dict, is_driver: bool = False
) -> Any:
    """Compile `code`, with `names` as its globals, in a cache entry that is named for `source`."""
    _check_jit()
    # Numba names cache files after the function. Builds that shared a name would share an index,
    # which processes compiling at the same time corrupt.
    clone = FunctionType(code.__code__, names, source.__name__)
    identity = repr((signature, source.__module__, _source_digest(source.__module__))).encode()
    clone.__qualname__ = f"{source.__name__}_{hashlib.sha256(identity).hexdigest()[:16]}"

    def build(cache: bool) -> Any:
        if is_driver:
            return numba.cfunc(int64(*signature), cache=cache, parallel=True)(clone)
        options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
        return numba.njit([signature], cache=cache, **options)(clone)

    try:
        return build(cache_folder() is not None)
    except Exception as error:  # a damaged entry can raise anything; a real fault will recur
        if cache_folder() is None:
            raise
        folder = numba.njit(cache=True)(clone).stats.cache_path
        for file in Path(folder).glob(f"*{clone.__qualname__}*"):
            with contextlib.suppress(OSError):
                file.unlink()
        if isinstance(error, OSError):
            warnings.warn(f"cannot cache compiled code in {folder}: {error.strerror}", stacklevel=1)
        return build(cache=False)


def _check_jit() -> None:
    if numba.config.DISABLE_JIT:
        raise RuntimeError("jitsparse's kernels run only when compiled: unset NUMBA_DISABLE_JIT")


def threading_layer() -> str:
    """Return the name of Numba's threading layer, starting it if need be."""
    _check_jit()
    threads.start()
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
