"""The public `CSRMatrix`, the ways to build one, and the functions that take one."""

from jitsparse._csr.convert import as_csr, is_sparse
from jitsparse._csr.matrix import CSRMatrix, arrays_of, borrowed, concatenate, stack_of, trusted
from jitsparse._csr.products import apply_product, matmul, sampled_matmul
from jitsparse._csr.selection import batches, select_rows

__all__ = [
    "CSRMatrix",
    "apply_product",
    "arrays_of",
    "as_csr",
    "batches",
    "borrowed",
    "concatenate",
    "is_sparse",
    "matmul",
    "sampled_matmul",
    "select_rows",
    "stack_of",
    "trusted",
]
