"""The public `CSRMatrix`, the ways to build one, and the functions that take one."""

from jitsparse._csr.convert import as_csr, is_sparse
from jitsparse._csr.matrix import CSRMatrix, arrays_of, concatenate, stack_of, trusted
from jitsparse._csr.operations import batches, select_rows

__all__ = [
    "CSRMatrix",
    "arrays_of",
    "as_csr",
    "batches",
    "concatenate",
    "is_sparse",
    "select_rows",
    "stack_of",
    "trusted",
]
