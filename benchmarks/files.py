"""Mapped files: against memory and scDataset, and in bounded memory."""

import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

import jitsparse as js
from benchmarks import footprint, peers, workloads
from benchmarks.harness import OURS, Figure, last_of, race, race_loaders

GIGABYTE = 1000  # MB
IN_MEMORY = "jitsparse, in memory"

anndata, scdataset = map(peers.optional, ("anndata", "scdataset"))


def shuffled(dataset, **options):
    return js.SparseLoader(dataset, 1024, shuffle=True, **options)


def run(options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for workload in "table", "cells":
            X = workloads.matrix(workload, options.scale)
            yield from _warm(options, workload, X, folder)
        if anndata:
            yield from _large(X, folder)


def _warm(options, workload, X, folder):
    in_memory = js.SparseDataset(X, np.arange(X.shape[0]))
    js.save(in_memory, folder / f"{workload}.npz")
    loaders = {OURS: shuffled(js.load(folder / f"{workload}.npz")), IN_MEMORY: shuffled(in_memory)}
    case = f"{workload} → coo"
    check = peers.rows_of(X, "coo")
    source = folder / f"{workload}.h5ad"
    if anndata and scdataset:
        cells = anndata.AnnData(scipy.sparse.csr_matrix(X))
        cells.obs["row"] = np.arange(X.shape[0])
        cells.write_h5ad(source)
        loaders["scDataset"] = _scdataset(source)
    yield race_loaders(options, "mapped", case, loaders, check, {IN_MEMORY: 0.8, "scDataset": 10})
    if "scDataset" in loaders:

        def converted():
            js.convert(source, folder / "converted.npz", labels="row", force=True)
            return shuffled(js.load(folder / "converted.npz"))

        def check_last(_, batch):
            check(*batch)

        calls = {
            OURS: lambda: last_of(converted()),
            IN_MEMORY: lambda: last_of(shuffled(js.load(source, labels="row"))),
            "scDataset": lambda: last_of(_scdataset(source)),
            "read_h5ad and SciPy": lambda: last_of(_read_whole(source)),
        }
        yield race(options, "converted", case, calls, rounds=3, check=check_last)


def _read_whole(path):
    cells = anndata.read_h5ad(path)
    return peers.tuned_scipy(cells.X, cells.obs["row"].to_numpy(), 1024)


def _scdataset(path):
    return scdataset.scDataset(
        anndata.read_h5ad(path, backed="r"),
        scdataset.BlockShuffling(block_size=16),
        1024,
        fetch_factor=16,
        fetch_callback=lambda cells, rows: (cells.X[rows], np.asarray(rows)),
        batch_callback=lambda fetched, rows: (fetched[0][rows], fetched[1][rows]),
        batch_transform=lambda batch: (peers.wrap(batch[0], "coo"), torch.from_numpy(batch[1])),
    )


def _large(X, folder):
    """Convert seven copies of cells, 4.2 GB, and run an epoch over the result."""
    import h5py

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
    case = f"converting a {size} .h5ad: anonymous memory of the process"
    yield Figure("memory", case, peak, "MB", at_most=GIGABYTE)
    loader = f"js.SparseLoader(js.load({str(target)!r}), 1024, shuffle=True)"
    peak = footprint.anonymous("-c", f"import jitsparse as js\nfor _ in {loader}: pass")
    yield Figure("memory", "an epoch over the result, likewise", peak, "MB", at_most=GIGABYTE)
