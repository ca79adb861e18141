"""Losses against a sparse target, which is never made dense.

Each takes a dense prediction of shape ``(rows, columns)``, and as its target a `CSRMatrix`, a
sparse tensor or a SciPy matrix of that shape. `reduction` is ``"mean"``, ``"sum"`` or ``"rows"``:
a sum for each row. Under `torch.autocast` the result is float32, as for torch's losses.
"""

from typing import Literal

import torch
from torch import Tensor

from jitsparse._csr import CSRMatrix, arrays_of, as_csr, is_sparse
from jitsparse._csr.convert import SparseMatrix
from jitsparse._ops.losses import losses_by_row
from jitsparse._ops.structure import Csr, shape_of
from jitsparse._runtime.arguments import TypeAndRuntimeError, ValueAndRuntimeError
from jitsparse._runtime.dtypes import SUMMED_IN, check_dtype
from jitsparse._runtime.hints import Array
from jitsparse._runtime.interop import as_operand
from jitsparse._runtime.tracing import guard_or_false

__all__ = [
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "mse_loss",
    "negative_binomial_nll_loss",
    "poisson_nll_loss",
]

_Reduction = Literal["mean", "sum", "rows"]


def cross_entropy(input: Array, target: SparseMatrix, *, reduction: _Reduction = "mean") -> Tensor:
    """`torch.nn.functional.cross_entropy` with a weight for each class. The mean is over rows.

    Examples
    --------
    >>> js.losses.cross_entropy(torch.zeros(1, 4), js.as_csr([[0, 1, 0, 1]]))
    tensor(2.7726)
    """
    return _loss("Categorical", target, reduction, input=input)


def binary_cross_entropy_with_logits(
    input: Array, target: SparseMatrix, *, reduction: _Reduction = "mean"
) -> Tensor:
    """`torch.nn.functional.binary_cross_entropy_with_logits`.

    Examples
    --------
    >>> js.losses.binary_cross_entropy_with_logits(torch.zeros(1, 3), js.as_csr([[0, 1, 0]]))
    tensor(0.6931)
    """
    return _loss("Bernoulli", target, reduction, input=input)


def mse_loss(input: Array, target: SparseMatrix, *, reduction: _Reduction = "mean") -> Tensor:
    """`torch.nn.functional.mse_loss`.

    Examples
    --------
    >>> js.losses.mse_loss(torch.ones(2, 2), js.as_csr([[0, 1], [4, 0]]), reduction="rows")
    tensor([ 1., 10.])
    """
    return _loss("SquaredError", target, reduction, input=input)


def poisson_nll_loss(
    input: Array, target: SparseMatrix, *, reduction: _Reduction = "mean"
) -> Tensor:
    """`torch.nn.functional.poisson_nll_loss`: `input` is the log of the rate.

    Like torch's, it leaves out ``log(target!)``, which has no gradient.

    Examples
    --------
    >>> js.losses.poisson_nll_loss(torch.zeros(1, 2), js.as_csr([[0, 3]]))
    tensor(1.)
    """
    return _loss("Poisson", target, reduction, input=input)


def negative_binomial_nll_loss(
    log_mean: Array,
    target: SparseMatrix,
    log_theta: Array,
    *,
    zero_logits: Array | None = None,
    reduction: _Reduction = "mean",
) -> Tensor:
    """The full negative log-likelihood of counts with a variance of ``mean + mean**2 / theta``.

    Parameters
    ----------
    log_mean : Tensor
    target : CSRMatrix or sparse matrix
        The counts. They need not be whole.
    log_theta : Tensor
        The log of the inverse dispersion, of shape ``(columns,)`` or like `log_mean`.
    zero_logits : Tensor, optional
        The logits of an extra chance of zero, in either of those shapes.
    reduction : {"mean", "sum", "rows"}

    Examples
    --------
    >>> counts, zeros = js.as_csr([[0, 2]]), torch.zeros(1, 2)
    >>> js.losses.negative_binomial_nll_loss(zeros, counts, zeros[0], reduction="sum")
    tensor(2.7726)
    """
    operands = {"log_mean": log_mean, "log_theta": log_theta}
    if zero_logits is None:
        return _loss("NegativeBinomial", target, reduction, **operands)
    return _loss("ZeroInflated", target, reduction, **operands, zero_logits=zero_logits)


def _loss(
    name: str, target: SparseMatrix, reduction: _Reduction, **named_operands: Array
) -> Tensor:
    if reduction not in ("mean", "sum", "rows"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'rows'; got {reduction!r}")
    arrays = _target_arrays(target)
    operands: list[Tensor] = []
    for operand_name, operand in named_operands.items():
        is_first = not operands
        operands.append(_checked(operand, operand_name, arrays, may_be_row=not is_first))
    dtype = operands[0].dtype
    for operand in operands[1:]:
        dtype = torch.promote_types(dtype, operand.dtype)
    computed_in = torch.float64 if dtype is torch.float64 else torch.float32
    if arrays.values.dtype is not computed_in:
        arrays = arrays.with_values(arrays.values.to(computed_in))

    result = losses_by_row(name, arrays, *operands)
    if reduction == "sum":
        result = result.sum()
    elif reduction == "mean":  # of the rows for a cross-entropy, and otherwise of all elements
        result = result.mean() if name == "Categorical" else result.mean() / arrays.n_columns
    if dtype is computed_in or torch.is_autocast_enabled(result.device.type):
        return result
    return result.to(dtype)


def _target_arrays(target: SparseMatrix) -> Csr:
    if not is_sparse(target):
        raise TypeError(
            f"target must be sparse; got a dense {type(target).__name__}. Use torch's own loss, "
            "or as_csr(target)"
        )
    return arrays_of(target if isinstance(target, CSRMatrix) else as_csr(target))


def _checked(operand: Array, name: str, target: Csr, *, may_be_row: bool) -> Tensor:
    """Return an operand as a matrix that has the target's shape, or one row of that."""
    if type(operand) is not Tensor and is_sparse(operand):
        raise TypeError(
            f"{name} must be dense, and only the target sparse. Swap them if they are in the wrong "
            "order, or else convert it with to_dense()"
        )
    tensor = as_operand(operand, name)
    if tensor.dtype not in SUMMED_IN:
        check_dtype(tensor.dtype, f"the dtype of {name}")
        raise TypeAndRuntimeError(f"{name} must hold floats; got {tensor.dtype}")
    if tensor.device != target.values.device:
        raise ValueAndRuntimeError(
            f"{name} is on {tensor.device} but target is on {target.values.device}; move one"
        )
    n_rows, width = shape_of(target)
    matrix = tensor.unsqueeze(0) if may_be_row and tensor.ndim == 1 else tensor
    if matrix.ndim == 2 and not guard_or_false(matrix.shape[1] != width):
        is_row = may_be_row and guard_or_false(matrix.shape[0] == 1)
        if is_row or not guard_or_false(matrix.shape[0] != n_rows):
            return matrix
    shapes = f"{(n_rows, width)}, or ({width},)" if may_be_row else (n_rows, width)
    raise ValueAndRuntimeError(
        f"{name} must have the target's shape, {shapes}; got {tuple(tensor.shape)}"
    )
