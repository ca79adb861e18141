"""Compiling and launching CUDA kernels through CuPy, on torch's streams and memory."""

import functools
import re
from collections.abc import Callable, Hashable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitsparse._runtime.backends import CPU
from jitsparse._runtime.interop import literal
from jitsparse._runtime.torch_internals import is_bad_cuda_fork

BLOCK = 256
MAX_BLOCKS = 1 << 20  # kernels stride over the grid, so any amount of work fits
MOST_SORTED = 2**31 - 1
OPTIONS = ("--std=c++17",)


def check_fork(device: torch.device) -> None:
    """Raise where torch would, but say what to do."""
    if device.type == "cuda" and is_bad_cuda_fork():
        raise RuntimeError(
            "CUDA data cannot be used in a forked worker. Use num_workers=0, which is also fastest"
        )


def is_capturing(device: torch.device) -> bool:
    """Tell whether work on `device` is being recorded into a CUDA graph, and not run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Send a host tensor to `device` without waiting for the device."""
    if device.type != "cuda":
        return tensor.to(device)
    check_fork(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def queue_of(device: torch.device) -> Hashable:
    """Return a key for uploads that are kept: only their own stream is sure to see them whole."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else device


def check_sortable(tensor: Tensor) -> None:
    """Raise if a vector is too long for torch to sort where it lies."""
    if len(tensor) > MOST_SORTED and tensor.is_cuda:
        raise ValueError(
            f"this needs a sort of {len(tensor):,} elements, but torch sorts at most "
            f"{MOST_SORTED:,} on a GPU; split the input, or move it to the CPU"
        )


def c_type(dtype: torch.dtype) -> str:
    """Return the name that `common.cuh` gives to `dtype`."""
    return str(dtype).removeprefix("torch.")


class Kernels:
    """The kernels of one `.cu` file.

    A kernel takes pointers and `int64` scalars only. Its declaration drives the launch: each
    template parameter is deduced from a tensor, and every argument is checked against it, because
    CuPy would pass a mismatch through and corrupt memory. A last parameter of type `Alarm*` is
    supplied here.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def source(self) -> str:
        return Path(__file__).with_name("common.cuh").read_text() + self.path.read_text()

    @functools.cached_property
    def declarations(self) -> dict[str, tuple[list[str], list[str]]]:
        """For each kernel, its template parameters and its parameter types, such as `Value*`."""
        pattern = r"(?:template <([^>]*)>\s*)?__global__ void (\w+)\(([^)]*)\)"
        return {
            name: (
                re.findall(r"typename (\w+)", template),
                re.findall(r"(?:const )?(\w+\*?)(?: __restrict__)? \w+(?:,|$)", parameters),
            )
            for template, name, parameters in re.findall(pattern, self.source)
        }

    def launch(self, name: str, threads: int, *args: Tensor | int) -> None:
        """Run a kernel on up to `threads` threads, on its tensors' device and current stream."""
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        device = tensors[0].device
        if not all(t.device == device and t.is_contiguous() and literal(t) is t for t in tensors):
            raise ValueError(f"{name} needs plain, contiguous tensors on one device")
        dtypes = tuple(arg.dtype if isinstance(arg, Tensor) else None for arg in args)
        words = [arg.data_ptr() if isinstance(arg, Tensor) else int(arg) for arg in args]
        if threads:
            alarm, blocks = _alarm(), min(-(-threads // BLOCK), MAX_BLOCKS)
            words += [alarm.ctypes.data] * (self.declarations[name][1][-1] == "Alarm*")
            run(self, instantiate(self, name, dtypes), device, blocks, words)
            if alarm[0]:
                alarm[0] = 0
                raise ValueError(
                    "a matrix on the GPU changed after as_csr: an index is out of range. Nothing "
                    "waits for the GPU, so the call that met it may be an earlier one"
                )


@functools.cache
def _alarm() -> np.ndarray:
    """Return a flag that kernels on any GPU can write, and the host can read without waiting."""
    return torch.zeros(1, dtype=torch.int32, device=CPU, pin_memory=True).numpy()


@functools.cache
def instantiate(kernels: Kernels, name: str, dtypes: tuple[torch.dtype | None, ...]) -> str:
    """Return the C++ name of the kernel that takes tensors of `dtypes`, where None is a scalar."""
    template, parameters = kernels.declarations[name]
    bound: dict[str, str] = {}
    for parameter, dtype in zip([p for p in parameters if p != "Alarm*"], dtypes, strict=True):
        found = "int64" if dtype is None else f"{c_type(dtype)}*"
        if parameter[:-1] in template and dtype is not None:
            parameter = bound.setdefault(parameter[:-1], c_type(dtype)) + "*"
        if parameter != found:
            raise TypeError(f"{name} takes {parameter} where it was given {found}")
    return f"{name}<{', '.join(bound[key] for key in template)}>" if template else name


def run(kernels: Kernels, name: str, device: torch.device, blocks: int, words: list[int]) -> None:
    """Launch one instantiation. Pointers and scalars alike are passed as 64-bit words."""
    # CuPy follows torch's choice of device. Leaving its own guard would open a context on GPU 0.
    with torch.cuda.device(device), _stream(torch.cuda.current_stream(device)):
        _compile(kernels, name, device.index)((blocks,), (BLOCK,), tuple(words))


@functools.cache
def _compile(kernels: Kernels, name: str, device_index: int) -> Callable[..., None]:
    import cupy

    module = cupy.RawModule(code=kernels.source, options=OPTIONS, name_expressions=[name])
    return module.get_function(name)


@functools.lru_cache(maxsize=64)
def _stream(stream: torch.cuda.Stream) -> Any:
    import cupy

    handle = SimpleNamespace(__cuda_stream__=lambda: (0, stream.cuda_stream))
    return cupy.cuda.Stream.from_external(handle)
