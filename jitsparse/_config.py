"""`show_config`: what decides jitsparse's speed on this machine."""

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path

import llvmlite.binding
import numba
import torch

from jitsparse._runtime import backends, compiling, cpu

_VECTOR_FEATURES = ("sse4.2", "avx", "avx2", "fma", "avx512f", "neon", "sve")
_THREAD_VARIABLES = re.compile(r"(G?OMP|KMP|MKL|NUMBA)_\w+")


def show_config() -> None:
    """Print the versions, processor, threads, compile cache, huge pages, GPUs and back ends.

    Compare it between two machines to see why their timings differ.

    Examples
    --------
    >>> js.show_config()  # doctest: +ELLIPSIS
    jitsparse ...
    """
    for name, value in describe().items():
        print(f"{name:<20} {value}")


def describe() -> dict[str, str]:
    """Return what `show_config` prints."""
    features = llvmlite.binding.get_host_cpu_features()
    model = _find("/proc/cpuinfo", r"model name\s*: (.*)") or platform.processor() or "unknown"
    variables = sorted(filter(_THREAD_VARIABLES.fullmatch, os.environ))
    settings = [f"{name}={os.environ[name]}" for name in variables]
    huge_pages = _find("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]")
    gpus = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    return {
        "jitsparse": _version("jitsparse"),
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        **{name: _version(name) for name in ("Numba", "NumPy", "SciPy")},
        "CPU": f"{model} ({llvmlite.binding.get_host_cpu_name()}), {count_cores()} cores",
        "vector instructions": " ".join(f for f in _VECTOR_FEATURES if features.get(f)) or "none",
        "threads": f"{torch.get_num_threads()} (Numba allows {numba.config.NUMBA_NUM_THREADS})",
        "threading layer": cpu.threading_layer(),
        "environment": " ".join(settings) or "no thread or Numba settings",
        "compile cache": _caches(),
        "huge pages": huge_pages or "unknown",
        "CuPy": _version(*importlib.metadata.packages_distributions().get("cupy", ())),
        "GPU": ", ".join(gpus) or "none",
        "back ends": ", ".join(f"{backends.backend_of(d)} on {d}" for d in backends.devices()),
    }


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _caches() -> str:
    writable = compiling.cache_folder() or "none is writable; set NUMBA_CACHE_DIR"
    read_only = [f"{folder} (read-only)" for folder in compiling.read_only_cache_folders()]
    return ", ".join([str(writable), *read_only])


def _version(*distributions: str) -> str:
    try:
        return ", ".join(map(importlib.metadata.version, set(distributions))) or "not installed"
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _find(path: str, pattern: str) -> str | None:
    with contextlib.suppress(OSError):
        if match := re.search(pattern, Path(path).read_text()):
            return match[1]
    return None
