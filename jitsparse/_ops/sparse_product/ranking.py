"""The Numba kernel of a sparse product's top k. Each row is summed, ranked and forgotten."""

from typing import NamedTuple

import numpy as np

from jitsparse._ops.picking.heap import Heap, heapify, offer, sort_best_first
from jitsparse._ops.sparse_product.rows import (
    FAULTY,
    RUN,
    Seen,
    add_terms,
    entries_of,
    forget_columns,
    has_many_terms,
    nothing_seen,
    see_columns,
)
from jitsparse._ops.structure import CsrIn
from jitsparse._ops.structure.checks import is_canonical_row
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_rows
from jitsparse._runtime.simd import exceeds, load, lowest_bits, store, trailing_zeros

UNDECIDED = -1


class Best(NamedTuple):
    """The results, each with a row for every row of the product."""

    values: Out
    columns: Out


class Rules(NamedTuple):
    """What is added to the sums, and which of them compete."""

    bias: In  # for each column, or empty
    min_score: float
    below_min_score: float  # the next lower number of the scores' type


@parallel
def rank_rows(
    part: int,
    parts: int,
    left: CsrIn,
    right: CsrIn,
    excluded: CsrIn,
    rules: Rules,
    work: In,
    scratch: Out,
    best: Best,
) -> bool:
    """Write the largest entries of each row of the product, other than the excluded ones."""
    width, k = right.n_columns, best.columns.shape[1]
    sums = scratch[part]
    seen = nothing_seen(width)
    scores = np.empty(min(k, width))
    for row in range(*part_rows(work, part, parts)):
        if not is_canonical_row(excluded.indices, *entries_of(excluded, row), width):
            return False
        if not add_terms(left, row, right, sums):
            return False
        heap = Heap(scores, best.columns[row])
        size = UNDECIDED
        if len(rules.bias) == 0 and has_many_terms(work, row, width):
            size = _rank_positive_sums(sums, excluded, row, rules, heap)
        if size != UNDECIDED:
            for column in range(width):
                store(sums, column, 0.0)
        else:
            count = see_columns(left, row, right, seen)
            if count == FAULTY:
                return False
            for entry in range(*entries_of(excluded, row)):
                store(seen.flags, load(excluded.indices, entry), 0)
            size = _rank_seen_sums(sums, seen, count, rules, heap)

        if size < len(scores):
            heapify(heap, size)
        sort_best_first(heap, size)
        for place in range(k):
            best.values[row, place] = scores[place] if place < size else -np.inf
    return True


@helper
def _rank_positive_sums(
    sums: np.ndarray, excluded: CsrIn, row: int, rules: Rules, heap: Heap
) -> int:
    """Scan all sums for the best of those above zero, and return how many the heap holds.

    That is `UNDECIDED` if there is room for zeros that compete, since only some are entries.
    """
    for entry in range(*entries_of(excluded, row)):
        store(sums, load(excluded.indices, entry), 0.0)
    width, capacity = len(sums), len(heap.scores)
    size = 0
    floor = max(rules.below_min_score, 0.0)
    bound = floor
    for run in range(0, width if capacity else 0, RUN):
        is_whole_run = run + RUN <= width  # of a shorter one, every column is a candidate
        candidates = exceeds(sums, run, bound, RUN) if is_whole_run else lowest_bits(width - run)
        while candidates:
            column = run + trailing_zeros(candidates)
            candidates &= candidates - 1
            score = np.float64(load(sums, column))
            if not score <= floor:  # NaN is the best of all
                size = _admit(heap, size, score, column)
                bound = load(heap.scores, 0) if size == capacity else floor
    return size if size == capacity or rules.min_score > 0 else UNDECIDED


@helper
def _rank_seen_sums(sums: np.ndarray, seen: Seen, count: int, rules: Rules, heap: Heap) -> int:
    """Visit and clear the sums that have terms. Return how many of them the heap holds."""
    size = 0
    for place in range(count):
        column = load(seen.columns, place)
        if len(rules.bias):
            store(sums, column, load(sums, column) + load(rules.bias, column))
        score = np.float64(load(sums, column))
        if load(seen.flags, column) and len(heap.scores) and not score < rules.min_score:
            size = _admit(heap, size, score, column)
        store(sums, column, 0.0)
    forget_columns(seen, count)
    return size


@helper
def _admit(heap: Heap, size: int, score: float, column: int) -> int:
    """Add a score, or offer it if there is no room. The scores become a heap when they fill it."""
    capacity = len(heap.scores)
    if size == capacity:
        offer(heap, size, score, column)
        return size
    store(heap.scores, size, score)
    store(heap.columns, size, column)
    if size + 1 == capacity:
        heapify(heap, capacity)
    return size + 1
