"""Recommend items from a log of interactions, with a loss over sampled items.

    python examples/recommender.py [log.csv]

The log has a header, then a numeric user id and item id at the start of every line, as MovieLens's
ratings.csv does. Without a file, one is generated. The model is compared with two baselines that
need no training: the items most like those that a user chose, and the most popular ones.
"""

import sys

import numpy as np
import torch

import jitsparse as js

WIDTH = 32
NEGATIVES = 100  # random items for each user in a step
NEIGHBOURS = 100  # similar items that are kept for each item
TOP = 20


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
        rows = torch.arange(len(users))[:, None]
        columns = torch.randint(len(self.items), (len(users), NEGATIVES))
        random = js.CSRMatrix.from_coo(rows, columns, shape=seen.shape)
        positive = js.sampled_matmul(hidden, users, self.items, sparse_grad=True)
        negative = js.sampled_matmul(random, users, self.items, sparse_grad=True)
        rivals = negative.logsumexp(1)[hidden.row_indices()]
        return torch.nn.functional.softplus(rivals - positive.values).mean()


def item_neighbours(chosen):
    """Return the matrix that holds, in each item's row, its cosine with the items most like it."""
    unit = torch.nn.functional.normalize(chosen, dim=0)
    best = js.matmul_topk(unit.T, unit, NEIGHBOURS)
    return js.CSRMatrix.from_topk(best, chosen.shape[1])


@torch.no_grad()
def recall(users, items, train, test):
    """Return the share of held-out items that rank in their user's top unseen ones.

    The scores are `users @ items`.
    """
    top = js.matmul_topk(users, items, TOP, exclude=train)
    recommended = js.CSRMatrix.from_topk(top, test.shape[1])
    hits = test[recommended.row_indices(), recommended.indices]
    return float(hits.sum() / test.nnz)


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

    factors = {
        "model": (model(train), model.items.T),
        "item neighbours": (train, item_neighbours(train)),
        "popularity": (torch.ones(n_users, 1), train.sum(0, keepdim=True)),
    }
    recalls = {name: recall(*pair, train, test) for name, pair in factors.items()}
    for name, share in recalls.items():
        print(f"recall at {TOP}, {name}: {share:.3f}")
    print(f"best on this log: {max(recalls, key=recalls.get)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
