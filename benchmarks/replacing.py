"""The slow lines that users come with, each beside the best that torch or SciPy can do."""

import numpy as np
import scipy.sparse
import torch
from torch.utils.data import DataLoader, TensorDataset

import jitsparse as js
from benchmarks import combinations, ordinary, peers, unique, workloads
from benchmarks.harness import OURS, Repeated, race, race_loaders, same

TABLE = "replacing"
SPARSE_TENSOR = "`DataLoader` over a sparse tensor"
COLLATE = "a collate function that slices once"
ROW_BY_ROW = "a collate function that slices row by row"
SPLIT = "coordinates built once, and `split`"
SPARSE_MM = "`torch.sparse.mm`"
UNIQUE = "`torch.unique`"
COMBINATIONS = "`torch.combinations`"
BATCH_SIZE = 256


def run(options):
    if peers.has_real_data() and peers.optional("sklearn"):
        X, y = ordinary.read_intents(options)
        yield _loading(options, scipy.sparse.csr_array(X).sorted_indices(), y)
        yield _unique(options, X)
        yield _product(options)
    yield _combinations(options)


def _loading(options, X, y):
    numbers = np.arange(len(y))
    tensors = TensorDataset(peers.wrap(X, "coo"), torch.from_numpy(numbers))

    def stack(samples):
        return [torch.stack(field) for field in zip(*samples, strict=True)]

    def check(batch, rows):
        same(batch.to_dense(), X[rows.numpy()].toarray())

    loaders = {
        OURS: js.SparseLoader(js.SparseDataset(X, numbers), BATCH_SIZE, shuffle=True),
        SPARSE_TENSOR: DataLoader(tensors, BATCH_SIZE, shuffle=True, collate_fn=stack),
        COLLATE: peers.tuned_scipy(X, numbers, BATCH_SIZE),
        ROW_BY_ROW: peers.row_by_row(scipy.sparse.csr_matrix(X), numbers, BATCH_SIZE),
        peers.SLICED_AHEAD: peers.SlicedAhead(X, numbers, BATCH_SIZE),
        SPLIT: peers.CoordinatesOnce(X, numbers, BATCH_SIZE),
    }
    most_batches = {SPARSE_TENSOR: 5, ROW_BY_ROW: 10}
    case = "A batch of 256 texts"
    return race_loaders(
        options, TABLE, case, loaders, check, {SPLIT: 1.2}, rounds=21, most_batches=most_batches
    )


def _unique(options, X):
    """Renumber the words as a hashing vectorizer leaves them: scattered over 2**20 columns."""
    hashes = np.random.default_rng(0).choice(2**20, X.shape[1], replace=False)
    words = torch.from_numpy(hashes[X.indices])
    fastremap = peers.optional("fastremap")
    calls = {
        OURS: lambda: js.unique(words, return_inverse=True),
        UNIQUE: lambda: torch.unique(words, return_inverse=True),
        "a lookup table": lambda: unique.by_lookup_table(words),
    }
    if fastremap:
        calls["fastremap"] = lambda: _as_int64(fastremap.unique(words.numpy(), return_inverse=True))
    return race(options, TABLE, "Renumbering the hashed words of 10,003 texts", calls)


def _as_int64(arrays):
    return [array.astype(np.int64, copy=False) for array in arrays]


def _product(options):
    graph = workloads.real_matrix("Cora")
    matrix, tensor = js.as_csr(graph), peers.wrap(graph, "csr")
    generator = torch.Generator().manual_seed(0)
    features, grad = torch.randn(2, graph.shape[0], 64, generator=generator)
    features.requires_grad_()
    kept = peers.BagWithKeptTranspose(peers.arrays_of(graph), peers.arrays_of(graph.T.tocsr()))

    def with_backward(product):
        def call():
            out = product()
            return out.detach(), *torch.autograd.grad(out, features, grad)

        return call

    calls = {
        OURS: with_backward(lambda: js.matmul(matrix, features)),
        SPARSE_MM: with_backward(lambda: torch.sparse.mm(tensor, features)),
        "embedding_bag": with_backward(lambda: peers.bag_product(graph, features)),
        "embedding_bag, with a kept transpose": with_backward(lambda: kept(features)),
        "SciPy": lambda: (graph @ features.detach().numpy(), graph.T @ grad.numpy()),
    }
    return race(options, TABLE, "The Cora graph times 64 features, with backward", calls)


def _combinations(options):
    n_items = 30 if options.quick else 1000
    items = torch.arange(n_items)
    calls = {
        OURS: Repeated(lambda: js.combinations(items)),
        COMBINATIONS: lambda: torch.combinations(items),
        "triu_indices": lambda: items[torch.triu_indices(n_items, n_items, 1)].T,
        "NumPy, block copies": lambda: combinations.by_block_copies(items.numpy(), 2, False),
        "NumPy, `repeat` and `concatenate`": lambda: _pairs_by_repeating(items.numpy()),
    }
    return race(options, TABLE, "All pairs of 1,000 items", calls)


def _pairs_by_repeating(items):
    """Fill one row with the first item of each pair and one with the second, and transpose that."""
    n_items = len(items)
    pairs = np.empty((2, n_items * (n_items - 1) // 2), items.dtype)
    pairs[0] = np.repeat(items, np.arange(n_items - 1, -1, -1))
    np.concatenate([items[first + 1 :] for first in range(n_items)], out=pairs[1])
    return pairs.T
