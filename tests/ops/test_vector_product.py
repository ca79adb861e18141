"""`A @ vector`, whose kernel sums a row in whole vectors with a mask."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close

import jitsparse as js
from jitsparse._ops.matmul.vector import PIECE
from jitsparse._runtime import memory
from tests.support import FLOATS

N_COLUMNS = 40


def staircase(dtype, index_dtype):
    """Return the dense and the sparse matrix whose row `i` has entries in the last `i` columns."""
    rng = np.random.default_rng(0)
    numbers = torch.tensor(rng.integers(1, 4, (N_COLUMNS + 1, N_COLUMNS)), dtype=dtype)
    dense = numbers.tril(-1).flip(1)
    sparse = js.as_csr(dense)
    indptr, indices = sparse.indptr.to(index_dtype), sparse.indices.to(index_dtype)
    return dense, torch.sparse_csr_tensor(
        indptr, indices, sparse.values, dense.shape, check_invariants=True
    )


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_rows_of_every_length_match_dense(dtype, index_dtype, threads):
    dense, sparse = staircase(dtype, index_dtype)
    vector = (torch.arange(N_COLUMNS) % 5 - 2).to(dtype)
    expected = (dense.double() @ vector.double()).to(dtype)
    assert_close(js.matmul(sparse, vector), expected, rtol=0, atol=0)


def test_a_nan_reaches_only_the_rows_that_hold_it():
    _, sparse = staircase(torch.float32, torch.int32)
    vector = torch.ones(N_COLUMNS)
    vector[0] = torch.nan  # which only the last row reads
    first_entry_of_row_7 = sparse.crow_indices()[7]
    sparse.values()[first_entry_of_row_7] = torch.nan
    assert js.matmul(sparse, vector).isnan().nonzero().flatten().tolist() == [7, N_COLUMNS]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_matrix_larger_than_the_cache_times_a_vector_matches_scipy(dtype, threads):
    """Rows end just before, at and after the end of a piece."""
    rng = np.random.default_rng(0)
    lengths = rng.choice([0, 1, 17, PIECE - 1, PIECE, PIECE + 1, 2 * PIECE, 5000], 1500)
    indices = np.concatenate([np.arange(length) for length in lengths])
    values = rng.integers(-2, 3, len(indices))
    X = sp.csr_array((values, indices, np.cumsum([0, *lengths])), (1500, 5000))
    vector = rng.integers(-3, 4, 5000)
    matrix = js.as_csr(X, dtype=dtype)
    assert matrix.indices.nbytes > memory.CACHED
    actual = matrix @ torch.tensor(vector).to(dtype)
    assert torch.equal(actual, torch.tensor(X @ vector).to(dtype))

    matrix.indices[X.indptr[lengths.argmax() + 1] - 1] = 5000
    with pytest.raises(ValueError, match="column index 5000"):
        matrix @ torch.ones(5000, dtype=dtype)
