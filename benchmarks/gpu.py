"""The CUDA back end. This suite runs only where there is a GPU."""

import numpy as np
import torch

import jitsparse as js
from benchmarks import matmul, peers, workloads
from benchmarks.harness import LIMIT, OURS, race, race_loaders, same

UNIQUE = [
    ("ids-1e5", 1, 5),
    ("ids-1e6", 1, 5),
    ("ids-1e5", 10, 9),
    ("ids-1e6", 10, 9),
    ("hashed", 1, 3),
]
UNIQUE += [(name, 1, 1.1) for name in ("distinct", "floats", "edges")]
FORWARD = {"banded": 3, "uniform": 3, "skewed": 1.1, "layer": 1.1}


def run(options):
    for result in _results(options):
        result.case, result.table = f"{result.table}: {result.case}", "gpu"
        yield result


def _results(options):
    for name in "table", "cells":
        X = workloads.matrix(name, options.scale)
        for layout in "coo", "dense":
            yield _resident(options, name, X, layout)
            if name == "cells":
                yield _from_host(options, name, X, layout)
    for name, factor, target in UNIQUE:
        yield _unique(options, name, int(factor * 10**7 * options.scale), target)
    for n, r in (20_000, 2), (1000, 3), (30, 15):
        yield _combinations(options, r + 4 if options.quick else n, r)
    for name, target in FORWARD.items():
        X, width = workloads.product(name, options.scale)
        A = peers.wrap(X, "csr").cuda()
        yield matmul.forward(options, name, A, width, {"torch.mm": target})
        targets = {"torch.sparse.mm": 4} | ({"dense": 1} if name == "layer" else {})
        yield matmul.backward(options, name, A, width, targets)


class _Epochs:
    def __init__(self, count, batches):
        self.count, self.batches = count, batches

    def __len__(self):
        return self.count

    def __iter__(self):
        return self.batches()


def _resident(options, name, X, layout):
    import cupy
    import cupyx.scipy.sparse

    matrix, y = cupyx.scipy.sparse.csr_matrix(X), torch.arange(X.shape[0], device="cuda")
    ours = js.SparseLoader(js.SparseDataset(matrix, y), 1024, shuffle=True, layout=layout)

    def sliced(rows):
        batch = matrix[cupy.from_dlpack(rows)]
        if layout == "dense":
            return torch.from_dlpack(batch.toarray(order="C")), y[rows]
        coo = batch.tocoo()
        arrays = map(torch.from_dlpack, (cupy.stack([coo.row, coo.col], dtype=np.int64), coo.data))
        x = torch.sparse_coo_tensor(*arrays, coo.shape, is_coalesced=True, check_invariants=False)
        return x, y[rows]

    batch = next(iter(ours))
    same(batch, sliced(batch[1]))
    theirs = _Epochs(
        len(ours), lambda: map(sliced, torch.randperm(len(y), device="cuda").split(1024))
    )
    loaders = {OURS: ours, "cupyx": theirs}
    return race_loaders(options, "on the GPU", f"{name} → {layout}", loaders, {"cupyx": 10})


def _from_host(options, name, X, layout):
    y = np.arange(X.shape[0])
    ours = js.SparseLoader(js.SparseDataset(X, y), 1024, shuffle=True, layout=layout, device="cuda")
    x, rows = next(iter(ours))
    same(x.cpu(), peers.wrap(X[rows.cpu().numpy()], layout))
    scipy = peers.tuned_scipy(X, y, 1024, layout)
    theirs = _Epochs(len(ours), lambda: ((x.cuda(), labels.cuda()) for x, labels in scipy))
    loaders = {OURS: ours, "tuned SciPy": theirs}
    return race_loaders(options, "from the host", f"{name} → {layout}", loaders, {"tuned SciPy": 5})


def _unique(options, name, n, target):
    import cupy

    x = torch.from_numpy(workloads.keys(name, n)).cuda()
    dim = 0 if x.ndim == 2 else None
    calls = {
        OURS: lambda: js.unique(x, return_inverse=True, dim=dim),
        "torch": lambda: torch.unique(x, return_inverse=True, dim=dim),
    }
    same(calls[OURS](), calls["torch"]())
    if dim is None:
        calls["CuPy"] = lambda: cupy.unique(cupy.from_dlpack(x), return_inverse=True)
    targets = {peer: 1 for peer in calls if peer != OURS} | {"torch": target}
    return race(options, "unique", f"{name}, {n:,} elements", calls, targets)


def _combinations(options, n, r):
    x = torch.arange(n, device="cuda")
    ours = js.combinations(x, r)
    same(ours[-3:].cpu(), js.combinations(x.cpu(), r, start=len(ours) - 3))
    calls = {OURS: lambda: js.combinations(x, r), LIMIT: lambda: torch.ones_like(ours)}
    return race(options, "combinations", f"C({n}, {r})", calls, {LIMIT: 0.5})
