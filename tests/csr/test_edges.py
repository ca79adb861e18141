"""A matrix at the edges: of its types, of its size, and of what torch expects from a tensor."""

import operator

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import jitsparse as js
from jitsparse._calls import CALLS
from jitsparse._ops.unique import portable as portable_unique
from jitsparse._runtime import backends
from tests.support import A

WIDE_UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]


@pytest.mark.parametrize(
    ("compare", "bound"),
    [
        (operator.gt, 0),
        (operator.gt, 2**63),
        (operator.ge, 2**64 - 1),
        (operator.eq, 2**63 + 1),
        (operator.gt, 2.5),
        (operator.lt, -1),
    ],
)
def test_uint64_is_compared_exactly(compare, bound):
    numbers = [0, 1, 2**32, 2**63, 2**63 + 1, 2**64 - 1]
    matrix = js.as_csr(np.array([numbers], np.uint64))
    assert compare(matrix, bound).to_dense().tolist() == [[compare(n, bound) for n in numbers]]


@pytest.mark.parametrize("dtype", WIDE_UNSIGNED, ids=str)
def test_wide_unsigned_integers_multiply_on_every_device(dtype, device):
    matrix = js.as_csr(A, dtype=dtype, device=device)
    assert (matrix * 3).values.cpu().tolist() == [3, 6, 9]
    assert (matrix * matrix).values.cpu().tolist() == [1, 4, 9]
    assert (matrix * 3).dtype is dtype


@pytest.mark.parametrize("dtype", WIDE_UNSIGNED, ids=str)
def test_a_portable_gather_wraps_a_negative_float_as_the_cpu_does(dtype, gpu):
    with backends.forcing_portable():
        batch = js.select_rows(js.as_csr([[-1.0, 2]], device=gpu), [0], layout="dense", dtype=dtype)
    assert batch.cpu().tolist() == [[torch.iinfo(dtype).max, 2]]


def test_a_portable_topk_does_not_wait(log):
    scores = torch.rand(3, 3, device="cuda")
    excluded = js.as_csr(A, device="cuda")
    log.clear()
    js.topk(scores, 2, exclude=excluded)
    assert log.names("wait") == []


def test_unique_does_without_torchs_where_that_narrows_int64(monkeypatch):
    keys = torch.tensor([2**40, 5, 2**40 + 2**32, 5, -(2**35)])
    expected = torch.unique(keys, return_inverse=True, return_counts=True)
    monkeypatch.setattr(portable_unique, "NARROWING_DEVICES", ("cpu",))
    monkeypatch.delattr(torch, "unique")
    with backends.forcing_portable():
        assert_close(js.unique(keys, return_inverse=True, return_counts=True), expected)


def test_the_check_asks_for_no_csr_tensor_of_a_device_that_has_none(monkeypatch):
    monkeypatch.setattr("jitsparse._calls.WITHOUT_CSR", ("cpu",))
    results = CALLS["loading"](torch.device("cpu"), 8)
    assert not any(getattr(result, "is_sparse_csr", False) for result in results)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch 2.8 takes only tensors as buffers")
def test_a_matrix_can_be_a_modules_buffer(device):
    def module_of(matrix):
        module = torch.nn.Module()
        module.register_buffer("adjacency", js.as_csr(matrix))
        return module

    module = module_of(A).double().to(device)
    assert module.adjacency.dtype == torch.float64
    assert module.adjacency.device == device
    module.load_state_dict(module_of(A.T).state_dict())
    assert module.adjacency.dtype is torch.float64
    assert module.adjacency.to_dense().tolist() == A.T.toarray().tolist()
    with pytest.raises(RuntimeError, match="size mismatch"):
        module.load_state_dict(module_of(A[:2]).state_dict())


@pytest.mark.parametrize(
    "build",
    [
        lambda: js.CSRMatrix.from_coo([0], [0], shape=(10**13, 1)),
        lambda: js.CSRMatrix.from_coo([10**13], [0]),
        lambda: js.CSRMatrix.from_coo([0], [0], shape=(1, 2**70)),
        lambda: js.CSRMatrix.from_coo([0], [2**70]),
        lambda: js.CSRMatrix.from_coo([0], [2**50]).T,
        lambda: torch.cat([js.CSRMatrix.from_coo([0], [2**62])] * 2, 1),
    ],
)
def test_a_shape_past_the_limits_is_refused(build):
    with pytest.raises(ValueError, match=r"limit is 2\*\*(40|63)"):
        build()


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda matrix: js.unique(matrix), "must be dense"),
        (lambda matrix: matrix.maximum(matrix.T), r"abs\(A - B\)"),
    ],
)
def test_advice_fits_a_sparse_operand(call, advice):
    with pytest.raises((TypeError, AttributeError), match=advice):
        call(js.as_csr(A))


@pytest.mark.slow
def test_masked_rows_go_into_a_compiled_sampled_product():
    def scores(pattern, users, mask, items):
        return js.sampled_matmul(pattern, users[mask], items).values

    arguments = js.as_csr(A), torch.rand(4, 2), torch.tensor([1, 0, 1, 1]).bool(), torch.rand(3, 2)
    compiled = torch.compile(scores, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*arguments), scores(*arguments))
