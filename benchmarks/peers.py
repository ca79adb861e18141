"""The loaders that people use today."""

import importlib
import math

import numpy as np
import scipy.sparse
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from benchmarks import workloads
from benchmarks.harness import same

#: The optional packages that a suite has asked for, each with whether it is installed.
ASKED = {}

SLICED_AHEAD = "SciPy, sliced ahead"
ENTRIES_AHEAD = 1 << 20  # that it slices at a time


def optional(name):
    """Return a package that a peer needs, or None after noting that it is missing."""
    try:
        module = importlib.import_module(name)
    except ImportError:
        module = None
    ASKED[name] = module is not None
    return module


def has_real_data():
    """Tell whether the public data sets are at hand, after noting it if they are not."""
    ASKED["the public data sets"] = workloads.DATA.is_dir()
    return workloads.DATA.is_dir()


def bag_product(matrix, dense):
    """Return a SciPy CSR matrix times a tensor, by the fastest product in plain torch."""
    return bag_of_arrays(*arrays_of(matrix), dense)


def arrays_of(matrix):
    """Return the `indptr`, the indices and the values of a SciPy CSR matrix, as tensors."""
    return [torch.from_numpy(array) for array in (matrix.indptr, matrix.indices, matrix.data)]


def bag_of_arrays(indptr, indices, values, dense):
    """Do `bag_product` for a matrix that is given as three tensors."""
    return torch.nn.functional.embedding_bag(
        indices, dense, indptr, mode="sum", per_sample_weights=values, include_last_offset=True
    )


class BagWithKeptTranspose:
    """`embedding_bag` as a product whose gradient is another, on a transpose that was made ahead.

    The matrix and its transpose are each given as their `indptr`, indices and values.
    """

    def __init__(self, arrays, transposed_arrays):
        self.arrays = arrays
        self.transposed_arrays = transposed_arrays

    def __call__(self, dense):
        return _BagBothWays.apply(dense, self)


class _BagBothWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx, dense, matrix):
        ctx.matrix = matrix
        return bag_of_arrays(*matrix.arrays, dense.detach())

    @staticmethod
    def backward(ctx, grad):
        return bag_of_arrays(*ctx.matrix.transposed_arrays, grad), None


def cupyx_sparse():
    """Return CuPy's sparse module, or None where there is none, as on the stand-in GPU."""
    return optional("cupyx.scipy.sparse") if torch.version.cuda else None


def rows_of(X, layout, then=lambda rows: rows):
    """Return the check of a batch whose labels are its row numbers in `X`."""

    def check(x, rows):
        x = x if isinstance(x, torch.Tensor) else x.to_torch()
        expected = wrap(then(X[rows.cpu().numpy()]), layout)
        same((x.coalesce() if layout == "coo" else x).cpu(), expected)

    return check


def wrap(rows, layout):
    """Turn a SciPy CSR batch into a tensor, with no checks and no needless copies."""
    if layout == "scipy":
        return rows
    if layout == "dense":
        return torch.from_numpy(rows.toarray())
    if layout in ("csr", "matrix"):
        arrays = map(torch.from_numpy, (rows.indptr, rows.indices, rows.data))
        return torch.sparse_csr_tensor(*arrays, rows.shape, check_invariants=False)
    coo = rows.tocoo(copy=False)
    indices = torch.from_numpy(np.stack([coo.row, coo.col], dtype=np.int64))
    return torch.sparse_coo_tensor(
        indices, torch.from_numpy(coo.data), rows.shape, is_coalesced=True, check_invariants=False
    )


class Then:
    """A loader whose batches go through one more step, which may also be given their labels."""

    def __init__(self, loader, step, *, with_labels=False):
        self.loader = loader
        self.step = step
        self.with_labels = with_labels

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        for x, y in self.loader:
            yield self.step(x, y.numpy()) if self.with_labels else self.step(x), y


class _Rows(Dataset):
    def __init__(self, X, y):
        self.X = X
        self.y = y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.X[index if isinstance(index, list) else [index]], self.y[index]


class _TunedRows(_Rows):
    def __init__(self, X, y, layout):
        super().__init__(X, y)
        self.layout = layout

    def __getitems__(self, rows):
        rows = np.array(rows)
        return wrap(self.X[rows], self.layout), torch.from_numpy(self.y[rows])


def tuned_scipy(X, y, batch_size, layout="coo"):
    """A `DataLoader` that takes one SciPy slice a batch, wrapped with `torch.from_numpy`."""
    dataset = _TunedRows(X, y, layout)
    return DataLoader(dataset, batch_size, shuffle=True, collate_fn=lambda batch: batch)


class SlicedAhead:
    """A bare loop that has SciPy slice many batches at once, and yields views of that slice.

    With the layout "arrays", a batch is a tuple of its `indptr`, `indices` and values.
    """

    def __init__(self, X, y, batch_size, layout="coo"):
        self.X = X
        self.y = y
        self.batch_size = batch_size
        self.layout = layout
        self.rng = np.random.default_rng(0)
        entries_per_batch = batch_size * X.nnz // len(y)
        self.rows_ahead = batch_size * max(ENTRIES_AHEAD // entries_per_batch, 1)

    def __len__(self):
        return math.ceil(len(self.y) / self.batch_size)

    def __iter__(self):
        order = self.rng.permutation(len(self.y))
        for start in range(0, len(order), self.rows_ahead):
            rows = order[start : start + self.rows_ahead]
            labels = torch.from_numpy(self.y[rows]).split(self.batch_size)
            yield from zip(self._batches_of(self.X[rows]), labels, strict=True)

    def _batches_of(self, ahead):
        for first in range(0, ahead.shape[0], self.batch_size):
            indptr = ahead.indptr[first : first + self.batch_size + 1]
            entries = slice(indptr[0], indptr[-1])
            arrays = indptr - indptr[0], ahead.indices[entries], ahead.data[entries]
            yield self._as_batch(*arrays)

    def _as_batch(self, indptr, indices, values):
        shape = len(indptr) - 1, self.X.shape[1]
        if self.layout == "coo":
            rows = np.repeat(np.arange(shape[0]), np.diff(indptr))
            coordinates = np.stack([rows, indices], dtype=np.int64)
            tensors = torch.from_numpy(coordinates), torch.from_numpy(values)
            return torch.sparse_coo_tensor(
                *tensors, shape, is_coalesced=True, check_invariants=False
            )
        tensors = torch.from_numpy(indptr), torch.from_numpy(indices), torch.from_numpy(values)
        if self.layout == "arrays":
            return tensors
        return torch.sparse_csr_tensor(*tensors, shape, check_invariants=False)


class CoordinatesOnce:
    """A bare loop that shuffles all rows and builds their coordinates once, and splits those."""

    def __init__(self, X, y, batch_size):
        self.X = X
        self.y = y
        self.batch_size = batch_size
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return math.ceil(len(self.y) / self.batch_size)

    def __iter__(self):
        n_rows, n_columns = self.X.shape
        order = self.rng.permutation(n_rows)
        shuffled = self.X[order]
        coordinates = np.empty((2, shuffled.nnz), np.int64)
        coordinates[0] = np.repeat(np.arange(n_rows) % self.batch_size, np.diff(shuffled.indptr))
        coordinates[1] = shuffled.indices
        sizes = np.diff(shuffled.indptr[:-1][:: self.batch_size], append=shuffled.nnz).tolist()
        batches = zip(
            torch.from_numpy(coordinates).split(sizes, 1),
            torch.from_numpy(shuffled.data).split(sizes),
            torch.from_numpy(self.y[order]).split(self.batch_size),
            strict=True,
        )
        for indices, values, labels in batches:
            shape = len(labels), n_columns
            x = torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=True, check_invariants=False
            )
            yield x, labels


def _forum_tensors(rows, labels, *, mended=False):
    coo = rows.tocoo()
    if mended:
        indices = torch.from_numpy(np.stack([coo.row, coo.col], dtype=np.int64))
    else:
        indices = torch.LongTensor((coo.row, coo.col))  # reads the arrays number by number
    x = torch.sparse_coo_tensor(indices, coo.data, coo.shape, check_invariants=False)
    return x, torch.as_tensor(labels)


def batch_sampler(X, y, batch_size, *, mended=False):
    """The forum recipe that slices a batch at a time, with its one slow line `mended` or not."""
    sampler = BatchSampler(RandomSampler(y), batch_size, drop_last=False)

    def collate(batch):
        return _forum_tensors(*batch, mended=mended)

    return DataLoader(_Rows(X, y), batch_size=None, sampler=sampler, collate_fn=collate)


def row_by_row(X, y, batch_size):
    """The forum recipe that slices a row at a time."""

    def collate(samples):
        rows, labels = zip(*samples, strict=True)
        return _forum_tensors(scipy.sparse.vstack(rows), np.array(labels))

    return DataLoader(_Rows(X, y), batch_size, shuffle=True, collate_fn=collate)
