"""`combinations` of int64 items, of narrower ones, and its backward."""

import itertools
import math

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
    for n, r, with_replacement, targets in CASES:
        yield _case(options, min(n, r + 2) if options.quick else n, r, with_replacement, targets)
    yield _case(options, 9 if options.quick else 70, 5, False, NEAR_FILL, torch.int32)
    for width in 16, 64:
        yield _backward(options, width)


def _backward(options, width):
    x = torch.randn(int(1024 * options.scale), 26, width, requires_grad=True)
    pairs = torch.combinations(torch.arange(26)).view(-1)
    outputs = {OURS: js.combinations(x, dim=1).flatten(1, 2), "torch": x.index_select(1, pairs)}
    grad = torch.randn_like(outputs[OURS])
    calls = {
        name: lambda out=out: torch.autograd.grad(out, x, grad, retain_graph=True)
        for name, out in outputs.items()
    }
    case = f"backward of 1,024 × pairs of 26 embeddings of {width}"
    return race(options, "combinations", case, calls, {"torch": 1.5})


def by_block_copies(items, r, with_replacement):
    """Build combinations from shorter ones, by copying a tail of those after each first item."""
    n = len(items)
    step = 0 if with_replacement else 1
    endings = items[step * (r - 1) :, None]
    for length in range(2, r + 1):
        firsts = range(step * (r - length), n - step * (length - 1))
        spare = 0 if with_replacement else length - 1
        counts = [math.comb(n - first + length - 2 - spare, length - 1) for first in firsts]
        longer = np.empty((sum(counts), length), items.dtype)
        start = 0
        for first, count in zip(firsts, counts, strict=True):
            longer[start : start + count, 0] = items[first]
            longer[start : start + count, 1:] = endings[len(endings) - count :]
            start += count
        endings = longer
    return endings


def _case(options, n, r, with_replacement, targets, dtype=torch.int64):
    x = torch.arange(n, dtype=dtype)
    calls = {OURS: lambda: js.combinations(x, r, with_replacement)}
    if FILL in targets:
        calls = both_ways(calls[OURS])
    if n**r < 10**8:
        calls["torch"] = lambda: torch.combinations(x, r, with_replacement)
    if r == 2:
        calls["triu_indices"] = lambda: x[torch.triu_indices(n, n, 0 if with_replacement else 1)].T
    if FILL in targets:
        calls["NumPy, block copies"] = lambda: by_block_copies(x.numpy(), r, with_replacement)
    if n < 30 and not with_replacement:
        calls["itertools"] = lambda: torch.tensor(list(itertools.combinations(range(n), r)))
    if FILL in targets:
        out = js.combinations(x, r, with_replacement)
        calls |= {FILL: lambda: out.fill_(1), LIMIT: limits.moving(written=out.nbytes)}
    case = f"C({n}, {r})"
    if with_replacement:
        case += " with replacement"
    if dtype is torch.int32:
        case += ", int32"

    def check(_, result):
        choose = (
            itertools.combinations_with_replacement if with_replacement else itertools.combinations
        )
        expected = np.fromiter(itertools.chain.from_iterable(choose(range(n), r)), np.int64)
        same(torch.as_tensor(result).long(), expected.reshape(-1, r))

    return race(options, "combinations", case, calls, targets, rounds=5, check=check)
