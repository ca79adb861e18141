"""`matmul` and `sampled_matmul`."""

from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from torch import Tensor

from jitsparse._csr.convert import AnyMatrix, SparseMatrix, as_csr
from jitsparse._csr.matrix import CSRMatrix, arrays_of, wrap_trusted
from jitsparse._csr.operands import canonical_arrays, foreign_arrays, is_sparse, split
from jitsparse._csr.sparse_products import sparse_product
from jitsparse._ops.matmul import (
    Operand,
    match_operands,
    multiply,
    multiply_and_reduce,
    sample_product,
)
from jitsparse._ops.matmul.row_sparse import pick_densely, pick_rows, sample_rows
from jitsparse._runtime.arguments import ValueAndRuntimeError
from jitsparse._runtime.hints import Array, SciPyMatrix
from jitsparse._runtime.interop import as_operand
from jitsparse._runtime.tracing import guard_or_false, uncompiled

Reduce = Literal["sum", "mean", "amax", "amin"]


@overload
def matmul(
    sparse: SparseMatrix, dense: CSRMatrix | SciPyMatrix, *, reduce: Literal["sum"] = "sum"
) -> CSRMatrix: ...
@overload
def matmul(sparse: SparseMatrix, dense: Array, *, reduce: Reduce = "sum") -> Tensor: ...
def matmul(sparse: SparseMatrix, dense: Any, *, reduce: Reduce = "sum") -> CSRMatrix | Tensor:
    """Multiply a sparse matrix by a dense vector, matrix or batch, or by another sparse matrix.

    Gradients flow to a dense operand, and to the stored values of a `CSRMatrix` or a sparse tensor.
    The same input and thread count give the same bits.

    Parameters
    ----------
    sparse : CSRMatrix, sparse Tensor or SciPy matrix
        Of shape ``(n, k)``. Columns may be unsorted or repeated.
    dense : Tensor, array or sparse matrix
        Of shape ``(k,)`` or ``(..., k, m)``, with the floating type of `sparse`. 16-bit floats are
        summed in float32, and `torch.autocast` applies as it does to `torch.mm`.
    reduce : {"sum", "mean", "amax", "amin"}
        How the terms of a row's stored entries are combined, as in `torch.sparse.mm`. An empty row
        gives zeros. Two sparse matrices take only "sum".

    Returns
    -------
    Tensor or CSRMatrix
        Of shape ``(n,)`` or ``(..., n, m)``. It is a `CSRMatrix` if both operands are sparse.

    Examples
    --------
    >>> A = torch.tensor([[1.0, 0, 2], [0, 3, 0]]).to_sparse()
    >>> js.matmul(A, torch.tensor([1.0, 2, 3]))
    tensor([7., 6.])
    >>> js.matmul(A, A.t()).to_dense().tolist()
    [[5.0, 0.0], [0.0, 9.0]]
    """
    if is_sparse(dense):
        if reduce != "sum":
            raise ValueAndRuntimeError(f"two sparse matrices need reduce='sum'; got {reduce!r}")
        return wrap_trusted(sparse_product(as_sparse_operand(sparse), as_sparse_operand(dense)))
    dense = as_operand(dense, "dense")
    if reduce == "sum" and isinstance(sparse, CSRMatrix):
        return sparse._product(dense, transposed=False)
    if reduce == "sum":
        return apply_product(multiply, sparse, dense)

    def product(operand: Operand, dense: Tensor) -> Tensor:
        return multiply_and_reduce(canonical_arrays(operand), dense, reduce)

    return apply_product(product, sparse, dense)


def sampled_matmul(
    pattern: AnyMatrix,
    left: Array,
    right: Array,
    *,
    sparse_grad: bool = False,
    bias: Array | None = None,
) -> CSRMatrix:
    """Compute ``left @ right.T + bias`` only where a sparse matrix has entries.

    Gradients flow to `left`, `right` and `bias`. Types are treated as in `matmul`.

    Parameters
    ----------
    pattern : CSRMatrix or matrix
        Of shape ``(n, k)``. Only the places of its entries matter, stored zeros included.
    left, right : Tensor or array
        Of shapes ``(n, m)`` and ``(k, m)``.
    sparse_grad : bool
        Give `right` and `bias` gradients of only the rows that `pattern` touches, as
        `SparseEmbeddingBag` does. Each must then be a parameter itself, not computed from one.
    bias : Tensor or array, optional
        One number for each column, of shape ``(k,)``.

    Returns
    -------
    CSRMatrix
        With the structure of ``as_csr(pattern)``.

    Examples
    --------
    >>> users, items = torch.tensor([[1.0], [2]]), torch.tensor([[10.0], [20], [30]])
    >>> js.sampled_matmul(js.as_csr([[1, 0, 1], [0, 1, 0]]), users, items).values
    tensor([10., 30., 40.])
    """
    if not isinstance(pattern, CSRMatrix):
        pattern = as_csr(pattern.detach() if isinstance(pattern, Tensor) else pattern)
    left, right = as_operand(left, "left"), as_operand(right, "right")
    compute = sample_rows if sparse_grad else sample_product
    arrays = arrays_of(pattern)
    scores = compute(arrays, left, right)
    if bias is not None:
        bias = as_bias(bias, arrays.n_columns, right)
        pick = pick_rows if sparse_grad else pick_densely
        scores = scores + pick(bias, arrays.indices).to(scores.dtype)
    return pattern.with_values(scores)


def as_bias(bias: Array, n_columns: int, right: Tensor | CSRMatrix) -> Tensor:
    """Return a bias as a tensor, or raise unless it fits a product's columns and right operand."""
    bias = as_operand(bias, "bias")
    if bias.ndim != 1 or guard_or_false(bias.shape[0] != n_columns):
        raise ValueAndRuntimeError(
            f"bias must have one number for each of the {n_columns} columns; got shape "
            f"{tuple(bias.shape)}"
        )
    example = torch.empty(0, dtype=right.dtype, device=right.device)
    match_operands(example, bias[:0], names=("right", "bias"))
    return bias


def as_sparse_operand(sparse: object) -> CSRMatrix:
    """Do `as_csr` of any library's sparse matrix, in a way that Dynamo can step over."""
    if isinstance(sparse, CSRMatrix):
        return sparse
    _check_sparse(sparse)
    return wrap_trusted(foreign_arrays(sparse))


#: A function like `multiply`.
Product = Callable[[Operand, Tensor], Tensor]


def apply_product(product: Product, sparse: object, dense: Tensor) -> Tensor:
    """Call a product with the arrays of any library's sparse matrix."""
    if isinstance(sparse, CSRMatrix):
        return product(Operand(arrays_of(sparse)), dense)
    return _apply_to_foreign(product, sparse, dense)


@uncompiled  # Dynamo can follow neither a sparse tensor nor the arrays that view it
def _apply_to_foreign(product: Product, sparse: object, dense: Tensor) -> Tensor:
    _check_sparse(sparse)
    return product(split(sparse), dense)


def _check_sparse(sparse: object) -> None:
    if not is_sparse(sparse):
        raise TypeError(
            f"sparse must be a CSRMatrix, a sparse tensor or a SciPy matrix; got a dense "
            f"{type(sparse).__name__}"
        )
