"""The sums on a GPU, in torch's own operations. None of them waits."""

import torch
from torch import Tensor

from jitsparse._ops.structure import Csr
from jitsparse._runtime.interop import as_signed


def sum_rows(matrix: Csr, dtype: torch.dtype) -> Tensor:
    rows = torch.repeat_interleave(matrix.indptr.diff(), output_size=matrix.nnz)
    return _add_at(rows, matrix.values.to(dtype), matrix.shape[0])


def sum_columns(matrix: Csr, dtype: torch.dtype) -> Tensor:
    return _add_at(matrix.indices, matrix.values.to(dtype), matrix.n_columns)


def repeat(indptr: Tensor, indices: Tensor, per_row: Tensor) -> Tensor:
    repeated = as_signed(per_row).repeat_interleave(indptr.diff(), output_size=len(indices))
    return repeated.view(per_row.dtype)


def _add_at(places: Tensor, values: Tensor, size: int) -> Tensor:
    return values.new_zeros(size).index_add_(0, places, values)
