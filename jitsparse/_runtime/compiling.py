"""Compiling a function with Numba, and keeping its machine code on the disk.

Each build has a cache entry of its own, because processes that write to a shared one can corrupt
it. The entry's name covers all that the code depends on, so an entry that exists can be used.
"""

import contextlib
import functools
import gc
import hashlib
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import llvmlite.binding
import numba

from jitsparse._compat.numba_private import compiler_lock, set_cache_folder, user_cache_folder


def compile_cached(
    function: FunctionType, name: str, identity: object, jit: Callable[..., Callable]
) -> Any:
    """Return `jit(cache=...)(function)`, from the cache if it is there.

    `name` and `identity` tell this build from all others. `function` is renamed to say so.
    """
    check_jit()
    digest = hashlib.sha256(repr((identity, _platform())).encode()).hexdigest()
    entry = f"{name}_{digest[:16]}"
    function.__qualname__ = entry
    holder = _folder_that_holds(entry)
    if holder is None:
        _announce_compiling()
    with compiler_lock, _without_garbage_collection():
        for folder in filter(None, (holder, cache_folder())):
            set_cache_folder(function, folder)
            try:
                return jit(cache=True)(function)
            except Exception as error:  # a damaged entry can raise anything; a real fault recurs
                _drop_entry(folder, entry, error)
                _announce_compiling()
        return jit(cache=False)(function)


def check_jit() -> None:
    """Raise if Numba has been told not to compile."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("jitsparse's kernels run only when compiled: unset NUMBA_DISABLE_JIT")


def cache_folder() -> Path | None:
    """Return the folder that gets newly compiled code, or None if none is writable."""
    return _cache_folders().writable


def read_only_cache_folders() -> list[Path]:
    """Return the folders that hold compiled code but take no more, as in a container's image."""
    return _cache_folders().read_only


class _Folders(NamedTuple):
    writable: Path | None
    read_only: list[Path]


@functools.cache
def _cache_folders() -> _Folders:
    """Look where Numba would: in `NUMBA_CACHE_DIR`, in the package, and in the user's cache."""
    candidates = [
        Path(__file__).parents[1] / "__pycache__" / "kernels",
        user_cache_folder() / "jitsparse",
    ]
    if numba.config.CACHE_DIR:
        candidates.insert(0, Path(numba.config.CACHE_DIR, "jitsparse").absolute())
    writable, read_only = None, []
    for folder in candidates:
        if writable is None:
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
        if _is_writable(folder):
            writable = writable or folder
        elif any(_entries_in(folder, "*")):
            read_only.append(folder)
    return _Folders(writable, read_only)


def _is_writable(folder: Path) -> bool:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _entries_in(folder: Path, pattern: str) -> list[Path]:
    """Return the index files of the entries whose names match. Numba adds to both ends of one."""
    try:
        return list(folder.glob(f"*.{pattern}-*.nbi"))
    except OSError:
        return []


def _folder_that_holds(entry: str) -> Path | None:
    for folder in cache_folder(), *read_only_cache_folders():
        if folder is not None and _entries_in(folder, entry):
            return folder
    return None


def _drop_entry(folder: Path, entry: str, error: Exception) -> None:
    """Delete an entry that could not be read or written."""
    for file in folder.glob(f"*.{entry}-*"):
        with contextlib.suppress(OSError):
            file.unlink()
    if isinstance(error, OSError):
        warnings.warn(f"cannot cache compiled code in {folder}: {error.strerror}", stacklevel=1)


@functools.cache
def _announce_compiling() -> None:
    """Say, once in a process, why the user is waiting."""
    if cache_folder() is None:
        outcome = "To keep the result, set NUMBA_CACHE_DIR to a folder that is writable."
    else:
        outcome = "The result is kept, so later runs start at once."
    logging.getLogger("jitsparse").warning(f"jitsparse: compiling kernels for this CPU. {outcome}")


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Numba makes so many objects that looking through all of torch's takes a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _platform() -> tuple:
    """Return what, besides the source, decides whether machine code can be used."""
    processor = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    return sys.implementation.cache_tag, numba.__version__, processor, processor_features()


def processor_features() -> str:
    """Return the instruction sets that Numba compiles for, as in "+avx2,-avx512f"."""
    if numba.config.CPU_FEATURES is not None:  # `NUMBA_CPU_NAME=generic` makes it ""
        return numba.config.CPU_FEATURES
    return llvmlite.binding.get_host_cpu_features().flatten()
