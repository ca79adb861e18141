"""The sums in torch's own operations. None of them waits."""

import torch
from torch import Tensor

from jitsparse._ops.structure import Csr, expand
from jitsparse._runtime.dtypes import index_select


def sum_rows(matrix: Csr, dtype: torch.dtype) -> Tensor:
    values = matrix.values.to(dtype)
    if matrix.shape[0] == 1:  # on a GPU, additions to one place would take turns
        return values.sum(0, keepdim=True)
    return _add_at(expand(matrix.indptr, matrix.nnz), values, matrix.shape[0])


def sum_columns(matrix: Csr, dtype: torch.dtype) -> Tensor:
    return _add_at(matrix.indices, matrix.values.to(dtype), matrix.n_columns)


def repeat(indptr: Tensor, indices: Tensor, per_row: Tensor) -> Tensor:
    return index_select(per_row, expand(indptr, len(indices)))


def _add_at(places: Tensor, values: Tensor, size: int) -> Tensor:
    return values.new_zeros(size).index_add_(0, places, values)
