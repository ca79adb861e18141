"""Tensors and read-only arrays. A renumbering says what each code reads as."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._data.readers.base import Batch, Chunk, ChunkData, FieldReader, split
from jitsparse._ops.rows import BatchFormat, dense
from jitsparse._ops.rows.dense import DenseChunks
from jitsparse._runtime import cuda
from jitsparse._runtime.dtypes import as_signed, index_select
from jitsparse._runtime.interop import as_tensor, to_torch
from jitsparse._runtime.mapped_rows import MappedRows


class DenseReader(FieldReader):
    """Its batches are read one at a time, so that they follow a tensor that is being trained."""

    row_shape: tuple[int, ...]

    def __init__(self, chunks: Sequence[Chunk], *dtypes: torch.dtype) -> None:
        first = as_tensor(chunks[0].data, "a field")
        super().__init__(chunks, *(dtypes or (first.dtype,)))
        self.device = first.device
        self.row_shape = tuple(first.shape[1:])
        self.schema = f"dense {list(self.row_shape)} on {self.device}"
        self._trained: list[bool] = []
        self._bundles: list[DenseChunks | _TorchChunk] = []

    @property
    def mean_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtypes[0].itemsize

    @functools.cached_property
    def _tensors(self) -> list[Tensor]:
        return [as_tensor(data, "a field") for data, _ in self.chunks]

    def batches(
        self, rows: np.ndarray, size: int, batch_format: BatchFormat, *, pinned: bool
    ) -> Iterator[Batch]:
        self._refresh_bundles(rows)
        bundle = self._bundles[0]
        if len(self._bundles) > 1 or self._tensors[0].dtype is not self.dtypes[0]:
            batches = map(self._gather, split(rows, size))
        elif isinstance(bundle, _TorchChunk):  # one upload serves all batches
            batches = map(bundle.select, bundle.upload(rows).split(max(size, 1)))
        else:
            batches = map(bundle.take, split(rows, size))
        if self._recoding is not None:
            batches = map(self._recode, batches, split(rows, size))
        if not self.is_mapped:
            return batches
        self._mapped_rows.verify(rows, lambda: self.extents(rows))
        return iter(list(batches))  # now, since the file could be cut short between two batches

    @functools.cached_property
    def _mapped_rows(self) -> MappedRows:
        return MappedRows([[tensor] for tensor in self._tensors], self.starts)

    def recoded(self, codes: np.ndarray) -> "DenseReader":
        """Return the view in which the code `i` reads as `codes[i]`. Negative ones stay."""

        def compose(earlier: np.ndarray | None) -> np.ndarray:
            if earlier is None:
                return codes
            if earlier.max(initial=-1) >= len(codes):
                raise _nameless_code_error(int(earlier.max()))
            return np.append(codes, -1)[earlier]

        return self.renumbered(compose, torch.int64)

    @functools.cached_property
    def _recoding(self) -> "_Recoding | None":
        renumberings = [chunk.renumbering for chunk in self.chunks]
        if all(codes is None for codes in renumberings):
            return None
        runs = [np.append(-1, () if codes is None else codes) for codes in renumberings]
        return _Recoding(
            table=to_torch(np.concatenate([run.astype(np.int64) for run in runs])),
            starts=np.cumsum([1, *map(len, runs[:-1])]),
            lengths=np.array([-1 if codes is None else len(codes) for codes in renumberings]),
        )

    def _recode(self, batch: Tensor, rows: np.ndarray) -> Tensor:
        """Look each code of a batch up in the renumbering of the chunk that its row came from."""
        recoding = self._recoding
        assert recoding is not None
        chunks = self.locate(rows)
        starts = cuda.upload(to_torch(recoding.starts[chunks]), self.device)
        lengths = cuda.upload(to_torch(recoding.lengths[chunks]), self.device)
        is_recoded = (lengths >= 0) & (batch >= 0)
        if batch.is_cpu:  # a GPU is spared the wait, and relies on the clamping below
            nameless = batch[is_recoded & (batch >= lengths)]
            if nameless.numel():
                raise _nameless_code_error(int(nameless[0]))
        codes = batch.long().minimum(lengths - 1).clamp(min=-1)
        table = cuda.upload(recoding.table, self.device)
        return table[starts + codes].where(is_recoded, batch)

    def extents(self, rows: np.ndarray) -> np.ndarray:
        self._refresh_bundles(rows)
        rows = rows[self.mapped[self.locate(rows)]]
        extents = [super().extents(rows)]
        for bundle, positions in self._by_bundle(rows):
            if isinstance(bundle, DenseChunks):
                extents.append(bundle.extents(rows[positions]))
        return np.concatenate(extents)

    @staticmethod
    def _tensors_of(data: ChunkData) -> Sequence[Tensor]:
        return [as_tensor(data, "a field")]

    def _refresh_bundles(self, rows: np.ndarray) -> None:
        """Make new bundles if a chunk that holds some of `rows` began or ceased to be trained."""
        tensors = self._tensors
        visited = dense.few_chunks(self.starts, rows) or range(len(tensors))
        if self._bundles and all(tensors[i].requires_grad is self._trained[i] for i in visited):
            for bundle in self._bundles:
                bundle.refresh(rows)
        else:
            self._make_bundles()

    def _make_bundles(self) -> None:
        """Give the chunks of each type one bundle, and one each to those that need torch."""
        tensors = self._tensors
        bundles: list[DenseChunks | _TorchChunk] = []
        bundle_numbers = np.empty(len(tensors), np.int64)
        chunks_by_dtype: dict[torch.dtype, list[int]] = {}
        for number, tensor in enumerate(tensors):
            if not tensor.requires_grad and dense.is_addressable(tensor):
                chunks_by_dtype.setdefault(tensor.dtype, []).append(number)
            else:
                bundle_numbers[number] = len(bundles)
                bundles.append(_TorchChunk(tensor, self.starts[number]))
        for numbers in chunks_by_dtype.values():
            bundle_numbers[numbers] = len(bundles)
            bundles.append(DenseChunks([tensors[i] for i in numbers], self.starts[numbers]))
        self._bundle_numbers = bundle_numbers
        self._trained = [tensor.requires_grad for tensor in tensors]
        self._bundles = bundles

    def _by_bundle(
        self, rows: np.ndarray
    ) -> Iterator[tuple["DenseChunks | _TorchChunk", np.ndarray]]:
        """Yield each bundle that holds some of `rows`, with their positions."""
        numbers = self._bundle_numbers[self.locate(rows)]
        for number in np.unique(numbers).tolist():
            yield self._bundles[number], np.flatnonzero(numbers == number)

    def _gather(self, rows: np.ndarray) -> Tensor:
        out = torch.empty((len(rows), *self.row_shape), dtype=self.dtypes[0], device=self.device)
        for bundle, positions in self._by_bundle(rows):
            piece = bundle.take(rows[positions]).to(out.dtype)
            as_signed(out)[cuda.upload(to_torch(positions), self.device)] = as_signed(piece)
        return out


def _nameless_code_error(code: int) -> ValueError:
    return ValueError(f"the label code {code} has no name among its dataset's classes")


class _Recoding(NamedTuple):
    """The renumberings of all chunks, in one table."""

    table: Tensor  # each chunk's new codes, after a -1
    starts: np.ndarray  # where each chunk's codes begin in `table`
    lengths: np.ndarray  # how many each chunk has, or -1 if it is not renumbered


class _TorchChunk(NamedTuple):
    """Reads a tensor that is on a GPU, is strided, or needs gradients."""

    tensor: Tensor
    start: int

    def take(self, rows: np.ndarray) -> Tensor:
        return self.select(self.upload(rows))

    def upload(self, rows: np.ndarray) -> Tensor:
        return cuda.upload(to_torch(rows - self.start), self.tensor.device)

    def select(self, uploaded: Tensor) -> Tensor:
        return index_select(self.tensor, uploaded)

    def refresh(self, rows: np.ndarray) -> None:
        pass
