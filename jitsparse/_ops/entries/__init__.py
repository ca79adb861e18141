"""Filtering the entries of a matrix, merging those of two, and looking some up.

coordinates.py builds a matrix from entries in any order.
"""

import torch
from torch import Tensor

from jitsparse._ops.entries import cpu, portable
from jitsparse._ops.reductions import row_indices
from jitsparse._ops.structure.rearranging import (
    Arrays,
    as_result,
    contiguous_csr,
    fake_same_rows,
    gradient_of_values,
)
from jitsparse._runtime.arguments import as_position
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.operators import Call, operator


@operator(fake=fake_same_rows, gradients={"values": gradient_of_values}, capturable=False)
def filter_entries(
    indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int, mask: Tensor
) -> Arrays:
    """Return the matrix of the entries at which `mask` is true."""
    matrix = contiguous_csr(indptr, indices, values, n_columns)
    if mask.shape != indices.shape:
        raise ValueError(
            f"mask must be a vector with one element for each of the {len(indices)} entries, like "
            f"A.values > 0; got shape {tuple(mask.shape)}"
        )
    backend = choose_backend(values.device, cpu, portable)
    return as_result(backend.filter_entries(matrix, mask.contiguous()), matrix)


def _merge_backward(call: Call, grad: Tensor) -> Tensor:
    """Look up the gradient of the sum at the entries of each operand."""
    nnz = call.indices.shape[0] + call.other_indices.shape[0]
    _, sum_indices, sum_indptr = call.again(values=torch.zeros(nnz, device=grad.device))
    gradients = []
    for indptr, indices in (call.indptr, call.indices), (call.other_indptr, call.other_indices):
        rows = row_indices(indptr, indices)
        gradient, _ = look_up(sum_indptr, sum_indices, grad, call.n_columns, rows, indices)
        gradients.append(gradient)
    return torch.cat(gradients)


@operator(fake=fake_same_rows, gradients={"values": _merge_backward}, capturable=False)
def merge_entries(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    n_columns: int,
    other_indptr: Tensor,
    other_indices: Tensor,
) -> Arrays:
    """Return the sum of two matrices of one shape, whose `values` stand end to end."""
    if len(indptr) != len(other_indptr):
        raise ValueError(f"cannot add {len(indptr) - 1} rows to {len(other_indptr) - 1}")
    first = contiguous_csr(indptr, indices, values[: len(indices)], n_columns)
    second = contiguous_csr(other_indptr, other_indices, values[len(indices) :], n_columns)
    backend = choose_backend(values.device, cpu, portable)
    return as_result(backend.merge(first, second, values.contiguous()), first)


def _fake_elements(call: Call) -> tuple[Tensor, Tensor]:
    size = call.rows.shape[0]
    return call.values.new_empty(size), call.values.new_empty(size, dtype=torch.bool)


@operator(fake=_fake_elements, gradients={"values": gradient_of_values}, capturable=False)
def look_up(
    indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int, rows: Tensor, columns: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the element at each row and column, and whether it is stored."""
    matrix = contiguous_csr(indptr, indices, values, n_columns)
    if rows.shape != columns.shape:
        raise IndexError(
            f"A[rows, columns] picks single elements, but got {len(rows)} rows and {len(columns)} "
            "columns; for a submatrix, write A[rows][:, columns]"
        )
    rows = _checked_positions(rows, matrix.shape[0], "row", values.device)
    columns = _checked_positions(columns, n_columns, "column", values.device)
    return choose_backend(values.device, cpu, portable).look_up(matrix, rows, columns)


def _checked_positions(positions: Tensor, size: int, axis: str, device: torch.device) -> Tensor:
    """Return int64 rows or columns on a device. Negative ones stay so."""
    positions = positions.to(device, torch.int64).contiguous()
    if len(positions):
        for extreme in torch.aminmax(positions):
            as_position(int(extreme), size, axis)
    return positions
