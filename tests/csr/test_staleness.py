"""Nothing that outlives a call goes stale. docs/architecture.md lists what does outlive one."""

import numpy as np
import pytest
import torch

import jitsparse as js
from jitsparse._csr import sources
from jitsparse._data import field
from jitsparse._ops import rows as row_batches
from jitsparse._runtime import memory
from tests.support import A, random_csr, traced_memory

X = random_csr(0)
DENSE = torch.tensor(X.toarray())


@pytest.fixture(params=["small", "large"], autouse=True)
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(sources, "LARGE", 0)
        monkeypatch.setattr(memory, "CACHED", 0)
        monkeypatch.setattr(row_batches, "LAUNCH_BYTES", 1)


@pytest.fixture(params=["in memory", "mapped"])
def dataset(request, tmp_path):
    dataset = js.SparseDataset(X.copy())
    if request.param == "in memory":
        return dataset
    js.save(dataset, tmp_path / "a.npz")
    return js.load(tmp_path / "a.npz")


def test_arithmetic_on_a_view_does_not_follow_its_source(dataset):
    view = dataset.select(slice(None)).fields[0]
    before = view * 2
    dataset.fields[0].values.numpy()[:] *= 3  # which torch does not count
    between = view * 2
    dataset.fields[0].values.zero_()
    assert torch.equal(before[:].to_dense(), 2 * DENSE)
    assert torch.equal(between[:].to_dense(), 6 * DENSE)
    assert view.sum() == 0


@pytest.mark.parametrize(
    "write", [lambda A: A.values.mul_(10), lambda A: A.copy_(A.filter(A.values > 50))]
)
def test_backward_raises_if_the_source_of_a_view_was_written(write, dataset):
    weight = torch.ones(60, 2, requires_grad=True)
    total = (dataset.select(slice(None)).fields[0] @ weight).sum()
    write(dataset.fields[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


REPLACEMENTS = {
    "other values": DENSE * 5,
    "other places": DENSE.flip(0, 1),
    "fewer entries": DENSE * (DENSE > 50),
}


@pytest.mark.parametrize("new", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_all_that_holds_a_matrix_follows_a_copy_into_it(new, dataset):
    matrix, view = dataset.fields[0], dataset.select(columns=slice(None, None, -1))
    weight = torch.ones(60, 2, requires_grad=True)

    def results():
        (grad,) = torch.autograd.grad((matrix @ weight).sum(), weight)
        batches = dataset[:][0].to_dense(), view[:][0].to_dense().flip(1), matrix[:].to_dense()
        return grad[:, 0].tolist(), *(batch.tolist() for batch in batches)

    assert results() == results()  # the second keeps the transpose
    matrix.copy_(js.as_csr(new))
    assert results() == (new.sum(0).tolist(), *[new.tolist()] * 3)


@pytest.mark.parametrize("new", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_a_copy_within_an_epoch_gives_each_batch_old_rows_or_new_ones(new, dataset):
    batches = iter(js.SparseLoader(dataset, 4, layout="dense"))
    next(batches)
    dataset.fields[0].copy_(js.as_csr(new))
    for first, (batch,) in zip(range(4, 40, 4), batches, strict=True):
        assert any(torch.equal(batch, rows[first : first + 4]) for rows in (DENSE, new))


@pytest.mark.parametrize("name", ["other values", "other places"])
def test_a_copy_of_as_many_entries_writes_into_the_arrays(name, device):
    matrix = js.as_csr(DENSE, device=device)
    matrix.log1p()  # it shares the structure, but only while it lives
    arrays = matrix.indptr, matrix.indices, matrix.values
    matrix.copy_(js.as_csr(REPLACEMENTS[name]))
    assert torch.equal(js.CSRMatrix.from_csr(*arrays, X.shape).to_dense().cpu(), REPLACEMENTS[name])


def test_a_copy_spares_the_matrices_that_share_its_structure():
    for target in 0, 1:
        original = js.as_csr(DENSE)
        pair = original, original * 1
        pair[target].copy_(js.as_csr(DENSE.flip(1)))
        assert torch.equal(pair[target].to_dense(), DENSE.flip(1))
        assert torch.equal(pair[1 - target].to_dense(), DENSE)


def test_values_that_change_their_type_in_place_are_read_in_the_new_one():
    values = torch.nn.Parameter(torch.ones(3, dtype=torch.float16), requires_grad=False)
    matrix = js.as_csr(A).with_values(values)
    dataset = js.SparseDataset(matrix)
    assert matrix[[0]].values.tolist() == dataset[[0]][0].values().tolist() == [1, 1]
    values.data = values.data.view(torch.bfloat16).fill_(1)  # as `Module.to` may, by chance
    assert matrix[[0]].values.tolist() == [1, 1]
    with pytest.raises(ValueError, match="changed its type"):
        dataset[[0]]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_choice_of_columns_follows_a_write_into_it(kind, device):
    matrix = js.as_csr(DENSE, device=device)
    columns = kind([3, 1])
    columns = columns.to(device) if kind is torch.tensor else columns
    matrix[:, columns]
    columns[0] = 7
    assert torch.equal(matrix[:, columns].to_dense().cpu(), DENSE[:, [7, 1]])


def test_a_lazy_matrix_needs_no_memory_for_what_only_repeats_or_streams(monkeypatch):
    monkeypatch.setattr(sources, "LARGE", 0)
    wide = js.CSRMatrix.from_coo([0], [5], [2.0], (400_000, 2**20))
    lazy = js.SparseDataset(wide).select(slice(None)).fields[0]
    for scale in torch.full((1,), 3.0), torch.full((400_000, 1), 3.0):
        assert (lazy * scale.expand(lazy.shape)).sum() == 6
        assert (lazy ** scale.expand(lazy.shape)).sum() == 8

    monkeypatch.setattr(field, "BLOCK_BYTES", 100_000)
    source = random_csr(0, 3000, 1000)
    lazy = js.SparseDataset(source).select(slice(None)).fields[0]
    js.matmul_topk(lazy, torch.ones(1000, 8), 1)  # which compiles
    memory.pool.trim(0)
    with traced_memory() as usage:
        js.matmul_topk(lazy, torch.ones(1000, 8), 1)
    assert usage.peak < source.data.nbytes / 4
