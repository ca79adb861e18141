"""Run the benchmarks, and save the results in a file of this machine's own."""

import argparse
import dataclasses
import hashlib
import importlib
import json
import re
import warnings
from pathlib import Path

import torch

from benchmarks import peers, report
from benchmarks.harness import Options
from jitsparse._config import _version, describe

SUITES = [
    "loading",
    "batches",
    "unique",
    "combinations",
    "matmul",
    "training",
    "files",
    "atlas",
    "cold",
    "footprint",
]
PEERS = ["pandas", "Polars", "fastremap", "scDataset", "anndata"]
RESULTS = Path(__file__).with_name("results")


def main(arguments=None):
    suites = SUITES + ["gpu"] * torch.cuda.is_available()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of: {', '.join(suites)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="check results on small inputs only")
    parser.add_argument("--publish", action="store_true", help="redraw the manual's figures too")
    parser.add_argument("--output", type=Path, default=RESULTS, help="the folder of the results")
    given = parser.parse_args(arguments)
    if unknown := set(given.suites) - set(suites):
        parser.error(f"no suite {', '.join(unknown)} here; choose from {', '.join(suites)}")
    warnings.filterwarnings(
        "ignore", "Sparse CSR tensor support|Creating a tensor from a list|The given NumPy array"
    )

    saved = open_results(given.output)
    for name in given.suites or suites:
        saved["suites"][name] = rows = []
        for result in importlib.import_module(f"benchmarks.{name}").run(Options(given.quick)):
            rows.append(row := dataclasses.asdict(result))
            print(f"{result.table}: {result.case}" if given.quick else report.line(row), flush=True)
        if not given.quick:
            save_results(saved, given.output)
    if missing := [name for name, installed in peers.ASKED.items() if not installed]:
        print(f"Skipped the peers and cases that need {', '.join(missing)}: not installed")
    if given.publish:
        if given.quick or not set(SUITES) <= set(saved["suites"]):
            parser.error("--publish needs a full run of every suite on this machine")
        report.publish(saved)


def open_results(folder):
    """Return what this machine, with these versions and threads, has measured so far."""
    machine = describe() | {name: _version(name) for name in PEERS}
    del machine["compile cache"], machine["environment"]  # they hold local paths
    words = re.findall(r"[a-z\d]+", machine["CPU"].lower())
    name = "-".join([*words, hashlib.sha256(repr(machine).encode()).hexdigest()[:8]])
    path = folder / f"{name}.json"
    blank = {"name": name, "machine": machine, "suites": {}}
    return json.loads(path.read_text()) if path.exists() else blank


def save_results(saved, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{saved['name']}.json").write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
