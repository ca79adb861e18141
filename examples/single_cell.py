"""Learn cell types from an `.h5ad`: normalise, choose genes, and draw all types equally often.

    python examples/single_cell.py cells.h5ad --labels cell_type [--layer raw] [--genes 2000]

For data larger than memory, run `jitsparse convert` first and pass its output.
"""

import argparse

import torch
from torch.utils.data import Subset, random_split

import jitsparse as js

BATCHES = {"batch_size": 128, "layout": "matrix", "dtype": torch.float32}


def normalise(counts, genes=slice(None)):
    """Scale each cell to 10,000 counts, keep `genes`, and take logarithms. Zeros stay zeros."""
    x = counts[:, genes] * (1e4 / counts.sum(1))[:, None]
    return x.with_values(x.values.log1p())


def most_variable(cells, count):
    """Return the genes whose normalised counts vary most."""
    total = squares = 0
    for counts, _ in js.SparseLoader(cells, **BATCHES):
        x = normalise(counts)
        total, squares = total + x.sum(0), squares + x.with_values(x.values**2).sum(0)
    variances = squares / len(cells) - (total / len(cells)) ** 2
    return variances.argsort(descending=True)[:count].sort().values


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--labels")
    parser.add_argument("--layer")
    parser.add_argument("--genes", type=int, default=2000)
    options = parser.parse_args()
    cells = js.load(options.path, labels=options.labels, layer=options.layer)
    labels = cells.fields[1]

    torch.manual_seed(0)
    known = (labels >= 0).nonzero()[:, 0]  # cells without a type have the code -1
    train, test = random_split(Subset(cells, known), [0.8, 0.2])
    train_labels = labels[known[train.indices]]
    weights = 1 / torch.bincount(train_labels)[train_labels]
    genes = most_variable(train, options.genes)

    model = torch.nn.Sequential(
        js.SparseLinear(len(genes), 64), torch.nn.ReLU(), torch.nn.Linear(64, len(cells.classes))
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.001)
    loader = js.SparseLoader(train, weights=weights, **BATCHES)
    for _ in range(30):
        for counts, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(normalise(counts, genes)), y).backward()
            optimizer.step()

    with torch.no_grad():
        batches = js.SparseLoader(test, **BATCHES)
        right = sum(int((model(normalise(x, genes)).argmax(1) == y).sum()) for x, y in batches)
    print(f"{len(cells.classes)} types, held-out accuracy: {right / len(test):.3f}")


if __name__ == "__main__":
    main()
