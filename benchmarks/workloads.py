"""Real inputs, and seeded ones. `scale` shrinks the latter for the quick run."""

import csv
import functools
import os
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse

import jitsparse as js

#: The folder of the public data sets that benchmarks/README.md lists.
DATA = Path(os.environ.get("JITSPARSE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))

#: Rows, columns and entries a row.
MATRICES = {
    "table": (800_000, 300, 75),
    "cells": (50_000, 20_000, 1_500),
    "text": (1_000_000, 100_000, 25),
}

#: The names of the real matrices, from the shortest rows to the longest.
REAL = ["Cora", "Cora's words", "banking77", "bcsstk13", "bibtex", "pancreas"]


def intents(step=1):
    """Return every `step`th of BANKING77's training texts as default TF-IDF, and their labels."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    with open(DATA / "banking77" / "train.csv", newline="", encoding="utf-8") as file:
        records = list(csv.reader(file))[1:]
    texts, names = zip(*records[::step], strict=True)
    _, labels = np.unique(names, return_inverse=True)
    return TfidfVectorizer(dtype=np.float32).fit_transform(texts), labels


@functools.cache
def real_matrix(name):
    """Return one of the `REAL` matrices, canonical, with float32 values and int32 indices."""
    readers = {
        "Cora": lambda: scipy.io.mmread(DATA / "cora" / "adjacency.mtx", spmatrix=False),
        "Cora's words": lambda: scipy.sparse.load_npz(DATA / "cora" / "features.npz"),
        "banking77": lambda: intents()[0],
        "bcsstk13": lambda: scipy.io.mmread(DATA / "mtx" / "bcsstk13.mtx", spmatrix=False),
        "bibtex": lambda: js.load(DATA / "bibtex.txt").fields[0].to_scipy(),
        "pancreas": lambda: js.load(DATA / "pancreas_counts.h5ad").fields[0].to_scipy(),
    }
    X = scipy.sparse.csr_array(readers[name](), dtype=np.float32, copy=True)
    X.sum_duplicates()
    arrays = X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return scipy.sparse.csr_array(arrays, X.shape)


def _assemble(rng, lengths, columns, n_columns):
    indptr = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    values = rng.random(len(columns), np.float32)
    return scipy.sparse.csr_array((values, columns, indptr), shape=(len(lengths), n_columns))


def even_rows(n_rows, n_columns, length, seed=0):
    """Return a canonical matrix with `length` entries in every row."""
    rng = np.random.default_rng(seed)
    columns = rng.integers(0, n_columns - length + 1, (n_rows, length), np.int32)
    columns.sort(axis=1)
    columns += np.arange(length, dtype=np.int32)  # sorted draws become distinct
    return _assemble(rng, np.full(n_rows, length), columns.ravel(), n_columns)


def matrix(name, scale=1.0):
    n_rows, n_columns, length = MATRICES[name]
    return even_rows(int(n_rows * scale), n_columns, length)


def hashed_text(n_rows, n_columns=2**20):
    """Return rows of 100 draws from Zipf(1.1), scattered over the columns."""
    ranks = np.random.default_rng(0).zipf(1.1, 100 * n_rows).astype(np.uint64)
    columns = (ranks * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) % np.uint64(n_columns)
    indptr = np.arange(n_rows + 1, dtype=np.int32) * 100
    counts = np.ones(len(ranks), np.float32), columns.astype(np.int32), indptr
    X = scipy.sparse.csr_array(counts, shape=(n_rows, n_columns))
    X.sum_duplicates()
    return X


def whole_counts(X):
    """Return a matrix like `X` whose values are small counts, stored as float32."""
    counts = np.random.default_rng(0).geometric(0.4, X.nnz).astype(np.float32)
    return scipy.sparse.csr_array((counts, X.indices, X.indptr), shape=X.shape)


@functools.lru_cache(2)
def counts(n_cells, n_genes=25_000):
    """Return cells that each draw a log-normal number of molecules from log-normal genes."""
    rng = np.random.default_rng(0)
    shares = rng.lognormal(0, 2, n_genes)
    balls = np.ceil(shares / shares.mean() * 400).astype(int)  # that each gene has in the urn
    urn = np.repeat(np.arange(n_genes, dtype=np.int32), balls)
    depths = rng.lognormal(7.8, 0.5, n_cells).round().astype(np.int64)
    molecules = urn[rng.integers(0, len(urn), depths.sum(), np.int32)]
    X = _assemble(rng, depths, molecules, n_genes)
    X.data[:] = 1
    X.sum_duplicates()
    return X


def zipf_terms(n_rows, fewest, most, seed):
    """Return texts of some of 30,522 terms. The frequency of rank r goes as 1 / (r + 30)."""
    rng = np.random.default_rng(seed)
    frequencies = 1 / (np.arange(30_522) + 30)
    rows = np.repeat(np.arange(n_rows, dtype=np.int32), rng.integers(fewest, most + 1, n_rows))
    terms = rng.choice(len(frequencies), len(rows), p=frequencies / frequencies.sum())
    weights = rng.random(len(rows), np.float32)
    places = rows, terms.astype(np.int32)
    return scipy.sparse.csr_array((weights, places), shape=(n_rows, len(frequencies)))


def graph(scale=1.0):
    """Return an adjacency matrix of 170,000 nodes and 2.3 million edges, with power-law degrees."""
    rng = np.random.default_rng(0)
    n_nodes = int(170_000 * scale)
    weights = rng.pareto(1.5, n_nodes) + 1
    n_links = int(1_165_000 * scale)  # each gives an edge in both directions
    ends = rng.choice(n_nodes, (2, n_links), p=weights / weights.sum()).astype(np.int32)
    edges = np.ones(ends.size, np.float32), np.hstack([ends, ends[::-1]])
    return scipy.sparse.csr_array(edges, (n_nodes, n_nodes))


def product(name, scale=1.0):
    """Return the sparse operand of a product workload and the width of its dense operand."""
    rng = np.random.default_rng(0)
    n_rows, n_columns, length = MATRICES["text"]
    n_rows = int(n_rows * scale)
    if name == "uniform":
        return matrix("text", scale), 20
    if name == "layer":
        return even_rows(max(int(1024 * scale), 8), *MATRICES["cells"][1:]), 128
    if name == "banded":
        lengths = rng.integers(0, 50, n_rows)
        columns = np.sort(rng.integers(0, n_columns, lengths.sum(), np.int32))
        return _assemble(rng, lengths, columns, n_columns), 20
    sigma = 1.5
    lengths = rng.lognormal(np.log(length) - sigma**2 / 2, sigma, n_rows).round().astype(np.int64)
    columns = rng.integers(0, n_columns, lengths.sum(), np.int32)
    skewed = _assemble(rng, lengths, columns, n_columns)
    skewed.sum_duplicates()
    return skewed, 64


def keys(name, n):
    """Return the input of a `unique` workload of `n` elements."""
    rng = np.random.default_rng(0)

    def outlier():
        ids = rng.integers(0, 10**5, n)
        ids[n // 3] = 2**62
        return ids

    return {
        "ids-1e5": lambda: rng.integers(0, 10**5, n),
        "ids-1e6": lambda: rng.integers(0, 10**6, n),
        "hashed": lambda: rng.choice(rng.integers(0, 2**63, 10**5), n),
        "floats": lambda: rng.standard_normal(n, np.float32),
        "distinct": lambda: rng.integers(0, 2**63, n),
        "edges": lambda: rng.integers(0, 2000, (n // 10, 2)),
        "sorted": lambda: np.sort(rng.integers(0, 2**63, n)),
        "reversed": lambda: np.sort(rng.integers(0, 2**63, n))[::-1].copy(),
        "constant": lambda: np.full(n, 7),
        "Zipf": lambda: rng.zipf(1.2, n),
        "multiples of 2^32": lambda: rng.integers(0, 10**6, n) << 32,
        "one outlier": outlier,
    }[name]()
