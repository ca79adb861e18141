"""Run the benchmarks, and save the results in a file of this machine's own."""

import argparse
import dataclasses
import importlib
import warnings
from pathlib import Path

from benchmarks import peers, report, results
from benchmarks.harness import Options

SUITES = [
    "real",
    "ordinary",
    "replacing",
    "host",
    "loading",
    "batches",
    "matrices",
    "unique",
    "combinations",
    "matmul",
    "products",
    "training",
    "losses",
    "chosen",
    "files",
    "atlas",
    "packed",
    "parquet",
    "verifying",
    "scverse",
    "cold",
    "footprint",
]
PEERS_WARNINGS = [
    "Sparse CSR tensor support",
    "Creating a tensor from a list",
    "The options NumPy array",
    "The given NumPy array is not writable",
]


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of: {', '.join(SUITES)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="check results on small inputs only")
    parser.add_argument("--publish", action="store_true", help="redraw the manual's figures too")
    parser.add_argument(
        "--output", type=Path, default=results.FOLDER, help="the folder of the results"
    )
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)} here; choose from {', '.join(SUITES)}")
    for message in PEERS_WARNINGS:
        warnings.filterwarnings("ignore", message)

    saved = results.read(options.output)
    for name in options.suites or SUITES:
        saved["suites"][name] = rows = []
        for result in importlib.import_module(f"benchmarks.{name}").run(Options(options.quick)):
            row = dataclasses.asdict(result)
            rows.append(row)
            print(
                f"{result.table}: {result.case}" if options.quick else report.line(row), flush=True
            )
        if not options.quick:
            results.write(saved, options.output)
    if missing := [name for name, installed in peers.ASKED.items() if not installed]:
        print(f"Skipped the peers and cases that need {', '.join(missing)}: not installed")
    if options.publish:
        if options.quick or not set(SUITES) <= set(saved["suites"]):
            parser.error("--publish needs a full run of every suite on this machine")
        report.publish(saved)


if __name__ == "__main__":
    main()
