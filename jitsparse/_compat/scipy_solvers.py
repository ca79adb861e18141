"""Giving SciPy's solvers a type that they can read.

`aslinearoperator` takes any object with `shape` and `matvec`, but passes its `dtype` to NumPy,
which refuses torch's types. Everyone else needs torch's. Only the call stack tells the two apart.
If SciPy moves its solvers, they raise NumPy's `TypeError` again, and nothing else changes.
"""

import sys
from typing import Any

import numpy as np
import torch
from torch.compiler import is_compiling

_SOLVERS = "scipy.sparse.linalg"


def dtype_for_caller(dtype: torch.dtype) -> Any:
    """Return what the `dtype` property that calls this should give to the code that asked it."""
    if is_compiling():
        return dtype
    asking_module = sys._getframe(2).f_globals.get("__name__") or ""
    if not asking_module.startswith(_SOLVERS):
        return dtype
    is_narrow_float = dtype.is_floating_point and dtype.itemsize <= 4
    return np.dtype(np.float32 if is_narrow_float else np.float64)
