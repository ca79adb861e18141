"""`unique` for keys that already ascend or descend: each run of equal ones is a value."""

import numpy as np
import torch

from jitsparse._ops.unique.keys import Code, Found, Wanted, decode, encode
from jitsparse._runtime import memory
from jitsparse._runtime.cpu import In, Out, parallel, part_range, parts_for
from jitsparse._runtime.dtypes import SIGNED
from jitsparse._runtime.simd import load, store


def unique(bits: np.ndarray, code: Code, wanted: Wanted, direction: int) -> Found | None:
    """Return None unless the keys ascend, for a `direction` of 1, or descend, for -1."""
    n, parts = len(bits), parts_for(len(bits))
    steps = np.zeros((2, parts + 1), np.int64)
    _count_steps(parts, bits, code, steps)
    along, against = steps[::direction]
    if against.any():
        return None
    size = int(along.cumsum(out=along)[-1]) + 1
    values = memory.empty((size,), SIGNED[bits.itemsize])
    inverse = memory.empty((n * wanted.inverse,), torch.int64)
    lasts = memory.empty((size * wanted.counts,), torch.int64)
    before = along if direction > 0 else size - 1 - along
    _number(parts, bits, code, direction, before, values, inverse, lasts)
    if wanted.counts:
        in_order = lasts[::direction]
        in_order[:] = np.diff(in_order, prepend=-1)
    return values, inverse, lasts


@parallel
def _count_steps(part: int, parts: int, bits: In, code: Code, steps: Out) -> None:
    """Count, for each part, the keys that the next one exceeds, and those that exceed the next."""
    start, stop = part_range(len(bits) - 1, part, parts)
    rises = falls = 0
    for i in range(start, stop):
        key, following = encode(load(bits, i), code), encode(load(bits, i + 1), code)
        rises, falls = rises + (key < following), falls + (key > following)
    steps[0, 1:][part], steps[1, 1:][part] = rises, falls


@parallel
def _number(
    part: int, parts: int, bits: In, code: Code, direction: int, first_ranks: In, values: Out,
    inverse: Out, lasts: Out,
) -> None:  # fmt: skip
    """Write each key's rank, and for each rank its value and last position."""
    n = len(bits)
    start, stop = part_range(n - 1, part, parts)
    rank = first_ranks[part]
    for i in range(start, stop + (part == parts - 1)):
        key = encode(load(bits, i), code)
        if len(inverse):
            store(inverse, i, rank)
        if i == n - 1 or key != encode(load(bits, i + 1), code):
            store(values, rank, decode(key, code))
            if len(lasts):
                store(lasts, rank, i)
            rank += direction
