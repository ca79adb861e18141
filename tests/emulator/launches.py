"""A stand-in for the little of CuPy that jitsparse uses. It builds kernels with g++.

In a process that has AddressSanitizer loaded, they are built with that and UBSan, and each tensor
argument is copied to a block of exactly its size.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from jitsparse._runtime import cuda
from tests.emulator.device import Stream, log
from tests.support import ROOT

COMPILER = shutil.which("g++")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "--param=asan-stack=0"]
SANITIZING = "libasan" in os.environ.get("LD_PRELOAD", "")
HEADER = Path(__file__).with_name("host.hpp")
CACHE = ROOT / "build" / "stand-in"  # the libraries, named by all that goes into them
VECTOR = 32  # bytes; the copies keep their place within the widest one


def sanitizing_environment():
    """Return the variables under which a new process checks its kernels, or None."""
    asan = subprocess.check_output([COMPILER, "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.exists(asan):
        return None
    # It must find torch's C++ library at the start, to pass exceptions on.
    runtime = re.search(r"/\S+/libstdc\+\+\S+", Path("/proc/self/maps").read_text())[0]
    return {"LD_PRELOAD": f"{asan} {runtime}", "ASAN_OPTIONS": "detect_leaks=0"}


def install(patches):
    streams = SimpleNamespace(from_external=_as_cupy_stream)
    cupy = SimpleNamespace(RawModule=_CupyModule, cuda=SimpleNamespace(Stream=streams))
    cupy.ndarray = type("ndarray", (), {})  # SciPy looks for it in any module named cupy
    patches.setitem(sys.modules, "cupy", cupy)
    launch = cuda.Kernels.launch

    def checked(kernels, name, threads, /, **arguments):
        _sizes.clear()
        for position, parameter in enumerate(kernels.declarations[name].parameters):
            if isinstance(tensor := arguments.get(parameter), Tensor):
                assert tensor.is_cuda, f"{name} was given host memory"
                _sizes[position] = tensor.nbytes
        launch(kernels, name, threads, **arguments)

    patches.setattr(cuda.Kernels, "launch", checked)
    patches.setattr(cuda, "current_stream_handle", lambda _: Stream.current.cuda_stream)


_sizes = {}  # of the tensors of the current launch, by position


def _as_cupy_stream(stream):
    _, handle = stream.__cuda_stream__()
    return SimpleNamespace(ptr=handle)


class _CupyModule:
    """Takes a launch as CuPy does, and hands each argument's 64 bits to a `RawModule`."""

    def __init__(self, **options):
        self.module = RawModule(**options)

    def get_function(self, name):
        def launch(grid, block, arguments, *, stream):
            assert stream.ptr == Stream.current.cuda_stream
            self.module.get_function(name)(grid, block, list(map(_bits_of, arguments)))

        return launch


def _bits_of(argument):
    if type(argument) is float:
        return int(np.float64(argument).view(np.int64))
    assert type(argument) is int
    return argument


class RawModule:
    def __init__(self, code, options, name_expressions):
        self.code, self.options = code, options

    def get_function(self, name):
        def launch(grid, block, words):
            log.note("launch", name.partition("<")[0])
            run = _build(self.code, self.options, name, len(words))
            with _exact_copies(words) if SANITIZING else contextlib.nullcontext(words) as passed:
                run(min(grid[0], 3), (ctypes.c_int64 * len(passed))(*passed))  # so it must stride

        return launch


@functools.cache
def _build(code, options, name, count):
    if SANITIZING:
        print("sanitizing", name)
    call = f"{name}({', '.join(f'Word{{{i}}}' for i in range(count))})"
    driver = f"""
    extern "C" void run(unsigned blocks, const int64* words) {{
      run_grid(blocks, words, [] {{ {call}; }});
    }}"""
    flags = [*options, "-O1", *SANITIZERS * SANITIZING, "-shared", "-fPIC", "-xc++", "-"]
    source = HEADER.read_text() + code + driver
    library = CACHE / f"{hashlib.sha256(repr((flags, source)).encode()).hexdigest()[:32]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        command = [COMPILER, *flags, "-o", unfinished]
        environment = os.environ | {"LD_PRELOAD": ""}
        subprocess.run(command, input=source, text=True, check=True, env=environment)
        unfinished.replace(library)
    return ctypes.CDLL(library).run


@contextlib.contextmanager
def _exact_copies(words):
    """Yield the words with each tensor moved to where its end borders on forbidden memory."""
    libc = ctypes.CDLL(None)
    copies = {}
    for address, size in {(words[i], size) for i, size in _sizes.items()}:
        block = ctypes.c_void_p()
        libc.posix_memalign(ctypes.byref(block), VECTOR, address % VECTOR + size)
        copies[address, size] = ctypes.memmove(block.value + address % VECTOR, address, size)
    yield [copies.get((word, _sizes.get(i)), word) for i, word in enumerate(words)]
    for (address, size), copy in copies.items():
        ctypes.memmove(address, copy, size)
        libc.free(ctypes.c_void_p(copy - address % VECTOR))
