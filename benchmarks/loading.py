"""The loader against the recipes in peers.py."""

import math
import subprocess
import sys

import numpy as np
import scipy.sparse
import torch
from torch.utils.data import ConcatDataset, DataLoader

import jitsparse as js
from benchmarks import limits, peers, workloads
from benchmarks.harness import LIMIT, OURS, race_loaders

SCIPY = "tuned SciPy"
TARGETS = {
    "table": {"coo": 4, "csr": 4.5, "matrix": 4.5, "dense": 2},
    "cells": {"coo": 4, "csr": 2, "matrix": 2, "dense": 2},
    "text": {"coo": 7, "csr": 6},
}


def _limit(X, loader):
    """Read the matrix once, or write as many bytes as an epoch's batches hold."""
    x = next(iter(loader))[0]
    x = x.to_torch() if isinstance(x, js.CSRMatrix) else x
    entry_bytes = {torch.sparse_coo: 20, torch.sparse_csr: 8}.get(x.layout)
    batch_bytes = x.nbytes if entry_bytes is None else x.values().numel() * entry_bytes
    return limits.moving((X.indices, X.data), written=batch_bytes, times=X.shape[0] // len(x))


def run(options):
    for name, targets in TARGETS.items():
        X = workloads.matrix(name, options.scale)
        y = np.arange(X.shape[0])
        dataset = js.SparseDataset(X, y)
        for layout, target in targets.items():
            yield _case(options, f"{name} → {layout}", X, layout, target)
        if name == "table":
            yield _case(options, "table → coo, batches of 64", X, "coo", target=9, batch_size=64)
            yield _plain_dataloader(options, X, y, dataset)
            yield _recipes(options, X, y, dataset)
            yield _ten_times(options, X, dataset)
            yield _members(options, X, y, dataset)
            yield from _beside_a_busy_process(options, X, dataset)
    yield _wide_join(options)


def _plain_dataloader(options, X, y, dataset):
    loaders = {OURS: DataLoader(dataset, 1024, shuffle=True), SCIPY: peers.tuned_scipy(X, y, 1024)}
    case = "table → coo, plain DataLoader"
    return race_loaders(options, "loader", case, loaders, peers.rows_of(X, "coo"), {SCIPY: 1.6})


def _case(options, case, X, layout, target, batch_size=1024):
    y = np.arange(X.shape[0])
    ours = js.SparseLoader(js.SparseDataset(X, y), batch_size, shuffle=True, layout=layout)
    loaders = {
        OURS: ours,
        SCIPY: peers.tuned_scipy(X, y, batch_size, layout),
        LIMIT: _limit(X, ours),
    }
    if layout != "dense":
        loaders[peers.SLICED_AHEAD] = peers.SlicedAhead(X, y, batch_size, layout)
    return race_loaders(options, "loader", case, loaders, peers.rows_of(X, layout), {SCIPY: target})


def _recipes(options, X, y, dataset):
    loaders = {
        OURS: js.SparseLoader(dataset, 1024, shuffle=True),
        "batch sampler": peers.batch_sampler(X, y, 1024),
        "batch sampler, indices by `from_numpy`": peers.batch_sampler(X, y, 1024, mended=True),
        "row by row": peers.row_by_row(X, y, 1024),
    }
    check = peers.rows_of(X, "coo")
    most = {"batch sampler": 100, "row by row": 30}
    return race_loaders(options, "recipes", "table → coo", loaders, check, most_batches=most)


def _ten_times(options, X, dataset):
    large = scipy.sparse.vstack([X] * 10, format="csr")
    rows = np.arange(large.shape[0]) % X.shape[0]
    loaders = {
        OURS: js.SparseLoader(js.SparseDataset(large, rows), 1024, shuffle=True),
        "jitsparse, a tenth of the rows": js.SparseLoader(dataset, 1024, shuffle=True),
    }
    return race_loaders(options, "rows", "table × 10 → coo", loaders, peers.rows_of(X, "coo"))


def _members(options, X, y, dataset):
    whole = "jitsparse, one matrix"
    step = math.ceil(len(y) / 1000)
    parts = [js.SparseDataset(X[i : i + step], y[i : i + step]) for i in range(0, len(y), step)]
    loaders = {
        name: js.SparseLoader(source, 1024, shuffle=True)
        for name, source in {OURS: ConcatDataset(parts), whole: dataset}.items()
    }
    case = "table as 1,000 concatenated members → coo"
    check = peers.rows_of(X, "coo")
    return race_loaders(options, "members", case, loaders, check, {whole: 1 / 3})


class _OnOneThread:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield from self.loader
        finally:
            torch.set_num_threads(threads)


def _beside_a_busy_process(options, X, dataset):
    loader = js.SparseLoader(dataset, 1024, shuffle=True)
    alone = "jitsparse, one thread"
    loaders = {OURS: loader, alone: _OnOneThread(loader)}
    check = peers.rows_of(X, "coo")
    yield race_loaders(options, "busy", "table → coo, idle", loaders, check, {alone: 1})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            case = "table → coo, one core busy"
            result = race_loaders(options, "busy", case, loaders, check, {alone: 0.7}, rounds=15)
        finally:
            busy.kill()
    yield result


def _wide_join(options):
    """Join members with genes in orders of their own, whose widths add up past 2**24, or do not."""
    width = int(30_000 * options.scale)
    rng = np.random.default_rng(0)
    X = workloads.even_rows(50, width, width // 20)
    names = np.arange(width).astype(str)
    parts = []
    for _ in range(4 if options.quick else 600):
        parts.append(js.SparseDataset(X))
        parts[-1].column_names = rng.permutation(names).tolist()
    fewer = "jitsparse, 500 members"
    loaders = {
        name: js.SparseLoader(js.concat(members), 1024, shuffle=True, drop_last=not options.quick)
        for name, members in {OURS: parts, fewer: parts[:500]}.items()
    }

    def check(x):
        assert x.values().numel() == len(x) * (width // 20)

    case = "600 members of 30,000 columns → coo"
    return race_loaders(options, "wide", case, loaders, check, {fewer: 0.7})
