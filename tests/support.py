"""Inputs and helpers that the tests share."""

import contextlib
import os
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("JITSPARSE_TEST_DATA", ROOT.parent / "shared" / "data"))
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"needs the public data sets in {DATA}")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
DTYPES = [torch.bool, *SIGNED, *UNSIGNED, *FLOATS]
LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "dense": torch.strided}

A = scipy.sparse.csr_array(np.array([[1, 0, 2], [0, 0, 0], [0, 3, 0]], np.float32))


def random_csr(seed, n_rows=40, n_columns=60, dtype=np.float32):
    """Return a matrix of small whole numbers, with rows from empty to full."""
    rng = np.random.default_rng(seed)
    density = rng.choice([0, 0.03, 0.15, 0.5, 1], (n_rows, 1))
    values = rng.integers(1, 100, (n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < density)
    return scipy.sparse.csr_array(values.astype(dtype))


def dense(tensor):
    """Return a tensor as a float64 array, after checking torch's sparse invariants."""
    tensor = tensor.detach().cpu()
    if tensor.layout is torch.sparse_coo:
        assert tensor.is_coalesced()
        arrays = tensor.indices(), tensor.values().double()
        tensor = torch.sparse_coo_tensor(
            *arrays, tensor.shape, is_coalesced=True, check_invariants=True
        )
    elif tensor.layout is torch.sparse_csr:
        arrays = tensor.crow_indices(), tensor.col_indices(), tensor.values().double()
        tensor = torch.sparse_csr_tensor(*arrays, tensor.shape, check_invariants=True)
    return tensor.to_dense().double().numpy()


def largest_first(value):
    """Return the key that sorts numbers in descending order, after NaN."""
    return (0, 0) if value != value else (1, -value)


@contextlib.contextmanager
def traced_memory():
    """Yield an object whose `peak` is, after the block, the most bytes that it had allocated."""
    usage = SimpleNamespace()
    tracemalloc.start()
    try:
        yield usage
        _, usage.peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def run(*arguments, timeout=300, launcher=(), **environment):
    """Run Python with `arguments`, through any `launcher` command, and return what it printed."""
    done = subprocess.run(
        [*launcher, sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=ROOT,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_code(code, **options):
    """Do `run` on a program that has the usual imports."""
    header = "import numpy as np, scipy.sparse, torch, jitsparse as js\n"
    return run("-c", header + textwrap.dedent(code), **options)
