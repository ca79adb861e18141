"""The `jitsparse` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from jitsparse._config import show_config
from jitsparse._io import load
from jitsparse._io.contents import Request
from jitsparse._io.convert import convert
from jitsparse._runtime.cpu import cache_folder
from jitsparse._warmup import warm_up

BAR = 30  # characters


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except (ImportError, OSError, TypeError, ValueError) as error:
        print(f"jitsparse: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jitsparse", description="Fast sparse batches for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("convert", help="join files into one .npz that load() maps")
    command.add_argument("inputs", nargs="+", type=Path, metavar="INPUT")
    command.add_argument("output", type=Path, metavar="OUTPUT.npz")
    command.add_argument("--labels", metavar="COLUMN", help=".h5ad: the column of obs to keep")
    command.add_argument("--layer", metavar="NAME", help=".h5ad: a layer, or raw, instead of X")
    command.add_argument("--n-features", type=int, metavar="N", help="svmlight: the columns")
    command.add_argument("--one-based", action="store_true", help="svmlight: indices start at 1")
    command.add_argument("--force", action="store_true", help="replace OUTPUT if it exists")
    command.set_defaults(run=_convert)

    command = commands.add_parser("info", help="show versions, processor, threads, cache and GPU")
    command.set_defaults(run=lambda _: show_config())

    command = commands.add_parser("warmup", help="compile the common CPU kernels ahead of time")
    command.set_defaults(run=_warmup)
    return parser


def _convert(options: argparse.Namespace) -> None:
    if options.output.suffix.lower() != ".npz":  # a forgotten OUTPUT must not cost an input
        raise ValueError(f"the last argument is the output, and must end in .npz: {options.output}")
    request = Request(options.labels, options.layer, options.n_features, not options.one_based)
    done, shown = 0.0, -1

    def report(share: float) -> None:
        nonlocal done, shown
        done += share / len(options.inputs)
        if round(100 * done) > shown:
            shown, bar = round(100 * done), "#" * round(BAR * done)
            stage = "writing" if shown == 100 else "reading"
            print(f"\r{stage} |{bar:<{BAR}}| {shown:3}%", end="", file=sys.stderr, flush=True)

    try:
        convert(options.inputs, options.output, request, options.force, report)
    finally:
        if shown >= 0:
            print(file=sys.stderr)
    matrix = load(options.output).fields[0]
    print(f"{options.output}: {matrix.shape[0]:,} x {matrix.shape[1]:,}, {matrix.nnz:,} entries")


def _warmup(_: argparse.Namespace) -> None:
    if cache_folder() is None:
        raise OSError("no compile cache is writable; set NUMBA_CACHE_DIR to a folder that is")
    warm_up(lambda name: print(f"compiled {name}", flush=True))
