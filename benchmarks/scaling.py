"""The CPU's kernels on one thread, on four and on all, for a machine with many cores."""

import dataclasses
from functools import partial

import numpy as np
import torch

import jitsparse as js
from benchmarks import workloads
from benchmarks.harness import OURS, last_of, no_check, race


def cases(options):
    for name, layout in ("table", "coo"), ("cells", "csr"), ("cells", "dense"):
        X = workloads.matrix(name, options.scale)
        dataset = js.SparseDataset(X, np.arange(X.shape[0]))
        loader = js.SparseLoader(dataset, 1024, shuffle=True, layout=layout)
        yield partial(_race, options, f"an epoch of {name} → {layout}", last_of, loader)
    for name in "ids-1e6", "hashed", "distinct":
        keys = torch.from_numpy(workloads.keys(name, int(10**7 * options.scale)))
        yield partial(
            _race, options, f"`unique` of {name}", partial(js.unique, return_inverse=True), keys
        )
    items = torch.arange(50 if options.quick else 5000)
    yield partial(_race, options, "C(5000, 2)", js.combinations, items)
    for name in "uniform", "layer":
        X, width = workloads.product(name, options.scale)
        A = js.as_csr(X)
        B = torch.randn(X.shape[1], width, requires_grad=True)
        yield partial(_race, options, f"product, {name}", js.matmul, A, B.detach())
        grad = torch.randn(X.shape[0], width)
        yield partial(_race, options, f"its gradient, {name}", _gradient, A @ B, B, grad)
    counts = js.as_csr(workloads.counts(256, 100 if options.quick else 25_000))
    x = torch.randn(counts.shape, requires_grad=True)
    theta = torch.randn(counts.shape[1], requires_grad=True)

    def likelihood():
        return _gradient(js.losses.negative_binomial_nll_loss(x, counts, theta), [x, theta])

    yield partial(_race, options, "negative binomial, forward and backward", likelihood)


_gradient = partial(torch.autograd.grad, retain_graph=True)


def _race(options, case, function, *arguments):
    """The other suites check these calls' results."""
    most = torch.get_num_threads()

    def on(threads):
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        return function(*arguments)

    counts = {f"{OURS}, 1 thread": 1, f"{OURS}, 4 threads": min(4, most), OURS: most}
    calls = {name: partial(on, threads) for name, threads in counts.items()}
    options = dataclasses.replace(options, portable=False)
    return race(options, "threads", case, calls, rounds=3, check=no_check)
