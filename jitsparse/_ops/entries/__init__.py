"""Filtering the entries of a matrix, merging those of two, and looking some up."""

import torch
from torch import Tensor

from jitsparse._ops import rearranging
from jitsparse._ops.entries import cpu, portable
from jitsparse._ops.rearranging import Arrays
from jitsparse._ops.sums import row_indices
from jitsparse._runtime.arguments import as_position
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.operators import Call, dynamic_size, operator


def _same_rows(call: Call) -> Arrays:
    return rearranging.fake_arrays(call, call.indptr.shape[0] - 1, dynamic_size())


@operator(fake=_same_rows, gradients={"values": rearranging.move_back}, capturable=False)
def filter_entries(
    indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int, mask: Tensor
) -> Arrays:
    """Return the matrix of the entries at which `mask` is true."""
    matrix = rearranging.plain(indptr, indices, values, n_columns)
    if mask.shape != indices.shape:
        raise ValueError(
            f"mask must be a vector with one element for each of the {len(indices)} entries, like "
            f"A.values > 0; got shape {tuple(mask.shape)}"
        )
    backend = choose_backend(values.device, cpu, portable)
    return rearranging.as_arrays(backend.filter_entries(matrix, mask.contiguous()), matrix)


def _split_gradient(call: Call, grad: Tensor) -> Tensor:
    blank = torch.zeros(call.indices.shape[0] + call.other_indices.shape[0], device=grad.device)
    _, indices, indptr = call.again(values=blank)
    return torch.cat([
        look_up(indptr, indices, grad, call.n_columns, row_indices(*own), own[1])[0]
        for own in ((call.indptr, call.indices), (call.other_indptr, call.other_indices))
    ])  # fmt: skip


@operator(fake=_same_rows, gradients={"values": _split_gradient}, capturable=False)
def merge_entries(
    indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int,
    other_indptr: Tensor, other_indices: Tensor,
) -> Arrays:  # fmt: skip
    """Return the sum of two matrices of one shape, whose `values` stand end to end."""
    if len(indptr) != len(other_indptr):
        raise ValueError(f"cannot add {len(indptr) - 1} rows to {len(other_indptr) - 1}")
    first = rearranging.plain(indptr, indices, values[: len(indices)], n_columns)
    second = rearranging.plain(other_indptr, other_indices, values[len(indices) :], n_columns)
    backend = choose_backend(values.device, cpu, portable)
    return rearranging.as_arrays(backend.merge(first, second, values.contiguous()), first)


def _fake_elements(call: Call) -> tuple[Tensor, Tensor]:
    size = call.rows.shape[0]
    return call.values.new_empty(size), call.values.new_empty(size, dtype=torch.bool)


@operator(fake=_fake_elements, gradients={"values": rearranging.move_back}, capturable=False)
def look_up(
    indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int, rows: Tensor, columns: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the element at each row and column, and whether it is stored."""
    matrix = rearranging.plain(indptr, indices, values, n_columns)
    if rows.shape != columns.shape:
        raise IndexError(
            f"A[rows, columns] picks single elements, but got {len(rows)} rows and {len(columns)} "
            "columns; for a submatrix, write A[rows][:, columns]"
        )
    rows, columns = (own.to(values.device, torch.int64).contiguous() for own in (rows, columns))
    for own, size, axis in zip((rows, columns), matrix.shape, ("row", "column"), strict=True):
        for end in torch.aminmax(own) if len(own) else ():
            as_position(int(end), size, axis)
    return choose_backend(values.device, cpu, portable).look_up(matrix, rows, columns)
