"""What `linear`, `dropout` and `normalize` of `torch.nn.functional` do to a `CSRMatrix`."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from jitsparse._ops.matmul import match_operands
from jitsparse._ops.rows.operators import to_dense
from jitsparse._runtime.dtypes import at_least_float32

if TYPE_CHECKING:
    from jitsparse._csr.matrix import CSRMatrix

#: By device and bytes of an element, the elements for each entry up to which dense products win.
DENSE_UP_TO = {("cpu", 4): 3, ("cpu", 8): 3, ("cuda", 2): 64, ("cuda", 4): 16}
LEAST_DENSE_WIDTH = 32  # outputs, to pay for spreading the entries


def linear(
    input: "CSRMatrix | Tensor", weight: "CSRMatrix | Tensor", bias: Tensor | None = None
) -> Tensor:
    """Return `input @ weight.T + bias`, where either the input or the weight is sparse."""
    if isinstance(input, Tensor):
        return add_bias(input @ weight.T, bias)
    if not isinstance(weight, Tensor):
        raise TypeError("linear takes a sparse input or a sparse weight, but not both")
    if input._has_arrays and not torch.compiler.is_compiling():
        indptr, indices, values, n_columns = input._arrays()
        values, weight = match_operands(values, weight)
        if _is_faster_densely(input.shape, values, weight):
            dense = to_dense(indptr, indices, values, n_columns)
            return functional.linear(dense, weight, None if bias is None else bias.to(weight.dtype))
    return add_bias(input._product(weight.t(), transposed=False), bias)


def add_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    """Add a bias in the type of `out`, which autocast may have lowered."""
    if bias is None:
        return out
    return out + (bias if bias.dtype is out.dtype else bias.to(out.dtype))


def _is_faster_densely(shape: tuple[int, int], values: Tensor, weight: Tensor) -> bool:
    elements_per_entry = DENSE_UP_TO.get((values.device.type, values.itemsize), 0)
    is_nearly_dense = shape[0] * shape[1] < values.numel() * elements_per_entry
    return is_nearly_dense and weight.shape[0] >= LEAST_DENSE_WIDTH


def dropout(
    input: "CSRMatrix", p: float = 0.5, training: bool = True, inplace: bool = False
) -> "CSRMatrix":
    """Turn random entries into stored zeros, and scale the others. `input` is never changed."""
    if not training:
        functional.dropout(torch.empty(0), p, training=False)  # which checks `p`
        return input
    matrix = input._loaded()
    return matrix.with_values(functional.dropout(matrix._arrays().values, p))


def normalize(
    input: "CSRMatrix", p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None
) -> "CSRMatrix":
    """Divide each row, or each column, by its norm."""
    if out is not None:
        raise TypeError("normalize of a CSRMatrix takes no out")
    if not input.is_floating_point():
        raise TypeError(f"normalize needs floats, but got {input.dtype}; write A.float()")
    if not p > 0:
        raise ValueError(f"normalize of a CSRMatrix needs p > 0; got {p}")
    precise = input.to(at_least_float32(input.dtype))  # 16 bits could not hold the powers
    if p == math.inf:
        norms = precise.abs().amax(dim, keepdim=True)
    else:
        sums = (precise.abs() ** p).sum(dim, keepdim=True)
        is_zero = sums == 0  # where a root has no finite slope
        norms = sums.masked_fill(is_zero, 1).pow(1 / p).masked_fill(is_zero, 0)
    return (precise / norms.clamp(min=eps)).to(input.dtype)


#: By torch's name.
FUNCTIONS: dict[str, Callable] = {"linear": linear, "dropout": dropout, "normalize": normalize}
