import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import jitsparse as js
import jitsparse._ops.combinations
from jitsparse._ops.combinations import cpu, cuda, space
from tests.support import DTYPES

replacing = pytest.mark.parametrize("replace", [False, True])


def listed(items, r, replace=False):
    choose = itertools.combinations_with_replacement if replace else itertools.combinations
    return [list(combination) for combination in choose(items, r)]


@pytest.fixture(params=["table", "arithmetic"])
def counting(request, monkeypatch):
    if request.param == "arithmetic":
        monkeypatch.setattr(space, "_table", lambda *_: np.empty((0, 0), np.int64))


@replacing
def test_combinations_match_itertools(replace, device, threads, counting):
    rng = random.Random(0)
    for n, r in itertools.product(range(10), range(1, 8)):
        x = torch.tensor([rng.randrange(5) for _ in range(n)], dtype=torch.int64, device=device)
        expected = listed(x.tolist(), r, replace)
        actual = js.combinations(x, r, replace)
        assert actual.shape == (len(expected), r)
        assert actual.tolist() == expected
        start, stop = sorted(rng.randint(0, len(expected)) for _ in range(2))
        assert (
            js.combinations(x, r, replace, start=start, stop=stop).tolist() == expected[start:stop]
        )


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("tail_bytes", [0, 2000, 20_000, 10**6])
def test_long_combinations_match_itertools_with_tails_of_any_length(
    tail_bytes, replace, device, threads, monkeypatch
):
    monkeypatch.setattr(cpu, "TAIL_BYTES", tail_bytes)
    monkeypatch.setattr(cpu, "USES", 1)
    monkeypatch.setattr(cuda, "LARGEST_LIST", 500 + tail_bytes)
    rng = np.random.default_rng(tail_bytes)
    for n, r in [(5, 9), (7, 6)] if replace else [(14, 7), (16, 13), (20, 3)]:
        choose = itertools.combinations_with_replacement if replace else itertools.combinations
        index = torch.tensor(list(choose(range(n), r)))
        x = torch.tensor(rng.integers(0, 999, (2, n, rng.integers(1, 4))))
        for start, stop in (0, len(index)), sorted(rng.integers(0, len(index), 2).tolist()):
            ours = js.combinations(x.to(device), r, replace, dim=1, start=start, stop=stop)
            assert torch.equal(ours.cpu(), x[:, index[start:stop]])


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64, torch.complex128], ids=str)
def test_every_dtype_is_kept(dtype, device):
    x = torch.arange(14, device=device).to(dtype)[::2]
    actual = js.combinations(x, 3)
    assert actual.dtype == dtype
    assert actual.device == device
    assert actual.tolist() == listed(x.tolist(), 3)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_items_may_lie_along_any_dimension(dim, device, threads):
    x = torch.arange(120, device=device).view(6, 5, 4).permute(2, 0, 1)
    index = torch.tensor(listed(range(x.shape[dim]), 3), device=device)[1:]
    expected = x.index_select(dim, index.ravel()).unflatten(dim, index.shape)
    assert torch.equal(js.combinations(x, 3, dim=dim, start=1), expected)


def test_edges_match_torch(device):
    x = torch.tensor([1, 2, 3], device=device)
    for r, replace in itertools.product([0, 1, 3, 4], [False, True]):
        assert torch.equal(js.combinations(x, r, replace), torch.combinations(x, r, replace))
    assert js.combinations(torch.arange(40, device=device), 38).shape == (780, 38)
    assert js.combinations(torch.ones(2, 3, device=device)).shape == (2, 3, 2)
    assert js.combinations(torch.tensor([1j, 2j], device=device).conj()).tolist() == [[-1j, -2j]]
    assert js.combinations(torch.ones(1, 1, device=device).expand(3, 1), 1).shape == (3, 1, 1)


@replacing
def test_gradients_are_right_and_save_no_tensor(replace, device, monkeypatch):
    monkeypatch.setattr(jitsparse._ops.combinations.operators, "BACKWARD_CHUNK", 20)
    x = torch.ones(3, device=device, requires_grad=True)
    result = js.combinations(x, 2, replace)
    assert result.grad_fn.saved_tensors == ()
    result.sum().backward()
    assert x.grad.tolist() == [4 if replace else 2] * 3
    table = torch.randn(2, 5, 2, dtype=torch.float64, device=device, requires_grad=True)
    for check in torch.autograd.gradcheck, torch.autograd.gradgradcheck:
        assert check(lambda x: js.combinations(x, 3, replace, dim=1, start=2, stop=9), table)


def test_half_precision_gradients_do_not_saturate():
    x = torch.ones(1025, dtype=torch.bfloat16, requires_grad=True)
    js.combinations(x).sum().backward()
    assert x.grad.unique().tolist() == [1024]


def python_rank(combination, n):
    r = len(combination)
    return math.comb(n, r) - 1 - sum(math.comb(n - 1 - c, r - j) for j, c in enumerate(combination))


@pytest.mark.parametrize(
    ("n", "r"),
    [(5, 3), (60, 30), (66, 33), (100, 98), (10**9, 2), (2**32, 2), (2**63 - 1, 1), (5000, 4997)],
)
@replacing
def test_rank_and_unrank_are_exact(n, r, replace, device, counting):
    count = math.comb(n, r)
    rng = random.Random(n)
    ranks = [0, count - 1, *(rng.randrange(count) for _ in range(20))]
    items = n - r + 1 if replace else n
    indices = js.unrank_combinations(torch.tensor(ranks, device=device), items, r, replace)
    distinct = indices + replace * torch.arange(r, device=device)
    assert (distinct.diff() > 0).all()
    assert [python_rank(row, n) for row in distinct.tolist()] == ranks
    assert js.rank_combinations(indices, items, replace).tolist() == ranks


def test_ranks_keep_their_shape():
    assert js.unrank_combinations(5, 5, 3).tolist() == [0, 3, 4]
    assert js.unrank_combinations(np.zeros((2, 3), np.uint8), 5, 2).shape == (2, 3, 2)
    assert js.unrank_combinations([], 2, 3).shape == (0, 3)
    assert js.unrank_combinations([0], 5, 0).shape == (1, 0)
    assert js.rank_combinations(torch.zeros(2, 0, dtype=torch.int64), 5).tolist() == [0, 0]
    assert js.rank_combinations([0, 3, 4], 5).item() == 5


@replacing
def test_streaming_and_the_dataset_match_itertools(replace, device):
    x = torch.arange(10, 17, device=device)
    expected = listed(x.tolist(), 3, replace)
    batches = list(js.iter_combinations(x, 3, replace, batch_size=8))
    assert {len(b) for b in batches[:-1]} == {8}
    assert torch.cat(batches).tolist() == expected
    dataset = js.CombinationsDataset(x, 3, replace)
    assert len(dataset) == len(expected)
    assert dataset[-1].tolist() == expected[-1]
    assert torch.cat(list(DataLoader(dataset, 8))).tolist() == expected
    assert next(js.iter_combinations(torch.arange(60), 30, batch_size=2))[1, -1] == 30


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: js.combinations(torch.arange(60), 30), MemoryError, "GiB.*iter_combinations"),
        (lambda: js.combinations(torch.arange(67), 33), ValueError, "overflows int64"),
        (lambda: js.combinations(torch.arange(3), -1), RuntimeError, "non-negative"),
        (lambda: js.combinations(torch.arange(3), 2.0), TypeError, "r must be an integer"),
        (lambda: js.combinations(torch.tensor(1)), RuntimeError, "0-d"),
        (lambda: js.combinations(torch.arange(3), dim=1), IndexError, "Dimension"),
        (lambda: js.combinations(torch.arange(3), start=-1), IndexError, "start=-1"),
        (lambda: js.combinations(torch.arange(3), stop=4), IndexError, "stop=4"),
        (lambda: js.iter_combinations(torch.arange(3), batch_size=0), ValueError, "batch_size"),
        (lambda: js.unrank_combinations(0, 10**12, 10**11), ValueError, "overflows int64"),
        (lambda: js.unrank_combinations([10], 5, 3), IndexError, "rank 10 is out of range"),
        (lambda: js.unrank_combinations([-1], 5, 3), IndexError, "rank -1"),
        (lambda: js.unrank_combinations([2**63], 5, 3), IndexError, "out of range"),
        (lambda: js.unrank_combinations(np.array([2**63]), 5, 3), IndexError, "out of range"),
        (lambda: js.unrank_combinations([1.0], 5, 3), TypeError, "integer"),
        (lambda: js.rank_combinations([0, 1, 2], 2), ValueError, "not one of"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("row", [[1, 1], [2, 1], [-1, 2], [0, 5], [-(2**63), 2**63 - 1]])
def test_indices_that_are_no_combination_are_refused(row, device):
    with pytest.raises(ValueError, match=r"not one of the combinations of 2 from 5"):
        js.rank_combinations(torch.tensor([[0, 1], row], device=device), 5)
