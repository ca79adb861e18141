"""The set of all combinations of one size, and its counting table."""

import functools
import math
from typing import NamedTuple

import numpy as np

from jitsparse._runtime.arguments import ValueAndRuntimeError, as_integer

ADVICE = "Stream it with iter_combinations, or take a window with start and stop."
INT64_MAX = 2**63 - 1
LARGEST_TABLE = 1 << 17  # elements
LONGEST_TABLE = 1 << 12  # rows


class Space(NamedTuple):
    """All combinations of `r` from `n` items, in lexicographic order.

    With or without replacement, the index at position `j` is `j * step + offset[j]`, where the
    offsets never fall and never exceed `slack`.
    """

    n: int
    r: int
    step: int
    slack: int
    size: int

    def __str__(self) -> str:
        return _name(self.n, self.r, self.step)

    @property
    def with_replacement(self) -> bool:
        return self.step == 0

    @property
    def table(self) -> np.ndarray:
        """`table[k, t]` counts the rising runs of `k` offsets among `t` values.

        It is empty where it would be large. Then `k` or `t` is small, and kernels multiply instead.
        """
        return _table(self.r, self.slack)


def _name(n: int, r: int, step: int) -> str:
    return f"combinations of {r} from {n} items" + ("" if step else " with replacement")


def space_of(n: int, r: int, with_replacement: bool) -> Space:
    """Check `n` and `r`, and that int64 can number the combinations."""
    n, r = as_integer(n, "n", 0), as_integer(r, "r")
    step = 0 if with_replacement else 1
    if r < 0:
        raise ValueAndRuntimeError(f"r must be a non-negative number; got {r}")
    slack = n - 1 - (r - 1) * step if r else 0
    if slack < 0:
        return Space(n, r, step, 0, 0)
    size = math.comb(slack + r, r) if min(slack, r) < 34 else INT64_MAX + 1  # C(68, 34) is larger
    if max(size, r) > INT64_MAX:
        raise ValueAndRuntimeError(
            f"the count of {_name(n, r, step)} is too large: it overflows int64, past 2**63 - 1"
        )
    return Space(n, r, step, slack, size)


@functools.lru_cache(maxsize=8)
def _table(r: int, slack: int) -> np.ndarray:
    if (r + 1) * (slack + 1) > LARGEST_TABLE or r > LONGEST_TABLE:
        return np.empty((0, 0), np.int64)
    table = np.zeros((r + 1, slack + 1), np.int64)
    table[0, 1:] = 1
    for k in range(1, r + 1):
        np.cumsum(table[k - 1], out=table[k])
    return table
