"""`unique` with its inverse."""

import fastremap
import numpy as np
import pandas as pd
import torch

import jitsparse as js
from benchmarks import workloads
from benchmarks.harness import LIMIT, OURS, Figure, race, same

TARGETS = {"ids-1e5": 25, "ids-1e6": 10, "hashed": 8, "floats": 4, "distinct": 2, "edges": 50}
AWKWARD = ["sorted", "reversed", "constant", "Zipf", "multiples of 2^32", "one outlier"]


def _torch_and_ours(x, dim=None):
    calls = {
        OURS: lambda: js.unique(x, return_inverse=True, dim=dim),
        "torch": lambda: torch.unique(x, return_inverse=True, dim=dim),
    }
    same(calls[OURS](), calls["torch"]())
    return calls


def run(options):
    n = int(10**7 * options.scale)
    for name, target in (TARGETS | dict.fromkeys(AWKWARD, 1)).items():
        yield _case(options, name, workloads.keys(name, n), target)
    for name in "ids-1e5", "floats":
        calls = _torch_and_ours(torch.from_numpy(workloads.keys(name, 1000)))
        yield race(options, "unique", f"{name}, 1,000 elements", calls, {"torch": 1 / 1.5})
    for name in "ids-1e6", "distinct":
        small, large = (torch.from_numpy(workloads.keys(name, size)) for size in (n, 10 * n))
        calls = {
            size: lambda x=x: js.unique(x, return_inverse=True)
            for size, x in enumerate((small, large))
        }
        ms = race(options, "", "", calls, rounds=3).ms
        yield Figure(
            "growth", f"unique, {name}: time at 10⁸ elements over time at 10⁷", ms[1] / ms[0], "×"
        )


def _case(options, name, array, target):
    dim = 0 if array.ndim == 2 else None
    calls = _torch_and_ours(torch.from_numpy(array), dim)
    calls["NumPy"] = lambda: np.unique(array, return_inverse=True, axis=dim)
    if dim is None:
        calls["pandas"] = lambda: pd.factorize(array, sort=True)
    else:
        calls["pandas"] = lambda: pd.DataFrame(array).groupby([0, 1]).ngroup()
    if array.dtype.kind == "i":
        calls["fastremap"] = lambda: fastremap.unique(array, return_inverse=True, axis=dim)
    targets = {peer: 1 for peer in calls if peer != OURS} | {"torch": target}
    calls[LIMIT] = array.copy
    return race(options, "unique", name, calls, targets)
