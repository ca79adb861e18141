"""The arrays of a CSR matrix, and the checks of its structure."""

from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from jitsparse._compat.torch_private import count_writes
from jitsparse._runtime.backends import NUMBA, backend_of
from jitsparse._runtime.cpu import In, helper, kernel
from jitsparse._runtime.cuda import check_fork, is_capturing
from jitsparse._runtime.interop import to_numpy
from jitsparse._runtime.mapping import file_of
from jitsparse._runtime.memo import Memo
from jitsparse._runtime.simd import ascends, load

LANES = 8

_mirrors = Memo[Tensor]()
_checked = Memo[int]()  # by indices, a width that holds them


class Csr(NamedTuple):
    """Three contiguous vectors on one device, and the width of the matrix that they describe."""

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


def expand(indptr: Tensor, nnz: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """Return the row of each entry."""
    starts = indptr[1:].to(dtype)  # `repeat_interleave` would leave a long row to one warp
    steps = starts.new_zeros(nnz + 1).index_add_(0, starts, torch.ones_like(starts))
    return steps[:-1].cumsum(0, dtype=dtype)


def accumulate(lengths: Tensor) -> Tensor:
    """Return the `indptr`, as int64, of rows of the given lengths."""
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def compress(rows: Tensor, n_rows: int) -> Tensor:
    """Return the `indptr` of ascending row numbers."""
    return torch.searchsorted(rows, torch.arange(n_rows + 1, dtype=rows.dtype, device=rows.device))


def on_host(indptr: Tensor) -> Tensor:
    """Return `indptr` on the host. A copy is kept, so sizing a batch never waits for a GPU."""
    if indptr.is_cpu:
        return indptr
    if (host := _mirrors.get(indptr)) is None:
        check_fork(indptr.device)
        host = _mirrors.put(indptr, indptr.cpu())
    return host


def mirrored(indptr: Tensor, host: Tensor) -> Tensor:
    """Return `indptr`, having noted for `on_host` a copy of it that nobody else can change."""
    if not indptr.is_cpu:
        _mirrors.put(indptr, host)
    return indptr


def recheck(indptr: Tensor, indices: Tensor, n_columns: int) -> None:
    """Raise if a trusted structure has been broken, before torch's operations index with it.

    Numba's kernels notice by themselves. A GPU is waited for only after torch has written into the
    arrays, and never while a CUDA graph is being recorded.
    """
    if backend_of(indices.device) is NUMBA:
        return
    writes = count_writes(indptr)
    if not indices.is_cpu:
        width = _checked.get(indices, writes) if writes or count_writes(indices) else 0
        if (width is not None and width <= n_columns) or is_capturing(indices.device):
            return
    check_bounds(indptr, indices, n_columns, trusted=True)
    _checked.put(indices, n_columns, writes)


def check_one_value_each(indices: Tensor, values: Tensor) -> None:
    """Raise if the values of a matrix have been resized."""
    if values.shape != indices.shape:
        raise ValueError("the matrix changed after as_csr: its indices and values differ in number")


def check_bounds(indptr: Tensor, indices: Tensor, n_columns: int, trusted: bool) -> None:
    """Raise if the arrays point outside each other or the matrix. Rows may be in any order."""
    try:
        check_indptr(indptr, len(indptr) - 1, len(indices))
        check_range(indices, n_columns)
    except ValueError:
        raise_invalid(indptr, indices, (len(indptr) - 1, n_columns), trusted)


@helper
def is_canonical_row(indices: np.ndarray, start: int, stop: int, n_columns: int) -> bool:
    """Tell whether `indices[start:stop]` ascends strictly within `range(n_columns)`."""
    if start == stop:
        return True
    good = (load(indices, start) >= 0) & (load(indices, stop - 1) < n_columns)
    last = stop - 1 - LANES
    if last < start:
        for entry in range(start, stop - 1):
            good &= load(indices, entry) < load(indices, entry + 1)
        return good
    for entry in range(start, last, LANES):
        good &= ascends(indices, entry, LANES)
    return good & ascends(indices, last, LANES)


@kernel
def ascends_within(numbers: In, size: int) -> bool:
    """Tell whether a vector ascends strictly within `range(size)`."""
    return is_canonical_row(numbers, 0, len(numbers), size)


@kernel
def _all_canonical(indptr: In, indices: In, n_columns: int) -> bool:
    """Tell whether every row is canonical. `indptr` must be sound."""
    good = True
    for row in range(len(indptr) - 1):
        good &= is_canonical_row(indices, indptr[row], indptr[row + 1], n_columns)
    return good


@helper
def is_sound_indptr(indptr: np.ndarray, nnz: int) -> bool:
    """Tell whether `indptr` rises from 0 to `nnz`."""
    if not len(indptr):
        return False
    good = load(indptr, 0) == 0 and load(indptr, len(indptr) - 1) == nnz
    for row in range(len(indptr) - 1):
        good &= load(indptr, row) <= load(indptr, row + 1)
    return good


@kernel
def _is_sound(indptr: In, nnz: int) -> bool:
    return is_sound_indptr(indptr, nnz)


def sound_indptr(indptr: Tensor, indices: Tensor, trusted: bool = True) -> np.ndarray:
    """Return `indptr` for a kernel that relies on it. Kernels check the columns themselves."""
    array = to_numpy(indptr.contiguous())
    if not _is_sound(array, indices.numel()):
        raise_invalid(indptr, indices, (max(len(array) - 1, 0), 0), trusted)
    return array


def check_ends(indptr: Tensor, n_rows: int, nnz: int) -> None:
    """Raise unless `indptr` has the right length, first value and last value."""
    if indptr.shape != (n_rows + 1,):
        raise ValueError(
            f"broken indptr (crow_indices): it needs {n_rows + 1} elements, "
            f"but has shape {tuple(indptr.shape)}"
        )
    first, last = int(indptr[0]), int(indptr[-1])
    if (first, last) != (0, nnz):
        raise ValueError(
            f"broken indptr (crow_indices): it must run from 0 to the number of entries, {nnz}, "
            f"but runs from {first} to {last}"
        )


def check_indptr(indptr: Tensor, n_rows: int, nnz: int) -> None:
    """Raise unless `indptr` rises from 0 to `nnz` in `n_rows` steps."""
    check_ends(indptr, n_rows, nnz)
    falls = indptr[1:] < indptr[:-1]
    if falls.any():
        at = int(falls.nonzero()[0])
        raise ValueError(
            f"broken indptr (crow_indices): it must never decrease, but falls from "
            f"{int(indptr[at])} to {int(indptr[at + 1])} after position {at}"
        )


def check_range(indices: Tensor, size: int, axis: str = "column") -> None:
    """Raise unless all `indices` lie in `range(size)`."""
    if indices.numel():
        for index in map(int, torch.aminmax(indices)):
            if not 0 <= index < size:
                raise ValueError(
                    f"{axis} index {index} is out of range for a matrix with {size} {axis}s"
                )


def check_compressed(
    indptr: Tensor, indices: Tensor, shape: tuple[int, int], axis: str = "column"
) -> bool:
    """Raise if the arrays are broken. Return whether the rows are sorted and free of repeats."""
    check_indptr(indptr, shape[0], len(indices))
    if backend_of(indices.device) is NUMBA:
        if _all_canonical(indptr, indices, shape[1]):
            return True
        check_range(indices, shape[1], axis)
        return False
    indices = indices if indices.dtype.is_signed else indices.int()
    check_range(indices, shape[1], axis)
    fine = indices.new_ones(len(indices) + 1, dtype=torch.bool)
    fine[1:-1] = indices[1:] > indices[:-1]
    return bool(fine.index_fill_(0, indptr.long(), True).all())


def raise_invalid(
    indptr: Tensor, indices: Tensor, shape: tuple[int, int], trusted: bool
) -> NoReturn:
    """Raise the error for arrays in which a kernel met a fault.

    `trusted` arrays were valid once, or come from a file that should be, so the error says which.
    """
    try:
        check_indptr(indptr, shape[0], len(indices))
        check_range(indices if indices.dtype.is_signed else indices.int(), shape[1])
        raise ValueError("the column indices of a row are not sorted and distinct")
    except ValueError as error:
        if not trusted:
            raise
        file = file_of(indices) or file_of(indptr)
        cause = f"{file.path} is damaged" if file else "the matrix changed after as_csr"
        raise ValueError(f"{cause}: {error}") from None
