"""The arrays of a CSR matrix, on which all operations work."""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from jitsparse._ops.structure.checks import check_compressed, check_sound_indptr, raise_invalid
from jitsparse._runtime.cpu import In, Out, RawIn, RawOut
from jitsparse._runtime.cuda import check_fork
from jitsparse._runtime.memo import Memo

_host_copies = Memo[Tensor]()  # of each `indptr` on a GPU


class _Counter:
    count = 0


#: How often `copy_` has changed any matrix. Whatever has measured some rows compares it.
rewrites = _Counter()


class Csr(NamedTuple):
    """Three contiguous vectors on one device, and the width of the matrix that they describe.

    It is *canonical* if each row's columns ascend strictly.
    """

    indptr: Tensor
    indices: Tensor
    values: Tensor
    n_columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return shape_of(self)

    @property
    def nnz(self) -> int:
        return self.indices.shape[0]

    def with_values(self, values: Tensor) -> "Csr":
        return Csr(self.indptr, self.indices, values, self.n_columns)

    def raise_invalid(self) -> NoReturn:
        """Raise the error for a fault that a kernel met in a matrix that should have none."""
        raise_invalid(self.indptr, self.indices, self.shape, trusted=True)

    def check_indptr(self) -> None:
        """Check `indptr`, for a Numba kernel that relies on it. Those check columns themselves."""
        check_sound_indptr(self.indptr, self.indices)

    def is_canonical(self) -> bool:
        try:
            return check_compressed(self.indptr, self.indices, self.shape)
        except ValueError:
            return False

    def verify(self) -> None:
        """Check all of a matrix that should be canonical."""
        if not self.is_canonical():
            self.raise_invalid()


def shape_of(matrix: Csr) -> tuple[int, int]:
    """Return the shape, in code that Dynamo traces: in torch 2.8 it cannot follow the property."""
    return matrix.indptr.shape[0] - 1, matrix.n_columns


class CsrIn(NamedTuple):
    """A matrix as a Numba kernel reads it. The caller gives a `Csr`."""

    indptr: In
    indices: In
    values: In
    n_columns: int


class RawCsrIn(NamedTuple):
    """The same, for a kernel that only moves the values."""

    indptr: In
    indices: In
    values: RawIn
    n_columns: int


class CsrOut(NamedTuple):
    """The arrays of a matrix that a Numba kernel writes."""

    indptr: Out
    indices: Out
    values: Out


class RawCsrOut(NamedTuple):
    """The same, for a kernel that only moves the values."""

    indptr: Out
    indices: Out
    values: RawOut


def indptr_to_rows(indptr: Tensor, nnz: int) -> Tensor:
    """Return the row of each entry, as int64."""
    starts = indptr[1:].long()  # `repeat_interleave` would leave a long row to one warp
    rows_begun = starts.new_zeros(nnz + 1).index_add_(0, starts, torch.ones_like(starts))
    return rows_begun[:-1].cumsum(0)


def lengths_to_indptr(lengths: Tensor) -> Tensor:
    """Return the `indptr`, as int64, of rows of the given lengths."""
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def longest_row(indptr: Tensor) -> Tensor:
    """Return the most entries that a row has, which is 0 for no rows."""
    return indptr.diff(prepend=indptr[:1]).max()


def rows_to_indptr(rows: Tensor, n_rows: int) -> Tensor:
    """Return the `indptr` of ascending row numbers."""
    boundaries = torch.arange(n_rows + 1, dtype=rows.dtype, device=rows.device)
    return torch.searchsorted(rows, boundaries)


def on_host(indptr: Tensor) -> Tensor:
    """Return `indptr` on the host. A copy is kept, so sizing a batch never waits for a GPU."""
    if indptr.is_cpu:
        return indptr
    host_copy = _host_copies.get(indptr)
    if host_copy is None:
        check_fork(indptr.device)
        host_copy = _host_copies.put(indptr, indptr.cpu())
    return host_copy


def mirrored(indptr: Tensor, host_copy: Tensor) -> Tensor:
    """Return `indptr`, having noted for `on_host` a copy of it that nobody else can change."""
    if not indptr.is_cpu:
        _host_copies.put(indptr, host_copy)
    return indptr


def coo_tensor(
    coordinates: Tensor, values: Tensor, shape: tuple[int, ...], *, is_coalesced: bool = True
) -> Tensor:
    """Return torch's COO tensor of arrays that are known to be sound."""
    return torch.sparse_coo_tensor(
        coordinates,
        values,
        shape,
        device=_device_argument(values),
        is_coalesced=is_coalesced,
        check_invariants=False,
    )


def csr_tensor(matrix: Csr) -> Tensor:
    """Return torch's CSR tensor of a canonical matrix."""
    indptr, indices, values, _ = matrix
    device = _device_argument(values)
    return torch.sparse_csr_tensor(
        indptr, indices, values, matrix.shape, device=device, check_invariants=False
    )


def _device_argument(values: Tensor) -> torch.device | None:
    """Name the device only where torch could choose another, since naming it takes time."""
    may_have_default_device = has_torch_function((None,))
    return values.device if may_have_default_device or not values.is_cpu else None
