"""Compiling and launching CUDA kernels through CuPy, on torch's streams and memory."""

import functools
import numbers
import re
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitsparse._compat.torch_private import current_stream_handle, is_bad_cuda_fork
from jitsparse._runtime.arguments import ceil_div
from jitsparse._runtime.backends import CPU
from jitsparse._runtime.source_files import source_of

BLOCK = 256  # threads
MAX_BLOCKS = 1 << 20  # kernels stride over the grid, so any amount of work fits
MOST_SORTED = 2**31 - 1  # elements, in one of torch's sorts on a GPU
OPTIONS = ("--std=c++17",)
WARP = 32  # threads
# What a kernel may write into its `Alarm`.
BROKEN_MATRIX, NEGATIVE_COUNT = 1, 2
ALARMS = {
    BROKEN_MATRIX: "a matrix on the GPU changed after as_csr: an index is out of range",
    NEGATIVE_COUNT: "target must hold counts, but a loss on the GPU met a negative one",
}

#: A tensor for a pointer, or None for a null one; a number for a scalar; or the name of a C++ type.
Argument = Tensor | float | str | None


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
    parameters: dict[str, str]  # by name, their types: a pointer, "int64" or "float64"


class Kernels:
    """The kernels of one `.cu` file.

    A kernel's declaration drives its launch. Arguments are bound by name and checked against it,
    because CuPy would pass a mismatch through and corrupt memory. Each template parameter is
    deduced from a tensor, or else given by name too. A parameter `Alarm* alarm` is supplied here.
    """

    def __init__(
        self, path: Path, constants: Mapping[str, int], prelude: Callable[[], str] = str
    ) -> None:
        """The file may use the `constants`, and the code that `prelude` generates."""
        self.path = path
        self.constants = constants
        self.prelude = prelude

    @functools.cached_property
    def source(self) -> str:
        shared = {"WARP": WARP, "BROKEN_MATRIX": BROKEN_MATRIX, "NEGATIVE_COUNT": NEGATIVE_COUNT}
        constants = {**shared, **self.constants}
        enums = "".join(f"enum {{ {name} = {value} }};\n" for name, value in constants.items())
        common = source_of(Path(__file__).with_name("common.cuh")).decode()
        return enums + common + self.prelude() + source_of(self.path).decode()

    @functools.cached_property
    def declarations(self) -> dict[str, Declaration]:
        """The declaration of each kernel, by name."""
        kernel = r"(?:template <([^>]*)>\s*)?__global__ void (\w+)\(([^)]*)\)"
        parameter = r"(?:const )?(\w+\*?)(?: __restrict__)? (\w+)(?:,|$)"
        declarations = {}
        for template, name, parameters in re.findall(kernel, self.source):
            types = {name: kind for kind, name in re.findall(parameter, parameters)}
            declarations[name] = Declaration(re.findall(r"typename (\w+)", template), types)
        return declarations

    def launch(self, name: str, threads: int, /, **arguments: Argument) -> None:
        """Run a kernel on up to `threads` threads, on its tensors' device and current stream."""
        values: dict[str, object] = {}
        kinds: list[torch.dtype | type | str] = []
        device = None
        for parameter, argument in arguments.items():
            if isinstance(argument, Tensor):
                device = device or argument.device
                values[parameter] = _address_of(argument, device)
                kinds.append(argument.dtype)
            else:
                values[parameter] = 0 if argument is None else argument
                kinds.append(argument if type(argument) is str else type(argument))
        instance = instantiate(self, name, tuple(arguments), tuple(kinds))
        if not threads or device is None:
            return

        alarm, values["alarm"] = _alarm()
        in_order = tuple([convert(values[parameter]) for parameter, convert in instance.parameters])
        run(self, instance.name, device.index, min(ceil_div(threads, BLOCK), MAX_BLOCKS), in_order)
        if cause := alarm.item():
            silence_alarm(device)
            raise ValueError(
                f"{ALARMS[cause]}. Nothing waits for the GPU, so the call that met it may be an "
                "earlier one"
            )


def _address_of(tensor: Tensor, device: torch.device) -> int:
    address = tensor.data_ptr()
    is_plain = tensor.is_contiguous() and not tensor.is_neg() and (address or not tensor.numel())
    if not is_plain or tensor.device != device:
        raise ValueError("a kernel needs plain, contiguous tensors on one device")
    return address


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


class Instance(NamedTuple):
    """A kernel with its template parameters filled in."""

    name: str  # in C++
    parameters: list[tuple[str, Callable]]  # in order, each with `int` or `float` to pass it as


@functools.cache
def instantiate(kernels: Kernels, name: str, names: tuple[str, ...], kinds: tuple) -> Instance:
    """Return the instance of a kernel for some arguments, or raise if they do not fit it.

    The kind of a tensor is its dtype, that of a type's name is that name, and that of any other
    argument is its class. A template parameter that only null pointers have becomes float32.
    """
    template, parameters = kernels.declarations[name]
    given = dict(zip(names, kinds, strict=True))
    types = {parameter: given.pop(parameter) for parameter in template if parameter in given}
    if set(given) != set(parameters) - {"alarm"}:
        raise TypeError(f"{name} takes {list(parameters)}, but was given {list(given)}")
    for parameter, kind in given.items():
        expected = parameters[parameter]
        if isinstance(kind, torch.dtype):
            pointee = expected.removesuffix("*")
            if pointee in template:
                expected = types.setdefault(pointee, c_type(kind)) + "*"
            fits = expected == f"{c_type(kind)}*"
        elif expected.endswith("*"):
            fits = kind is type(None)
        else:
            fits = issubclass(kind, numbers.Integral if expected == "int64" else numbers.Real)
        if not fits:
            raise TypeError(f"{parameter} of {name} is {expected}, but was given {kind}")

    if template:
        name += f"<{', '.join(types.get(parameter, 'float32') for parameter in template)}>"
    conversions = [(key, float if kind == "float64" else int) for key, kind in parameters.items()]
    return Instance(name, list(conversions))


def run(kernels: Kernels, name: str, device: int, blocks: int, arguments: tuple) -> None:
    """Launch one instance. CuPy passes each int as 64 bits, which serves for an address too."""
    if device != torch.cuda.current_device():
        # CuPy follows torch's choice. Leaving its own guard would open a context on GPU 0.
        with torch.cuda.device(device):
            return run(kernels, name, device, blocks, arguments)
    stream = _cupy_stream(current_stream_handle(device))
    _compile(kernels, name, device)((blocks,), (BLOCK,), arguments, stream=stream)


@functools.cache
def _compile(kernels: Kernels, name: str, device_index: int) -> Callable[..., None]:
    import cupy

    module = cupy.RawModule(code=kernels.source, options=OPTIONS, name_expressions=[name])
    return module.get_function(name)


@functools.lru_cache(maxsize=64)
def _cupy_stream(handle: int) -> object:
    import cupy

    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
