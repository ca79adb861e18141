"""The CSR matrix that every operation reads, and the ways to build one."""

from jitsparse._csr.convert import as_csr, is_sparse
from jitsparse._csr.matrix import CSRMatrix, concatenate

__all__ = ["CSRMatrix", "as_csr", "concatenate", "is_sparse"]
