"""Products whose gradient holds only the rows of a weight that the columns of a matrix name."""

import torch
from torch import Tensor

from jitsparse._ops.columns import group_by_column, transposed_structure, transposing
from jitsparse._ops.matmul import Operand, cpu, multiply, sample_product
from jitsparse._ops.matmul.operators import sampled_product
from jitsparse._ops.matmul.pattern import Pattern
from jitsparse._ops.structure import Csr, coo_tensor
from jitsparse._ops.structure.checks import check_compressed
from jitsparse._runtime import memory
from jitsparse._runtime.interop import to_torch
from jitsparse._runtime.operators import Context, can_skip_operator
from jitsparse._runtime.tracing import is_transformed, uncompiled


def multiply_rows(sparse: Operand, weight: Tensor) -> Tensor:
    """Return the product in the type of `weight`, which autocast would copy whole.

    Under `torch.func`, which has no sparse gradients, the gradient is dense.
    """
    if _is_trained(weight):
        return _multiply_rows(sparse, weight)
    return multiply(sparse, weight, autocast=False)


def sample_rows(pattern: Csr, left: Tensor, weight: Tensor) -> Tensor:
    """Return the elements of `left @ weight.T` at the entries of a `CSRMatrix`."""
    if _is_trained(weight):
        return _sample_rows(pattern, left, weight)
    return sample_product(pattern, left, weight)


def pick_rows(bias: Tensor, indices: Tensor) -> Tensor:
    """Return `bias[indices]`."""
    return _pick_rows(bias, indices) if _is_trained(bias) else pick_densely(bias, indices)


def pick_densely(bias: Tensor, indices: Tensor) -> Tensor:
    """Do `pick_rows` with a dense gradient."""
    return bias.index_select(0, indices)


def _is_trained(weight: Tensor) -> bool:
    return weight.requires_grad and torch.is_grad_enabled() and not is_transformed()


@uncompiled
def _multiply_rows(sparse: Operand, weight: Tensor) -> Tensor:
    matrix, transposed, trusted = sparse
    if transposed:
        check_compressed(matrix.indptr, matrix.indices, matrix.shape, "row")
        indptr, indices, order = transposed_structure(
            matrix.indptr, matrix.indices, matrix.n_columns
        )
        matrix = Csr(indptr, indices, matrix.values[order], matrix.shape[0])
    return _RowSparse.apply(matrix, matrix.values, weight, trusted)


class _RowSparse(torch.autograd.Function):
    """The values come apart from their matrix, since autograd does not look into a tuple."""

    @staticmethod
    def forward(ctx: Context, matrix: Csr, values: Tensor, weight: Tensor, trusted: bool) -> Tensor:
        ctx.shape = weight.shape
        ctx.trusted = trusted
        needed_weight = weight if values.requires_grad else None
        ctx.save_for_backward(matrix.indptr, matrix.indices, values, needed_weight)
        return multiply(Operand(matrix, trusted=trusted), weight, autocast=False)

    @staticmethod
    @uncompiled
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        indptr, indices, values, weight = ctx.saved_tensors
        n_columns = ctx.shape[0]
        values_grad = None
        if ctx.needs_input_grad[1]:
            values_grad = sampled_product(indptr, indices, n_columns, grad, weight, ctx.trusted)
        weight_grad = _row_sparse_gradient(ctx, Csr(indptr, indices, values, n_columns), grad)
        return None, values_grad, weight_grad, None


def _check_is_a_parameter(tensor: Tensor, name: str) -> None:
    if not tensor.is_leaf:
        raise ValueError(
            f"sparse_grad needs {name} to be a parameter itself, since most of torch's operations "
            "cannot pass a sparse gradient back; got a tensor that was computed from one"
        )


@uncompiled
def _pick_rows(bias: Tensor, indices: Tensor) -> Tensor:
    _check_is_a_parameter(bias, "bias")
    return bias.gather(0, indices.long(), sparse_grad=True)


@uncompiled
def _sample_rows(pattern: Csr, left: Tensor, weight: Tensor) -> Tensor:
    _check_is_a_parameter(weight, "right")
    if torch.is_autocast_enabled(weight.device.type) and left.is_floating_point():
        left = left.to(weight.dtype)  # autocast would copy the whole weight
    return _SampledRowSparse.apply(pattern, left, weight)


class _SampledRowSparse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, pattern: Csr, left: Tensor, weight: Tensor) -> Tensor:
        ctx.shape = weight.shape
        ctx.save_for_backward(pattern.indptr, pattern.indices, left, weight)
        return sample_product(pattern, left, weight, autocast=False)

    @staticmethod
    @uncompiled
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        indptr, indices, left, weight = ctx.saved_tensors
        matrix = Csr(indptr, indices, grad, len(weight))
        left_grad = None
        if ctx.needs_input_grad[1]:
            left_grad = multiply(Operand(matrix), weight, autocast=False)
        return None, left_grad, _row_sparse_gradient(ctx, matrix, left)


def _row_sparse_gradient(ctx: Context, matrix: Csr, dense: Tensor) -> Tensor:
    """Return `matrix.T @ dense` as a coalesced COO tensor of the rows that have any terms."""
    most_bytes = matrix.nnz * dense.shape[1] * dense.itemsize
    if most_bytes <= memory.CACHED and can_skip_operator(matrix.values, dense):
        columns, rows = _scatter_into_rows(matrix, dense)
    else:
        distinct, transpose = group_by_column(matrix)
        columns = distinct.unsqueeze(0)
        rows = multiply(Operand(transpose), dense, autocast=False)
    # Autograd would take over a gradient that nobody else holds, forget that it is coalesced, and
    # fail to resize NumPy's memory when it adds the next one. This way it makes a copy.
    ctx.held = coo_tensor(columns, rows, ctx.shape)
    return ctx.held


def _scatter_into_rows(matrix: Csr, dense: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coordinates and the values of a gradient so small that sorting would not pay."""
    indptr, _, values, _ = matrix
    columns, ranks = transposing.rank_columns(indptr, matrix.indices, matrix.n_columns)
    compact = Pattern(indptr, ranks, (dense.shape[0], len(columns)), trusted=False)
    rows = cpu.transposed_product(compact, values, dense, by_column=False)
    return to_torch(columns[None]), rows
