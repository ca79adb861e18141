"""A sparse operand, split into where its entries lie and their values."""

import contextlib
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from jitsparse._csr import CSRMatrix, as_csr, is_sparse
from jitsparse._csr.convert import as_index, as_values, check_layout, compressed_arrays
from jitsparse._ops import structure
from jitsparse._runtime.arguments import ValueAndRuntimeError
from jitsparse._runtime.interop import index_dtype


@dataclass
class Pattern:
    """CSR structure. Unlike a `CSRMatrix`, its rows may be unsorted and repeat columns."""

    indptr: Tensor
    indices: Tensor
    shape: tuple[int, int]
    matrix: CSRMatrix | None = None  # its owner, which was validated and outlives this call
    cache: dict[str, Any] = field(default_factory=dict)

    def explain(self) -> NoReturn:
        """Raise the error for a fault that a kernel met."""
        if self.matrix is not None:
            self.matrix._explain()
        structure.explain(self.indptr, self.indices, self.shape, trusted=False)

    def transposed(self) -> tuple["Pattern", Tensor]:
        """Return the transposed structure, and for each of its entries the entry here.

        Values are not kept, so a product never uses stale ones.
        """
        if "transposed" not in self.cache:
            structure.check_indptr(self.indptr, self.shape[0], len(self.indices))
            structure.check_range(self.indices, self.shape[1])
            nnz, narrow = len(self.indices), index_dtype(len(self.indices), *self.shape)
            with torch.inference_mode(False):
                columns, order = self.indices.sort(stable=True)
                lengths = self.indptr.diff().to(narrow)
                rows = torch.repeat_interleave(lengths, output_size=nnz)[order].to(narrow)
                indptr = compress(columns, self.shape[1]).to(narrow)
                self.cache["transposed"] = Pattern(indptr, rows, self.shape[::-1]), order.to(narrow)
        return self.cache["transposed"]


def compress(rows: Tensor, n_rows: int) -> Tensor:
    """Return the `indptr` of ascending row numbers."""
    return torch.searchsorted(rows, torch.arange(n_rows + 1, dtype=rows.dtype, device=rows.device))


def split(sparse: Any) -> tuple[Pattern, Tensor, bool]:
    """Return an operand's structure, its values, and whether the structure is its transpose's."""
    if not is_sparse(sparse):
        raise TypeError(
            f"sparse must be a CSRMatrix, a sparse tensor or a SciPy matrix; got a dense "
            f"{type(sparse).__name__}"
        )
    if len(sparse.shape) != 2:
        raise ValueAndRuntimeError(f"sparse must be a matrix; got shape {tuple(sparse.shape)}")
    shape = int(sparse.shape[0]), int(sparse.shape[1])
    if isinstance(sparse, Tensor):
        check_layout(sparse)
        if sparse.layout is torch.sparse_coo:
            return *_split_coo(sparse, shape), False
        by_column = sparse.layout is torch.sparse_csc
    elif getattr(sparse, "format", None) in ("csr", "csc"):
        by_column = sparse.format == "csc"
    else:
        matrix = as_csr(sparse)
        indptr, indices, values = matrix._arrays
        return Pattern(indptr, indices, shape, matrix, matrix._derived), values, False
    indptr, indices, values = compressed_arrays(sparse)
    if getattr(values, "requires_grad", False):
        values = _as_given(sparse, values)
    stored = (shape[1], shape[0]) if by_column else shape
    pattern = Pattern(as_index(indptr, "indptr"), as_index(indices, "indices"), stored)
    return pattern, as_values(values, pattern.indices), by_column


def _as_given(sparse: Tensor, values: Tensor) -> Tensor:
    """Return the tensor that `sparse` was built from, so that gradients skip its constructor.

    That constructor's backward allocates rows × columns, and miscounts repeated columns.
    """
    node: Any = sparse.grad_fn
    watched = sparse.retains_grad or sparse._backward_hooks
    if type(node).__name__.startswith("SparseCompressedTensorBackward") and not watched:
        with contextlib.suppress(RuntimeError):  # freed or changed since: torch's backward says so
            return node._saved_values
    return values


def _split_coo(sparse: Tensor, shape: tuple[int, int]) -> tuple[Pattern, Tensor]:
    if sparse.requires_grad and not sparse.is_coalesced():  # torch differentiates no others
        for index, size, axis in zip(sparse._indices(), shape, ("row", "column"), strict=True):
            structure.check_range(index, size, axis)
        sparse = sparse.coalesce()
    rows, columns = sparse._indices().contiguous()
    values = sparse.values() if sparse.is_coalesced() else sparse._values()
    if (rows[1:] < rows[:-1]).any():
        rows, order = rows.sort(stable=True)
        columns, values = columns[order], values[order]
    structure.check_range(rows[:: max(len(rows) - 1, 1)], shape[0], "row")
    return Pattern(compress(rows, shape[0]), columns, shape), values
