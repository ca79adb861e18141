"""Filling the compile cache ahead of time."""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from jitsparse._csr import CSRMatrix, as_csr, matmul, sampled_matmul, select_rows
from jitsparse._data.dataset import SparseDataset, concat
from jitsparse._io import load, save
from jitsparse._loader.loader import SparseLoader
from jitsparse._nn import SparseAdam, SparseEmbeddingBag, SparseLinear
from jitsparse._ops.combinations import combinations, rank_combinations, unrank_combinations
from jitsparse._ops.unique import unique
from jitsparse._runtime import memory

SIZE = 1024  # rows and columns, which is enough work for two threads


def warm_up(report: Callable[[str], object]) -> None:
    """Run each operation on the common types, serially and in parallel."""
    before = torch.get_num_threads()
    try:
        for threads, kind in ((1, "serial"), (2, "parallel")):
            torch.set_num_threads(threads)
            for job in _loading, _files, _batches, _products, _layers, _unique, _combinations:
                job()
                report(f"{job.__name__[1:]}, {kind}")
    finally:
        torch.set_num_threads(before)


def _matrix(width: int = SIZE, dtype: type = np.float32) -> CSRMatrix:
    """Return a matrix whose first `SIZE` columns are full."""
    import scipy.sparse

    full = np.tile(np.arange(width) < SIZE, (SIZE, 1))
    return as_csr(scipy.sparse.csr_array(full, dtype=dtype))


def _epochs(dataset: SparseDataset, *layouts: str) -> None:
    for layout, rows in itertools.product(layouts, (len(dataset) // 2, len(dataset))):
        list(SparseLoader(dataset, rows, True, layout=layout, dtype=torch.float32))


def _loading() -> None:
    wide = memory.LARGE // (4 * SIZE)  # such dense batches are written past the cache
    for dtype in np.float32, np.float64:
        _epochs(SparseDataset(_matrix(dtype=dtype)), "coo", "csr", "dense")
        select_rows(large := _matrix(wide, dtype), slice(None), layout="dense", dtype=torch.float32)
        _epochs(SparseDataset(large), "dense")
    for labels in np.zeros(SIZE**2 // 4, np.int64), np.zeros((SIZE, SIZE), np.float32):
        _epochs(concat([SparseDataset(labels)] * 2), "coo")
    _epochs(SparseDataset(as_csr(np.ones((8 * SIZE, 1), np.float32)), ["a"] * 8 * SIZE), "coo")
    for columns in np.arange(0, SIZE, 2), np.arange(SIZE)[::-1]:
        _epochs(SparseDataset(_matrix()).select(columns=columns), "matrix", "dense")


def _files() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        text, stored = Path(folder, "a.mtx"), Path(folder, "a.npz")
        text.write_text("%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 1\n")
        load(text)
        dataset = SparseDataset(_matrix())
        for compact in False, True:
            save(dataset, stored, compact=compact)
            _epochs(load(stored), "coo", "matrix", "dense")


def _batches() -> None:
    x = _matrix()
    x[:, ::2], x[:, ::-1], x.T, x.sum(0), x / x.sum(1)[:, None], x.row_indices(), x.to_dense()
    x.to_padded(SIZE), x.to_padded(SIZE, order="value")


def _products() -> None:
    matrix, narrow = _matrix(), torch.ones(SIZE, 16, requires_grad=True)
    for layout in "matrix", "coo":
        matmul(select_rows(matrix, slice(None), layout=layout), narrow).sum().backward()
    sampled_matmul(matrix, narrow, narrow)


def _layers() -> None:
    matrix = _matrix(8 * SIZE)  # a weight this large is multiplied in blocks
    with torch.random.fork_rng([]):
        layers = SparseLinear(8 * SIZE, 128), SparseEmbeddingBag(8 * SIZE, 128)
    for layer, layout in itertools.product(layers, ("matrix", "coo")):
        layer(select_rows(matrix, slice(None), layout=layout)).sum().backward()
        SparseAdam(layer.parameters()).step()
        layer.zero_grad()


def _unique() -> None:
    rng, n = np.random.default_rng(0), SIZE**2
    for keys in rng.integers(0, 2**62, n), rng.standard_normal(n, np.float32):
        for x in keys[:9], keys, np.sort(keys), rng.choice(keys[:99], n), np.full_like(keys, 1):
            unique(x, return_index=True)
    ids = rng.integers(0, n // 4, n)
    ids[-1] = n  # the sample misses it
    for x in ids, ids[: n // 32]:
        unique(x, return_index=True), unique(x, return_counts=True)


def _combinations() -> None:
    for dtype in torch.int64, torch.float32:
        combinations(torch.arange(SIZE, dtype=dtype))
    rank_combinations(unrank_combinations(torch.arange(10**5), SIZE, 2), SIZE)
