"""Pickles are a file format: they name nothing private but the one restoring function."""

import inspect
import io
import pickle

import numpy as np
import pytest
import torch

import jitsparse as js
from jitsparse._pickling import VERSION, restore
from jitsparse._pickling.old_names import OLD_NAMES
from tests.support import ROOT, A


class NameRecorder(pickle.Unpickler):
    """Notes each name of jitsparse that a pickle asks for."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.names = set()

    def find_class(self, module, name):
        if module.startswith("jitsparse"):
            self.names.add(f"{module}.{name}")
        return super().find_class(module, name)


def one_of_everything(folder):
    """Return each kind of object that users hold, by a name."""
    dataset = js.SparseDataset({"X": A, "type": [1, 0, 1], "text": ["u", "v", "w"]})
    dataset.row_names, dataset.column_names = ["a", "b", "c"], ["p", "q", "r"]
    js.save(dataset, folder / "plain.npz")
    js.save(dataset, folder / "packed.npz", packed=True)
    plain, packed = js.load(folder / "plain.npz"), js.load(folder / "packed.npz")
    layer = js.SparseLinear(3, 2)
    return {
        "matrix": js.as_csr(A),
        "mapped matrix": plain.fields["X"],
        "lazy matrix": packed.fields["X"],
        "row names": packed.row_names,
        "joined view": js.concat([dataset, packed], source="file").select([4, 0], ["r", "p"]),
        "dict sample": dataset[0],
        "tuple sample": js.SparseDataset(A)[0],
        "loader": js.SparseLoader(plain, 2, shuffle=True, seed=0),
        "grouped loader": js.SparseLoader(packed, 2, groups=[0, 1, 0]),
        "unbatched loader": js.SparseLoader(dataset, None),
        "combinations": js.CombinationsDataset(np.arange(4)),
        "layers": [layer, js.SparseEmbeddingBag(3, 2)],
        "optimizer": js.SparseAdam(layer.parameters()),
        "functions": [js.select_rows, js.losses.cross_entropy],
    }


def test_a_pickle_names_only_restore_and_what_is_public(tmp_path):
    objects = one_of_everything(tmp_path)
    del objects["functions"]  # pickle names a function by the module that defines it
    recorder = NameRecorder(pickle.dumps(objects))
    recorder.load()
    private = {name for name in recorder.names if "._" in name}
    assert private == {"jitsparse._pickling.restore"}


def test_a_pickle_of_a_later_release_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="upgrade jitsparse"):
        restore(VERSION + 1, "matrix", {})
    with pytest.raises(ValueError, match="upgrade jitsparse"):
        restore(VERSION, "something new", {})


def test_an_untrusted_checkpoint_may_hold_a_matrix_but_nothing_else_of_ours(tmp_path):
    torch.save(js.as_csr(A), tmp_path / "matrix.pt")
    loaded = torch.load(tmp_path / "matrix.pt", weights_only=True)
    assert loaded.to_dense().tolist() == A.toarray().tolist()

    torch.save(js.SparseDataset(A)[0], tmp_path / "sample.pt")
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "sample.pt", weights_only=True)
    torch.save(js.SparseDataset(A), tmp_path / "dataset.pt")
    with pytest.raises(ValueError, match="weights_only=False"):
        torch.load(tmp_path / "dataset.pt", weights_only=True)


@pytest.mark.parametrize(
    ("module", "name"),
    [("_csr.selection", "select_rows"), ("_csr.ranking", "topk"), ("_nn.adam", "SparseAdam")],
)
def test_a_function_or_class_that_has_moved_is_found_under_its_old_name(module, name):
    reference = f"cjitsparse.{module}\n{name}\n.".encode()
    assert pickle.loads(reference) is getattr(js, name)


def test_a_stored_pickle_of_version_2_opens():
    objects = pickle.loads((ROOT / "tests" / "stored" / "pickle2.pkl").read_bytes())
    assert objects["matrix"].to_dense().tolist() == A.toarray().tolist()
    assert objects["computed"].to_dense().tolist() == (2 * A).toarray().tolist()
    view = objects["joined view"]
    assert (view.row_names, view.column_names) == (["c", "a"], ["r", "p"])
    assert view.fields["X"].to_dense().tolist() == [[0, 0], [2, 1]]
    assert view.fields["file"].tolist() == [1, 0]
    assert [batch["text"] for batch in objects["half-read loader"]] == [["w"]]


@pytest.mark.parametrize("name", sorted(set(js.__all__) - {"losses"}))
def test_a_public_name_shows_its_source_and_stays_where_pickles_look_for_it(name):
    item = getattr(js, name)
    assert name in inspect.getsource(item)
    module = item.__module__.removeprefix("jitsparse.")
    assert OLD_NAMES[module][name] is item


def test_a_loader_pickles_as_its_arguments_and_its_state():
    loader = js.SparseLoader(js.SparseDataset(np.arange(9)), 2, shuffle=True, seed=3)
    next(iter(loader))
    stored = pickle.dumps(loader)
    for private_name in b"_progress", b"_own_sampler", b"_loader.order":
        assert private_name not in stored
    assert pickle.loads(stored).state_dict() == loader.state_dict()
