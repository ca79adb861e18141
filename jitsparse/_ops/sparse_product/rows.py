"""One row of a sparse product, for use within a kernel.

A row is worked out in scratch vectors that are as wide as the product, and that hold zeros between
rows. The left matrix is trusted. The columns of the right one are checked as they are read.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from jitsparse._ops.structure import CsrIn
from jitsparse._runtime.cpu import allocating_helper, helper
from jitsparse._runtime.simd import bit_length, load, prefetch, store
from jitsparse._runtime.sorting import (
    MOST_INSERTED,
    WIDEST_DIGIT,
    insertion_sort,
    key_of,
    make_item,
    sort_items,
)

AHEAD = 4  # entries of the left matrix by which the rows of the right one are prefetched
COLUMNS_PER_SORTED = 12  # as many flags are scanned in the time that sorting takes for one column
FAULTY = -1


class Seen(NamedTuple):
    """The columns that a row's terms fall in: a flag for every column, and a list of those set."""

    flags: np.ndarray
    columns: np.ndarray
    counts: np.ndarray  # scratch memory for sorting the list


@allocating_helper
def nothing_seen(width: int) -> Seen:
    """Allocate a `Seen`. Only those pages of it are touched that a row needs."""
    columns = np.empty(width + 1, np.int64)
    return Seen(np.zeros(width, np.uint8), columns, np.empty(1 << WIDEST_DIGIT, np.int64))


@helper
def is_outside(column: int, width: int) -> bool:
    """Tell, in one comparison, whether a column is negative or too large."""
    return uint64(column) >= uint64(width)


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
def see_columns(left: CsrIn, row: int, right: CsrIn, seen: Seen) -> int:
    """Note the columns of a row's terms, in no order. Return their number, or `FAULTY`."""
    flags, columns, _ = seen
    count = 0
    for left_entry in range(*entries_of(left, row)):
        if count == right.n_columns:
            break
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
def forget_columns(seen: Seen, count: int) -> None:
    """Clear the flags. The list stays."""
    for place in range(count):
        store(seen.flags, load(seen.columns, place), 0)


@helper
def sort_columns(seen: Seen, count: int) -> None:
    """Put the list in ascending order. The flags must still be set."""
    flags, columns, counts = seen
    width = len(flags)
    if count <= MOST_INSERTED:
        insertion_sort(columns, 0, count, 0)
    elif count * COLUMNS_PER_SORTED >= width or width > 1 << 32:  # an item holds 32 bits of a key
        place = 0
        for column in range(width):
            store(columns, place, column)
            place += load(flags, column)
    else:
        for place in range(count):
            store(columns, place, make_item(load(columns, place), 0))
        start = sort_items(columns, 0, count, bit_length(width - 1), counts)
        for place in range(count):
            store(columns, place, key_of(load(columns, start + place)))
