"""Putting matrices one above another or side by side. Autograd follows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jitsparse._ops.rows.operators import take_rows
from jitsparse._ops.structure import Csr, rearranging, shape_of
from jitsparse._runtime.arguments import ValueAndRuntimeError, check_shape
from jitsparse._runtime.dtypes import as_signed, common_dtype, index_dtype, view_as
from jitsparse._runtime.tracing import guard_or_false


def join_values(arrays: Sequence[Tensor]) -> Tensor:
    """Concatenate arrays in their common type."""
    dtype = arrays[0].dtype
    if any(array.dtype is not dtype for array in arrays):
        dtype = common_dtype([array.dtype for array in arrays])
    joined = torch.cat([as_signed(array.to(dtype)) for array in arrays])
    return view_as(joined, dtype)


def concatenate(matrices: Sequence[Csr], dim: int) -> Csr:
    """Join matrices along a dimension, as `torch.cat` does."""
    shapes = [shape_of(matrix) for matrix in matrices]
    if any(shape[1 - dim] != shapes[0][1 - dim] for shape in shapes):
        raise ValueAndRuntimeError(
            f"matrices that are joined along dimension {dim} must agree in the other; got {shapes}"
        )
    if dim == 0 or len(matrices) == 1:
        return _stack(matrices, [0] * len(matrices), shapes[0][1])

    first_columns = [0]
    for matrix in matrices:
        first_columns.append(first_columns[-1] + matrix.n_columns)
    width = first_columns.pop()
    tall = _stack(matrices, first_columns, width)
    # Interleave their rows, and then read each run of one row from every matrix as one row.
    count, n_rows = len(matrices), shapes[0][0]
    rows = torch.arange(count * n_rows, device="cpu").view(count, n_rows).T.flatten()
    indptr, indices, values, _ = rearranging.apply(take_rows, tall, rows)
    return Csr(indptr[::count].contiguous(), indices, values, width)


def _stack(matrices: Sequence[Csr], first_columns: Sequence[int], width: int) -> Csr:
    """Put matrices one above another, each shifted to the right to begin at its first column."""
    dtype = torch.int64
    if not torch.compiler.is_compiling():
        n_rows = sum(matrix.shape[0] for matrix in matrices)
        check_shape(n_rows, width)
        dtype = index_dtype(sum(matrix.nnz for matrix in matrices), n_rows, width)

    indptrs = [matrices[0].indptr[:1].to(dtype)]
    indices = []
    nnz = 0
    for matrix, first_column in zip(matrices, first_columns, strict=True):
        indptrs.append(matrix.indptr[1:].to(dtype) + nnz)
        columns = matrix.indices.to(dtype)
        indices.append(columns if guard_or_false(first_column == 0) else columns + first_column)
        nnz += matrix.indices.shape[0]
    values = join_values([matrix.values for matrix in matrices])
    return Csr(torch.cat(indptrs), torch.cat(indices), values, width)
