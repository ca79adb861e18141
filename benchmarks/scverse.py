"""Underneath scanpy and scvi-tools: lazy arithmetic, a streamed pipeline, and steps of `SCVI`."""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

import jitsparse as js
from benchmarks import footprint, losses, peers, workloads
from benchmarks.harness import OURS, Figure, no_check, race, same

READ_FIRST = "jitsparse, reading it all first"
READ_LAZY = "anndata's lazy reading"
STOCK = "stock scvi-tools"
AT_ENTRIES = "scvi-tools, with a loss at the entries in torch"
CONVERTING = "jitsparse, converting first"
COPIES = 8  # of 25,000 cells
CELLS_PER_CHUNK = 2500  # that anndata reads at a time, as our blocks hold about as many

anndata = peers.optional("anndata")


def run(options):
    if not anndata:
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_atlas(options, folder)
        yield from _lazy_statistics(options, folder / "atlas.npz")
        yield _opening(options, folder)
        if peers.optional("scanpy"):
            yield from _scanpy(options, folder)
    if peers.optional("scvi"):
        yield from _scvi(options)


def _write_atlas(options, folder):
    """Write the same cells as `.h5ad`, with and without gzip, and as a packed file."""
    X = workloads.counts(int(25_000 * options.scale))
    stacked = scipy.sparse.csr_matrix(scipy.sparse.vstack([X] * COPIES))
    adata = anndata.AnnData(stacked)
    adata.write_h5ad(folder / "gzip.h5ad", compression="gzip")
    adata.write_h5ad(folder / "uncompressed.h5ad")
    js.convert(folder / "uncompressed.h5ad", folder / "atlas.npz", fields=["X"], packed=True)


def variances(counts, factors):
    return (counts * factors).log1p().var(0)


def _lazy_statistics(options, path):
    counts = js.load(path).fields["X"]
    factors = 1e4 / counts.sum(1, keepdim=True)
    calls = {
        OURS: lambda: variances(counts, factors),
        READ_FIRST: lambda: variances(counts[:], factors),
    }
    yield race(options, "lazy", "`(A * k).log1p().var(0)`", calls, {READ_FIRST: 1}, rounds=3)
    code = (
        f"import jitsparse as js; A = js.load({str(path)!r}).fields['X']; "
        "(A * (1e4 / A.sum(1, keepdim=True))).log1p().var(0)"
    )
    peak = footprint.anonymous("-c", code)
    yield Figure(
        "streaming", "`(A * k).log1p().var(0)`: the whole process", peak, "MB", at_most=400
    )


def _opening(options, folder):
    """Compare two files of as many rows and columns, one of which has no entries."""
    full = js.load(folder / "atlas.npz")
    empty = scipy.sparse.csr_array(full.fields["X"].shape, dtype=np.float32)
    js.save(full.with_fields(X=empty), folder / "empty.npz", packed=True)

    def look_at(path):
        atlas = js.load(path)
        return repr(atlas), atlas.to_anndata(lazy=True)

    calls = {
        OURS: partial(look_at, folder / "atlas.npz"),
        "jitsparse, no entries": partial(look_at, folder / "empty.npz"),
    }
    return race(
        options, "opening", "`load`, `repr` and `to_anndata(lazy=True)`", calls, check=no_check
    )


def stream_ours(folder):
    from examples.scanpy_pipeline import analyse

    adata = js.load(Path(folder, "atlas.npz")).to_anndata(lazy=True)
    return analyse(adata, n_genes=2000, n_components=50)


def _convert_and_stream(folder):
    js.convert(folder / "gzip.h5ad", folder / "atlas.npz", fields=["X"], packed=True, force=True)
    return stream_ours(folder)


def _stream_theirs(path):
    import h5py

    from examples.scanpy_pipeline import analyse

    with h5py.File(path) as file:
        obs, var = (anndata.io.read_elem(file[name]) for name in ("obs", "var"))
        X = anndata.experimental.read_elem_lazy(file["X"], chunks=(CELLS_PER_CHUNK, len(var)))
        return analyse(anndata.AnnData(X, obs, var), n_genes=2000, n_components=50)


def _scanpy(options, folder):
    expected = {}

    def check(name, result):
        explained = torch.tensor(result.uns["pca"]["variance"].tolist())
        same(expected.setdefault(OURS, explained), explained)

    calls = {
        OURS: partial(stream_ours, folder),
        CONVERTING: partial(_convert_and_stream, folder),
        READ_LAZY: partial(_stream_theirs, folder / "gzip.h5ad"),
        f"{READ_LAZY}, uncompressed": partial(_stream_theirs, folder / "uncompressed.h5ad"),
    }
    case = "QC, normalising, variable genes and PCA"
    yield race(options, "scanpy", case, calls, {READ_LAZY: 1.5}, rounds=2, check=check)
    peak = footprint.anonymous("-m", "benchmarks.scverse", folder)
    yield Figure("streaming", "scanpy's pipeline: the whole process", peak, "MB", at_most=1500)


def _scvi(options):
    X = workloads.counts(256 if options.quick else 2560, 500 if options.quick else 25_000)
    commonest = np.sort(np.argsort(-X.sum(0))[: X.shape[1] * 2 // 25])
    for case, counts, target in ("2,000 genes", X[:, commonest], 2), ("25,000 genes", X, 2.8):
        adata = anndata.AnnData(scipy.sparse.csr_matrix(counts))
        adata.obs["batch"] = np.array(["a", "b"])[np.arange(len(adata)) % 2]
        yield _scvi_steps(options, f"`SCVI` on {case}", adata, target)
    if peers.has_real_data():
        adata = anndata.read_h5ad(workloads.DATA / "pbmc_two_batches.h5ad")
        yield _scvi_steps(options, "`SCVI` on pbmc", adata[: 256 if options.quick else None].copy())


def _model_with_loss_at_entries(adata):
    """Return an `SCVI` whose likelihood is its value at zeros, corrected at the entries."""
    import scvi

    from examples import scvi_training

    class Likelihood:
        def __init__(self, distribution, log_theta):
            self.log_mean = (distribution.mu + scvi_training.SMALLEST_MEAN).log()
            self.zero_logits = distribution.zi_logits
            self.log_theta = log_theta

        def log_prob(self, counts):
            rows, columns = counts.nonzero(as_tuple=True)
            entries = rows, columns, counts[rows, columns]
            return losses.row_likelihoods_at_entries(
                self.log_mean, entries, self.log_theta, self.zero_logits
            )[:, None]

    class Module(scvi.module.VAE):
        def loss(self, tensors, inference_outputs, generative_outputs, kl_weight=1.0):
            outputs = generative_outputs | {"px": Likelihood(generative_outputs["px"], self.px_r)}
            return super().loss(tensors, inference_outputs, outputs, kl_weight)

    model = scvi_training.stock_model(adata, "batch")
    model.module.__class__ = Module
    return model


def _scvi_steps(options, case, adata, target=None):
    """Time whole calls of `train`, with Lightning's own work."""
    import scvi

    from examples import scvi_training

    scvi.settings.verbosity = "ERROR"
    cells = js.from_anndata(adata, fields=["X", "obs/batch"])
    ours = scvi_training.sparse_model(cells, "batch")
    data = scvi_training.SparseCells(cells, ours, validation_share=0)
    stock = scvi_training.stock_model(adata, "batch")
    batch = next(iter(data.train_dataloader()))
    our_loss = scvi_training.loss_on(ours.module, batch)
    dense_adata = anndata.AnnData(scipy.sparse.csr_array(adata.X).toarray(), adata.obs.copy())
    at_entries = _model_with_loss_at_entries(dense_adata)
    for peer in stock, at_entries:
        peer_loss = scvi_training.loss_on(peer.module, batch | {"X": batch["X"].to_dense()})
        assert abs(our_loss / peer_loss - 1) < 1e-4

    epochs = 1 if options.quick else 2
    train = scvi_training.seconds_to_train
    calls = {
        OURS: partial(train, ours, epochs, datamodule=data),
        STOCK: partial(train, stock, epochs, train_size=1.0),
        AT_ENTRIES: partial(train, at_entries, epochs, train_size=1.0),
    }
    if scipy.sparse.issparse(adata.X):
        dense_stock = scvi_training.stock_model(dense_adata, "batch")
        calls[f"{STOCK}, on dense counts"] = partial(train, dense_stock, epochs, train_size=1.0)
    steps = epochs * len(data.train_dataloader())
    targets = {STOCK: target} if target else {}
    with warnings.catch_warnings(action="ignore"):
        return race(options, "scvi", case, calls, targets, steps=steps, rounds=5, check=no_check)


if __name__ == "__main__":
    stream_ours(sys.argv[1])
