"""Learn cell types from several `.h5ad` files, hold a donor out, and write predictions into `obs`.

    python examples/single_cell.py a.h5ad b.h5ad --labels cell_type --donor donor [--output folder]

The files may differ in their genes. Without `--donor`, a fifth of the cells is held out.
"""

import argparse
import tempfile
from pathlib import Path

import anndata
import pandas as pd
import torch

import jitsparse as js

BATCHES = {"batch_size": 128, "layout": "matrix", "dtype": torch.float32}


def normalise(counts, genes=slice(None)):
    """Scale each cell to 10,000 counts, keep `genes`, and take logarithms. Zeros stay zeros."""
    x = counts[:, genes] * (1e4 / counts.sum(1))[:, None]
    return x.with_values(x.values.log1p())


def most_variable(cells, count):
    """Return the genes whose normalised counts vary most."""
    total = squares = 0
    for counts, *_ in js.SparseLoader(cells, **BATCHES):
        x = normalise(counts)
        total, squares = total + x.sum(0), squares + x.with_values(x.values**2).sum(0)
    variances = squares / len(cells) - (total / len(cells)) ** 2
    return variances.argsort(descending=True)[:count].sort().values


def fit(cells, genes, n_types):
    """Train a classifier, drawing rare types as often as common ones."""
    model = torch.nn.Sequential(
        js.SparseLinear(len(genes), 64), torch.nn.ReLU(), torch.nn.Linear(64, n_types)
    )
    optimizer, types = torch.optim.Adam(model.parameters(), 0.001), cells.fields[1]
    loader = js.SparseLoader(cells, weights=1 / torch.bincount(types)[types], **BATCHES)
    for _ in range(30):
        for counts, y, *_ in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(normalise(counts, genes)), y).backward()
            optimizer.step()
    return model


def predict(atlas, options):
    """Return each cell's predicted type, by the cell's name."""
    types, names = atlas.fields[1], atlas.categories[options.labels]
    held_out = atlas.fields[2] == 0 if options.donor else torch.rand(len(atlas)) < 0.2
    known = types >= 0  # cells without a type have the code -1
    train = atlas.select(known & ~held_out)
    genes = most_variable(train, options.genes)
    model = fit(train, genes, len(names))
    with torch.no_grad():
        batches = js.SparseLoader(atlas, **BATCHES)
        codes = torch.cat([model(normalise(counts, genes)).argmax(1) for counts, *_ in batches])
    accuracy = (codes == types)[known & held_out].float().mean()
    print(f"{len(atlas):,} cells of {len(names)} types, held-out accuracy: {accuracy:.3f}")
    return pd.Series(pd.Categorical.from_codes(codes.numpy(), names), list(atlas.row_names))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--labels", required=True, help="the column of obs that holds the types")
    parser.add_argument("--donor", help="the column whose first category is held out")
    parser.add_argument("--layer")
    parser.add_argument("--genes", type=int, default=2000)
    parser.add_argument("--output", type=Path, help="a new folder for copies with predictions")
    options = parser.parse_args()
    if options.output:
        options.output.mkdir()

    torch.manual_seed(0)
    labels = [options.labels, *filter(None, [options.donor])]
    with tempfile.TemporaryDirectory() as folder:
        joined = Path(folder, "atlas.npz")
        js.convert(
            options.paths, joined, join="outer", compact=True, labels=labels, layer=options.layer
        )
        predicted = predict(js.load(joined), options)

    for path in options.paths if options.output else ():
        adata = anndata.read_h5ad(path)
        own, predicted = predicted[: adata.n_obs], predicted[adata.n_obs :]  # barcodes can recur
        adata.obs["predicted"] = own  # pandas matches the cells by name
        adata.write_h5ad(options.output / path.name)


if __name__ == "__main__":
    main()
