"""Sums and statistics along a dimension."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from jitsparse._csr.base import MatrixBase
from jitsparse._ops.reductions import statistics
from jitsparse._ops.rows.stacking import join_values
from jitsparse._runtime import arguments
from jitsparse._runtime.tracing import guard_or_false

if TYPE_CHECKING:
    from jitsparse._csr.matrix import CSRMatrix


class Reductions(MatrixBase):
    """The members of `CSRMatrix` that reduce it along a dimension."""

    def sum(
        self, dim: int | None = None, keepdim: bool = False, *, axis: int | None = None
    ) -> Tensor:
        """Sum along a dimension, or everything. Bools and integers give int64, uint64 aside.

        Examples
        --------
        >>> A = js.as_csr(np.array([[200, 0], [100, 1]], np.uint8))
        >>> A.sum(0), A.sum(1), A.sum()
        (tensor([300,   1]), tensor([200, 101]), tensor(301))
        """
        return self._reduce(statistics.total, _dimension(dim, axis), keepdim)

    def mean(
        self, dim: int | None = None, keepdim: bool = False, *, axis: int | None = None
    ) -> Tensor:
        """Return the mean, zeros included. Bools and integers give float64."""
        return self._reduce(statistics.mean, _dimension(dim, axis), keepdim)

    def var(
        self,
        dim: int | None = None,
        *,
        correction: float = 1,
        keepdim: bool = False,
        axis: int | None = None,
    ) -> Tensor:
        """Return the variance, zeros included. Bools and integers give float64.

        Examples
        --------
        >>> js.as_csr([[1, 0], [3, 0], [5, 3]]).var(0).tolist()
        [4.0, 3.0]
        """
        return self._reduce(statistics.variance, _dimension(dim, axis), keepdim, correction)

    def amax(
        self, dim: int | None = None, keepdim: bool = False, *, axis: int | None = None
    ) -> Tensor:
        """Return the largest element, zeros included."""
        return self._extreme("amax", _dimension(dim, axis), keepdim)

    def amin(
        self, dim: int | None = None, keepdim: bool = False, *, axis: int | None = None
    ) -> Tensor:
        """Return the least element, zeros included."""
        return self._extreme("amin", _dimension(dim, axis), keepdim)

    def count_nonzero(
        self, dim: int | None = None, keepdim: bool = False, *, axis: int | None = None
    ) -> Tensor:
        """Count the elements that are not zero. Stored zeros do not count."""
        return self._reduce(statistics.count_nonzero, _dimension(dim, axis), keepdim)

    def softmax(self, dim: int = 1) -> "CSRMatrix":
        """Return the softmax over each row's stored entries. The others stay zero.

        Examples
        --------
        >>> js.as_csr([[3.0, 0, 3], [0, 9, 0]]).softmax(1).to_dense().tolist()
        [[0.5, 0.0, 0.5], [0.0, 1.0, 0.0]]
        """
        self._check_rows_of_floats("softmax", dim, instead="A.T.softmax(1).T")
        matrix = self._loaded()
        return matrix.with_values(statistics.softmax(matrix._arrays()))

    def log_softmax(self, dim: int = 1) -> "CSRMatrix":
        """Return the logarithm of `softmax` at the stored entries, without overflow.

        Examples
        --------
        >>> js.as_csr([[1000.0, 0, 1], [0, 9, 0]]).log_softmax(1).values.tolist()
        [0.0, -999.0, 0.0]
        """
        self._check_rows_of_floats("log_softmax", dim, instead="A.T.log_softmax(1).T")
        matrix = self._loaded()
        return matrix.with_values(statistics.log_softmax(matrix._arrays()).to(self.dtype))

    def logsumexp(self, dim: int = 1, keepdim: bool = False) -> Tensor:
        """Return ``log(sum(exp(x)))`` over each row's stored entries, without overflow.

        An empty row gives -inf.

        Examples
        --------
        >>> js.as_csr([[1000.0, 0], [0, 0]]).logsumexp(1).tolist()
        [1000.0, -inf]
        """
        self._check_rows_of_floats("logsumexp", dim, instead="A.T.logsumexp(1)")
        return self._reduce(statistics.logsumexp, 1, keepdim)

    def _check_rows_of_floats(self, name: str, dim: int, instead: str) -> None:
        if arguments.as_axis(dim, 2) != 1:
            raise ValueError(f"{name} works along rows, with dim=1; write {instead}")
        if not self.dtype.is_floating_point:
            raise TypeError(f"{name} needs floats, but got {self.dtype}; write A.float()")

    def _count(self, dim: int | None) -> int:
        """Return the number of elements that go into each result."""
        return self.shape[0] * self.shape[1] if dim is None else self.shape[dim]

    def _extreme(self, kind: str, dim: int | None, keepdim: bool) -> Tensor:
        if guard_or_false(self._count(dim) == 0):
            raise IndexError(f"{kind} needs at least one element, but the shape is {self.shape}")
        return self._reduce(statistics.extreme, dim, keepdim, kind)

    def _reduce(
        self, statistic: Callable[..., Tensor], dim: int | None, keepdim: bool, *options: object
    ) -> Tensor:
        """Call a function of `statistics`, and give its result torch's shape and type."""
        blocks, count = self._blocks(), self._count(dim)
        if dim == 1:
            parts = [statistic([block], dim, count, *options) for block in blocks]
            result = parts[0] if len(parts) == 1 else join_values(parts)
        else:
            result = statistic(blocks, dim, count, *options)
        if result.is_floating_point() and self.dtype.is_floating_point:
            result = result.to(self.dtype)
        if dim is None:
            return result.view((1, 1) if keepdim else ())
        return result.unsqueeze(dim) if keepdim else result


def _dimension(dim: int | None, axis: int | None) -> int | None:
    if dim is not None and axis is not None:
        raise TypeError("give dim or axis, not both")
    dim = axis if dim is None else dim
    return None if dim is None else arguments.as_axis(dim, 2)
