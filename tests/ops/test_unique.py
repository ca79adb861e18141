from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import jitsparse as js
from benchmarks import workloads
from jitsparse._ops.unique import bitmap, counting, cpu, cuda, hashing, ordered, sorting
from tests.support import DTYPES, FLOATS

nan, inf = float("nan"), float("inf")
EVERYTHING = {"return_inverse": True, "return_counts": True}


def as_numpy(tensor):
    tensor = tensor.cpu()
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()


def check(x, dim=None, equal_nan=False):
    """Compare every result with NumPy's."""
    actual = js.unique(x, **EVERYTHING, dim=dim, return_index=True, equal_nan=equal_nan)
    values, index, inverse, counts = np.unique(
        as_numpy(x), **EVERYTHING, return_index=True, axis=dim, equal_nan=equal_nan
    )
    assert [t.dtype for t in actual] == [x.dtype, *[torch.int64] * 3]
    assert {t.device for t in actual} == {x.device}
    inverse = inverse.reshape(x.shape if dim is None else -1)
    for ours, theirs in zip(actual, (values, inverse, counts, index), strict=True):
        assert_array_equal(as_numpy(ours), theirs, strict=True)


def draw(dtype, seed, n, kinds):
    """Return `n` draws from `kinds` random bit patterns and the type's extremes."""
    rng = np.random.default_rng(seed)
    if dtype is torch.bool:
        return torch.tensor(rng.random(n) < 0.5)
    pool = torch.tensor(rng.integers(0, 256, kinds * dtype.itemsize, np.uint8)).view(dtype)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    special = [nan, -nan, inf, -inf, -0.0] if dtype.is_floating_point else []
    extremes = torch.tensor([limits.min, limits.max, 0, *special], dtype=dtype)
    pool = torch.cat([pool, extremes]).view(torch.uint8).view(-1, dtype.itemsize)
    return pool[rng.integers(0, len(pool), n)].view(dtype).view(-1)


@pytest.fixture
def large(monkeypatch):
    """Treat small inputs as large ones."""
    monkeypatch.setattr(cpu, "SMALL", 2)
    monkeypatch.setattr(cuda, "SMALL", 2)
    monkeypatch.setattr(sorting, "BUCKET", 50)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_small_inputs_match_numpy(dtype, device):
    for seed, (n, kinds) in enumerate([(0, 1), (1, 1), (30, 3), (900, 40), (900, 5000)]):
        check(draw(dtype, seed, n, kinds).to(device), equal_nan=seed % 2 == 1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_large_inputs_match_numpy(dtype, device, large, set_threads):
    set_threads(1)
    for seed, kinds in enumerate([1, 50, 50, 10**5, 10**5]):
        check(draw(dtype, seed, 20_000, kinds).to(device), equal_nan=seed % 2 == 1)


SHAPES = {
    "small range": (counting, lambda rng, n: rng.integers(-500, 500, n)),
    "at the limit": (counting, lambda rng, n: 2**63 - 1 - rng.integers(0, 99, n)),
    "multiples": (counting, lambda rng, n: (rng.integers(-128, 128, n) << 56) + 5),
    "at the other limit": (counting, lambda rng, n: -(2**63) + rng.integers(0, 99, n)),
    "a stray odd key": (counting, lambda rng, n: np.append(2 * rng.integers(0, 99, n), 7)),
    "a stray far key": (counting, lambda rng, n: np.append(rng.integers(0, 99, n), -4000)),
    "constant": (counting, lambda rng, n: np.full(n, -3)),
    "whole floats": (counting, lambda rng, n: rng.integers(-9, 9, n).astype(float)),
    "few keys": (hashing, lambda rng, n: rng.choice(rng.integers(-(2**63), 2**63, 60), n)),
    "one outlier": (hashing, lambda rng, n: np.append(rng.integers(0, 50, n), 2**62 + 1)),
    "distinct": (sorting, lambda rng, n: rng.integers(-(2**63), 2**63, n)),
    "ascending": (ordered, lambda rng, n: np.sort(rng.integers(0, 2**50, n))),
    "descending runs": (ordered, lambda rng, n: -np.sort(rng.choice(rng.random(999), n))),
    "ascending but one": (sorting, lambda rng, n: np.append(np.sort(rng.random(n)), 0.5)),
    "thin range": (bitmap, lambda rng, n: 3 + 4 * rng.integers(-20 * n, 20 * n, n)),
    "thin with a stray": (bitmap, lambda rng, n: np.append(rng.integers(0, 9 * n, n), -9 * n)),
    "frequent among rare": (hashing, lambda rng, n: rng.zipf(1.2, n)),
    "heavy tail": (sorting, lambda rng, n: rng.zipf(1.05, n)),
    "clusters": (sorting, lambda rng, n: (1 << rng.integers(0, 62, n)) + rng.integers(0, 999, n)),
    "normal": (sorting, lambda rng, n: rng.standard_normal(n)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_method_serves_its_keys_and_matches_numpy(shape, large, threads, monkeypatch):
    method, make = SHAPES[shape]
    spy = mock.Mock(wraps=method.unique)
    monkeypatch.setattr(method, "unique", spy)
    for seed in range(3):
        x = torch.tensor(make(np.random.default_rng(seed), 20_001))
        check(x)
        assert torch.equal(js.unique(x), torch.unique(x))
        for option in ({"return_inverse": True}, {"return_counts": True}):
            assert all(map(torch.equal, js.unique(x, **option), torch.unique(x, **option)))
    assert spy.called


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_matches_numpy_on_each_back_end(shape, large, device):
    x = torch.tensor(SHAPES[shape][1](np.random.default_rng(0), 5000), device=device)
    check(x)
    assert torch.equal(js.unique(x), torch.unique(x))


def test_a_wrong_guess_costs_only_time(large, device, monkeypatch):
    monkeypatch.setattr(hashing, "buckets_for", lambda *_: 3)
    monkeypatch.setattr(cuda, "_table_bits", lambda *_: 6)
    check(draw(torch.int64, 0, 5000, 3000).to(device))


def test_keys_that_all_collide_spill_to_the_sort():
    mixed = np.arange(1, 2000, dtype=np.uint64) * np.uint64(pow(0xBF58476D1CE4E5B9, -1, 2**64))
    keys = (mixed ^ mixed >> np.uint64(32)) * np.uint64(pow(0x9E3779B97F4A7C15, -1, 2**64))
    keys = np.tile(keys.view(np.int64), 50)
    check(torch.tensor(keys))


@pytest.mark.parametrize("name", ["ids-1e5", "hashed", "distinct", "Zipf"])
def test_real_sizes_match_torch(name):
    x = torch.from_numpy(workloads.keys(name, 300_000))
    assert all(map(torch.equal, js.unique(x, **EVERYTHING), torch.unique(x, **EVERYTHING)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_slices_match_numpy(dtype, device):
    for seed, shape in enumerate([(60, 2), (9, 4, 3), (40, 70), (50, 1), (30,)]):
        x = draw(dtype, seed, np.prod(shape), 1).view(shape)
        x = x.nan_to_num(1, inf, -inf) if dtype in FLOATS else x
        for dim in range(-1, len(shape) - 1):
            check(torch.cat([x, x], dim).to(device), dim)


def test_long_rows_that_differ_late_are_told_apart(device):
    rng = np.random.default_rng(0)
    x = torch.tensor(rng.random((300, 200)) < 0.004, device=device).long() << 40
    check(x, 0)
    assert torch.equal(js.unique(x, dim=1), torch.unique(x, dim=1))


def test_any_strides_and_arrays_are_taken(device):
    x = draw(torch.float32, 0, 600, 9).to(device).view(20, 30)
    for view in x.T, x[::3, 1::2], x[:, 0], x[:1, 0], x[0, :1].expand(5), x[0, 0], x[:0]:
        check(view)
    assert js.unique(np.array([3, 1, 3])[::-1]).tolist() == [1, 3]
    assert js.unique(torch.tensor([2j, 1j]).conj().imag).tolist() == [-2, -1]
    assert js.unique(torch.ones(2, requires_grad=True), sorted=False).tolist() == [1]


def test_nans_are_distinct_unless_told_and_both_zeros_are_equal(device):
    def unique(values, **options):
        actual = js.unique(torch.tensor(values, device=device), return_counts=True, **options)
        return str([tensor.tolist() for tensor in actual])

    assert unique([nan, 4, nan]) == "[[4.0, nan, nan], [1, 1, 1]]"
    assert unique([nan, 4, nan], equal_nan=True) == "[[4.0, nan], [1, 2]]"
    assert unique([2, nan, 1, 2], dim=0) == "[[1.0, 2.0, nan], [1, 2, 1]]"
    assert unique([0.0, -0.0]) == "[[0.0], [2]]"
    assert unique([8, 3, 8, 3, 5], return_index=True) == "[[3, 5, 8], [2, 1, 2], [1, 4, 0]]"
    rows = [[nan, 2], [nan, 1], [0, 5], [nan, 1], [0, 5]]
    assert unique(rows, dim=0, return_index=True).endswith("[2, 1, 1, 1], [2, 1, 3, 0]]")
    assert unique(rows, dim=0, return_index=True, equal_nan=True).endswith("[2, 2, 1], [2, 1, 0]]")


@pytest.mark.parametrize(("shape", "dim"), [((0, 3), 0), ((3, 0), 1), ((0,), 0), ((2, 0), None)])
def test_empty_inputs_match_torch(shape, dim):
    ours, theirs = (f(torch.zeros(shape), **EVERYTHING, dim=dim) for f in (js.unique, torch.unique))
    assert [t.shape for t in ours] == [t.shape for t in theirs]


@pytest.mark.parametrize(
    ("x", "dim", "error"),
    [
        (torch.ones(2, dtype=torch.complex64), None, NotImplementedError),
        (torch.ones(2), 1, IndexError),
        (torch.tensor(1), 0, IndexError),
        (torch.ones(3, 0), 0, RuntimeError),
        (torch.ones(0, 0), 0, RuntimeError),
        (torch.ones(2), 0.0, TypeError),
    ],
)
def test_errors_match_torch(x, dim, error):
    for function in js.unique, torch.unique:
        with pytest.raises(error):
            function(x, dim=dim)
