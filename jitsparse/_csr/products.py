"""`matmul` and `sampled_matmul`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from jitsparse._csr.convert import as_csr, is_sparse
from jitsparse._csr.matrix import CSRMatrix, arrays_of
from jitsparse._csr.operands import split
from jitsparse._ops.matmul import multiply, sample
from jitsparse._runtime.interop import as_operand, uncompiled


def matmul(sparse: Any, dense: Any) -> Tensor:
    """Multiply a sparse matrix by a dense vector, matrix or batch of matrices.

    Gradients flow to `dense` and to the stored values of a `CSRMatrix` or a sparse tensor. The same
    input and thread count give the same bits.

    Parameters
    ----------
    sparse : CSRMatrix, sparse Tensor or SciPy matrix
        Of shape ``(n, k)``. Columns may be unsorted or repeated.
    dense : Tensor or array
        Of shape ``(k,)`` or ``(..., k, m)``, with the floating type of `sparse`. 16-bit floats are
        summed in float32, and `torch.autocast` applies as it does to `torch.mm`.

    Returns
    -------
    Tensor
        Of shape ``(n,)`` or ``(..., n, m)``.

    Examples
    --------
    >>> A = torch.tensor([[1.0, 0, 2], [0, 3, 0]]).to_sparse()
    >>> js.matmul(A, torch.tensor([1.0, 2, 3]))
    tensor([7., 6.])
    """
    return apply_product(multiply, sparse, as_operand(dense, "dense"))


def sampled_matmul(pattern: Any, left: Any, right: Any) -> CSRMatrix:
    """Compute ``left @ right.T`` only where a sparse matrix has entries.

    Gradients flow to `left` and `right`. Types are treated as in `matmul`.

    Parameters
    ----------
    pattern : CSRMatrix or matrix
        Of shape ``(n, k)``. Only the places of its entries matter, stored zeros included.
    left, right : Tensor or array
        Of shapes ``(n, m)`` and ``(k, m)``.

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
    return pattern.with_values(sample(arrays_of(pattern), left, right))


def apply_product(product: Callable[..., Tensor], sparse: Any, dense: Tensor) -> Tensor:
    """Call a function like `multiply` with the arrays of any sparse matrix."""
    if isinstance(sparse, CSRMatrix):
        return product(arrays_of(sparse), dense, False, True)
    return _apply_to_foreign(product, sparse, dense)


@uncompiled  # Dynamo can follow neither a sparse tensor nor the arrays that view it
def _apply_to_foreign(product: Callable[..., Tensor], sparse: Any, dense: Tensor) -> Tensor:
    if not is_sparse(sparse):
        raise TypeError(
            f"sparse must be a CSRMatrix, a sparse tensor or a SciPy matrix; got a dense "
            f"{type(sparse).__name__}"
        )
    arrays, transposed, trusted = split(sparse)
    return product(arrays, dense, transposed, trusted)
