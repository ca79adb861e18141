import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_array_equal

import jitsparse as js
from tests.support import DTYPES, A, dense, random_csr

SOURCES = {
    f"{format}_{kind}": getattr(sp, f"{format}_{kind}")
    for format in ("csr", "csc", "coo", "bsr", "lil", "dok", "dia")
    for kind in ("array", "matrix")
} | {
    "numpy": lambda X: X.toarray(),
    "fortran": lambda X: X.toarray(order="F"),
    "big-endian": lambda X: X.toarray().astype(">f4"),
    "negative strides": lambda X: X.toarray()[::-1].copy()[::-1],
    "lists": lambda X: X.toarray().tolist(),
    "torch dense": lambda X: torch.tensor(X.toarray(), requires_grad=True),
    "torch coo": lambda X: torch.tensor(X.toarray()).to_sparse(),
    "torch csr": lambda X: torch.tensor(X.toarray()).to_sparse_csr(),
    "torch csc": lambda X: torch.tensor(X.toarray()).to_sparse_csc(),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_kind_of_source_gives_the_same_matrix(source):
    X = random_csr(0, 20, 30)
    matrix = js.as_csr(SOURCES[source](X))
    assert matrix.shape == X.shape
    assert matrix.nnz == X.nnz
    assert_array_equal(dense(matrix.to_torch()), X.toarray())
    assert_array_equal(matrix.to_scipy().toarray(), X.toarray())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_duplicates_are_summed_and_zeros_kept(dtype, device):
    coordinates = torch.tensor([[1, 0, 1, 1], [2, 1, 0, 2]], device=device)
    values = torch.tensor([1, 0, 4, 2], device=device).to(dtype)
    source = torch.sparse_coo_tensor(coordinates, values, (3, 3), check_invariants=False)
    for matrix in js.as_csr(source), js.CSRMatrix.from_coo(*coordinates, values, (3, 3)):
        result = matrix.to_torch()
        assert result.dtype == dtype
        assert result.crow_indices().tolist() == [0, 1, 3, 3]
        assert result.col_indices().tolist() == [1, 0, 2]
        assert result.values().tolist() == torch.tensor([0, 4, 3]).to(dtype).tolist()


@pytest.mark.parametrize("length", [2, 8, 9, 10, 17, 30])
def test_one_misplaced_column_is_found_anywhere_in_a_row(length):
    for at in range(1, length):
        columns = np.arange(length, dtype=np.int32)
        columns[at] = columns[at - 1]
        X = sp.csr_array((np.ones(length), columns.copy(), [0, length]), shape=(1, 40))
        assert js.as_csr(X).nnz == length - 1
        assert_array_equal(X.indices, columns)


def test_a_canonical_source_is_shared():
    X = random_csr(1)
    back = js.as_csr(X).to_scipy()
    for name in ("data", "indices", "indptr"):
        assert np.shares_memory(getattr(back, name), getattr(X, name))
    tensor = torch.tensor(X.toarray()).to_sparse_csr()
    assert js.as_csr(tensor).to_torch().values().data_ptr() == tensor.values().data_ptr()


def test_read_only_memory_is_never_handed_out_writable():
    X = random_csr(2)
    X.data.flags.writeable = False
    matrix = js.as_csr(X)
    before = X.data.copy()
    matrix.to_torch().values().zero_()
    assert_array_equal(X.data, before)
    assert not matrix.to_scipy().data.flags.writeable


@pytest.mark.parametrize("shape", [(0, 0), (0, 4), (4, 0), (3, 3)])
def test_empty_matrices_keep_their_shape(shape):
    for source in sp.csr_array(shape), sp.coo_array(shape), np.zeros(shape):
        assert dense(js.select_rows(source, slice(None))).shape == shape


def test_a_matrix_keeps_its_values_in_another_type_on_a_device_and_in_a_pickle(device):
    matrix = js.as_csr(A, dtype=torch.bfloat16, device=device)
    assert matrix.dtype == torch.bfloat16
    assert matrix.device == device
    assert matrix.to(device) is matrix
    assert_array_equal(pickle.loads(pickle.dumps(matrix)).to_scipy().toarray(), A.toarray())


@pytest.mark.parametrize("format", ["csr", "csc", "bsr"])
@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("indptr", [1, 2, 2, 3], "indptr"),
        ("indptr", [0, 2, 1, 3], "indptr"),
        ("indptr", [0, 2, 2, 9], "indptr"),
        ("indptr", [0, 3], "indptr"),
        ("indices", [0, 3, 1], "index 3 is out of range"),
        ("indices", [0, 2, -1], "index -1 is out of range"),
    ],
)
def test_broken_arrays_are_refused(format, name, values, message):
    X = A.asformat(format, copy=True)
    setattr(X, name, np.array(values, np.int32))
    with pytest.raises(ValueError, match=message):
        js.as_csr(X)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (np.ones(3), ValueError, "2 dimensions"),
        (A.astype(complex), TypeError, "complex"),
        ("matrix", TypeError, "str"),
        (np.array([["a"]]), TypeError, "numbers"),
        (np.ma.masked_equal(np.eye(2), 1), TypeError, "masked"),
        (torch.eye(2).to_sparse(1), ValueError, "hybrid"),
        (torch.eye(2).to_sparse_bsr((1, 1)), TypeError, "COO, CSR or CSC"),
        (torch.eye(2, device="meta"), ValueError, "meta"),
        (
            torch.sparse_coo_tensor([[5], [0]], [1], (2, 2), check_invariants=False),
            ValueError,
            "row",
        ),
    ],
)
def test_what_is_no_matrix_is_refused(source, error, message):
    with pytest.raises(error, match=message):
        js.as_csr(source)


@pytest.mark.parametrize("seed", range(20))
def test_entries_that_are_sorted_or_nearly_so_give_scipys_matrix(seed, threads):
    rng = np.random.default_rng(seed)
    entries = random_csr(seed, 12, 9).tocoo()
    rows = entries.row.copy()
    columns = entries.col.copy()
    if seed % 2:  # one entry moves, perhaps onto another
        moved = rng.integers(len(rows))
        rows[moved], columns[moved] = rng.integers(12), rng.integers(9)
    expected = sp.csr_array((entries.data, (rows, columns)), entries.shape)
    matrix = js.CSRMatrix.from_coo(rows, columns, entries.data, entries.shape)
    assert matrix.indptr.tolist() == expected.indptr.tolist()
    assert matrix.indices.tolist() == expected.indices.tolist()
    assert matrix.values.tolist() == expected.data.tolist()
    assert matrix.values.data_ptr() != entries.data.ctypes.data


@pytest.mark.parametrize(
    ("rows", "columns"), [([-1, 0], [0, 0]), ([0, 2], [0, 0]), ([0, 1], [-1, 0]), ([0, 1], [0, 2])]
)
def test_sorted_entries_out_of_range_are_refused(rows, columns, threads):
    with pytest.raises(ValueError, match="out of range"):
        js.CSRMatrix.from_coo(rows, columns, shape=(2, 2))
