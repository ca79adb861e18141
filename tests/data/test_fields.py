"""`fields=`, from AnnData and files to `to_anndata`, against anndata itself."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import jitsparse as js
from jitsparse._cli import main
from tests.support import DATA, ROOT, needs_data, random_csr

anndata, pd = pytest.importorskip("anndata"), pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore")

FIELDS = ["X", "layers/spliced", "obsm/pca", "obs/*"]
GENES = [f"g{i:02}" for i in range(30)]


def random_cells(rng):
    n = int(rng.integers(1, 12))
    genes = rng.permutation(GENES)[:25]
    kinds = pd.Categorical(rng.choice(["T", "B", "NK", None], n), rng.permutation(["T", "B", "NK"]))
    X, spliced = (sp.csr_matrix(random_csr(rng.integers(99), n, 25)) for _ in "ab")
    names = [f"{rng.integers(10**9)}" for _ in range(n)]
    return anndata.AnnData(
        X,
        pd.DataFrame({"type": kinds, "depth": rng.random(n)}, names),
        pd.DataFrame({"symbol": np.char.upper(genes), "end": [int(g[1:]) for g in genes]}, genes),
        layers={"spliced": spliced},
        obsm={"pca": rng.random((n, 3))},
    )


def plain(column):
    return [None if pd.isna(value) else value for value in column]


def check(dataset, expected):
    exported = dataset.to_anndata()
    assert type(exported.X) is sp.csr_matrix
    assert_array_equal(exported.X.toarray(), expected.X.toarray())
    assert_array_equal(exported.layers["spliced"].toarray(), expected.layers["spliced"].toarray())
    assert_array_equal(exported.obsm["pca"], expected.obsm["pca"])
    for ours, theirs in (exported.obs, expected.obs), (exported.var, expected.var):
        assert list(ours.index) == list(theirs.index)
        assert set(ours) == set(theirs)
        assert all(plain(ours[name]) == plain(theirs[name]) for name in theirs)


def select(rng, dataset, cells, _):
    rows = rng.integers(len(cells), size=7)
    genes = rng.permutation(cells.var_names)[:-1]
    return dataset.select(rows, genes), cells[rows, genes].copy()


def join(rng, dataset, cells, _):
    other = random_cells(rng)
    how = rng.choice(["inner", "outer"])
    joined = anndata.concat([cells, other], join=how)
    joined.var = cells.var.combine_first(other.var).loc[joined.var_names]
    return js.concat([dataset, js.from_anndata(other, fields=FIELDS)], join=how), joined


def add_field(rng, dataset, cells, _):
    cells = cells.copy()
    cells.obs["depth"] = np.ravel(cells.X.sum(1)).astype(float)
    return dataset.with_fields(depth=dataset.fields["X"].sum(1).double()), cells


def reindex(rng, dataset, cells, _):
    genes, kinds = list(rng.permutation(GENES)[:27]), list(rng.permutation(["T", "B", "X"]))
    places = cells.var_names.get_indexer(genes)

    def widened(X):
        return sp.csr_matrix(X.toarray()[:, places] * (places >= 0))

    obs = cells.obs.assign(type=pd.Categorical(plain(cells.obs["type"]), kinds))
    layers = {"spliced": widened(cells.layers["spliced"])}
    wide = anndata.AnnData(widened(cells.X), obs, cells.var.reindex(genes), layers=layers)
    wide.obsm["pca"] = cells.obsm["pca"]
    return dataset.reindex(genes, categories={"type": kinds}), wide


def store(rng, dataset, cells, folder):
    path = folder / f"{rng.integers(10**9)}.npz"
    storage = str(rng.choice(["compact", "packed"]))
    js.save(dataset, path, **{storage: rng.random() < 0.7})
    return js.load(path, fields=FIELDS if rng.random() < 0.5 else None), cells


def repickle(rng, dataset, cells, _):
    return pickle.loads(pickle.dumps(dataset)), cells


@pytest.mark.parametrize("seed", range(20))
def test_random_chains_match_anndata(seed, tmp_path):
    rng = np.random.default_rng(seed)
    cells = random_cells(rng)
    dataset = js.from_anndata(cells, fields=FIELDS)
    for step in rng.choice([select, join, join, add_field, reindex, store, repickle], 6):
        dataset, cells = step(rng, dataset, cells, tmp_path)
        check(dataset, cells)
    dataset.to_anndata().write_h5ad(tmp_path / "out.h5ad")


@pytest.fixture
def parts(tmp_path):
    parts = {name: random_cells(np.random.default_rng(ord(name))) for name in "ab"}
    for name, cells in parts.items():
        cells.write_h5ad(tmp_path / f"{name}.h5ad")
    return parts


def test_convert_keeps_everything(parts, tmp_path):
    paths = [str(tmp_path / name) for name in ("a.h5ad", "b.h5ad", "all.npz")]
    options = "--fields", ",".join(FIELDS[:3]), "--fields", "obs/*", "--source=file", "--join=outer"
    assert main(["convert", *paths, *options]) == 0
    expected = anndata.concat(parts, join="outer", label="file")
    expected.var = parts["a"].var.combine_first(parts["b"].var)
    atlas = js.load(paths[-1])
    check(atlas, expected)
    measured = [expected.var_names.isin(cells.var_names) for cells in parts.values()]
    assert_array_equal(atlas.column_data["measured"].T, measured)
    assert list(js.load(paths[-1], fields=["obs/file", "spliced"]).fields) == ["file", "spliced"]


def test_an_outer_conversion_fills_in_a_field_but_not_a_typo(parts, tmp_path):
    del parts["a"].obs["type"]
    parts["a"].write_h5ad(tmp_path / "a.h5ad")
    files = {name.upper(): tmp_path / f"{name}.h5ad" for name in parts}
    out = tmp_path / "all.npz"
    with pytest.raises(ValueError, match="none of the inputs has 'obs/typo'"):
        js.convert(files, out, join="outer", fields=["X", "obs/typo"])
    with pytest.warns(UserWarning, match=r"a\.h5ad has no 'obs/type'"):
        js.convert(files, out, join="outer", fields=["X", "obs/type"], source="file")
    obs = js.load(out).to_anndata().obs
    assert obs["type"][obs["file"] == "A"].isna().all()


def test_strings_that_all_lack_join_with_categories(parts):
    parts["a"].obs["type"] = np.nan
    members = [js.from_anndata(cells, labels="type") for cells in parts.values()]
    both = js.concat(members, join="outer")
    assert both.fields[1].tolist() == [-1] * len(parts["a"]) + members[1].fields[1].tolist()
    assert both.classes == members[1].classes


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fields": ["X"], "labels": "type"}, "excludes labels"),
        ({"fields": ["X"], "layer": "X"}, "excludes layer"),
        ({"fields": []}, "must be a list"),
        ({"fields": ["layers/counts"]}, r"no 'layers/counts'.*'layers/spliced'"),
        ({"fields": ["obsm/pca", "obs/*"]}, "both get the key 'pca'"),
    ],
)
def test_fields_that_cannot_be_met_are_refused(options, cause, parts):
    parts["a"].obs["pca"] = 1
    with pytest.raises(ValueError, match=cause):
        js.from_anndata(parts["a"], **options)


def test_pandas_is_not_read_by_position_against_its_names(parts):
    dataset = js.from_anndata(parts["a"], fields=["X"])
    cells = parts["a"]
    assert dataset.with_fields(d=cells.obs["depth"]).fields["d"].tolist() == [*cells.obs["depth"]]
    with pytest.raises(ValueError, match="differs from row_names"):
        dataset.with_fields(d=cells.obs["depth"][::-1])
    with pytest.raises(ValueError, match="differs from column_names"):
        dataset.column_data = cells.var[::-1]


@needs_data
def test_fields_of_real_count_folders_and_10x_files_agree():
    folder = DATA / "starsolo" / "Velocyto"
    both = js.load(folder, fields=["spliced", "layers/unspliced"]).select(columns=slice(9, 0, -1))
    for name, matrix in both.fields.items():
        alone = js.load(folder / "filtered", layer=name).fields[0]
        assert matrix.to_dense().equal(alone[:, 9:0:-1].to_dense())
    text, h5 = (js.load(DATA / n, fields=["X"]).column_data for n in ("10x_v3_mtx", "10x_v3.h5"))
    for key in "gene_symbols", "feature_types":
        assert_array_equal(text[key], h5[key])


def test_a_stored_file_with_column_data_opens():
    atlas = js.load(ROOT / "tests" / "stored" / "column_data2.npz")
    assert {key: values.tolist() for key, values in atlas.column_data.items()} == {
        "symbol": ["P", "Q", None],
        "measured": [[True, False], [True, True], [False, True]],
    }
    assert js.concat([atlas, atlas]).column_data["measured"].shape == (3, 2)
