"""What people do to a batch after the loader, over whole epochs of cells."""

from functools import partial

import numpy as np
import torch

import jitsparse as js
from benchmarks import peers, workloads
from benchmarks.harness import OURS, race_loaders, same

SCIPY, WITH_TORCH, LENGTH = "tuned SciPy", "SciPy + torch", 2048
LOGS = {
    SCIPY: lambda values: torch.from_numpy(np.log1p(values, out=values)),
    WITH_TORCH: lambda values: torch.from_numpy(values).log1p_(),
}


class Then:
    def __init__(self, loader, step, with_labels=False):
        self.loader = loader
        self.step = lambda x, y: step(x, y.numpy()) if with_labels else step(x)

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return ((self.step(x, y), y) for x, y in self.loader)


def run(options):
    cells = workloads.matrix("cells", options.scale)
    counts = workloads.whole_counts(cells)
    genes = np.sort(np.random.default_rng(0).permutation(cells.shape[1])[:2000])
    for case, chosen in ("prepared", genes), ("prepared, columns in any order", genes[::-1].copy()):
        yield _case(
            options, case, counts, 3.5,
            lambda x, chosen=chosen: _log1p(x[:, chosen] * _factors(x)).to_dense(),
            {name: partial(_scipy_prepared, log, chosen) for name, log in LOGS.items()},
        )  # fmt: skip
    yield _case(
        options, "scaled by row and log1p, sparse", counts, 2,
        lambda x: _log1p(x * _factors(x)).values,
        {name: lambda rows, log=log: _scipy_scaled(log, rows, rows) for name, log in LOGS.items()},
    )  # fmt: skip
    yield _case(
        options, "padded by column", cells, 3, lambda x: x.to_padded(LENGTH),
        {SCIPY: _numpy_padded, WITH_TORCH: _torch_padded},
    )  # fmt: skip
    for case, X in ("padded by value", cells), ("padded by value, whole counts", counts):
        yield _case(
            options, case, X, 3, lambda x: x.to_padded(LENGTH, order="value"),
            {SCIPY: _numpy_ranked, WITH_TORCH: _torch_ranked},
        )  # fmt: skip


def _case(options, case, X, target, ours, theirs):
    y = np.arange(X.shape[0])
    loader = js.SparseLoader(js.SparseDataset(X, y), 1024, shuffle=True, layout="matrix")
    loaders = {OURS: Then(loader, ours)}
    for name, step in theirs.items():
        loaders[name] = Then(peers.tuned_scipy(X, y, 1024, "scipy"), step)
    targets = dict.fromkeys(theirs if "padded" in case else [SCIPY], target)
    cuts = {WITH_TORCH: 12} if "by value" in case else None

    def check(result, rows):
        same(result, theirs[SCIPY](X[rows.numpy()]))

    return race_loaders(options, "batches", case, loaders, check, targets, cuts)


def _factors(x):
    return (1e4 / x.sum(1))[:, None]


def _log1p(x):
    return x.with_values(x.values.log1p())


def _scipy_scaled(log, kept, rows):
    """Scale and log the values of `kept` in place."""
    kept.data *= np.repeat(1e4 / rows.sum(1), np.diff(kept.indptr))
    return log(kept.data)


def _scipy_prepared(log, genes, rows):
    kept = rows[:, genes]
    _scipy_scaled(log, kept, rows)
    return torch.from_numpy(kept.toarray())


# The peers below rely on what holds for cells: no row is too long, and all values are positive.


def _numpy_padded(rows):
    mask = np.arange(LENGTH, dtype=np.int32) < np.diff(rows.indptr)[:, None]
    columns, values = np.zeros(mask.shape, np.int64), np.zeros(mask.shape, np.float32)
    columns[mask], values[mask] = rows.indices, rows.data
    return tuple(map(torch.from_numpy, (columns, values, mask)))


def _numpy_ranked(rows):
    """Sort values and columns packed into one integer, which NumPy does in vector registers."""
    lengths = np.diff(rows.indptr)
    mask = np.arange(LENGTH, dtype=np.int32) < lengths[:, None]
    pairs = np.empty((rows.nnz, 2), np.int32)
    pairs[:, 0], pairs[:, 1] = rows.indices, -rows.data.view(np.int32)
    packed = np.zeros(mask.shape, np.int64)
    packed[mask] = pairs.view(np.int64)[:, 0]
    packed[:, : lengths.max()].sort(1)
    values = np.negative(packed.view(np.int32)[:, 1::2]).view(np.float32)
    packed &= 2**32 - 1
    return tuple(map(torch.from_numpy, (packed, values, mask)))


def _torch_padded(rows):
    mask = torch.arange(LENGTH) < torch.from_numpy(np.diff(rows.indptr))[:, None]
    arrays = torch.from_numpy(rows.indices).long(), torch.from_numpy(rows.data)
    return *(a.new_zeros(mask.shape).masked_scatter_(mask, a) for a in arrays), mask


def _torch_ranked(rows):
    columns, values, mask = _torch_padded(rows)
    values, order = values.sort(descending=True, stable=True)
    return columns.gather(1, order), values, mask
