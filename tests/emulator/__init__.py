"""A stand-in GPU, on which the CUDA back end runs unpatched.

`device` makes tensors that torch reports as being on "cuda:0", and `launches` stands in for CuPy by
building each kernel for the host. Together they check the kernels' logic, the Python around them,
and what waits for what. They say nothing about CuPy itself, real concurrency or speed.
"""

import contextlib

import pytest

from jitsparse._loader import transfer
from jitsparse._runtime import backends, cuda
from tests.emulator import device, launches
from tests.emulator.device import GPU, log
from tests.emulator.launches import COMPILER

__all__ = ["COMPILER", "GPU", "emulated", "log"]


@contextlib.contextmanager
def emulated():
    """Offer the stand-in GPU within a block."""
    with pytest.MonkeyPatch.context() as patches, device.Memory() as memory:
        device.install(patches, memory)
        launches.install(patches)
        _forget_handles()
        log.clear()
        try:
            yield GPU
        finally:
            _forget_handles()


def _forget_handles():
    """A real GPU may be in use before and after."""
    for cache in (
        cuda._compile,
        cuda._cupy_stream,
        cuda._alarm,
        backends.has_cupy,
        transfer._side_stream,
    ):
        cache.cache_clear()
