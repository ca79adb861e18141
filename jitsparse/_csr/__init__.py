"""The public `CSRMatrix`, the ways to build one, and the functions that take one."""

from jitsparse._csr.convert import as_csr
from jitsparse._csr.functions import select_rows
from jitsparse._csr.lazy import LazyMatrix
from jitsparse._csr.matrix import (
    CSRMatrix,
    arrays_of,
    borrowing_of,
    snapshot_of,
    unread_arrays_of,
    wrap_borrowed,
    wrap_trusted,
)
from jitsparse._csr.operands import canonical_arrays, is_sparse
from jitsparse._csr.products import apply_product, matmul, sampled_matmul
from jitsparse._csr.ranking import matmul_topk, topk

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
    "matmul_topk",
    "sampled_matmul",
    "select_rows",
    "snapshot_of",
    "topk",
    "unread_arrays_of",
    "wrap_borrowed",
    "wrap_trusted",
]
