"""`unique` for keys that already ascend or descend: each run of equal ones is a value."""

import numpy as np

from jitsparse._ops.unique.keys import Code, Distinct, Wanted, decode, encode
from jitsparse._runtime.cpu import In, Out, parallel, part_range, parts_for
from jitsparse._runtime.simd import load, store


def unique(bits: np.ndarray, code: Code, wanted: Wanted, direction: int) -> Distinct | None:
    """Return None unless the keys ascend, for a `direction` of 1, or descend, for -1."""
    parts = parts_for(len(bits))
    rises, falls = np.zeros((2, parts + 1), np.int64)
    _count_steps(parts, bits, code, rises[1:], falls[1:])
    steps, wrong_steps = (rises, falls) if direction > 0 else (falls, rises)
    if wrong_steps.any():
        return None

    steps_before = steps.cumsum()
    size = int(steps_before[-1]) + 1
    first_ranks = steps_before if direction > 0 else size - 1 - steps_before
    result = Distinct.empty(bits, size, wanted)
    _number(parts, bits, code, direction, first_ranks, result)
    if wanted.counts:
        last_positions = result.counts[::direction]
        last_positions[:] = np.diff(last_positions, prepend=-1)
    return result


@parallel
def _count_steps(part: int, parts: int, bits: In, code: Code, rises: Out, falls: Out) -> None:
    """Count, for each part, the keys that the next one exceeds, and those that exceed the next."""
    n_rises = n_falls = 0
    for i in range(*part_range(len(bits) - 1, part, parts)):
        key = encode(load(bits, i), code)
        next_key = encode(load(bits, i + 1), code)
        n_rises += key < next_key
        n_falls += key > next_key
    rises[part] = n_rises
    falls[part] = n_falls


@parallel
def _number(
    part: int, parts: int, bits: In, code: Code, direction: int, first_ranks: In, result: Distinct
) -> None:
    """Fill `result`, from each part's first rank on. A count is left as its run's last position."""
    values, inverse, last_positions = result
    n = len(bits)
    start, stop = part_range(n - 1, part, parts)
    if part == parts - 1:
        stop = n
    rank = first_ranks[part]
    for i in range(start, stop):
        key = encode(load(bits, i), code)
        if len(inverse):
            store(inverse, i, rank)
        if i == n - 1 or key != encode(load(bits, i + 1), code):
            store(values, rank, decode(key, code))
            if len(last_positions):
                store(last_positions, rank, i)
            rank += direction
