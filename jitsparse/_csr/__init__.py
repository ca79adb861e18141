"""The public `CSRMatrix`, the ways to build one, and the functions that take one."""

from jitsparse._csr.convert import as_csr, is_sparse
from jitsparse._csr.functions import select_rows, topk
from jitsparse._csr.lazy import LazyMatrix
from jitsparse._csr.matrix import (
    CSRMatrix,
    arrays_of,
    borrowing_of,
    unread_arrays_of,
    wrap_borrowed,
    wrap_trusted,
)
from jitsparse._csr.products import apply_product, canonical_arrays, matmul, sampled_matmul

__all__ = [
    "CSRMatrix",
    "LazyMatrix",
    "apply_product",
    "arrays_of",
    "as_csr",
    "borrowing_of",
    "canonical_arrays",
    "is_sparse",
    "matmul",
    "sampled_matmul",
    "select_rows",
    "topk",
    "unread_arrays_of",
    "wrap_borrowed",
    "wrap_trusted",
]
