"""Sparse times sparse, and the top k of a product."""

import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

import jitsparse as js
from benchmarks import footprint, peers, workloads
from benchmarks.harness import OURS, Figure, Repeated, race, same

SPECIALIST = "sparse_dot_topn"
PRODUCT_FIRST = "jitsparse, the product and `topk`"
TORCH_PRODUCT = "the product and `torch.topk`"
SORTED_SCIPY = "SciPy, sorted"
DENSE_INDEX = "embedding_bag on a dense index"
MOST_DENSE = 1 << 25  # elements of a matrix that a peer would make dense
ROWS_AT_A_TIME = 128  # of a peer's scores, so that they stay in the cache
TOP = 10
N_GROUPS = 50


def run(options):
    if peers.optional("sparse_dot_topn"):
        yield from _retrieval(options)
    yield from _dense_factors(options)
    yield from _sparse_products(options)
    yield from _sums_by_group(options)
    yield _width(options)


def _retrieval(options):
    documents = workloads.zipf_terms(int(200_000 * options.scale), 60, 160, seed=0)
    for n_terms in 25, 5:
        queries = workloads.zipf_terms(512, n_terms, n_terms, seed=1)
        yield _top_entries(options, f"512 queries of {n_terms} terms", queries, documents, 3.5)
    if peers.has_real_data() and peers.optional("sklearn"):
        from examples.retrieval import read_split, tfidf

        folder = workloads.DATA / "banking77"
        texts = [read_split(folder / name)[0] for name in ("train.csv", "test.csv")]
        documents, queries = tfidf(*texts)
        yield _top_entries(
            options, "banking77", queries[: 99 if options.quick else None], documents
        )


def _top_entries(options, case, queries, documents, target=None):
    from sparse_dot_topn import sp_matmul_topn

    index = scipy.sparse.csr_matrix(documents.T)
    queries = scipy.sparse.csr_matrix(queries)
    our_queries, our_index = js.as_csr(queries), js.as_csr(index)
    threads = torch.get_num_threads()
    calls = {
        OURS: lambda: js.matmul_topk(our_queries, our_index, TOP),
        SPECIALIST: lambda: sp_matmul_topn(queries, index, TOP, sort=True, n_threads=threads),
    }
    if index.shape[0] * index.shape[1] <= MOST_DENSE:
        calls[DENSE_INDEX] = _search_of_a_dense_index(queries, index)
    expected = calls[OURS]().values.clamp(min=0)

    def check(name, result):
        if name == SPECIALIST:
            same(expected, js.as_csr(result).to_padded(TOP, order="value")[1])
        if name == DENSE_INDEX:
            same(expected, result)

    targets = {SPECIALIST: target} if target else {}
    return race(options, "retrieval", case, calls, targets, check=check)


def _search_of_a_dense_index(queries, index):
    dense_index = torch.from_numpy(index.toarray())
    starts = range(0, queries.shape[0], ROWS_AT_A_TIME)
    blocks = [queries[start : start + ROWS_AT_A_TIME] for start in starts]

    def search():
        best = [peers.bag_product(block, dense_index).topk(TOP).values for block in blocks]
        return torch.cat(best)

    return search


def _dense_factors(options):
    generator = torch.Generator().manual_seed(0)
    n_users, n_items = (64, 500) if options.quick else (4096, 27_000)
    users = torch.randn(n_users, 64, generator=generator)
    items = torch.randn(n_items, 64, generator=generator)
    seen = js.as_csr(workloads.even_rows(n_users, n_items, 100))
    seen_places = seen.row_indices(), seen.indices

    def with_torch():
        scores = users @ items.T
        scores[seen_places] = -torch.inf
        return scores.topk(TOP).values

    starts = range(0, n_users, ROWS_AT_A_TIME)
    seen_by_block = [seen[start : start + ROWS_AT_A_TIME] for start in starts]
    places_by_block = [(block.row_indices(), block.indices) for block in seen_by_block]

    def with_torch_in_blocks():
        best = []
        for some_users, places in zip(users.split(ROWS_AT_A_TIME), places_by_block, strict=True):
            scores = some_users @ items.T
            scores[places] = -torch.inf
            best.append(scores.topk(TOP).values)
        return torch.cat(best)

    calls = {
        OURS: lambda: js.matmul_topk(users, items.T, TOP, exclude=seen).values,
        PRODUCT_FIRST: lambda: js.topk(users @ items.T, TOP, exclude=seen).values,
        TORCH_PRODUCT: with_torch,
        f"{TORCH_PRODUCT}, in blocks": with_torch_in_blocks,
    }
    yield race(options, "factors", "4,096 × 27,000, with `exclude`", calls, {PRODUCT_FIRST: 1})
    share = footprint.peak(calls[OURS]) / max(footprint.peak(calls[PRODUCT_FIRST]), 1)
    case = "`matmul_topk` of dense factors: its memory over that of the product and `topk`"
    yield Figure("holding", case, share, "×", at_most=0.1)


def _race_scipy(options, case, ours, left, right, target, other_peers=None):
    """Race a product. Only ours and `SORTED_SCIPY` put the columns of each row in order."""

    def with_scipy():
        product = left @ right
        product.sort_indices()
        return product

    expected = with_scipy()

    def check(name, result):
        if name == OURS:
            same(result.indices.long(), expected.indices.astype(np.int64))
        same(js.as_csr(result).values, expected.data)

    left_tensor, right_tensor = peers.wrap(left.tocsr(), "csr"), peers.wrap(right, "csr")
    calls = {
        OURS: Repeated(ours),
        SORTED_SCIPY: with_scipy,
        "SciPy, unsorted": lambda: left @ right,
        "torch, unsorted": lambda: left_tensor @ right_tensor,
    }
    calls |= other_peers or {}
    return race(options, "products", case, calls, {SORTED_SCIPY: target}, rounds=5, check=check)


def _sparse_products(options):
    n_nodes = int(80_000 * options.scale)
    graph = workloads.even_rows(n_nodes, n_nodes, 11)
    A = js.as_csr(graph)
    yield _race_scipy(options, "`A @ A`, 80,000 nodes of 11 edges", lambda: A @ A, graph, graph, 2)

    counts = workloads.counts(int(12_000 * options.scale))
    genes = np.sort(np.random.default_rng(0).permutation(counts.shape[1])[:2000])
    chosen = counts[:, genes]
    X = js.as_csr(chosen)
    case = "`X.T @ X`, 12,000 cells × 2,000 genes"

    def densely():
        dense = chosen.toarray()
        return dense.T @ dense

    others = {"NumPy, dense": densely}
    yield _race_scipy(options, case, lambda: X.T @ X, chosen.T, chosen, 2, others)


def one_hot(n_cells):
    """Return the matrix that has a row for each group, with ones at its cells."""
    groups = np.random.default_rng(0).integers(0, N_GROUPS, n_cells)
    return js.CSRMatrix.from_coo(groups, np.arange(n_cells), shape=(N_GROUPS, n_cells))


def _sums_by_group(options):
    counts = scipy.sparse.vstack([workloads.counts(int(25_000 * options.scale))] * 4, "csr")
    groups = one_hot(counts.shape[0])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "atlas.npz")
        js.save(js.SparseDataset(counts), path, packed=True)
        (packed,) = js.load(path).fields
        case = "Sums of 50 groups of 100,000 cells: ours from a packed file"
        yield _race_scipy(options, case, lambda: groups @ packed, groups.to_scipy(), counts, 1)
        code = (
            f"import jitsparse as js, torch; (A,) = js.load({str(path)!r}).fields; "
            "cells = torch.arange(A.shape[0]); "
            f"js.CSRMatrix.from_coo(torch.randint({N_GROUPS}, cells.shape), cells) @ A"
        )
        peak = footprint.anonymous("-c", code)
    yield Figure("holding", "Sums by group: the whole process", peak, "MB", at_most=400)


def _width(options):
    """Multiply the same entries, spread over few columns and over many."""
    left = js.as_csr(workloads.even_rows(1000, 1000, 10))
    narrow = js.as_csr(workloads.even_rows(1000, 2**20, 10))
    spread_columns = narrow.indices.long() * 2**11
    wide = js.CSRMatrix.from_csr(narrow.indptr, spread_columns, narrow.values, (1000, 2**31))
    calls = {
        OURS: lambda: (left @ wide).values,
        "jitsparse, in 2²⁰ columns": lambda: (left @ narrow).values,
    }
    return race(options, "width", "10,000 entries in 2³¹ columns", calls)
