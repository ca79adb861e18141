"""torch's `TensorDataset` of a sparse matrix is read in bulk, and gives the same batches."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import Subset, TensorDataset

import jitsparse as js
from jitsparse._data.table_dataset import resolve
from tests.support import random_csr

DENSE = torch.from_numpy(random_csr(0).toarray())
LABELS = torch.arange(len(DENSE))


class RowByRow(TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


def epoch(dataset, batch_size=16, **options):
    return list(js.SparseLoader(dataset, batch_size, shuffle=True, seed=0, **options))


@pytest.mark.parametrize("source_layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize(
    "options", [{}, {"layout": "dense"}, {"batch_size": None}, {"num_workers": 1}], ids=str
)
def test_the_batches_are_those_of_stacked_rows(source_layout, options):
    tensors = DENSE.to_sparse(layout=source_layout), LABELS, DENSE[:, :3].double()
    assert resolve(TensorDataset(*tensors)) is not None
    ours, expected = epoch(TensorDataset(*tensors), **options), epoch(RowByRow(*tensors), **options)
    assert_close(ours, expected)
    assert type(ours[0]) is type(expected[0])


def test_a_subset_and_later_changes_are_followed():
    dataset = TensorDataset(DENSE.to_sparse(), LABELS.clone())
    loader = js.SparseLoader(Subset(dataset, [3, 1]), 2, layout="dense")
    dataset.tensors = (2 * DENSE).to_sparse(), -LABELS
    (batch,) = loader
    assert_close(batch, [2 * DENSE[[3, 1]], -LABELS[[3, 1]]])
    assert type(batch) is list


def test_gradients_still_reach_a_dense_tensor():
    weights = torch.ones(len(DENSE), requires_grad=True)
    for _, batch in epoch(TensorDataset(DENSE.to_sparse(), weights)):
        batch.sum().backward()
    assert weights.grad.tolist() == [1] * len(DENSE)
