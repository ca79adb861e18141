"""`groups` and `num_samples`."""

import itertools
import math
import zlib

import numpy as np
import pytest
import torch

import jitsparse as js
from jitsparse._loader.sampler import Place, Shard

N = 203
CODES = np.random.default_rng(0).choice([-1, 0, 3, 4, 9], N, p=[0.01, 0.5, 0.3, 0.15, 0.04])
WEIGHTS = np.arange(N) % 4
ORDERS = [
    {},
    {"shuffle": True},
    {"shuffle": True, "block_size": 4, "buffer_size": 16},
    {"shuffle": True, "num_samples": 50},
    {"shuffle": True, "num_samples": 500, "block_size": 3},
    {"weights": WEIGHTS},
    {"weights": WEIGHTS, "num_samples": 77, "block_size": 2},
]


def loader(size=8, n=N, **options):
    return js.SparseLoader(js.SparseDataset(np.arange(n)), size, **{"seed": 0} | options)


def epoch(batches):
    return [rows.tolist() for (rows,) in batches]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("options", ORDERS)
def test_every_batch_comes_from_one_group(options, drop_last):
    batches = loader(groups=torch.from_numpy(CODES), drop_last=drop_last, **options)
    for _ in range(12):
        all_batches = epoch(batches)
        rows = np.concatenate(all_batches)
        assert len(all_batches) == len(batches)
        assert all(len(set(CODES[batch])) == 1 and 0 < len(batch) <= 8 for batch in all_batches)
        assert "weights" not in options or WEIGHTS[rows].all()
        if drop_last:
            assert set(map(len, all_batches)) == {8}
        else:
            assert len(rows) == options.get("num_samples", N)
        if "weights" not in options:
            assert np.bincount(rows).max() == math.ceil(options.get("num_samples", N) / N)


@pytest.mark.parametrize("groups", [None, CODES])
@pytest.mark.parametrize("options", ORDERS)
def test_resuming_workers_and_the_batch_sampler_give_the_same_batches(options, groups):
    first = loader(groups=groups, **options)
    shown = list(first.batch_sampler)
    expected = epoch(first) + epoch(first)
    assert shown == expected[: len(first)]
    first.set_epoch(0)
    head = epoch(itertools.islice(first, 5))
    resumed = loader(
        groups=groups, seed=9, collate_fn=lambda samples: js.SparseCollate()(samples), **options
    )
    resumed.load_state_dict(first.state_dict())
    assert head + epoch(resumed) + epoch(resumed) == expected


@pytest.mark.parametrize("groups", [None, CODES])
@pytest.mark.parametrize("options", ORDERS)
def test_ranks_get_equal_shares(options, groups, monkeypatch):
    whole = np.concatenate(epoch(loader(groups=groups, **options)))
    shares = []
    for rank in range(3):
        monkeypatch.setattr(Shard, "place", Place(rank, world_size=3))
        shard = loader(groups=groups, distributed=True, **options)
        shares.append(epoch(shard))
        assert len(shares[-1]) == len(shard) == len(shares[0])
        assert groups is None or all(len(set(CODES[rows])) == 1 for rows in shares[-1])
    extra = np.bincount(np.concatenate([*itertools.chain(*shares)])) - np.bincount(whole)
    assert extra.min() == 0
    assert extra.sum() < (3 if groups is None else 3 * 8)


@pytest.mark.parametrize("groups", [None, CODES])
@pytest.mark.parametrize("options", [{"shuffle": True}, {"weights": WEIGHTS}])
def test_short_epochs_reach_every_row_at_its_rate(options, groups):
    batches = loader(groups=groups, num_samples=60, **options)
    counts = np.bincount([row for _ in range(400) for (rows,) in batches for row in rows.tolist()])
    weights = options.get("weights", np.ones(N))
    expected = 400 * 60 * weights / weights.sum()
    common = np.bincount(CODES + 1)[CODES + 1] > 5
    assert (abs(counts - expected) <= 5 * expected**0.5)[common].all()
    assert counts[weights > 0].all()


@pytest.mark.parametrize("options", ORDERS[1:3] + ORDERS[5:6])
def test_num_samples_of_all_rows_changes_nothing(options):
    assert epoch(loader(num_samples=N, **options)) == epoch(loader(**options))


def test_groups_are_interleaved_and_keep_their_blocks():
    batches = epoch(loader(n=640, groups=np.arange(640) // 160, shuffle=True, block_size=4))
    assert np.count_nonzero(np.diff([rows[0] // 160 for rows in batches])) > 40
    assert (np.diff(np.reshape(batches, (-1, 4))) == 1).all()
    assert epoch(loader(2, 5, groups=[*"babab"])) == [[0, 2], [1, 3], [4]]
    assert epoch(loader(2, 0, groups=[], shuffle=True)) == []


def test_the_orders_never_change():
    epochs = [epoch(loader(groups=g, **options)) for options in ORDERS for g in (None, CODES)]
    assert zlib.crc32(repr(epochs).encode()) == 1193456146


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_samples": 5}, "needs shuffle"),
        ({"num_samples": 0, "shuffle": True}, "at least 1"),
        ({"groups": CODES[1:]}, "each of 203 rows"),
        ({"groups": CODES / 2}, "integer codes"),
        ({"groups": CODES, "size": None}, "batch_size"),
        ({"groups": CODES, "sampler": range(3)}, "mutually exclusive"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        loader(**options)


def test_other_groups_cannot_resume_within_an_epoch():
    first = loader(groups=CODES)
    next(iter(first))
    with pytest.raises(ValueError, match="groups="):
        loader(groups=CODES[::-1]).load_state_dict(first.state_dict())


def test_an_epoch_that_drop_last_empties_is_warned_of():
    with pytest.warns(UserWarning, match="every epoch is empty"):
        js.SparseLoader(js.SparseDataset(np.arange(4)), 3, groups=[0, 0, 1, 1], drop_last=True)


@pytest.mark.parametrize("kind", ["list", "Categorical", "Series"])
def test_a_missing_group_is_refused(kind):
    make = list if kind == "list" else getattr(pytest.importorskip("pandas"), kind)
    with pytest.raises(ValueError, match=r"groups has a missing value, \w+, for row 1"):
        js.SparseLoader(js.SparseDataset(np.arange(3)), 2, groups=make(["a", None, "b"]))


@pytest.mark.parametrize("option", ["weights", "groups"])
def test_an_epoch_too_long_to_hold_is_refused_at_once(option):
    dataset = js.SparseDataset(np.arange(2))
    with pytest.raises(ValueError, match=r"num_samples .* the limit is 2\*\*40"):
        js.SparseLoader(dataset, shuffle=True, num_samples=10**15, **{option: [1, 2]})
