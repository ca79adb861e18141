"""Train a classifier through SparseLoader, then time the loader beside tuned SciPy.

Run it with `make demo [DATA=file] [LABELS=column]`.
"""

import argparse
import math
import sys

import numpy as np
import scipy.sparse
import torch
from tqdm import tqdm

import jitsparse as js
from benchmarks import harness, peers

BATCH_SIZE, STEPS = 1024, 300


def generate(n_rows=100_000, n_words=5_000, length=60, n_topics=10):
    """Make documents in which one word in six comes from the vocabulary of their topic."""
    rng = np.random.default_rng(0)
    topics = rng.integers(0, n_topics, n_rows)
    words_per_topic = n_words // n_topics
    words = rng.integers(0, n_words, (n_rows, length), np.int32)
    telling = words[:, : length // 6]
    telling[:] = topics[:, None] * words_per_topic + telling % words_per_topic
    indptr = np.arange(n_rows + 1, dtype=np.int32) * length
    counts = np.ones(words.size, np.float32), words.ravel(), indptr
    return js.SparseDataset(scipy.sparse.csr_array(counts, (n_rows, n_words)), topics)


def load(path, labels):
    """Return a file's matrix and labels: its only ones, or the first that name classes."""
    dataset = js.load(path, labels=labels)
    if len(dataset.fields) == 1 and path.lower().endswith(".h5ad"):
        dataset = js.load(path, fields=["X", "obs/*"])
    fields = dataset.fields if isinstance(dataset.fields, dict) else dict(enumerate(dataset.fields))
    first, *others = fields
    if len(others) == 1:
        return fields[first], fields[others[0]]
    for name, classes in dataset.categories.items():
        if 1 < len(classes) < len(dataset):
            print(f"Using the labels in {name!r}; choose others with LABELS=column")
            return (fields[first], fields[name]) if name in fields else load(path, name)
    raise ValueError(f"{path} has no labels to learn; LABELS=column names those of an .h5ad")


def train(dataset, n_outputs):
    model = js.SparseLinear(dataset.dataset.fields[0].shape[1], n_outputs)
    optimizer = torch.optim.Adam(model.parameters(), 0.02, fused=True)
    loader = js.SparseLoader(
        dataset, BATCH_SIZE, shuffle=True, layout="matrix", dtype=torch.float32
    )
    epochs = math.ceil(STEPS / len(loader))
    with tqdm(total=epochs * len(loader), desc="training", unit="batch") as bar:
        for _ in range(epochs):
            for x, y in loader:
                optimizer.zero_grad()
                if isinstance(y, js.CSRMatrix):  # several labels a row
                    loss = js.losses.binary_cross_entropy_with_logits(model(x), y)
                else:
                    loss = torch.nn.functional.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
                bar.update()
    return model


@torch.no_grad()
def accuracy(model, dataset):
    """Return how often the best-scored class is a label of the row."""
    right = 0
    for x, y in js.SparseLoader(dataset, BATCH_SIZE, dtype=torch.float32):
        guesses = model(x).argmax(1)
        if y.is_sparse:
            right += int(y.to_dense().gather(1, guesses[:, None]).sum())
        else:
            right += int((guesses == y).sum())
    return right / len(dataset)


def compare_loaders(matrix):
    X = matrix[:].to_scipy()
    ids = np.arange(matrix.shape[0])
    loaders = {
        harness.OURS: js.SparseLoader(js.SparseDataset(matrix, ids), BATCH_SIZE, shuffle=True),
        "tuned SciPy": peers.tuned_scipy(X, ids, BATCH_SIZE),
    }
    check = peers.rows_of(X, "coo")
    result = harness.race_loaders(harness.Options(), "", "", loaders, check, rounds=5)
    for name, ms in result.ms.items():
        print(f"{name:>17}: {1000 / ms:,.0f} batches a second")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a file that jitsparse.load reads, with labels")
    parser.add_argument("--labels", help="the column of an .h5ad's obs to learn")
    options = parser.parse_args()
    try:
        matrix, y = load(options.data, options.labels) if options.data else generate().fields
    except (OSError, ValueError) as error:
        sys.exit(f"demo: {error}")
    if isinstance(y, js.CSRMatrix):
        n_outputs = y.shape[1]
    else:
        classes, y = np.unique(y, return_inverse=True)
        n_outputs = len(classes)
    print(f"{matrix.shape[0]:,} rows, {matrix.shape[1]:,} columns, {n_outputs} classes")

    torch.manual_seed(0)
    training, held_out = torch.utils.data.random_split(js.SparseDataset(matrix, y), [0.8, 0.2])
    print(f"held-out accuracy: {accuracy(train(training, n_outputs), held_out):.3f}")
    compare_loaders(matrix)


if __name__ == "__main__":
    main()
