"""Working in a `CSRMatrix`, beside the quickest idioms of SciPy, scikit-learn and torch."""

import functools

import numpy as np
import scipy.sparse
import torch

import jitsparse as js
from benchmarks import peers, workloads
from benchmarks.harness import OURS, Figure, race, same, seconds


def run(options):
    X = workloads.counts(max(int(2048 * options.scale), 32))
    yield from arithmetic(options, X[::2], X[1::2])
    yield from reductions(options, X[::2])
    yield building(options, int(20e6 * options.scale))
    yield from neighbours(options, workloads.graph(options.scale))


def compare(options, case, ours, others, target):
    def check(name, result):
        if isinstance(expected, js.CSRMatrix):
            assert (js.as_csr(result) != expected).nnz == 0
        else:
            same(expected.double(), js.as_csr(result[None]).to_dense()[0].double())

    expected = ours()
    targets = dict.fromkeys(others, target)
    return race(options, "matrices", case, {OURS: ours} | others, targets, check=check)


def arithmetic(options, X, Y):
    A, B = js.as_csr(X), js.as_csr(Y)
    rng = np.random.default_rng(0)
    rows, columns = (rng.integers(0, size, int(1e6 * options.scale)) for size in X.shape)
    mask = X.data > 1

    def filtered():
        kept = scipy.sparse.csr_array((X.data * mask, X.indices.copy(), X.indptr.copy()), X.shape)
        kept.eliminate_zeros()
        return kept

    tensors = A.to_torch(), B.to_torch()
    sums = {"SciPy": lambda: X + Y, "torch": lambda: torch.add(*tensors)}
    yield compare(options, "A + B", lambda: A + B, sums, 1.5)
    looked_up = {"SciPy": lambda: X[rows, columns]}
    yield compare(options, "a million lookups", lambda: A[rows, columns], looked_up, 1.5)
    yield compare(options, "filter", lambda: A.filter(mask), {"SciPy": filtered}, 2)


def reductions(options, X):
    A = js.as_csr(X)

    def variance(dim):
        squares = scipy.sparse.csr_array((X.data**2, X.indices, X.indptr), X.shape)
        return squares.mean(dim) - X.mean(dim) ** 2

    for dim in 0, 1:
        variances = {"SciPy": lambda dim=dim: variance(dim)}
        if peers.optional("sklearn"):
            from sklearn.utils.sparsefuncs import mean_variance_axis

            variances["scikit-learn"] = lambda dim=dim: mean_variance_axis(X, dim)[1]
        ones = np.ones(X.shape[dim], X.dtype)
        cases = {
            "var": variances,
            "mean": {"SciPy": lambda dim=dim, v=ones: (X @ v if dim else v @ X) / len(v)},
            "amax": {"SciPy": lambda dim=dim: X.max(dim).toarray()},
            "count_nonzero": {"SciPy": lambda dim=dim: X.count_nonzero(dim)},
        }
        for name, others in cases.items():
            method = getattr(A, name)
            settings = {"correction": 0} if name == "var" else {}
            ours = functools.partial(method, dim, **settings)
            yield compare(options, f"{name}({dim})", ours, others, 2)


def building(options, size):
    rng = np.random.default_rng(0)
    shape = (size // 150, 27_000)
    rows, columns = (rng.integers(0, length, size, np.int32) for length in shape)
    entries = rng.integers(1, 6, size).astype(np.float32), (rows, columns)
    return compare(
        options,
        "from_coo, 20 million entries",
        lambda: js.CSRMatrix.from_coo(rows, columns, entries[0], shape),
        {"SciPy": lambda: scipy.sparse.csr_array(entries, shape)},
        1,
    )


def neighbours(options, X):
    A = js.as_csr(X)
    B = torch.randn(X.shape[1], 128, requires_grad=True)
    grad = torch.randn(X.shape[0], 128)
    T = A.to_torch()
    calls = {
        OURS: lambda: torch.autograd.grad(js.matmul(A, B, reduce="amax"), B, grad),
        "torch": lambda: torch.autograd.grad(torch.sparse.mm(T, B, "amax"), B, grad),
    }
    yield race(options, "matrices", "amax product on graph, with backward", calls, {"torch": 2})
    times = []
    for length in 100, int(1e6 * options.scale):
        hub = js.as_csr(np.ones((1, length), np.float32))
        sample = functools.partial(hub.sample, 10, torch.zeros(1024, dtype=torch.int64))
        times.append(min(seconds(sample, repeats=9) for _ in range(5)))
    case = "10 neighbours of a million, in the time for 10 of 100"
    yield Figure("sampling", case, times[1] / times[0], "times", at_most=2)
