import pytest
import torch

from jitsparse._runtime import cpu
from tests import emulator


@pytest.fixture(params=["cpu", "emulated", "cuda"])
def device(request, monkeypatch):
    """Run a test on the CPU, on the CUDA kernels built for the host, and on a GPU."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return torch.device("cuda", 0)
    if request.param == "emulated":
        if emulator.COMPILER is None:
            pytest.skip("needs g++")
        emulator.install(monkeypatch)
    return torch.device("cpu")


@pytest.fixture
def set_threads(monkeypatch):
    """Return a function that makes even tiny inputs run in that many parts."""
    before = torch.get_num_threads()
    monkeypatch.setattr(cpu, "GRAIN", 1)
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=[1, 3], ids=["serial", "parallel"])
def threads(request, set_threads):
    set_threads(request.param)
    return request.param
