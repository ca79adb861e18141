"""All that other libraries force on jitsparse: their private names, and a look at the call stack.

Nothing here imports the rest of the package. If a later torch, Lightning or SciPy drops such a
name, jitsparse still imports, and loses only the feature that needed it. Numba's names for
generating code are needed by every kernel, so the package has an upper bound on Numba instead.
"""

import pkgutil
from collections.abc import Callable
from typing import Any, NoReturn


def find(name: str, fallback: Any = None) -> Any:
    """Return the object with a name such as "torch._C:_is_tracing", or `fallback` if it is gone."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return fallback


def find_function(name: str, feature: str) -> Callable[..., Any]:
    """Return the function of a name, or if it is gone, one that says which `feature` is lost."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(f"{feature} needs {name}, which is gone; upgrade jitsparse")

    return find(name, refuse)
