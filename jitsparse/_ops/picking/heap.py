"""A heap of the best scores so far, with the worst of them on top, for use within a kernel.

Scores are ordered with NaN as the largest, and equal ones by their columns, the earlier as better.
"""

from typing import NamedTuple

import numpy as np

from jitsparse._runtime.cpu import helper
from jitsparse._runtime.simd import load, store


class Heap(NamedTuple):
    """Two arrays, of which the first `size` elements are in use. The scores are float64."""

    scores: np.ndarray
    columns: np.ndarray


@helper
def is_worse(score: float, column: int, other_score: float, other_column: int) -> bool:
    """Tell, without a branch, whether the first score ranks below the other."""
    is_later = column > other_column
    is_nan, other_is_nan = score != score, other_score != other_score
    loses_to_nan = other_is_nan & ((not is_nan) | is_later)
    return (score < other_score) | ((score == other_score) & is_later) | loses_to_nan


@helper
def sift_down(heap: Heap, size: int, place: int, score: float, column: int) -> None:
    """Put a score at `place` instead of what is there, or as far below it as it belongs."""
    scores, columns = heap
    while 2 * place + 1 < size:
        left = 2 * place + 1
        right = min(left + 1, size - 1)
        right_is_worse = is_worse(
            load(scores, right), load(columns, right), load(scores, left), load(columns, left)
        )
        child = left + right_is_worse
        if not is_worse(load(scores, child), load(columns, child), score, column):
            break
        store(scores, place, load(scores, child))
        store(columns, place, load(columns, child))
        place = child
    store(scores, place, score)
    store(columns, place, column)


@helper
def heapify(heap: Heap, size: int) -> None:
    """Make a heap of `size` scores that are in any order."""
    scores, columns = heap
    for place in range(size // 2 - 1, -1, -1):
        sift_down(heap, size, place, load(scores, place), load(columns, place))


@helper
def offer(heap: Heap, size: int, score: float, column: int) -> None:
    """Replace the worst score of a full heap, if the new one is better."""
    scores, columns = heap
    if is_worse(load(scores, 0), load(columns, 0), score, column):
        sift_down(heap, size, 0, score, column)


@helper
def sort_best_first(heap: Heap, size: int) -> None:
    """Sort a heap in place. The columns that are not in use become -1."""
    scores, columns = heap
    for last in range(size - 1, 0, -1):
        score, column = load(scores, last), load(columns, last)
        store(scores, last, load(scores, 0))
        store(columns, last, load(columns, 0))
        sift_down(heap, last, 0, score, column)
    for place in range(size, len(columns)):
        store(columns, place, -1)
