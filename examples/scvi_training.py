"""Train scvi-tools' own `SCVI` from sparse batches, and compare it with the stock model.

    python examples/scvi_training.py cells.h5ad --batch donor

Two of scvi-tools' extension points do it: a data module, and a module with a loss of its own. The
weights are those of a stock `SCVI`, so they load into one for any later analysis.
"""

import argparse
import tempfile
import time
from pathlib import Path

import anndata
import lightning
import scvi
import torch

import jitsparse as js

BATCH_SIZE = 128
SMALLEST_MEAN = 1e-8  # scvi-tools adds the same before it takes a logarithm


class SparseLikelihood:
    """Stands in for the zero-inflated negative binomial distribution that the decoder gives."""

    def __init__(self, distribution, log_theta):
        self.distribution = distribution
        self.log_theta = log_theta

    def log_prob(self, counts):
        """Return each cell's log-likelihood, as a column for scvi-tools to sum."""
        log_mean = (self.distribution.mu + SMALLEST_MEAN).log()
        zero_logits = self.distribution.zi_logits
        losses = js.losses.negative_binomial_nll_loss(
            log_mean, counts, self.log_theta, zero_logits=zero_logits, reduction="rows"
        )
        return -losses[:, None]


class SparseVAE(scvi.module.VAE):
    """The module of `SCVI` with its default likelihood and dispersion, for sparse counts."""

    def loss(self, tensors, inference_outputs, generative_outputs, kl_weight=1.0):
        likelihood = SparseLikelihood(generative_outputs["px"], log_theta=self.px_r)
        return super().loss(
            tensors, inference_outputs, generative_outputs | {"px": likelihood}, kl_weight
        )


class SparseCells(lightning.LightningDataModule):
    """Gives the dicts that `SCVI` expects, from a dataset with the field `X` and a batch key."""

    def __init__(self, cells, batch_key):
        super().__init__()
        self.cells = cells.select(fields=["X", batch_key])
        self.batch_key = batch_key

    def as_scvi_batch(self, batch):
        codes = batch[self.batch_key][:, None]
        return {"X": batch["X"], "batch": codes, "labels": torch.zeros_like(codes)}

    def train_dataloader(self):
        options = {"layout": "matrix", "dtype": torch.float32, "transform": self.as_scvi_batch}
        return js.SparseLoader(self.cells, BATCH_SIZE, shuffle=True, **options)


def stock_model(adata, batch_key):
    scvi.model.SCVI.setup_anndata(adata, batch_key=batch_key)
    torch.manual_seed(0)
    return scvi.model.SCVI(adata)


def sparse_model(cells, batch_key):
    """Return an `SCVI` for a dataset. Its set-up reads `obs` and `var`, but not all counts."""
    model = stock_model(cells.to_anndata(lazy=True), batch_key)
    sizes = model.summary_stats
    module = SparseVAE(n_input=sizes.n_vars, n_batch=sizes.n_batch, n_labels=sizes.n_labels)
    module.load_state_dict(model.module.state_dict())
    model.module = module
    return model


def seconds_to_train(model, epochs, **options):
    start = time.perf_counter()
    model.train(epochs, accelerator="cpu", enable_progress_bar=False, **options)
    return time.perf_counter() - start


def last_elbo(model):
    return -model.history["elbo_train"].iloc[-1, 0]


@torch.no_grad()
def loss_on(module, batch):
    """Return the loss of one batch, with the same noise each time."""
    torch.manual_seed(0)
    _, _, losses = module.eval()(batch)
    return losses.loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--batch", required=True, help="the column of obs that holds the batch")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    scvi.settings.verbosity = "ERROR"

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        packed = Path(folder, "atlas.npz")
        js.convert(options.path, packed, fields=["X", f"obs/{options.batch}"], packed=True)
        cells = js.load(packed)
        data = SparseCells(cells, options.batch)
        seconds_to_train(sparse_model(cells, options.batch), 1, datamodule=data)  # to compile
        ours = sparse_model(cells, options.batch)
        our_seconds = seconds_to_train(ours, options.epochs, datamodule=data)
        batch = next(iter(data.train_dataloader()))

    stock = stock_model(anndata.read_h5ad(options.path), options.batch)
    stock_seconds = seconds_to_train(stock, options.epochs, train_size=1.0, batch_size=BATCH_SIZE)
    n_cells = len(cells) * options.epochs
    print(f"jitsparse: {n_cells / our_seconds:,.0f} cells a second, ELBO {last_elbo(ours):.1f}")
    print(f"stock: {n_cells / stock_seconds:,.0f} cells a second, ELBO {last_elbo(stock):.1f}")

    stock.module.load_state_dict(ours.module.state_dict())
    dense_batch = batch | {"X": batch["X"].to_dense()}
    print(f"our loss on one batch: {loss_on(ours.module, batch):.3f}")
    print(f"the stock loss with our weights: {loss_on(stock.module, dense_batch):.3f}")


if __name__ == "__main__":
    main()
