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
    users, items = rng.integers(0, n_users, length), (n_items * rng.random(length) ** 3).astype(int)
    liked = items // n_tastes * n_tastes + users % n_tastes
    return np.stack([users, np.where(rng.random(length) < 0.5, liked, items)], 1) * 7_919 + 10**9


def interactions(users, items, shape):
    ones = torch.ones(len(users))
    pairs = torch.sparse_coo_tensor(
        torch.stack([users, items]), ones, shape, check_invariants=False
    )
    return js.as_csr(pairs)


class Recommender(torch.nn.Module):
    """A user is the mean of the items that they chose."""

    def __init__(self, n_items):
        super().__init__()
        self.history = js.SparseEmbeddingBag(n_items, WIDTH)
        self.items = torch.nn.Parameter(torch.zeros(n_items, WIDTH))

    def forward(self, seen):
        return self.history(seen / seen.sum(1, keepdim=True).clamp(min=1))

    def loss(self, seen):
        """Hide some of each user's items, and tell them apart from random ones."""
        hidden = (torch.rand(seen.nnz) < 0.3).float()
        users, (n_users, n_items) = self(seen.with_values(1 - hidden)), seen.shape
        rows = torch.arange(n_users).repeat_interleave(NEGATIVES)
        random = interactions(rows, torch.randint(n_items, rows.shape), seen.shape)
        positive, negative = (js.sampled_matmul(p, users, self.items) for p in (seen, random))
        rivals = negative.with_values(negative.values.exp()).sum(1).log()[seen.row_indices()]
        return (torch.nn.functional.softplus(rivals - positive.values) * hidden).mean()


@torch.no_grad()
def recall(score, train, test):
    """Return the share of held-out items that rank in their user's top unseen ones."""
    found = 0
    for seen, wanted in js.SparseLoader(js.SparseDataset(train, test), 1024, layout="matrix"):
        scores = score(seen).masked_fill(seen.to_dense() > 0, -torch.inf)
        found += wanted.to_dense().gather(1, scores.topk(min(TOP, seen.shape[1])).indices).sum()
    return found / test.nnz


def main(path=None):
    columns = {"delimiter": ",", "skiprows": 1, "usecols": (0, 1)}
    log = js.unique(np.loadtxt(path, np.int64, **columns) if path else generate(), dim=0)
    (user_ids, users), (item_ids, items) = (js.unique(ids, return_inverse=True) for ids in log.T)
    shape = len(user_ids), len(item_ids)
    print(f"{len(log):,} interactions of {shape[0]:,} users with {shape[1]:,} items")

    torch.manual_seed(0)
    held_out = torch.rand(len(log)) < 0.2
    train, test = (interactions(users[part], items[part], shape) for part in (~held_out, held_out))
    model = Recommender(shape[1])
    optimizer = js.SparseAdam(model.parameters(), 0.03)
    loader = js.SparseLoader(js.SparseDataset(train), 256, shuffle=True, layout="matrix")
    for _ in range(15):
        for (seen,) in loader:
            optimizer.zero_grad()
            model.loss(seen).backward()
            optimizer.step()

    popularity = train.sum(0)
    rankings = {
        "model": lambda seen: model(seen) @ model.items.T,
        "popularity": lambda _: popularity,
    }
    for name, score in rankings.items():
        print(f"recall at {TOP}, {name}: {recall(score, train, test):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
