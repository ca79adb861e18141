"""Tensors and read-only arrays. A renumbering says what each code reads as."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._data.parts.base import Batch, Part, PartData, Parts, split
from jitsparse._ops.rows import Request, dense
from jitsparse._ops.rows.dense import DenseStack
from jitsparse._runtime import cuda
from jitsparse._runtime.dtypes import as_signed, index_select
from jitsparse._runtime.interop import as_tensor, to_torch
from jitsparse._runtime.mapped_rows import MappedRows


class DenseParts(Parts):
    """Its batches are read one at a time, so that they follow a tensor that is being trained."""

    row_shape: tuple[int, ...]

    def __init__(self, parts: Sequence[Part], *dtypes: torch.dtype) -> None:
        first = as_tensor(parts[0].data, "a field")
        super().__init__(parts, *(dtypes or (first.dtype,)))
        self.device = first.device
        self.row_shape = tuple(first.shape[1:])
        self.schema = f"dense {list(self.row_shape)} on {self.device}"
        self._trained: list[bool] = []
        self._readers: list[DenseStack | _TorchReader] = []

    @property
    def mean_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtypes[0].itemsize

    @functools.cached_property
    def _tensors(self) -> list[Tensor]:
        return [as_tensor(data, "a field") for data, _ in self.parts]

    def batches(
        self, rows: np.ndarray, size: int, request: Request, *, pinned: bool
    ) -> Iterator[Batch]:
        self._refresh_readers(rows)
        reader = self._readers[0]
        if len(self._readers) > 1 or self._tensors[0].dtype is not self.dtypes[0]:
            batches = map(self._gather, split(rows, size))
        elif isinstance(reader, _TorchReader):  # one upload serves all batches
            batches = map(reader.select, reader.upload(rows).split(max(size, 1)))
        else:
            batches = map(reader.take, split(rows, size))
        if self._recoding is not None:
            batches = map(self._recode, batches, split(rows, size))
        if not self._mapped_rows:
            return batches
        self._mapped_rows.verify(rows, lambda: self.extents(rows))
        return iter(list(batches))  # now, since the file could be cut short between two batches

    @functools.cached_property
    def _mapped_rows(self) -> MappedRows:
        return MappedRows([[tensor] for tensor in self._tensors], self.starts)

    def recoded(self, codes: np.ndarray) -> "DenseParts":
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
        renumberings = [part.renumbering for part in self.parts]
        if all(codes is None for codes in renumberings):
            return None
        runs = [np.append(-1, () if codes is None else codes) for codes in renumberings]
        return _Recoding(
            table=to_torch(np.concatenate([run.astype(np.int64) for run in runs])),
            starts=np.cumsum([1, *map(len, runs[:-1])]),
            lengths=np.array([-1 if codes is None else len(codes) for codes in renumberings]),
        )

    def _recode(self, batch: Tensor, rows: np.ndarray) -> Tensor:
        """Look each code of a batch up in the renumbering of the part that its row came from."""
        recoding = self._recoding
        assert recoding is not None
        parts = self.locate(rows)
        starts = cuda.upload(to_torch(recoding.starts[parts]), self.device)
        lengths = cuda.upload(to_torch(recoding.lengths[parts]), self.device)
        is_recoded = (lengths >= 0) & (batch >= 0)
        if batch.is_cpu:  # a GPU is spared the wait, and relies on the clamping below
            nameless = batch[is_recoded & (batch >= lengths)]
            if nameless.numel():
                raise _nameless_code_error(int(nameless[0]))
        codes = batch.long().minimum(lengths - 1).clamp(min=-1)
        table = cuda.upload(recoding.table, self.device)
        return table[starts + codes].where(is_recoded, batch)

    def extents(self, rows: np.ndarray) -> np.ndarray:
        self._refresh_readers(rows)
        rows = rows[self.mapped[self.locate(rows)]]
        extents = [super().extents(rows)]
        for reader, positions in self._by_reader(rows):
            if isinstance(reader, DenseStack):
                extents.append(reader.extents(rows[positions]))
        return np.concatenate(extents)

    @staticmethod
    def _tensors_of(data: PartData) -> Sequence[Tensor]:
        return [as_tensor(data, "a field")]

    def _refresh_readers(self, rows: np.ndarray) -> None:
        """Make new readers if a part that holds some of `rows` began or ceased to be trained."""
        tensors = self._tensors
        visited = dense.few_members(self.starts, rows) or range(len(tensors))
        if self._readers and all(tensors[i].requires_grad is self._trained[i] for i in visited):
            for reader in self._readers:
                reader.refresh(rows)
        else:
            self._make_readers()

    def _make_readers(self) -> None:
        """Give the parts of each type one reader, and one each to those that need torch."""
        tensors = self._tensors
        readers: list[DenseStack | _TorchReader] = []
        reader_numbers = np.empty(len(tensors), np.int64)
        parts_by_dtype: dict[torch.dtype, list[int]] = {}
        for number, tensor in enumerate(tensors):
            if not tensor.requires_grad and dense.is_addressable(tensor):
                parts_by_dtype.setdefault(tensor.dtype, []).append(number)
            else:
                reader_numbers[number] = len(readers)
                readers.append(_TorchReader(tensor, self.starts[number]))
        for numbers in parts_by_dtype.values():
            reader_numbers[numbers] = len(readers)
            readers.append(DenseStack([tensors[i] for i in numbers], self.starts[numbers]))
        self._reader_numbers = reader_numbers
        self._trained = [tensor.requires_grad for tensor in tensors]
        self._readers = readers

    def _by_reader(
        self, rows: np.ndarray
    ) -> Iterator[tuple["DenseStack | _TorchReader", np.ndarray]]:
        """Yield each reader that holds some of `rows`, with their positions."""
        numbers = self._reader_numbers[self.locate(rows)]
        for number in np.unique(numbers).tolist():
            yield self._readers[number], np.flatnonzero(numbers == number)

    def _gather(self, rows: np.ndarray) -> Tensor:
        out = torch.empty((len(rows), *self.row_shape), dtype=self.dtypes[0], device=self.device)
        for reader, positions in self._by_reader(rows):
            piece = reader.take(rows[positions]).to(out.dtype)
            as_signed(out)[cuda.upload(to_torch(positions), self.device)] = as_signed(piece)
        return out


def _nameless_code_error(code: int) -> ValueError:
    return ValueError(f"the label code {code} has no name among its dataset's classes")


class _Recoding(NamedTuple):
    """The renumberings of all parts, in one table."""

    table: Tensor  # each part's new codes, after a -1
    starts: np.ndarray  # where each part's codes begin in `table`
    lengths: np.ndarray  # how many each part has, or -1 if it is not renumbered


class _TorchReader(NamedTuple):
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
