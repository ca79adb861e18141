"""`A @ weight` with a gradient that holds only the rows of `weight` that A's columns name."""

from typing import Any

import torch
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.columns import group_by_column
from jitsparse._ops.matmul import multiply
from jitsparse._ops.matmul.operators import sampled_product
from jitsparse._ops.structure import Csr
from jitsparse._runtime.cuda import check_sortable
from jitsparse._runtime.interop import uncompiled
from jitsparse._runtime.operators import is_transformed


def multiply_rows(sparse: Csr, weight: Tensor, transposed: bool, trusted: bool) -> Tensor:
    """Return the product. Under `torch.func`, which has no sparse gradients, its own is dense."""
    if not (weight.requires_grad and torch.is_grad_enabled()) or is_transformed():
        return multiply(sparse, weight, transposed, trusted)
    return _multiply_rows(sparse, weight, transposed, trusted)


@uncompiled
def _multiply_rows(sparse: Csr, weight: Tensor, transposed: bool, trusted: bool) -> Tensor:
    if transposed:
        structure.check_compressed(sparse.indptr, sparse.indices, sparse.shape, "row")
        check_sortable(sparse.indices)
        rows, order = sparse.indices.sort(stable=True)
        indptr = structure.compress(rows, sparse.n_columns)
        columns = structure.expand(sparse.indptr, sparse.nnz)[order]
        sparse = Csr(indptr, columns, sparse.values[order], sparse.shape[0])
    return _RowSparse.apply(*sparse, weight, trusted)


class _RowSparse(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int,
        weight: Tensor, trusted: bool,
    ) -> Tensor:  # fmt: skip
        ctx.shape, ctx.trusted = weight.shape, trusted
        ctx.save_for_backward(indptr, indices, values, weight if values.requires_grad else None)
        return multiply(Csr(indptr, indices, values, n_columns), weight, False, trusted)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (indptr, indices, values, weight), n_columns = (
            grads,
            ctx.saved_tensors,
            ctx.shape[0],
        )
        for_values = None
        if ctx.needs_input_grad[2]:
            for_values = sampled_product(indptr, indices, n_columns, grad, weight, ctx.trusted)
        columns, transpose = group_by_column(Csr(indptr, indices, values, n_columns))
        with torch.autocast(grad.device.type, enabled=False):
            rows = multiply(transpose, grad, False, True)
        for_weight = torch.sparse_coo_tensor(
            columns[None],
            rows,
            ctx.shape,
            device=grad.device,
            is_coalesced=True,
            check_invariants=False,
        )
        # Autograd would take over a gradient that nobody else holds, forget that it is coalesced,
        # and fail to resize NumPy's memory when it adds the next one. This way it makes a copy.
        ctx.held = for_weight
        return None, None, for_values, None, for_weight, None
