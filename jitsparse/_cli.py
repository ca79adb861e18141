"""The `jitsparse` command."""

import argparse
import contextlib
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from jitsparse._check import check, warm_up
from jitsparse._config import show_config
from jitsparse._data.dataset import table_of
from jitsparse._data.joining import JOINS
from jitsparse._io import convert, load
from jitsparse._io.survey import describe_file
from jitsparse._runtime.backends import devices
from jitsparse._runtime.compiling import cache_folder


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    warnings.filterwarnings("ignore", r"Sparse \w+ tensor support is in beta")
    try:
        with _exiting_on_sigterm():
            return options.run(options) or 0
    except (ImportError, OSError, TypeError, ValueError) as error:
        print(f"jitsparse: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Turn a scheduler's request to stop into an exception, so that temporary files are deleted."""
    if threading.current_thread() is not threading.main_thread():  # no other may set a handler
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jitsparse", description="Fast sparse batches for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("convert", help="join files into one .npz that load() maps")
    command.add_argument("inputs", nargs="+", type=Path, metavar="INPUT")
    command.add_argument("output", type=Path, metavar="OUTPUT.npz")
    command.add_argument("--join", choices=JOINS, default="exact", help="which columns to keep")
    command.add_argument("--compact", action="store_true", help="store in the narrowest types")
    command.add_argument("--packed", action="store_true", help="store bit-packed rows: smallest")
    command.add_argument(
        "--labels", action="append", metavar="COLUMN", help="AnnData: a column of obs; may repeat"
    )
    command.add_argument(
        "--fields",
        action="append",
        metavar="PLACES",
        help="such as X,layers/NAME,obsm/NAME,obs/NAME,obs/*; may repeat",
    )
    command.add_argument("--source", metavar="NAME", help="add a field that tells each row's file")
    command.add_argument("--layer", metavar="NAME", help="a layer, raw, obsm/NAME or a genome")
    command.add_argument("--feature-type", metavar="TYPE", help="10x: the kind of columns to keep")
    command.add_argument("--n-features", type=int, metavar="N", help="svmlight: the columns")
    command.add_argument("--one-based", action="store_true", help="svmlight: indices start at 1")
    command.add_argument("--force", action="store_true", help="replace OUTPUT if it exists")
    command.set_defaults(run=_convert)

    command = commands.add_parser("info", help="describe a file, or else this machine")
    command.add_argument("file", nargs="?", type=Path, metavar="FILE")
    command.set_defaults(run=_info)

    command = commands.add_parser("check", help="compare every device and back end with the CPU")
    command.set_defaults(run=lambda _: int(not check(devices(), _say)))

    command = commands.add_parser("warmup", help="compile the common CPU kernels ahead of time")
    command.set_defaults(run=_warmup)
    return parser


def _convert(options: argparse.Namespace) -> None:
    if options.output.suffix.lower() != ".npz":  # a forgotten OUTPUT must not cost an input
        raise ValueError(f"the last argument is the output, and must end in .npz: {options.output}")
    places = None
    if options.fields:
        places = [place.strip() for place in ",".join(options.fields).split(",")]
    convert(
        options.inputs,
        options.output,
        join=options.join,
        compact=options.compact,
        packed=options.packed,
        force=options.force,
        source=options.source,
        fields=places,
        labels=options.labels,
        layer=options.layer,
        n_features=options.n_features,
        zero_based=not options.one_based,
        feature_type=options.feature_type,
    )
    table = table_of(load(options.output))
    if table.has_matrix:
        matrix = table.main.shown()
        size = f"{matrix.shape[0]:,} x {matrix.shape[1]:,}, {matrix.nnz:,} entries"
    else:
        size = f"{len(table):,} rows"
    print(f"{options.output}: {size}")


def _info(options: argparse.Namespace) -> None:
    if options.file is None:
        show_config()
    else:
        print(describe_file(options.file))


def _warmup(_: argparse.Namespace) -> None:
    if cache_folder() is None:
        raise OSError("no compile cache is writable; set NUMBA_CACHE_DIR to a folder that is")
    warm_up(_say)


def _say(line: str) -> None:
    print(line, flush=True)
