"""The operators behind `A[:, columns]` and `A.T`, and the grouping behind row-sparse gradients."""

from collections.abc import Sequence

from torch import Tensor

from jitsparse._ops.columns import cpu, portable, transposing
from jitsparse._ops.columns.choice import LARGEST_TABLE, choice_of, pays_for_tables
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import recheck
from jitsparse._ops.structure.rearranging import (
    Arrays,
    as_result,
    contiguous_csr,
    fake_arrays,
    fake_same_rows,
    gradient_of_values,
)
from jitsparse._runtime.arguments import check_shape
from jitsparse._runtime.backends import NUMBA, backend_of, choose_backend
from jitsparse._runtime.operators import Call, operator


@operator(fake=fake_same_rows, gradients={"values": gradient_of_values}, capturable=False)
def take_columns(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    n_columns: int,
    columns: Tensor | None,
    span: Sequence[int],
) -> Arrays:
    """Return the matrix of the columns that numbers or a mask name, or else of `range(*span)`.

    Numba looks each column up in a table. Where that would be too long, the portable code searches.
    """
    matrix = contiguous_csr(indptr, indices, values, n_columns)
    has_numba = backend_of(values.device) is NUMBA
    by_table = has_numba and pays_for_tables(n_columns, matrix.nnz)
    if has_numba and not by_table:
        matrix.verify()  # no kernel will do that
    if columns is None and not by_table:
        return as_result(portable.take_range(matrix, range(*span)), matrix)
    choice = choice_of(range(*span) if columns is None else columns, n_columns)
    backend = cpu if by_table and choice.width <= LARGEST_TABLE else portable
    return as_result(backend.take_columns(matrix, choice), matrix)


def _fake_transpose(call: Call) -> Arrays:
    return fake_arrays(call, call.n_columns, call.indices.shape[0])


@operator(fake=_fake_transpose, gradients={"values": gradient_of_values})
def transpose(indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int) -> Arrays:
    """Return the transpose of a matrix."""
    check_shape(n_rows=n_columns)
    matrix = contiguous_csr(indptr, indices, values, n_columns)
    backend = choose_backend(values.device, transposing, portable)
    return as_result(backend.transpose(matrix), matrix)


def transposed_structure(
    indptr: Tensor, indices: Tensor, n_columns: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `indptr` and indices of a transpose, and the number of each of its entries here.

    Rows may be unsorted.
    """
    backend = choose_backend(indices.device, transposing, portable)
    return backend.transposed_structure(indptr, indices, n_columns)


def group_by_column(matrix: Csr) -> tuple[Tensor, Csr]:
    """Return the columns that have entries, and the transpose without its empty rows.

    Its cost depends on the entries alone. Rows may be unsorted, and gradients flow to the values.
    """
    indptr, indices, values, n_columns = matrix
    recheck(indptr, indices, n_columns)
    backend = choose_backend(values.device, transposing, portable)
    columns, (column_indptr, rows, order) = backend.group_entries(indptr, indices, n_columns)
    return columns, Csr(column_indptr, rows, values.index_select(0, order), indptr.numel() - 1)
