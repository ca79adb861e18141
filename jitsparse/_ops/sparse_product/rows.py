"""One row of a sparse product, for use within a kernel.

A row is worked out in scratch vectors that are as wide as the product, and that hold zeros between
rows. The left matrix is trusted. The columns of the right one are checked as they are read.
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from jitsparse._ops.structure import CsrIn
from jitsparse._ops.structure.checks import is_outside
from jitsparse._runtime.cpu import allocating_helper, helper
from jitsparse._runtime.simd import (
    bit_count,
    bit_length,
    fill,
    load,
    matches,
    prefetch,
    store,
    trailing_zeros,
)
from jitsparse._runtime.sorting import (
    MOST_INSERTED,
    WIDEST_DIGIT,
    insertion_sort,
    key_of,
    make_item,
    sort_items,
)

AHEAD = 4  # entries of the left matrix by which the rows of the right one are prefetched
COLUMNS_PER_TERM = 24  # as many columns are scanned in the time that listing takes for one term
COLUMNS_PER_SORTED = 256  # the same, in the time that sorting takes for one listed column
RUN = 64  # columns that are scanned at once
FAULTY = -1


class Seen(NamedTuple):
    """The columns that a row's terms fall in: a flag for every column, and a list of those set."""

    flags: np.ndarray
    columns: np.ndarray
    counts: np.ndarray  # scratch memory for sorting the list


@allocating_helper
def nothing_seen(width: int) -> Seen:
    """Allocate a `Seen`. Only those pages of it are touched that a row needs."""
    flags = np.zeros(width + RUN - width % RUN, np.uint8)
    return Seen(flags, np.empty(len(flags), np.int64), np.empty(1 << WIDEST_DIGIT, np.int64))


@helper
def entries_of(matrix: CsrIn, row: int) -> tuple[int, int]:
    """Return the bounds of a row's entries."""
    return int64(load(matrix.indptr, row)), int64(load(matrix.indptr, row + 1))


@helper
def _upcoming_entry(left: CsrIn, left_entry: int, right: CsrIn) -> int:
    """Return where the row of the right matrix begins that a later entry of the left one names."""
    later = min(left_entry + AHEAD, len(left.indices) - 1)
    return load(right.indptr, load(left.indices, later))


@helper
def add_terms(left: CsrIn, row: int, right: CsrIn, sums: np.ndarray) -> bool:
    """Add a row's terms to `sums`, by column. Tell whether all columns were within the matrix."""
    for left_entry in range(*entries_of(left, row)):
        upcoming = _upcoming_entry(left, left_entry, right)
        prefetch(right.indices, upcoming)
        prefetch(right.values, upcoming)
        factor = load(left.values, left_entry)
        for entry in range(*entries_of(right, load(left.indices, left_entry))):
            column = load(right.indices, entry)
            if is_outside(column, right.n_columns):
                return False
            store(sums, column, load(sums, column) + factor * load(right.values, entry))
    return True


@helper
def has_many_terms(work: np.ndarray, row: int, width: int) -> bool:
    """Tell whether scanning all columns is quicker for a row than listing those of its terms."""
    return (work[row + 1] - work[row]) * COLUMNS_PER_TERM >= width


@helper
def flag_columns(left: CsrIn, row: int, right: CsrIn, flags: np.ndarray) -> bool:
    """Set the flag of each column of a row's terms. Tell whether all were within the matrix."""
    for left_entry in range(*entries_of(left, row)):
        prefetch(right.indices, _upcoming_entry(left, left_entry, right))
        for entry in range(*entries_of(right, load(left.indices, left_entry))):
            column = load(right.indices, entry)
            if is_outside(column, right.n_columns):
                return False
            store(flags, column, 1)
    return True


@helper
def take_count(flags: np.ndarray) -> int:
    """Count the flags that are set, and clear them."""
    count = 0
    for run in range(0, len(flags), RUN):
        count += bit_count(matches(flags, run, 1, RUN))
        fill(flags, run, 0, RUN)
    return count


@helper
def take_columns(seen: Seen) -> int:
    """List the flags that are set, in ascending order, and clear them. Return their number."""
    count = 0
    for run in range(0, len(seen.flags), RUN):
        bits = matches(seen.flags, run, 1, RUN)
        fill(seen.flags, run, 0, RUN)
        while bits:
            store(seen.columns, count, run + trailing_zeros(bits))
            count += 1
            bits &= bits - 1
    return count


@helper
def see_columns(left: CsrIn, row: int, right: CsrIn, seen: Seen) -> int:
    """Flag and list the columns of a row's terms, in no order. Return their number, or `FAULTY`."""
    flags, columns, _ = seen
    count = 0
    for left_entry in range(*entries_of(left, row)):
        prefetch(right.indices, _upcoming_entry(left, left_entry, right))
        for entry in range(*entries_of(right, load(left.indices, left_entry))):
            column = load(right.indices, entry)
            if is_outside(column, right.n_columns):
                return FAULTY
            store(columns, count, column)  # the next one overwrites it, unless it is new
            count += 1 - load(flags, column)
            store(flags, column, 1)
    return count


@helper
def see_and_add_terms(left: CsrIn, row: int, right: CsrIn, seen: Seen, sums: np.ndarray) -> int:
    """Do `see_columns` and `add_terms` in one pass."""
    flags, columns, _ = seen
    count = 0
    for left_entry in range(*entries_of(left, row)):
        upcoming = _upcoming_entry(left, left_entry, right)
        prefetch(right.indices, upcoming)
        prefetch(right.values, upcoming)
        factor = load(left.values, left_entry)
        for entry in range(*entries_of(right, load(left.indices, left_entry))):
            column = load(right.indices, entry)
            if is_outside(column, right.n_columns):
                return FAULTY
            store(sums, column, load(sums, column) + factor * load(right.values, entry))
            store(columns, count, column)
            count += 1 - load(flags, column)
            store(flags, column, 1)
    return count


@helper
def forget_columns(seen: Seen, count: int) -> None:
    """Clear the flags. The list stays."""
    for place in range(count):
        store(seen.flags, load(seen.columns, place), 0)


@helper
def sort_columns(seen: Seen, count: int) -> None:
    """Put a list that fills at most half of its array in ascending order."""
    _, columns, counts = seen
    if count <= MOST_INSERTED or len(columns) > 1 << 32:  # an item holds 32 bits of a key
        insertion_sort(columns, 0, count, 0)
        return
    for place in range(count):
        store(columns, place, make_item(load(columns, place), 0))
    start = sort_items(columns, 0, count, bit_length(len(columns) - 1), counts)
    for place in range(count):
        store(columns, place, key_of(load(columns, start + place)))
