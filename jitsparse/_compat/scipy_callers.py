"""Answering SciPy otherwise than everyone else. Only the call stack tells who is asking.

If SciPy moves the code that asks, it raises a `TypeError` again, and nothing else changes.
"""

import sys
from typing import Any

import numpy as np
import torch
from torch.compiler import is_compiling

_SOLVERS = "scipy.sparse.linalg"


def dtype_for_caller(dtype: torch.dtype) -> Any:
    """Return what the `dtype` property that calls this should give to the code that asked it.

    `aslinearoperator` passes that type to NumPy, which refuses torch's. All others need torch's.
    """
    if is_compiling():
        return dtype
    asking_module = sys._getframe(2).f_globals.get("__name__") or ""
    if not asking_module.startswith(_SOLVERS):
        return dtype
    is_narrow_float = dtype.is_floating_point and dtype.itemsize <= 4
    return np.dtype(np.float32 if is_narrow_float else np.float64)


def is_asked_by_scipy_operator() -> bool:
    """Tell whether an operator of SciPy's matrices has asked the `__array__` that calls this.

    It gives way to its other operand only if NumPy makes a single object of that.
    """
    asking = sys._getframe(2)
    is_operator = asking.f_code.co_name.endswith("matmul_dispatch")
    return is_operator and asking.f_globals.get("__name__", "").startswith("scipy.sparse")
