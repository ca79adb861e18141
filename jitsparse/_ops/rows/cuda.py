"""Launches of the kernels that copy rows. The host sizes the batches, so none of them waits."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from jitsparse._ops.rows.stack import MEMBER_COLUMNS, Stack
from jitsparse._ops.structure import Csr
from jitsparse._ops.structure.checks import recheck
from jitsparse._runtime import cuda, memory
from jitsparse._runtime.arguments import ceil_div
from jitsparse._runtime.dtypes import SIGNED
from jitsparse._runtime.interop import to_torch

kernels = cuda.Kernels(
    Path(__file__).with_name("kernels.cu"), lambda: f"enum {{ MEMBER_COLUMNS = {MEMBER_COLUMNS} }};"
)


class Plan(NamedTuple):
    """The spans of some rows and the table of their stack's members, on its GPU."""

    spans: Tensor
    members: Tensor
    types: list[tuple[Tensor, Tensor]]  # for each kind of member, empty indices and values
    held: list[Tensor]  # the arrays at the members' addresses

    @classmethod
    def of(cls, stack: Stack, spans: np.ndarray) -> "Plan":
        """Upload both tables in one copy."""
        held = []
        for matrix in stack.matrices:
            assert isinstance(matrix, Csr)  # a packed one is never on a GPU
            recheck(matrix.indptr, matrix.indices, matrix.n_columns)
            held += [matrix.indices.detach(), matrix.values.detach()]
        tables = cuda.upload(to_torch(np.append(spans, stack.members(spans))), stack.device)
        types = [
            (tables.new_empty(0, dtype=kind.indices), tables.new_empty(0, dtype=kind.values))
            for kind in stack.kinds
        ]
        return cls(tables[: spans.size].view(spans.shape), tables[spans.size :], types, held)

    def between(self, start: int, stop: int) -> "Plan":
        """Return the plan for a run of the rows."""
        return self._replace(spans=self.spans[start : stop + 1])

    def copy(self, size: int, indices: Tensor, values: Tensor, coordinates: bool) -> Tensor:
        """Write the entries of batches of `size` rows end to end, and return an `indptr` for each.

        With `coordinates`, each batch's row numbers precede its columns, and it has no `indptr`.
        """
        n_rows = len(self.spans) - 1
        n_indptrs = 0 if coordinates else max(ceil_div(n_rows, size), 1)
        shape = n_indptrs, size + 1
        indptrs = indices.new_empty(shape) if n_rows else indices.new_zeros(shape)
        self._launch("copy_rows", size, coordinates, indptrs, indices, values)
        return indptrs

    def densify(self, out: Tensor) -> None:
        """Write dense rows."""
        self._launch("densify_rows", out.shape[1], out)

    def _launch(self, name: str, *rest: Tensor | int) -> None:
        count = len(self.spans) - 1
        for kind, types in enumerate(self.types):
            tables = self.spans, self.members, count, kind
            kernels.launch(name, count * cuda.BLOCK, *tables, *types, *rest)


def to_dense(matrix: Csr, advice: str) -> Tensor:
    """Return a whole matrix as a dense one. `advice` ends the error if that does not fit."""
    indptr, indices, values, _ = matrix
    out = memory.empty_on(values.device, matrix.shape, values.dtype, advice)
    word = SIGNED[values.itemsize]
    arguments = indptr, indices, values.view(word), *matrix.shape, matrix.nnz, out.view(word)
    kernels.launch("densify_matrix", len(out) * cuda.BLOCK, *arguments)
    return out
