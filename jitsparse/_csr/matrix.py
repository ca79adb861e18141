"""`CSRMatrix`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops import structure
from jitsparse._ops.rows.stack import Stack
from jitsparse._ops.structure import Csr
from jitsparse._runtime import mapping
from jitsparse._runtime.cuda import on_gpu, upload
from jitsparse._runtime.interop import HALVES, common_dtype, movable, to_numpy, to_torch

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class CSRMatrix:
    """A validated CSR matrix whose rows are sorted and free of duplicates.

    Build one with `as_csr`. It may share memory with its source, so leave the source's structure
    unchanged while the matrix is in use.

    Attributes
    ----------
    shape : tuple of int
        The numbers of rows and columns.
    nnz : int
        The number of stored entries, stored zeros included.
    dtype : torch.dtype
        The type of the values.
    device : torch.device
        Where the arrays live.

    Examples
    --------
    >>> js.as_csr(np.eye(3))
    CSRMatrix(shape=(3, 3), nnz=3, dtype=torch.float64, device='cpu')
    """

    _indptr: Tensor
    _indices: Tensor
    _values: Tensor
    _shape: tuple[int, int]
    _read_only: bool  # the tensors alias memory that must not be written
    _file: str | None  # the file that they map; its indices are checked only as they are read
    _derived: dict[str, Any]  # what operations have worked out from the structure

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("build a CSRMatrix with jitsparse.as_csr(source)")

    @classmethod
    def _wrap(
        cls,
        indptr: Tensor,
        indices: Tensor,
        values: Tensor,
        shape: tuple[int, int],
        read_only: bool = False,
        file: str | None = None,
    ) -> "CSRMatrix":
        """Adopt contiguous, canonical arrays without looking at them."""
        self = object.__new__(cls)
        self._indptr, self._indices, self._values, self._shape = indptr, indices, values, shape
        self._read_only, self._file, self._derived = read_only, file, {}
        return self

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def nnz(self) -> int:
        return self._values.numel()

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device

    def __repr__(self) -> str:
        return (
            f"CSRMatrix(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype}, "
            f"device='{self.device}')"
        )

    def __reduce__(self) -> tuple:
        # Mapped arrays travel as their path. Others reach spawned workers in shared memory.
        arrays = list(map(mapping.pack, self._arrays))
        return _unpickle, (arrays, self._shape, self._read_only, self._file)

    def to(self, device: torch.device | str | int) -> "CSRMatrix":
        """Return the matrix on `device`: itself if it is already there.

        Examples
        --------
        >>> js.as_csr(np.eye(3)).to("cpu").device
        device(type='cpu')
        """
        device = torch.device(device)
        on_gpu(device)
        indptr = self._indptr.to(device)
        if indptr is self._indptr:
            return self
        self._verify()
        return self._wrap(indptr, self._indices.to(device), self._values.to(device), self._shape)

    def to_scipy(self) -> "csr_array":
        """Return a SciPy `csr_array`, sharing memory where SciPy can.

        SciPy has no 16-bit floats, so those become float32.

        Examples
        --------
        >>> js.as_csr(np.eye(2)).to_scipy().toarray()
        array([[1., 0.],
               [0., 1.]])
        """
        from scipy.sparse import csr_array

        self._verify()
        values = self._values.float() if self.dtype in HALVES else self._values
        arrays = [np.from_dlpack(array.cpu()) for array in (values, self._indices, self._indptr)]
        if self._read_only:
            for array in arrays:
                array.flags.writeable = False
        return csr_array(tuple(arrays), shape=self._shape)

    def to_torch(self) -> Tensor:
        """Return a torch CSR tensor, sharing memory unless that memory is read-only.

        Examples
        --------
        >>> js.as_csr(np.eye(2)).to_torch().col_indices().tolist()
        [0, 1]
        """
        self._verify()
        index = torch.promote_types(self._indptr.dtype, self._indices.dtype)
        copy = self._read_only
        return torch.sparse_csr_tensor(
            self._indptr.to(index, copy=copy),
            self._indices.to(index, copy=copy),
            self._values.to(self.dtype, copy=copy),
            self._shape,
            device=self.device,
            check_invariants=False,
        )

    @property
    def _arrays(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._indptr, self._indices, self._values

    def _verify(self) -> None:
        """Check a mapped matrix in full, before its arrays go to code that trusts them."""
        if self._file is not None:
            try:
                canonical = structure.check_compressed(self._indptr, self._indices, self._shape)
            except ValueError:
                canonical = False
            if not canonical:
                self._explain()

    def _explain(self) -> NoReturn:
        """Raise the error for a fault that a kernel met."""
        structure.explain(self._indptr, self._indices, self._shape, trusted=True)


def _unpickle(arrays: list, shape: tuple[int, int], read_only: bool, file: str | None) -> CSRMatrix:
    indptr, indices, values = map(mapping.unpack, arrays)
    return CSRMatrix._wrap(indptr, indices, values, shape, read_only, file)


def trusted(arrays: Csr) -> CSRMatrix:
    """Return the matrix of arrays that are known to be canonical, without looking at them."""
    return CSRMatrix._wrap(arrays.indptr, arrays.indices, arrays.values, arrays.shape)


def arrays_of(matrix: CSRMatrix) -> Csr:
    """Return a matrix's own arrays, for code that only reads them and checks what it reads."""
    return Csr(matrix._indptr, matrix._indices, matrix._values, matrix._shape[1])


def stack_of(*matrices: CSRMatrix) -> Stack:
    """Return the stack through which kernels read the rows of `matrices`."""
    if len(matrices) > 1:
        return Stack(list(map(arrays_of, matrices)))
    (matrix,) = matrices
    if "stack" not in matrix._derived:
        matrix._derived["stack"] = Stack([arrays_of(matrix)])
    return matrix._derived["stack"]


def join_values(arrays: Sequence[Tensor]) -> Tensor:
    """Concatenate arrays in their common type."""
    dtype = common_dtype([array.dtype for array in arrays])
    return torch.cat([movable(array.to(dtype)) for array in arrays]).view(dtype)


def concatenate(matrices: Sequence[CSRMatrix]) -> CSRMatrix:
    """Stack the rows of matrices that have the same columns."""
    widths = sorted({matrix.shape[1] for matrix in matrices})
    if len(widths) > 1:
        raise ValueError(f"cannot stack sparse rows with different numbers of columns: {widths}")
    indptrs = (to_numpy(structure.on_host(matrix._indptr)) for matrix in matrices)
    lengths = np.concatenate(list(map(np.diff, indptrs)))
    indptr = to_torch(np.concatenate([[0], lengths.cumsum(dtype=np.int64)]))
    indices = torch.cat([matrix._indices for matrix in matrices])
    values = join_values([matrix._values for matrix in matrices])
    indptr = structure.mirrored(upload(indptr, values.device), indptr)
    return trusted(Csr(indptr, indices, values, widths[0]))
