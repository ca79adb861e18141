"""Filling the compile cache ahead of time."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch

from jitsparse._csr import as_csr, matmul, select_rows
from jitsparse._data.dataset import SparseDataset
from jitsparse._data.loader import SparseLoader
from jitsparse._ops.combinations import combinations, rank_combinations, unrank_combinations
from jitsparse._ops.unique import unique


def warm_up(report: Callable[[str], object]) -> None:
    """Run each operation on the common types, serially and in parallel."""
    before = torch.get_num_threads()
    try:
        for threads, kind in ((1, "serial"), (2, "parallel")):
            torch.set_num_threads(threads)
            for name in _exercise():
                report(f"{name}, {kind}")
    finally:
        torch.set_num_threads(before)


def _exercise() -> Iterator[str]:
    rng, size = np.random.default_rng(0), 1024
    for value in np.float32, np.float64:
        matrix = as_csr(np.ones((size, size), value))
        for layout, rows in itertools.product(("coo", "csr", "dense"), (size // 2, size)):
            list(
                SparseLoader(SparseDataset(matrix), rows, True, layout=layout, dtype=torch.float32)
            )
    yield "loading"

    matrix = as_csr(matrix, dtype=torch.float32)
    for sparse in (
        matrix,
        select_rows(matrix, slice(None)),
        select_rows(matrix, slice(None), layout="csr"),
    ):
        matmul(sparse, torch.ones(size, 16, requires_grad=True)).sum().backward()
    yield "matmul"

    for keys in rng.integers(0, 2**62, size**2), rng.random(size**2, np.float32):
        for x in keys[:9], keys, rng.choice(keys[:99], len(keys)), np.full_like(keys, 1):
            unique(x, return_index=True)
    yield "unique"

    for dtype in torch.int64, torch.float32:
        combinations(torch.arange(size, dtype=dtype))
    rank_combinations(unrank_combinations(torch.arange(10**5), size, 2), size)
    yield "combinations"
