"""Names survive every operation on a dataset, and what cannot be lined up is never silent."""

import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

import jitsparse as js
from jitsparse._data.field import Field
from tests.support import dense, random_csr, run_code

pytestmark = pytest.mark.filterwarnings("error::UserWarning:jitsparse")


def named(row, columns, kind=None, twice=False):
    matrix = js.as_csr(np.array([row], np.float32))
    dataset = js.SparseDataset(matrix, [0]) if kind else js.SparseDataset(matrix)
    dataset.column_names = list(columns)
    dataset.classes = kind and [kind]
    return dataset.with_fields(dataset.select(fields=0)) if twice else dataset


@pytest.fixture
def a():
    return named([1, 2], "pq", "T")


@pytest.fixture
def b():
    return named([2, 1], "qp", "B")


def shown(dataset, field=0):
    return dense(dataset[:][field]).tolist()


def test_a_second_matrix_is_lined_up_too():
    a, b = named([1, 2], "pq", twice=True), named([2, 1], "qp", twice=True)
    assert shown(js.concat([a, b])) == shown(js.concat([a, b]), 1) == [[1, 2]] * 2
    assert shown(b.select(columns=["p"]), 1) == shown(b.reindex(["p"]), 1) == [[1]]


def test_a_second_matrix_without_names_is_not_left_under_the_wrong_ones(a, b):
    a = a.with_fields(a.fields[0])
    b = b.with_fields(b.fields[0])
    for call in lambda: js.concat([a, b]), lambda: a.select(columns=[1, 0]):
        with pytest.raises(ValueError, match=r"field 2 .* no column names"):
            call()


def test_a_dataset_without_names_is_not_joined_to_one_with_names(a, b):
    b.column_names = None
    for join in js.concat, lambda datasets: ConcatDataset(datasets)[0]:
        with pytest.raises(ValueError, match="no column names"):
            join([a, b])


def test_numbered_labels_are_not_joined_to_named_ones(a, b):
    b.categories = {}
    for join in js.concat, lambda datasets: next(iter(DataLoader(ConcatDataset(datasets)))):
        with pytest.raises(ValueError, match="numeric labels"):
            join([a, b])


def test_a_concat_dataset_follows_a_change_of_names_between_passes(a, b):
    loader = DataLoader(a + b, 2)
    assert [y.tolist() for _ in range(2) for _, y in loader] == [[0, 1]] * 2
    b.categories = a.categories
    assert [y.tolist() for _, y in loader] == [[0, 0]]


def test_every_copy_of_a_datasets_mappings_holds_their_values():
    dataset = js.SparseDataset({"X": js.as_csr([[1, 2]]), "type": [0]})
    dataset.categories["type"] = ["T"]
    dataset.column_data.update(length=[5, 6])
    assert dict(dataset.categories) == {**dataset.categories} == {"type": ["T"]}
    assert dict(dataset.column_data)["length"].tolist() == [5, 6]
    assert {**dataset.fields}["type"].tolist() == [0]
    assert dataset.column_data.pop("length").tolist() == [5, 6]
    assert dataset.column_data == {}


def test_a_lazy_matrix_has_one_source_of_truth(a, tmp_path):
    js.save(a, tmp_path / "a.npz", compact=True)
    compact = js.load(tmp_path / "a.npz")
    view = a.select([0])
    A, B = compact.fields[0], view.fields[0]
    B.to_dense()
    a.fields[0].values.mul_(100)
    for matrix, dataset in (A, compact), (B, view):
        assert matrix.to_dense().tolist() == [matrix.sum(0).tolist()] == shown(dataset)


class Doubled(js.SparseDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return 2 * x, y


def test_a_view_never_drops_a_subclasses_samples(a):
    doubled = Doubled(a)
    for call in doubled.select, doubled.reindex, doubled.with_fields, lambda: js.concat([doubled]):
        with pytest.raises(TypeError, match="Doubled makes its own samples"):
            call()


@pytest.mark.parametrize("loader", [DataLoader, js.SparseLoader])
def test_a_concat_dataset_is_lined_up_without_batching_too(loader, a, b):
    samples = list(loader(a + b, batch_size=None))
    assert [(dense(x).tolist(), int(y)) for x, y in samples] == [([1, 2], 0), ([1, 2], 1)]
    with pytest.raises(ValueError, match="cannot be lined up"):
        list(loader(Doubled(a) + Doubled(b), batch_size=None))


def test_an_ignored_label_stays(a, b):
    b.fields[1][0] = -100
    assert js.concat([a, b]).fields[1].tolist() == [0, -100]
    assert b.reindex(categories={1: ["T", "B"]}).fields[1].tolist() == [-100]


def test_changes_to_names_take_effect_and_leave_the_parent_alone(b):
    b.categories[1], b.column_data["length"] = ["NK"], [7, 9]
    view = b.select()
    view.column_names.sort()
    view.classes.clear()
    view.column_data["length"].fill(0)
    assert b.column_names == ["q", "p"]
    assert b.classes == ["NK"]
    assert b.column_data["length"].tolist() == [7, 9]
    with pytest.raises(ValueError, match="each of 2 columns"):
        b.column_data["short"] = [1]
    assert list(b.column_data) == ["length"]


def test_a_write_through_numpy_reaches_copies(a, tmp_path):
    js.save(a, tmp_path / "a.npz")
    mapped = js.load(tmp_path / "a.npz")
    mapped.fields[1].numpy()[:] = 7
    for clone in copy.deepcopy(mapped), pickle.loads(pickle.dumps(mapped)):
        assert clone[0][1] == 7


def test_importing_patches_nothing_in_torch():
    assert not hasattr(ConcatDataset, "__getitems__")
    code = """
        from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
        layer = js.SparseLinear(2, 2)
        before = len(hooks)
        layer.load_state_dict(layer.state_dict())
        print(before, len(hooks))
    """
    assert run_code(code).split() == ["0", "0"]


def test_a_pass_goes_on_after_a_transform_raises():
    def transform(batch):
        row = int(batch[0])
        if row == 1:
            raise ZeroDivisionError
        return row

    batches = iter(js.SparseLoader(js.SparseDataset(np.arange(6)), transform=transform))
    assert next(batches) == 0
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [2, 3, 4, 5]


def test_joining_one_at_a_time_does_not_nest(a, tmp_path):
    a.row_names = ["cell"]
    joined = a
    for _ in range(2000):
        joined = js.concat([joined, a])
    js.save(pickle.loads(pickle.dumps(joined)), tmp_path / "all.npz")
    assert js.load(tmp_path / "all.npz").row_names == ["cell"] * 2001


def test_a_views_matrix_is_like_any_other():
    X = random_csr(0, 2000)
    view = js.SparseDataset(X).select([3, 1])
    file = io.BytesIO()
    A = view.fields[0]
    expected = X[[3, 1]].toarray()
    torch.save(A, file)
    file.seek(0)
    assert torch.load(file).to_dense().tolist() == expected.tolist()
    assert len(pickle.dumps(view)) < 5000
    compiled = torch.compile(lambda A: A.sum(1), fullgraph=True, backend="eager")
    assert compiled(A).tolist() == expected.sum(1).tolist()
    with torch.inference_mode():
        A @ torch.ones(60)
    w = torch.ones(60, requires_grad=True)
    (A @ (w)).sum().backward()
    assert w.grad.tolist() == expected.sum(0).tolist()


def test_repr_reads_no_rows_and_one_column_can_be_selected(a, monkeypatch):
    assert shown(a.select(columns=1)) == shown(a.select(columns="q")) == [[2]]
    matrix = a.select().fields[0]
    monkeypatch.delattr(Field, "batches")
    assert "shape=(1, 2)" in repr(matrix)


def test_more_fields_keep_all_names(a, b):
    a.row_names, b.row_names = ["x"], ["y"]
    both = js.concat([a.with_fields([0.5], ["u"]), b.with_fields([1.5], ["v"])], source="file")
    assert shown(both) == [[1, 2]] * 2
    assert both[:][3] == ["u", "v"]
    assert both.row_names == ["x", "y"]
    assert both.categories == {1: [*"TB"], "file": [0, 1]}
    assert both.classes == [*"TB"]
    assert both.select(fields=["file", 1]).categories == {"file": [0, 1], 1: [*"TB"]}
    with pytest.raises(ValueError, match="row 0 is 'x' in one dataset and 'y'"):
        a.with_fields(b)
    with pytest.raises(TypeError, match="by position"):
        a.with_fields(total=[3])
    with pytest.raises(ValueError, match="same length"):
        a.with_fields([1, 2])
    with pytest.raises(ValueError, match="no field 'y'"):
        a.select(fields=["y"])


def keyed(dataset, **more):
    return js.SparseDataset({"X": dataset.select(fields=0), "y": dataset.select(fields=1)} | more)


def test_a_replaced_field_keeps_its_names(a):
    old = keyed(a)
    new = old.with_fields(X=old.fields["X"] * 2, y=[-1])
    assert shown(new, "X") == [[2, 4]]
    assert new.column_names == [*"pq"]
    assert new.classes == ["T"]
    assert shown(old, "X") == [[1, 2]]
    with pytest.raises(TypeError, match="need keys"):
        old.with_fields([1])
    with pytest.raises(TypeError, match="key of its own"):
        old.with_fields(more=a)


def test_an_outer_join_fills_in_fields(a):
    more = {"n": [3], "f": [0.5], "flag": [True], "text": ["u"], "pca": np.ones((1, 2))}
    full = keyed(a, layer=a.select(fields=0), **more)
    bare = js.SparseDataset({"X": named([5], "r")})
    with pytest.warns(UserWarning, match="shares no column"):
        both = js.concat([bare, full], join="outer")
    batch = both[:]
    assert shown(both, "X")[0] == [0, 0, 5]
    assert shown(both, "layer") == [[0, 0, 0], [1, 2, 0]]
    assert batch["y"].tolist() == [-1, 0]
    assert batch["n"].tolist() == [-1, 3]
    assert batch["text"] == [None, "u"]
    assert all(batch[key][0].isnan().all() and batch[key][1].all() for key in ("f", "flag", "pca"))
    with pytest.warns(UserWarning, match="drops the fields"):
        assert list(js.concat([keyed(a), full], join="inner").fields) == ["X", "y"]
    with pytest.raises(ValueError, match="same fields"):
        js.concat([keyed(a), full])


def test_reindex_counts_what_it_cannot_find(b):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        view = b.reindex([*"rps"], categories={1: ["T"], "absent": []})
    assert shown(view) == [[0, 1, 0]]
    assert view.fields[1].tolist() == [-1]
    assert view.classes == ["T"]
    first, second = (str(warning.message) for warning in caught)
    assert "lacks 2 of the 3 columns" in first
    assert "1 of the 1 categories" in second
    with pytest.raises(ValueError, match="no field 'type'"):
        b.reindex(categories={"type": ["T"]})
    b.column_names = None
    with pytest.raises(ValueError, match="no names"):
        b.reindex(["p"])


def test_a_join_takes_each_columns_first_value(a):
    c = named([8, 9], "qr", "B")
    a.column_data, c.column_data = {"symbol": ["P", None], "n": [1, 2]}, {"symbol": ["Q", "R"]}
    data = js.concat([a, c], join="outer").column_data
    assert data["symbol"].tolist() == [*"PQR"]
    np.testing.assert_array_equal(data["n"], [1, 2, np.nan])


def test_measured_follows_its_source(a, b, tmp_path):
    first = js.concat({"a": a, "c": named([8, 9], "qr", "B")}, join="outer", source="file")
    js.save(first, tmp_path / "first.npz")
    second = js.concat({"d": named([7], "s", "T")}, source="file")
    with pytest.warns(UserWarning, match="shares no column"):
        both = js.concat([js.load(tmp_path / "first.npz"), second], join="outer")
    assert both.categories["file"] == [*"acd"]
    assert both.fields[2].tolist() == [0, 1, 2]
    assert both.column_data["measured"].T.tolist() == [[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]]
    view = both.reindex([*"sp"], categories={"file": [*"dca"], 1: [*"TB"]})
    assert view.column_data["measured"].tolist() == [[1, 0, 0], [0, 0, 1]]
    with pytest.raises(ValueError, match="field 'y' already"):
        js.concat([keyed(a)], source="y")


def test_the_fields_of_a_view_are_a_dict_however_they_are_copied():
    fields = js.SparseDataset({"text": ["a", "b"], "more": ["c", "d"]}).select([1]).fields
    expected = {"text": ["b"], "more": ["d"]}
    assert isinstance(fields, dict)
    assert not fields != expected  # noqa: SIM202
    for copied in fields, dict(fields), {**fields}, {} | fields, fields | {}, fields.copy():
        assert copied == expected == copied
