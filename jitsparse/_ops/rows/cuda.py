"""Launches of the kernels that copy rows. The host sizes the batches, so none of them waits."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from jitsparse._ops.rows.chunks import (
    CHUNK,
    CHUNK_COLUMNS,
    INDICES,
    KIND,
    OFFSET,
    SPAN_COLUMNS,
    START,
    VALUES,
    WIDTH,
    Kind,
    SparseChunks,
)
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import recheck
from jitsparse._runtime import cuda, memory
from jitsparse._runtime.arguments import ceil_div
from jitsparse._runtime.dtypes import SIGNED
from jitsparse._runtime.interop import to_torch

_SPANS = {"CHUNK": CHUNK, "START": START, "OFFSET": OFFSET, "SPAN_COLUMNS": SPAN_COLUMNS}
_CHUNKS = {"INDICES": INDICES, "VALUES": VALUES, "KIND": KIND, "WIDTH": WIDTH}

kernels = cuda.Kernels(
    Path(__file__).with_name("kernels.cu"), _SPANS | _CHUNKS | {"CHUNK_COLUMNS": CHUNK_COLUMNS}
)


class Copier(NamedTuple):
    """The spans of some rows and the table of their chunks, on its GPU."""

    spans: Tensor
    chunks: Tensor
    kinds: list[Kind]
    held: list[Tensor]  # the arrays at the chunks' addresses

    @classmethod
    def of(cls, chunks: SparseChunks, spans: np.ndarray) -> "Copier":
        """Upload both tables in one copy."""
        held = []
        for matrix in chunks.matrices:
            assert isinstance(matrix, Csr)  # a packed one is never on a GPU
            recheck(matrix.indptr, matrix.indices, matrix.n_columns)
            held += [matrix.indices.detach(), matrix.values.detach()]
        tables = cuda.upload(to_torch(np.append(spans, chunks.describe(spans))), chunks.device)
        return cls(tables[: spans.size].view(spans.shape), tables[spans.size :], chunks.kinds, held)

    def between(self, start: int, stop: int) -> "Copier":
        """Return the copier for a run of the rows."""
        return self._replace(spans=self.spans[start : stop + 1])

    def copy(self, size: int, indices: Tensor, values: Tensor, coordinates: bool) -> Tensor:
        """Write the entries of batches of `size` rows end to end, and return an `indptr` for each.

        With `coordinates`, each batch's row numbers precede its columns, and it has no `indptr`.
        """
        n_rows = len(self.spans) - 1
        n_indptrs = 0 if coordinates else max(ceil_div(n_rows, size), 1)
        shape = n_indptrs, size + 1
        indptrs = indices.new_empty(shape) if n_rows else indices.new_zeros(shape)
        self._launch(
            "copy_rows",
            size=size,
            coordinates=coordinates,
            out_indptr=indptrs,
            out_indices=indices,
            out_values=values,
        )
        return indptrs

    def densify(self, out: Tensor) -> None:
        """Write dense rows."""
        self._launch("densify_rows", n_columns=out.shape[1], out=out)

    def _launch(self, name: str, **arguments: cuda.Argument) -> None:
        """Launch a kernel once for each kind of chunk, with a block for each row."""
        count = len(self.spans) - 1
        for number, kind in enumerate(self.kinds):
            kernels.launch(
                name,
                count * cuda.BLOCK,
                Index=cuda.c_type(kind.indices),
                Value=cuda.c_type(kind.values),
                spans=self.spans,
                chunks=self.chunks,
                count=count,
                kind=number,
                **arguments,
            )


def to_dense(matrix: Csr, advice: str) -> Tensor:
    """Return a whole matrix as a dense one. `advice` ends the error if that does not fit."""
    indptr, indices, values, _ = matrix
    out = memory.empty_on(values.device, matrix.shape, values.dtype, advice)
    word = SIGNED[values.itemsize]
    kernels.launch(
        "densify_matrix",
        len(out) * cuda.BLOCK,
        indptr=indptr,
        indices=indices,
        values=values.view(word),
        n_rows=len(out),
        n_columns=matrix.n_columns,
        nnz=matrix.nnz,
        out=out.view(word),
    )
    return out
