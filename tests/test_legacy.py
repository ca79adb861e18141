"""What earlier releases stored. The files in `stored` were written by those releases."""

import inspect
import operator
import os
import pickle
import shutil

import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader, default_collate

import jitsparse as js
from tests.support import ROOT, A, dense, run

STORED = ROOT / "tests" / "stored"


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in parameters]


@pytest.mark.parametrize("signature", (STORED / "signatures.txt").read_text().splitlines())
def test_released_parameters_keep_their_names_places_and_defaults(signature):
    name, _, _ = signature.partition("(")
    function = operator.attrgetter(name)(js)
    assert f"{name}{inspect.Signature(parameters_of(function))}" == signature


def test_what_release_0_1_pickled_still_opens():
    stored = torch.load(STORED / "objects1.pt", weights_only=False)
    assert_array_equal(stored["matrix"].to_scipy().toarray(), A.toarray())
    x, y, names = next(iter(DataLoader(stored["dataset"], 3, collate_fn=stored["collate"])))
    assert x.tolist() == A.toarray().tolist()
    assert x.dtype == torch.float64
    assert y.tolist() == [4, 5, 6]
    assert names == ["a", "b", "c"]


def load_objects(name, mapped_files, state, folder):
    """Return a release's objects. Mapped ones name their files, and older ones their times too."""
    if os.name != "posix":
        pytest.skip("the pickles hold POSIX paths")
    for file in mapped_files:
        os.utime(shutil.copy(STORED / file, folder), ns=(0, 0))
    objects = torch.load(STORED / name, weights_only=False)
    return objects if state == "as stored" else pickle.loads(pickle.dumps(objects))


@pytest.fixture(params=["as stored", "pickled again"])
def stored(request, tmp_path, monkeypatch):
    """Return the objects of release 0.2."""
    monkeypatch.chdir(tmp_path)
    return load_objects("objects2.pt", ["mapped2.npz", "version2.npz"], request.param, tmp_path)


@pytest.fixture(params=["as stored", "pickled again"])
def release_3(request, tmp_path, monkeypatch):
    """Return the objects of release 0.3."""
    monkeypatch.chdir(tmp_path)
    return load_objects("objects3.pt", ["mapped3.npz"], request.param, tmp_path)


@pytest.mark.parametrize(
    ("name", "rows", "columns"),
    [
        ("named", "a0 a1 a2", "pqr"),
        ("mapped", "a0 a1 a2", "pqr"),
        ("compact", "a-0 a-1 a-2", "abé"),
    ],
)
def test_datasets_of_release_0_2_open_with_their_names(name, rows, columns, stored):
    dataset = stored[name]
    x, types, depths = dataset[:]
    assert dense(x).tolist() == A.toarray().tolist()
    assert x.dtype == torch.float32
    assert types.tolist() == [1, 0, 1]
    assert depths.tolist() == [1.5, 2, 3]
    assert dataset.row_names == rows.split()
    assert dataset.column_names == [*columns]
    assert dataset.categories == {"type": ["B", "T"]}


def test_a_joined_view_of_release_0_2_opens(stored):
    view = stored["joined"]
    counts = [[0, 2, 1], [0, 1, 2], [3, 0, 0], [0, 0, 0]]
    x, types, depths = view[:]
    assert dense(x).tolist() == stored["joined_matrix"].to_dense().tolist() == counts
    assert types.tolist() == [2, 1, 1, 1]
    assert depths.tolist() == [1.5, 1.5, 3, 3]
    assert view.row_names == stored["joined_names"] == ["b0", "a0", "b2", "a2"]
    assert view.column_names == [*"spr"]
    assert view.categories == {"type": [*"BTN"]}


def test_keyed_datasets_and_samples_of_release_0_2_open(stored):
    batch = stored["keyed_view"][:]
    assert batch["y"].tolist() == [-1, 0]
    assert batch["text"] == ["w", "u"]
    assert stored["keyed"].categories == stored["keyed_view"].categories == {"y": ["T", "B"]}
    assert stored["unplaced"].classes == ["no", "yes"]
    assert stored["unplaced"].categories == {}
    assert default_collate([stored["sample"]] * 2)["text"] == ["u", "u"]
    assert stored["collate"]([stored["tuple_sample"]])[0].tolist() == [[1, 0, 2]]
    assert stored["pairs"][:].tolist() == [[0, 1], [0, 2], [1, 2]]


def test_a_loader_of_release_0_2_goes_on_with_its_second_epoch(stored):
    assert [depth.item() for *_, depth in stored["loader"]] == [3, 1.5, 2]


def test_layers_of_release_0_2_go_on_training(stored):
    def step(bag, optimizer):
        optimizer.zero_grad()
        bag(stored["matrix"]).square().sum().backward()
        optimizer.step()

    torch.manual_seed(0)
    bag = js.SparseEmbeddingBag(3, 2)
    linear = js.SparseLinear(3, 2)
    unbroken, resumed = (js.SparseAdam(layer.parameters(), 0.1) for layer in (bag, stored["bag"]))
    resumed.load_state_dict(stored["optimizer"])
    step(bag, unbroken)
    step(bag, unbroken)
    step(stored["bag"], resumed)
    torch.testing.assert_close(stored["bag"].weight, bag.weight)
    torch.testing.assert_close(stored["linear"](stored["matrix"]), linear(stored["matrix"]))


@pytest.mark.parametrize("name", ["matrix", "lazy_mapped"])
def test_matrices_of_release_0_3_open(name, release_3):
    assert_array_equal(release_3[name].to_dense(), A.toarray())


def test_a_packed_dataset_of_release_0_3_opens(release_3):
    dataset = release_3["packed"]
    batch = dataset[:]
    assert_array_equal(dense(batch["X"]), A.toarray())
    assert batch["type"].tolist() == [1, 0, 1]
    assert dataset.row_names == ["a0", "a1", "a2"]
    assert dataset.column_names == ["p", "q", "r"]
    assert dataset.column_data["length"].tolist() == [10, 20, 30]


def test_a_joined_view_of_release_0_3_opens(release_3):
    view = release_3["joined"]
    counts = [[1, 2, 0], [0, 1, 2], [0, 0, 3], [0, 0, 0]]
    batch = view[:]
    assert dense(batch["X"]).tolist() == release_3["lazy"].to_dense().tolist() == counts
    assert batch["sample"].tolist() == [1, 0, 1, 0]
    assert view.row_names == release_3["joined_names"] == ["b0", "a0", "b2", "a2"]
    assert view.categories == {"type": ["B", "T", "N"], "sample": ["first", "second"]}
    assert view.column_data["length"].tolist() == [40, 10, 30]
    assert view.column_data["measured"].tolist() == [[False, True], [True, True], [True, True]]


def test_a_grouped_loader_of_release_0_3_goes_on_with_its_second_epoch(release_3):
    batches = [rows.tolist() for _, rows in release_3["loader"]]
    assert batches == [[4, 1], [7], [0, 3], [5, 8], [6], [2]]


def test_combinations_and_samples_of_release_0_3_open(release_3):
    triples = [[10, 20, 30], [10, 20, 40], [10, 30, 40], [20, 30, 40]]
    assert release_3["triples"][:].tolist() == triples
    assert release_3["collate"]([release_3["sample"]])["X"].tolist() == [[1, 0, 2]]


def test_layers_of_release_0_3_go_on_training(release_3):
    matrix = release_3["matrix"]

    def step(bag, optimizer):
        optimizer.zero_grad()
        bag(matrix).square().sum().backward()
        optimizer.step()

    torch.manual_seed(0)
    bag = js.SparseEmbeddingBag(3, 2, mode="mean")
    linear = js.SparseLinear(3, 2)
    optimizer = js.SparseAdam(bag.parameters(), 0.1, weight_decay=0.5)
    step(bag, optimizer)
    step(bag, optimizer)
    step(release_3["bag"], release_3["optimizer"])
    torch.testing.assert_close(release_3["bag"].weight, bag.weight)
    torch.testing.assert_close(release_3["linear"](matrix), linear(matrix))


def test_an_old_pickle_may_be_the_first_to_import_jitsparse():
    code = "import pickle; print(pickle.loads(b'cjitsparse._data.fields.dense\\nDenseField\\n.'))"
    assert "dense_field" in run("-c", code)


@pytest.fixture(params=["as stored", "pickled again"])
def release_4(request, tmp_path, monkeypatch):
    """Return the objects of release 0.4."""
    monkeypatch.chdir(tmp_path)
    return load_objects("objects4.pt", ["mapped4.npz", "packed4.npz"], request.param, tmp_path)


def check_mapped_objects(objects):
    for name, factor in ("matrix", 1), ("lazy", 1), ("computed", 2):
        assert_array_equal(objects[name].to_dense(), factor * A.toarray())
    for dataset in objects["plain"], objects["packed"]:
        assert_array_equal(dense(dataset[:]["X"]), A.toarray())
        assert dataset.fields["type"].tolist() == [1, 0, 1]
        assert dataset.row_names == ["a0", "a1", "a2"]


def check_next_passes(objects):
    for name, loader in objects["loaders"].items():
        assert [batch[1].tolist() for batch in loader] == objects["next passes"][name], name


def test_mapped_matrices_and_datasets_of_release_0_4_open(release_4):
    check_mapped_objects(release_4)


def test_loaders_of_release_0_4_go_on_as_they_would_have(release_4):
    check_next_passes(release_4)


def test_an_optimizer_of_release_0_4_keeps_adding_a_groups_decay_to_its_gradients(release_4):
    ours, theirs = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))
    optimizers = js.SparseAdam([ours]), torch.optim.Adam([theirs], 0.1, weight_decay=0.5)
    optimizers[0].load_state_dict(release_4["optimizer"])
    for parameter, optimizer in zip((ours, theirs), optimizers, strict=True):
        parameter.grad = torch.tensor([1.0, -0.1])
        optimizer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.fixture(params=["as stored", "pickled again"])
def release_5(request, tmp_path, monkeypatch):
    """Return the objects of release 0.5."""
    monkeypatch.chdir(tmp_path)
    return load_objects("objects5.pt", ["mapped5.npz", "packed5.npz"], request.param, tmp_path)


def test_mapped_matrices_and_datasets_of_release_0_5_open(release_5):
    check_mapped_objects(release_5)


def test_a_joined_view_of_release_0_5_opens(release_5):
    view = release_5["joined"]
    assert_array_equal(dense(view[:]["X"]), A.toarray()[[2, 0]][:, [2, 0]])
    assert view.row_names == ["a2", "a0"]
    assert view.column_names == ["r", "p"]
    assert view.categories == {"type": ["B", "T"]}


def test_loaders_of_release_0_5_go_on_as_they_would_have(release_5):
    check_next_passes(release_5)
