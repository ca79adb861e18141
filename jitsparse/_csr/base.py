"""The arrays and the description of a `CSRMatrix`, on which its other members build."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, overload

import numpy as np
import torch
from torch import Tensor

from jitsparse._compat.scipy_callers import dtype_for_caller
from jitsparse._compat.torch_private import check_sizes
from jitsparse._csr.copies import as_copy, unmarked
from jitsparse._csr.files import verify_arrays
from jitsparse._csr.sharing import Sharers
from jitsparse._ops import reductions
from jitsparse._ops.sparse_product import multiply_sparse
from jitsparse._ops.structure import Csr
from jitsparse._runtime import mapping
from jitsparse._runtime.arguments import as_axis
from jitsparse._runtime.dtypes import check_dtype
from jitsparse._runtime.hints import Array
from jitsparse._runtime.interop import as_operand, is_read_only

if TYPE_CHECKING:
    from jitsparse._csr.matrix import CSRMatrix


class MatrixBase:
    """What the mixins of `CSRMatrix` may use of it."""

    _csr: Csr
    _has_arrays = True  # a lazy matrix has none
    _read_only = False  # the arrays are not ours to write, so torch and SciPy must not either
    _protected: tuple[str, ...] = ()  # the arrays in which a write could kill the process
    _file: str | None = None  # the file that they map; its indices are checked as they are read
    _sharers: Sharers | None = None  # all that `with_values` has made of one structure

    def _arrays(self) -> Csr:
        """Return the arrays, for code that reads all of them. `_csr` serves to read a few rows."""
        if self._file is not None:
            verify_arrays(self._csr.indptr, self._csr.indices, self._csr.values)
        return self._csr

    def _loaded(self) -> "CSRMatrix":
        """Return a matrix with the same entries that has arrays of its own."""
        return self  # type: ignore[return-value]

    def _blocks(self) -> Iterable[Csr]:
        """Return the rows, in pieces that fit in memory. They can be walked more than once."""
        return [self._arrays()]

    def _premultiplied(self, left: Csr) -> Csr:
        """Return `left @ self`."""
        return multiply_sparse(left, self._arrays())

    def _verify(self) -> None:
        """Check a mapped matrix in full, before its arrays go to code that trusts them."""
        if self._file is not None and not torch.compiler.is_compiling():
            self._arrays().verify()

    def _like(self, arrays: Csr) -> "CSRMatrix":
        """Return the matrix of other arrays, which are known to be canonical."""
        raise NotImplementedError

    def _shown(self, array: Tensor, name: str) -> Tensor:
        """Return one of the three arrays as the user gets it."""
        if not self._read_only:
            return array
        verify_arrays(array)
        return as_copy(array.clone()) if name in self._protected else mapping.expose(array)

    @property
    def shape(self) -> tuple[int, int]:
        return self._csr.indptr.shape[0] - 1, self._csr.n_columns

    @property
    def ndim(self) -> int:
        return 2

    def dim(self) -> int:
        """Return 2, the number of dimensions."""
        return 2

    @overload
    def size(self, dim: None = None) -> torch.Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> torch.Size | int:
        """Return the shape, or its length along one dimension."""
        return torch.Size(self.shape) if dim is None else self.shape[as_axis(dim, 2)]

    @property
    def nnz(self) -> int:
        return self._csr.values.shape[0]

    @property
    def dtype(self) -> torch.dtype:
        return dtype_for_caller(self._csr.values.dtype)

    @property
    def device(self) -> torch.device:
        return self._csr.values.device

    @property
    def indptr(self) -> Tensor:
        return self._shown(self._csr.indptr, "indptr")

    @property
    def indices(self) -> Tensor:
        return self._shown(self._csr.indices, "indices")

    @property
    def values(self) -> Tensor:
        return self._shown(self._csr.values, "values")

    @property
    def is_meta(self) -> bool:
        """Always False. `torch.nn.Module.load_state_dict` asks this of a buffer."""
        return False

    def is_floating_point(self) -> bool:
        """Tell whether the values are floats."""
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        """Return False. `torch.nn.Module.to` asks this of a buffer."""
        return False

    def row_indices(self) -> Tensor:
        """Return the row of each entry, as int64."""
        arrays = self._arrays()
        return reductions.row_indices(arrays.indptr, arrays.indices)

    def with_values(self, values: Array) -> "CSRMatrix":
        """Return a matrix that shares this one's structure, and holds `values` at its entries.

        Examples
        --------
        >>> A = js.as_csr([[0, 3], [4, 0]])
        >>> A.with_values(A.values**2).to_dense().tolist()
        [[0, 9], [16, 0]]
        """
        if not isinstance(values, Tensor) and is_read_only(values):
            values = np.array(values)
        values = as_operand(values, "values")
        check_dtype(values.dtype, "the dtype of values")
        indptr, indices, _, n_columns = self._arrays()
        if values.ndim == 1 and torch.compiler.is_compiling():  # the sizes may depend on the data
            check_sizes(values.shape[0] == indices.shape[0])
        elif values.shape != indices.shape:
            raise ValueError(
                f"values must be a vector with one element for each of the {self.nnz} entries, "
                f"like A.values; got shape {tuple(values.shape)}"
            )
        if values.device != self.device:
            raise ValueError(f"values are on {values.device}, but the matrix is on {self.device}")
        values = unmarked(values).resolve_neg().contiguous()
        matrix = self._like(Csr(indptr, indices, values, n_columns))
        if not torch.compiler.is_compiling():
            self._sharers = matrix._sharers = self._sharers or Sharers(owner=self)
            self._sharers.add(matrix)
        if self._read_only:
            matrix._read_only = True
            matrix._file = self._file
            matrix._protected = tuple(name for name in self._protected if name != "values")
        return matrix
