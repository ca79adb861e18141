import os

# Threads that spin while they wait would starve the other test process.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

from jitsparse._runtime import backends, cpu
from tests import emulator

REAL = pytest.param("cuda", marks=pytest.mark.gpu)
REAL_PORTABLE = pytest.param("cuda-portable", marks=pytest.mark.gpu)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leave to `make test-slow` what compiles for a rarer type, or starts another process."""
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        dtypes = {value for value in parameters if isinstance(value, torch.dtype)}
        has_rare_dtype = bool(dtypes - {torch.float32, torch.int64})
        starts_process = "run_code" in item.function.__code__.co_names or "job" in item.fixturenames
        uses_stand_in = "log" in item.fixturenames or "emulated" in item.name
        if has_rare_dtype or starts_process or uses_stand_in:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=torch.__version__ < "2.10")
def sizes_that_depend_on_data():
    """Later versions capture them under `fullgraph=True` without being told."""
    settings = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
    with torch._dynamo.config.patch(settings):
        yield


def _device(kind):
    if kind == "emulated":
        if emulator.COMPILER is None:
            pytest.skip("needs g++")
        with emulator.emulated() as device, backends.forcing_portable(False):
            yield device
    elif kind.endswith("portable"):
        with backends.forcing_portable():
            yield torch.device("cpu" if kind == "portable" else "cuda:0")
    else:
        yield torch.device("cuda:0" if kind == "cuda" else "cpu")


@pytest.fixture(params=["cpu", "portable", "emulated", REAL, REAL_PORTABLE])
def device(request):
    """Run a test on both back ends of the CPU and of a real GPU, and on the stand-in GPU."""
    yield from _device(request.param)


@pytest.fixture(params=["emulated", REAL])
def gpu(request):
    """Run a test on the stand-in GPU, and on a real one."""
    yield from _device(request.param)


@pytest.fixture
def log():
    """Offer the stand-in GPU, and return its list of waits, uploads and launches."""
    for _ in _device("emulated"):
        yield emulator.log


@pytest.fixture
def set_threads(monkeypatch):
    """Return a function that makes even tiny inputs run in that many parts."""
    before = torch.get_num_threads()
    monkeypatch.setattr(cpu, "GRAIN", 1)
    monkeypatch.setattr(cpu.threads, "MOST_LOSS", 10**18)
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=[1, 3], ids=["serial", "parallel"])
def threads(request, set_threads):
    set_threads(request.param)
    return request.param
