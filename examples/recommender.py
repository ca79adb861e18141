"""Recommend items from a log of interactions, with a loss over sampled items.

    python examples/recommender.py [log.csv]

The log has a header, then a numeric user id and item id at the start of every line, as MovieLens's
ratings.csv does. Without a file, one is generated.
"""

import sys

import numpy as np
import torch

import jitsparse as js

WIDTH, NEGATIVES, TOP = 32, 100, 20


def generate(n_users=5_000, n_items=3_000, n_tastes=30, length=150_000):
    """Make a log in which half of a user's choices follow their taste, and the rest popularity."""
    rng = np.random.default_rng(0)
    users = rng.integers(0, n_users, length)
    items = (n_items * rng.random(length) ** 3).astype(int)
    liked = items // n_tastes * n_tastes + users % n_tastes
    chosen = np.where(rng.random(length) < 0.5, liked, items)
    return np.stack([users, chosen], 1) * 7_919 + 10**9  # real ids are not consecutive


class Recommender(torch.nn.Module):
    """A user is the mean of the items that they chose."""

    def __init__(self, n_items):
        super().__init__()
        self.history = js.SparseEmbeddingBag(n_items, WIDTH, mode="mean")
        self.items = torch.nn.Parameter(torch.zeros(n_items, WIDTH))

    def forward(self, seen):
        return self.history(seen)

    def loss(self, seen):
        """Hide some of each user's items, and tell them apart from random ones."""
        is_hidden = torch.rand(seen.nnz) < 0.3
        hidden = seen.filter(is_hidden)
        users = self(seen.filter(~is_hidden))
        rows = torch.arange(len(users)).repeat_interleave(NEGATIVES)
        columns = torch.randint(len(self.items), rows.shape)
        random = js.CSRMatrix.from_coo(rows, columns, shape=seen.shape)
        positive = js.sampled_matmul(hidden, users, self.items, sparse_grad=True)
        negative = js.sampled_matmul(random, users, self.items, sparse_grad=True)
        rivals = negative.with_values(negative.values.exp()).sum(1).log()[hidden.row_indices()]
        return torch.nn.functional.softplus(rivals - positive.values).mean()


@torch.no_grad()
def recall(score, train, test):
    """Return the share of held-out items that rank in their user's top unseen ones."""
    hits = 0
    for seen, wanted in js.SparseLoader(js.SparseDataset(train, test), 1024, layout="matrix"):
        _, top = js.topk(score(seen), TOP, exclude=seen)
        users, places = (top >= 0).nonzero().T  # a user may have seen nearly everything
        hits += wanted[users, top[users, places]].sum()
    return hits / test.nnz


def main(path=None):
    columns = {"delimiter": ",", "skiprows": 1, "usecols": (0, 1)}
    log = np.loadtxt(path, np.int64, **columns) if path else generate()
    users, items = (js.unique(ids, return_inverse=True)[1] for ids in log.T)
    chosen = js.CSRMatrix.from_coo(users, items, duplicates="max")
    n_users, n_items = chosen.shape
    print(f"{chosen.nnz:,} interactions of {n_users:,} users with {n_items:,} items")

    torch.manual_seed(0)
    held_out = torch.rand(chosen.nnz) < 0.2
    train, test = chosen.filter(~held_out), chosen.filter(held_out)
    model = Recommender(n_items)
    optimizer = js.SparseAdam(model.parameters(), 0.03, weight_decay=0.1)
    loader = js.SparseLoader(js.SparseDataset(train), 256, shuffle=True, layout="matrix")
    for _ in range(15):
        for (seen,) in loader:
            optimizer.zero_grad()
            model.loss(seen).backward()
            optimizer.step()

    popularity = train.sum(0)
    rankings = {
        "model": lambda seen: model(seen) @ model.items.T,
        "popularity": lambda seen: popularity.expand(seen.shape),
    }
    for name, score in rankings.items():
        print(f"recall at {TOP}, {name}: {recall(score, train, test):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
