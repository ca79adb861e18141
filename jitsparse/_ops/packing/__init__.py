"""Bit-packed rows. docs/format.md gives the encoding.

The gather decodes them, so this is only what they are and how they are made.
"""

from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.packing.bits import GROUP, PADDING
from jitsparse._ops.packing.encoding import pack, row_offsets
from jitsparse._runtime.mapping import file_of

__all__ = ["TAIL", "Packed", "pack", "row_offsets"]

#: What follows the last row, so that the decoder may read whole words.
TAIL = np.zeros(PADDING, np.uint8)


class Packed(NamedTuple):
    """A matrix on the host, each of whose rows is one run of bytes. It is shaped like a `Csr`."""

    indptr: Tensor
    offsets: Tensor  # int64: where each row begins in `data`, and where the last one ends
    data: Tensor
    n_columns: int
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indptr) - 1, self.n_columns

    @property
    def nnz(self) -> int:
        return int(self.indptr[-1])

    def checked(self, n_rows: int) -> "Packed":
        """Return the matrix, unless its arrays do not fit each other. Rows are checked as read."""
        if not (
            self.indptr.shape == self.offsets.shape == (n_rows + 1,)
            and (self.offsets.dtype, self.data.dtype) == (torch.int64, torch.uint8)
            and self.data.shape == (int(self.offsets[-1]) + PADDING,)
            and 0 == self.indptr[0] <= self.nnz <= len(self.data) * GROUP // 2
            and self.n_columns >= 0
        ):
            raise ValueError("the arrays of its packed matrix do not fit each other")
        return self

    def raise_invalid(self) -> NoReturn:
        file = file_of(self.data)
        raise ValueError(f"{file.path if file else 'a file'} is damaged: a packed row is invalid")
