import json
from unittest import mock

import numpy as np
import pytest
import scipy.stats
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

import jitsparse as js
from jitsparse._loader.order import Order
from jitsparse._loader.progress import Progress
from jitsparse._loader.sampler import RowSampler, Shard
from jitsparse._runtime.random import permutation
from tests.support import LAYOUTS, A, dense, needs_posix, random_csr

X = random_csr(0, 50)
DATASET = js.SparseDataset(X, np.arange(50))
WEIGHTS = np.arange(50) % 3


def epoch(loader):
    """Return each batch's row numbers, having checked its rows."""
    batches = []
    for x, y in loader:
        assert_array_equal(dense(x), X[y.cpu().numpy()].toarray())
        batches.append(y.tolist())
    return batches


def rows(loader):
    return [row for batch in epoch(loader) for row in batch]


def shuffled(**options):
    return js.SparseLoader(DATASET, 8, shuffle=True, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_batches_gain_no_axis(layout, device):
    dataset = js.SparseDataset(js.as_csr(A, device=device))
    loader = js.SparseLoader(dataset, 2, layout=layout, dtype=torch.float64)
    assert isinstance(loader, DataLoader)
    assert loader.dataset == dataset
    assert loader.batch_size == 2
    assert len(loader) == 2
    actual = [(x.shape, x.layout, x.dtype, x.device) for (x,) in loader]
    assert actual == [((n, 3), LAYOUTS[layout], torch.float64, device) for n in (2, 1)]


def test_each_epoch_is_a_new_permutation():
    loader = shuffled(seed=1)
    first, second = rows(loader), rows(loader)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert rows(shuffled(seed=1)) == first != rows(shuffled(seed=2))
    loader.set_epoch(1)
    assert rows(loader) == second


def test_torch_seeds_an_unseeded_loader():
    def order(seed):
        torch.manual_seed(seed)
        return rows(shuffled())

    assert order(0) == order(0) != order(1)
    first, same, other = (
        rows(shuffled(generator=torch.Generator().manual_seed(s))) for s in (0, 0, 1)
    )
    assert first == same != other


def test_permutations_are_uniform():
    seeds = np.random.default_rng(0).integers(0, 2**63, 12_000).tolist()
    _, counts = np.unique([permutation(5, seed) for seed in seeds], axis=0, return_counts=True)
    assert len(counts) == 120
    assert scipy.stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("start", "workers"), [pytest.param("fork", 2, marks=needs_posix), ("spawn", 1)]
)
@pytest.mark.slow
def test_workers_give_the_same_epochs(start, workers, persistent):
    options = {"num_workers": workers, "persistent_workers": persistent}
    loader, plain = shuffled(seed=3, multiprocessing_context=start, **options), shuffled(seed=3)
    assert [epoch(loader), epoch(loader)] == [epoch(plain), epoch(plain)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_workers_and_pinning_give_the_same_batches_in_every_layout(layout):
    expected = epoch(js.SparseLoader(DATASET, 8))
    options = {"num_workers": 1, "pin_memory": True}
    assert epoch(js.SparseLoader(DATASET, 8, layout=layout, **options)) == expected
    assert epoch(DataLoader(DATASET, 8, collate_fn=js.SparseCollate(layout), **options)) == expected


def test_an_abandoned_epoch_does_not_leak_into_the_next():
    loader, plain = shuffled(seed=0, num_workers=1, persistent_workers=True), shuffled(seed=0)
    next(iter(loader))
    next(iter(plain))
    assert epoch(loader) == epoch(plain)


def test_workers_get_new_seeds_each_epoch():
    loader = js.SparseLoader(DATASET, 50, num_workers=1, transform=_noise)
    assert list(loader) != list(loader)


def _noise(_):
    return torch.rand(()).item()


def test_a_subset_may_change_between_epochs():
    subset = torch.utils.data.Subset(DATASET, [3, 4])
    loader = js.SparseLoader(subset, 2, shuffle=True)
    assert sorted(rows(loader)) == [3, 4]
    subset.indices = [9, 8, 7]
    assert len(loader) == 2
    assert sorted(rows(loader)) == [7, 8, 9]


def test_the_options_of_a_dataloader_apply():
    assert [len(batch) for batch in epoch(shuffled(drop_last=True))] == [8] * 6
    assert epoch(js.SparseLoader(DATASET, 2, sampler=[4, 4, -1])) == [[4, 4], [49]]
    assert epoch(js.SparseLoader(DATASET, batch_sampler=[[1], torch.tensor([3, 2])])) == [
        [1],
        [3, 2],
    ]
    assert list(js.SparseLoader(DATASET, 30, collate_fn=len)) == [30, 20]
    assert list(js.SparseLoader(js.SparseDataset(X[:0]), shuffle=True)) == []
    assert epoch(js.SparseLoader([(X[[i]], i) for i in range(3)], 2)) == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layout": "csc"}, ValueError, "layout"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"block_size": 0}, ValueError, "block_size"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"shuffle": True, "sampler": [0]}, ValueError, "mutually exclusive"),
        ({"collate_fn": len, "layout": "csr"}, ValueError, "collate_fn"),
        ({"weights": [1, 2]}, ValueError, "each of 50 rows"),
        ({"weights": -WEIGHTS}, ValueError, "negative"),
        ({"weights": WEIGHTS * 0}, ValueError, "all zero"),
        ({"weights": WEIGHTS * np.nan}, ValueError, "finite"),
        ({"sampler": [50]}, IndexError, "row 50"),
        ({"distributed": True}, RuntimeError, "init_process_group"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        list(js.SparseLoader(DATASET, **options))


def test_blocks_stay_together():
    order = rows(shuffled(seed=0, block_size=4))
    assert sorted(order) == list(range(50)) != order
    assert all(order[order.index(row) - 1] == row - 1 for row in range(50) if row % 4)


@pytest.mark.parametrize("block_size", [1, 4, 1000])
def test_rows_are_drawn_by_weight(block_size):
    sampler = js.SparseLoader(DATASET, weights=WEIGHTS, block_size=block_size, seed=0).sampler
    counts = np.bincount([row for _ in range(2000) for row in sampler], minlength=50)
    assert not counts[WEIGHTS == 0].any()
    np.testing.assert_allclose(counts / counts.sum(), WEIGHTS / WEIGHTS.sum(), rtol=0.12)


def test_there_may_be_more_weights_than_torch_allows():
    weights = np.zeros(2**24 + 2, np.float32)
    weights[-1] = 1
    loader = js.SparseLoader(range(len(weights)), 4, weights=weights)
    assert next(iter(loader)).tolist() == [2**24 + 1] * 4


@pytest.mark.parametrize(("size", "ranks"), [(50, 4), (2, 5), (48, 3)])
def test_shards_are_padded_as_torch_pads(size, ranks):
    for rank in range(ranks):
        expected = DistributedSampler(range(size), ranks, rank, shuffle=False)
        assert list(Shard(RowSampler(range(size), Order(), Progress()), (rank, ranks))) == list(
            expected
        )


@pytest.mark.parametrize("options", [{}, {"block_size": 4}, {"weights": WEIGHTS, "block_size": 3}])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stop", [1, 4, 7])
def test_resuming_gives_exactly_the_remaining_batches(options, workers, stop):
    loader = shuffled(num_workers=workers, **options)
    epoch(loader)
    batches = iter(loader)
    for _ in range(stop):
        next(batches)
    state = json.loads(json.dumps(loader.state_dict()))
    resumed = shuffled(**options)
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    resumed.set_epoch(1)
    assert [epoch(resumed), epoch(resumed)] == [epoch(batches), epoch(loader)]


def test_resuming_replays_nothing_and_ends_with_the_same_weights():
    def train(model, loader, steps):
        optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        while steps:
            for x, y in loader:
                optimizer.zero_grad()
                (model(x)[:, 0] - y).square().mean().backward()
                optimizer.step()
                steps -= 1
                if not steps:
                    break

    unbroken, broken = torch.nn.Linear(60, 1), torch.nn.Linear(60, 1)
    broken.load_state_dict(unbroken.state_dict())
    train(unbroken, shuffled(seed=5), 20)
    stopped = shuffled(seed=5)
    train(broken, stopped, 10)
    transform = mock.Mock(wraps=tuple)
    resumed = shuffled(transform=transform)
    resumed.load_state_dict(stopped.state_dict())
    train(broken, resumed, 10)
    assert transform.call_count == 10
    assert torch.equal(broken.weight, unbroken.weight)


@pytest.mark.parametrize(
    ("options", "checksum", "remaining"),
    [
        ({"block_size": 1}, None, [7, 2, 1, 5, 4, 3]),
        ({"block_size": 1, "weights": [1, 0, 2, 3, 4, 1, 1, 1]}, 1664539997, [5, 3, 2, 4, 4, 4]),
        ({"block_size": 3, "weights": [1, 0, 2, 3, 4, 1, 1, 1]}, 1664539997, [4, 3, 4, 4, 5, 4]),
    ],
)
def test_states_of_version_1_keep_their_meaning(options, checksum, remaining):
    settings = {
        "rows": 8,
        "shuffle": True,
        "block_size": options["block_size"],
        "weights": checksum,
    }
    settings |= {"batch_size": 2, "drop_last": False, "ranks": 1, "in_order": True, "batches": 4}
    state = {"version": 1, "seed": 7, "epoch": 1, "done": 1, "first_batch": None}
    loader = js.SparseLoader(range(8), 2, shuffle=True, **options)
    loader.load_state_dict(state | {"settings": settings})
    assert torch.cat(list(loader)).tolist() == remaining


def test_a_state_that_would_give_other_batches_is_refused():
    loader = shuffled()
    next(iter(loader))
    with pytest.raises(ValueError, match="batch_size=8"):
        js.SparseLoader(DATASET, 9, shuffle=True).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="state_dict"):
        loader.load_state_dict({})
    with pytest.raises(ValueError, match="upgrade"):
        loader.load_state_dict(loader.state_dict() | {"version": 2})


def test_a_users_sampler_resumes_only_if_it_repeats_its_order():
    def make(seed):
        sampler = RandomSampler(DATASET, generator=torch.Generator().manual_seed(seed))
        return js.SparseLoader(DATASET, 8, sampler=sampler)

    loader, same, other = make(0), make(0), make(1)
    batches = iter(loader)
    next(batches)
    same.load_state_dict(loader.state_dict())
    other.load_state_dict(loader.state_dict())
    assert epoch(same) == epoch(batches)
    with pytest.raises(ValueError, match="another order"):
        epoch(other)
