"""`combinations` of int64 items."""

import itertools

import torch

import jitsparse as js
from benchmarks import limits
from benchmarks.harness import LIMIT, OURS, both_ways, race

FILL = {LIMIT: 1 / 1.5}
#: n, r, with replacement, and the speed-ups wanted. C(24, 12) with replacement needs 75 GiB.
CASES = [
    (24, 12, False, FILL | {"itertools": 300}),
    (40, 35, False, FILL),
    (40, 6, False, FILL),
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
        yield _case(options, min(n, r + 2) if options.quick else n, r, replace, targets)


def _case(options, n, r, replace, targets):
    x = torch.arange(n)
    calls = {OURS: lambda: js.combinations(x, r, replace)}
    if LIMIT in targets:
        calls = both_ways(calls[OURS])
    if n**r < 10**8:
        calls["torch"] = lambda: torch.combinations(x, r, replace)
    if n < 100 and not replace:
        calls["itertools"] = lambda: torch.tensor(list(itertools.combinations(range(n), r)))
    if LIMIT in targets:
        calls[LIMIT] = limits.moving(written=js.combinations(x, r, replace).nbytes)
    case = f"C({n}, {r})" + " with replacement" * replace
    return race(options, "combinations", case, calls, targets, rounds=5)
