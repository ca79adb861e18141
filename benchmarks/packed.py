"""The packed store on counts: conversion, size, and warm and cold epochs."""

import contextlib
import gc
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

import jitsparse as js
from benchmarks import annbatch_peer, footprint, peers, workloads
from benchmarks.harness import OURS, Figure, Repeated, last_of, race, race_loaders, same

H5PY, SCIPY, MAPPED = "h5py, reading only", "tuned SciPy", "SciPy on mapped `.npy`"
PLAIN, COMPACT = "jitsparse, plain in memory", "jitsparse, compact"
BLOCKS = {"block_size": 64, "buffer_size": 16384}

anndata, h5py = map(peers.optional, ("anndata", "h5py"))


def run(options):
    if not anndata:
        return
    with tempfile.TemporaryDirectory() as name:
        X = workloads.counts(int(25_000 * options.scale))
        folder = Path(name)
        paths = [_write_part(X, folder, number) for number in range(4)]
        with _annbatch(options, folder / "store.zarr", paths) as annbatch:
            yield from _conversion(options, paths, folder / "packed.npz", annbatch)
            yield from _epochs(options, folder, annbatch)
        yield _prepared(options, folder)


def _write_part(X, folder, number):
    """Write the cells with 24,000 of the genes, in an order of this file's own."""
    genes = np.random.default_rng(number).permutation(X.shape[1])[:24_000]
    part = anndata.AnnData(scipy.sparse.csr_matrix(X[:, genes].sorted_indices()))
    part.obs_names = [f"{number}-{i}" for i in range(X.shape[0])]
    part.var_names = [f"gene{i}" for i in genes]
    path = folder / f"{number}.h5ad"
    part.write_h5ad(path, compression="gzip")
    return path


@contextlib.contextmanager
def _annbatch(options, store, paths):
    """Yield annbatch's process and its name with its version, or None if it is not installed."""
    python = os.environ.get("ANNBATCH_PYTHON") or (peers.optional("annbatch") and sys.executable)
    if options.quick or not python:
        yield None
        return
    with contextlib.closing(annbatch_peer.Annbatch(python, store, paths)) as annbatch:
        annbatch.name = f"annbatch {annbatch.ask('version')}"
        yield annbatch


def _read_arrays(paths):
    for path in paths:
        with h5py.File(path) as file:
            for name in "indptr", "indices", "data":
                file["X"][name][()]


def _conversion(options, paths, output, annbatch):
    def check(name, _):
        atlas = js.load(output)
        last = anndata.read_h5ad(paths[-1], backed="r")
        last_cells = atlas.select(columns=list(last.var_names))[-50:][0]
        same(last_cells.to_dense(), last.X[len(last) - 50 :].toarray())

    calls = {
        OURS: lambda: js.convert(paths, output, join="outer", packed=True, force=True),
        H5PY: lambda: _read_arrays(paths),
    }
    if annbatch:  # its epochs are checked below
        calls[annbatch.name] = lambda: annbatch.ask("convert")
    case = "four gzip `.h5ad` files, outer join"
    yield race(options, "packing", case, calls, {H5PY: 1 / 1.25}, rounds=3, check=check)

    nnz, size = js.load(output).fields[0].nnz, output.stat().st_size
    yield Figure("sizes", "packed", 8 * size / nnz, "bits an entry", at_most=12)
    compact = output.with_name("compact.npz")
    js.convert(output, compact, compact=True)
    others = {"gzip `.h5ad`": sum(path.stat().st_size for path in paths)}
    if annbatch:
        files = [file for file in annbatch.store.rglob("*") if file.is_file()]
        others[annbatch.name] = sum(file.stat().st_size for file in files)
    for name, n_bytes in (others | {"compact": compact.stat().st_size}).items():
        yield Figure("sizes", name, 8 * n_bytes / nnz, "bits an entry")

    again = output.with_name("again.npz")
    free = [shutil.disk_usage(output.parent).free]
    command = "-m", "jitsparse", "convert", *paths, again, "--join=outer", "--packed"
    peak = footprint.anonymous(
        *command, watch=lambda: free.append(shutil.disk_usage(again.parent).free)
    )
    yield Figure("converting", "anonymous memory of the process", peak, "MB", at_most=500)
    spare = (free[0] - min(free)) / size - 1
    yield Figure(
        "converting", "disk space beyond the result, over the result", spare, "×", at_most=1
    )


class Cold(Repeated):
    """An epoch over a file or folder that is not in the page cache."""

    def __init__(self, path, epoch):
        super().__init__(epoch)
        self.path = path

    def prepare(self):
        gc.collect()  # pages that are still mapped cannot be dropped
        annbatch_peer.drop_from_cache(self.path)


def _loader(dataset, order):
    return js.SparseLoader(dataset, 1024, shuffle=True, layout="matrix", seed=0, **order)


def _epoch(dataset, order):
    """Run an epoch, and return its last batch."""
    (last,) = last_of(_loader(dataset, order))
    return last.to_torch()


def _scipy_epoch(folder, shape, batches):
    """Slice mapped `.npy` files with SciPy, in the order of our loader. Return the last batch."""
    matrix = scipy.sparse.csr_array(shape, dtype=np.float32)
    for name in "indptr", "indices", "data":  # assigned, since the constructor would read them
        setattr(matrix, name, np.load(folder / f"{name}.npy", mmap_mode="r"))
    for rows in batches:
        last = matrix[rows]
    return peers.wrap(last, "csr")


def _epochs(options, folder, annbatch):
    matrix = js.load(folder / "packed.npz").fields[0][:]
    plain = js.SparseDataset(matrix)
    mapped = folder / "mapped"
    mapped.mkdir()
    for name in "indptr", "indices", "data":
        np.save(mapped / f"{name}.npy", getattr(matrix.to_scipy(), name))
    if annbatch:
        annbatch.ask("open")
        assert annbatch.ask("totals") == [matrix.shape[0], matrix.values.sum(dtype=torch.float64)]

    for case, order in ("true shuffle", {}), ("blocks of 64", BLOCKS):
        numbers = js.SparseDataset(np.arange(len(plain)))
        batches = [rows.numpy() for (rows,) in _loader(numbers, order)]
        # By contender, its file and its epoch.
        stored = {
            OURS: (folder / "packed.npz", partial(_file_epoch, folder / "packed.npz", order)),
            COMPACT: (folder / "compact.npz", partial(_file_epoch, folder / "compact.npz", order)),
            MAPPED: (mapped, partial(_scipy_epoch, mapped, matrix.shape, batches)),
        }
        if annbatch and order:
            stored[annbatch.name] = annbatch.store, partial(annbatch.ask, "epoch")
        expected = _epoch(plain, order)

        def check(name, last, expected=expected):
            if not name.startswith("annbatch"):
                same(last, expected)

        warm = {name: epoch for name, (_, epoch) in stored.items() if name != COMPACT}
        warm[PLAIN] = partial(_epoch, plain, order)
        targets = {} if order else {PLAIN: 1.2}
        yield race(options, "epochs", f"warm, {case}", warm, targets, check=check)
        cold = {name: Cold(path, epoch) for name, (path, epoch) in stored.items()}
        yield race(options, "epochs", f"cold, {case}", cold, {COMPACT: 1.5}, rounds=5, check=check)


def _file_epoch(path, order):
    return _epoch(js.load(path), order)


def _prepared(options, folder):
    """Choose 2,000 genes, scale by each cell's total, take logs and make the batch dense."""
    X = workloads.whole_counts(workloads.matrix("cells", options.scale))
    genes = np.sort(np.random.default_rng(0).permutation(X.shape[1])[:2000])
    totals = X.sum(1)
    rows = np.arange(X.shape[0])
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
        OURS: js.SparseLoader(view, 1024, shuffle=True, layout="matrix", transform=ours),
        SCIPY: peers.Then(peers.tuned_scipy(X, rows, 1024, "scipy"), with_scipy, with_labels=True),
    }

    def check(x, rows):
        same(x, with_scipy(X[rows.numpy()], rows.numpy()))

    case = "prepared, from a view of a packed file"
    return race_loaders(options, "batches", case, loaders, check, {SCIPY: 3.5})
