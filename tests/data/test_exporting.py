"""What a dataset knows about its fields survives joins, files and `to_anndata`."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import jitsparse as js
from tests.support import A

anndata, pd = pytest.importorskip("anndata"), pytest.importorskip("pandas")


def annotated(obs=None, var=None, genes="abc"):
    """Return the dataset of three cells that has all columns of `obs`."""
    obs, var = pd.DataFrame(obs, index=[*"xyz"]), pd.DataFrame(var, index=[*genes])
    cells = anndata.AnnData(scipy.sparse.csr_matrix(A), obs, var)
    return js.from_anndata(cells, fields=["X", "obs/*"])


@pytest.fixture(params=["as it is", "saved", "pickled"])
def kept(request, tmp_path):
    """Return a function that passes a dataset through one way of keeping it."""

    def keep(dataset):
        if request.param == "saved":
            js.save(dataset, tmp_path / "kept.npz")
            return js.load(tmp_path / "kept.npz")
        return pickle.loads(pickle.dumps(dataset)) if request.param == "pickled" else dataset

    return keep


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_numbers_that_a_member_lacks_are_missing_and_not_minus_one(kept):
    first = annotated({"cluster": [-1, 0, 5], "is_doublet": [True, False, True]})
    joined = js.concat([first, annotated()], join="outer").select([5, 0, 2])
    assert joined[:]["cluster"].tolist() == [-1, -1, 5]
    obs = kept(joined).to_anndata().obs
    assert obs["cluster"].tolist() == [pd.NA, -1, 5]
    assert obs["is_doublet"].isna().tolist() == [True, False, False]


def test_an_ordered_categorical_stays_ordered(kept):
    stages = pd.Categorical(["late", "early", "late"], ["early", "late"], ordered=True)
    dataset = annotated({"stage": stages})
    assert kept(dataset).to_anndata().obs["stage"].array.equals(stages)


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_a_join_is_ordered_only_if_its_members_agree():
    def with_stages(*stages):
        return annotated({"stage": pd.Categorical([stages[0]] * 3, stages, ordered=True)})

    first = with_stages("early", "late")
    assert js.concat([first, first]).to_anndata().obs["stage"].cat.ordered
    assert not js.concat([first, with_stages("mid")]).to_anndata().obs["stage"].cat.ordered


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_gaps_and_mixed_categories_can_be_written(tmp_path):
    gaps = {"is_variable": pd.array([True, None, False]), "note": ["p", None, "q"]}
    numbered = annotated({"batch": pd.Categorical([1, 2, 1])}, gaps)
    joined = js.concat([numbered, annotated({"batch": ["1", "s", "s"]})])
    joined.to_anndata().write_h5ad(tmp_path / "joined.h5ad")
    cells = anndata.read_h5ad(tmp_path / "joined.h5ad")
    assert cells.obs["batch"].tolist() == ["1 (int)", "2", "1 (int)", "1", "s", "s"]
    assert cells.var["is_variable"].tolist() == [True, pd.NA, False]


@pytest.mark.parametrize(
    "column", [pd.date_range("2020-01-01", periods=3).to_numpy(), pd.cut([1, 2, 3], 2)]
)
def test_a_column_that_cannot_be_saved_is_named(column, tmp_path):
    with pytest.raises(TypeError, match="categories of field 'when'"):
        js.save(annotated({"when": column}), tmp_path / "a.npz")


def test_a_series_with_the_names_in_another_order_is_refused():
    dataset = annotated()
    by_cell, by_gene = (pd.Series([True, False, True], [*names]) for names in ("zyx", "cba"))
    for use in (
        lambda: dataset.select(by_cell),
        lambda: dataset[by_cell],
        lambda: dataset.select(columns=by_gene),
        lambda: js.SparseLoader(dataset, weights=by_cell),
        lambda: js.SparseLoader(dataset, groups=by_cell),
    ):
        with pytest.raises(ValueError, match=r"index of \w+ differs from (row|column)_names"):
            use()
    assert dataset.select(by_cell.set_axis([*"pqr"])).row_names == ["x", "z"]
    assert dataset.select(columns=pd.Series([*"cba"], [*"cba"])).column_names == [*"cba"]


def test_an_outer_join_of_members_that_share_no_column_is_warned_of():
    with pytest.warns(UserWarning, match="dataset 1 shares no column with dataset 0"):
        js.concat([annotated(), annotated(genes="ABC")], join="outer")


def test_a_replaced_field_keeps_its_categories_only_if_they_fit():
    dataset = annotated({"y": ["a", "b", "a"]})
    assert dataset.with_fields(y=[1, -1, 0]).categories == {"y": ["a", "b"]}
    assert dataset.with_fields(y=[5, 6, 0]).categories == {}


def test_classes_are_refused_where_they_fit_no_one_field():
    dataset = js.SparseDataset({"X": A, "type": [0, 1, 0], "age": [1, 0, 1]})
    with pytest.raises(ValueError, match=r"assign categories\[key\]"):
        dataset.classes = ["B", "T"]
    assert dataset.categories == {}


@pytest.mark.filterwarnings("error")
def test_a_write_into_a_lazy_matrixs_arrays_raises(tmp_path):
    js.save(js.SparseDataset(A), tmp_path / "a.npz", packed=True)
    matrix = js.load(tmp_path / "a.npz").fields[0]
    for write in (
        lambda: matrix.values.mul_(2),
        lambda: matrix.values[:2].mul_(2),
        lambda: matrix.values.detach().split(1)[0].zero_(),
        lambda: matrix.values.data.zero_(),
        lambda: matrix.values.numpy().fill(0),
        lambda: matrix.indptr.zero_(),
        lambda: torch.neg(torch.ones(3), out=matrix.values),
        lambda: torch.nn.functional.dropout(matrix, 1.0, inplace=True),
        torch.inference_mode()(lambda: matrix.values.mul_(2)),
    ):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert matrix.values.clone().mul_(2).tolist() == [2, 4, 6]
    assert type(matrix.values * 2) is torch.Tensor
    assert matrix.with_values(matrix.values).values.neg_().tolist() == [-1, -2, -3]


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_wide_unsigned_integers_pickle(dtype):
    dataset = js.SparseDataset(A.astype(dtype), np.array([7, 8, 9], dtype))
    pairs = js.CombinationsDataset(np.array([7, 8], dtype))
    dataset, matrix, pairs = pickle.loads(pickle.dumps([dataset, dataset.fields[0], pairs]))
    assert matrix.values.numpy().dtype == dataset.fields[1].numpy().dtype == dtype
    assert matrix.values.tolist() == [1, 2, 3]
    assert dataset.fields[1].tolist() == [7, 8, 9]
    assert pairs[0].tolist() == [7, 8]


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_column_data_that_mixes_numbers_and_strings_can_be_written(tmp_path):
    first, second = js.SparseDataset(A[:, :2]), js.SparseDataset(A[:, :2])
    first.column_names, first.column_data = ["a", "b"], {"chromosome": [1, 2]}
    second.column_names, second.column_data = ["b", "c"], {"chromosome": ["2", "X"]}
    js.concat([first, second], join="outer").to_anndata().write_h5ad(tmp_path / "joined.h5ad")
    var = anndata.read_h5ad(tmp_path / "joined.h5ad").var
    assert var["chromosome"].tolist() == ["1", "2", "X"]
