"""The packed store on counts: conversion, size, and warm and cold epochs."""

import collections
import gc
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

import jitsparse as js
from benchmarks import annbatch_peer, footprint, peers, workloads
from benchmarks.batches import Then
from benchmarks.harness import OURS, Figure, Repeated, race, race_loaders, same

H5PY, ANNBATCH, SCIPY = "h5py, reading only", "annbatch", "tuned SciPy"
PLAIN, COMPACT = "jitsparse, plain in memory", "jitsparse, compact"
BLOCKS = {"block_size": 64, "buffer_size": 16384}

anndata, h5py = map(peers.optional, ("anndata", "h5py"))


def run(options):
    if not anndata:
        return
    with tempfile.TemporaryDirectory() as name:
        X, folder = workloads.counts(int(25_000 * options.scale)), Path(name)
        paths = [_write_part(X, folder, number) for number in range(4)]
        theirs = None if options.quick else _annbatch(folder / "store.zarr", paths)
        yield from _conversion(options, paths, folder / "packed.npz", theirs)
        yield from _epochs(options, folder, theirs)
        yield _prepared(options, folder)


def _write_part(X, folder, number):
    """Write the cells with 24,000 of the genes, in an order of this file's own."""
    genes = np.random.default_rng(number).permutation(X.shape[1])[:24_000]
    part = anndata.AnnData(scipy.sparse.csr_matrix(X[:, genes].sorted_indices()))
    part.obs_names = [f"{number}-{i}" for i in range(X.shape[0])]
    part.var_names = [f"gene{i}" for i in genes]
    part.write_h5ad(path := folder / f"{number}.h5ad", compression="gzip")
    return path


def _annbatch(store, paths):
    """Return its bytes, and its milliseconds to convert and for warm and cold epochs."""
    python = os.environ.get("ANNBATCH_PYTHON") or (peers.optional(ANNBATCH) and sys.executable)
    if not python:
        return None
    printed = subprocess.check_output([python, "-P", annbatch_peer.__file__, store, *paths])
    ms = [1e3 * float(word) for word in printed.split()]
    size = sum(file.stat().st_size for file in store.rglob("*") if file.is_file())
    return {"bytes": size, "convert": ms[:1], "warm": ms[2:5], "cold": ms[5:]}


def _beside(result, theirs, key):
    if theirs:
        result.ms[ANNBATCH] = median = statistics.median(times := theirs[key])
        result.spread[ANNBATCH] = (max(times) - min(times)) / 2 / median
    return result


def _read_arrays(paths):
    for path in paths:
        with h5py.File(path) as file:
            for name in "indptr", "indices", "data":
                file["X"][name][()]


def _conversion(options, paths, output, theirs):
    def check(name, _):
        atlas, last = js.load(output), anndata.read_h5ad(paths[-1], backed="r")
        found = atlas.select(columns=list(last.var_names))[-50:][0]
        same(found.to_dense(), last.X[len(last) - 50 :].toarray())

    calls = {
        OURS: lambda: js.convert(paths, output, join="outer", packed=True, force=True),
        H5PY: lambda: _read_arrays(paths),
    }
    case = "four gzip `.h5ad` files, outer join"
    result = race(options, "packing", case, calls, {H5PY: 1 / 1.25}, rounds=3, check=check)
    yield _beside(result, theirs, "convert")

    nnz, size = js.load(output).fields[0].nnz, output.stat().st_size
    yield Figure("sizes", "packed", 8 * size / nnz, "bits an entry", 12)
    js.convert(output, compact := output.with_name("compact.npz"), compact=True)
    others = {"gzip `.h5ad`": sum(path.stat().st_size for path in paths)}
    others |= {ANNBATCH: theirs["bytes"]} if theirs else {}
    for name, own in (others | {"compact": compact.stat().st_size}).items():
        yield Figure("sizes", name, 8 * own / nnz, "bits an entry")

    again, free = output.with_name("again.npz"), [shutil.disk_usage(output.parent).free]
    command = "-m", "jitsparse", "convert", *paths, again, "--join=outer", "--packed"
    peak = footprint.anonymous(
        *command, watch=lambda: free.append(shutil.disk_usage(again.parent).free)
    )
    yield Figure("converting", "anonymous memory of the process", peak, "MB", 500)
    spare = (free[0] - min(free)) / size - 1
    yield Figure("converting", "disk space beyond the result, over the result", spare, "×", 1)


class _Cold(Repeated):
    """An epoch over a file that is not in the page cache."""

    def __init__(self, path, order):
        super().__init__(lambda: _epoch(js.load(path), order))
        self.path = path

    def prepare(self):
        gc.collect()  # pages that are still mapped cannot be dropped
        annbatch_peer.drop_from_cache(self.path)


def _epoch(dataset, order):
    loader = js.SparseLoader(dataset, 1024, True, layout="matrix", seed=0, **order)
    return collections.deque(loader, maxlen=1)[0][0].to_torch()


def _epochs(options, folder, theirs):
    packed = js.load(folder / "packed.npz")
    plain = js.SparseDataset(packed.fields[0][:])
    for case, order in ("true shuffle", {}), ("blocks of 64", BLOCKS):
        calls = {
            name: lambda dataset=dataset, order=order: _epoch(dataset, order)
            for name, dataset in {OURS: packed, PLAIN: plain}.items()
        }
        result = race(options, "epochs", f"warm, {case}", calls, {} if order else {PLAIN: 1.2})
        yield _beside(result, order and theirs, "warm")
    del packed, plain, calls
    for case, order in ("true shuffle", {}), ("blocks of 64", BLOCKS):
        files = {OURS: "packed.npz", COMPACT: "compact.npz"}
        calls = {name: _Cold(folder / file, order) for name, file in files.items()}
        result = race(options, "epochs", f"cold, {case}", calls, {COMPACT: 1.5}, rounds=5)
        yield _beside(result, order and theirs, "cold")


def _prepared(options, folder):
    """Choose 2,000 genes, scale by each cell's total, take logs and make the batch dense."""
    X = workloads.whole_counts(workloads.matrix("cells", options.scale))
    genes = np.sort(np.random.default_rng(0).permutation(X.shape[1])[:2000])
    totals, rows = X.sum(1), np.arange(X.shape[0])
    js.save(js.SparseDataset(X, totals, rows), folder / "cells.npz", packed=True)
    view = js.load(folder / "cells.npz").select(columns=genes)

    def ours(batch):
        x, total, rows = batch
        return (x * (1e4 / total)[:, None]).log1p().to_dense(), rows

    def with_scipy(batch, rows):
        kept = batch[:, genes]
        kept.data *= np.repeat(1e4 / totals[rows], np.diff(kept.indptr))
        np.log1p(kept.data, out=kept.data)
        return torch.from_numpy(kept.toarray())

    loaders = {
        OURS: js.SparseLoader(view, 1024, True, layout="matrix", transform=ours),
        SCIPY: Then(peers.tuned_scipy(X, rows, 1024, "scipy"), with_scipy, with_labels=True),
    }

    def check(x, rows):
        same(x, with_scipy(X[rows.numpy()], rows.numpy()))

    case = "prepared, from a view of a packed file"
    return race_loaders(options, "batches", case, loaders, check, {SCIPY: 3.5})
