"""Train a variational autoencoder on counts, once sparsely and once on dense torch.

    python examples/vae.py cells.h5ad --batch donor

The decoder is told each cell's batch, and the counts follow a negative binomial distribution.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import jitsparse as js

HIDDEN, LATENT = 128, 10


def sparse_likelihood(log_mean, counts, log_theta):
    return -js.losses.negative_binomial_nll_loss(log_mean, counts, log_theta, reduction="rows")


def dense_likelihood(log_mean, counts, log_theta):
    options = {"logits": log_mean - log_theta, "validate_args": False}
    return torch.distributions.NegativeBinomial(log_theta.exp(), **options).log_prob(counts).sum(1)


class VAE(nn.Module):
    def __init__(self, n_genes, n_batches, likelihood):
        super().__init__()
        self.encoder = nn.Sequential(
            js.SparseLinear(n_genes, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 2 * LATENT)
        )
        self.hidden = nn.Linear(LATENT, HIDDEN)
        self.batches = nn.Embedding(n_batches, HIDDEN)
        self.genes = nn.Linear(HIDDEN, n_genes)
        self.log_theta = nn.Parameter(torch.zeros(n_genes))
        self.likelihood = likelihood

    def forward(self, counts, batch):
        """Return each cell's log-likelihood, and its divergence from the prior."""
        mean, log_variance = self.encoder(counts.log1p()).chunk(2, 1)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        shares = self.genes((self.hidden(z) + self.batches(batch)).relu()).log_softmax(1)
        log_mean = shares + counts.sum(1, keepdim=True).clamp(min=1).log()
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum(1) / 2
        return self.likelihood(log_mean, counts, self.log_theta), divergence


def fit(train, test, batch_key, epochs, layout, likelihood):
    """Return the held-out log-likelihood of a cell, and the cells a second of the last epoch."""
    torch.manual_seed(0)
    model = VAE(len(train.column_names), len(train.categories[batch_key]), likelihood)
    optimizer = torch.optim.Adam(model.parameters(), 0.002, fused=True)
    batches = {"batch_size": 256, "layout": layout, "dtype": torch.float32, "seed": 0}
    loader = js.SparseLoader(train, shuffle=True, **batches)
    for _ in range(epochs):
        start = time.perf_counter()
        for cells in loader:
            optimizer.zero_grad()
            fitted, divergence = model(cells["X"], cells[batch_key])
            (divergence - fitted).mean().backward()
            optimizer.step()
    speed = len(train) / (time.perf_counter() - start)
    with torch.no_grad():
        test_loader = js.SparseLoader(test, **batches)
        held_out = [model(cells["X"], cells[batch_key])[0] for cells in test_loader]
    return torch.cat(held_out).mean(), speed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--batch", required=True, help="the column of obs that holds the batch")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "atlas.npz")
        fields = ["X", f"obs/{options.batch}"]
        js.convert(options.paths, path, join="outer", fields=fields, packed=True)
        cells = js.load(path)
        is_test = torch.arange(len(cells)) % 10 == 0
        train, test = cells.select(~is_test), cells.select(is_test)
        for name, layout, likelihood in [
            ("sparse", "matrix", sparse_likelihood),
            ("dense", "dense", dense_likelihood),
        ]:
            held_out, speed = fit(train, test, options.batch, options.epochs, layout, likelihood)
            print(f"{name}: held-out log-likelihood {held_out:.1f}, {speed:,.0f} cells a second")


if __name__ == "__main__":
    main()
