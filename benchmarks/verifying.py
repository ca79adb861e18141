"""What verifying a stored file costs: the same epochs with it, and with it switched off."""

import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import jitsparse as js
from benchmarks import workloads
from benchmarks.harness import OURS, Figure, last_of, no_check, race
from benchmarks.packed import Cold
from jitsparse._io.archive import CHECKS
from jitsparse._runtime.mapped_rows import MappedRows

TABLE = "verifying"
UNVERIFIED = "jitsparse, unverified"
MOST_PERCENT = {"size": 0.2, "cold": 10, "later": 5}


def run(options):
    counts = workloads.counts(int(50_000 * options.scale))
    short_rows = workloads.matrix("table", options.scale / 2)
    files = {
        "packed counts": (counts, True),
        "plain counts": (counts, False),
        "plain rows of 75 entries": (short_rows, False),
    }
    for name, (X, packed) in files.items():
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "data.npz")
            js.save(js.SparseDataset(X, np.arange(X.shape[0])), path, packed=packed)
            yield from _costs(options, name, path)


def _epoch(dataset):
    return last_of(js.SparseLoader(dataset, 1024, shuffle=True, layout="matrix", seed=0))[1]


def _first_epoch(path):
    return _epoch(js.load(path))


def _unverified(epoch):
    def do_nothing(*arguments):
        pass

    with mock.patch.object(MappedRows, "verify", do_nothing):
        return epoch()


def _percent_added(options, calls, rounds):
    ms = race(options, "", "", calls, rounds=rounds, check=no_check).ms
    return 100 * (ms[OURS] / ms[UNVERIFIED] - 1)


def _costs(options, name, path):
    with np.load(path) as file:
        percent = 100 * file[CHECKS].nbytes / path.stat().st_size
    yield Figure(TABLE, f"{name}: size", percent, "%", at_most=MOST_PERCENT["size"])

    first = partial(_first_epoch, path)
    calls = {OURS: Cold(path, first), UNVERIFIED: Cold(path, partial(_unverified, first))}
    percent = _percent_added(options, calls, rounds=9)
    yield Figure(TABLE, f"{name}: a cold epoch", percent, "%", at_most=MOST_PERCENT["cold"])

    later = partial(_epoch, js.load(path))
    calls = {OURS: later, UNVERIFIED: partial(_unverified, later)}
    percent = _percent_added(options, calls, rounds=41)
    yield Figure(TABLE, f"{name}: a later epoch", percent, "%", at_most=MOST_PERCENT["later"])
