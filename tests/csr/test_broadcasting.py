"""Index arrays that broadcast, and `logsumexp`, against dense torch."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import jitsparse as js
from tests.support import random_csr

MATRIX = js.as_csr(random_csr(0, 6, 7))
TOP = torch.tensor([[3, 0], [-1, 5], [2, 2]])
ROWS = torch.tensor([4, 0, 5])


@pytest.mark.parametrize(
    "key",
    [
        (ROWS[:, None], TOP),
        (TOP, TOP),
        (2, TOP),
        (TOP.numpy(), np.int64(1)),
        np.ix_([1, 3], [0, 2, 6]),
        ([[0], [5]], [1, 2, 3]),
        (ROWS[:, None, None], TOP),
        (ROWS[:0, None], TOP[:0]),
    ],
)
def test_two_index_arrays_broadcast(key, device):
    expected = MATRIX.to_dense()[key]
    assert torch.equal(MATRIX.to(device)[key].cpu(), expected)
    lazy = js.SparseDataset(MATRIX).select(range(6)).fields[0]
    assert torch.equal(lazy[key], expected)


def test_from_coo_broadcasts_its_indices(device):
    columns = TOP.abs().to(device)
    values = torch.arange(6.0, device=device).view(3, 2)
    matrix = js.CSRMatrix.from_coo(ROWS[:, None].to(device), columns, values, (6, 7))
    expected = torch.zeros(6, 7).index_put((ROWS[:, None], TOP.abs()), values.cpu(), True)
    assert torch.equal(matrix.to_dense().cpu(), expected)
    assert js.CSRMatrix.from_coo([1], [0, 2]).to_dense().tolist() == [[0, 0, 0], [1, 0, 1]]


def test_what_does_not_broadcast_is_refused():
    with pytest.raises(IndexError, match=r"rows\[:, None\]"):
        MATRIX[ROWS, TOP]
    with pytest.raises(TypeError, match="must be integers"):
        MATRIX[ROWS[:, None] > 0, TOP]
    with pytest.raises(ValueError, match="do not broadcast"):
        js.CSRMatrix.from_coo(ROWS, TOP.abs())
    with pytest.raises(ValueError, match="values of shape"):
        js.CSRMatrix.from_coo(ROWS[:, None], TOP.abs(), torch.ones(2, 3))


def test_logsumexp_takes_only_the_entries_and_does_not_overflow(device):
    inf = math.inf
    dense = torch.tensor([[500.0, 0, 501], [0, 0, 0], [-900, -901, 0], [inf, 1, 0], [-inf, 0, 0]])
    expected = dense.masked_fill(dense == 0, -inf).logsumexp(1, keepdim=True)
    assert_close(torch.logsumexp(js.as_csr(dense, device=device), 1, keepdim=True).cpu(), expected)

    finite = js.as_csr(dense[:3], device=device)
    values = finite.values.clone().requires_grad_()
    finite.with_values(values).logsumexp(1)[finite.row_indices()].sum().backward()
    assert_close(values.grad, 2 * finite.softmax(1).values)
