"""Every operation on each of the real matrices, beside its quickest peers.

`python -m benchmarks.real "A @ B" A.T` runs only the operations whose names hold those words.
"""

import dataclasses
import functools
import statistics
import sys
import warnings

import numpy as np
import scipy.sparse
import torch

import jitsparse as js
from benchmarks import peers, report, workloads
from benchmarks.harness import OURS, Figure, Options, limited_to, no_check, race, seconds
from benchmarks.real_operations import BAG, OPERATIONS, Operands

QUICK_ROWS = 320  # of a matrix, in the quick run
HOPELESS = 3  # times as long as another peer
LEAST_ON_A_GPU = 0.7  # times the speed of any peer

#: By the start of some operations' names: the least geometric mean and the least single speed-up
#: that is wanted of them on two threads, over `BAG` where it runs and otherwise the fastest peer.
TARGETS = {
    "`A @ B`": (1.2, 0.9),
    "Forward and backward of `A @ B`": (1, 0.75),
    "`sampled_matmul`": (1.4, 1),
    "`A @ vector`": (0.8, 0.5),
    "`A[rows]`": (1.1, 0.8),
    "`A[:, columns]`": (1.1, 0.8),
    "`A.T`": (1.1, 0.8),
    "`to_dense`": (1.1, 0.8),
    "`A + B`": (1.1, 0.8),
    "`from_coo`": (1.1, 0.8),
    "`A[:300] @ A.T`": (1.1, 0.8),
    "`topk`": (None, 0.95),
}


def run(options, operations=OPERATIONS):
    if not can_run():
        return
    for threads in (2,) if options.quick else (1, 2):
        results = []
        with limited_to(threads):
            for case in cases(options, "cpu", report.REAL_TABLES[threads], operations):
                results.append(case())
                yield results[-1]
    yield from _summaries(results)


def can_run():
    """Tell whether the matrices, and the packages that read them, are at hand."""
    return peers.has_real_data() and peers.optional("sklearn") and peers.optional("anndata")


def cases(options, device, table, operations=OPERATIONS):
    """Yield, uncalled, the race of each operation on each matrix."""
    options = dataclasses.replace(options, round_seconds=0.003)
    for matrix_name in workloads.REAL[:1] if options.quick else workloads.REAL:
        source = workloads.real_matrix(matrix_name)
        operands = Operands(source[:QUICK_ROWS] if options.quick else source, device)
        for name, contenders in operations.items():
            case = f"{name} on {matrix_name}"
            yield functools.partial(_race, options, table, case, contenders, operands)


def _race(options, table, case, contenders, operands):
    torch.manual_seed(0)
    calls = operands.available(contenders(operands))
    expected = calls[OURS]()
    for call in calls.values():
        _check_close(expected, call())
    calls = _without_hopeless_peers(calls)
    on_host = operands.device.type == "cpu"
    targets = {} if on_host else {name: LEAST_ON_A_GPU for name in calls if name != OURS}
    return race(options, table, case, calls, targets, rounds=11, check=no_check)


def _without_hopeless_peers(calls):
    """Drop the peers that are far slower than another, unless a target names them."""
    times = {name: min(seconds(call), seconds(call)) for name, call in calls.items()}
    del times[OURS]
    limit = HOPELESS * min(times.values(), default=0)
    return {
        name: call for name, call in calls.items() if name in (OURS, BAG) or times[name] <= limit
    }


def _check_close(expected, actual):
    """Compare the results of any two libraries, relative to their largest element."""
    if isinstance(expected, tuple):
        for pair in zip(expected, actual, strict=True):
            _check_close(*pair)
        return
    expected, actual = _on_host(expected), _on_host(actual)
    difference = abs(expected - actual.reshape(expected.shape)).max()
    assert difference <= 1e-3 * abs(expected).max(), difference


def _on_host(result):
    """Return a result as a SciPy matrix or a NumPy array of finite floats."""
    if isinstance(result, torch.Tensor) and result.layout is not torch.strided:
        result = js.as_csr(result)
    if isinstance(result, js.CSRMatrix):
        result = result.to_scipy()
    elif hasattr(result, "get"):  # CuPy's
        result = result.get()
    if scipy.sparse.issparse(result):
        return scipy.sparse.csr_array(result, dtype=np.float32, copy=True)
    return torch.as_tensor(result).detach().float().nan_to_num(0, 0, 0).cpu().numpy()


def _summaries(results):
    """Yield the geometric mean and the worst case of each group of operations that has targets."""
    for group, (least_mean, least) in TARGETS.items():
        speedups = [_speedup(result.ms) for result in results if result.case.startswith(group)]
        if speedups:
            mean = statistics.geometric_mean(speedups)
            yield Figure("means", f"{group}: geometric mean", mean, "×", at_least=least_mean)
            yield Figure("means", f"{group}: worst case", min(speedups), "×", at_least=least)


def _speedup(ms):
    return ms[BAG] / ms[OURS] if BAG in ms else report.against_the_fastest_peer(ms)[0]


def main(words):
    warnings.filterwarnings("ignore", "Sparse .* tensor support|Sparse invariant checks")
    chosen = {
        name: contenders
        for name, contenders in OPERATIONS.items()
        if any(word in name for word in words or [""])
    }
    rows = [dataclasses.asdict(result) for result in run(Options(), chosen)]
    print(*map(report.line, rows), report.real_table(rows), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
