"""What people do to a batch after the loader, over whole epochs of cells."""

from functools import partial

import numpy as np
import torch

import jitsparse as js
from benchmarks import peers, workloads
from benchmarks.harness import OURS, race_loaders, same

SCIPY, WITH_TORCH = "tuned SciPy", "SciPy + torch"
LENGTH = 2048  # of a padded row
LOGS = {
    SCIPY: lambda values: torch.from_numpy(np.log1p(values, out=values)),
    WITH_TORCH: lambda values: torch.from_numpy(values).log1p_(),
}


def run(options):
    cells = workloads.matrix("cells", options.scale)
    counts = workloads.whole_counts(cells)
    genes = np.sort(np.random.default_rng(0).permutation(cells.shape[1])[:2000])

    for case, chosen in ("prepared", genes), ("prepared, columns in any order", genes[::-1].copy()):
        steps = {OURS: partial(_prepared, chosen)}
        steps |= {name: partial(_scipy_prepared, log, chosen) for name, log in LOGS.items()}
        yield _race(options, case, counts, steps, {SCIPY: 3.5})

    steps = {OURS: lambda x: (x * _factors(x)).log1p().values}
    steps |= {name: partial(_scipy_normalised, log) for name, log in LOGS.items()}
    yield _race(options, "scaled by row and log1p, sparse", counts, steps, {SCIPY: 2})

    targets = {SCIPY: 3, WITH_TORCH: 3}
    steps = {OURS: lambda x: x.to_padded(LENGTH), SCIPY: _numpy_padded, WITH_TORCH: _torch_padded}
    yield _race(options, "padded by column", cells, steps, targets)

    steps = {
        OURS: lambda x: x.to_padded(LENGTH, order="value"),
        SCIPY: _numpy_ranked,
        WITH_TORCH: _torch_ranked,
    }
    for case, X in ("padded by value", cells), ("padded by value, whole counts", counts):
        yield _race(options, case, X, steps, targets, most_batches={WITH_TORCH: 12})


def _race(options, case, X, steps, targets, most_batches=None):
    """Time each contender's loader, followed by its step on every batch."""
    y = np.arange(X.shape[0])
    loaders = {}
    for name, step in steps.items():
        if name == OURS:
            loader = js.SparseLoader(js.SparseDataset(X, y), 1024, shuffle=True, layout="matrix")
        else:
            loader = peers.tuned_scipy(X, y, 1024, "scipy")
        loaders[name] = peers.Then(loader, step)

    def check(result, rows):
        same(result, steps[SCIPY](X[rows.numpy()]))

    return race_loaders(
        options, "batches", case, loaders, check, targets, most_batches=most_batches
    )


def _factors(x):
    return 1e4 / x.sum(1, keepdim=True)


def _prepared(genes, x):
    return (x[:, genes] * _factors(x)).log1p().to_dense()


def _scipy_normalised(log, rows):
    return _scipy_scaled(log, rows, rows)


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
    pairs[:, 0] = rows.indices
    pairs[:, 1] = -rows.data.view(np.int32)
    packed = np.zeros(mask.shape, np.int64)
    packed[mask] = pairs.view(np.int64)[:, 0]
    packed[:, : lengths.max()].sort(1)
    values = np.negative(packed.view(np.int32)[:, 1::2]).view(np.float32)
    packed &= 2**32 - 1
    return tuple(map(torch.from_numpy, (packed, values, mask)))


def _torch_padded(rows):
    mask = torch.arange(LENGTH) < torch.from_numpy(np.diff(rows.indptr))[:, None]
    columns = torch.zeros(mask.shape, dtype=torch.int64)
    columns.masked_scatter_(mask, torch.from_numpy(rows.indices).long())
    values = torch.zeros(mask.shape).masked_scatter_(mask, torch.from_numpy(rows.data))
    return columns, values, mask


def _torch_ranked(rows):
    columns, values, mask = _torch_padded(rows)
    values, order = values.sort(descending=True, stable=True)
    return columns.gather(1, order), values, mask
