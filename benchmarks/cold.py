"""The first seconds over a file out of the page cache: how one far beyond RAM always reads."""

import gc
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jitsparse as js
from benchmarks import peers, workloads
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
    rates, reads = (
        {name: statistics.median(trial[name][i] for trial in trials) for name in ORDERS}
        for i in range(2)
    )
    for name in ORDERS:
        yield Figure("cold", f"{name}: rate", rates[name], "rows/s")
        if name != IN_ORDER:
            share, least = 100 * rates[name] / rates[IN_ORDER], SHARES.get(name)
            yield Figure("cold", f"{name}: share of the in-order rate", share, "%", at_least=least)
    yield Figure("cold", f"{SHUFFLED}: bytes read over bytes used", reads[SHUFFLED], "×", 2.5)


def _trial(path, order):
    """Return the rows a second, and the bytes read from the disk over those in the batches."""
    gc.collect()  # pages that are still mapped cannot be dropped
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    loader = js.SparseLoader(js.load(path), 1024, **order)
    rows, used, blocks, start = 0, 0, _blocks_read(), time.perf_counter()
    for x, labels in loader:
        rows, used = rows + len(labels), used + 8 * len(x.values())
        if (elapsed := time.perf_counter() - start) > SECONDS:
            break
    return rows / elapsed, 512 * (_blocks_read() - blocks) / used


def _blocks_read():
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock
