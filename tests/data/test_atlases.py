"""Living with an atlas: looking at it, handing it to AnnData, growing it, and annotating it."""

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_array_equal

import jitsparse as js
from jitsparse._cli import main
from jitsparse._csr import sources
from jitsparse._data import exporting
from jitsparse._data.readers import SparseReader
from jitsparse._io import hdf5
from tests.support import A, random_csr

anndata = pytest.importorskip("anndata")
pd = pytest.importorskip("pandas")

X = random_csr(0, 40, 6)


def write_sample(folder, name, genes="abcdef", counts=X):
    cells = [f"{name}{row}" for row in range(counts.shape[0])]
    obs = pd.DataFrame({"type": pd.Categorical(np.resize([*"TBNMD"], len(cells)))}, cells)
    matrix = scipy.sparse.csr_matrix(counts[:, : len(genes)])
    sample = anndata.AnnData(
        matrix, obs, pd.DataFrame(index=[*genes]), layers={"twice": 2 * matrix}
    )
    sample.write_h5ad(folder / f"{name}.h5ad", compression="gzip")
    return folder / f"{name}.h5ad"


@pytest.fixture
def atlas(tmp_path):
    fields = ["X", "layers/twice", "obs/type"]
    js.convert(write_sample(tmp_path, "p"), tmp_path / "atlas.npz", fields=fields, packed=True)
    return js.load(tmp_path / "atlas.npz")


@pytest.fixture
def no_reading(monkeypatch):
    """Return a function after whose call reading any row of a matrix fails."""
    batches = SparseReader.batches

    def batches_of_no_rows(self, rows, *arguments, **options):
        assert len(rows) == 0
        return batches(self, rows, *arguments, **options)

    def forbid():
        monkeypatch.setattr(SparseReader, "batches", batches_of_no_rows)
        monkeypatch.delattr(hdf5, "read_range")

    return forbid


def test_a_dataset_prints_its_size_storage_and_fields_without_reading(atlas, no_reading):
    no_reading()
    assert repr(atlas).splitlines() == [
        "SparseDataset: 40 rows, 6 columns",
        f"  X      sparse float32, 6 columns, {X.nnz} entries, packed in atlas.npz",
        f"  twice  sparse float32, 6 columns, {X.nnz} entries, packed in atlas.npz",
        "  type   int64, 5 categories: 'B', 'D', 'M', 'N', ...",
    ]
    assert f"1 column, at most {X[:9].nnz} entries" in repr(atlas.select(slice(9), "a"))


def test_every_kind_of_field_and_storage_is_described(tmp_path):
    dataset = js.SparseDataset(A, np.ones((3, 2, 5)), ["u", "v", "w"])
    assert repr(dataset).splitlines()[1:] == [
        "  0  sparse float32, 3 columns, 3 entries, in memory",
        "  1  float64, 2 x 5 a row",
        "  2  list",
    ]
    js.save(dataset, tmp_path / "plain.npz")
    js.save(dataset, tmp_path / "small.npz", compact=True)
    both = js.concat([js.load(tmp_path / "plain.npz"), js.load(tmp_path / "small.npz")])
    assert "mapped from plain.npz, compact in small.npz" in repr(both)


@pytest.mark.parametrize("name", ["atlas.npz", "p.h5ad"])
def test_info_describes_a_file_without_reading_its_matrices(
    name, atlas, no_reading, tmp_path, capsys
):
    no_reading()
    assert main(["info", str(tmp_path / name)]) == 0
    printed = capsys.readouterr().out
    assert f"{name}: 40 rows, 6 columns" in printed
    assert printed.count(f"sparse float32, 6 columns, {X.nnz} entries") == 2
    assert "5 categories: 'B', 'D'" in printed


def test_info_reads_text_and_names_a_missing_file(tmp_path, capsys):
    pytest.importorskip("sklearn")
    (tmp_path / "a.svm").write_text("1 0:1 2:5\n0 1:1\n")
    assert main(["info", str(tmp_path / "a.svm")]) == 0
    assert "2 rows, 3 columns\n  0  sparse float64, 3 columns, 3 entries" in capsys.readouterr().out
    assert main(["info", str(tmp_path / "nothing")]) == 1
    assert "nothing" in capsys.readouterr().err


@pytest.mark.parametrize("rows", [slice(None), [7, 7, 1], []])
def test_a_lazy_anndata_has_blocks_of_the_same_rows(rows, atlas, monkeypatch):
    pytest.importorskip("dask.array")
    monkeypatch.setattr(exporting, "DASK_BLOCK_BYTES", 100)
    adata = atlas.select(rows, ["c", "a"]).to_anndata(lazy=True)
    expected = X[rows][:, [2, 0]].toarray()
    assert type(adata.X.compute()) is scipy.sparse.csr_matrix
    assert_array_equal(adata.X.compute().toarray(), expected, strict=True)
    assert_array_equal(adata.layers["twice"].compute().toarray(), 2 * expected)
    assert list(adata.var_names) == ["c", "a"]


@pytest.mark.filterwarnings("error")
def test_only_an_anndata_that_is_not_lazy_reads_and_warns(atlas, no_reading, monkeypatch):
    pytest.importorskip("dask.array")
    monkeypatch.setattr(sources, "LARGE", 100)
    with pytest.warns(UserWarning, match="reads all of a lazy matrix.*lazy=True"):
        atlas.to_anndata()
    no_reading()
    assert atlas.to_anndata(lazy=True).obs["type"].tolist()[:2] == ["T", "B"]


def test_rows_are_selected_by_name(atlas):
    obs = atlas.select(fields="type").to_anndata().obs
    t_cells = atlas.select(obs.query("type == 'T'").index)
    assert t_cells.row_names == [f"p{row}" for row in range(0, 40, 5)]
    assert_array_equal(t_cells.fields["X"].to_dense(), X[::5].toarray())
    assert atlas.select(["p3", "p1", "p3"]).row_names == ["p3", "p1", "p3"]
    assert atlas.select("p3").row_names == ["p3"]
    assert len(atlas.select(obs.query("type == 'none'").index)) == 0


def test_names_that_choose_no_one_row_are_refused(atlas):
    with pytest.raises(ValueError, match="1 of the rows are unknown, such as 'q'"):
        atlas.select(["p1", "q"])
    with pytest.raises(ValueError, match="several rows are named 'p1'"):
        js.concat([atlas, atlas]).select(["p1"])
    with pytest.raises(ValueError, match="no names"):
        js.SparseDataset(A).select(["p1"])


def test_predictions_lie_in_a_file_beside_the_atlas(atlas, tmp_path):
    predictions = js.SparseDataset({"guess": np.arange(40) % 2, "latent": torch.rand(40, 3)})
    predictions.row_names = atlas.row_names
    predictions.categories["guess"] = ["no", "yes"]
    js.save(predictions, tmp_path / "predictions.npz")

    stored = js.load(tmp_path / "predictions.npz")
    annotated = atlas.with_fields(stored)
    assert annotated.categories["guess"] == ["no", "yes"]
    assert torch.equal(annotated.fields["latent"], predictions.fields["latent"])
    adata = stored.to_anndata()
    assert adata.X is None
    assert adata.obs["guess"]["p1"] == "yes"
    assert adata.obsm["latent"].shape == (40, 3)
    for options in {"fields": ["obs/guess"]}, {"labels": "guess"}:
        assert list(js.load(tmp_path / "predictions.npz", **options).fields) == ["guess"]
    with pytest.raises(ValueError, match="row 0 is 'p39' in one dataset"):
        atlas.select(slice(None, None, -1)).with_fields(stored)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"labels": "type"},
        {"fields": ["X"]},
        {"fields": ["X", "obs/*"]},
        {"fields": ["X", "obs/lab"]},
    ],
)
def test_an_atlas_that_grows_is_the_one_that_all_samples_give_at_once(options, tmp_path):
    genes = {"p": "abc", "q": "cd", "r": "ae"}
    samples = [write_sample(tmp_path, name, genes[name]) for name in genes]
    options = options | {"join": "outer", "source": "lab", "packed": True}
    js.convert(samples, tmp_path / "whole.npz", **options)
    js.convert(samples[:2], tmp_path / "first.npz", **options)
    js.convert([tmp_path / "first.npz", samples[2]], tmp_path / "grown.npz", **options)

    whole, grown = (js.load(tmp_path / name).to_anndata() for name in ("whole.npz", "grown.npz"))
    assert grown.obs["lab"].tolist() == [*"p" * 40, *"q" * 40, *"r" * 40]
    assert grown.obs.equals(whole.obs)
    assert_array_equal(grown.X.toarray(), whole.X.toarray())
    assert_array_equal(grown.varm["measured"], whole.varm["measured"])


def test_a_joined_member_keeps_its_source_in_any_place_and_after_a_selection():
    first = js.concat({"a": js.SparseDataset(A), "b": js.SparseDataset(A)}, source="lab")
    first = first.with_fields(np.arange(6)).select([5, 0])
    new = js.SparseDataset(A, [7, 8, 9])
    grown = js.concat({"b": new, "ignored": first}, source="lab")
    assert grown.categories == {"lab": ["b", "a"]}
    assert grown.fields[1].tolist() == [7, 8, 9, 5, 0]
    assert grown.fields[2].tolist() == [0, 0, 0, 0, 1]
