"""Running every operation: to fill the compile cache, or to compare the back ends."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from jitsparse._calls import CALLS, SIZE
from jitsparse._csr import CSRMatrix
from jitsparse._runtime.backends import CPU, PORTABLE, VARIABLE, backend_of, forcing_portable

Report = Callable[[str], object]
TOLERANCE = 1e-4  # relative to a result's largest element


def warm_up(report: Report) -> None:
    """Run each operation on the common types."""
    with _threads(2), forcing_portable(False):
        for name, call in CALLS.items():
            collections.deque(call(CPU, SIZE), 0)
            report(f"compiled {name}")


def check(devices: Sequence[torch.device], report: Report, size: int = SIZE) -> bool:
    """Tell whether each back end of each device gives what Numba does on one thread."""
    with forcing_portable(False):
        pairs = [(d, own) for d in devices for own in dict.fromkeys([backend_of(d), PORTABLE])]
    failed = set[tuple[torch.device, str]]()
    for name, call in CALLS.items():
        with _threads(1), forcing_portable(False):
            expected = [own for result in call(CPU, size) for own in _on_host(result)]
        for device, backend in pairs:
            try:
                with forcing_portable(backend == PORTABLE):
                    found = (own for result in call(device, size) for own in _on_host(result))
                    for pair in zip(found, expected, strict=True):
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


def _on_host(result: Any) -> list[Tensor]:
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
    return [array.detach().cpu() for array in arrays]


def _compare(found: Tensor, expected: Tensor) -> None:
    if found.dtype != expected.dtype or not torch.equal(found, expected):
        inexact = expected.is_floating_point() and expected.numel()
        largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if inexact else 0
        torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE * largest)


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
