"""CSR or packed matrices. A renumbering gives the chunk's column that each shows, or -1."""

import functools
import operator
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from jitsparse._compat.torch_private import count_writes
from jitsparse._csr import CSRMatrix, snapshot_of, unread_arrays_of, wrap_trusted
from jitsparse._data.readers.base import Batch, Chunk, ChunkData, FieldReader
from jitsparse._ops import structure
from jitsparse._ops.columns.batches import ColumnMap, gather_remapped
from jitsparse._ops.packing import Packed
from jitsparse._ops.rows import BatchFormat, gather_rows
from jitsparse._ops.rows.chunks import OFFSET, Kind, SparseChunks
from jitsparse._ops.structure import Csr

INDPTR_BYTES = 4


class SparseReader(FieldReader):
    row_shape: tuple[int]
    _kept_for_kernels: SparseChunks | None = None
    _rewrites_seen = 0

    def __init__(self, chunks: Sequence[Chunk], *dtypes: torch.dtype) -> None:
        first = _arrays(chunks[0].data)
        sources = chunks[0].renumbering
        stored = Kind.of(first)
        super().__init__(chunks, *(dtypes or (stored.values, stored.indices)))
        self.device = first.indptr.device
        self.row_shape = (first.n_columns if sources is None else len(sources),)
        self.schema = f"sparse with {self.row_shape[0]} columns on {self.device}"

    @property
    def mean_bytes(self) -> int:
        mean_length = self._for_kernels.nnz // max(len(self), 1)
        return INDPTR_BYTES + mean_length * self._entry_bytes

    def row_bytes(self, rows: np.ndarray) -> np.ndarray:
        return INDPTR_BYTES + self.stored_lengths(rows) * self._entry_bytes

    @property
    def _entry_bytes(self) -> int:
        return sum(dtype.itemsize for dtype in self.dtypes)

    def stored_lengths(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of entries in each of checked `rows`, before columns are chosen."""
        return np.diff(self._for_kernels.measure(rows)[:, OFFSET])

    @property
    def shows_all_entries(self) -> bool:
        return self._columns is None

    def with_columns(self, sources: np.ndarray) -> "SparseReader":
        """Return the view whose columns show these of ours, or nothing for -1."""
        if len(sources) == self.row_shape[0] and (sources == np.arange(len(sources))).all():
            return self

        def compose(earlier: np.ndarray | None) -> np.ndarray:
            return sources if earlier is None else np.append(earlier, -1)[sources]

        return self.renumbered(compose)

    def widened(self, width: int) -> "SparseReader":
        """Return the view with empty columns added."""
        (old_width,) = self.row_shape
        if old_width == width or self._columns is not None:
            return self.with_columns(padded_range(old_width, width))
        chunks = []
        for chunk in self.chunks:  # a renumbering would take memory for each column
            wide = _arrays(chunk.data)._replace(n_columns=width)
            chunks.append(Chunk(wide if isinstance(wide, Packed) else wrap_trusted(wide)))
        return SparseReader(chunks, *self.dtypes)

    @property
    def _for_kernels(self) -> SparseChunks:
        """The chunks as kernels take them. `copy_` may have replaced their arrays since."""
        kept, count = self._kept_for_kernels, structure.rewrites.count
        if kept is None or self._rewrites_seen != count:
            arrays = [_arrays(data) for data, _ in self.chunks]
            if kept is None or any(map(operator.is_not, arrays, kept.matrices)):
                kept = self._kept_for_kernels = SparseChunks(arrays, *self.dtypes)
            self._rewrites_seen = count
        return kept

    @functools.cached_property
    def _columns(self) -> ColumnMap | None:
        renumberings = [chunk.renumbering for chunk in self.chunks]
        if all(renumbering is None for renumbering in renumberings):
            return None
        identity = np.arange(self.row_shape[0])
        sources = [identity if renumbering is None else renumbering for renumbering in renumberings]
        return ColumnMap(sources, [data.shape[1] for data, _ in self.chunks])

    def batches(
        self, rows: np.ndarray, size: int, batch_format: BatchFormat, *, pinned: bool
    ) -> Iterator[Batch]:
        if torch.is_grad_enabled() and self._for_kernels.needs_gradients(rows):
            raise ValueError(
                "the values of a dataset's matrix need gradients, which its batches do not pass "
                "on. Index the matrix itself, as A[rows], or give the dataset A.detach()"
            )
        if self._columns is None:
            batches: Iterator[Batch] = gather_rows(
                self._for_kernels, rows, size, batch_format, pinned=pinned
            )
        else:
            batches = gather_remapped(self._for_kernels, self._columns, rows, size, batch_format)
        return map(wrap_trusted, batches) if batch_format.layout == "matrix" else batches

    def snapshot(self) -> "SparseReader":
        """Return the chunks as they are now, where no later write reaches them."""
        chunks = [
            Chunk(snapshot_of(data) if isinstance(data, CSRMatrix) else data, renumbering)
            for data, renumbering in self.chunks
        ]
        return type(self)(chunks, *self.dtypes)

    def count_writes(self) -> Hashable:
        """Return something that changes whenever torch writes into a chunk, or replaces it."""
        matrices = [data for data, _ in self.chunks if isinstance(data, CSRMatrix)]
        arrays = [array for matrix in matrices for array in unread_arrays_of(matrix)[:3]]
        return tuple((id(array), count_writes(array)) for array in arrays)

    def extents(self, rows: np.ndarray) -> np.ndarray:
        return self._for_kernels.extents(rows)

    @staticmethod
    def _tensors_of(data: ChunkData) -> Sequence[Tensor]:
        return _arrays(data)[:3]


def padded_range(length: int, width: int) -> np.ndarray:
    """Return the renumbering that keeps `length` columns, and adds empty ones up to `width`."""
    return np.concatenate([np.arange(length), np.full(width - length, -1)])


def _arrays(data: ChunkData) -> Csr | Packed:
    return data if isinstance(data, Packed) else unread_arrays_of(data)
