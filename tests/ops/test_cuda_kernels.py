"""The CUDA kernels, as NVRTC compiles them and as the sanitizers see them."""

import contextlib
import importlib
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import jitsparse._ops
from benchmarks.gpu_check import SMALL_SET
from jitsparse._ops.adam import moment_dtype
from jitsparse._ops.losses.formulas import LOSSES
from jitsparse._runtime import cuda
from tests import emulator
from tests.emulator.launches import sanitizing_environment
from tests.support import DTYPES, FLOATS, ROOT, SIGNED, run

OPERATIONS = sorted(p.parent.name for p in Path(jitsparse._ops.__path__[0]).glob("*/kernels.cu"))
#: The types that each name of a template parameter stands for.
TYPES = {"Value": DTYPES, "OutValue": DTYPES, "Key": SIGNED, "Real": FLOATS}
TYPES["Total"] = [torch.int64, torch.float64]
LOSS_TYPES = [name + suffix for name in LOSSES for suffix in ("", "_slopes")]
INDICES = ["Offset", "Index", "OutIndex"]


def kernels_of(operation):
    return importlib.import_module(f"jitsparse._ops.{operation}.cuda").kernels


def instantiations(name, template):
    """Yield a kernel for every combination of value types, while its index types take turns."""
    indices, others = ([p for p in template if p in names] for names in (INDICES, TYPES))
    values = list(itertools.product(*(TYPES[p] for p in others)))
    turns = list(itertools.product([torch.int32, torch.int64], repeat=len(indices)))
    for i in range(max(len(values), len(turns), len(LOSS_TYPES) * ("Loss" in template))):
        chosen = values[i % len(values)] + turns[i % len(turns)]
        bound = dict(zip(others + indices, chosen, strict=True))
        bound["Sum"] = torch.promote_types(bound.get("Real", torch.float32), torch.float32)
        bound["Moment"] = moment_dtype(bound.get("Real", torch.float32))
        bound |= {"Loss": LOSS_TYPES[i % len(LOSS_TYPES)]}
        bound |= {operand: FLOATS[(i + k) % len(FLOATS)] for k, operand in enumerate("XAB")}
        yield f"{name}<{', '.join(cuda.c_type(bound[p]) for p in template)}>" if template else name


@pytest.fixture
def compile_as_cupy(monkeypatch):
    """Return a function that gives the PTX of kernels, built with what CuPy hands to NVRTC."""
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    from cupy.cuda import compiler

    passed = []

    class Intercepted(Exception):
        pass

    def intercept(_, options, *rest):
        passed[:] = options
        raise Intercepted

    for_arch = compiler._get_arch_for_options_for_nvrtc  # its cache would ask for the device
    monkeypatch.setattr(compiler, for_arch.__name__, for_arch.__wrapped__)
    monkeypatch.setattr(compiler, "_preprocess", lambda *_: "")
    monkeypatch.setattr(compiler, "_empty_file_preprocess_cache", {})
    monkeypatch.setattr(compiler._NVRTCProgram, "compile", intercept)
    with pytest.raises(Intercepted):
        compiler._compile_with_cache_cuda("", cuda.OPTIONS, "90", cache_in_memory=True)
    assert {*cuda.OPTIONS, "-ftz=true", "-arch=sm_90"} <= set(passed)

    def build(operation, names):
        program = nvrtc.createProgram(kernels_of(operation).source, f"{operation}.cu", [], [])
        for name in names:
            nvrtc.addNameExpression(program, name)
        with contextlib.suppress(nvrtc.NVRTCError):
            nvrtc.compileProgram(program, passed)
        assert not nvrtc.getProgramLog(program).strip("\0")
        binary = nvrtc.getCUBIN(program)
        assert all(nvrtc.getLoweredName(program, name).encode() in binary for name in names)
        return nvrtc.getPTX(program).decode()

    return build


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.slow
def test_every_kernel_compiles_for_every_dtype(operation, compile_as_cupy):
    kernels = kernels_of(operation)
    assert len(kernels.declarations) == kernels.source.count("__global__")
    declared = kernels.declarations.items()
    names = [full for name, (template, _) in declared for full in instantiations(name, template)]
    assert compile_as_cupy(operation, names).count(".local") == 0  # all stays in registers


@pytest.mark.parametrize("kernel", ["sum_rows", "sum_pieces"])
def test_the_product_loads_four_vectors_with_no_branch_between(kernel, compile_as_cupy):
    ptx = compile_as_cupy("matmul", [f"{kernel}<int32, int32, float32, float32>"])
    straight = re.split(r"\bbra\b|^\$L\w+:", ptx, flags=re.MULTILINE)
    with_columns = [block for block in straight if re.search(r"ld.global.nc.[bus]32", block)]
    assert max(block.count("ld.global.nc.v4.f32") for block in with_columns) >= 4
    assert max(block.count("ld.global.nc.f32") for block in with_columns) >= 8  # odd widths
    assert ptx.count("shfl.sync.down") >= 3  # a single column
    assert ptx.count("st.global.v4.f32") >= 1


def test_sampled_products_load_vectors_as_a_team(compile_as_cupy):
    ptx = compile_as_cupy("matmul", ["sample<int32, int32, float32>"])
    assert ptx.count("ld.global.nc.v4.f32") >= 8
    assert "shfl.sync.down" in ptx


@pytest.mark.parametrize("target", ["uint8", "uint16", "uint32", "uint64"])
def test_negative_floats_wrap_instead_of_saturating(target, compile_as_cupy):
    ptx = compile_as_cupy("rows", [f"densify_rows<int32, float32, {target}>"])
    assert "cvt.rzi.ftz.s64.f32" in ptx


def test_the_launcher_checks_every_argument(gpu):
    launch = kernels_of("unique").launch
    longs = torch.zeros(4, dtype=torch.int64, device=gpu)
    arguments = {"bits": longs, "n": 4, "flip": 1, "infinity": 0, "mask": 0, "keys": longs.clone()}
    launch("encode", 4, **dict(reversed(arguments.items())))
    assert arguments["keys"].tolist() == [1] * 4
    for mistake, error, message in [
        ({"keys": longs.int()}, TypeError, r"keys of encode is int64\*"),
        ({"n": longs}, TypeError, "n of encode is int64,"),
        ({"n": 4.0}, TypeError, "n of encode is int64,"),
        ({"keys": 4}, TypeError, r"keys of encode is Key\*"),
        ({"count": 4}, TypeError, "encode takes"),
        ({"bits": longs[::2]}, ValueError, "contiguous"),
    ]:
        with pytest.raises(error, match=message):
            launch("encode", 4, **arguments | mistake)


@pytest.fixture
def sanitizing():
    if not (environment := emulator.COMPILER and sanitizing_environment()):
        pytest.skip("needs g++ with AddressSanitizer")
    return environment


@pytest.mark.slow
def test_no_kernel_strays_under_the_sanitizers(sanitizing):
    printed = run("-m", "pytest", "-sk", "emulated", *SMALL_SET, timeout=900, **sanitizing)
    every = {name for operation in OPERATIONS for name in kernels_of(operation).declarations}
    assert set(re.findall(r"sanitizing (\w+)", printed)) == every


@pytest.mark.slow
def test_the_sanitizers_notice_one_element_past_a_view(sanitizing):
    code = """if True:
        import torch
        from jitsparse._ops.unique.cuda import kernels
        from tests import emulator
        with emulator.emulated() as gpu:
            keys = torch.zeros(99).char().to(gpu)[:5]
            kernels.launch("decode", 6, keys=keys, n=6, flip=0, infinity=0, mask=0)
    """
    command = [sys.executable, "-c", code]
    environment = os.environ | sanitizing
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert "heap-buffer-overflow" in done.stderr
