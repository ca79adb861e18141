"""Building, filtering, adding, reducing and sampling matrices, against dense torch and SciPy."""

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.stats
import torch
from numpy.testing import assert_array_equal
from torch.testing import assert_close

import jitsparse as js
from jitsparse._csr import advice, lazy, sources
from jitsparse._data import field
from jitsparse._ops.entries import cpu as entries_cpu
from tests.support import A, dense, random_csr, traced_memory

from_coo = js.CSRMatrix.from_coo

#: Each takes two matrices of one shape, sparse or dense, and a dense one.
STEPS = [
    lambda a, b, d: a + b,
    lambda a, b, d: a - 2 * b,
    lambda a, b, d: a * b,
    lambda a, b, d: d * a / 3,
    lambda a, b, d: a * d[0] / (2 + d[:, :1]),
    lambda a, b, d: -abs(a) + 0,
    lambda a, b, d: torch.tanh(a) ** 2,
    lambda a, b, d: torch.nn.functional.relu(a).log1p() + b.sign(),
    lambda a, b, d: a.clamp(-0.5, 0.7).expm1().square(),
    lambda a, b, d: b * (a > 0.2) + (a < b).double() - (a != 0).double(),
    lambda a, b, d: a * (1 + b.var(0)) * (1 + a.mean(1, keepdim=True)),
    lambda a, b, d: torch.cat([a[3:], b[:3]]),
    lambda a, b, d: torch.cat([a[:, 2:], b.T[:2].T], 1),
]


def random_matrix(generator, device, shape=(7, 40)):
    rows, columns = (torch.randint(n, (90,), generator=generator).to(device) for n in shape)
    values = torch.randn(90, generator=generator, dtype=torch.float64).to(device).requires_grad_()
    array = values.new_zeros(shape).index_put((rows, columns), values, accumulate=True)
    return values, from_coo(rows, columns, values, shape), array


def test_random_programs_match_dense_in_values_and_gradients(device, threads):
    for seed in range(15):
        generator = torch.Generator().manual_seed(seed)
        leaves, ours, theirs = [], [], []
        for _ in range(2):
            values, matrix, array = random_matrix(generator, device)
            leaves.append(values)
            ours.append(matrix)
            theirs.append(array)
        weights = torch.rand(7, 40, generator=generator, dtype=torch.float64).to(device)
        for step in torch.randint(len(STEPS), (5,), generator=generator):
            for results in ours, theirs:
                earlier = results[seed % len(results)]
                results.append(STEPS[step](results[-1], earlier, weights))
        assert_close(dense(ours[-1].to_torch()), dense(theirs[-1]))
        gradients = []
        for result in ours[-1], theirs[-1]:
            total = (result.to_dense() * weights).sum()
            gradients.append(torch.autograd.grad(total, leaves, materialize_grads=True))
        assert_close(*gradients)


@pytest.mark.parametrize("duplicates", ["sum", "max", "last"])
@pytest.mark.parametrize("shape", [(3, 50), (200, 7), (2, 2**40)])
def test_from_coo_matches_a_dict(shape, duplicates, device, threads):
    rng = np.random.default_rng(0)
    expected = {}
    rows = rng.integers(0, shape[0], 400)
    columns = rng.choice(rng.integers(0, shape[1], 60), 400)
    values = rng.integers(-9, 9, 400)
    combine = {"sum": sum, "max": max, "last": lambda repeats: repeats[-1]}[duplicates]
    for *place, value in zip(rows.tolist(), columns.tolist(), values.tolist(), strict=True):
        expected.setdefault(tuple(place), []).append(value)
    arrays = (torch.tensor(array, device=device) for array in (rows, columns, values))
    matrix = from_coo(*arrays, shape, duplicates=duplicates)
    places = sorted(expected)
    assert matrix.row_indices().tolist() == [row for row, _ in places]
    assert matrix.indices.tolist() == [column for _, column in places]
    assert matrix.values.tolist() == [combine(expected[place]) for place in places]


def test_from_coo_has_its_defaults_and_sends_gradients_to_the_repeats_that_count():
    assert from_coo([], []).shape == (0, 0)
    assert from_coo([2], [0]).dtype == torch.float32
    values = torch.tensor([5.0, 7, 6], requires_grad=True)
    for duplicates, expected in ("sum", [1, 1, 1]), ("max", [0, 1, 0]), ("last", [0, 0, 1]):
        total = from_coo([0] * 3, [1] * 3, values, duplicates=duplicates).sum()
        assert torch.autograd.grad(total, values)[0].tolist() == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int32, np.int64, np.uint64])
def test_repeats_never_wrap(dtype):
    values = np.array([np.iinfo(dtype).max, 1], dtype)
    with pytest.raises(OverflowError):
        js.as_csr(sp.coo_array((values, ([0, 0], [0, 0]))))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.uint64, torch.bfloat16], ids=str)
def test_types_that_torch_hardly_computes_in_work_too(dtype, device):
    X, Y = (js.as_csr(random_csr(seed), dtype=dtype, device=device) for seed in (0, 1))
    x, y = dense(X.to_dense()), dense(Y.to_dense())
    assert_array_equal(dense((X + Y).to_dense()), dense(torch.tensor(x + y).to(dtype)))
    assert_array_equal(dense(X[[3, 9, 5], [1, 0, 9]]), x[[3, 9, 5], [1, 0, 9]])
    assert_array_equal(dense(X.filter(X.indices % 2 == 0).to_dense()), x * (np.arange(60) % 2 == 0))
    for dim in 0, 1:
        assert_array_equal([dense(X.amax(dim)), dense(X.amin(dim))], [x.max(dim), x.min(dim)])
        np.testing.assert_allclose(dense(X.var(dim)), x.var(dim, ddof=1), rtol=0.01)


def test_filtering_many_blocks_matches_dense_and_checks_each_of_them(threads):
    source = random_csr(0, 400, 3000)
    assert source.nnz > 9 * entries_cpu.BLOCK
    array = source.toarray()
    matrix = js.as_csr(source)
    assert_array_equal(matrix.filter(matrix.values > 50).to_dense(), array * (array > 50))

    for entry in range(0, matrix.nnz, entries_cpu.BLOCK // 2):
        broken = matrix.clone()
        broken.indices[entry] = 3000
        with pytest.raises(ValueError, match="column index 3000"):
            broken.filter(broken.values > 0)


def test_reductions_match_dense(device, threads):
    array = torch.tensor(random_csr(3).toarray()).double()
    array[::2] *= -1
    array[:, 7] = -3
    array[5] = 4
    array[9, 9] = torch.nan
    matrix = js.as_csr(array, device=device)
    for dim in 0, 1, -1, None:
        for name in "sum", "mean", "var", "amax", "amin":
            expected = getattr(array, name)(dim, keepdim=True)
            assert_close(
                getattr(matrix, name)(axis=dim, keepdim=True).cpu(), expected, equal_nan=True
            )
        assert_close(torch.count_nonzero(matrix * 1, dim).cpu(), array.count_nonzero(dim))
    assert (matrix * 0).count_nonzero() == 1


def test_equal_extremes_share_their_gradient_with_the_zeros():
    values = torch.tensor([2.0, 2, 0, -1], requires_grad=True)
    matrix = js.CSRMatrix.from_csr([0, 2, 4], [0, 1, 0, 2], values, (2, 3))
    assert torch.autograd.grad(matrix.amax(1).sum(), values)[0].tolist() == [0.5, 0.5, 0.5, 0]


@pytest.mark.parametrize("dim", [0, 1, None])
def test_the_variance_stays_accurate_beside_a_large_mean(dim, device):
    array = 1e9 + torch.rand(
        30, 30, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    actual = js.as_csr(array, device=device).var(dim, correction=0).cpu()
    assert_close(actual, (array - 1e9).var(dim, correction=0), rtol=1e-9, atol=0)


def test_lookups_match_scipy(device, threads):
    X = random_csr(4, 30, 300)
    rng = np.random.default_rng(0)
    rows = rng.integers(-30, 30, 999)
    columns = rng.integers(-300, 300, 999)
    matrix = js.as_csr(X, device=device)
    assert_array_equal(matrix[rows, columns].cpu(), X[rows, columns])
    assert_array_equal(matrix[[4], columns].cpu(), X[[4], columns])
    assert (matrix * 0 != 0)[[0], [0]].tolist() == [False]


@pytest.mark.parametrize(("length", "k"), [(5, 2), (12, 11), (4, 9)])
def test_samples_are_uniform_subsets(length, k, device):
    matrix = js.as_csr([[0] * length, [1] * length], device=device)
    matrix = matrix.with_values(2**matrix.indices)
    draw = [
        matrix.sample(k, [1] * 3000 + [0], generator=torch.Generator().manual_seed(0)) for _ in "ab"
    ]
    assert draw[0].indptr.diff().tolist() == [min(k, length)] * 3000 + [0]
    assert (draw[0] != draw[1]).nnz == 0
    counts = draw[0].sum(1)[:-1].unique(return_counts=True)[1].cpu()
    assert len(counts) == scipy.special.comb(length, min(k, length))
    assert len(counts) == 1 or scipy.stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("reduce", ["mean", "amax", "amin"])
def test_reducing_products_match_torch(reduce, device, threads):
    source = js.as_csr(random_csr(5, 30, 20))
    for width in 1, 37:
        values = (source.values * torch.randn(source.nnz)).requires_grad_()
        B, grad = torch.randn(20, width, requires_grad=True), torch.randn(30, width)
        S = source.with_values(values.detach()).to_torch().requires_grad_()
        expected = torch.sparse.mm(S, B, reduce)
        for_S, for_B = torch.autograd.grad(expected, (S, B), grad)
        our_values = values.to(device)
        our_B = B.to(device)
        product = js.matmul(source.to(device).with_values(our_values), our_B, reduce=reduce)
        gradients = torch.autograd.grad(product, (our_values, our_B), grad.to(device))
        ours = [tensor.cpu() for tensor in (product, *gradients)]
        assert_close(ours, (expected, for_S.values(), for_B), atol=1e-3, rtol=1e-4)
    assert_close(js.matmul(S.detach().to_sparse_csc(), B, reduce=reduce), expected)
    unknown = torch.tensor([torch.nan, 0, 1], device=device)
    actual = js.matmul(js.as_csr(A, device=device), unknown, reduce=reduce)
    assert actual.isnan().tolist() == [True, False, False]


@pytest.mark.parametrize("columns", [slice(1, None), slice(None, None, -3), [5, 2**24 - 1]])
def test_columns_of_a_wide_matrix_cost_nothing_for_its_width(columns):
    matrix = from_coo([0, 0], [3, 2**24 - 1])
    js.as_csr(A)[:, :1]
    with traced_memory() as usage:
        actual = matrix[:, columns]
    assert (actual.to_scipy() != matrix.to_scipy()[:, columns]).nnz == 0
    assert usage.peak < 2**23


@pytest.mark.filterwarnings("error:this reads all")
def test_a_lazy_matrix_works_a_block_at_a_time(tmp_path, monkeypatch):
    X = random_csr(6, 90, 50)
    js.save(js.SparseDataset(X), tmp_path / "a.npz", compact=True)
    stored = js.load(tmp_path / "a.npz")
    rows = np.arange(90)[::-2]
    columns = np.arange(49, 3, -1)
    for module, name in (field, "BLOCK_BYTES"), (sources, "LARGE"), (lazy, "KEPT"):
        monkeypatch.setattr(module, name, 900)
    for view, source in (stored, X), (stored.select(rows, columns), X[rows][:, columns]):
        ours = view.fields[0]
        whole = js.as_csr(source)
        B = torch.rand(whole.shape[1], 3, requires_grad=True)
        uses = [
            lambda M: (M.indptr, M.nnz, M.float().shape, M[3, 4], M[[9, 0, 9], [1, 2, 3]]),
            lambda M: (M[:, [7, 1]].to_dense(), M[5:, 2:].to_dense(), M[:2, 3].to_dense()),
            lambda M, B=B: torch.autograd.grad(((M @ B).T @ M).sum(), B),
            lambda M: M.sample(99, [4, 2]).to_dense(),
        ]
        for name in "sum", "mean", "var", "amax", "amin", "count_nonzero":
            uses.append(lambda M, name=name: [getattr(M, name)(dim) for dim in (0, 1, None)])
        for use in uses:
            assert_close(use(ours), use(whole), rtol=1e-5, atol=0, check_dtype=True)
        with pytest.warns(UserWarning, match=r"reads all of a lazy matrix.*A\[:\]"):
            assert_close(ours.log1p().values, whole.values.log1p())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda M: M.toarray(), "to_dense"),
        (lambda M: M.data, "with_values"),
        (lambda M: setattr(M, "data", 1), "with_values"),
        (lambda M: M.__setitem__(0, 1), "with_values"),
        (lambda M: M.max(), "amax"),
        (lambda M: M.exp(), "fill in the zeros"),
        (torch.exp, "fill in the zeros"),
        (len, r"shape\[0\]"),
        (np.asarray, "to_scipy"),
        (lambda M: bool(M != M), "count_nonzero"),
        (lambda M: M == M, r"\(A != B\)"),
        (lambda M: M >= M, "A >= B"),
        (lambda M: M / M, "divide"),
        (lambda M: M + 1, "fill in the zeros"),
        (lambda M: 1 - M, "fill in the zeros"),
        (lambda M: 1 / M, "fill in the zeros"),
        (lambda M: M < 1, "fill in the zeros"),
        (lambda M: M == 0, "fill in the zeros"),
        (lambda M: M.to(torch.uint8) > -1, "fill in the zeros"),
        (lambda M: torch.tensor([1, -1, 1]) < M, "fill in the zeros"),
        (lambda M: M**0, "fill in the zeros"),
        (lambda M: M.clamp(min=1), "fill in the zeros"),
        (lambda M: torch.ones(3, 3) + M, "to_dense"),
        (lambda M: M + M[:2], "one shape"),
        (lambda M: torch.cat([M, M[:2]], 1), "agree"),
        (lambda M: torch.cat([M, M.to_torch()]), "as_csr"),
        (lambda M: torch.cat([M, torch.ones(3)]), "2 dimensions"),
        (lambda M: torch.ones(2) @ M, "3 columns"),
        (lambda M: M.filter([True]), "each of the 3 entries"),
        (lambda M: M.filter([0, 1, 2]), "bool"),
        (lambda M: M[torch.tensor([3]), [0]], "row 3"),
        (lambda M: M.sample(-1), "k must"),
        (lambda M: M.softmax(0), "dim=1"),
        (lambda M: M[:0].amax(0), "at least one"),
        (lambda M: M.sum(0, axis=1), "not both"),
        (lambda M: js.matmul(M, torch.ones(3), reduce="max"), "'amax'"),
        (lambda M: js.as_csr(([1, 2], ([0, 1], [1, 0]))), "from_coo"),
        (lambda M: js.as_csr((M.values, M.indices, M.indptr)), "from_csr"),
        (lambda M: from_coo([0], [-1]), "column index -1"),
        (lambda M: from_coo([0], [0.5]), "integers"),
        (lambda M: from_coo([0, 1, 2], [0, 1]), "2 indices"),
        (lambda M: from_coo([3], [0], shape=(3, 1)), "row index 3"),
        (lambda M: from_coo([0], [0], duplicates="min"), "'last'"),
        (lambda M: js.CSRMatrix.from_csr([0, 2], [0], [1], (1, 1)), "indptr"),
    ],
)
def test_what_is_refused_says_what_to_write(call, message):
    with pytest.raises((TypeError, ValueError, IndexError, AttributeError), match=message):
        call(js.as_csr(A))


def test_a_matrix_is_still_an_ordinary_object():
    matrix = js.as_csr(A)
    assert {matrix: 1}[matrix] == 1
    assert bool(matrix)
    assert matrix in [None, matrix]
    assert not any(hasattr(matrix, name) for name in advice.INSTEAD)


@pytest.mark.parametrize("value", [-1, 10**9])
@pytest.mark.parametrize("name", ["indptr", "indices"])
def test_arrays_that_were_broken_raise(name, value):
    uses = [lambda M: M + M, lambda M: M > 0, lambda M: M.amax(int(name == "indptr"))]
    uses += [lambda M: M.sample(2), lambda M: js.matmul(M, torch.ones(3), reduce="amax")]
    if name == "indptr":
        uses.append(lambda M: M[0, 0])
    for use in uses:
        matrix = js.as_csr(A.copy())
        getattr(matrix, name)[1] = value
        with pytest.raises(ValueError, match="changed after as_csr"):
            use(matrix)
