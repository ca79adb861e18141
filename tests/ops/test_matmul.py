import csv
import itertools

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import torch
from torch.testing import assert_close

import jitsparse as js
from jitsparse._ops.matmul import blocked, pattern
from jitsparse._ops.matmul.cpu import _gather
from jitsparse._runtime import memory
from jitsparse._runtime.dtypes import FLOAT16
from tests.support import DATA, FLOATS, A, needs_data, random_csr, run_code

B = torch.tensor([[1.0, 2], [3, 4], [5, 6]])


def csr(indptr, indices, values, shape, **options):
    return torch.sparse_csr_tensor(
        indptr, indices, values, shape, check_invariants=False, device=values.device, **options
    )


def messy(seed, device, dtype=torch.float64, n_columns=17):
    """Return CSR arrays with unsorted, repeated columns and rows from empty to very long."""
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 1, 3, 20, 400], 12, p=[0.3, 0.2, 0.2, 0.2, 0.1])
    arrays = np.cumsum([0, *lengths]), rng.integers(0, n_columns, lengths.sum())
    values = torch.tensor(rng.integers(-2, 3, lengths.sum()), dtype=dtype, device=device)
    return *(torch.tensor(a, device=device) for a in arrays), values, (12, n_columns)


def densify(indptr, indices, values, shape):
    rows = torch.repeat_interleave(indptr.diff())
    return values.new_zeros(shape).index_put((rows, indices), values, accumulate=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_width_matches_dense_float64(dtype, device, threads):
    # Small whole numbers sum exactly in float32, so only the last rounding may differ from float64.
    for width in [*range(70), 127, 128, 129, 192, 200, 1000]:
        indptr, indices, values, shape = messy(width, device, dtype)
        dense = torch.randint(-3, 4, (17, width), device=device).to(dtype)
        grad = torch.randint(-3, 4, (12, width), device=device).to(dtype)
        exact = [x.double().requires_grad_() for x in (values, dense)]
        expected = densify(indptr, indices, exact[0], shape) @ exact[1]
        inputs = values.requires_grad_(), dense.requires_grad_()
        result = js.matmul(csr(indptr, indices, values, shape), dense)
        actual = result, *torch.autograd.grad(result, inputs, grad)
        wanted = expected, *torch.autograd.grad(expected, exact, grad.double())
        assert_close(actual, [x.to(dtype) for x in wanted], rtol=0, atol=0)


def shuffled_coo(X):
    coo = X.tocoo()
    order = np.random.default_rng(0).permutation(X.nnz)
    indices = np.tile(np.stack(coo.coords)[:, order], 2)
    return torch.sparse_coo_tensor(
        indices, np.tile(coo.data[order] / 2, 2), X.shape, check_invariants=True
    )


OPERANDS = {
    "CSRMatrix": js.as_csr,
    "scipy csr": sp.csr_matrix,
    "scipy csc": sp.csc_array,
    "scipy lil": sp.lil_array,
    "loader coo": lambda X: js.select_rows(X, slice(None)),
    "loader csr": lambda X: js.select_rows(X, slice(None), layout="csr"),
    "torch csc": lambda X: torch.tensor(X.toarray()).to_sparse_csc(),
    "uncoalesced": shuffled_coo,
}


@pytest.mark.parametrize("kind", OPERANDS)
def test_every_operand_and_stride_matches_dense(kind, device, threads):
    X = random_csr(0, 40, 600)
    sparse = OPERANDS[kind](X)
    reference = torch.tensor(X.toarray(), device=device)
    if device.type == "cuda" and kind.startswith("scipy"):
        pytest.skip("SciPy matrices live on the host")
    sparse = sparse if kind.startswith("scipy") else sparse.to(device)
    base = torch.randint(-3, 4, (10, 1200), device=device).float().requires_grad_()
    for dense in base.T[::2], base[0, :600], base[0, :1].expand(600, 3), base.view(600, -1):
        ours = js.matmul(sparse, dense)
        theirs = reference @ dense
        assert_close(ours, theirs)
        assert_close(*(torch.autograd.grad(x.sum(), base) for x in (ours, theirs)))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 4)])
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_a_matrix_without_entries_gives_zeros(shape, layout, device, threads):
    sparse = js.select_rows(
        js.as_csr(sp.csr_array(shape), device=device), slice(None), layout=layout
    )
    dense = torch.ones(shape[1], 2, dtype=torch.float64, device=device, requires_grad=True)
    result = js.matmul(sparse, dense)
    result.sum().backward()
    assert result.tolist() == [[0, 0]] * shape[0]
    assert dense.grad.tolist() == [[0, 0]] * shape[1]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_gradients_are_those_worked_out_by_hand(layout, device):
    sparse = torch.tensor(A.toarray(), device=device).to_sparse(layout=layout).requires_grad_()
    dense = B.to(device).T.contiguous().T.requires_grad_()
    loss = js.matmul(sparse, dense).sum()
    for_sparse, for_dense = torch.autograd.grad(loss, (sparse, dense), create_graph=True)
    assert for_sparse.layout == layout
    assert for_sparse.values().tolist() == [3, 11, 7]
    assert for_dense.tolist() == [[1, 1], [3, 3], [2, 2]]
    assert torch.autograd.grad(for_dense.square().sum(), sparse)[0].values().tolist() == [4, 8, 12]


@pytest.mark.parametrize("transposed", [False, True])
def test_first_and_second_derivatives_pass_gradcheck(transposed, device):
    indptr, indices = (torch.tensor(a, device=device) for a in ([0, 3, 3, 5], [2, 0, 2, 1, 3]))
    build = torch.sparse_csc_tensor if transposed else torch.sparse_csr_tensor
    shape = (4, 3) if transposed else (3, 4)
    options = {"dtype": torch.float64, "device": device, "requires_grad": True}
    inputs = torch.randn(5, **options), torch.randn(shape[1], 3, **options)

    def product(values, dense):
        return js.matmul(build(indptr, indices, values, shape, check_invariants=False), dense)

    assert torch.autograd.gradcheck(product, inputs)
    assert torch.autograd.gradgradcheck(product, inputs)


def test_an_uncoalesced_coo_tensor_passes_gradcheck():
    def product(values):
        indices = [[1, 0, 1], [2, 0, 2]]
        return js.matmul(
            torch.sparse_coo_tensor(indices, values, (2, 3), check_invariants=True), B.double()
        )

    assert torch.autograd.gradcheck(
        product, torch.randn(3, dtype=torch.float64, requires_grad=True)
    )


def test_backward_allocates_nothing_of_rows_by_columns(device):
    n = 200_000
    values = torch.ones(3, device=device, requires_grad=True)
    sparse = csr(torch.tensor([0] + [3] * n), torch.arange(3), values, (n, n))
    js.matmul(sparse, torch.ones(n, 2, device=device)).sum().backward()
    assert values.grad.tolist() == [2, 2, 2]


def test_a_reused_matrix_is_transposed_once_and_never_stale(device, set_threads, monkeypatch):
    set_threads(2)
    source = torch.tensor(A.toarray(), device=device).to_sparse_csr()
    matrix = js.as_csr(source)
    dense = B.to(device, copy=True).requires_grad_()
    for _ in range(2):
        js.matmul(matrix, dense).sum().backward()
    monkeypatch.setattr(pattern, "transposed_structure", None)
    source.values().mul_(2)
    (grad,) = torch.autograd.grad(js.matmul(matrix, dense).sum(), dense)
    assert grad.tolist() == [[2, 2], [6, 6], [4, 4]]


@pytest.mark.parametrize("width", [2, 16, 70, 300])
def test_keeping_the_transpose_changes_no_bit_of_the_gradient(width, threads):
    torch.manual_seed(0)
    matrix = js.as_csr(random_csr(width, 30, 200))
    matrix = matrix.with_values(torch.randn(matrix.nnz))
    dense = torch.randn(200, width, requires_grad=True)
    grad = torch.randn(30, width)
    first, *later = (torch.autograd.grad(matrix @ dense, dense, grad)[0] for _ in range(3))
    assert_close(first, matrix.to_dense().T @ grad, atol=1e-4, rtol=1e-4)
    assert all(torch.equal(first, other) for other in later)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_sampled_products_of_every_width_match_dense_float64(dtype, threads):
    source = random_csr(0, 9, 20)
    matrix = js.as_csr(source)
    for width in [*range(35), 63, 64, 65, 128, 256, 300]:
        left = torch.randint(-2, 3, (9, width)).to(dtype)
        right = torch.randint(-2, 3, (20, width)).to(dtype)
        expected = (left.double() @ right.double().T)[source.nonzero()]
        assert torch.equal(js.sampled_matmul(matrix, left, right).values, expected.to(dtype))


def test_threads_may_split_both_the_entries_and_the_width(set_threads):
    set_threads(4)
    X = random_csr(0)
    dense = torch.zeros(60, 131, requires_grad=True)
    grad = torch.randint(-3, 4, (40, 131)).float()
    js.matmul(X, dense).backward(grad)
    assert torch.equal(dense.grad, torch.tensor(X.T @ grad.numpy()))


@pytest.mark.parametrize(("width", "offset"), [(1, 0), (3, 0), (8, 0), (8, 1), (40, 0)])
def test_every_path_of_the_kernels_matches_scipy(width, offset, device):
    """Rows short and long, and operands that can be read as vectors or cannot."""
    X = random_csr(1, 12, 700)
    flat = torch.arange(700 * width + offset, device=device) % 5.0
    right = flat[offset:].view(700, width)
    matrix = js.as_csr(X, device=device)
    expected = X @ right.cpu().numpy()
    left = js.matmul(matrix, right)
    assert left.tolist() == expected.tolist()
    sampled = (expected % 3 @ right.cpu().numpy().T)[X.nonzero()]
    assert js.sampled_matmul(matrix, left % 3, right).values.tolist() == sampled.tolist()


def test_a_gradient_that_has_no_memory_reads_as_zeros(device):
    dense = B.to(device, copy=True).requires_grad_()
    result = js.matmul(js.as_csr(A, device=device), dense)
    result.sgn().sum().backward()  # torch passes on a tensor that is only flagged as zero
    assert dense.grad.tolist() == [[0, 0]] * 3


def test_autocast_applies_as_to_a_dense_product(device):
    matrix = js.as_csr(A, device=device)
    dense = B.to(device, copy=True).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        result = js.matmul(matrix, dense)
    result.sum().backward()
    assert result.dtype == torch.bfloat16
    assert result.tolist() == [[11, 14], [0, 0], [9, 12]]
    assert dense.grad.tolist() == [[1, 1], [3, 3], [2, 2]]


def test_results_repeat_bit_for_bit(device, threads):
    indptr, indices, values, shape = messy(1, device, torch.float32)
    sparse = csr(indptr, indices, torch.randn_like(values), shape)
    dense = torch.randn(17, 20, device=device, requires_grad=True)

    def step():
        result = js.matmul(sparse, dense)
        return torch.cat([result, *torch.autograd.grad(result, dense, result)])

    assert torch.equal(step(), step())


@pytest.mark.parametrize("cpu", ["x86_64 haswell", "x86_64 x86-64", "aarch64 generic"])
def test_the_vector_code_compiles_for_other_processors(cpu):
    index, halves = np.zeros(2, np.int32), np.zeros((1, 1), FLOAT16)
    arguments = 0, 1, (index, index, halves[0]), halves, halves
    multiply = numba.njit(_nrt=False)(_gather.function)  # Numba's reference counts are per host
    signature = tuple(map(numba.typeof, arguments))
    multiply.compile(signature)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture, model = cpu.split()
    try:
        target = llvm.Target.from_triple(f"{architecture}-linux-gnu")
    except RuntimeError:
        pytest.skip(f"this LLVM has no {architecture} back end")
    machine = target.create_target_machine(model)
    module = llvm.parse_assembly(multiply.inspect_llvm(signature))
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    assembly = machine.emit_assembly(module)
    assert {"haswell": "vfmadd", "x86-64": "mulps", "generic": "fmla"}[model] in assembly
    assert "hf2" not in assembly  # no library routine for 16-bit floats


@pytest.mark.parametrize(
    ("indptr", "indices", "message"),
    [
        ([0, 2, 2, 3], [0, 3, 1], "column index 3"),
        ([0, 2, 2, 3], [0, 2, -(2**40)], "column index -1099511627776"),
        ([0, 2, 1, 3], [0, 2, 1], "crow_indices"),
        ([0, 10**9, 2, 3], [0, 2, 1], "crow_indices"),
        ([1, 2, 2, 3], [0, 2, 1], "crow_indices"),
        ([0, 2, 2, 4], [0, 2, 1], "crow_indices"),
        ([0, 3], [0, 2, 1], "crow_indices"),
    ],
)
def test_broken_tensors_raise(indptr, indices, message, device, threads):
    sparse = csr(indptr, indices, torch.ones(3, device=device), (3, 3))
    with pytest.raises(ValueError, match=message):
        js.matmul(sparse, B.to(device))
    assert js.matmul(js.as_csr(A, device=device), B.to(device)).sum() == 46


@pytest.mark.parametrize("index", [[[0, 3], [0, 0]], [[0, -1], [0, 0]], [[0, 1], [0, 3]]])
@pytest.mark.parametrize("grad", [False, True])
def test_broken_coo_tensors_raise(index, grad, device):
    options = {"check_invariants": False, "device": device, "requires_grad": grad}
    with pytest.raises(ValueError, match="out of range"):
        js.matmul(torch.sparse_coo_tensor(index, [1.0, 1], (3, 3), **options), B.to(device))


@pytest.mark.parametrize(
    ("sparse", "dense", "error", "message"),
    [
        (A, B[:2], ValueError, r"\(3, 3\).*\(2, 2\)"),
        (A, B.T[None], ValueError, r"\(3, 3\).*\(1, 2, 3\)"),
        (A, B.double(), TypeError, "float32.*float64"),
        (A.astype(int), B.long(), TypeError, "floating"),
        (A, B.to("meta"), ValueError, "cpu.*meta"),
        (B, B, TypeError, "dense Tensor"),
        (A, B.double().to_sparse(), TypeError, "float32.*float64"),
    ],
)
def test_mismatches_name_both_sides(sparse, dense, error, message):
    with pytest.raises(error, match=message):
        js.matmul(sparse, dense)


@pytest.mark.parametrize("bias", [False, True])
def test_sparse_linear_is_linear(bias, device):
    layers = []
    for kind in js.SparseLinear, torch.nn.Linear:
        torch.manual_seed(0)
        layers.append(kind(60, 9, bias, device=device).double())
    ours, theirs = layers
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    ours.load_state_dict(theirs.state_dict())
    assert ours.weight.is_contiguous()
    x = torch.tensor(random_csr(0).toarray(), device=device).double()
    for sparse, plain in (x.to_sparse(), x), (js.as_csr(x), x), (x, x), (x[1].to_sparse(), x[1]):
        results = ours(sparse), theirs(plain)
        assert_close(*results)
        grads = [
            torch.autograd.grad(r.square().sum(), list(m.parameters()))
            for r, m in zip(results, layers, strict=True)
        ]
        assert_close(*grads)


@pytest.mark.slow
def test_a_model_runs_under_torch_compile():
    code = """
        model = torch.nn.Sequential(js.SparseLinear(5, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
        compiled = torch.compile(model, backend="aot_eager")
        x = torch.randn(3, 5)
        for batch in x.to_sparse(), x.to_sparse_csr(), js.as_csr(x), x:
            model.zero_grad()
            (result := compiled(batch)).sum().backward()
            (expected,) = torch.autograd.grad(model(x).sum(), model[0].weight)
            print(result.allclose(model(x), atol=1e-6))
            print(model[0].weight.grad.allclose(expected, atol=1e-6))
        doubled = torch.compile(lambda x: js.unique(x + 1) * 2, backend="aot_eager")
        print(doubled(torch.ones(3)) == 4)
    """
    assert run_code(code).split() == ["True"] * 8 + ["tensor([True])"]


@needs_data
def test_a_gcn_learns_cora():
    with open(DATA / "cora" / "labels.csv", newline="") as file:
        nodes = list(csv.DictReader(file))
    y = torch.tensor(np.unique([node["label"] for node in nodes], return_inverse=True)[1])
    train, test = (torch.tensor([node["split"] == s for node in nodes]) for s in ("train", "test"))
    links = sp.csr_array(
        scipy.io.mmread(DATA / "cora" / "adjacency.mtx", spmatrix=False)
    ) + sp.eye_array(len(y))
    scale = sp.diags_array(links.sum(1) ** -0.5)
    words = sp.csr_array(sp.load_npz(DATA / "cora" / "features.npz"))
    graph = js.as_csr(scale @ links @ scale, dtype=torch.float32)
    features = js.as_csr(sp.diags_array(1 / words.sum(1)) @ words, dtype=torch.float32)
    torch.manual_seed(0)
    layers = torch.nn.ModuleList([js.SparseLinear(1433, 32, False), torch.nn.Linear(32, 7, False)])
    optimizer = torch.optim.Adam(layers.parameters(), 0.01, weight_decay=5e-4)

    def predict(training):
        hidden = js.matmul(graph, layers[0](features)).relu()
        return js.matmul(graph, layers[1](torch.nn.functional.dropout(hidden, 0.5, training)))

    for _ in range(200):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(predict(True)[train], y[train]).backward()
        optimizer.step()
    assert (predict(False).argmax(1) == y)[test].float().mean() >= 0.78


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.slow
def test_blocked_products_match_dense_and_give_way_to_unsorted_rows(
    dtype, parts, set_threads, monkeypatch
):
    set_threads(parts)
    monkeypatch.setattr(blocked, "pays", lambda *_, **__: True)
    monkeypatch.setattr(blocked, "SUMMED_ROWS", 5)
    monkeypatch.setattr(memory, "CACHED", 0)
    finished = []
    run = blocked._run
    monkeypatch.setattr(blocked, "_run", lambda *a: finished.append(run(*a)) or finished[-1])
    X = js.as_csr(random_csr(0, 12, 1100), dtype=dtype)
    ascending = X.indptr, X.indices.long(), X.values % 3, X.shape
    for arrays, is_sorted in (ascending, True), (messy(1, "cpu", dtype, 1100), False):
        for width, by_column in itertools.product([2, 64, 100, 192], [False, True]):
            dense = torch.randint(-3, 4, (width, 1100)).to(dtype).T
            dense = (dense if by_column else dense.contiguous()).requires_grad_()
            grad = torch.randint(-3, 4, (12, width)).to(dtype)
            array = densify(*arrays).double()
            result = js.matmul(csr(*arrays), dense)
            assert torch.equal(result, (array @ dense.double()).to(dtype))
            (actual,) = torch.autograd.grad(result, dense, grad)
            assert torch.equal(actual, (array.T @ grad.double()).to(dtype))
            assert finished[-2:] == [is_sorted] * 2
    for column in -1, 1100:
        with pytest.raises(ValueError, match=f"column index {column}"):
            js.matmul(csr([0, 2], [0, column], torch.ones(2, dtype=dtype), (1, 1100)), dense)


@pytest.mark.parametrize("width", [1, 3, 4, 9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_few_entries_times_a_weight_stored_by_column_match_scipy(width, dtype, threads):
    source = random_csr(width, 3, 50).sign()
    weight = torch.randint(-2, 3, (width, 50)).to(dtype).requires_grad_()
    grad = torch.randint(-2, 3, (3, width)).to(dtype)
    result = js.matmul(js.as_csr(source, dtype=dtype), weight.T)
    (actual,) = torch.autograd.grad(result, weight, grad)
    assert result.tolist() == (source @ weight.detach().double().numpy().T).tolist()
    assert actual.tolist() == (grad.double().numpy().T @ source).tolist()
    assert actual.is_contiguous()


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("name", ["indptr", "indices", "values"])
def test_an_array_that_was_resized_after_as_csr_is_not_read_past_its_end(name, by_column):
    matrix = js.as_csr(torch.eye(3, 9)).clone()
    dense = torch.ones(2, 9).T if by_column else torch.ones(9, 2)
    getattr(matrix, name).resize_(2)
    with pytest.raises(ValueError, match="changed after as_csr"):
        matrix @ dense
