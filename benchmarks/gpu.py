"""The CUDA back end, a group of cases at a time. gpu_check.py runs them all."""

import argparse
import contextlib
import dataclasses
import math
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch

import jitsparse as js
from benchmarks import losses, matmul, peers, real, report, results, scaling, training, workloads
from benchmarks.harness import LIMIT, OURS, Options, race, race_loaders, same

UNIQUE = {"ids-1e5": 5, "ids-1e6": 5, "hashed": 3, "distinct": 1, "floats": 1, "edges": 1}
FORWARD = {"banded": 3, "uniform": 3, "skewed": 1.1, "layer": 1.1}
SCIPY = "tuned SciPy"

# Each group yields its cases uncalled, so that one can fail and leave the others to run.


def loading(options):
    for name in "table", "cells":
        X = workloads.matrix(name, options.scale)
        for layout in "coo", "dense":
            yield partial(_resident, options, name, X, layout)
            if name == "cells":
                yield partial(_from_host, options, name, X, layout)


def batches(options):
    X = workloads.whole_counts(workloads.even_rows(8 if options.quick else 1024, 20_000, 1_500))
    A = js.as_csr(X, device="cuda")
    pattern = A.to_torch()
    genes = torch.randperm(20_000)[:2000].sort().values.cuda()
    rows, columns = (torch.randn(size, 128, device="cuda") for size in X.shape)

    def prepared():
        return (A[:, genes] * (1e4 / A.sum(1))[:, None]).log1p().to_dense()

    def prepared_densely():
        x = pattern.to_dense()
        return (x[:, genes] * (1e4 / x.sum(1))[:, None]).log1p()

    def padded_densely():
        values, order = pattern.to_dense().sort(descending=True, stable=True)
        return order[:, :1024], values[:, :1024], values[:, :1024] > 0

    for name, (ours, theirs) in {
        "prepared": (prepared, prepared_densely),
        "padded by value": (lambda: A.to_padded(1024, order="value"), padded_densely),
        "transposed": (lambda: A.T.values, lambda: pattern.to_sparse_csc().values()),
        "sampled_matmul": (
            lambda: js.sampled_matmul(A, rows, columns).values,
            lambda: torch.sparse.sampled_addmm(pattern, rows, columns.T, beta=0).values(),
        ),
    }.items():
        yield partial(race, options, "batches", name, {OURS: ours, "torch": theirs})


def unique(options):
    for name, target in UNIQUE.items():
        x = torch.from_numpy(workloads.keys(name, int(10**7 * options.scale))).cuda()
        for case, inverse, least in (name, True, target), (f"{name}, values only", False, 1):
            settings = {"return_inverse": inverse, "dim": 0 if x.ndim == 2 else None}
            calls = {
                OURS: partial(js.unique, x, **settings),
                "torch": partial(torch.unique, x, **settings),
            }
            yield partial(race, options, "unique", case, calls, {"torch": least})


def combinations(options):
    for n, r in (20_000, 2), (1000, 3), (30, 15):
        yield partial(_combinations, options, r + 4 if options.quick else n, r)


def products(options):
    for name, target in FORWARD.items():
        X, width = workloads.product(name, options.scale)
        A = peers.wrap(X, "csr").cuda()
        yield partial(matmul.forward, options, name, A, width, {"torch.mm": target})
        yield partial(matmul.backward, options, name, A, width, {"torch.sparse.mm": 4})
        if name == "uniform":
            yield partial(matmul.forward, options, f"{name}, width 1", A, 1, {})


def steps(options):
    yield partial(training.hashed_text, options, 64 if options.quick else 1024, "Adam", 2, "cuda")
    yield partial(_cells_in_bfloat16, options)
    counts = workloads.counts(4 * losses.BATCH, 100 if options.quick else 25_000)
    yield partial(losses.vae, options, counts, 1.5, "cuda")


def _cells_in_bfloat16(options):
    dataset = js.SparseDataset(js.as_csr(workloads.matrix("cells", options.scale), device="cuda"))
    width = dataset.fields[0].shape[1]
    hidden = 4 if options.quick else 128

    def epoch(kind, layout):
        torch.manual_seed(0)
        layer = kind(width, hidden, device="cuda")
        loader = js.SparseLoader(dataset, 1024, shuffle=True, layout=layout)

        def run():
            layer.zero_grad()
            for (x,) in loader:
                with torch.autocast("cuda", torch.bfloat16):
                    layer(x).float().square().sum().backward()
            return layer.weight.grad

        return run

    def check(_, grad):
        torch.testing.assert_close(grad.norm(), expected, rtol=0.05, atol=0)

    expected = epoch(torch.nn.Linear, "dense")().norm()
    rival = "dense batches, nn.Linear"
    calls = {OURS: epoch(js.SparseLinear, "matrix"), rival: epoch(torch.nn.Linear, "dense")}
    return race(options, "training", "cells, bfloat16", calls, {rival: 1}, check=check)


def real_matrices(options):
    if real.can_run():
        yield from real.cases(dataclasses.replace(options, portable=False), "cuda", "real")


GROUPS = {
    "loading": loading,
    "batches": batches,
    "unique": unique,
    "combinations": combinations,
    "products": products,
    "real": real_matrices,
    "training": steps,
    "threads": scaling.cases,
}


def _resident(options, name, X, layout):
    y = torch.arange(X.shape[0], device="cuda")
    dataset = js.SparseDataset(js.as_csr(X, device="cuda"), y)
    loaders = {OURS: js.SparseLoader(dataset, 1024, shuffle=True, layout=layout)}
    if not options.quick:  # the stand-in GPU has no cupyx
        loaders["cupyx"] = _CupyxLoader(X, y, layout)
    check = peers.rows_of(X, layout)
    return race_loaders(options, "on the GPU", f"{name} → {layout}", loaders, check, {"cupyx": 10})


class _CupyxLoader:
    def __init__(self, X, y, layout):
        import cupyx.scipy.sparse

        self.matrix = cupyx.scipy.sparse.csr_matrix(X)
        self.y = y
        self.layout = layout

    def __len__(self):
        return math.ceil(len(self.y) / 1024)

    def __iter__(self):
        return map(self.batch, torch.randperm(len(self.y), device="cuda").split(1024))

    def batch(self, rows):
        import cupy

        batch = self.matrix[cupy.from_dlpack(rows)]
        if self.layout == "dense":
            return torch.from_dlpack(batch.toarray(order="C")), self.y[rows]
        coo = batch.tocoo()
        arrays = map(torch.from_dlpack, (cupy.stack([coo.row, coo.col], dtype=np.int64), coo.data))
        x = torch.sparse_coo_tensor(*arrays, coo.shape, is_coalesced=True, check_invariants=False)
        return x, self.y[rows]


def _from_host(options, name, X, layout):
    y = np.arange(X.shape[0])
    case = f"{name} → {layout}"
    ours = js.SparseLoader(js.SparseDataset(X, y), 1024, shuffle=True, layout=layout, device="cuda")
    loaders = {
        OURS: ours,
        SCIPY: peers.Then(peers.tuned_scipy(X, y, 1024, layout), torch.Tensor.cuda),
    }
    check = peers.rows_of(X, layout)
    return race_loaders(options, "from the host", case, loaders, check, {SCIPY: 5}, rounds=3)


def _combinations(options, n, r):
    x = torch.arange(n, device="cuda")
    out = js.combinations(x, r)

    def check(_, result):
        ranks = torch.linspace(0, len(result) - 1, 999, dtype=torch.float64).long()
        same(result[ranks].cpu(), js.unrank_combinations(ranks, n, r))

    calls = {OURS: lambda: js.combinations(x, r), LIMIT: lambda: out.fill_(1)}
    return race(options, "combinations", f"C({n}, {r})", calls, {LIMIT: 0.5}, check=check)


def measure(group, options, folder):
    """Run a group, saving after each case. Return the number of cases that failed."""
    saved = results.read(folder)
    failed = missed = 0
    saved["suites"][f"gpu {group}"] = rows = []
    for case in GROUPS[group](options):
        try:
            row = dataclasses.asdict(case())
        except Exception as error:
            traceback.print_exc()
            failed += 1
            print(f"FAILED {group}, case {len(rows) + failed}: {error!r}")
            continue
        rows.append(row)
        print(report.line(row))
        if options.quick:  # times on the stand-in GPU mean nothing
            continue
        results.write(saved, folder)
        for target in (target for target, met in report.verdicts(row).items() if not met):
            missed += 1
            print(f"MISSED {target} in {report.line(row)}")
    print(f"{len(rows)} cases ran, {failed} failed, {missed} targets missed")
    return failed


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("groups", nargs="+", choices=GROUPS)
    parser.add_argument("--output", type=Path, default=results.FOLDER)
    parser.add_argument("--emulate", action="store_true", help="small inputs on the stand-in GPU")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse .* tensor support")
    gpu = contextlib.nullcontext()
    if arguments.emulate:
        from tests.emulator import emulated

        gpu = emulated()
    options = Options(quick=arguments.emulate, portable=True)
    with gpu:
        failures = [measure(group, options, arguments.output) for group in arguments.groups]
    return int(any(failures))


if __name__ == "__main__":
    sys.exit(main())
