"""`matmul`: a sparse matrix times a dense one, with gradients of any order."""

from typing import Any

import torch
from torch import Tensor

from jitsparse._ops.matmul import cpu, cuda
from jitsparse._ops.matmul.pattern import Pattern, split
from jitsparse._runtime.arguments import TypeAndRuntimeError, ValueAndRuntimeError
from jitsparse._runtime.cuda import on_gpu
from jitsparse._runtime.interop import as_tensor, uncompiled

_AUTOCAST = (torch.float16, torch.bfloat16, torch.float32)


@uncompiled
def matmul(sparse: Any, dense: Any) -> Tensor:
    """Multiply a sparse matrix by a dense matrix or vector.

    Gradients flow to `dense` and to the stored values of a sparse tensor. The same input and
    thread count give the same bits.

    Parameters
    ----------
    sparse : CSRMatrix, sparse Tensor or SciPy matrix
        Of shape ``(n, k)``. Columns may be unsorted or repeated.
    dense : Tensor or array
        Of shape ``(k, m)`` or ``(k,)``, with the floating type of `sparse`. 16-bit floats are
        summed in float32, and `torch.autocast` applies as it does to `torch.mm`.

    Returns
    -------
    Tensor
        Of shape ``(n, m)`` or ``(n,)``.

    Examples
    --------
    >>> A = torch.tensor([[1.0, 0, 2], [0, 3, 0]]).to_sparse()
    >>> js.matmul(A, torch.tensor([1.0, 2, 3]))
    tensor([7., 6.])
    """
    dense = as_tensor(dense, "dense")
    pattern, values, transposed = split(sparse)
    if dense.ndim not in (1, 2) or len(dense) != sparse.shape[1]:
        raise ValueAndRuntimeError(
            f"cannot multiply sparse of shape {tuple(sparse.shape)} by dense of shape "
            f"{tuple(dense.shape)}: dense must be a matrix or vector with {sparse.shape[1]} rows"
        )
    if values.device != dense.device:
        raise ValueAndRuntimeError(
            f"sparse is on {values.device} but dense is on {dense.device}; move one of them"
        )
    kind = "cuda" if on_gpu(dense.device) else "cpu"
    if torch.is_autocast_enabled(kind):
        lower = torch.get_autocast_dtype(kind)
        values, dense = (x.to(lower) if x.dtype in _AUTOCAST else x for x in (values, dense))
    if values.dtype != dense.dtype or dense.dtype not in (*_AUTOCAST, torch.float64):
        raise TypeAndRuntimeError(
            f"sparse has dtype {values.dtype} and dense has {dense.dtype}, but they need one "
            "floating type; as_csr and the loader convert with dtype="
        )
    if dense.ndim == 1:
        return _Product.apply(pattern, transposed, values, dense[:, None])[:, 0]
    return _Product.apply(pattern, transposed, values, dense)


class _Product(torch.autograd.Function):
    """`A @ dense` or `A.T @ dense`. With `_Sampled`, it is closed under differentiation."""

    @staticmethod
    def forward(
        ctx: Any, pattern: Pattern, transposed: bool, values: Tensor, dense: Tensor
    ) -> Tensor:
        ctx.pattern, ctx.transposed = pattern, transposed
        ctx.save_for_backward(values, dense if ctx.needs_input_grad[2] else None)
        backend = cuda if dense.is_cuda else cpu
        return (backend.transposed_product if transposed else backend.product)(
            pattern, values, dense
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (values, dense) = grads, ctx.saved_tensors
        for_values = for_dense = None
        if ctx.needs_input_grad[2]:
            left, right = (dense, grad) if ctx.transposed else (grad, dense)
            for_values = _Sampled.apply(ctx.pattern, left, right)
        if ctx.needs_input_grad[3]:
            for_dense = _Product.apply(ctx.pattern, not ctx.transposed, values, grad)
        return None, None, for_values, for_dense


class _Sampled(torch.autograd.Function):
    """The elements of `left @ right.T` at a pattern's entries."""

    @staticmethod
    def forward(ctx: Any, pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(left, right)
        return (cuda if left.is_cuda else cpu).sampled_product(pattern, left, right)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (left, right) = grads, ctx.saved_tensors
        _, needs_left, needs_right = ctx.needs_input_grad
        return (
            None,
            _Product.apply(ctx.pattern, False, grad, right) if needs_left else None,
            _Product.apply(ctx.pattern, True, grad, left) if needs_right else None,
        )
