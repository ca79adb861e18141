"""The Numba kernels of a sparse product's pattern, values and gradients.

Each sum is added up by one thread, in the order of the entries, so no result depends on the number
of threads. `work` is like an `indptr`, and shares out the rows.
"""

import numpy as np

from jitsparse._ops.sparse_product.rows import (
    COLUMNS_PER_SORTED,
    FAULTY,
    add_terms,
    entries_of,
    flag_columns,
    forget_columns,
    has_many_terms,
    nothing_seen,
    see_and_add_terms,
    see_columns,
    sort_columns,
    take_columns,
    take_count,
)
from jitsparse._ops.structure import CsrIn
from jitsparse._ops.structure.checks import is_outside, is_sound_indptr
from jitsparse._ops.structure.gaps import Gapped
from jitsparse._runtime.cpu import In, Out, helper, kernel, parallel, part_rows
from jitsparse._runtime.simd import load, store


@kernel
def count_work(indptr: In, indices: In, right_indptr: In, right_nnz: int, work: Out) -> bool:
    """Write the running total of each row's terms, plus one a row. Check all that this reads."""
    if not (is_sound_indptr(indptr, len(indices)) and is_sound_indptr(right_indptr, right_nnz)):
        return False
    work[0] = 0
    n_inner = len(right_indptr) - 1
    for row in range(len(indptr) - 1):
        n_terms = 0
        for entry in range(load(indptr, row), load(indptr, row + 1)):
            inner = load(indices, entry)
            if is_outside(inner, n_inner):
                return False
            n_terms += load(right_indptr, inner + 1) - load(right_indptr, inner)
        work[row + 1] = work[row] + n_terms + 1
    return True


@parallel
def count_columns(
    part: int, parts: int, left: CsrIn, right: CsrIn, work: In, limit: int, lengths: Out
) -> bool:
    """Write the length of each row of the product. A part gives up once its own pass `limit`."""
    seen = nothing_seen(right.n_columns)
    total = 0
    for row in range(*part_rows(work, part, parts)):
        if has_many_terms(work, row, right.n_columns):
            count = take_count(seen.flags) if flag_columns(left, row, right, seen.flags) else FAULTY
        else:
            count = see_columns(left, row, right, seen)
            forget_columns(seen, count)
        if count == FAULTY:
            return False
        lengths[row] = count
        total += count
        if total > limit:
            break
    return True


@parallel
def list_columns(
    part: int, parts: int, left: CsrIn, right: CsrIn, work: In, indptr: In, indices: Out
) -> bool:
    """Write the columns of each row of the product, in ascending order."""
    seen = nothing_seen(right.n_columns)
    for row in range(*part_rows(work, part, parts)):
        if has_many_terms(work, row, right.n_columns):
            count = take_columns(seen) if flag_columns(left, row, right, seen.flags) else FAULTY
        else:
            count = see_columns(left, row, right, seen)
            forget_columns(seen, count)
            sort_columns(seen, count)
        if count != indptr[row + 1] - indptr[row]:
            return False
        for place in range(count):
            store(indices, indptr[row] + place, load(seen.columns, place))
    return True


@parallel
def list_and_sum(
    part: int, parts: int, left: CsrIn, right: CsrIn, work: In, scratch: Out, out: Gapped
) -> bool:
    """Write each row of the product. A part begins where it would if no terms shared a column."""
    indices, values, starts, stops = out
    sums = scratch[part]
    seen = nothing_seen(right.n_columns)
    first_row, stop_row = part_rows(work, part, parts)
    entry = work[first_row]
    for row in range(first_row, stop_row):
        count = see_and_add_terms(left, row, right, seen, sums)
        if count == FAULTY:
            return False
        if count * COLUMNS_PER_SORTED >= right.n_columns:
            take_columns(seen)
        else:
            forget_columns(seen, count)
            sort_columns(seen, count)
        starts[row] = entry
        for place in range(count):
            column = load(seen.columns, place)
            store(indices, entry + place, column)
            store(values, entry + place, load(sums, column))
            store(sums, column, 0.0)
        entry += count
        stops[row] = entry
    return True


@parallel
def sum_for_product(
    part: int,
    parts: int,
    left: CsrIn,
    right: CsrIn,
    product: CsrIn,
    work: In,
    scratch: Out,
    out: Out,
) -> bool:
    """Write the product's value at each of its entries. Terms that fall elsewhere are ignored."""
    sums = scratch[part]
    for row in range(*part_rows(work, part, parts)):
        if not (_clear_row(product, row, sums) and add_terms(left, row, right, sums)):
            return False
        for entry in range(*entries_of(product, row)):
            store(out, entry, load(sums, load(product.indices, entry)))
    return True


@parallel
def sum_for_left(
    part: int,
    parts: int,
    left: CsrIn,
    right: CsrIn,
    product: CsrIn,
    work: In,
    scratch: Out,
    out: Out,
) -> bool:
    """Write `product @ right.T` at each entry of the left matrix."""
    dense_row = scratch[part]
    for row in range(*part_rows(work, part, parts)):
        if not _spread_row(product, row, dense_row):
            return False
        for left_entry in range(*entries_of(left, row)):
            total = 0.0
            for entry in range(*entries_of(right, load(left.indices, left_entry))):
                column = load(right.indices, entry)
                if is_outside(column, right.n_columns):
                    return False
                total += load(dense_row, column) * load(right.values, entry)
            store(out, left_entry, total)
        _clear_row(product, row, dense_row)
    return True


@parallel
def sum_for_right(
    part: int,
    parts: int,
    left: CsrIn,
    right: CsrIn,
    product: CsrIn,
    work: In,
    scratch: Out,
    out: Out,
) -> bool:
    """Write `left.T @ product` at each entry of the right matrix. The parts share out its rows."""
    dense_row = scratch[part]
    first_inner, stop_inner = part_rows(right.indptr, part, parts)
    for entry in range(right.indptr[first_inner], right.indptr[stop_inner]):
        if is_outside(load(right.indices, entry), right.n_columns):
            return False
        store(out, entry, 0.0)

    for row in range(len(work) - 1):
        is_spread = False
        for left_entry in range(*entries_of(left, row)):
            inner = load(left.indices, left_entry)
            if not first_inner <= inner < stop_inner:
                continue
            if not is_spread and not _spread_row(product, row, dense_row):
                return False
            is_spread = True
            factor = load(left.values, left_entry)
            for entry in range(*entries_of(right, inner)):
                term = factor * load(dense_row, load(right.indices, entry))
                store(out, entry, load(out, entry) + term)
        if is_spread:
            _clear_row(product, row, dense_row)
    return True


@helper
def _spread_row(matrix: CsrIn, row: int, dense_row: np.ndarray) -> bool:
    """Write a row's entries into a dense vector. Tell whether all were within it."""
    for entry in range(*entries_of(matrix, row)):
        column = load(matrix.indices, entry)
        if is_outside(column, matrix.n_columns):
            return False
        store(dense_row, column, load(matrix.values, entry))
    return True


@helper
def _clear_row(matrix: CsrIn, row: int, dense_row: np.ndarray) -> bool:
    """Write zeros where `_spread_row` writes the entries."""
    for entry in range(*entries_of(matrix, row)):
        column = load(matrix.indices, entry)
        if is_outside(column, matrix.n_columns):
            return False
        store(dense_row, column, 0.0)
    return True
