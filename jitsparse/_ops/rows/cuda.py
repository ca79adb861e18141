"""Launches of the kernels that copy rows. The host sizes the batch, so none of them waits."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import CSRMatrix
from jitsparse._ops.rows.cpu import ADVICE
from jitsparse._runtime import cuda, memory
from jitsparse._runtime.interop import to_torch

kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"))


def to_coo(matrix: CSRMatrix, spans: np.ndarray, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _to_sparse(matrix, spans, dtype, torch.int64, index_rows=2)[1:]


def to_csr(
    matrix: CSRMatrix, spans: np.ndarray, dtype: torch.dtype, index: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    uploaded, indices, values = _to_sparse(matrix, spans, dtype, index, index_rows=1)
    return uploaded[1].to(index), indices[0], values


def _to_sparse(
    matrix: CSRMatrix, spans: np.ndarray, dtype: torch.dtype, index: torch.dtype, index_rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    device, count, nnz = matrix.device, spans.shape[1] - 1, int(spans[1, -1])
    uploaded = cuda.upload(to_torch(spans), device)
    indices = memory.empty_on(device, (index_rows, nnz), index)
    values = memory.empty_on(device, (nnz,), dtype)
    source = matrix._indices, matrix._values, uploaded, count, nnz
    kernels.launch("copy_rows", nnz, *source, index_rows, indices, values)
    return uploaded, indices, values


def to_dense(matrix: CSRMatrix, spans: np.ndarray, dtype: torch.dtype) -> Tensor:
    device, count, nnz = matrix.device, spans.shape[1] - 1, int(spans[1, -1])
    source = matrix._indices, matrix._values, cuda.upload(to_torch(spans), device), count, nnz
    out = memory.empty_on(device, (count, matrix.shape[1]), dtype, ADVICE).zero_()
    kernels.launch("spread_rows", nnz, *source, matrix.shape[1], out)
    return out
