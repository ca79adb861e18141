"""Train scvi-tools' own `SCVI` from sparse batches, and compare it with the stock model.

    python examples/scvi_training.py cells.h5ad --batch donor

Two of scvi-tools' extension points do it: a data module, and a module with a loss of its own. The
weights are those of a stock `SCVI`, so they load into one for any later analysis. Training stops
early on held-out cells, and the latent vectors of all cells go into a file beside the atlas.
"""

import argparse
import time
from pathlib import Path

import anndata
import lightning
import numpy as np
import scvi
import torch

import jitsparse as js

BATCH_SIZE = 128
VALIDATION_SHARE = 0.1
PATIENCE = 10  # epochs without a better validation loss, after which training stops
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
    """Gives the dicts that `SCVI` expects, from a dataset with the field `X`.

    The batch codes are the model's own, since it numbers strings, integers and bools alike.
    """

    def __init__(self, cells, model, validation_share=VALIDATION_SHARE):
        super().__init__()
        codes = model.adata_manager.get_from_registry("batch").astype(np.int64)
        fields = {"X": cells.fields["X"], "batch": codes, "labels": np.zeros_like(codes)}
        self.cells = js.SparseDataset(fields)
        order = np.random.default_rng(0).permutation(len(cells))
        n_held_out = int(validation_share * len(cells))
        self.validation_rows, self.training_rows = np.split(order, [n_held_out])

    def loader(self, rows=None, *, shuffle=False):
        cells = self.cells.select(rows)
        return js.SparseLoader(cells, BATCH_SIZE, shuffle, layout="matrix", dtype=torch.float32)

    def train_dataloader(self):
        return self.loader(self.training_rows, shuffle=True)

    def val_dataloader(self):
        return self.loader(self.validation_rows)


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


def save_latent_vectors(model, data, cells, path):
    """Write each cell's latent vector into a file that `with_fields` joins to the atlas."""
    latent = model.get_latent_representation(dataloader=data.loader())
    results = js.SparseDataset({"X_scVI": latent})
    results.row_names = cells.row_names
    js.save(results, path)


def train(name, model, n_cells, most_epochs, **options):
    stopping = {"early_stopping": True, "early_stopping_patience": PATIENCE}
    seconds = seconds_to_train(model, most_epochs, **stopping, **options)
    epochs = len(model.history["elbo_train"])
    speed = n_cells * epochs / seconds
    print(f"{name}: {epochs} epochs, {speed:,.0f} cells a second, ELBO {last_elbo(model):.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--batch", required=True, help="the column of obs that holds the batch")
    parser.add_argument("--epochs", type=int, default=10, help="the most to train for")
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for the results")
    options = parser.parse_args()
    scvi.settings.verbosity = "ERROR"

    atlas, latent = options.output / "atlas.npz", options.output / "latent.npz"
    js.convert(options.path, atlas, fields=["X", f"obs/{options.batch}"], packed=True)
    cells = js.load(atlas)
    first_model = sparse_model(cells, options.batch)
    data = SparseCells(cells, first_model)
    seconds_to_train(first_model, 1, datamodule=data)  # to compile
    ours = sparse_model(cells, options.batch)
    train("jitsparse", ours, len(cells), options.epochs, datamodule=data)
    save_latent_vectors(ours, data, cells, latent)
    annotated = cells.with_fields(js.load(latent)).to_anndata(lazy=True)
    print(f"latent vectors of shape {annotated.obsm['X_scVI'].shape} are in {latent}")

    stock = stock_model(anndata.read_h5ad(options.path), options.batch)
    sizes = {"train_size": 1 - VALIDATION_SHARE, "batch_size": BATCH_SIZE}
    train("stock", stock, len(cells), options.epochs, **sizes)

    stock.module.load_state_dict(ours.module.state_dict())
    batch = next(iter(data.train_dataloader()))
    dense_batch = batch | {"X": batch["X"].to_dense()}
    print(f"our loss on one batch: {loss_on(ours.module, batch):.3f}")
    print(f"the stock loss with our weights: {loss_on(stock.module, dense_batch):.3f}")
    difference = np.abs(annotated.obsm["X_scVI"] - stock.get_latent_representation()).max()
    print(f"the stock latent vectors with our weights differ by {difference:.1e}")


if __name__ == "__main__":
    main()
