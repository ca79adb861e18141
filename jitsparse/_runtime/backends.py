"""Which code serves a device: Numba, CUDA kernels through CuPy, or torch's own operations."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch

CPU = torch.device("cpu")
NUMBA, CUDA, PORTABLE = "numba", "cuda", "portable"
VARIABLE = "JITSPARSE_BACKEND"
WITHOUT_FLOAT64 = ("mps",)

_forced = os.environ.get(VARIABLE, "").strip().lower()


def backend_of(device: torch.device) -> str:
    """Return the name of the back end that computes on `device`."""
    if device == CPU and not _forced:  # several times faster than reading its type
        return NUMBA
    check_device(device)
    if _forced not in ("", PORTABLE):
        raise ValueError(f"{VARIABLE} must be '{PORTABLE}' or unset; got {_forced!r}")
    if _forced:
        return PORTABLE
    if device.type == "cpu":
        return NUMBA
    return CUDA if device.type == "cuda" and has_cupy() else PORTABLE


def choose_backend(
    device: torch.device, cpu: ModuleType, portable: ModuleType, cuda: ModuleType | None = None
) -> ModuleType:
    """Return the one of an operation's modules that serves `device`."""
    if device == CPU and not _forced:  # spares the most common case a call
        return cpu
    name = backend_of(device)
    if name is NUMBA:
        return cpu
    if name is CUDA and cuda is not None:
        return cuda
    return portable


@contextlib.contextmanager
def forcing_portable(force: bool = True) -> Iterator[None]:
    """Override the environment variable within a block, for all threads."""
    global _forced
    before = _forced
    _forced = PORTABLE if force else ""
    try:
        yield
    finally:
        _forced = before


def check_device(device: torch.device) -> None:
    """Raise if tensors on `device` cannot be computed with."""
    if device.type == "meta":
        raise ValueError("jitsparse cannot compute on the 'meta' device, which holds no data")


@functools.cache
def has_cupy() -> bool:
    """Tell whether CuPy can launch the kernels. torch calls AMD's GPUs "cuda" too."""
    if torch.version.hip:
        return False
    try:
        importlib.import_module("cupy")
    except ImportError as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == "cupy"):
            warnings.warn(
                f"CuPy does not load, so the GPU uses the portable back end: {error}",
                stacklevel=1,
            )
        return False
    return True


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on a device that has none."""
    if device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64:
        return torch.float32
    return torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64


def devices() -> list[torch.device]:
    """Return the CPU and every accelerator that is present."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return [CPU]
    accelerators = [torch.device(kind.type, i) for i in range(torch.accelerator.device_count())]
    return [CPU, *accelerators]
