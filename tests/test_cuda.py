"""The CUDA back end: what can be checked anywhere, then what needs a GPU."""

import contextlib
import importlib
import itertools
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import jitsparse as js
from jitsparse._data import transfer
from jitsparse._runtime import cuda
from tests import emulator
from tests.support import DTYPES, FLOATS, LAYOUTS, SIGNED, A, dense, random_csr

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

INDICES = [torch.int32, torch.int64]
#: The types that each name of a template parameter stands for.
TYPES = {"Value": DTYPES, "OutValue": DTYPES, "Key": SIGNED, "Real": FLOATS, "Sum": FLOATS[2:]}
TYPES |= dict.fromkeys(["Offset", "Index", "OutIndex"], INDICES)

X = random_csr(0, 50)


def kernels_of(operation):
    return getattr(importlib.import_module(f"jitsparse._ops.{operation}.cuda"), "kernels", None)


@pytest.mark.parametrize("operation", sorted(o for o in emulator.OPERATIONS if kernels_of(o)))
def test_every_kernel_compiles_for_every_dtype(operation):
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    kernels = kernels_of(operation)
    assert len(kernels.declarations) == kernels.source.count("__global__")
    names = [
        f"{name}<{', '.join(map(cuda.c_type, dtypes))}>" if dtypes else name
        for name, (template, _) in kernels.declarations.items()
        for dtypes in itertools.product(*(TYPES[parameter] for parameter in template))
    ]
    program = nvrtc.createProgram(kernels.source, f"{operation}.cu", [], [])
    for name in names:
        nvrtc.addNameExpression(program, name)
    with contextlib.suppress(nvrtc.NVRTCError):
        nvrtc.compileProgram(program, [*cuda.OPTIONS, "-arch=sm_90"])
    assert not nvrtc.getProgramLog(program).strip("\0")
    binary = nvrtc.getCUBIN(program)
    assert all(nvrtc.getLoweredName(program, name).encode() in binary for name in names)


def test_the_launcher_checks_every_argument():
    launch, longs = kernels_of("unique").launch, torch.zeros(4, dtype=torch.int64)
    with pytest.raises(TypeError, match=r"takes int64\* where it was given int32\*"):
        launch("encode", 4, longs, 4, 0, 0, 0, longs.int())
    with pytest.raises(TypeError, match=r"takes int64 where it was given int64\*"):
        launch("encode", 4, longs, longs, 0, 0, 0, longs)
    with pytest.raises(ValueError, match="contiguous"):
        launch("encode", 2, longs[::2], 2, 0, 0, 0, longs)


def test_errors_say_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match="pip install cupy-cuda"):
        cuda.require()
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    with pytest.raises(RuntimeError, match="num_workers=0"):
        cuda.require()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("transform", [None, tuple])
def test_the_host_to_gpu_pipeline_with_stand_in_streams(layout, transform, monkeypatch):
    log, empty = [], torch.empty

    class Stream:
        device = torch.device("cpu")

        def __init__(self, name):
            self.name = "main" if name == "main" else "side"

        def wait_stream(self, other):
            log.append(f"{self.name} waits")

    monkeypatch.setattr(transfer, "side_stream", Stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: Stream("main"))
    monkeypatch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext(log.append("send")))
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k))
    options = {"layout": layout, "dtype": torch.float16, "transform": transform, "device": "cuda"}
    loader = js.SparseLoader(js.SparseDataset(X, range(50)), 25, shuffle=True, **options)
    for done, (x, y) in enumerate(loader, 1):
        log.append("step")
        assert (x.layout, x.dtype) == (LAYOUTS[layout], torch.float16)
        assert_array_equal(dense(x), X[y.numpy()].toarray())
        assert loader.state_dict()["done"] == done
    assert log == ["main waits", "side waits", "send"] * 2 + ["step", "main waits", "step"]


@needs_gpu
def test_cupy_arrays_cross_without_copies():
    import cupy
    import cupyx.scipy.sparse

    source = cupyx.scipy.sparse.csr_matrix(X)
    matrix = js.as_csr(source)
    assert matrix.to_torch().values().data_ptr() == source.data.data.ptr
    batch = js.select_rows(matrix, cupy.array([3, 1]), layout="dense")
    assert_array_equal(cupy.from_dlpack(batch).get(), X[[3, 1]].toarray())
    assert js.unique(cupy.array([3, 1, 3])[::-1]).tolist() == [1, 3]


@needs_gpu
def test_work_runs_on_the_current_stream():
    matrix, x = js.as_csr(A, device="cuda"), torch.zeros(3, device="cuda")
    js.matmul(matrix, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert js.matmul(matrix, x.fill_(1)).tolist() == [3, 0, 3]


@needs_gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("home", ["cuda", "cpu"])
def test_the_loader_never_waits_for_the_gpu(layout, home):
    dataset = js.SparseDataset(js.as_csr(X, device=home), np.arange(50))
    loader = js.SparseLoader(dataset, 8, shuffle=True, layout=layout, device="cuda")
    list(loader)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = list(loader)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for x, y in batches:
        assert x.is_cuda
        assert_array_equal(dense(x), X[y.cpu().numpy()].toarray())


@needs_gpu
@pytest.mark.parametrize("workers", [0, 1])
def test_leaving_the_loop_early_leaks_nothing(workers):
    loader = js.SparseLoader(js.SparseDataset(X), 8, device="cuda", num_workers=workers)
    before = torch.cuda.memory_allocated()
    for _ in range(5):
        next(iter(loader))
    assert torch.cuda.memory_allocated() == before


@needs_gpu
def test_results_past_32_bits():
    n = 50_000
    items = torch.arange(n, device="cuda").to(torch.uint8)
    pairs = js.combinations(items)
    assert pairs.numel() > 2**31
    assert torch.equal(pairs[-1], items[-2:])
    wide = js.as_csr(torch.eye(1, 2**20, dtype=torch.uint8).flip(1), device="cuda")
    batch = js.select_rows(wide, [0] * 2049, layout="dense")
    assert batch[:, -1].tolist() == [1] * 2049
