"""`A @ B` of two sparse matrices, either of which may come a block of rows at a time."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from jitsparse._csr import indexing
from jitsparse._csr.base import MatrixBase
from jitsparse._csr.elementwise import add_matrices
from jitsparse._ops.columns import group_by_column
from jitsparse._ops.rows.stacking import concatenate
from jitsparse._ops.sparse_product import limits, match_factors, multiply_sparse
from jitsparse._ops.structure import Csr
from jitsparse._runtime.arguments import ValueAndRuntimeError
from jitsparse._runtime.dtypes import at_least_float32
from jitsparse._runtime.tracing import guard_or_false

WINDOW = 1 << 14  # rows of a lazy right operand, among which the order of reading may change


def check_shapes(left: Sequence[int], right: Sequence[int]) -> None:
    """Raise unless matrices of two shapes can be multiplied."""
    if guard_or_false(left[1] != right[0]):
        raise ValueAndRuntimeError(
            f"cannot multiply a matrix of shape {tuple(left)} by one of shape {tuple(right)}: the "
            f"second must have {left[1]} rows"
        )


def sparse_product(left: MatrixBase, right: MatrixBase) -> Csr:
    """Return `left @ right`."""
    check_shapes(left.shape, right.shape)
    if left._has_arrays or torch.compiler.is_compiling():
        return right._premultiplied(left._arrays())
    pieces = []
    n_entries = 0
    for block in left._blocks():
        piece = right._premultiplied(block)
        n_entries += piece.nnz
        _check_room(n_entries, left.device)
        pieces.append(piece)
    return concatenate(pieces, 0)


def sum_over_blocks(left: Csr, read_blocks: Callable[[Tensor], Iterable[Csr]]) -> Csr:
    """Return `left @ right`, as the sum of the products of some blocks of `right`.

    `read_blocks` yields the rows of `right` that it is asked for. Two partial sums are added once
    they are of like size, so an entry is copied only a few times.
    """
    needed_rows, left_columns = _in_reading_order(left)
    partial_sums: list[Csr] = []
    start = 0
    for block in read_blocks(needed_rows):
        stop = start + block.shape[0]
        factors = indexing.transposed(indexing.select_rows(left_columns, slice(start, stop)))
        start = stop
        factors, block = match_factors(factors, block)
        dtype = factors.values.dtype
        precise = at_least_float32(dtype)  # so that blocks add up precisely
        factors = factors.with_values(factors.values.to(precise))
        block = block.with_values(block.values.to(precise))
        partial_sums.append(multiply_sparse(factors, block, autocast=False))
        _check_room(sum(partial_sum.nnz for partial_sum in partial_sums), block.values.device)
        while len(partial_sums) > 1 and partial_sums[-2].nnz <= 2 * partial_sums[-1].nnz:
            partial_sums[-2:] = [add_matrices(partial_sums[-2], partial_sums[-1])]

    total = partial_sums.pop()  # even a matrix of no rows has a block
    while partial_sums:
        total = add_matrices(partial_sums.pop(), total)
    return total.with_values(total.values.to(dtype))


def _in_reading_order(left: Csr) -> tuple[Tensor, Csr]:
    """Return the rows of the right operand that `left` needs, and its column for each, as a row.

    Within each `WINDOW`, they are sorted by the first row of `left` that needs them. A block of
    them then adds to few rows of the product, and a file is still read nearly in order.
    """
    columns, transpose = group_by_column(left)
    first_rows = transpose.indices[transpose.indptr[:-1]]
    windows = torch.arange(len(columns), device=columns.device) // WINDOW
    order = (windows * left.shape[0] + first_rows).argsort(stable=True)
    return columns[order], indexing.select_rows(transpose, order)


def _check_room(n_entries: int, device: torch.device) -> None:
    """Raise before the pieces of a product, and the copy that joins them, fill the memory."""
    limits.check_entries(n_entries, limits.most_entries(device) // 3)
