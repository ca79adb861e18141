"""The launch of the row sums. It does not wait."""

from pathlib import Path

import torch
from torch import Tensor

from jitsparse._ops.reductions import portable
from jitsparse._ops.structure import Csr
from jitsparse._runtime import cuda

kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"), {})


def sum_rows(matrix: Csr, dtype: torch.dtype) -> Tensor:
    """Return the sum of each row, in `dtype`."""
    n_rows = matrix.shape[0]
    if n_rows == 1:  # torch's reduction uses the whole GPU
        return portable.sum_rows(matrix, dtype)
    out = matrix.values.new_empty(n_rows, dtype=dtype)
    kernels.launch(
        "add_up_rows",
        n_rows * cuda.WARP,
        indptr=matrix.indptr,
        values=matrix.values,
        n_rows=n_rows,
        nnz=matrix.nnz,
        out=out,
    )
    return out
