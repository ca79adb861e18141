"""What models and SciPy's solvers do to their input works on a `CSRMatrix`."""

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from numpy.testing import assert_allclose
from torch.nn import functional
from torch.testing import assert_close

import jitsparse as js
from tests.support import random_csr

X = random_csr(0, 12, 20, np.float64)

IDIOMS = {
    "linear": lambda x, other: functional.linear(x, other, other[:, 0]),
    "linear, by keyword": lambda x, other: functional.linear(input=x, weight=other),
    "a sparse weight": lambda x, other: functional.linear(other, x, other[:, 0]),
    "normalize": lambda x, other: functional.normalize(x),
    "normalize columns": lambda x, other: functional.normalize(x, p=1, dim=0),
    "normalize by the largest": lambda x, other: functional.normalize(x, p=torch.inf, dim=-1),
    "covariates": lambda x, other: torch.cat((x, other[:, :3] * 0, other > 0), dim=-1),
    "more rows": lambda x, other: torch.cat([other, x]),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_each_idiom_matches_dense_torch_in_values_and_gradients(name, device):
    torch.manual_seed(0)
    matrix = js.as_csr(X, device=device)
    values = torch.randn(X.nnz, dtype=torch.float64).to(device).requires_grad_()
    other = torch.randn(X.shape, dtype=torch.float64).to(device).requires_grad_()
    outcomes = []
    for x in matrix.with_values(values), matrix.with_values(values).to_dense():
        result = IDIOMS[name](x, other).to_dense()
        gradients = torch.autograd.grad(result.sin().sum(), [values, other], materialize_grads=True)
        outcomes.append([result, *gradients])
    assert_close(*outcomes)


@pytest.mark.slow
def test_a_model_of_torchs_own_layers_takes_a_matrix_and_compiles():
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(20, 3)).double().eval()
    matrix = js.as_csr(X)
    for function in model, torch.compile(model, fullgraph=True, backend="aot_eager"):
        assert_close(function(matrix), model(matrix.to_dense()))


def test_dropout_zeroes_some_entries_and_scales_the_others():
    torch.manual_seed(0)
    matrix = js.as_csr(np.ones((100, 100)))
    dropped = functional.dropout(matrix, 0.75)
    assert dropped.values.unique().tolist() == [0, 4]
    assert dropped.mean() == pytest.approx(1, abs=0.06)
    assert matrix.mean() == 1
    assert functional.dropout(matrix, 1.0, inplace=True) is matrix
    assert matrix.mean() == 0


def test_a_row_of_stored_zeros_is_normalised_with_finite_gradients():
    values = torch.zeros(1, requires_grad=True)
    normalised = functional.normalize(js.CSRMatrix.from_coo([0], [0], values))
    assert normalised.values.tolist() == [0]
    assert torch.autograd.grad(normalised.sum(), values)[0].isfinite().all()


def test_dim_and_size_are_a_tensors():
    matrix, dense = js.as_csr(X), torch.tensor(X.toarray())
    assert matrix.dim() == dense.dim()
    assert matrix.size() == dense.size()
    assert matrix.size(-1) == dense.size(-1)
    with pytest.raises(IndexError):
        matrix.size(2)


@pytest.mark.parametrize("rows", [slice(None), slice(0), [1, 2]])
def test_padding_without_a_length_fits_the_longest_row(rows, device):
    _, _, mask = js.as_csr(X[rows], device=device).to_padded(None)
    assert mask.shape[1] == np.diff(X[rows].indptr).max(initial=0)
    assert mask.sum() == X[rows].nnz


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_scipys_solvers_match_a_dense_decomposition(is_lazy, dtype):
    dataset = js.SparseDataset(X.astype(dtype))
    (matrix,) = (dataset.select() if is_lazy else dataset).fields
    expected = np.linalg.svd(X.toarray(), compute_uv=False)[:3]
    operator = scipy.sparse.linalg.aslinearoperator(matrix)
    assert isinstance(matrix.dtype, torch.dtype)
    assert_allclose(operator @ np.ones((20, 2)), X @ np.ones((20, 2)))
    assert_allclose(operator.T @ np.full(12, 1j), X.T @ np.full(12, 1j))
    for source in operator, matrix:
        _, singular_values, _ = scipy.sparse.linalg.svds(source, 3, rng=0)
        assert_allclose(singular_values[::-1], expected, rtol=1e-4)
    eigenvalues, _ = scipy.sparse.linalg.eigsh(operator.T @ operator, 3)
    assert_allclose(np.sort(eigenvalues)[::-1], expected**2, rtol=1e-4)


SIGNED = torch.tensor([[1.0, 0, -2, 0], [0, 0, 0, 0], [-3, -1, 0, -4]])
TORCH_FUNCTIONS = {
    "sparse.mm": lambda x: torch.sparse.mm(x, SIGNED.T),
    "addmm": lambda x: torch.addmm(torch.ones(3), x, SIGNED.T, beta=2, alpha=3),
    "addmm on the right": lambda x: torch.addmm(torch.ones(4), SIGNED.T, x),
    "mv": lambda x: torch.mv(x, SIGNED[0]),
    "topk": lambda x: torch.topk(x, 2).values,
    "topk of the least": lambda x: torch.topk(x, 3, largest=False).values,
    "topk of columns": lambda x: torch.topk(x, 2, dim=0).values,
    "relu in place": lambda x: torch.nn.ReLU(inplace=True)(x).to_dense(),
    "var": lambda x: torch.var(x, unbiased=False),
    "var of rows": lambda x: torch.var(x, 1, False),
}


@pytest.mark.parametrize("function", TORCH_FUNCTIONS.values(), ids=TORCH_FUNCTIONS)
def test_torchs_functions_give_what_they_give_on_the_dense_matrix(function):
    torch.testing.assert_close(function(js.as_csr(SIGNED)), function(SIGNED.clone()))


def test_any_other_function_of_torch_says_what_to_write():
    with pytest.raises(TypeError, match=r"cumsum.*to_dense"):
        torch.cumsum(js.as_csr(SIGNED), 0)


def test_a_scipy_matrix_can_stand_on_the_left():
    product = js.as_csr(SIGNED.T).to_scipy() @ js.as_csr(SIGNED)
    assert torch.equal(product.to_dense(), SIGNED.T @ SIGNED)


def test_gradients_are_finite_at_a_stored_zero_and_without_columns():
    values = torch.tensor([0.0, 4.0], requires_grad=True)
    matrix = js.CSRMatrix.from_coo([0, 0], [0, 1], values)
    results = (
        functional.normalize(matrix, p=0.5).values,
        js.matmul_topk(matrix, torch.ones(2, 0), 1)[0],
    )
    for result in results:
        assert torch.autograd.grad(result.sum(), values, retain_graph=True)[0].isfinite().all()
