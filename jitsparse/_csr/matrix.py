"""`CSRMatrix`: a thin face over the operators."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._csr import indexing
from jitsparse._ops import structure, sums
from jitsparse._ops.matmul import multiply
from jitsparse._ops.padding import pad_rows
from jitsparse._ops.rows.operators import to_dense
from jitsparse._ops.rows.stack import Stack
from jitsparse._ops.structure import Csr
from jitsparse._ops.tensors import csr_tensor
from jitsparse._runtime import mapping
from jitsparse._runtime.arguments import axis, integer, is_scalar
from jitsparse._runtime.backends import check_device
from jitsparse._runtime.interop import (
    HALVES,
    as_operand,
    as_signed,
    check_dtype,
    common_dtype,
    gathered,
    is_read_only,
    lasting_view,
)
from jitsparse._runtime.operators import is_plain
from jitsparse._runtime.torch_internals import pytree

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class CSRMatrix:
    """A CSR matrix whose rows are sorted and free of duplicates.

    Get one from `as_csr`, or from a loader with ``layout="matrix"``. It is validated once, so leave
    `indptr`, `indices` and the structure of its source unchanged. All that it computes is
    differentiable in `values`.

    ``A[rows]``, ``A[:, columns]`` and ``A[rows][:, columns]`` copy, and take numbers in any order,
    a slice or a mask. ``A * s`` and ``A / s`` scale the stored entries by a scalar, by column with
    shape ``(columns,)``, or by row with shape ``(rows, 1)``. ``A @ dense`` is `matmul`.

    Attributes
    ----------
    shape : tuple of int
    nnz : int
        The number of stored entries, stored zeros included.
    dtype, device
        Those of the values.
    indptr, indices, values : Tensor
        The matrix's own arrays, or copies where those lie in read-only memory.

    Examples
    --------
    >>> A = js.as_csr([[1.0, 0, 3], [0, 2, 0]])
    >>> A
    CSRMatrix(shape=(2, 3), nnz=3, dtype=torch.float64, device='cpu')
    >>> (A[:, [2, 1]] / A.sum(1)[:, None]).to_dense().tolist()
    [[0.75, 0.0], [0.0, 1.0]]
    """

    _indptr: Tensor
    _indices: Tensor
    _values: Tensor
    _n_columns: int
    _read_only = False  # the arrays are not ours to write, so torch and SciPy must not either
    _protected = (False, False, False)  # the arrays in which a write could kill the process
    _file: str | None = None  # the file that they map; its indices are checked as they are read
    _stack: Stack | None = None

    __array_ufunc__ = __iter__ = None  # NumPy leaves `array * A` to us, and nothing iterates

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("build a CSRMatrix with jitsparse.as_csr(source)")

    def _arrays(self) -> Csr:
        return Csr(self._indptr, self._indices, self._values, self._n_columns)

    def _loaded(self) -> "CSRMatrix":
        """Return a matrix with the same entries that has arrays of its own."""
        return self

    def _shown(self, number: int) -> Tensor:
        array: Any = self._arrays()[number]
        if not self._read_only:
            return array
        return array.clone() if self._protected[number] else mapping.expose(array)

    @property
    def shape(self) -> tuple[int, int]:
        return self._indptr.shape[0] - 1, self._n_columns

    @property
    def nnz(self) -> int:
        return self._values.shape[0]

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device

    @property
    def indptr(self) -> Tensor:
        return self._shown(0)

    @property
    def indices(self) -> Tensor:
        return self._shown(1)

    @property
    def values(self) -> Tensor:
        return self._shown(2)

    @property
    def T(self) -> "CSRMatrix":
        """The transpose, as a copy. Keep it if you use it again."""
        return trusted(indexing.transposed(self._arrays()))

    def __repr__(self) -> str:
        return (
            f"CSRMatrix(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype}, "
            f"device='{self.device}')"
        )

    def __reduce__(self) -> tuple:
        return _unpickle, packed_state(self)

    def row_indices(self) -> Tensor:
        """Return the row of each entry, as int64."""
        return sums.row_indices(*self._arrays()[:2])

    def with_values(self, values: Any) -> "CSRMatrix":
        """Return a matrix that shares this one's structure, and holds `values` at its entries.

        Examples
        --------
        >>> A = js.as_csr([[0, 3], [4, 0]])
        >>> A.with_values(A.values**2).to_dense().tolist()
        [[0, 9], [16, 0]]
        """
        if not isinstance(values, Tensor):
            values = as_operand(values.copy() if is_read_only(values) else values, "values")
        check_dtype(as_operand(values, "values").dtype, "the dtype of values")
        indptr, indices, _, n_columns = self._arrays()
        if values.ndim == 1 and torch.compiler.is_compiling():  # the sizes may depend on the data
            torch._check(values.shape[0] == indices.shape[0])
        elif values.shape != indices.shape:
            raise ValueError(
                f"values must be a vector with one element for each of the {self.nnz} entries, "
                f"like A.values; got shape {tuple(values.shape)}"
            )
        if values.device != self.device:
            raise ValueError(f"values are on {values.device}, but the matrix is on {self.device}")
        values = values.resolve_neg().contiguous()
        matrix = trusted(Csr(indptr, indices, values, n_columns))
        if self._read_only:
            matrix._read_only, matrix._file = True, self._file
            matrix._protected = *self._protected[:2], False
        return matrix

    def __getitem__(self, key: Any) -> Any:
        rows, columns = indexing.split_key(key)
        part = trusted(indexing.select(self._arrays(), rows, columns))
        return part.to_dense()[0, 0] if is_scalar(rows) and is_scalar(columns) else part

    def __matmul__(self, dense: Any) -> Tensor:
        return multiply(self._arrays(), as_operand(dense, "dense"), False, True)

    def __mul__(self, scale: Any) -> "CSRMatrix":
        return self._loaded()._scaled(torch.mul, scale)

    __rmul__ = __mul__

    def __truediv__(self, scale: Any) -> "CSRMatrix":
        return self._loaded()._scaled(torch.div, scale)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        """Serve `*`, `/` and `@` under Dynamo, which hands any operator on a tensor to torch."""
        if len(args) != 2 or kwargs:
            return NotImplemented
        name, (left, right) = getattr(func, "__name__", ""), args
        if name in ("mul", "imul", "__rmul__"):
            return left.__mul__(right) if isinstance(left, cls) else right.__mul__(left)
        if isinstance(left, cls) and name in ("truediv", "itruediv", "matmul"):
            return left.__matmul__(right) if name == "matmul" else left.__truediv__(right)
        if name in ("__rdiv__", "__rtruediv__") and isinstance(right, cls):
            return right.__truediv__(left)
        if func is Tensor.matmul and torch.compiler.is_dynamo_compiling():
            # Dynamo passes `A @ B` just as it would `B @ A`, which we do not offer.
            if right.shape[0] == right.shape[1] == left.shape[-1]:
                raise TypeError("write this square product as jitsparse.matmul(A, B) to compile it")
            return right.__matmul__(left)
        return NotImplemented

    def _scaled(self, apply: Callable, scale: Any) -> "CSRMatrix":
        values, (factors, is_ours) = self._values, self._by_entry(scale)
        reuse = is_ours and values.is_floating_point() and factors.dtype is values.dtype
        if reuse and not torch.compiler.is_compiling() and is_plain(values) and is_plain(factors):
            return self.with_values(apply(values, factors, out=factors))  # it is still in the cache
        return self.with_values(apply(values, factors))

    def _by_entry(self, scale: Any) -> tuple[Any, bool]:
        """Return a scale as one number, or as a new vector with one for each entry. Tell which."""
        if isinstance(scale, (int, float, np.number)):  # Dynamo in torch 2.8 takes no union
            return scale, False
        scale, (n_rows, n_columns) = as_operand(scale, "the scale"), self.shape
        if scale.shape in ((), (1,), (1, 1)):
            return scale.flatten() if scale.ndim else scale, False
        if scale.device != self.device:
            raise ValueError(f"the scale is on {scale.device}, but the matrix is on {self.device}")
        check_dtype(scale.dtype, "the scale's dtype")
        if scale.shape == (n_rows, 1):
            return sums.repeat_along_rows(self._indptr, self._indices, scale[:, 0]), True
        if scale.shape in ((n_columns,), (1, n_columns)):
            return gathered(scale.flatten(), self._indices), True
        raise ValueError(
            f"cannot scale a matrix of shape {self.shape} by shape {tuple(scale.shape)}: use a "
            f"scalar, ({n_columns},) for the columns, or ({n_rows}, 1) for the rows: s[:, None]"
        )

    def sum(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """Sum along a dimension, or everything. Bools and integers give int64, uint64 aside.

        Examples
        --------
        >>> A = js.as_csr(np.array([[200, 0], [100, 1]], np.uint8))
        >>> A.sum(0), A.sum(1), A.sum()
        (tensor([300,   1]), tensor([200, 101]), tensor(301))
        """
        indptr, indices, values, n_columns = self._arrays()
        if dim is None:
            total = sums.sum_rows(torch.stack([indptr[0], indptr[-1]]), indices, values)
            total = total.view((1, 1) if keepdim else ())
        else:
            dim = axis(dim, 2)
            if dim == 0:
                total = sums.sum_columns(indptr, indices, values, n_columns)
            else:
                total = sums.sum_rows(indptr, indices, values)
            total = total.unsqueeze(dim) if keepdim else total
        return total.to(self.dtype) if values.is_floating_point() else total

    def to_dense(self) -> Tensor:
        """Return the matrix as a dense tensor."""
        return to_dense(*self._arrays())

    def to_padded(self, length: int, *, order: str = "column") -> tuple[Tensor, Tensor, Tensor]:
        """Return each row as a sequence of `length` tokens.

        Parameters
        ----------
        length : int
            Longer rows are cut short.
        order : {"column", "value"}
            Take a row's entries from its first column on, or from its largest value down, with ties
            by column. NaN counts as largest, as in `torch.sort`.

        Returns
        -------
        columns, values, mask : Tensor
            Each of shape ``(rows, length)``. `columns` is int64, and both it and `values` are zero
            where `mask` is False.

        Examples
        --------
        >>> [t.tolist() for t in js.as_csr([[5, 7, 6], [0, 0, 1]]).to_padded(2, order="value")]
        [[[1, 2], [2, 0]], [[7, 6], [1, 0]], [[True, True], [True, False]]]
        """
        if order not in ("column", "value"):
            raise ValueError(f"order must be 'column' or 'value'; got {order!r}")
        arrays = self._arrays()
        keys = arrays.values.detach() if order == "value" else None
        values, columns, mask = pad_rows(*arrays, integer(length, "length", 0), keys)
        return columns, values, mask

    def to(self, *args: Any, **kwargs: Any) -> "CSRMatrix":
        """Move the matrix or convert its values, as `Tensor.to` does. Unchanged, it is itself.

        Examples
        --------
        >>> js.as_csr(np.eye(3)).to("cpu", torch.float32)
        CSRMatrix(shape=(3, 3), nnz=3, dtype=torch.float32, device='cpu')
        """
        matrix = self._loaded()
        indptr, indices, own, n_columns = matrix._arrays()
        values = own.to(*args, **kwargs)
        if values.device == self.device:
            return self if values is own else matrix.with_values(values)
        check_device(values.device)
        self._verify()
        options = {"device": values.device, "non_blocking": kwargs.get("non_blocking", False)}
        moved = Csr(indptr.to(**options), indices.to(**options), values, n_columns)
        if indptr.is_cpu and not torch.compiler.is_compiling():
            structure.mirrored(moved.indptr, indptr.clone())  # ours may be the user's own array
        return trusted(moved)

    def cpu(self) -> "CSRMatrix":
        """Return the matrix on the host."""
        return self.to("cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> "CSRMatrix":
        """Return the matrix on a GPU, by default the current one."""
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def pin_memory(self) -> "CSRMatrix":
        """Return the matrix in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        self._verify()
        indptr, indices, values = (array.pin_memory() for array in self._arrays()[:3])
        return trusted(Csr(indptr, indices, values, self.shape[1]))

    def is_pinned(self) -> bool:
        return all(array.is_pinned() for array in self._arrays()[:3])

    def to_scipy(self) -> "csr_array":
        """Return a SciPy `csr_array`. It shares the memory that came from SciPy, NumPy or a file.

        SciPy has no 16-bit floats, so those become float32.

        Examples
        --------
        >>> js.as_csr(np.eye(2)).to_scipy().toarray()
        array([[1., 0.],
               [0., 1.]])
        """
        from scipy.sparse import csr_array

        self._verify()
        indptr, indices, values, _ = self._arrays()
        values = values.float() if self.dtype in HALVES else values
        arrays = list(map(lasting_view, (values, indices, indptr)))
        if self._read_only:
            for array in arrays:
                array.flags.writeable = False
        return csr_array(tuple(arrays), shape=self.shape)

    def to_torch(self) -> Tensor:
        """Return a torch CSR tensor, sharing memory unless that memory is read-only or mapped.

        Examples
        --------
        >>> js.as_csr(np.eye(2)).to_torch().col_indices().tolist()
        [0, 1]
        """
        self._verify()
        indptr, indices, values, n_columns = self._arrays()
        index, copy = torch.promote_types(indptr.dtype, indices.dtype), self._read_only
        indptr, indices = indptr.to(index, copy=copy), indices.to(index, copy=copy)
        return csr_tensor(Csr(indptr, indices, values.to(self.dtype, copy=copy), n_columns))

    def _verify(self) -> None:
        """Check a mapped matrix in full, before its arrays go to code that trusts them."""
        if self._file is not None:
            self._arrays().verify()


def trusted(arrays: Csr) -> CSRMatrix:
    """Return the matrix of arrays that are known to be canonical, without looking at them."""
    matrix = object.__new__(CSRMatrix)
    matrix._indptr, matrix._indices, matrix._values, matrix._n_columns = arrays
    return matrix


def borrowed(arrays: Csr, read_only: bool, file: str | None = None) -> CSRMatrix:
    """Return the matrix of arrays that may be read-only, or lie unchecked in a mapped `file`."""
    matrix = trusted(arrays)
    if read_only:
        indptr, indices, values = (
            getattr(mapping.file_of(a), "writable", False) for a in arrays[:3]
        )
        matrix._read_only, matrix._file = True, file
        matrix._protected = not indptr, not indices, not values
    return matrix


def arrays_of(matrix: CSRMatrix) -> Csr:
    """Return a matrix's own arrays, for code that only reads them and checks what it reads."""
    return matrix._arrays()


def packed_state(matrix: CSRMatrix) -> tuple:
    """Return what a matrix pickles as. Mapped arrays travel as their path."""
    return list(map(mapping.pack, matrix._arrays())), matrix._read_only, matrix._file


def stack_of(matrix: CSRMatrix) -> Stack:
    """Return the stack through which kernels read the rows of a matrix."""
    if matrix._stack is None:
        matrix._stack = Stack([arrays_of(matrix)])
    return matrix._stack


def _unpickle(arrays: list, read_only: bool, file: str | None) -> CSRMatrix:
    """Rebuild a matrix. `torch.load` allows this for any file, so nothing is taken on trust."""
    indptr, indices, values, n_columns = found = Csr(*map(mapping.unpack, arrays))
    check_dtype(values.dtype, "the matrix's dtype")
    vectors = all(
        a.ndim == 1 and a.is_contiguous() and a.device == values.device for a in found[:3]
    )
    integers = {indptr.dtype, indices.dtype} <= {torch.int32, torch.int64}
    if not (vectors and integers and len(indptr) and len(values) == len(indices)):
        raise ValueError("the stored arrays are not those of a CSRMatrix")
    if not (values.is_shared() and values.is_cpu) and not (read_only and file):  # not from a worker
        found.verify()
    return borrowed(found._replace(n_columns=integer(n_columns, "the width", 0)), read_only, file)


def _unflatten(arrays: Iterable[Any], n_columns: int) -> CSRMatrix:
    indptr, indices, values = arrays
    return trusted(Csr(indptr, indices, values, n_columns))


def register_container(kind: type[CSRMatrix], name: str) -> None:
    """Tell `torch.export` and `torch.func` how to take a matrix apart."""

    def flatten(matrix: CSRMatrix) -> tuple[list[Tensor], int]:
        loaded = matrix._loaded()
        return [loaded.indptr, loaded.indices, loaded.values], loaded._n_columns

    def with_keys(matrix: CSRMatrix) -> tuple[list, int]:
        (arrays, width), keys = flatten(matrix), map(pytree.GetAttrKey, Csr._fields)
        return list(zip(keys, arrays, strict=False)), width

    pytree.register_pytree_node(
        kind, flatten, _unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys
    )


torch.serialization.add_safe_globals([_unpickle])
register_container(CSRMatrix, "jitsparse.CSRMatrix")


def join_values(arrays: Sequence[Tensor]) -> Tensor:
    """Concatenate arrays in their common type."""
    dtype = common_dtype([array.dtype for array in arrays])
    return torch.cat([as_signed(array.to(dtype)) for array in arrays]).view(dtype)
