"""What those of torch's functions that are no members of a `CSRMatrix` do to one."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.return_types import topk as TopK

from jitsparse._csr.elementwise import add_matrices
from jitsparse._ops.matmul import multiply_and_reduce
from jitsparse._ops.picking import pad_rows
from jitsparse._ops.structure import Csr, indptr_to_rows, lengths_to_indptr
from jitsparse._runtime.arguments import ValueAndRuntimeError, as_axis
from jitsparse._runtime.dtypes import at_least_float32

if TYPE_CHECKING:
    from jitsparse._csr.matrix import CSRMatrix


def linear(
    input: "CSRMatrix | Tensor", weight: "CSRMatrix | Tensor", bias: Tensor | None = None
) -> Tensor:
    """Return `input @ weight.T + bias`, where either the input or the weight is sparse."""
    if isinstance(input, Tensor):
        return add_bias(input @ weight.T, bias)
    if not isinstance(weight, Tensor):
        raise TypeError("linear takes a sparse input or a sparse weight, but not both")
    return add_bias(input._product(weight.t(), transposed=False), bias)


def add_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    """Add a bias in the type of `out`, which autocast may have lowered."""
    if bias is None:
        return out
    return out + (bias if bias.dtype is out.dtype else bias.to(out.dtype))


def dropout(
    input: "CSRMatrix", p: float = 0.5, training: bool = True, inplace: bool = False
) -> "CSRMatrix":
    """Turn random entries into stored zeros, and scale the others."""
    if not training:
        functional.dropout(torch.empty(0), p, training=False)  # which checks `p`
        return input
    if inplace:
        functional.dropout(input.values, p, inplace=True)
        return input
    matrix = input._loaded()
    return matrix.with_values(functional.dropout(matrix._arrays().values, p))


def relu(input: "CSRMatrix", inplace: bool = False) -> "CSRMatrix":
    if not inplace:
        return input.relu()
    input.values.relu_()
    return input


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
        magnitudes = precise.abs()
        if p >= 1:
            powers = magnitudes**p
        else:
            powers = magnitudes.with_values(_power(magnitudes._arrays().values, p))
        norms = _power(powers.sum(dim, keepdim=True), 1 / p)
    return (precise / norms.clamp(min=eps)).to(input.dtype)


def _power(base: Tensor, exponent: float) -> Tensor:
    """Return `base ** exponent`, with no gradient at zero, where a root has no finite slope."""
    is_zero = base == 0
    return base.masked_fill(is_zero, 1).pow(exponent).masked_fill(is_zero, 0)


def addmm(input: Tensor, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """Return `beta * input + alpha * (mat1 @ mat2)` as a dense tensor."""
    product = mat1 @ mat2
    if not isinstance(product, Tensor):
        product = product.to_dense()
    return alpha * product if beta == 0 else torch.add(beta * input, product, alpha=alpha)


def sparse_mm(sparse: "CSRMatrix", dense: Any, reduce: str = "sum") -> Any:
    """Do `torch.sparse.mm`."""
    if reduce == "sum":
        return sparse @ dense
    return multiply_and_reduce(sparse._arrays(), dense, reduce)


def var(
    input: "CSRMatrix",
    dim: int | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    axis: int | None = None,
) -> Tensor:
    if isinstance(dim, bool):  # torch.var(A, False)
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    return input.var(dim, correction=correction, keepdim=keepdim, axis=axis)


def topk(
    input: "CSRMatrix", k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> TopK:
    """Do `torch.topk`, in which the zeros that are not stored compete too."""
    if as_axis(dim, 2) == 0:
        values, indices = topk(input.T, k, 1, largest)
        return TopK((values.T, indices.T))
    if not 0 <= k <= input.shape[1]:
        raise ValueAndRuntimeError(f"k must be from 0 to {input.shape[1]}; got {k}")
    arrays = input._arrays()
    candidates = add_matrices(arrays, _leading_zeros(arrays, k))
    keys = candidates.values.detach()
    if not largest:
        keys = (-keys).where(keys == keys, -math.inf) if keys.is_floating_point() else ~keys
    values, indices, _ = pad_rows(*candidates, k, keys)
    return TopK((values, indices))


def _leading_zeros(matrix: Csr, k: int) -> Csr:
    """Return zeros in so many of each row's first columns that `k` are not among its entries."""
    indptr = lengths_to_indptr((matrix.indptr.diff().long() + k).clamp(max=matrix.n_columns))
    nnz = int(indptr[-1])
    columns = torch.arange(nnz, device=indptr.device) - indptr[indptr_to_rows(indptr, nnz)]
    return Csr(indptr, columns, matrix.values.new_zeros(nnz), matrix.n_columns)


#: By torch's name.
FUNCTIONS: dict[str, Callable] = {
    "linear": linear,
    "dropout": dropout,
    "relu": relu,
    "normalize": normalize,
    "addmm": addmm,
    "_sparse_addmm": addmm,
    "_sparse_mm": sparse_mm,
    "var": var,
    "topk": topk,
}
