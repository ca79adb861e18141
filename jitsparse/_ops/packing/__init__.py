"""Bit-packed rows. docs/format.md gives the encoding.

This package defines a packed matrix, and packs and unpacks rows. `_ops/rows` reads batches of them.
"""

from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.packing.bits import GROUP, HEADER, PADDING
from jitsparse._ops.packing.encoding import pack, row_offsets
from jitsparse._runtime.mapping import file_of

__all__ = ["TAIL", "Packed", "pack", "row_offsets"]

#: What follows the last row, so that the decoder may read whole words.
TAIL = np.zeros(PADDING, np.uint8)


class Packed(NamedTuple):
    """A matrix on the host, each of whose rows is one run of bytes.

    Like a `Csr`, it begins with three arrays and its width.
    """

    indptr: Tensor
    offsets: Tensor  # int64: where each row begins in `data`, and where the last one ends
    data: Tensor
    n_columns: int
    dtype: torch.dtype
    has_checks: bool = False  # each row ends with a check value, as it does in format 4

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indptr) - 1, self.n_columns

    @property
    def nnz(self) -> int:
        return int(self.indptr[-1])

    def check_sizes(self, n_rows: int) -> None:
        """Raise unless the arrays fit each other. The rows are checked as they are read."""
        most_entries = len(self.data) * GROUP // HEADER
        if not (
            self.indptr.shape == self.offsets.shape == (n_rows + 1,)
            and self.offsets.dtype is torch.int64
            and self.data.dtype is torch.uint8
            and self.data.shape == (int(self.offsets[-1]) + PADDING,)
            and self.indptr[0] == 0
            and 0 <= self.nnz <= most_entries
            and self.n_columns >= 0
        ):
            raise ValueError("the arrays of its packed matrix do not fit each other")

    def raise_damaged(self, row: int) -> NoReturn:
        """Raise the error for a row that cannot be unpacked, or that fails its check."""
        file = file_of(self.data)
        name = file.path if file else "a packed matrix"
        raise ValueError(f"{name} is damaged: row {row} is not as it was written")
