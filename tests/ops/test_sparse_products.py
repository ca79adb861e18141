"""`A @ B` of two sparse matrices and `matmul_topk`, against dense torch."""

import itertools
import math
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

import jitsparse as js
from jitsparse._csr import dense_ranking
from jitsparse._data import field
from jitsparse._ops.sparse_product import bitsets, cpu, limits, portable
from tests.support import largest_first, traced_memory


def random_matrix(rng, n_rows, n_columns, density, lowest=-3):
    """Return small whole numbers, some of them stored zeros, so that sums are exact and tie."""
    rows, columns = np.nonzero(rng.random((n_rows, n_columns)) < density)
    values = rng.integers(lowest, 4, len(rows)).astype(np.float32)
    return js.CSRMatrix.from_coo(rows, columns, values, (n_rows, n_columns))


def random_factors(seed):
    rng = np.random.default_rng(seed)
    n_rows, n_inner = rng.choice([0, 1, 7, 30], 2, p=[0.05, 0.15, 0.3, 0.5])
    width = rng.choice([0, 1, 9, 200, 3000], p=[0.05, 0.1, 0.25, 0.3, 0.3])
    lowest = rng.choice([-3, 0])
    left = random_matrix(rng, n_rows, n_inner, rng.choice([0.1, 0.6]), lowest)
    right = random_matrix(rng, n_inner, width, rng.choice([0.003, 0.02, 0.5]), lowest)
    return left, right, random_matrix(rng, n_rows, width, 0.2)


def is_stored(matrix):
    return matrix.with_values(torch.ones_like(matrix.values)).to_dense().cpu()


def learned(matrix, device="cpu"):
    matrix = matrix.to(device)
    return matrix.with_values(matrix.values.clone().requires_grad_())


def assert_same_gradients(ours, theirs, matrices):
    weights = torch.arange(theirs.numel()).view(theirs.shape) % 5 - 2.0
    values = [matrix.values for matrix in matrices]
    our_gradients = torch.autograd.grad(ours.cpu(), values, weights)
    assert_close(our_gradients, torch.autograd.grad(theirs, values, weights))


def best_columns(scores, competes, k):
    """Rank each row in plain Python."""
    result = []
    for row_scores, row_competes in zip(scores.tolist(), competes.tolist(), strict=True):
        columns = [column for column, is_in in enumerate(row_competes) if is_in]
        columns.sort(key=lambda column, row=row_scores: largest_first(row[column]))
        result.append((columns + [-1] * k)[:k])
    return torch.tensor(result, dtype=torch.int64).view(len(scores), k)


def at_columns(scores, columns):
    return torch.nn.functional.pad(scores, (0, 1), value=-math.inf).gather(
        1, columns % (scores.shape[1] + 1)
    )


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(portable, "BLOCK", 997)
    monkeypatch.setattr(dense_ranking, "BLOCK", 1)
    monkeypatch.setattr(dense_ranking, "FEWEST_ROWS", 4)


@pytest.mark.usefixtures("small_blocks")
def test_the_product_has_the_entries_values_and_gradients_of_the_dense_one(device):
    for seed in range(25):
        left, right = (learned(matrix, device) for matrix in random_factors(seed)[:2])
        product = left @ right
        expected = left.to_dense().cpu() @ right.to_dense().cpu()
        assert product.to_scipy().has_canonical_format
        assert torch.equal(is_stored(product) > 0, is_stored(left) @ is_stored(right) > 0)
        assert torch.equal(product.to_dense().cpu(), expected)
        assert_same_gradients(product.to_dense(), expected, [left, right])


@pytest.fixture(params=["bitsets", "terms", "one pass"])
def each_method(request, monkeypatch):
    monkeypatch.setattr(bitsets, "pays", lambda *_, **__: request.param == "bitsets")
    if request.param == "terms":
        monkeypatch.setattr(cpu, "MOST_TERMS_AT_ONCE", -1)


@pytest.mark.usefixtures("each_method", "threads")
@pytest.mark.parametrize("width", [0, 1, 63, 64, 65, 700])
def test_each_method_finds_the_entries_that_scipy_finds(width):
    rng = np.random.default_rng(width)
    for density in 0.01, 0.5:
        left = random_matrix(rng, 150, 40, 0.1, lowest=1)
        right = random_matrix(rng, 40, width, density, lowest=1)
        expected = (left.to_scipy() @ right.to_scipy()).sorted_indices()
        product = left @ right
        assert product.indptr.tolist() == expected.indptr.tolist()
        assert product.indices.tolist() == expected.indices.tolist()
        assert product.values.tolist() == expected.data.tolist()


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("sparse_sides", itertools.product([True, False], repeat=2), ids=str)
def test_matmul_topk_ranks_the_dense_product(sparse_sides, device):
    for seed in range(25 if all(sparse_sides) else 8):
        left, right, excluded = random_factors(seed)
        left, right = learned(left, device), learned(right, device)
        k = [0, 1, 3, 12][seed % 4]
        scores = left.to_dense().cpu() @ right.to_dense().cpu()
        competes = is_stored(excluded) == 0
        if all(sparse_sides):
            competes &= is_stored(left) @ is_stored(right) > 0
        expected = best_columns(scores, competes, k)

        sides = zip((left, right), sparse_sides, strict=True)
        factors = [matrix if is_sparse else matrix.to_dense() for matrix, is_sparse in sides]
        best = js.matmul_topk(*factors, k, exclude=excluded.to(device))
        with torch.no_grad():
            untracked = js.matmul_topk(*factors, k, exclude=excluded.to(device))
        assert torch.equal(best.indices.cpu(), expected)
        assert torch.equal(best.values.cpu(), at_columns(scores, expected))
        assert_close(tuple(untracked), tuple(best), rtol=0, atol=0)
        if best.values.requires_grad:
            assert_same_gradients(best.values, at_columns(scores, expected), [left, right])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("k", [9, 40, 150, 160])
def test_a_large_share_of_a_row_is_ranked_as_a_small_one_is(k, dtype, threads):
    rng = np.random.default_rng(k)
    special = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1, 1 + 2**-40]
    numbers = rng.standard_normal((12, 150)) * 10.0 ** rng.integers(-20, 20, (12, 1))
    is_special = rng.random((12, 150)) < np.linspace(0, 1, 12)[:, None]
    scores = torch.tensor(np.where(is_special, rng.choice(special, (12, 150)), numbers)).to(dtype)
    excluded = random_matrix(rng, 12, 150, 0.2)
    expected = best_columns(scores, is_stored(excluded) == 0, k)
    assert torch.equal(js.topk(scores, k, exclude=excluded).indices, expected)


@pytest.mark.parametrize("sparse_sides", itertools.product([False, True], repeat=2), ids=str)
def test_16_bit_scores_are_ranked_before_they_are_rounded(sparse_sides):
    factors = [torch.tensor(rows).bfloat16() for rows in ([[1, 1]], [[256, 256], [0, 1]])]
    pairs = zip(factors, sparse_sides, strict=True)
    best = js.matmul_topk(*[js.as_csr(side) if is_sparse else side for side, is_sparse in pairs], 1)
    assert (best.indices.item(), best.values.dtype) == (1, torch.bfloat16)


def test_nan_ranks_first_and_minus_infinity_still_competes(device):
    row = torch.tensor([1, -math.inf, math.nan, math.inf, -1]).repeat(40)
    right = js.as_csr(row[None], device=device)
    left = js.as_csr(torch.ones(1, 1), device=device)
    for k in 3, 50, 200:
        expected = best_columns(row[None], torch.ones(1, 200), k)
        assert torch.equal(js.matmul_topk(left, right, k).indices.cpu(), expected)


def test_results_do_not_depend_on_the_number_of_threads(set_threads):
    generator = torch.Generator().manual_seed(0)
    pattern = random_matrix(np.random.default_rng(0), 400, 400, 0.1)
    matrix = learned(pattern.with_values(torch.randn(pattern.nnz, generator=generator)))
    results = []
    for count in 1, 2, 5:
        set_threads(count)
        product = matrix @ matrix
        (gradient,) = torch.autograd.grad(product.values, matrix.values, product.values)
        results.append([product.values, gradient, *js.matmul_topk(matrix, matrix, 5)])
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("width", [2**31 - 1, 2**40])
def test_time_and_memory_do_not_follow_the_width(width, device):
    left = learned(js.as_csr(torch.tensor([[1.0, 2], [0, 3]])), device)
    right = js.CSRMatrix.from_coo([0, 1, 1], [width - 1, 7, width - 1], [1.0, 2, 4], (2, width))
    right = learned(right, device)
    excluded = js.CSRMatrix.from_coo([0, 1], [3, width - 1], shape=(2, width)).to(device)

    def compute():
        product = left @ right
        best = js.matmul_topk(left, right, 2, exclude=excluded)
        total = product.values.sum() + best.values[:, 0].sum()
        return product, best, torch.autograd.grad(total, [left.values, right.values])

    product, best, gradients = compute()
    assert product.indices.tolist() == [7, width - 1] * 2
    assert product.values.tolist() == [4, 9, 6, 12]
    assert best.indices.tolist() == [[width - 1, 7], [7, -1]]
    assert [gradient.tolist() for gradient in gradients] == [[2, 10, 8], [2, 8, 7]]
    with traced_memory() as memory:
        compute()
    assert memory.peak < 1 << 20


def test_a_product_too_large_for_memory_is_refused(monkeypatch, device):
    column = js.as_csr(torch.ones(40, 1), device=device)
    monkeypatch.setattr(limits, "most_entries", lambda device: 1599)
    with pytest.raises(MemoryError, match="matmul_topk"):
        column @ column.T
    assert (column[1:] @ column.T).nnz == 1560


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.slow
def test_other_floats_are_summed_precisely(dtype, device):
    row = js.as_csr(torch.ones(1, 512), dtype=dtype, device=device)
    expected = torch.tensor([[512]], dtype=dtype)
    assert_close((row @ row.T).to_dense().cpu(), expected)
    assert_close(js.matmul_topk(row, row.T, 1).values.cpu(), expected)


def test_either_operand_may_be_lazy(tmp_path, monkeypatch):
    monkeypatch.setattr(field, "BLOCK_BYTES", 500)
    rng = np.random.default_rng(0)
    matrix, excluded = random_matrix(rng, 60, 60, 0.2), random_matrix(rng, 60, 60, 0.2)
    js.save(js.SparseDataset(matrix), tmp_path / "a.npz", packed=True)
    (lazy,) = js.load(tmp_path / "a.npz").fields
    expected = matrix.to_dense() @ matrix.to_dense()
    expected_best = js.matmul_topk(matrix, matrix, 4, exclude=excluded)
    for left, right in (lazy, matrix), (matrix, lazy), (lazy, lazy):
        assert torch.equal((left @ right).to_dense(), expected)
        assert_close(js.matmul_topk(left, right, 4, exclude=excluded), expected_best)
    assert (matrix[:0] @ lazy).shape == (0, 60)

    left = learned(matrix)
    assert_same_gradients((left @ lazy).to_dense(), left.to_dense() @ matrix.to_dense(), [left])
    monkeypatch.setattr(limits, "most_entries", lambda device: 3000)
    for left, right in (lazy, matrix), (matrix, lazy):
        with pytest.raises(MemoryError, match="matmul_topk"):
            left @ right


FOREIGN = {
    "SciPy CSR": lambda dense: scipy.sparse.csr_array(dense.numpy()),
    "SciPy LIL": lambda dense: scipy.sparse.lil_matrix(dense.numpy()),
    "torch COO": lambda dense: dense.to_sparse(),
    "torch CSC": lambda dense: dense.to_sparse_csc(),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_the_other_operand_may_be_of_any_library(kind):
    rng = np.random.default_rng(0)
    ours = random_matrix(rng, 9, 9, 0.4)
    first, second = ours.to_dense(), random_matrix(rng, 9, 9, 0.4).to_dense()
    theirs = FOREIGN[kind](second)
    assert torch.equal((ours + theirs).to_dense(), first + second)
    assert torch.equal((ours - theirs).to_dense(), first - second)
    assert torch.equal((ours * theirs).to_dense(), first * second)
    assert torch.equal((ours @ theirs).to_dense(), first @ second)
    assert torch.equal(js.matmul(theirs, theirs).to_dense(), second @ second)
    if isinstance(theirs, torch.Tensor):
        assert torch.equal((theirs - ours).to_dense(), second - first)
        assert torch.equal((theirs @ ours).to_dense(), second @ first)


def test_gradients_reach_a_sparse_tensor():
    dense = torch.tensor([[1.0, 0], [2, 3]], requires_grad=True)
    (js.as_csr(torch.ones(1, 2) * 5) @ dense.to_sparse()).sum().backward()
    assert dense.grad.tolist() == [[5, 0], [5, 5]]


def test_the_results_of_topk_are_torchs_own_named_tuple():
    best = pickle.loads(pickle.dumps(js.topk(torch.tensor([[1.0, 3, 2]]), 2)))
    assert type(best) is type(torch.ones(1).topk(1))
    assert (best.values.tolist(), best.indices.tolist()) == ([[3, 2]], [[1, 2]])


def test_bad_operands_are_refused():
    A = js.as_csr(torch.ones(2, 3))
    refusals = [
        (ValueError, "must have 3 rows", lambda: A @ A),
        (TypeError, "one floating type", lambda: A @ A.T.double()),
        (ValueError, "reduce='sum'", lambda: js.matmul(A, A.T, reduce="amax")),
        (ValueError, "must have 3 rows", lambda: js.matmul_topk(A, torch.ones(2, 2), 1)),
        (ValueError, "right must be a matrix", lambda: js.matmul_topk(A, torch.ones(3), 1)),
        (ValueError, "shape of left @ right", lambda: js.matmul_topk(A, A.T, 1, exclude=A)),
        (ValueError, "k must", lambda: js.matmul_topk(A, A.T, -1)),
        (
            TypeError,
            "one floating type",
            lambda: js.matmul_topk(np.eye(2, dtype=int), np.eye(2), 1),
        ),
    ]
    for error, message, call in refusals:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.usefixtures("each_method")
@pytest.mark.parametrize("column", [-1, 3, 2**30])
def test_a_structure_that_was_broken_later_raises(column):
    sound, broken = (js.as_csr(torch.ones(3, 3)) for _ in range(2))
    broken.indices[4] = column
    picks_second_row = js.as_csr(torch.eye(3))
    for left, right in (broken, sound), (picks_second_row, broken):
        with pytest.raises(ValueError, match="changed"):
            left @ right
        with pytest.raises(ValueError, match="changed"):
            js.matmul_topk(left, right, 2)
