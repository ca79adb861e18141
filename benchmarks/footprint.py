"""Start-up time and peak memory, each measured in a process of its own. Needs Linux."""

import contextlib
import ctypes
import functools
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import jitsparse as js
from benchmarks import peers, workloads
from benchmarks.harness import Figure, seconds
from jitsparse._ops.rows import LAUNCH_BYTES
from jitsparse._runtime import memory

README = Path(__file__).parents[1] / "README.md"
SLACK = 8  # MB: two huge pages and bookkeeping


def _status(name, pid="self"):
    match = re.search(rf"{name}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else 0


def anonymous(*arguments, watch=lambda: None):
    """Run Python, and return the most anonymous memory, in MB, seen in samples 5 ms apart."""
    command = [sys.executable, *map(str, arguments)]
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while process.poll() is None:
            peak = max(peak, _status("RssAnon", process.pid))
            watch()
            time.sleep(0.005)
        if process.returncode:
            raise RuntimeError(process.stderr.read().decode())
    return peak


def peak(call):
    """Return how many MB a second call adds to the process at its height, if it reuses none."""
    call()
    memory.pool.trim(0)
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps blocks of up to 32 MB that torch has freed
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    call()
    return _status("VmHWM") - before


def probe(name, *arguments, **environment):
    """Run a function of this module in a new process, and return the numbers that it yields."""
    command = [sys.executable, "-m", "benchmarks.footprint", name, *map(str, arguments)]
    printed = subprocess.check_output(command, env=os.environ | environment, text=True)
    return [float(word) for word in printed.split()]


def first_batch(scale):
    X = workloads.matrix("table", scale)
    start = time.perf_counter()
    next(iter(js.SparseLoader(js.SparseDataset(X, np.arange(X.shape[0])), 1024, shuffle=True)))
    yield time.perf_counter() - start


def readme_example(scale):
    """Yield the seconds that the README's example takes after all imports, lazy ones too."""
    (code,) = re.findall(r"(?s)```python\n(.*?)```", README.read_text("utf-8"))[:1]
    torch.optim.Adam([torch.zeros(1)])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        start = time.perf_counter()
        with contextlib.redirect_stdout(None):
            exec(code, {})
        yield time.perf_counter() - start


def peaks(scale):
    """Yield, for each of `PEAKS`, our peak in MB and then the most that it should be."""
    for name in UNIQUE:
        x = torch.from_numpy(workloads.keys(name, int(10**7 * scale)))
        for function in js.unique, torch.unique:
            yield peak(functools.partial(function, x, return_inverse=True))

    items = torch.arange(int(5000 * scale))
    yield peak(lambda: js.combinations(items))
    yield js.combinations(items).nbytes / 1e6 + SLACK

    X, width = workloads.product("uniform", scale)
    A = peers.wrap(X, "csr")
    B = torch.ones(X.shape[1], width)
    yield peak(lambda: js.matmul(A, B))
    yield js.matmul(A, B).nbytes / 1e6 + SLACK

    loader = js.SparseLoader(js.SparseDataset(X, np.arange(X.shape[0])), 1024, shuffle=True)
    yield peak(lambda: sum(1 for _ in loader))
    yield (5 * X.shape[0] + 2 * LAUNCH_BYTES) / 1e6 + SLACK


def orders(scale):
    """Yield the bytes a row that each order adds up to the first batch, then the wait in order."""
    size = int(10**8 * scale)
    weights = np.ones(size, np.float32)

    def read_first_batch(**options):
        next(iter(js.SparseLoader(range(size), 1024, **options)))

    for name, options in ORDERS.items():
        if name.startswith("weighted"):
            options = options | {"weights": weights}
        yield 1e6 * peak(functools.partial(read_first_batch, **options)) / size
    yield 1e3 * seconds(read_first_batch)


def reading(path, reader):
    read = pkgutil.resolve_name(reader)
    yield peak(lambda: read(path))


def shared_cores(scale):
    """Yield the batches a second over table, once the parent says that all processes are ready."""
    X = workloads.matrix("table", scale)
    loader = js.SparseLoader(js.SparseDataset(X, np.arange(X.shape[0])), 1024, shuffle=True)
    list(map(len, loader))
    print(flush=True)
    input()
    start = time.perf_counter()
    count = 0
    while (elapsed := time.perf_counter() - start) < 5 * scale:
        count += sum(1 for _ in loader)
    yield count / elapsed


def _side_by_side(scale, threads):
    command = [sys.executable, "-m", "benchmarks.footprint", "shared_cores", str(scale)]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    processes = [subprocess.Popen(command, env=environment, **options) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return np.mean([float(process.communicate()[0]) for process in processes])


ORDERS = {
    "unshuffled": {},
    "shuffled": {"shuffle": True},
    "in blocks of 2, with a buffer": {"shuffle": True, "block_size": 2, "buffer_size": 16384},
    "weighted": {},
    "weighted, in blocks of 2": {"block_size": 2},
}
ORDER_BYTES = [0.1, 5, 5, 24, 24]
UNIQUE = ["ids-1e6", "hashed", "distinct", "floats", "Zipf"]
PEAKS = [
    *(f"unique, {name}, for which torch takes {{:.0f}} MB" for name in UNIQUE),
    "combinations, C(5000, 2), whose result is 200 MB",
    "matmul, uniform, whose result is 80 MB",
    "an epoch of text",
]


def _start_up(options, name, case, most_if_empty, most_if_warm):
    with tempfile.TemporaryDirectory() as cache:
        for state, most in ("an empty", most_if_empty), ("a warm", most_if_warm):
            (wait,) = probe(name, options.scale, NUMBA_CACHE_DIR=cache)
            yield Figure("start", f"{case}, with {state} compile cache", wait, "s", at_most=most)


def run(options):
    yield from _start_up(options, "first_batch", "first batch of table", 5, 1)
    if not options.quick:
        yield from _start_up(options, "readme_example", "the README's example", None, None)
    numbers = probe("peaks", options.scale, MALLOC_MMAP_THRESHOLD_="65536", PYTHONWARNINGS="ignore")
    for case, ours, bound in zip(PEAKS, numbers[::2], numbers[1::2], strict=True):
        yield Figure("memory", case.format(bound), ours, "MB", at_most=bound)
    *sizes, wait = probe("orders", options.scale, MALLOC_MMAP_THRESHOLD_="65536")
    for name, size, most in zip(ORDERS, sizes, ORDER_BYTES, strict=True):
        yield Figure("order", name, size, "bytes a row", at_most=most)
    yield Figure("order", "unshuffled: wait for the first batch", wait, "ms")
    for threads in 1, 2:
        rate = _side_by_side(options.scale, threads)
        yield Figure("sharing", f"`torch.set_num_threads({threads})`", rate, "batches/s each")


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    if name != "reading":
        arguments = map(float, arguments)
    print(*globals()[name](*arguments))
