"""Choosing a back end, and comparing them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import jitsparse as js
from jitsparse import _calls, _check
from jitsparse._ops.matmul import portable
from jitsparse._runtime import backends, cpu
from tests.support import random_csr, run


def test_the_variable_forces_the_portable_back_end():
    assert "portable on cpu" in run("-m", "jitsparse", "info", JITSPARSE_BACKEND="Portable")


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setattr(backends, "_forced", "numpy")
    with pytest.raises(ValueError, match="JITSPARSE_BACKEND must be 'portable' or unset"):
        js.unique(torch.ones(1))


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_other_accelerators_get_the_portable_back_end(kind):
    assert backends.backend_of(torch.device(kind)) == "portable"


class Results(TorchDispatchMode):
    """Notes the types and sizes of what torch's operations return, within ours too."""

    def __init__(self):
        self.dtypes = set()
        self.most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "jitsparse":
            with self:
                key = torch._C.DispatchKey.CompositeExplicitAutograd
                return func._op_dk(key, *args, **kwargs or {})
        result = func(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
                self.dtypes.add(leaf.dtype)
                self.most = max(self.most, leaf.numel())
        return result


@pytest.mark.parametrize("name", sorted(set(_calls.CALLS) - {"files"}))
def test_a_device_without_float64_is_not_asked_for_it(name, monkeypatch):
    monkeypatch.setattr(backends, "WITHOUT_FLOAT64", ("cpu",))
    with backends.forcing_portable(), Results() as seen:
        list(_calls.CALLS[name](backends.CPU, 16))
    assert torch.float32 in seen.dtypes
    assert torch.float64 not in seen.dtypes


def test_portable_products_need_no_row_for_each_entry(monkeypatch):
    monkeypatch.setattr(portable, "CHUNK", 1000)
    matrix = js.as_csr(random_csr(0, 60, 60))
    x = torch.ones(60, 100, requires_grad=True)
    matrix = matrix.with_values(matrix.values.requires_grad_())
    with backends.forcing_portable(), Results() as seen:
        js.sampled_matmul(matrix, matrix @ x, x).sum().backward()
    assert seen.most == x.numel() < 10 * matrix.nnz


def test_the_check_names_a_wrong_result_and_the_way_round_it(monkeypatch):
    def wrong_on_threads(device, n):
        is_wrong = backends.backend_of(device) == "numba" and cpu.parts_for(10**9) > 1
        yield torch.tensor([1.0 + is_wrong])

    lines = []
    calls = {"right": _calls.CALLS["combinations"], "wrong": wrong_on_threads}
    monkeypatch.setattr(_check, "CALLS", calls)
    with _check._threads(2):
        assert not _check.check([backends.CPU], lines.append, 8)
    assert [line.split()[3][:6] for line in lines[:4]] == ["ok", "ok", "FAILED", "ok"]
    assert lines[4:] == ["To avoid the numba back end on cpu, set JITSPARSE_BACKEND=portable."]
