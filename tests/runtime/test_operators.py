"""The operations as torch sees them: autograd, torch.func, compile, export and wrapper tensors."""

import io
import operator
import shutil

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import jitsparse as js
from jitsparse._compat import saved_tensors
from jitsparse._csr import arrays_of
from jitsparse._csr.lazy import lazy_version
from tests.support import random_csr

M = js.as_csr(random_csr(2, 6, 7, np.float64))
ROWS = M.row_indices()
COLUMNS = M.indices.long()
MASK = torch.tensor([True, False, True, True, False, True, True])
B = torch.linspace(-1, 1, 21, dtype=torch.float64).reshape(7, 3)


def densely(values):
    return values.new_zeros(M.shape).index_put((ROWS, COLUMNS), values)


def beside(A):
    return B.to(A.device)


def largest(D):
    return D.sort(stable=True, descending=True).values[:, :4]


#: Each function of a matrix, and the same of a dense tensor.
MEMBERS = {
    "rows": (lambda A: A[torch.tensor([4, 0, 4])].to_dense(), lambda D: D[[4, 0, 4]]),
    "masked rows": (lambda A: A[MASK[:6]].sum(0), lambda D: D[MASK[:6]].sum(0)),
    "columns": (lambda A: A[:, [5, 1, 5]].to_dense(), lambda D: D[:, [5, 1, 5]]),
    "masked columns": (lambda A: A[:, MASK].sum(1), lambda D: D[:, MASK].sum(1)),
    "slices": (lambda A: A[1:, ::2].to_dense(), lambda D: D[1:, ::2]),
    "transpose": (lambda A: A.T @ beside(A)[:6], lambda D: D.T @ B[:6]),
    "both operands": (lambda A: A @ A.T.to_dense()[:, :5], lambda D: D @ D.T[:, :5]),
    "sparse product": (lambda A: js.matmul(A, A.T).to_dense(), lambda D: D @ D.T),
    "top of a sparse product": (
        lambda A: js.matmul_topk(A, A.T, 1).values.nan_to_num(neginf=0),
        lambda D: (D @ D.T).amax(1, keepdim=True),
    ),
    "top with a bias": (
        lambda A: js.matmul_topk(A @ beside(A), beside(A).T, 2, bias=A.sum(0)).values,
        lambda D: (D @ B @ B.T + D.sum(0)).topk(2).values,
    ),
    "logsumexp": (
        lambda A: A.logsumexp(1)[A.row_indices()],
        lambda D: D.masked_fill(D == 0, -99).logsumexp(1)[ROWS],
    ),
    "batched product": (lambda A: A @ beside(A).expand(2, 7, 3), lambda D: D @ B.expand(2, 7, 3)),
    "total": (lambda A: A.sum() ** 2, lambda D: D.sum() ** 2),
    "row scale": (
        lambda A: (A / (1 + A.sum(1)[:, None])).to_dense(),
        lambda D: D / (1 + D.sum(1)[:, None]),
    ),
    "column scale": (lambda A: (A * A.sum(0)).to_dense(), lambda D: D * D.sum(0)),
    "padded": (lambda A: A.to_padded(4, order="value")[1], largest),
    "sampled": (
        lambda A: js.sampled_matmul(A, A @ beside(A), A.T @ beside(A)[:6]).values,
        lambda D: (D @ B @ (D.T @ B[:6]).T)[ROWS, COLUMNS],
    ),
    "sampled with a bias": (
        lambda A: js.sampled_matmul(A, A @ beside(A), beside(A), bias=A.sum(0)).values,
        lambda D: (D @ B @ B.T + D.sum(0))[ROWS, COLUMNS],
    ),
    "filter": (lambda A: A.filter(A.values > 1.5).to_dense(), lambda D: D * (D > 1.5)),
    "elements": (
        lambda A: A[[0, 5, -1, 2], [3, 1, 1, 6]],
        lambda D: D[[0, 5, -1, 2], [3, 1, 1, 6]],
    ),
    "two matrices": (
        lambda A: (A * A[::-1] - A[:, ::-1] + A).to_dense(),
        lambda D: D * D.flip(0) - D.flip(1) + D,
    ),
    "functions": (
        lambda A: torch.log1p(-(A**1.5).clamp(max=2).neg() * (A > 1.2)).to_dense(),
        lambda D: (densely(D[ROWS, COLUMNS] ** 1.5).clamp(max=2) * (D > 1.2)).log1p(),
    ),
    "on the right": (
        lambda A: beside(A)[:6].T @ (A * (beside(A)[:6] @ beside(A).T)),
        lambda D: B[:6].T @ (D * (B[:6] @ B.T)),
    ),
    "statistics": (
        lambda A: torch.cat([A.var(0), A.mean(1), A.amax(0), A.amin(1), A.var()[None]]),
        lambda D: torch.cat([D.var(0), D.mean(1), D.amax(0), D.amin(1), D.var()[None]]),
    ),
    "masked scale": (
        lambda A: (A[MASK[:6]] * 2 / (1 + A[MASK[:6]].sum(1, keepdim=True))).sum(0),
        lambda D: (D[MASK[:6]] * 2 / (1 + D[MASK[:6]].sum(1, keepdim=True))).sum(0),
    ),
    "softmax": (
        lambda A: A.softmax(1).values,
        lambda D: D.masked_fill(D == 0, -99).softmax(1)[ROWS, COLUMNS],
    ),
    "log_softmax": (
        lambda A: A.log_softmax(1).values,
        lambda D: D.masked_fill(D == 0, -99).log_softmax(1)[ROWS, COLUMNS],
    ),
    "cat": (
        lambda A: torch.cat([torch.cat([A, A * 2], 1), torch.cat([-A, A], dim=1)]).to_dense(),
        lambda D: torch.cat([torch.cat([D, D * 2], 1), torch.cat([-D, D], dim=1)]),
    ),
    "from_coo": (
        lambda A: js.CSRMatrix.from_coo(
            A.indices // 2, A.row_indices(), A.values, (4, 6)
        ).to_dense(),
        lambda D: torch.nn.functional.pad(D, (0, 1)).view(6, 4, 2).sum(2).T,
    ),
    "from_csr": (
        lambda A: js.CSRMatrix.from_csr(A.indptr, 6 - A.indices, A.values, (6, 7)).to_dense(),
        lambda D: D.flip(1),
    ),
    "compact": (
        lambda A: A[:2].compact_columns()[0].sum(0),
        lambda D: D[:2, COLUMNS[ROWS < 2].unique()].sum(0),
    ),
    "extreme product": (
        lambda A: js.matmul(A, A.T @ beside(A)[:6] + beside(A), reduce="amax"),
        lambda D: (
            (D[..., None] * (D.T @ B[:6] + B))
            .where(D[..., None] != 0, -torch.inf)
            .amax(1)
            .nan_to_num(neginf=0)
        ),
    ),
    "combinations": (
        lambda A: js.combinations(A.sum(0), 3, True),
        lambda D: torch.combinations(D.sum(0), 3, True),
    ),
}
each_member = pytest.mark.parametrize("name", MEMBERS)


def functions(name, device="cpu"):
    ours, theirs = MEMBERS[name]
    A = M.to(device)
    return lambda values: ours(A.with_values(values)), lambda values: theirs(densely(values))


def some_values(*shape):
    generator = torch.Generator().manual_seed(0)
    return 1 + torch.rand(*shape, M.nnz, dtype=torch.float64, generator=generator)


@each_member
def test_each_member_passes_gradcheck(name, device):
    ours, theirs = functions(name, device)
    values = some_values().to(device).requires_grad_()
    assert_close(ours(values).cpu(), theirs(values.cpu()))
    options = {"check_batched_grad": False, "fast_mode": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(ours, values, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(ours, values, check_fwd_over_rev=True, **options)


def squared(function):
    return lambda values: function(values).square().sum()


TRANSFORMS = {
    "grad": lambda f: torch.func.grad(squared(f))(some_values()),
    "vmap": lambda f: torch.func.vmap(f, in_dims=1)(some_values(3).T),
    "jvp": lambda f: torch.func.jvp(f, (some_values(),), (some_values(2)[1],)),
    "jacrev": lambda f: torch.func.jacrev(f)(some_values()),
    "per-sample grad": lambda f: torch.func.vmap(torch.func.grad(squared(f)))(some_values(2)),
    "hessian": lambda f: torch.func.hessian(squared(f))(some_values()),
}


@each_member
def test_torch_func_matches_dense(name):
    for kind, transform in TRANSFORMS.items():
        is_ragged = name in ("filter", "functions")  # each item of a batch keeps other entries
        if not (is_ragged and kind in ("vmap", "per-sample grad")):
            assert_close(*map(transform, functions(name)))


@pytest.mark.parametrize("kind", ["matrix", "scipy", "coo"])
def test_torch_func_works_over_the_dense_operand(kind):
    sparse = {"matrix": M, "scipy": M.to_scipy(), "coo": js.select_rows(M, slice(None))}[kind]
    array = M.to_dense()
    for transform in (
        lambda f: torch.func.grad(squared(f))(B),
        lambda f: torch.func.vmap(f)(torch.stack([B, 2 * B])),
        lambda f: torch.func.vmap(f, in_dims=1)(B),
        lambda f: torch.func.jvp(f, (B,), (B.flip(0),)),
    ):
        assert_close(transform(lambda x: js.matmul(sparse, x)), transform(lambda x: array @ x))


def test_unique_works_under_grad_and_refuses_vmap():
    x = torch.tensor([3.0, 1, 3])
    actual = torch.func.grad(lambda x: (x * js.unique(x, return_inverse=True)[1]).sum())(x)
    assert actual.tolist() == [1, 0, 1]
    with pytest.raises(RuntimeError, match="vmap"):
        torch.func.vmap(js.unique)(x[None])


def test_a_dual_tensor_keeps_its_tangent():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.tensor([1.0, 2, 3]), torch.tensor([10.0, 20, 30]))
        tangent = forward_ad.unpack_dual(js.combinations(dual)).tangent
    assert tangent.tolist() == [[10, 20], [10, 30], [20, 30]]


LAZY = js.SparseDataset(M).select().fields[0]


def arguments():
    indptr, indices, values, width = arrays_of(M)
    values = values.clone().requires_grad_()
    B_ = B.clone().requires_grad_()
    matrix = indptr, indices, values, width
    right, gram = arrays_of(M.T), arrays_of(M @ M.T)
    factor_patterns = indptr, indices, right.indptr, right.indices
    patterns = *factor_patterns, gram.indptr, gram.indices
    return {
        "product_pattern": (*factor_patterns, 6),
        "sum_terms": (*patterns, 6, values, right.values.requires_grad_(), "product"),
        "top_product_entries": (*arrays_of(M)[:3], *arrays_of(M.T), gram.indptr, gram.indices, 2),
        "product": (*matrix, B_, False, True, True, False),
        "sampled_product": (indptr, indices, width, B_.detach()[:6].requires_grad_(), B_, True),
        "take_rows": (*matrix, torch.tensor([3, 3, 0])),
        "take_columns": (*matrix, torch.tensor([3, 3, 0]), []),
        "transpose": matrix,
        "read_lazy": (LAZY._handle, 6, M.dtype, M.device),
        "lazy_version": (LAZY._handle,),
        "lazy_product": (LAZY._handle, lazy_version(LAZY._handle), B_, 6, 7, False),
        "is_intact": (indices,),
        "to_dense": matrix,
        "filter_entries": (*matrix, values.detach() > 50),
        "merge_entries": (
            indptr,
            indices,
            values.detach().repeat(2).requires_grad_(),
            width,
            indptr,
            indices,
        ),
        "look_up": (*matrix, torch.tensor([3, 0]), torch.tensor([1, 6])),
        "sample_entries": (*matrix, torch.tensor([3, 0]), 2, torch.tensor(5)),
        "sort_entries": (COLUMNS, ROWS // 2, 7, 3, torch.int32),
        "narrow_sums": (ROWS, torch.uint8),
        "reduce_entries": (*arrays_of(M), True, "amax", None),
        "row_losses": (*arrays_of(M)[:3], "NegativeBinomial", M.to_dense(), B.T[:1], None),
        "loss_gradients": (*arrays_of(M)[:3], "Bernoulli", M.to_dense(), None, None, B[:6, 0], [0]),
        "top_columns": (M.to_dense(), 3, indptr, indices),
        "find_winners": (*arrays_of(M), B, True, True),
        "pay_winners": (*arrays_of(M)[:3], B, indptr[:6, None].repeat(1, 3), B[:6], False),
        "pad_rows": (*matrix, 4, values.detach()),
        "sum_rows": matrix[:3],
        "sum_columns": matrix,
        "repeat_along_rows": (indptr, indices, torch.rand(6, requires_grad=True)),
        "combine": (B_, 0, 7, 2, False, 1, 9),
        "uncombine": (torch.rand(3, 2, requires_grad=True), 0, 3, 2, False, 0, 3),
        "distinct": (torch.tensor([[1, 2], [1, 2], [0, 5]]), 0, False, True, True, True),
    }


@pytest.mark.slow
def test_every_operator_passes_opcheck():
    registered = {name for name in torch.ops.jitsparse if not name.startswith("_")}
    assert registered == set(arguments())
    for name, sample in arguments().items():
        results = torch.library.opcheck(getattr(torch.ops.jitsparse, name).default, sample)
        assert set(results.values()) == {"SUCCESS"}, name


@each_member
@pytest.mark.slow
def test_each_member_compiles_whole(name):
    if torch.__version__ < "2.9" and name in ("cat", "functions", "from_coo", "from_csr"):
        pytest.skip("torch 2.8 traces neither -A nor the backward of building a matrix")
    torch.compiler.reset()
    ours = MEMBERS[name][0]
    values = some_values().requires_grad_()
    results = [
        f(M.with_values(values))
        for f in (torch.compile(ours, fullgraph=True, backend="aot_eager"), ours)
    ]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result.square().sum(), values) for result in results))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("genes", torch.randperm(60)[:20])
        self.gains = torch.nn.Parameter(torch.rand(20))
        self.layer = js.SparseLinear(20, 3)

    def forward(self, x):
        x = x[:, self.genes] * (100 / x.sum(1))[:, None] * self.gains
        kinds = js.unique(x.indices).shape[0]
        return self.layer(x.with_values(x.values.log1p())) * kinds


def batches():
    dataset = js.SparseDataset(random_csr(0, 60))
    return [x for (x,) in js.SparseLoader(dataset, 10, layout="matrix")]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_a_model_compiles_once_for_any_number_of_entries(backend):
    if backend == "inductor" and not any(map(shutil.which, ("g++", "clang++", "cl"))):
        pytest.skip("needs a C++ compiler")
    torch.compiler.reset()
    model = Model()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert len({x.nnz for x in batches()}) == 6
    for step, x in enumerate(batches()):
        with torch.compiler.set_stance("default" if step < 2 else "fail_on_recompile"):
            results = compiled(x), model(x)
        assert_close(*results)
        assert_close(*(torch.autograd.grad(r.mean(), model.gains) for r in results))


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_exports(strict):
    model = Model()
    first, *others = batches()
    file = io.BytesIO()
    any_size = {0: torch.export.Dim.DYNAMIC}
    shapes = [[any_size] * 3]
    torch.export.save(
        torch.export.export(model, (first,), dynamic_shapes=shapes, strict=strict), file
    )
    options = {"check_guards": False} if "2.9" <= torch.__version__ < "2.10" else {}
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module(**options)
    for x in *others, first[:4]:
        assert_close(loaded(x), model(x))


@pytest.mark.parametrize("shape", [(7, 6), (7, 3), (3, 6), (7,), (6,)])
def test_a_compiled_product_keeps_its_order(shape):
    x = torch.rand(shape, dtype=torch.float64)
    D = M.to_dense()
    orders = []
    if shape[0] == M.shape[1]:
        orders.append(lambda A, x: A @ x)
    if shape[-1] == M.shape[0]:
        orders.append(lambda A, x: x @ A)
    named = []
    if len(orders) == 2:
        named = [lambda A, x: torch.matmul(A, x), lambda A, x: torch.matmul(x, A)]
    for product in orders + named:
        torch.compiler.reset()
        whole = len(orders) == 1 or product in named
        assert_close(torch.compile(product, backend="eager", fullgraph=whole)(M, x), product(D, x))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "gt", "lt", "ge", "ne"])
def test_compiled_operators_do_what_eager_ones_do(name):
    def outcome(function, *operands):
        try:
            return function(*operands).to_dense().tolist()
        except (TypeError, RuntimeError):
            return "refused"

    apply = getattr(operator, name)
    operand = torch.full((7,), 50.0)
    for pair in (M, operand), (operand, M):
        torch.compiler.reset()
        compiled = torch.compile(lambda a, b: apply(a, b), backend="eager", fullgraph=True)
        assert outcome(compiled, *pair) == outcome(apply, *pair)


def test_vmap_over_no_items_gives_no_rows():
    assert torch.func.vmap(lambda v: M.with_values(v).sum(1))(some_values(0)).shape == (0, 6)


def test_a_compiled_tangent_is_not_zero():
    def tangent(x):
        return torch.func.jvp(lambda x: M @ x, (x,), (x,))[1]

    assert_close(torch.compile(tangent, backend="aot_eager")(B), M @ B)


def test_wrapper_tensors_are_unwrapped_or_refused():
    def wrapped(data):
        return AsyncCollectiveTensor(torch.as_tensor(data))

    assert js.unique(wrapped([7, 8, 9])).tolist() == [7, 8, 9]
    assert js.combinations(wrapped([7, 8])).tolist() == [[7, 8]]
    assert_close(M @ wrapped(B), M @ B)
    assert_close(M[:, wrapped([2])].to_dense(), M.to_dense()[:, [2]])
    matrix = M.with_values(wrapped(M.values))
    assert_close(js.select_rows(matrix, [1], layout="dense"), M[1].to_dense())
    for call in (
        lambda: js.as_csr(wrapped([[1.0]])),
        lambda: js.SparseDataset(wrapped([1])),
        lambda: js.SparseDataset(matrix),
        lambda: matrix.to_scipy(),
        lambda: js.select_rows(M, wrapped([1])),
        lambda: js.unrank_combinations(wrapped([1]), 5, 2),
        lambda: js.rank_combinations(wrapped([0, 1]), 5),
    ):
        with pytest.raises(TypeError, match="AsyncCollectiveTensor"):
            call()


def test_pandas_columns_are_arrays():
    pd = pytest.importorskip("pandas")
    assert js.unique(pd.Series([3, 1, 3])).tolist() == [1, 3]
    assert js.combinations(pd.Index([3, 1])).tolist() == [[3, 1]]
    assert_close(M @ pd.DataFrame(B.numpy()), M @ B)
    with pytest.raises(TypeError, match="numbers"):
        js.unique(pd.Series(["a"]))


@pytest.mark.parametrize("leaf", [False, True])
def test_a_checkpoint_recomputes_once(leaf, monkeypatch):
    values = some_values().requires_grad_()
    calls = []

    def segment(x):
        for _ in range(8):
            calls.append(1)
            entries = values if leaf else values / 2
            A = torch.sparse_csr_tensor(
                M.indptr, M.indices, entries, M.shape, check_invariants=True
            )
            x = torch.cat([js.matmul(A, x), x[:1]]).tanh()
        return x.sum()

    actual = torch.autograd.grad(checkpoint(segment, B, use_reentrant=False), values)
    assert len(calls) == 16
    assert_close(actual, torch.autograd.grad(segment(B), values))
    if not leaf:
        monkeypatch.setattr(saved_tensors, "LARGEST_DENSE_GRADIENT", 0)
        with pytest.warns(UserWarning, match="with_values"):
            checkpoint(segment, B, use_reentrant=False)
