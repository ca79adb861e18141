"""The members through which `scipy.sparse.linalg` multiplies by a `CSRMatrix`."""

from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from jitsparse._csr.base import MatrixBase
from jitsparse._runtime.dtypes import at_least_float32
from jitsparse._runtime.interop import as_tensor, to_host_array

if TYPE_CHECKING:
    from jitsparse._csr.matrix import CSRMatrix


class LinearOperator(MatrixBase):
    """They take and give NumPy arrays, and promote types as SciPy does."""

    def matvec(self, x: np.ndarray) -> np.ndarray:
        """Return ``A @ x``. It serves `scipy.sparse.linalg.aslinearoperator`."""
        return self._numpy_product(x, transposed=False)

    def rmatvec(self, x: np.ndarray) -> np.ndarray:
        """Return ``A.T @ x``. It serves `scipy.sparse.linalg.aslinearoperator`."""
        return self._numpy_product(x, transposed=True)

    rmatmat = rmatvec

    @torch.no_grad()
    def _numpy_product(self, x: np.ndarray, *, transposed: bool) -> np.ndarray:
        dense = as_tensor(np.asarray(x), "x")
        if dense.is_complex():
            real = self._numpy_product(x.real, transposed=transposed)
            return real + 1j * self._numpy_product(x.imag, transposed=transposed)
        dtype = at_least_float32(self.dtype) if self.is_floating_point() else torch.float64
        dtype = torch.promote_types(dtype, dense.dtype)
        matrix = cast("CSRMatrix", self).to(dtype)
        return to_host_array(matrix._product(dense.to(self.device, dtype), transposed=transposed))
