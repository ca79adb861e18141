"""`combinations` of int64 items."""

import itertools

import numpy as np
import torch

import jitsparse as js
from benchmarks.harness import LIMIT, OURS, race, same

FILL = {LIMIT: 0.5}
#: n, r, with replacement, and the speed-ups wanted. C(24, 12) with replacement needs 75 GiB.
CASES = [
    (24, 12, False, FILL | {"itertools": 300}),
    (5000, 2, False, FILL | {"torch": 70}),
    (5000, 2, True, FILL),
    (300, 3, False, FILL | {"torch": 70}),
    (300, 3, True, FILL),
    (6, 3, False, {"itertools": 1}),
    (10, 5, False, {"itertools": 1}),
    (6, 1, False, {}),
    (6, 6, False, {}),
]


def run(options):
    for n, r, replace, targets in CASES:
        yield _case(options, min(n, r + 4) if options.quick else n, r, replace, targets)


def _case(options, n, r, replace, targets):
    x = torch.arange(n)
    calls = {OURS: lambda: js.combinations(x, r, replace)}
    if n**r < 10**8:
        calls["torch"] = lambda: torch.combinations(x, r, replace)
    if n < 100 and not replace:
        calls["itertools"] = lambda: torch.tensor(list(itertools.combinations(range(n), r)))
    ours, *others = (call() for call in calls.values())
    for other in others:
        same(ours, other)
    calls[LIMIT] = lambda: np.full(ours.shape, 1)
    case = f"C({n}, {r})" + " with replacement" * replace
    return race(options, "combinations", case, calls, targets)
