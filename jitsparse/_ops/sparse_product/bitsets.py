"""The pattern of a product whose right matrix has well-filled rows, as in `X.T @ X` of counts.

Each of those rows becomes a *bitset*, with one bit for each column. A row of the product then has
the union of some bitsets, which takes one operation for 64 columns instead of one for each term.
"""

import numpy as np

from jitsparse._ops.sparse_product.rows import entries_of
from jitsparse._ops.structure import Csr, CsrIn
from jitsparse._ops.structure.checks import is_outside
from jitsparse._runtime.arguments import ceil_div
from jitsparse._runtime.cpu import In, Out, helper, parallel, part_rows
from jitsparse._runtime.simd import bit_count, load, store, trailing_zeros

WORD_BITS = 64
FEWEST_USES = 2  # of the right matrix's average entry, which pay for making the bitsets


def pays(left: Csr, right: Csr, n_terms: int) -> bool:
    """Tell whether bitsets are no larger than the right matrix, and quicker than the terms."""
    n_words = ceil_div(right.n_columns, WORD_BITS)
    n_right_rows, n_right_entries = right.shape[0], right.nnz
    words_visited = n_words * (left.nnz + left.indptr.numel())
    are_small = n_words * n_right_rows <= n_right_entries
    return are_small and n_terms >= max(words_visited, FEWEST_USES * n_right_entries)


def of_rows(parts: int, matrix: Csr) -> np.ndarray:
    """Return the bitset of each row of a matrix whose `indptr` has been checked."""
    shape = matrix.shape[0], ceil_div(matrix.n_columns, WORD_BITS)
    bitsets = np.zeros(shape, np.int64)
    if not _set_bits(parts, matrix, bitsets):
        matrix.raise_invalid()
    return bitsets


@parallel
def _set_bits(part: int, parts: int, matrix: CsrIn, bitsets: Out) -> bool:
    """Set the bit of each entry. Tell whether all columns were within the matrix."""
    for row in range(*part_rows(matrix.indptr, part, parts)):
        for entry in range(*entries_of(matrix, row)):
            column = load(matrix.indices, entry)
            if is_outside(column, matrix.n_columns):
                return False
            bitsets[row, column // WORD_BITS] |= 1 << (column % WORD_BITS)
    return True


@helper
def _unite(left: CsrIn, row: int, bitsets: np.ndarray, union: np.ndarray) -> None:
    """Write into `union` the columns of one row of the product."""
    n_words = len(union)
    for word in range(n_words):
        store(union, word, 0)
    for entry in range(*entries_of(left, row)):
        start = load(left.indices, entry) * n_words
        for word in range(n_words):
            store(union, word, load(union, word) | load(bitsets, start + word))


@parallel
def count_columns(
    part: int, parts: int, left: CsrIn, bitsets: In, work: In, limit: int, lengths: Out
) -> None:
    """Write the length of each row of the product. A part gives up once its own pass `limit`."""
    union = np.empty(bitsets.shape[1], np.int64)
    total = 0
    for row in range(*part_rows(work, part, parts)):
        _unite(left, row, bitsets, union)
        count = 0
        for bits in union:
            count += bit_count(bits)
        lengths[row] = count
        total += count
        if total > limit:
            break


@parallel
def list_columns(
    part: int, parts: int, left: CsrIn, bitsets: In, work: In, indptr: In, indices: Out
) -> bool:
    """Write the columns of each row of the product, in ascending order."""
    union = np.empty(bitsets.shape[1], np.int64)
    for row in range(*part_rows(work, part, parts)):
        _unite(left, row, bitsets, union)
        entry = indptr[row]
        for word, bits in enumerate(union):
            if entry + bit_count(bits) > indptr[row + 1]:  # the left matrix changed meanwhile
                return False
            while bits:
                store(indices, entry, word * WORD_BITS + trailing_zeros(bits))
                entry += 1
                bits &= bits - 1
    return True
