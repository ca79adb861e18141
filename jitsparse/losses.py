"""Losses against a sparse target, which is never made dense.

Each takes a dense prediction of shape ``(rows, columns)``, and as its target a `CSRMatrix`, a
sparse tensor or a SciPy matrix of that shape. `reduction` is ``"mean"``, ``"sum"`` or ``"rows"``:
a sum for each row. Under `torch.autocast` the result is float32, as for torch's losses.

The prediction may be a `CSRMatrix` too, as from `sampled_matmul`. Then only its stored places
count, and ``"mean"`` is over them. The target is zero where it stores nothing.
"""

from typing import Literal

import torch
from torch import Tensor

from jitsparse._csr import CSRMatrix, arrays_of, as_csr, is_sparse
from jitsparse._csr.convert import SparseMatrix
from jitsparse._ops.losses import at_entries, losses_by_row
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
_Scores = Array | CSRMatrix


def cross_entropy(
    input: _Scores, target: SparseMatrix, *, reduction: _Reduction = "mean"
) -> Tensor:
    """`torch.nn.functional.cross_entropy` with a weight for each class. The mean is over rows.

    If `input` is a `CSRMatrix`, the softmax is over each row's stored scores, and a label outside
    them raises `ValueError`.

    Examples
    --------
    >>> js.losses.cross_entropy(torch.zeros(1, 4), js.as_csr([[0, 1, 0, 1]]))
    tensor(2.7726)
    """
    return _loss("Categorical", target, reduction, input=input)


def binary_cross_entropy_with_logits(
    input: _Scores,
    target: SparseMatrix,
    *,
    reduction: _Reduction = "mean",
    pos_weight: Array | None = None,
) -> Tensor:
    """`torch.nn.functional.binary_cross_entropy_with_logits`.

    `pos_weight` weighs the positive labels. It broadcasts to the target's shape, and usually has
    one number for each column.

    Examples
    --------
    >>> js.losses.binary_cross_entropy_with_logits(torch.zeros(1, 3), js.as_csr([[0, 1, 0]]))
    tensor(0.6931)
    """
    if pos_weight is None:
        return _loss("Bernoulli", target, reduction, input=input)
    matrix = _as_target(target)
    weights = torch.atleast_2d(as_operand(pos_weight, "pos_weight"))
    if weights.shape[-1] == 1:
        weights = weights.expand(*weights.shape[:-1], matrix.shape[1])
    weights = weights if weights.is_floating_point() else weights.float()
    return _loss("WeightedBernoulli", matrix, reduction, input=input, pos_weight=weights)


def mse_loss(input: _Scores, target: SparseMatrix, *, reduction: _Reduction = "mean") -> Tensor:
    """`torch.nn.functional.mse_loss`.

    Examples
    --------
    >>> js.losses.mse_loss(torch.ones(2, 2), js.as_csr([[0, 1], [4, 0]]), reduction="rows")
    tensor([ 1., 10.])
    """
    return _loss("SquaredError", target, reduction, input=input)


def poisson_nll_loss(
    input: _Scores, target: SparseMatrix, *, reduction: _Reduction = "mean"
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
    log_mean: _Scores,
    target: SparseMatrix,
    log_theta: _Scores,
    *,
    zero_logits: _Scores | None = None,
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
    name: str, target: SparseMatrix, reduction: _Reduction, **named_operands: _Scores
) -> Tensor:
    if reduction not in ("mean", "sum", "rows"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'rows'; got {reduction!r}")
    arrays = arrays_of(_as_target(target))
    (first_name, first), *others = named_operands.items()
    if isinstance(first, CSRMatrix):
        scores = _checked_scores(first, first_name, arrays)
        operands = [scores.values]
        operands += [_at_scores(operand, label, scores, arrays) for label, operand in others]
    else:
        scores = None
        operands = [_checked(first, first_name, arrays, may_be_row=False)]
        operands += [_checked(operand, label, arrays, may_be_row=True) for label, operand in others]
    dtype = operands[0].dtype
    for operand in [] if name == "WeightedBernoulli" else operands[1:]:  # as in torch
        dtype = torch.promote_types(dtype, operand.dtype)
    computed_in = torch.float64 if dtype is torch.float64 else torch.float32
    if arrays.values.dtype is not computed_in:
        arrays = arrays.with_values(arrays.values.to(computed_in))

    if scores is None:
        result = _reduced(losses_by_row(name, arrays, *operands), reduction)
        if reduction == "mean" and name != "Categorical":  # whose mean is over the rows
            result = result / arrays.n_columns
    elif name == "Categorical":
        result = _reduced(at_entries.cross_entropy_by_row(scores, arrays), reduction)
    else:
        result = _reduced(at_entries.losses_by_entry(name, scores, arrays, operands[1:]), reduction)
        if reduction == "rows":
            result = at_entries.row_sums(scores, result)
    if dtype is computed_in or torch.is_autocast_enabled(result.device.type):
        return result
    return result.to(dtype)


def _reduced(losses: Tensor, reduction: _Reduction) -> Tensor:
    if reduction == "rows":
        return losses
    return losses.sum() if reduction == "sum" else losses.mean()


def _as_target(target: SparseMatrix) -> CSRMatrix:
    if not is_sparse(target):
        raise TypeError(
            f"target must be sparse; got a dense {type(target).__name__}. Swap the arguments if "
            "they are in the wrong order, or else use torch's own loss, or as_csr(target)"
        )
    return target if isinstance(target, CSRMatrix) else as_csr(target)


def _checked_scores(matrix: CSRMatrix, name: str, target: Csr) -> Csr:
    """Return the arrays of a sparse operand, or raise unless it fits the target."""
    arrays = arrays_of(matrix)
    _check_type_and_device(arrays.values, name, target)
    shape, expected = shape_of(arrays), shape_of(target)
    if guard_or_false(shape[0] != expected[0]) or guard_or_false(shape[1] != expected[1]):
        raise ValueAndRuntimeError(f"{name} must have the target's shape, {expected}; got {shape}")
    return arrays


def _at_scores(operand: _Scores, name: str, scores: Csr, target: Csr) -> Tensor:
    """Return a further operand at the places of sparse scores."""
    if isinstance(operand, CSRMatrix):
        return at_entries.values_at(_checked_scores(operand, name, target), scores)
    return at_entries.dense_values_at(_checked(operand, name, target, may_be_row=True), scores)


def _check_type_and_device(tensor: Tensor, name: str, target: Csr) -> None:
    if tensor.dtype not in SUMMED_IN:
        check_dtype(tensor.dtype, f"the dtype of {name}")
        raise TypeAndRuntimeError(f"{name} must hold floats; got {tensor.dtype}")
    if tensor.device != target.values.device:
        raise ValueAndRuntimeError(
            f"{name} is on {tensor.device} but target is on {target.values.device}; move one"
        )


def _checked(operand: _Scores, name: str, target: Csr, *, may_be_row: bool) -> Tensor:
    """Return a dense operand as a matrix that has the target's shape, or one row of that."""
    if type(operand) is not Tensor and is_sparse(operand):
        raise TypeError(
            f"{name} must be dense here; convert it with to_dense(). For a loss at some places "
            "only, make the prediction a CSRMatrix with as_csr"
        )
    tensor = as_operand(operand, name)
    _check_type_and_device(tensor, name, target)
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
