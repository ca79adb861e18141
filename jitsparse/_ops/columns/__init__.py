"""The operators behind `A[:, columns]` and `A.T`, and the grouping behind row-sparse gradients."""

from collections.abc import Sequence

from torch import Tensor

from jitsparse._ops.columns import cpu, portable
from jitsparse._ops.columns.choice import LARGEST_TABLE, choice_of, pays_for_tables
from jitsparse._ops.structure import Csr, rearranging
from jitsparse._ops.structure.checks import recheck
from jitsparse._ops.structure.rearranging import Arrays
from jitsparse._runtime.arguments import check_shape
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.operators import dynamic_size, operator
from jitsparse._runtime.sorting import POSITION


@operator(
    fake=lambda a: rearranging.fake_arrays(a, a.indptr.shape[0] - 1, dynamic_size()),
    gradients={"values": rearranging.gradient_of_values},
    capturable=False,
)
def take_columns(
    indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int,
    columns: Tensor | None, span: Sequence[int],
) -> Arrays:  # fmt: skip
    """Return the matrix of the columns that numbers or a mask name, or else of `range(*span)`."""
    matrix = rearranging.contiguous_csr(indptr, indices, values, n_columns)
    backend, is_narrow = (
        choose_backend(values.device, cpu, portable),
        pays_for_tables(n_columns, len(indices)),
    )
    if backend is cpu and not is_narrow:
        matrix.verify()
    if columns is None and not (backend is cpu and is_narrow):
        return rearranging.as_result(portable.take_range(matrix, range(*span)), matrix)
    choice = choice_of(range(*span) if columns is None else columns, n_columns)
    if not is_narrow or choice.width > LARGEST_TABLE:
        backend = portable
    return rearranging.as_result(backend.take_columns(matrix, choice), matrix)


@operator(
    fake=lambda a: rearranging.fake_arrays(a, a.n_columns, a.indices.shape[0]),
    gradients={"values": rearranging.gradient_of_values},
)
def transpose(indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int) -> Arrays:
    check_shape(n_rows=n_columns)
    matrix = rearranging.contiguous_csr(indptr, indices, values, n_columns)
    return rearranging.as_result(
        choose_backend(values.device, cpu, portable).transpose(matrix), matrix
    )


def group_by_column(matrix: Csr) -> tuple[Tensor, Csr]:
    """Return the columns that have entries, and the transpose without its empty rows.

    Its cost depends on the entries alone. Rows may be unsorted, and gradients flow to the values.
    """
    recheck(matrix.indptr, matrix.indices, matrix.n_columns)
    packable = max(matrix.nnz, matrix.n_columns) <= POSITION
    backend = choose_backend(matrix.values.device, cpu, portable) if packable else portable
    arrays = matrix.indptr.contiguous(), matrix.indices.contiguous(), matrix.n_columns
    columns, indptr, rows, order = backend.group_entries(*arrays)
    return columns, Csr(indptr, rows, matrix.values.index_select(0, order), matrix.shape[0])
