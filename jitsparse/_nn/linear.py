"""`SparseLinear`."""

from typing import Any

import torch
from torch import Tensor, nn

from jitsparse._compat.column_major import AdoptsColumnMajorWeight
from jitsparse._csr import CSRMatrix, LazyMatrix, arrays_of, is_sparse, matmul
from jitsparse._nn.inputs import as_batch
from jitsparse._ops.matmul import match_operands
from jitsparse._ops.rows.operators import to_dense

#: By device and bytes of an element, the elements for each entry up to which dense products win.
DENSE_UP_TO = {("cpu", 4): 3, ("cpu", 8): 3, ("cuda", 2): 64, ("cuda", 4): 16}
LEAST_DENSE_WIDTH = 32  # outputs, to pay for spreading the entries


class SparseLinear(AdoptsColumnMajorWeight, nn.Linear):
    """A `torch.nn.Linear` that also takes sparse input, with the same parameters and results.

    Its gradient is dense. Where a batch touches few of the columns, use `SparseEmbeddingBag`.
    A `CSRMatrix` with so many entries that a dense product is faster is multiplied that way.

    Parameters
    ----------
    in_features, out_features, bias, device, dtype
        As for `torch.nn.Linear`.

    Examples
    --------
    >>> js.SparseLinear(1000, 8)(torch.eye(4, 1000).to_sparse()).shape
    torch.Size([4, 8])
    """

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a bare test)
            if is_sparse(input):
                weight = self.weight
                batch = as_batch(input, self, weight.shape[1])
                out = _linear(batch, weight, self.bias)
                return out if batch is input else out[0]
        return nn.functional.linear(input, self.weight, self.bias)


def _linear(batch: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_in_memory = isinstance(batch, CSRMatrix) and not isinstance(batch, LazyMatrix)
    if is_in_memory and not torch.compiler.is_compiling():
        indptr, indices, values, n_columns = arrays_of(batch)
        values, weight = match_operands(values, weight)
        if _is_faster_densely(batch.shape, values, weight):
            dense = to_dense(indptr, indices, values, n_columns)
            bias = bias if bias is None else bias.to(weight.dtype)
            return nn.functional.linear(dense, weight, bias)
    out = matmul(batch, weight.t())
    if bias is None:
        return out
    return out + (bias if bias.dtype is out.dtype else bias.to(out.dtype))


def _is_faster_densely(shape: tuple[int, int], values: Tensor, weight: Tensor) -> bool:
    elements_per_entry = DENSE_UP_TO.get((values.device.type, values.itemsize), 0)
    is_nearly_dense = shape[0] * shape[1] < values.numel() * elements_per_entry
    return is_nearly_dense and weight.shape[0] >= LEAST_DENSE_WIDTH
