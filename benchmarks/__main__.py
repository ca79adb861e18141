"""Run the benchmarks, save the results, and redraw the tables and the chart from them."""

import argparse
import dataclasses
import importlib
import importlib.metadata
import json
import warnings
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.harness import Options
from jitsparse._config import describe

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
PEERS = ["pandas", "fastremap", "scDataset", "anndata"]
RESULTS = Path(__file__).with_name("results.json")


def main():
    suites = SUITES + ["gpu"] * torch.cuda.is_available()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of: {', '.join(suites)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="check results on small inputs only")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"no suite {', '.join(unknown)} here; choose from {', '.join(suites)}")
    warnings.filterwarnings("ignore", "Sparse CSR tensor support|Creating a tensor from a list")

    machine = describe() | {name: importlib.metadata.version(name) for name in PEERS}
    del machine["compile cache"], machine["environment"]  # they hold local paths
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    if saved.get("machine") != machine:  # figures of different machines never share a page
        saved = {"machine": machine, "suites": {}}

    for name in arguments.suites or suites:
        saved["suites"][name] = rows = []
        for result in importlib.import_module(f"benchmarks.{name}").run(Options(arguments.quick)):
            rows.append(dataclasses.asdict(result))
            line = result.case if arguments.quick else report.table(rows[-1:]).splitlines()[-1]
            print(f"{result.table}: {line}", flush=True)
        if not arguments.quick:
            RESULTS.write_text(json.dumps(saved, indent=1) + "\n")
    if not arguments.quick and set(SUITES) <= set(saved["suites"]):
        report.publish(saved)


if __name__ == "__main__":
    main()
