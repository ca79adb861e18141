"""The public `CSRMatrix`, the ways to build one, and the functions that take one."""

from jitsparse._csr.convert import as_csr, is_sparse
from jitsparse._csr.lazy import LazyMatrix
from jitsparse._csr.matrix import (
    CSRMatrix,
    arrays_of,
    borrowed,
    packed_state,
    trusted,
    unread_arrays_of,
)
from jitsparse._csr.products import apply_product, canonical_arrays, matmul, sampled_matmul
from jitsparse._csr.ranking import topk
from jitsparse._csr.selection import select_rows

__all__ = [
    "CSRMatrix",
    "LazyMatrix",
    "apply_product",
    "arrays_of",
    "as_csr",
    "borrowed",
    "canonical_arrays",
    "is_sparse",
    "matmul",
    "packed_state",
    "sampled_matmul",
    "select_rows",
    "topk",
    "trusted",
    "unread_arrays_of",
]
