"""The loader against the recipes in peers.py."""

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
    entry = {torch.sparse_coo: 20, torch.sparse_csr: 8}.get(x.layout)
    size = x.nbytes if entry is None else x.values().numel() * entry
    return limits.moving((X.indices, X.data), size, X.shape[0] // len(x))


def run(options):
    for name, targets in TARGETS.items():
        X = workloads.matrix(name, options.scale)
        y = np.arange(X.shape[0])
        dataset = js.SparseDataset(X, y)
        for layout, target in targets.items():
            yield _case(options, f"{name} → {layout}", X, y, dataset, layout, 1024, target)
        if name == "table":
            yield _case(options, "table → coo, batches of 64", X, y, dataset, "coo", 64, 9)
            loaders = {OURS: DataLoader(dataset, 1024, True), SCIPY: peers.tuned_scipy(X, y, 1024)}
            yield race_loaders(
                options,
                "loader",
                "table → coo, plain DataLoader",
                loaders,
                peers.rows_of(X, "coo"),
                {SCIPY: 1.6},
            )
            yield _recipes(options, X, y, dataset)
            yield _ten_times(options, X, dataset)
            yield _members(options, X, y, dataset)
            yield from _beside_a_busy_process(options, X, dataset)
    yield _wide_join(options)


def _case(options, case, X, y, dataset, layout, batch_size, target):
    ours = js.SparseLoader(dataset, batch_size, shuffle=True, layout=layout)
    loaders = {
        OURS: ours,
        SCIPY: peers.tuned_scipy(X, y, batch_size, layout),
        LIMIT: _limit(X, ours),
    }
    return race_loaders(options, "loader", case, loaders, peers.rows_of(X, layout), {SCIPY: target})


def _recipes(options, X, y, dataset):
    loaders = {
        OURS: js.SparseLoader(dataset, 1024, shuffle=True),
        "batch sampler": peers.batch_sampler(X, y, 1024),
        "batch sampler, indices by `from_numpy`": peers.batch_sampler(X, y, 1024, mended=True),
        "row by row": peers.row_by_row(X, y, 1024),
    }
    check, cuts = peers.rows_of(X, "coo"), {"batch sampler": 100, "row by row": 30}
    return race_loaders(options, "recipes", "table → coo", loaders, check, cuts=cuts)


def _ten_times(options, X, dataset):
    large = scipy.sparse.vstack([X] * 10, format="csr")
    rows = np.arange(large.shape[0]) % X.shape[0]
    loaders = {
        OURS: js.SparseLoader(js.SparseDataset(large, rows), 1024, shuffle=True),
        "jitsparse, a tenth of the rows": js.SparseLoader(dataset, 1024, shuffle=True),
    }
    return race_loaders(options, "rows", "table × 10 → coo", loaders, peers.rows_of(X, "coo"))


def _members(options, X, y, dataset):
    step, whole = -(-len(y) // 1000), "jitsparse, one matrix"
    parts = [js.SparseDataset(X[i : i + step], y[i : i + step]) for i in range(0, len(y), step)]
    loaders = {
        name: js.SparseLoader(source, 1024, shuffle=True)
        for name, source in {OURS: ConcatDataset(parts), whole: dataset}.items()
    }
    case, check = "table as 1,000 concatenated members → coo", peers.rows_of(X, "coo")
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
    loader, alone = js.SparseLoader(dataset, 1024, shuffle=True), "jitsparse, one thread"
    loaders, check = {OURS: loader, alone: _OnOneThread(loader)}, peers.rows_of(X, "coo")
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
    width, rng = int(30_000 * options.scale), np.random.default_rng(0)
    X, names, parts = workloads.even_rows(50, width, width // 20), np.arange(width).astype(str), []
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
