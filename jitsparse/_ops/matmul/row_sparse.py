"""Products whose gradient holds only the rows of a weight that the columns of a matrix name."""

from typing import Any

import torch
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.columns import group_by_column
from jitsparse._ops.matmul import multiply, sample
from jitsparse._ops.matmul.operators import sampled_product
from jitsparse._ops.structure import Csr, coo_tensor
from jitsparse._ops.structure.checks import check_compressed
from jitsparse._runtime.cuda import check_sortable
from jitsparse._runtime.tracing import is_transformed, uncompiled


def multiply_rows(sparse: Csr, weight: Tensor, transposed: bool, trusted: bool) -> Tensor:
    """Return the product in the type of `weight`, which autocast would copy whole.

    Under `torch.func`, which has no sparse gradients, the gradient is dense.
    """
    if _is_trained(weight):
        return _multiply_rows(sparse, weight, transposed, trusted)
    return multiply(sparse, weight, transposed, trusted, autocast=False)


def sample_rows(pattern: Csr, left: Tensor, weight: Tensor) -> Tensor:
    """Return the elements of `left @ weight.T` at the entries of a `CSRMatrix`."""
    return (_sample_rows if _is_trained(weight) else sample)(pattern, left, weight)


def _is_trained(weight: Tensor) -> bool:
    return weight.requires_grad and torch.is_grad_enabled() and not is_transformed()


@uncompiled
def _multiply_rows(sparse: Csr, weight: Tensor, transposed: bool, trusted: bool) -> Tensor:
    if transposed:
        check_compressed(sparse.indptr, sparse.indices, sparse.shape, "row")
        check_sortable(sparse.indices)
        rows, order = sparse.indices.sort(stable=True)
        indptr = structure.rows_to_indptr(rows, sparse.n_columns)
        columns = structure.indptr_to_rows(sparse.indptr, sparse.nnz)[order]
        sparse = Csr(indptr, columns, sparse.values[order], sparse.shape[0])
    return _RowSparse.apply(*sparse, weight, trusted)


class _RowSparse(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        indptr: Tensor,
        indices: Tensor,
        values: Tensor,
        n_columns: int,
        weight: Tensor,
        trusted: bool,
    ) -> Tensor:
        ctx.shape, ctx.trusted = weight.shape, trusted
        ctx.save_for_backward(indptr, indices, values, weight if values.requires_grad else None)
        matrix = Csr(indptr, indices, values, n_columns)
        return multiply(matrix, weight, transposed=False, trusted=trusted, autocast=False)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (indptr, indices, values, weight) = grads, ctx.saved_tensors
        matrix, for_values = Csr(indptr, indices, values, ctx.shape[0]), None
        if ctx.needs_input_grad[2]:
            for_values = sampled_product(indptr, indices, ctx.shape[0], grad, weight, ctx.trusted)
        return None, None, for_values, None, _row_sparse_gradient(ctx, matrix, grad), None


@uncompiled
def _sample_rows(pattern: Csr, left: Tensor, weight: Tensor) -> Tensor:
    if not weight.is_leaf:
        raise ValueError(
            "sparse_grad needs right to be a parameter itself, since most of torch's operations "
            "cannot pass a sparse gradient back; got a tensor that was computed from one"
        )
    if torch.is_autocast_enabled(weight.device.type) and left.is_floating_point():
        left = left.to(weight.dtype)  # autocast would copy the whole weight
    return _SampledRowSparse.apply(pattern, left, weight)


class _SampledRowSparse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: Csr, left: Tensor, weight: Tensor) -> Tensor:
        ctx.shape = weight.shape
        ctx.save_for_backward(pattern.indptr, pattern.indices, left, weight)
        return sample(pattern, left, weight, autocast=False)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (indptr, indices, left, weight) = grads, ctx.saved_tensors
        matrix, for_left = Csr(indptr, indices, grad, len(weight)), None
        if ctx.needs_input_grad[1]:
            for_left = multiply(matrix, weight, transposed=False, trusted=True, autocast=False)
        return None, for_left, _row_sparse_gradient(ctx, matrix, left)


def _row_sparse_gradient(ctx: Any, matrix: Csr, dense: Tensor) -> Tensor:
    """Return `matrix.T @ dense` as a coalesced COO tensor of the rows that have any terms."""
    columns, transpose = group_by_column(matrix)
    rows = multiply(transpose, dense, transposed=False, trusted=True, autocast=False)
    # Autograd would take over a gradient that nobody else holds, forget that it is coalesced, and
    # fail to resize NumPy's memory when it adds the next one. This way it makes a copy.
    ctx.held = coo_tensor(columns.unsqueeze(0), rows, ctx.shape)
    return ctx.held
