"""`CSRMatrix`: a thin face over the operators."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, overload

import numpy as np
import torch
from torch import Tensor

from jitsparse._compat.scipy_callers import is_asked_by_scipy_operator
from jitsparse._compat.torch_private import pytree
from jitsparse._csr import building, dispatch, indexing
from jitsparse._csr.advice import INSTEAD, instead_of
from jitsparse._csr.elementwise import Elementwise
from jitsparse._csr.indexing import Index, Key
from jitsparse._csr.operands import as_matrix_if_sparse, is_sparse
from jitsparse._csr.reductions import Reductions
from jitsparse._csr.solvers import LinearOperator
from jitsparse._csr.sparse_products import sparse_product
from jitsparse._ops import structure
from jitsparse._ops.entries.coordinates import Duplicates
from jitsparse._ops.matmul import Operand, multiply
from jitsparse._ops.picking import pad_rows
from jitsparse._ops.rows import BatchFormat, cached, gather_batch
from jitsparse._ops.rows.chunks import SparseChunks
from jitsparse._ops.rows.operators import to_dense
from jitsparse._ops.rows.stacking import concatenate
from jitsparse._ops.structure import Csr, csr_tensor, rearranging
from jitsparse._ops.unique import unique
from jitsparse._runtime import arguments, mapping
from jitsparse._runtime.arguments import ValueAndRuntimeError, as_integer, as_positions, is_scalar
from jitsparse._runtime.backends import check_device
from jitsparse._runtime.dtypes import HALVES
from jitsparse._runtime.hints import Array, Device, Numbers, Position, SciPyMatrix
from jitsparse._runtime.interop import as_operand, lasting_view
from jitsparse._runtime.operators import can_skip_operator
from jitsparse._runtime.tracing import guard_or_false, is_plain, is_watched, is_wrapper

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_AS_MATRIX = BatchFormat("matrix")

_List = Array | Sequence[int]


class CSRMatrix(Elementwise, Reductions, LinearOperator):
    """A CSR matrix whose rows are sorted and free of duplicates.

    Get one from `as_csr`, `from_coo` or `from_csr`, or from a loader with ``layout="matrix"``. It
    is validated once, so leave `indptr`, `indices` and the structure of its source unchanged. All
    that it computes is differentiable in `values`.

    ``A[rows]`` and ``A[:, columns]`` copy, and take numbers in any order, a slice or a mask.
    ``A[rows, columns]`` with two arrays, which broadcast, picks single elements. Arithmetic and
    comparisons work wherever zeros stay zeros. ``A @ B`` is `matmul`, and ``dense @ A`` works too.

    Attributes
    ----------
    shape : tuple of int
    nnz : int
        The number of stored entries, stored zeros included.
    dtype, device
        Those of the values.
    indptr, indices, values : Tensor
        The matrix's own arrays, or read-only copies if it is lazy or lies in read-only memory.

    Examples
    --------
    >>> A = js.as_csr([[1.0, 0, 3], [0, 2, 0]])
    >>> A
    CSRMatrix(shape=(2, 3), nnz=3, dtype=torch.float64, device='cpu')
    >>> (A[:, [2, 1]] / A.sum(1)[:, None]).to_dense().tolist()
    [[0.75, 0.0], [0.0, 1.0]]
    """

    _as_chunks: SparseChunks | None = None

    __array_ufunc__ = None  # so that NumPy leaves `array * A` to us
    __iter__ = None  # Python would otherwise iterate through `__getitem__`

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("build a CSRMatrix with jitsparse.as_csr, from_coo or from_csr")

    @staticmethod
    def from_coo(
        rows: Numbers,
        columns: Numbers,
        values: Numbers | None = None,
        shape: Sequence[int] | None = None,
        *,
        duplicates: Duplicates = "sum",
    ) -> "CSRMatrix":
        """Build a matrix from entries in any order. Gradients flow to `values`.

        Parameters
        ----------
        rows, columns : array of integers
            They broadcast against each other.
        values : array, optional
            Of the shape that they broadcast to. By default float32 ones.
        shape : tuple of int, optional
            By default the least that holds the entries.
        duplicates : {"sum", "max", "last"}
            What a place holds that is given more than once.

        Examples
        --------
        >>> js.CSRMatrix.from_coo([1, 0, 1], [2, 0, 2]).to_dense().tolist()
        [[1.0, 0.0, 0.0], [0.0, 0.0, 2.0]]
        """
        return wrap_trusted(building.from_coordinates(rows, columns, values, shape, duplicates))

    @staticmethod
    def from_topk(top: tuple[Array, Array], n_columns: int) -> "CSRMatrix":
        """Build a matrix of each row's best scores. Gradients flow to them.

        Parameters
        ----------
        top : values, indices
            As from `topk`, `matmul_topk` or `torch.topk` along rows. The index -1 is padding, and
            gives no entry.
        n_columns : int

        Examples
        --------
        >>> top = js.topk(js.as_csr([[1.0, 3, 2], [0, 5, 0]]), 2)
        >>> js.CSRMatrix.from_topk(top, 3).to_dense().tolist()
        [[0.0, 3.0, 2.0], [0.0, 5.0, 0.0]]
        """
        return wrap_trusted(building.from_top(top, n_columns))

    @staticmethod
    def from_csr(
        indptr: Numbers, indices: Numbers, values: Numbers, shape: Sequence[int]
    ) -> "CSRMatrix":
        """Validate the arrays of a CSR matrix. Gradients flow to `values`.

        Rows that are sorted and free of repeats are shared. Others are sorted, and repeats summed.

        Examples
        --------
        >>> js.CSRMatrix.from_csr([0, 1, 2], [1, 0], [5, 6], (2, 2)).to_dense().tolist()
        [[0, 5], [6, 0]]
        """
        arrays, read_only = building.from_compressed(indptr, indices, values, shape)
        return wrap_borrowed(arrays, read_only=read_only)

    def _like(self, arrays: Csr) -> "CSRMatrix":
        return wrap_trusted(arrays)

    # What a matrix refuses. It is hidden from type checkers, so that they refuse it too.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                instead_of(name) if name in INSTEAD else f"CSRMatrix has no attribute {name!r}"
            )

        def _refuse_data(self, values: object) -> NoReturn:
            raise AttributeError(instead_of("data"))

        data = property(fset=_refuse_data)

        def __setitem__(self, key: object, values: object) -> NoReturn:
            raise TypeError(instead_of("A[...] = values"))

        def __len__(self) -> NoReturn:
            raise TypeError(instead_of("len(A)"))

        def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
            if is_asked_by_scipy_operator():  # it then leaves `scipy_matrix @ A` to us
                return np.empty((), object)
            raise TypeError(instead_of("np.asarray(A)"))

    def __bool__(self) -> bool:
        if self.dtype is torch.bool:  # as in `if A != B:`
            raise TypeError(instead_of("bool(A)"))
        return True

    @property
    def T(self) -> "CSRMatrix":
        """The transpose, as a copy. Keep it if you use it again."""
        return wrap_trusted(indexing.transposed(self._arrays()))

    def __repr__(self) -> str:
        return (
            f"CSRMatrix(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype}, "
            f"device='{self.device}')"
        )

    @overload
    def __getitem__(self, key: tuple[Position, Position]) -> Tensor: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: tuple[_List, _List]) -> Tensor: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: Key) -> "CSRMatrix": ...
    def __getitem__(self, key: Key) -> "CSRMatrix | Tensor":
        rows, columns = indexing.split_key(key)
        if columns is indexing.ALL or not indexing.picks_grid(rows, columns):
            return self._index(rows, columns)
        row_grid, column_grid = indexing.broadcast(rows, columns)
        return self[row_grid.flatten(), column_grid.flatten()].view(row_grid.shape)

    def _index(self, rows: Index, columns: Index) -> "CSRMatrix | Tensor":
        if indexing.picks_elements(rows, columns):
            return indexing.elements(self._arrays_for(rows), rows, columns)
        if indexing.is_all(columns):
            return wrap_trusted(self._rows(rows))
        chosen = self._arrays() if indexing.is_all(rows) else self._rows(rows)
        return wrap_trusted(indexing.select_columns(chosen, columns))

    def _arrays_for(self, rows: Index | None) -> Csr:
        """Return the arrays, for code that reads only some rows. None stands for all."""
        if self._file is None or rows is None or is_watched():
            return self._arrays()
        numbers = as_positions([rows] if is_scalar(rows) else rows, self.shape[0])
        chunks = as_chunks(self)
        chunks.verify(numbers, chunks.measure(numbers))
        return self._csr

    def _rows(self, rows: Index) -> Csr:
        """Copy some rows. Unless something watches, what `as_chunks` keeps serves every call."""
        arrays = self._csr  # `gather_batch` verifies the rows that it reads
        rows_are_wrapped = isinstance(rows, Tensor) and is_wrapper(rows)
        if is_watched() or not is_plain(arrays.values) or rows_are_wrapped:
            return indexing.select_rows(arrays, rows)
        numbers = as_positions([rows] if is_scalar(rows) else rows, self.shape[0])
        is_in_memory = self._file is None and can_skip_operator(arrays.values)
        if is_in_memory and cached.serves(arrays, len(numbers)):
            return cached.take_rows(arrays, numbers)
        batch = gather_batch(as_chunks(self), numbers, _AS_MATRIX)
        if arrays.indptr.dtype is arrays.indices.dtype:
            return batch
        # The operator promises the wider of the two index types.
        return batch._replace(indptr=batch.indptr.long(), indices=batch.indices.long())

    def filter(self, mask: Numbers) -> "CSRMatrix":
        """Return the entries at which `mask`, a vector of `nnz` bools, is true.

        Examples
        --------
        >>> A = js.as_csr([[1, 0, 5], [0, 7, 2]])
        >>> A.filter(A.values > 2).to_dense().tolist()
        [[0, 0, 5], [0, 7, 0]]
        """
        return wrap_trusted(indexing.filtered(self._arrays(), mask))

    def sample(
        self, k: int, rows: Index | None = None, *, generator: torch.Generator | None = None
    ) -> "CSRMatrix":
        """Return at most `k` entries of each row, drawn uniformly and without replacement.

        With `rows`, it samples ``A[rows]``, but on the CPU reads only the entries that it draws.

        Examples
        --------
        >>> js.as_csr([[1, 1, 1], [0, 1, 0]]).sample(2, [0, 0, 1]).sum(1)
        tensor([2, 2, 1])
        """
        arrays = self._arrays_for(rows)
        return wrap_trusted(indexing.sampled(arrays, as_integer(k, "k", 0), rows, generator))

    def compact_columns(self) -> tuple["CSRMatrix", Tensor]:
        """Return ``A[:, columns]`` and `columns`, which are those that have entries.

        Examples
        --------
        >>> B, columns = js.as_csr([[0, 4, 0, 5]]).compact_columns()
        >>> B.to_dense().tolist(), columns.tolist()
        ([[4, 5]], [1, 3])
        """
        self._verify()
        indptr, indices, values, _ = self._arrays()
        columns, places = unique(indices, return_inverse=True)
        compact = Csr(indptr.clone(), places.to(indices.dtype), values.clone(), columns.shape[0])
        return wrap_trusted(compact), columns.long()

    @overload
    def __matmul__(self, other: "CSRMatrix | SciPyMatrix") -> "CSRMatrix": ...
    @overload
    def __matmul__(self, other: Array) -> Tensor: ...
    def __matmul__(self, other: Any) -> "CSRMatrix | Tensor":
        if is_sparse(other):
            return wrap_trusted(sparse_product(self, as_matrix_if_sparse(other, self)))
        return self._product(as_operand(other, "dense"), transposed=False)

    @overload
    def __rmatmul__(self, other: SciPyMatrix) -> "CSRMatrix": ...
    @overload
    def __rmatmul__(self, other: Array) -> Tensor: ...
    def __rmatmul__(self, other: Any) -> "CSRMatrix | Tensor":
        if is_sparse(other):
            return wrap_trusted(sparse_product(as_matrix_if_sparse(other, self), self))
        dense = as_operand(other, "dense")
        if not dense.ndim or guard_or_false(dense.shape[-1] != self.shape[0]):
            raise ValueAndRuntimeError(
                f"cannot multiply dense of shape {tuple(dense.shape)} by sparse of shape "
                f"{self.shape}: dense must have {self.shape[0]} columns"
            )
        if dense.ndim == 1:
            return self._product(dense, transposed=True)
        return self._product(dense.mT, transposed=True).mT

    def _product(self, dense: Tensor, *, transposed: bool) -> Tensor:
        return multiply(Operand(self._arrays(), transposed), dense)

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in (torch.cat, torch.concat, torch.concatenate):
            return _concatenated(*args, **(kwargs or {}))
        return dispatch.call(func, args, kwargs or {})

    def to_dense(self) -> Tensor:
        """Return the matrix as a dense tensor."""
        return to_dense(*self._arrays())

    def to_padded(
        self, length: int | None, *, order: Literal["column", "value"] = "column"
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row as a sequence of `length` tokens.

        Parameters
        ----------
        length : int or None
            Longer rows are cut short. None means the length of the longest row.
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
        if length is None:
            length = int(structure.longest_row(arrays.indptr))
        keys = arrays.values.detach() if order == "value" else None
        values, columns, mask = pad_rows(*arrays, as_integer(length, "length", 0), keys)
        return columns, values, mask

    def to(self, *args: Any, **kwargs: Any) -> "CSRMatrix":
        """Move the matrix or convert its values, as `Tensor.to` does. Unchanged, it is itself.

        Examples
        --------
        >>> js.as_csr(np.eye(3)).to("cpu", torch.float32)
        CSRMatrix(shape=(3, 3), nnz=3, dtype=torch.float32, device='cpu')
        """
        matrix = self._loaded()
        if self._file is not None:  # it need not be read for nothing
            example = matrix._csr.values[:0]
            if example.to(*args, **kwargs) is example:
                return self
        indptr, indices, old_values, n_columns = matrix._arrays()
        values = old_values.to(*args, **kwargs)
        if values.device == self.device:
            return self if values is old_values else matrix.with_values(values)
        check_device(values.device)
        self._verify()
        options = {"device": values.device, "non_blocking": kwargs.get("non_blocking", False)}
        moved = Csr(indptr.to(**options), indices.to(**options), values, n_columns)
        if indptr.is_cpu and not torch.compiler.is_compiling():
            structure.mirrored(moved.indptr, indptr.clone())  # ours may be the user's own array
        return wrap_trusted(moved)

    def copy_(self, source: "CSRMatrix") -> "CSRMatrix":
        """Take another matrix's entries, in this one's type and on its device.

        It is how `load_state_dict` fills a buffer. They are written into this matrix's arrays, as
        with a tensor. It gets new arrays instead if the entries differ in number, if its own are
        read-only, or if their places would change under a matrix that was computed from it.
        """
        if type(self) is not CSRMatrix:
            raise TypeError("a lazy matrix cannot be changed; read it first, with A[:]")
        if not isinstance(source, CSRMatrix):
            raise TypeError(f"source must be a CSRMatrix; got {type(source).__name__}. Use as_csr")
        if source.shape != self.shape:
            raise ValueAndRuntimeError(f"source must have shape {self.shape}; got {source.shape}")
        source._verify()
        ours, theirs = self._csr, source.to(self.device)._arrays()
        is_writable = not self._read_only and ours.nnz == theirs.nnz
        if is_writable and (self._sharers is None or self._sharers.is_sole_owner(self)):
            ours.values.copy_(theirs.values)
            ours.indices.copy_(theirs.indices)
            ours.indptr.copy_(theirs.indptr)
        elif is_writable and _have_equal_structure(ours, theirs):
            ours.values.copy_(theirs.values)
        else:
            replacement = wrap_trusted(theirs).to(self.dtype).clone()
            vars(self).clear()
            self._csr = replacement._csr
        structure.rewrites.count += 1
        return self

    def cpu(self) -> "CSRMatrix":
        """Return the matrix on the host."""
        return self.to("cpu")

    def cuda(self, device: Device | int | None = None, non_blocking: bool = False) -> "CSRMatrix":
        """Return the matrix on a GPU, by default the current one."""
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def pin_memory(self) -> "CSRMatrix":
        """Return the matrix in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        self._verify()
        indptr, indices, values = (array.pin_memory() for array in self._arrays()[:3])
        return wrap_trusted(Csr(indptr, indices, values, self.shape[1]))

    def is_pinned(self) -> bool:
        """Tell whether the matrix lies in page-locked memory."""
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
        index = torch.promote_types(indptr.dtype, indices.dtype)
        copy = self._read_only
        indptr, indices = indptr.to(index, copy=copy), indices.to(index, copy=copy)
        return csr_tensor(Csr(indptr, indices, values.to(self.dtype, copy=copy), n_columns))


def _have_equal_structure(first: Csr, second: Csr) -> bool:
    return torch.equal(first.indptr, second.indptr) and torch.equal(first.indices, second.indices)


def wrap_trusted(arrays: Csr) -> CSRMatrix:
    """Return the matrix of arrays that are known to be canonical, without looking at them."""
    matrix = object.__new__(CSRMatrix)
    matrix._csr = arrays
    return matrix


def wrap_borrowed(arrays: Csr, *, read_only: bool, file: str | None = None) -> CSRMatrix:
    """Return the matrix of arrays that may be read-only, or lie unchecked in a mapped `file`."""
    matrix = wrap_trusted(arrays)
    if read_only:
        matrix._read_only = True
        matrix._file = file
        named_arrays = zip(("indptr", "indices", "values"), arrays[:3], strict=True)
        matrix._protected = tuple(
            name for name, array in named_arrays if not _is_copy_on_write(array)
        )
    return matrix


def _is_copy_on_write(array: Tensor) -> bool:
    file = mapping.file_of(array)
    return file is not None and file.writable


def arrays_of(matrix: CSRMatrix) -> Csr:
    """Return a matrix's own arrays, for code that reads all of them and checks what it reads."""
    return matrix._arrays()


def unread_arrays_of(matrix: CSRMatrix) -> Csr:
    """Do `arrays_of` for code that may read only some rows. Nothing is verified."""
    return matrix._loaded()._csr


def borrowing_of(matrix: CSRMatrix) -> tuple[bool, str | None]:
    """Return the `read_only` and the `file` with which `wrap_borrowed` would make this matrix."""
    return matrix._read_only, matrix._file


def as_chunks(matrix: CSRMatrix) -> SparseChunks:
    """Return a matrix as a single chunk, from which kernels can gather rows."""
    if matrix._as_chunks is None or not matrix._as_chunks.is_current():
        matrix._as_chunks = SparseChunks([rearranging.contiguous_csr(*matrix._csr)])
    return matrix._as_chunks


def snapshot_of(matrix: CSRMatrix) -> CSRMatrix:
    """Return the entries that a matrix has now, where no later write reaches them."""
    indptr, indices, values = map(mapping.snapshot, matrix._csr[:3])
    arrays = Csr(indptr, indices, values, matrix.shape[1])
    return wrap_borrowed(arrays, read_only=True, file=matrix._file)


def _unflatten(arrays: Iterable[Tensor], n_columns: int) -> CSRMatrix:
    indptr, indices, values = arrays
    return wrap_trusted(Csr(indptr, indices, values, n_columns))


def register_container(kind: type[CSRMatrix], name: str) -> None:
    """Tell `torch.export` and `torch.func` how to take a matrix apart."""
    if pytree is None:
        return
    attribute_key = pytree.GetAttrKey

    def flatten(matrix: CSRMatrix) -> tuple[list[Tensor], int]:
        loaded = matrix._loaded()
        return [loaded.indptr, loaded.indices, loaded.values], loaded._csr.n_columns

    def with_keys(matrix: CSRMatrix) -> tuple[list, int]:
        arrays, n_columns = flatten(matrix)
        keys = map(attribute_key, ("indptr", "indices", "values"))
        return list(zip(keys, arrays, strict=True)), n_columns

    pytree.register_pytree_node(
        kind, flatten, _unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys
    )


register_container(CSRMatrix, "jitsparse.CSRMatrix")


def _concatenated(
    tensors: Sequence[CSRMatrix | Tensor], dim: int = 0, *, axis: int | None = None
) -> CSRMatrix:
    """Serve `torch.cat`."""
    members = []
    for member in tensors:
        if isinstance(member, CSRMatrix):
            member._verify()
            members.append(member._arrays())
        elif isinstance(member, Tensor) and member.layout is torch.strided:
            members.append(building.from_all_elements(member))
        else:
            raise TypeError(
                "torch.cat joins a CSRMatrix only to others and to dense tensors; convert the "
                f"{type(member).__name__} with as_csr"
            )
    if len({member.values.device for member in members}) > 1:
        raise ValueAndRuntimeError("torch.cat needs all its matrices and tensors on one device")
    dim = arguments.as_axis(dim if axis is None else axis, 2)
    return wrap_trusted(concatenate(members, dim))
