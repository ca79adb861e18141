"""Running the CUDA back end on the host.

No kernel uses barriers or shared memory, so running its threads one after another is a schedule
that a GPU could choose. This checks the kernels' logic and their launches. It says nothing about
CuPy, streams, races or speed.
"""

import ctypes
import functools
import importlib
import inspect
import shutil
import subprocess
import tempfile
from pathlib import Path

import jitsparse._ops
from jitsparse._runtime import cuda

COMPILER = shutil.which("g++")
OPERATIONS = [path.parent.name for path in Path(jitsparse._ops.__path__[0]).glob("*/cuda.py")]

PRELUDE = """
#define __global__
#define __device__
struct { unsigned x; } blockIdx, threadIdx, blockDim, gridDim;
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline double sqrt(double x) { return __builtin_sqrt(x); }
inline float half_to_float(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
inline unsigned short float_to_half(float x) {
  return __builtin_bit_cast(unsigned short, _Float16(x));
}
template <class T> T atomicAdd(T* at, T x) { T old = *at; *at += x; return old; }
template <class T> T atomicCAS(T* at, T a, T b) { T old = *at; if (old == a) *at = b; return old; }
"""


@functools.cache
def _build(kernels, name, count):
    arguments = ", ".join(f"Word{{words[{i}]}}" for i in range(count))
    driver = f"""
    struct Word {{ int64 bits; template <class T> operator T() const {{ return (T)bits; }} }};
    extern "C" void run(unsigned blocks, const int64* words) {{
      gridDim.x = blocks, blockDim.x = {cuda.BLOCK};
      for (blockIdx.x = blocks; blockIdx.x--;)  // backwards, so that nothing relies on the order
        for (threadIdx.x = blockDim.x; threadIdx.x--;) {name}({arguments});
    }}"""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernel.so"
        command = [COMPILER, "-std=c++17", "-O1", "-shared", "-fPIC", "-xc++", "-", "-o", library]
        subprocess.run(command, input=PRELUDE + kernels.source + driver, text=True, check=True)
        return ctypes.CDLL(library).run


def _run(kernels, name, device, blocks, words):
    blocks = min(blocks, 3)  # large inputs must stride over the grid
    _build(kernels, name, len(words))(blocks, (ctypes.c_int64 * len(words))(*words))


def install(monkeypatch):
    """Send CPU tensors through each operation's CUDA half."""
    monkeypatch.setattr(cuda, "run", _run)
    for operation in OPERATIONS:
        host, gpu = (
            importlib.import_module(f"jitsparse._ops.{operation}.{m}") for m in ("cpu", "cuda")
        )
        for name, function in inspect.getmembers(gpu, inspect.isfunction):
            if function.__module__ == gpu.__name__ and not name.startswith("_"):
                monkeypatch.setattr(host, name, function)
