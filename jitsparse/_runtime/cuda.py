"""Compiling and launching CUDA kernels through CuPy, on torch's streams and memory."""

import functools
import re
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._compat.torch_private import is_bad_cuda_fork
from jitsparse._runtime.arguments import ceil_div
from jitsparse._runtime.backends import CPU
from jitsparse._runtime.source_files import source_of

BLOCK = 256  # threads
MAX_BLOCKS = 1 << 20  # kernels stride over the grid, so any amount of work fits
MOST_SORTED = 2**31 - 1  # elements, in one of torch's sorts on a GPU
OPTIONS = ("--std=c++17",)
#: What a kernel means by the number that it writes into its `Alarm`, as in common.cuh.
ALARMS = {
    1: "a matrix on the GPU changed after as_csr: an index is out of range",
    2: "target must hold counts, but a loss on the GPU met a negative one",
}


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


class Declaration(NamedTuple):
    """What a kernel's source says about its parameters."""

    template: list[str]  # the names of its template parameters
    parameters: list[str]  # their types, such as "Value*" or "int64"


class Kernels:
    """The kernels of one `.cu` file.

    A kernel takes pointers and `int64` scalars only. Its declaration drives the launch: each
    template parameter is named by a keyword or deduced from a tensor, and every argument is checked
    against it, because CuPy would pass a mismatch through and corrupt memory. A last parameter of
    type `Alarm*` is supplied here. `prelude` returns generated code that the file uses.
    """

    def __init__(self, path: Path, prelude: Callable[[], str] = str) -> None:
        self.path = path
        self.prelude = prelude

    @functools.cached_property
    def source(self) -> str:
        common = source_of(Path(__file__).with_name("common.cuh")).decode()
        return common + self.prelude() + source_of(self.path).decode()

    @functools.cached_property
    def declarations(self) -> dict[str, Declaration]:
        """The declaration of each kernel, by name."""
        kernel = r"(?:template <([^>]*)>\s*)?__global__ void (\w+)\(([^)]*)\)"
        parameter = r"(?:const )?(\w+\*?)(?: __restrict__)? \w+(?:,|$)"
        declarations = {}
        for template, name, parameters in re.findall(kernel, self.source):
            type_names = re.findall(r"typename (\w+)", template)
            declarations[name] = Declaration(type_names, re.findall(parameter, parameters))
        return declarations

    def launch(self, name: str, threads: int, *args: Tensor | int, **types: str) -> None:
        """Run a kernel on up to `threads` threads, on its tensors' device and current stream."""
        words: list[int] = []
        dtypes: list[torch.dtype | None] = []
        device = None
        for arg in args:  # one loop, since the host's time is what limits most calls
            if not isinstance(arg, Tensor):
                words.append(int(arg))
                dtypes.append(None)
                continue
            address = arg.data_ptr()
            device = device or arg.device
            is_plain = arg.is_contiguous() and not arg.is_neg() and (address or not arg.numel())
            if not is_plain or arg.device != device:
                raise ValueError(f"{name} needs plain, contiguous tensors on one device")
            words.append(address)
            dtypes.append(arg.dtype)
        if not threads or device is None:
            return

        alarm, alarm_address = _alarm()
        if self.declarations[name].parameters[-1] == "Alarm*":
            words.append(alarm_address)
        blocks = min(ceil_div(threads, BLOCK), MAX_BLOCKS)
        run(self, instantiate(self, name, *dtypes, **types), device.index, blocks, words)
        if cause := alarm.item():
            silence_alarm(device)
            raise ValueError(
                f"{ALARMS[cause]}. Nothing waits for the GPU, so the call that met it may be an "
                "earlier one"
            )


def host_flag() -> tuple[np.ndarray, int]:
    """Return a flag that the host reads without waiting, and where any GPU can write it."""
    flag = torch.zeros(1, dtype=torch.int32, device=CPU, pin_memory=True)
    return flag.numpy(), flag.data_ptr()


_alarm = functools.cache(host_flag)


def silence_alarm(device: torch.device) -> None:
    """Lower the alarm, once the kernels that may raise it for the same fault have run."""
    torch.cuda.synchronize(device)
    alarm, _ = _alarm()
    alarm[0] = 0


@functools.cache
def instantiate(kernels: Kernels, name: str, *dtypes: torch.dtype | None, **types: str) -> str:
    """Return the C++ name of the kernel that takes tensors of `dtypes`, where None is a scalar.

    `types` gives the template parameters that no tensor determines.
    """
    template, parameters = kernels.declarations[name]
    parameters = [parameter for parameter in parameters if parameter != "Alarm*"]
    for expected, dtype in zip(parameters, dtypes, strict=True):
        actual = "int64" if dtype is None else f"{c_type(dtype)}*"
        element = expected[:-1]
        if element in template and dtype is not None:
            expected = types.setdefault(element, c_type(dtype)) + "*"
        if expected != actual:
            raise TypeError(f"{name} takes {expected} where it was given {actual}")
    if not template:
        return name
    arguments = ", ".join(types[parameter] for parameter in template)
    return f"{name}<{arguments}>"


def run(kernels: Kernels, name: str, device: int, blocks: int, words: list[int]) -> None:
    """Launch one instantiation. Pointers and scalars alike are passed as 64-bit words."""
    # CuPy follows torch's choice of device. Leaving its own guard would open a context on GPU 0.
    with torch.cuda.device(device), _stream(torch.cuda.current_stream(device)):
        function = _compile(kernels, name, device)
        function((blocks,), (BLOCK,), tuple(words))


@functools.cache
def _compile(kernels: Kernels, name: str, device_index: int) -> Callable[..., None]:
    import cupy

    module = cupy.RawModule(code=kernels.source, options=OPTIONS, name_expressions=[name])
    return module.get_function(name)


@functools.lru_cache(maxsize=64)
def _stream(stream: torch.cuda.Stream) -> AbstractContextManager:
    """Return one of torch's streams as CuPy's."""
    import cupy

    handle = SimpleNamespace(__cuda_stream__=lambda: (0, stream.cuda_stream))
    return cupy.cuda.Stream.from_external(handle)
