"""Learn cell types from an `.h5ad`, drawing rare types as often as common ones.

    python examples/single_cell.py cells.h5ad --labels cell_type [--layer raw]

For data larger than memory, run `jitsparse convert` first and pass its output, with no options.
"""

import argparse

import torch
from torch.utils.data import Subset, random_split

import jitsparse as js


def normalise(batch):
    """Take logarithms of the stored values, which leaves the zeros as they are."""
    counts, labels = batch
    return counts.log1p(), labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--labels")
    parser.add_argument("--layer")
    cells = js.load(**vars(parser.parse_args()))
    matrix, labels = cells.fields

    torch.manual_seed(0)
    known = (labels >= 0).nonzero()[:, 0]  # cells without a type have the code -1
    train, test = random_split(Subset(cells, known), [0.8, 0.2])
    train_labels = labels[known[train.indices]]
    weights = 1 / torch.bincount(train_labels)[train_labels]

    model = torch.nn.Sequential(
        js.SparseLinear(matrix.shape[1], 64),
        torch.nn.ReLU(),
        torch.nn.Linear(64, len(cells.classes)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    options = {"batch_size": 128, "dtype": torch.float32, "transform": normalise}
    loader = js.SparseLoader(train, weights=weights, **options)
    for _ in range(30):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    with torch.no_grad():
        right = sum(
            int((model(x).argmax(1) == y).sum()) for x, y in js.SparseLoader(test, **options)
        )
    print(f"{len(cells.classes)} types, held-out accuracy: {right / len(test):.3f}")


if __name__ == "__main__":
    main()
