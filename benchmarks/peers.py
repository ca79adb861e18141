"""The loaders that people use today."""

import importlib

import numpy as np
import scipy.sparse
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from benchmarks import workloads
from benchmarks.harness import same

#: The optional packages that a suite has asked for, each with whether it is installed.
ASKED = {}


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
    return torch.nn.functional.embedding_bag(
        torch.from_numpy(matrix.indices),
        dense,
        torch.from_numpy(matrix.indptr),
        mode="sum",
        per_sample_weights=torch.from_numpy(matrix.data),
        include_last_offset=True,
    )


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
    """The one to beat: one SciPy slice a batch, wrapped with `torch.from_numpy`."""
    dataset = _TunedRows(X, y, layout)
    return DataLoader(dataset, batch_size, shuffle=True, collate_fn=lambda batch: batch)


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
