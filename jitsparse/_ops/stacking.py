"""Putting matrices one above another or side by side. Autograd follows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jitsparse._ops.rows.operators import take_rows
from jitsparse._ops.structure import Csr, rearranging, shape_of
from jitsparse._runtime.arguments import ValueAndRuntimeError, check_shape
from jitsparse._runtime.dtypes import as_signed, common_dtype, index_dtype, view_as


def join_values(arrays: Sequence[Tensor]) -> Tensor:
    """Concatenate arrays in their common type."""
    dtype = arrays[0].dtype
    if any(array.dtype is not dtype for array in arrays):
        dtype = common_dtype([array.dtype for array in arrays])
    joined = torch.cat([as_signed(array.to(dtype)) for array in arrays])
    return view_as(joined, dtype)


def concatenate(matrices: Sequence[Csr], dim: int) -> Csr:
    shapes = [shape_of(matrix) for matrix in matrices]
    if any(shape[1 - dim] != shapes[0][1 - dim] for shape in shapes):
        raise ValueAndRuntimeError(
            f"matrices that are joined along dimension {dim} must agree in the other; got {shapes}"
        )
    n_rows, width = shapes[0][0], sum(shape[1] for shape in shapes) if dim else shapes[0][1]
    index = torch.int64
    if not torch.compiler.is_compiling():
        check_shape(n_rows, width)
        index = index_dtype(sum(m.nnz for m in matrices), sum(s[0] for s in shapes), width)
    indptrs, indices, entries, shift = [matrices[0].indptr[:1].to(index)], [], 0, 0
    for matrix in matrices:
        indptrs.append(matrix.indptr[1:].to(index) + entries)
        indices.append(matrix.indices.to(index) + shift if dim else matrix.indices.to(index))
        entries, shift = entries + matrix.indices.shape[0], shift + matrix.n_columns
    values = join_values([matrix.values for matrix in matrices])
    tall = Csr(torch.cat(indptrs), torch.cat(indices), values, width)
    if not dim:
        return tall
    count = len(matrices)  # interleave their rows, then read every `count` of those as one
    rows = torch.arange(count * n_rows, device="cpu").view(count, n_rows).T.flatten()
    indptr, columns, values, _ = rearranging.apply(take_rows, tall, rows)
    return Csr(indptr[::count].contiguous(), columns, values, width)
