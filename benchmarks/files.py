"""Mapped files: against memory and scDataset, and in bounded memory."""

import tempfile
from pathlib import Path

import anndata
import h5py
import numpy as np
import scipy.sparse
from scdataset import BlockShuffling, scDataset

import jitsparse as js
from benchmarks import footprint, peers, workloads
from benchmarks.harness import OURS, Figure, race_loaders, same

GIGABYTE = 1000  # MB


def shuffled(dataset, **options):
    return js.SparseLoader(dataset, 1024, shuffle=True, **options)


def run(options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for workload in "table", "cells":
            X = workloads.matrix(workload, options.scale)
            yield _warm(options, workload, X, folder)
        yield from _large(X, folder)


def _warm(options, workload, X, folder):
    in_memory = js.SparseDataset(X, np.arange(X.shape[0]))
    js.save(in_memory, folder / f"{workload}.npz")
    mapped = js.load(folder / f"{workload}.npz")
    same(mapped[:99], in_memory[:99])
    anndata.AnnData(scipy.sparse.csr_matrix(X)).write_h5ad(folder / f"{workload}.h5ad")
    backed = anndata.read_h5ad(folder / f"{workload}.h5ad", backed="r")
    theirs = scDataset(
        backed, BlockShuffling(block_size=16), 1024, fetch_factor=16,
        fetch_callback=lambda cells, rows: cells.X[rows],
        batch_transform=lambda rows: peers.wrap(rows, "coo"),
    )  # fmt: skip
    loaders = {OURS: shuffled(mapped), "in memory": shuffled(in_memory), "scDataset": theirs}
    return race_loaders(
        options, "mapped", f"{workload} → coo", loaders, {"in memory": 0.8, "scDataset": 10}
    )


def _large(X, folder):
    """Convert seven copies of cells, 4.2 GB, and run an epoch over the result."""
    source, target = folder / "large.h5ad", folder / "large.npz"
    with h5py.File(source, "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": (7 * X.shape[0], X.shape[1])})
        group["indptr"] = np.concatenate([[0], np.tile(np.diff(X.indptr), 7).cumsum()])
        for name, array in ("indices", X.indices), ("data", X.data):
            stored = group.create_dataset(name, (7 * X.nnz,), array.dtype)
            for copy in range(7):
                stored[copy * X.nnz : (copy + 1) * X.nnz] = array
    size = f"{source.stat().st_size / 1e9:.1f} GB"
    peak = footprint.anonymous("-m", "jitsparse", "convert", source, target)
    yield Figure(
        "memory",
        f"converting a {size} .h5ad: anonymous memory of the process",
        peak,
        "MB",
        GIGABYTE,
    )
    loader = f"js.SparseLoader(js.load({str(target)!r}), 1024, shuffle=True)"
    code = f"import jitsparse as js\nfor _ in {loader}: pass"
    yield Figure(
        "memory",
        "an epoch over the result, likewise",
        footprint.anonymous("-c", code),
        "MB",
        GIGABYTE,
    )
