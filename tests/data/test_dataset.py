import collections
import dataclasses
import operator
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    StackDataset,
    Subset,
    default_collate,
    random_split,
)

import jitsparse as js
from jitsparse._data.table import Table
from tests.support import DTYPES, LAYOUTS, A, dense, random_csr

X = random_csr(0)
NAMES = [f"row {i}" for i in range(40)]


def numbered(start=0, stop=40):
    return js.SparseDataset(X[start:stop], np.arange(start, stop), NAMES[start:stop])


def test_a_sample_holds_real_tensors(device):
    sample = js.SparseDataset(js.as_csr(A, device=device), [4, 5, 6], ["a", "b", "c"])[-1]
    x, y, name = sample
    assert isinstance(sample, tuple)
    assert dense(x).tolist() == [0, 3, 0]
    assert y.item() == 6
    assert y.device == device
    assert name == "c"
    assert pickle.loads(pickle.dumps(sample))[2] == "c"


def test_every_kind_of_field_is_read_by_position():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"n": [1, 2, 3], "s": list("abc"), "b": [True, False, True]}, [2, 0, 1])
    frozen = np.arange(6.0).reshape(3, 2)
    frozen.flags.writeable = False
    fields = {
        "targets": A.tocsc(),
        "series": frame.n,
        "strings": frame.s,
        "categories": frame.s.astype("category"),
        "frame": frame[["n", "b"]],
        "sparse frame": pd.DataFrame(A.toarray()).astype(pd.SparseDtype("float32", 0)),
        "frozen": frozen,
        "reversed": np.arange(3)[::-1],
        "ragged": [[1], [2, 3], None],
        "unicode": np.array(["x", "y", "z"]),
    }
    batch = js.SparseDataset(fields)[[2, 0]]
    assert {k: dense(v).tolist() if torch.is_tensor(v) else v for k, v in batch.items()} == {
        "targets": [[0, 3, 0], [1, 0, 2]],
        "series": [3, 1],
        "strings": ["c", "a"],
        "categories": ["c", "a"],
        "frame": [[3, 1], [1, 1]],
        "sparse frame": [[0, 3, 0], [1, 0, 2]],
        "frozen": [[4, 5], [0, 1]],
        "reversed": [0, 2],
        "ragged": [None, [1]],
        "unicode": ["z", "x"],
    }


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64], ids=str)
def test_dense_fields_keep_their_dtype(dtype):
    values = torch.arange(6).to(dtype)
    dataset = js.SparseDataset(A, values[:3], values[::2], values.reshape(3, 2))
    _, *batch = next(iter(js.SparseLoader(dataset, 3, dtype=torch.float64)))
    for field, expected in zip(batch, dataset.fields[1:], strict=True):
        assert field.dtype == dtype
        assert field.tolist() == expected.tolist()


def test_results_are_copies():
    dataset = js.SparseDataset(A.copy(), np.ones((3, 2)))
    for x, y in dataset[0], dataset[:]:
        x.values().zero_()
        y.zero_()
    assert [dense(field).sum() for field in dataset[:]] == [6, 6]


def test_a_dok_matrix_is_a_field_and_not_a_mapping():
    assert_array_equal(dense(js.SparseDataset(A.todok())[:][0]), A.toarray())


def test_bad_fields_and_rows_are_refused():
    with pytest.raises(ValueError, match="field 0 has 3, field 1 has 2"):
        js.SparseDataset(A, [1, 2])
    with pytest.raises(ValueError, match="at least one field"):
        js.SparseDataset()
    with pytest.raises(TypeError, match=r"field 1 must be .* got str"):
        js.SparseDataset(A, "abc")
    with pytest.raises(IndexError, match="row 3"):
        js.SparseDataset(A)[3]
    with pytest.raises(TypeError, match="float"):
        js.SparseDataset(A)[1.0]


WRAPPERS = {
    "itself": lambda: (numbered(), range(40)),
    "subset": lambda: (Subset(numbered(), [5, -1, 5, 0]), [5, 39, 5, 0]),
    "split": lambda: (part := random_split(numbered(), [25, 15])[0], part.indices),
    "concat": lambda: (numbered(30) + numbered(0, 0) + numbered(0, 9), [*range(30, 40), *range(9)]),
    "nested": lambda: (
        Subset(ConcatDataset([Subset(numbered(), torch.tensor([7, 8])), numbered()]), range(4)),
        [7, 8, 0, 1],
    ),
}


@pytest.mark.parametrize("loader", [DataLoader, js.SparseLoader])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_subsets_and_concatenations_give_their_own_rows(loader, wrapper):
    dataset, expected = WRAPPERS[wrapper]()
    seen = []
    for x, y, names in loader(dataset, batch_size=7, shuffle=True):
        assert_array_equal(dense(x), X[y.numpy()].toarray())
        assert names == [NAMES[i] for i in y]
        seen += y.tolist()
    assert sorted(seen) == sorted(expected)


def test_concatenated_datasets_must_agree():
    with pytest.raises(ValueError, match="same fields"):
        js.SparseLoader(js.SparseDataset(A) + js.SparseDataset(X))


def test_concatenated_types_are_promoted_in_every_batch():
    both = js.SparseDataset(A, np.ones(3)) + js.SparseDataset(A.astype(float), [1, 2, 3])
    assert {field.dtype for batch in js.SparseLoader(both, 2) for field in batch} == {torch.float64}


def test_a_stack_dataset_keeps_lists_of_lists_as_they_are():
    named = js.SparseDataset({"x": A, "tokens": [[1], [2, 3], []]})
    batch, other = next(iter(DataLoader(StackDataset(named, range(3)), 3)))
    assert_array_equal(dense(batch["x"]), A.toarray())
    assert batch["tokens"] == [[1], [2, 3], []]
    assert other.tolist() == [0, 1, 2]


def test_a_plain_loader_gathers_a_batch_at_once(monkeypatch):
    sizes = []
    read = Table.read

    def noting_read(table, rows, request):
        sizes.append(len(rows))
        return read(table, rows, request)

    monkeypatch.setattr(Table, "read", noting_read)
    assert len(list(DataLoader(Subset(numbered(), range(40)), 20))) == 2
    assert sizes == [20, 20]


def unchanged(samples):
    return samples


def test_a_foreign_collate_function_gets_samples():
    loader = DataLoader(numbered(), 3, collate_fn=lambda samples: [name for *_, name in samples])
    assert next(iter(loader)) == NAMES[:3]
    loader = DataLoader(numbered(), 3, collate_fn=lambda samples: samples[0][2])
    assert next(iter(loader)) == NAMES[0]
    samples = next(iter(DataLoader(numbered(), 3, collate_fn=unchanged, num_workers=1)))
    assert [name for *_, name in samples] == NAMES[:3]


def test_a_subclass_keeps_its_own_samples():
    class Doubled(js.SparseDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] * 2

    assert_array_equal(dense(next(iter(js.SparseLoader(Doubled(A), 3)))), 2 * A.toarray())


UNSORTED = sp.csr_matrix(([1.0, 2, 4], [2, 0, 2], [0, 3]), shape=(1, 3))
ROWS = {
    "matrix": lambda i: sp.csr_matrix(X)[i],
    "array": lambda i: X[i],
    "csc": lambda i: X[[i]].tocsc(),
    "torch vector": lambda i: torch.tensor(X.toarray()[i]).to_sparse(),
    "torch coo": lambda i: torch.tensor(X[[i]].toarray()).to_sparse(),
    "torch csr": lambda i: torch.tensor(X[[i]].toarray()).to_sparse_csr(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ROWS)
def test_sparse_rows_of_other_datasets_are_collated(kind, layout):
    samples = [{"x": ROWS[kind](i), "more": (i, NAMES[i], 0.5)} for i in range(9)]
    batch = pickle.loads(pickle.dumps(js.SparseCollate(layout, dtype=torch.float64)))(samples)
    assert batch["x"].layout == LAYOUTS[layout]
    assert batch["x"].dtype == torch.float64
    assert_array_equal(dense(batch["x"]), X[:9].toarray())
    numbers, names, halves = batch["more"]
    assert numbers.tolist() == [*range(9)]
    assert names == NAMES[:9]
    assert halves.tolist() == [0.5] * 9


def test_collated_rows_are_validated():
    assert dense(js.SparseCollate()([UNSORTED, A[[0]]])).tolist() == [[2, 0, 5], [1, 0, 2]]
    with pytest.raises(ValueError, match="one sparse row of 3 columns"):
        js.SparseCollate()([A[[0]], X[[0]]])
    with pytest.raises(ValueError, match=r"shape \(3, 3\)"):
        js.SparseCollate()([A])


def test_transform_runs_once_and_nested_results_move():
    Pair = collections.namedtuple("Pair", "x name")
    Box = dataclasses.make_dataclass("Box", ["y"], frozen=True)
    calls = []

    def transform(batch):
        calls.append(batch[0].device.type)
        return collections.UserDict(pair=Pair(batch[0], "n"), boxes=[Box(batch[1])])

    collate = js.SparseCollate("dense", device="meta", transform=transform)
    batch = next(iter(DataLoader(numbered(), 5, collate_fn=collate)))
    assert calls == ["cpu"]
    assert batch["pair"].x.is_meta
    assert batch["pair"].name == "n"
    assert batch["boxes"][0].y.is_meta


class Reversed(js.SparseDataset):
    def __getitems__(self, rows):
        return super().__getitems__(rows)[::-1]


class ReversedSubset(Subset):
    def __getitems__(self, rows):
        return super().__getitems__(rows)[::-1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subclass_keeps_its_own_batches(workers):
    backwards = Reversed(A, [0, 1, 2])
    for dataset in backwards, Subset(backwards, range(3)), ReversedSubset(numbered(), range(3)):
        assert next(iter(js.SparseLoader(dataset, 3, num_workers=workers)))[1].tolist() == [2, 1, 0]


@pytest.mark.parametrize("loader", [DataLoader, js.SparseLoader])
def test_a_foreign_collate_function_gets_a_list(loader):
    def collated(change):
        def collate(samples):
            assert isinstance(samples, list)
            return default_collate(change(samples) or samples)

        dataset = js.SparseDataset({"x": X, "y": np.arange(40)})
        return next(iter(loader(dataset, 3, collate_fn=collate)))["y"].tolist()

    assert collated(lambda samples: samples.sort(key=lambda s: -s["y"])) == [2, 1, 0]
    assert collated(lambda samples: samples.append(samples.pop(0))) == [1, 2, 0]
    assert collated(lambda samples: samples[0].update(y=torch.tensor(9))) == [9, 1, 2]
    assert collated(lambda samples: operator.add([], samples)[2:] + samples) == [2, 0, 1, 2]
    assert collated(lambda samples: samples + samples) == [0, 1, 2] * 2


@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [
        ([2**63 + 1, 5], torch.uint64),
        ([np.uint64(2**53 + 1), -5], torch.int64),
        ([2**63 + 1, -5], None),
        ([2**70, 5], None),
    ],
)
def test_integers_stay_exact(numbers, dtype):
    (batch,) = js.SparseDataset(numbers)[:]
    assert getattr(batch, "dtype", None) == dtype
    assert (batch.tolist() if dtype else batch) == list(map(int, numbers))


def test_a_named_field_may_be_replaced():
    dataset = js.SparseDataset({"x": A, "y": [1, 2, 3]})
    dataset.fields["y"] = torch.tensor([7, 8, 9])
    assert next(iter(js.SparseLoader(dataset, 3)))["y"].tolist() == [7, 8, 9]
