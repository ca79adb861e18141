"""Padding rows in torch's own operations. None of them waits."""

import torch
from torch import Tensor

from jitsparse._ops.structure import Csr, expand
from jitsparse._ops.unique.portable import encoded
from jitsparse._runtime.cuda import check_sortable
from jitsparse._runtime.dtypes import as_signed, index_select


def pad(matrix: Csr, length: int, keys: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    indptr, indices, values, _ = matrix
    entries = indptr[:-1, None] + torch.arange(length, device=values.device)
    mask = entries < indptr[1:, None]
    if keys is not None:
        check_sortable(keys)
        order = encoded(keys).argsort(descending=True, stable=True)  # a GPU sorts -NaN first
        order = order[expand(indptr, matrix.nnz)[order].argsort(stable=True)]
        indices, values = indices[order], index_select(values, order)
    entries = entries.where(mask, matrix.nnz)  # where a zero is about to be appended
    columns, padded = (
        torch.cat([array, array.new_zeros(1)])[entries] for array in (indices, as_signed(values))
    )
    return padded.view(values.dtype), columns.long(), mask
