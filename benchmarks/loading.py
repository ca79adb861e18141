"""The loader against the recipes in peers.py."""

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader

import jitsparse as js
from benchmarks import peers, workloads
from benchmarks.harness import LIMIT, OURS, race_loaders, same

SCIPY = "tuned SciPy"
TARGETS = {
    "table": {"coo": 4, "csr": 4.5, "dense": 2},
    "cells": {"coo": 4, "csr": 2, "dense": 2},
    "text": {"coo": 7, "csr": 6},
}


class Filling:
    """The limit: fill as many fresh bytes as each of a loader's batches holds."""

    def __init__(self, loader):
        x, self.count = next(iter(loader))[0], len(loader)
        entry = {torch.sparse_coo: 20, torch.sparse_csr: 8}.get(x.layout)
        self.words = x.numel() if entry is None else x.values().numel() * entry // 4

    def __len__(self):
        return self.count

    def __iter__(self):
        return (np.ones(self.words, np.float32) for _ in range(self.count))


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
                options, "loader", "table → coo, plain DataLoader", loaders, {SCIPY: 1.6}
            )
            yield _recipes(options, X, y, dataset)
            yield _ten_times(options, dataset)
            yield _members(options, X, y, dataset)


def _case(options, case, X, y, dataset, layout, batch_size, target):
    ours = js.SparseLoader(dataset, batch_size, shuffle=True, layout=layout)
    x, rows = next(iter(ours))
    same(x, peers.wrap(X[rows.numpy()], layout))
    loaders = {OURS: ours, SCIPY: peers.tuned_scipy(X, y, batch_size, layout), LIMIT: Filling(ours)}
    return race_loaders(options, "loader", case, loaders, {SCIPY: target})


def _recipes(options, X, y, dataset):
    loaders = {
        OURS: js.SparseLoader(dataset, 1024, shuffle=True),
        "batch sampler": peers.batch_sampler(X, y, 1024),
        "row by row": peers.row_by_row(X, y, 1024),
    }
    limits = {"batch sampler": 100, "row by row": 30}
    return race_loaders(options, "recipes", "table → coo", loaders, {"batch sampler": 100}, limits)


def _ten_times(options, dataset):
    large = workloads.matrix("table", 10 * options.scale)
    loaders = {
        OURS: js.SparseLoader(
            js.SparseDataset(large, np.arange(large.shape[0])), 1024, shuffle=True
        ),
        "a tenth of the rows": js.SparseLoader(dataset, 1024, shuffle=True),
    }
    return race_loaders(options, "rows", "table × 10 → coo", loaders)


def _members(options, X, y, dataset):
    step = -(-len(y) // 1000)
    parts = [js.SparseDataset(X[i : i + step], y[i : i + step]) for i in range(0, len(y), step)]
    loaders = {
        name: js.SparseLoader(source, 1024, shuffle=True, seed=0)
        for name, source in {OURS: ConcatDataset(parts), "one matrix": dataset}.items()
    }
    same(*(next(iter(loader)) for loader in loaders.values()))
    case = "table as 1,000 concatenated members → coo"
    return race_loaders(options, "members", case, loaders, {"one matrix": 1 / 3})
