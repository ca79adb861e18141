"""Running every operation: to fill the compile cache, or to compare the back ends."""

import contextlib
import logging
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch
from torch import Tensor

from jitsparse._calls import CALLS, SIZE
from jitsparse._config import count_cores
from jitsparse._csr import CSRMatrix
from jitsparse._runtime.backends import CPU, PORTABLE, VARIABLE, backend_of, forcing_portable
from jitsparse._runtime.compiling import cache_folder

Report = Callable[[str], object]
TOLERANCE = 1e-4  # relative to a result's largest element


def warm_up(report: Report) -> None:
    """Run each group of operations on the common types, in as many processes as there are cores."""
    workers = min(count_cores(), len(CALLS))
    report(
        f"Compiling {len(CALLS)} groups of kernels in {workers} processes, into {cache_folder()}"
    )
    start = time.monotonic()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        names = {pool.submit(run_group, name): name for name in CALLS}
        try:
            for done, future in enumerate(as_completed(names), 1):
                future.result()
                seconds = time.monotonic() - start
                report(f"[{done:2}/{len(names)}] compiled {names[future]}, after {seconds:.0f} s")
        finally:
            pool.shutdown(cancel_futures=True)


def run_group(name: str) -> None:
    """Compile the kernels of one group of `CALLS`, or load them from the cache."""
    logging.getLogger("jitsparse").setLevel(logging.ERROR)  # `warm_up` says that it compiles
    with _threads(2), forcing_portable(False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Sparse \w+ tensor support is in beta")
        for _ in CALLS[name](CPU, SIZE):
            pass


def check(
    devices: Sequence[torch.device], report: Report, size: int = SIZE, groups: Sequence[str] = ()
) -> bool:
    """Tell whether each back end of each device gives what Numba does on one thread.

    `groups` names some of `CALLS`. By default all run.
    """
    with forcing_portable(False):
        pairs = [
            (device, backend)
            for device in devices
            for backend in dict.fromkeys([backend_of(device), PORTABLE])
        ]
    failed = set[tuple[torch.device, str]]()
    for name in groups or CALLS:
        call = CALLS[name]
        with _threads(1), forcing_portable(False):
            expected = list(_host_arrays(call(CPU, size)))
        for device, backend in pairs:
            try:
                with forcing_portable(backend == PORTABLE):
                    actual = _host_arrays(call(device, size))
                    for pair in zip(actual, expected, strict=True):
                        _compare(*pair)
                verdict = "ok"
            except Exception as error:  # a driver can raise anything, and the other lines matter
                failed.add((device, backend))
                verdict = f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
            report(f"{device!s:<8}{backend:<10}{name:<14}{verdict}")
    for device, backend in sorted(failed, key=str):
        if backend != PORTABLE and (device, PORTABLE) not in failed:
            report(f"To avoid the {backend} back end on {device}, set {VARIABLE}={PORTABLE}.")
        elif backend == PORTABLE and device != CPU:
            report(f"To avoid {device}, keep matrices on the CPU, and move dense batches there.")
        elif backend == PORTABLE:
            report(f"To avoid the {PORTABLE} back end on the CPU, leave {VARIABLE} unset.")
    return not failed


def _host_arrays(results: Iterator[object]) -> Iterator[Tensor]:
    for result in results:
        for array in _arrays_of(result):
            yield array.detach().cpu()


def _arrays_of(result: object) -> list[Tensor]:
    """Return the dense arrays of which a result consists."""
    if isinstance(result, CSRMatrix):
        arrays = [result.indptr, result.indices, result.values]
    elif not isinstance(result, Tensor):
        arrays = []
    elif result.is_sparse:
        arrays = [result.coalesce().indices(), result.coalesce().values()]
    elif result.is_sparse_csr:
        arrays = [result.crow_indices(), result.col_indices(), result.values()]
    else:
        arrays = [result]
    return arrays


def _compare(actual: Tensor, expected: Tensor) -> None:
    if actual.dtype != expected.dtype or not torch.equal(actual, expected):
        inexact = expected.is_floating_point() and expected.numel()
        largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if inexact else 0
        torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE * largest)


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
