"""The first seconds over a file out of the page cache: how one far beyond RAM always reads."""

import gc
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jitsparse as js
from benchmarks import peers, workloads
from benchmarks.annbatch_peer import drop_from_cache
from benchmarks.harness import Figure, same

COPIES = 10  # of cells, which makes 6 GB
SECONDS, ROUNDS = 3, 3
IN_ORDER, SHUFFLED, BUFFERED = "in order", "true shuffle", "block_size=64, buffer_size=16384"
ORDERS = {
    IN_ORDER: {},
    SHUFFLED: {"shuffle": True},
    "block_size=64": {"shuffle": True, "block_size": 64},
    BUFFERED: {"shuffle": True, "block_size": 64, "buffer_size": 16384},
}
SHARES = {SHUFFLED: 100 / 8, BUFFERED: 70}  # percent of the in-order rate


def run(options):
    X = workloads.matrix("cells", options.scale)
    with tempfile.TemporaryDirectory() as folder:
        part, path = Path(folder, "part.npz"), Path(folder, "whole.npz")
        js.save(js.SparseDataset(X, np.arange(X.shape[0])), part)
        command = [sys.executable, "-m", "jitsparse", "convert", *[part] * COPIES, path]
        subprocess.run(command, check=True, capture_output=True)
        for order in ORDERS.values():
            x, rows = next(iter(js.SparseLoader(js.load(path), 1024, **order)))
            same(x, peers.wrap(X[rows.numpy()], "coo"))
        yield from measure(path, 1 if options.quick else ROUNDS)


def measure(path, rounds):
    trials = [{name: _trial(path, order) for name, order in ORDERS.items()} for _ in range(rounds)]
    rates = {
        name: statistics.median(trial[name].rows_per_second for trial in trials) for name in ORDERS
    }
    for name, rate in rates.items():
        yield Figure("cold", f"{name}: rate", rate, "rows/s")
        if name != IN_ORDER:
            case = f"{name}: share of the in-order rate"
            yield Figure("cold", case, 100 * rate / rates[IN_ORDER], "%", at_least=SHARES.get(name))
    waste = statistics.median(trial[SHUFFLED].read_over_used for trial in trials)
    yield Figure("cold", f"{SHUFFLED}: bytes read over bytes used", waste, "×", at_most=2.5)


class Trial(NamedTuple):
    rows_per_second: float
    read_over_used: float  # the bytes read from the disk, over those in the batches


def _trial(path, order):
    gc.collect()  # pages that are still mapped cannot be dropped
    drop_from_cache(path)
    loader = js.SparseLoader(js.load(path), 1024, **order)
    n_rows = bytes_used = 0
    blocks_before = _blocks_read()
    start = time.perf_counter()
    for x, labels in loader:
        n_rows += len(labels)
        bytes_used += 8 * len(x.values())
        elapsed = time.perf_counter() - start
        if elapsed > SECONDS:
            break
    bytes_read = 512 * (_blocks_read() - blocks_before)
    return Trial(n_rows / elapsed, bytes_read / bytes_used)


def _blocks_read():
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock
