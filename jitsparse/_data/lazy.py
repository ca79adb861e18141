"""The `CSRMatrix` that a view, or a compact file, shows as its field."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jitsparse._csr import CSRMatrix, DeferredMatrix
from jitsparse._data.fields import Field
from jitsparse._ops.rows import Request

BLOCK_BYTES = 32 << 20  # of a field, in the rows that are streamed at a time


def blocks(field: Field) -> Iterator[Any]:
    """Yield all rows of a field, a bounded number at a time. No rows make one empty block."""
    step = max(min(BLOCK_BYTES // max(field.row_bytes, 1), 1 << 20), 1)
    for first in range(0, max(len(field), 1), step):
        yield read(field, np.arange(first, min(first + step, len(field))))


def read(field: Field, rows: np.ndarray) -> Any:
    return next(field.batches(rows, len(rows), Request("matrix"), False))


class FieldMatrix(DeferredMatrix):
    def __init__(self, field: Field) -> None:
        super().__init__((len(field), field.width), field.dtype, field.device)
        self.field = field

    def __reduce__(self) -> tuple:
        return FieldMatrix, (self.field,)

    def read(self, rows: np.ndarray) -> CSRMatrix:
        return read(self.field, rows)

    def blocks(self) -> Iterator[CSRMatrix]:
        return blocks(self.field)
