"""Numba's private names, for its cache of machine code and for arrays in generated code."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext

from jitsparse._compat import find

#: Numba holds this while it compiles. Without it, a child that is forked meanwhile cannot compile.
compiler_lock = find("numba.core.compiler_lock:global_compiler_lock", threading.RLock())

_app_dirs = find("numba.misc.appdirs:AppDirs")


def user_cache_folder() -> Path:
    """Return the folder in which Numba caches for this user, as the platform would have it."""
    if _app_dirs is None:
        return Path.home() / ".cache" / "numba"
    return Path(_app_dirs(appname="numba", appauthor=False).user_cache_dir)


def set_cache_folder(function: Callable, folder: Path | None) -> None:
    """Tell Numba where a function's machine code lies, or is to be written."""
    vars(function)["jitsparse_cache_folder"] = folder


class _Locator(NamedTuple):
    """Gives Numba the folder of `set_cache_folder`. Its own locators skip a read-only one."""

    folder: Path

    @classmethod
    def from_function(cls, function: Callable, file: str) -> "_Locator | None":
        folder = getattr(function, "jitsparse_cache_folder", None)
        return None if folder is None else cls(folder)

    def ensure_cache_path(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)

    def get_cache_path(self) -> str:
        return str(self.folder)

    def get_source_stamp(self) -> int:
        return 0  # the entry's name covers the source

    def get_disambiguator(self) -> str:
        return "0"


# Numba has no public way to add a locator. Without this one, it caches in its usual places.
find("numba.core.caching:CacheImpl._locator_classes", []).insert(0, _Locator)


def without_reference_counts(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Type, value: ir.Value
) -> ir.Value:
    """Generate a value whose arrays, in tuples too, no longer know the owner of their memory."""
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        array.meminfo = array.meminfo.type(None)
        return array_value(array)
    if isinstance(kind, types.BaseTuple):
        members = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
        values = [without_reference_counts(context, builder, *member) for member in members]
        return context.make_tuple(builder, kind, values)
    return value


def array_value(array: cgutils.Structure) -> ir.Value:
    """Return the value of an array that is being generated. Numba's manual uses this name too."""
    return array._getvalue()
