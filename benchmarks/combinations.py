"""`combinations` of int64 items."""

import itertools

import numpy as np
import torch

import jitsparse as js
from benchmarks import limits
from benchmarks.harness import FILL, LIMIT, OURS, both_ways, race, same

NEAR_FILL = {FILL: 1 / 1.5}
#: n, r, with replacement, and the speed-ups wanted. C(24, 12) with replacement needs 75 GiB.
CASES = [
    (24, 12, False, NEAR_FILL | {"itertools": 300}),
    (40, 35, False, NEAR_FILL),
    (40, 6, False, NEAR_FILL),
    (5000, 2, False, NEAR_FILL | {"torch": 70}),
    (5000, 2, True, NEAR_FILL),
    (300, 3, False, NEAR_FILL | {"torch": 70}),
    (300, 3, True, NEAR_FILL),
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
    if FILL in targets:
        calls = both_ways(calls[OURS])
    if n**r < 10**8:
        calls["torch"] = lambda: torch.combinations(x, r, replace)
    if n < 30 and not replace:
        calls["itertools"] = lambda: torch.tensor(list(itertools.combinations(range(n), r)))
    if FILL in targets:
        out = js.combinations(x, r, replace)
        calls |= {FILL: lambda: out.fill_(1), LIMIT: limits.moving(written=out.nbytes)}
    case = f"C({n}, {r})" + " with replacement" * replace

    def check(_, result):
        choose = itertools.combinations_with_replacement if replace else itertools.combinations
        expected = np.fromiter(itertools.chain.from_iterable(choose(range(n), r)), np.int64)
        same(result, expected.reshape(-1, r))

    return race(options, "combinations", case, calls, targets, rounds=5, check=check)
