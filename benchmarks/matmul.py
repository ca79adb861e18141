"""`matmul`, given the same torch CSR tensor as its peers."""

import scipy.sparse
import torch

import jitsparse as js
from benchmarks import limits, peers, workloads
from benchmarks.harness import LIMIT, OURS, both_ways, race

BACKWARD = {
    "banded": {"torch.sparse.mm": 10},
    "uniform": {"torch.sparse.mm": 10},
    "layer": {"torch.sparse.mm": 6, "dense": 2},
}


def bag(x, weight):
    """Do `peers.bag_product` for a CSR tensor."""
    return peers.bag_of_arrays(x.crow_indices(), x.col_indices(), x.values(), weight)


def run(options):
    for name in "banded", "uniform", "skewed", "layer":
        X, width = workloads.product(name, options.scale)
        A = peers.wrap(X, "csr")
        targets = {"torch.mm": 2, "embedding_bag": {"layer": 1.6, "skewed": 1.2}.get(name, 1.15)}
        yield forward(options, name, A, width, targets)
        if name in BACKWARD:
            yield backward(options, name, A, width, BACKWARD[name])
        if name in ("uniform", "layer"):
            for other in 1, 7, 33, 512:
                yield forward(options, f"{name}, width {other}", A, other, {"torch.mm": 1})


def forward(options, case, A, width, targets):
    B = torch.randn(A.shape[1], width, device=A.device)
    calls = both_ways(lambda: js.matmul(A, B)) if A.is_cpu else {OURS: lambda: js.matmul(A, B)}
    calls |= {
        "torch.mm": lambda: torch.mm(A, B),
        "embedding_bag": lambda: bag(A, B),
    }
    if A.is_cpu:
        calls[LIMIT] = limits.moving([A.col_indices(), A.values(), B], 4 * A.shape[0] * width)
    return race(options, "forward", case, calls, targets, rounds=9)


def backward(options, case, A, width, targets):
    B = torch.randn(A.shape[1], width, device=A.device, requires_grad=True)
    grad = torch.randn(A.shape[0], width, device=A.device)
    operands = {OURS: (js.matmul, A), "torch.sparse.mm": (torch.sparse.mm, A)}
    operands["embedding_bag"] = bag, A
    if "dense" in targets:
        operands["dense"] = torch.mm, A.to_dense()
    calls = {
        name: lambda product=product, x=x: torch.autograd.grad(product(x, B), B, grad)
        for name, (product, x) in operands.items()
    }
    if A.is_cpu:
        calls |= _by_hand(A, B.detach(), grad)
    return race(options, "backward", case, calls, targets)


def _by_hand(A, B, grad):
    """Return the peers that compute the product and its gradient without autograd.

    One is given the transpose ready made, as for a graph that every step uses.
    """
    arrays = A.values().numpy(), A.col_indices().numpy(), A.crow_indices().numpy()
    X = scipy.sparse.csr_array(arrays, A.shape)
    transposed = X.T.tocsr()

    def with_scipy():
        X @ B.numpy()
        return [X.T @ grad.numpy()]

    def with_a_kept_transpose():
        peers.bag_product(X, B)
        return [peers.bag_product(transposed, grad)]

    return {"SciPy": with_scipy, "embedding_bag, with a kept transpose": with_a_kept_transpose}
