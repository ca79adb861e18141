"""Where the entries of a product's sparse operand lie."""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from jitsparse._compat.torch_private import count_writes
from jitsparse._ops.columns import transposed_structure
from jitsparse._ops.structure.checks import check_one_value_each, raise_invalid
from jitsparse._runtime.cpu import In
from jitsparse._runtime.cuda import is_capturing, queue_of
from jitsparse._runtime.memo import Memo
from jitsparse._runtime.operators import is_dispatched

#: By a pattern's indices: its transpose, the order of that one's entries, and its own `indptr`.
_transposes = Memo[tuple["Pattern", Tensor, Tensor]]()
#: By a pattern's indices: True once a product has used its transpose.
_was_transposed = Memo[bool]()


class Matrix(NamedTuple):
    """The arrays of a product's sparse operand, as its Numba kernels take them."""

    indptr: In
    indices: In
    values: In


class Pattern(NamedTuple):
    """CSR structure. Unless it is `trusted`, as a `CSRMatrix`'s is, rows may be in any order."""

    indptr: Tensor
    indices: Tensor
    shape: tuple[int, int]
    trusted: bool

    def raise_invalid(self, values: Tensor | None = None) -> NoReturn:
        """Raise the error for a fault that a kernel met here, or in the number of `values`."""
        if values is not None:
            check_one_value_each(self.indices, values)
        raise_invalid(self.indptr, self.indices, self.shape, trusted=self.trusted)

    def is_transposed_again(self) -> bool:
        """Note that a product uses the transpose. Tell whether one has before, and it can be kept.

        A graph that every step uses pays for transposing, and a batch does not.
        """
        if not self.trusted or self.indptr.is_inference() or self.indices.is_inference():
            return False
        if _was_transposed.get(self.indices):
            return True
        _was_transposed.put(self.indices, True)
        return False

    def transposed(self) -> tuple["Pattern", Tensor]:
        """Return the transposed structure, and for each of its entries the entry here.

        That of a trusted pattern is kept while its indices live. Values are not, so none go stale.
        A CUDA graph is replayed on other indices at the same address, so it gets nothing kept, and
        nor does a compiled function on a GPU, which may be about to become one.
        """
        indptr, indices, shape, trusted = self
        may_replay = indices.is_cuda and (is_dispatched() or is_capturing(indices.device))
        if not trusted or may_replay or indptr.is_inference() or indices.is_inference():
            return self._transpose()
        context = id(indptr), count_writes(indptr), shape, queue_of(indices.device)
        kept = _transposes.get(indices, context)
        if kept is None:
            with torch.inference_mode(False):
                kept = _transposes.put(indices, (*self._transpose(), indptr), context)
        transposed, order, _ = kept
        return transposed, order

    def _transpose(self) -> tuple["Pattern", Tensor]:
        indptr, indices, (n_rows, n_columns), _ = self
        indptr, rows, order = transposed_structure(indptr, indices, n_columns)
        return Pattern(indptr, rows, (n_columns, n_rows), trusted=True), order
