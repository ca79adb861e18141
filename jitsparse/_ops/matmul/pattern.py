"""Where the entries of a product's sparse operand lie."""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from jitsparse._ops import structure
from jitsparse._ops.columns import transpose
from jitsparse._runtime.interop import index_dtype

_transposes = WeakTensorKeyDictionary()


class Pattern(NamedTuple):
    """CSR structure. Unless it is `trusted`, as a `CSRMatrix`'s is, rows may be in any order."""

    indptr: Tensor
    indices: Tensor
    shape: tuple[int, int]
    trusted: bool

    def raise_invalid(self) -> NoReturn:
        """Raise the error for a fault that a kernel met."""
        structure.raise_invalid(*self)

    def transposed(self) -> tuple["Pattern", Tensor]:
        """Return the transposed structure, and for each of its entries the entry here.

        That of a trusted pattern is kept while its indices live. Values are not, so none go stale.
        """
        indptr, indices, shape, trusted = self
        if not trusted or indptr.is_inference() or indices.is_inference():
            return self._transpose()
        stamp = id(indptr), indptr._version, indices._version, shape
        if _transposes.get(indices, [None])[0] != stamp:
            with torch.inference_mode(False):
                _transposes[indices] = stamp, indptr, self._transpose()
        return _transposes[indices][-1]

    def _transpose(self) -> tuple["Pattern", Tensor]:
        indptr, indices, (n_rows, n_columns), _ = self
        narrow = index_dtype(len(indices), n_rows, n_columns)
        entries = torch.arange(len(indices), dtype=narrow, device=indices.device)
        order, rows, indptr = transpose(indptr.to(narrow), indices, entries, n_columns)
        return Pattern(indptr, rows, (n_columns, n_rows), True), order
