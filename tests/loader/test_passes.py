"""Passes over a loader: their order, their position, and what may and may not disturb them."""

import copy
import itertools
import json
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, DistributedSampler, Subset

import jitsparse as js
from jitsparse._loader import iterator
from jitsparse._loader.order import Order
from jitsparse._ops import rows as gathering
from tests.loader.test_loader import DATASET, X, epoch, rows, shuffled
from tests.support import ROOT, dense, random_csr, traced_memory


def test_looking_at_the_sampler_changes_nothing():
    loader, plain = shuffled(seed=0), shuffled(seed=0)
    for _ in range(2):
        seen = list(loader.sampler)
        list(loader.batch_sampler)
        assert seen == rows(loader) == rows(plain)


@pytest.mark.parametrize("has_our_order", [True, False])
def test_an_iterator_runs_the_epoch_it_was_made_for(has_our_order):
    def make():
        sampler = DistributedSampler(DATASET, 1, 0)
        return shuffled(seed=0) if has_our_order else js.SparseLoader(DATASET, 8, sampler=sampler)

    loader, first, fifth = make(), make(), make()
    batches = iter(loader)
    loader.set_epoch(5)
    fifth.set_epoch(5)
    assert epoch(batches) == epoch(first)
    assert epoch(loader) == epoch(fifth)


def test_iterators_take_their_epochs_as_they_start():
    loader, plain = shuffled(seed=0), shuffled(seed=0)
    assert len(iter(loader)) == len(loader) == 7
    first, second = iter(loader), iter(loader)
    assert [epoch(first), epoch(second)] == [epoch(plain), epoch(plain)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_peek_disturbs_neither_a_pass_nor_its_state(options):
    loader = shuffled(seed=0, **options)
    batches = iter(loader)
    seen = epoch(itertools.islice(batches, 2))
    next(iter(loader))
    seen += epoch([next(batches)])
    assert loader.state_dict()["epoch"] == 0
    assert loader.state_dict()["done"] == 3
    assert seen + epoch(batches) == epoch(shuffled(seed=0))


@pytest.mark.parametrize("stop", [0, 2])
@pytest.mark.parametrize("told", [True, False])
def test_a_distributed_sampler_resumes_in_its_own_epoch(told, stop):
    loader, resumed = (
        js.SparseLoader(DATASET, 8, sampler=DistributedSampler(DATASET, 1, 0)) for _ in range(2)
    )
    if told:
        loader.set_epoch(3)
    else:  # the loader counts on, but the sampler repeats its epoch 0
        epoch(loader)
    batches = iter(loader)
    epoch(itertools.islice(batches, stop))
    resumed.load_state_dict(loader.state_dict())
    assert epoch(resumed) == epoch(batches)


def test_a_sampler_that_has_moved_on_starts_its_new_epoch():
    sampler = DistributedSampler(DATASET, 1, 0)
    loader = js.SparseLoader(DATASET, 8, sampler=sampler)
    epoch(itertools.islice(loader, 7))
    loader.load_state_dict(loader.state_dict())
    sampler.set_epoch(1)
    assert rows(loader) == list(sampler)


def test_a_users_sampler_is_asked_only_when_a_batch_is_due():
    wanted = [0]
    loader = js.SparseLoader(DATASET, batch_sampler=([wanted[0]] for _ in range(3)))
    seen = []
    for _, y in loader:
        seen.append(y.item())
        wanted[0] += 7
    assert seen == [0, 7, 14]


def test_the_order_of_a_huge_dataset_is_not_listed():
    pairs = js.CombinationsDataset(torch.arange(10**6))
    assert next(iter(js.SparseLoader(pairs, 2))).tolist() == [[0, 1], [0, 2]]
    assert Order().epoch(len(pairs), None, 0, 1, 4)(2, 4).tolist() == [9, 13]


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 0.1), ({"shuffle": True}, 5), ({"shuffle": True, "block_size": 2}, 5)],
)
def test_an_order_takes_a_few_bytes_a_row(options, most):
    size = 10**7
    Order(9, **options).epoch(9, 0, 0)
    with traced_memory() as usage:
        Order(size, **options).epoch(size, 0, 0)(0, 1000)
    assert usage.peak < most * size


def test_orders_are_those_of_release_0_1():
    for case in json.loads((ROOT / "tests" / "stored" / "orders1.json").read_text()):
        size, expected = case.pop("size"), case.pop("rows")
        where = [case.pop(name) for name in ("seed", "epoch", "rank", "ranks")]
        rows_between = Order(size, **case).epoch(size, *where)
        middle = len(expected) // 3
        assert [*rows_between(0, middle), *rows_between(middle, len(expected))] == expected


def test_a_buffer_mixes_a_sorted_file():
    donors = js.SparseDataset(np.arange(24_000) // 2000)

    def donors_a_batch(**options):
        loader = js.SparseLoader(donors, 128, shuffle=True, seed=0, block_size=64, **options)
        return np.mean([len(batch.unique()) for (batch,) in loader])

    assert donors_a_batch() < 2.5
    assert donors_a_batch(buffer_size=4096) > 11


@pytest.mark.parametrize("weights", [None, np.arange(50) % 3])
def test_a_buffer_shuffles_only_within_windows_of_whole_blocks(weights):
    options = {"seed": 0, "block_size": 4, "weights": weights}
    blocks, mixed = rows(shuffled(**options)), rows(shuffled(buffer_size=10, **options))
    assert blocks != mixed
    for first in range(0, 50, 12):
        assert sorted(blocks[first : first + 12]) == sorted(mixed[first : first + 12])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"buffer_size": 0}, ValueError, "buffer_size must be at least 1"),
        ({"buffer_size": 0.5}, TypeError, "buffer_size"),
        ({"buffer_size": 8, "sampler": [0]}, ValueError, "exclusive with .*buffer_size"),
        ({"buffer_size": 8, "batch_sampler": [[0]]}, ValueError, "exclusive with .*buffer_size"),
    ],
)
def test_bad_buffers_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        js.SparseLoader(DATASET, **options)


def test_a_state_from_before_buffers_does_not_fit_a_buffered_loader():
    loader = shuffled(block_size=4)
    next(iter(loader))
    state = loader.state_dict()
    del state["settings"]["buffer_size"], state["sampler_epoch"]
    with pytest.raises(ValueError, match="buffer_size=None"):
        shuffled(block_size=4, buffer_size=8).load_state_dict(state)


def random_dataset(rng, folder, depth=2):
    """Return nested subsets and joins of parts of X, and the rows of X that they show."""
    kind = rng.choice(["memory", "mapped", "subset", "join"] if depth else ["memory", "mapped"])
    if kind == "subset":
        inner, shown = random_dataset(rng, folder, depth - 1)
        chosen = rng.integers(0, len(shown), rng.integers(1, 60))
        return Subset(inner, chosen.tolist()), shown[chosen]
    if kind == "join":
        members, shown = zip(*(random_dataset(rng, folder, depth - 1) for _ in "abc"), strict=True)
        return ConcatDataset(members), np.concatenate(shown)
    shown = rng.permutation(50)[: rng.integers(1, 50)]
    labels = shown.astype(rng.choice(["int32", "int64"]))
    dataset = js.SparseDataset(X[shown].astype(rng.choice(["float32", "int32"])), labels)
    if kind == "mapped":
        path = folder / f"{rng.integers(2**62)}.npz"
        js.save(dataset, path)
        dataset = js.load(path)
    return dataset, shown


@pytest.mark.parametrize("seed", range(30))
def test_any_options_give_the_same_batches_with_workers_and_after_a_resume(
    seed, tmp_path, monkeypatch
):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(gathering, "LAUNCH_BYTES", int(rng.choice([1, 5000, 10**6])))
    monkeypatch.setattr(iterator, "RUN_BYTES", int(rng.choice([1, 5000, 10**6])))
    dataset, shown = random_dataset(rng, tmp_path)
    ranks = int(rng.integers(1, 4))
    options = {
        "batch_size": int(rng.integers(1, 9)),
        "shuffle": rng.random() < 0.8,
        "layout": str(rng.choice(["coo", "csr", "dense"])),
        "weights": rng.random(len(shown)) if rng.random() < 0.3 else None,
        "block_size": int(rng.choice([1, 3, 8])),
        "buffer_size": int(rng.integers(1, 30)) if rng.random() < 0.6 else None,
        "drop_last": rng.random() < 0.2,
        "distributed": ranks > 1,
    }

    def make(rank, **more):
        loader = js.SparseLoader(dataset, **options, **more)
        if ranks > 1:
            loader.sampler._place = rank, ranks
        return loader

    seen = [rows(make(rank, seed=seed)) for rank in range(ranks)]
    if options["weights"] is None and not options["drop_last"]:
        visits = np.bincount(np.concatenate(seen), minlength=50) - np.bincount(shown, minlength=50)
        assert visits.min() >= 0
        assert visits.sum() == -len(shown) % ranks

    rank = int(rng.integers(ranks))
    plain, working = make(rank, seed=seed), make(rank, seed=seed, num_workers=2)
    expected = [epoch(plain) for _ in range(3)]
    assert epoch(working) == expected[0]
    stop = int(rng.integers(len(plain) + 1))
    assert epoch(itertools.islice(working, stop)) == expected[1][:stop]
    resumed = make(rank, num_workers=int(rng.integers(2)))
    resumed.load_state_dict(json.loads(json.dumps(working.state_dict())))
    assert [epoch(resumed), epoch(resumed)] == [expected[1][stop:], expected[2]]


@pytest.mark.parametrize("layout", ["coo", "csr", "dense"])
def test_groups_of_batches_match_scipy(layout, device, threads, monkeypatch):
    monkeypatch.setattr(gathering, "LAUNCH_BYTES", 9000)
    wide = X.copy()
    wide.indptr, wide.indices = wide.indptr.astype(np.int64), wide.indices.astype(np.int64)
    sources = X, wide, X[:0], X.astype(np.float64), X
    both = ConcatDataset(
        js.SparseDataset(js.as_csr(x, device=device), np.arange(x.shape[0])) for x in sources
    )
    for size in 1, 7, 500:
        assert len(rows(js.SparseLoader(both, size, shuffle=True, layout=layout))) == 200


def test_dense_fields_and_transforms_wait_for_delivery():
    for labels in np.zeros(50), torch.zeros(50), torch.zeros(50, 2):
        transform = mock.Mock(wraps=tuple)
        loader = js.SparseLoader(js.SparseDataset(X, labels), 5, transform=transform)
        for step, (_, y) in enumerate(loader):
            assert y.unique().tolist() == [step]
            assert transform.call_count == step + 1
            labels += 1


def test_a_kept_batch_keeps_a_few_megabytes_and_saves_only_itself():
    dataset = js.SparseDataset(random_csr(0, 3000, 2000))
    list(js.SparseLoader(dataset, 8))
    tracemalloc.start()
    try:
        (kept,) = next(iter(js.SparseLoader(dataset, 8)))
        assert tracemalloc.get_traced_memory()[0] < 5e6 < 20 * dataset.fields[0].nnz
    finally:
        tracemalloc.stop()
    assert len(pickle.dumps(kept)) < 20 * len(kept.values()) + 2000


def test_arrays_may_move_to_shared_memory_within_a_pass():
    sources = [torch.tensor(X.toarray()).to_sparse_csr(), X.tocoo()]
    members = [js.SparseDataset(x, torch.arange(50)) for x in sources]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gathering, "LAUNCH_BYTES", 1)
        batches = iter(js.SparseLoader(ConcatDataset(members), 8, shuffle=True))
        seen = rows([next(batches)])
        for matrix, labels in (member.fields for member in members):
            matrix.to_torch().values().share_memory_()
            labels.share_memory_()
        assert sorted(seen + rows(batches)) == sorted([*range(50)] * 2)


def test_dense_fields_of_every_kind_can_be_joined():
    table = torch.arange(24.0).reshape(4, 2, 3)
    trained = table.clone().requires_grad_()
    parts = [table, table.long(), table.mT.contiguous().mT, trained, table.repeat(2, 1, 1)[::2]]
    loader = js.SparseLoader(ConcatDataset(map(js.SparseDataset, parts)), 20)
    (batch,) = next(iter(loader))
    assert torch.equal(batch, torch.cat(parts))
    batch.sum().backward()
    assert trained.grad.unique().tolist() == [1]


@pytest.mark.parametrize("layout", ["coo", "dense"])
@pytest.mark.parametrize("workers", [0, 1])
def test_without_batching_samples_are_those_of_a_dataloader(layout, workers):
    options = {"batch_size": None, "num_workers": workers}
    for sampler in None, BatchSampler(range(50), 20, False):
        ours = js.SparseLoader(DATASET, layout=layout, dtype=torch.int8, sampler=sampler, **options)
        theirs = DataLoader(DATASET, sampler=sampler, **options)
        assert len(ours) == len(theirs)
        for (x, y), (expected, label) in zip(ours, theirs, strict=True):
            assert x.dtype == torch.int8
            assert x.is_sparse == (layout == "coo")
            assert y.tolist() == label.tolist()
            assert_array_equal(dense(x), dense(expected))
    order = [int(y) for _, y in js.SparseLoader(DATASET, None, shuffle=True, seed=0)]
    assert order == rows(shuffled(seed=0))


def test_a_used_loader_can_be_copied():
    loader = shuffled(seed=0, num_workers=1, persistent_workers=True)
    epoch(loader)
    batches = iter(loader)
    clones = copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))
    assert epoch(clones[0]) == epoch(clones[1]) == epoch(batches)


def test_a_bug_in_reading_a_run_is_not_hidden_by_reading_its_batches_singly(monkeypatch):
    def broken(*arguments, **options):
        raise AttributeError("a bug")

    monkeypatch.setattr("jitsparse._ops.rows._launch_bounds", broken)
    dataset = js.SparseDataset(js.as_csr(np.eye(6)))
    with pytest.raises(AttributeError, match="a bug"):
        list(js.SparseLoader(dataset, 2))
