"""The public `CSRMatrix`, the ways to build one, and the functions that take one."""

from jitsparse._csr.convert import as_csr, is_sparse
from jitsparse._csr.deferred import DeferredMatrix
from jitsparse._csr.matrix import CSRMatrix, arrays_of, borrowed, trusted
from jitsparse._csr.products import apply_product, matmul, sampled_matmul
from jitsparse._csr.selection import select_rows

__all__ = [
    "CSRMatrix",
    "DeferredMatrix",
    "apply_product",
    "arrays_of",
    "as_csr",
    "borrowed",
    "is_sparse",
    "matmul",
    "sampled_matmul",
    "select_rows",
    "trusted",
]
