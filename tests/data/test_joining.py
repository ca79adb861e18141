"""Names, views and joins, and the files that hold them."""

import os
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import ConcatDataset, DataLoader, Subset

import jitsparse as js
from jitsparse._cli import main
from jitsparse._data import field
from tests.support import LAYOUTS, ROOT, A, dense, needs_posix, random_csr, traced_memory

anndata, pd = pytest.importorskip("anndata"), pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore:Observation names|Variable names")


def cells(counts, genes, **obs):
    names = [f"{genes[0]}-{i}" for i in range(np.shape(counts)[0])]
    return anndata.AnnData(
        sp.csr_matrix(counts), pd.DataFrame(obs, names), pd.DataFrame(index=genes)
    )


@pytest.fixture
def files(tmp_path):
    """a and b have the same genes in two orders, and c has another."""
    for name, counts, genes, kind in (
        ("a", [[4, 8]], ["CD4", "CD8"], "T"),
        ("b", [[8, 4]], ["CD8", "CD4"], "B"),
        ("c", [[8, 19]], ["CD8", "CD19"], "B"),
    ):
        cells(counts, genes, type=[kind], donor=[name]).write_h5ad(tmp_path / f"{name}.h5ad")
    return [tmp_path / f"{name}.h5ad" for name in "abc"]


def counts_of(dataset):
    return dense(dataset[:][0]).tolist()


def decoded(dataset, label, field):
    return [
        dataset.categories[label][code] if code >= 0 else None for code in dataset.fields[field]
    ]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("loader", [DataLoader, js.SparseLoader])
def test_a_concat_dataset_is_lined_up_under_either_loader(loader, size, files):
    a, b, c = (js.load(path, labels="type") for path in files)
    for dataset in a + b, Subset(ConcatDataset([a, Subset(b, [0, 0])]), [0, 2]):
        x, y = zip(*loader(dataset, size), strict=True)
        assert dense(torch.cat(x).coalesce()).tolist() == [[4, 8]] * 2
        assert torch.cat(y).tolist() == [0, 1]
    assert dense((a + b)[1][0]).tolist() == [4, 8]
    with pytest.raises(ValueError, match=r"CD19.*concat"):
        (a + c)[0]
    with pytest.raises(ValueError, match=r"CD19.*concat"):
        list(loader(a + c, size))


def test_each_kind_of_join_lines_columns_up_by_name(files):
    a, b, c = (js.load(path, labels="type") for path in files)
    both = js.concat([a, b])
    assert counts_of(both) == [[4, 8]] * 2
    assert both.fields[1].tolist() == [0, 1]
    assert both.classes == ["T", "B"]
    assert both.row_names == ["CD4-0", "CD8-0"]
    assert counts_of(js.concat([a, c], join="inner")) == [[8], [8]]
    assert counts_of(js.concat([a, c], join="outer")) == [[0, 4, 8], [19, 0, 8]]
    with pytest.raises(ValueError, match=r"dataset 1.*'CD19'.*inner.*outer"):
        js.concat([a, c])


def test_converting_in_stages_keeps_several_labels(files, tmp_path):
    first, whole = tmp_path / "a.npz", tmp_path / "all.npz"
    js.convert(files[0], first, labels=["donor", "type"])
    options = "--labels", "type", "--labels", "donor", "--compact", "--join=outer"
    assert main(["convert", *map(str, (first, *files[1:], whole)), *options]) == 0
    atlas = js.load(whole)
    assert counts_of(atlas) == [[0, 4, 8], [0, 4, 8], [19, 0, 8]]
    assert decoded(atlas, "type", 1) == [*"TBB"]
    assert decoded(atlas, "donor", 2) == [*"abc"]
    assert atlas.column_names == ["CD19", "CD4", "CD8"]
    assert atlas.row_names[-1] == "CD8-0"
    assert atlas.classes is None
    assert js.load(whole, labels="donor").classes == [*"abc"]


def random_cells(rng, genes):
    n_rows = int(rng.integers(0, 30))
    kinds = pd.Categorical(
        rng.choice(["T", "B", "NK", None], n_rows), rng.permutation(["T", "B", "NK"])
    )
    counts = random_csr(rng.integers(99), n_rows, len(genes), rng.choice(["int32", "float32"]))
    return cells(counts, list(genes), type=kinds, depth=rng.random(n_rows))


@pytest.mark.parametrize("join", ["exact", "inner", "outer"])
def test_views_match_anndata(join, device, threads, tmp_path, monkeypatch):
    monkeypatch.setattr(field, "BLOCK_BYTES", 3000)
    for seed in range(8) if device.type == "cpu" else (0, 1, 7):
        rng = np.random.default_rng(seed)
        pool = [f"g{i}" for i in range(150)]
        parts = [
            random_cells(rng, rng.permutation(pool)[: 150 if join == "exact" else 120])
            for _ in "abc"
        ]
        datasets = [js.from_anndata(part, labels=["type", "depth"]) for part in parts]
        for number, old in enumerate(datasets):
            datasets[number] = new = js.SparseDataset(old.fields[0].to(device), *old.fields[1:])
            new.row_names, new.column_names = old.row_names, old.column_names
            new.classes = old.classes
        parts[1] = parts[1][::2, ::-1]
        datasets[1] = datasets[1].select(slice(0, None, 2), slice(None, None, -1))
        expected = anndata.concat(parts, join=join.replace("exact", "inner"))
        view = js.concat([js.concat(datasets[:2], join=join), datasets[2]], join=join)
        if seed % 2:
            rows = rng.random(len(view)) < 0.7
            genes = rng.choice(expected.var_names, 40, seed % 4 == 1)
            view = view.select(rows, genes)
            expected = expected[rows, genes]
        js.save(view, tmp_path / "view.npz", compact=seed > 3, packed=seed % 3 == 0)
        for dataset in view, pickle.loads(pickle.dumps(view)), js.load(tmp_path / "view.npz"):
            assert dataset.row_names == [*expected.obs_names]
            assert dataset.column_names == [*expected.var_names]
            assert decoded(dataset, 1, 1) == [t if t == t else None for t in expected.obs["type"]]
            assert_array_equal(dataset.fields[2].cpu(), expected.obs["depth"])
            for layout in LAYOUTS:
                batches = [dense(x) for x, *_ in js.SparseLoader(dataset, 16, layout=layout)]
                assert_array_equal(np.vstack(batches), expected.X.toarray())
            assert_array_equal(dense(dataset[1][0]), expected.X[1].toarray()[0])
            assert_array_equal(dataset.fields[0].sum(0).cpu(), np.ravel(expected.X.sum(0)))
            assert_array_equal(dataset.fields[0].to_scipy().toarray(), expected.X.toarray())


@pytest.mark.parametrize(
    ("values", "width", "stored"),
    [
        ([1, 255], 256, "uint8 uint8"),
        ([-1, 200], 40_000, "int16 uint16"),
        ([1, 70_000], 70_000, "float32 int32"),
        ([1, 0.5], 300, "float32 uint16"),
        ([1, -0.0], 2, "float32 uint8"),
        ([np.nan, 1], 2, "float32 uint8"),
    ],
)
def test_a_compact_file_loses_nothing(values, width, stored, tmp_path, monkeypatch):
    monkeypatch.setattr(field, "BLOCK_BYTES", 1)
    columns = np.r_[0, np.unique(np.linspace(0, width - 1, 20).astype(int))].astype(np.int32)
    data = np.float32([values[0], *[values[1]] * (len(columns) - 1)])
    X = sp.csr_array((data, columns, np.int32([0, 1, len(columns)])), (2, width))
    plain = js.SparseDataset(X)
    path = tmp_path / "compact.npz"
    js.save(plain, path, compact=True)
    with np.load(path) as members:
        assert f"{members['data'].dtype} {members['indices'].dtype}" == stored
    assert_array_equal(sp.load_npz(path).toarray(), X.toarray())
    for layout in LAYOUTS:
        ours, theirs = (
            next(iter(js.SparseLoader(d, 2, layout=layout)))[0] for d in (js.load(path), plain)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_views_and_compact_files_stay_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(field, "BLOCK_BYTES", 100_000)
    X = random_csr(0, 3000, 2000)
    path = tmp_path / "a.npz"
    dataset = js.SparseDataset(X, np.arange(3000))
    dataset.row_names = map(str, range(3000))
    js.save(dataset, path, compact=True)

    total = np.float32(2 * X[:, 1:].sum(dtype=float))

    def use():
        view = js.concat([js.load(path)] * 2).select(columns=slice(1, None))
        matrix = js.SparseDataset(view.fields[0]).fields[0]
        assert matrix.shape == (6000, 1999)
        assert matrix.sum() == total
        assert matrix[[-1]].sum() == X[[-1], 1:].sum()
        js.save(view, tmp_path / "b.npz")
        return len(pickle.dumps(view))

    assert use() < 20_000
    with traced_memory() as usage:
        use()
    assert usage.peak < 8 * X.nnz / 4


def test_what_version_2_stored_still_opens():
    loaded = js.load(ROOT / "tests" / "stored" / "version2.npz")
    assert counts_of(loaded) == A.toarray().tolist()
    assert loaded.fields[0].dtype == torch.float32
    assert loaded.row_names == ["a-0", "a-1", "a-2"]
    assert loaded.column_names == [*"abé"]
    assert decoded(loaded, "type", 1) == [*"TBT"]
    assert loaded.fields[2].tolist() == [1.5, 2, 3]


def test_classes_that_the_user_names_are_merged():
    a, b = (js.SparseDataset({"x": A, "y": [0, 1, -1], "n": [5, 6, 7]}) for _ in "ab")
    a.categories, b.categories = {"y": ["T", "B"]}, {"y": ["NK", "T"]}
    both = js.concat([a, b])
    assert both.fields["y"].tolist() == [0, 1, -1, 2, 0, -1]
    assert both.classes == ["T", "B", "NK"]
    b.categories = {"y": ["NK"]}
    with pytest.raises(ValueError, match="code 1 has no name"):
        js.concat([a, b])[:]


@pytest.mark.parametrize("store", ["h5ad", "backed", "zarr", "memory"])
@pytest.mark.parametrize("kind", [sp.csr_matrix, sp.csc_matrix, sp.csr_matrix.toarray])
def test_every_place_of_an_anndata_can_be_read(store, kind, tmp_path):
    if store == "zarr":
        pytest.importorskip("zarr")
    adata = cells(A, [*"abc"], type=[*"TBT"])
    adata.X = kind(adata.X)
    adata.layers["raw"] = 2 * adata.X
    adata.obsm["pca"] = np.eye(3, 2)
    adata.raw = cells(3 * A[:, :2], [*"xy"])
    path = tmp_path / store
    (adata.write_zarr if store == "zarr" else adata.write_h5ad)(path)

    def load(layer=None):
        if store in ("h5ad", "zarr"):
            return js.load(path, labels="type", layer=layer)
        source = anndata.read_h5ad(path, backed="r") if store == "backed" else adata
        return js.from_anndata(source, labels="type", layer=layer)

    for layer, expected, columns in (
        (None, A.toarray(), [*"abc"]),
        ("layers/raw", 2 * A.toarray(), [*"abc"]),
        ("raw/X", 3 * A.toarray()[:, :2], [*"xy"]),
        ("obsm/pca", np.eye(3, 2), None),
    ):
        dataset = load(layer)
        assert counts_of(dataset) == expected.tolist()
        assert dataset.column_names == columns
        assert dataset.row_names == [*adata.obs_names]
        assert decoded(dataset, "type", 1) == [*"TBT"]
    with pytest.raises(ValueError, match="'layers/raw' or 'raw/X'"):
        load("raw")


def test_bad_joins_name_the_file_and_leave_nothing(files, tmp_path):
    twice = tmp_path / "twice.h5ad"
    cells([[1, 2]], ["CD4", "CD4"], type=["T"]).write_h5ad(twice)
    before = set(tmp_path.iterdir())
    for inputs, options, message in [
        ([files[0], twice], {"join": "outer"}, r"twice\.h5ad.*'CD4' repeats.*unique"),
        ([files[0], twice], {"labels": "donor"}, r"twice\.h5ad.*no column 'donor'.*'type'"),
        (files, {}, r"c\.h5ad.*'CD19'.*inner"),
        (files, {"join": "left"}, "join must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            js.convert(inputs, tmp_path / "out.npz", **options)
    assert set(tmp_path.iterdir()) == before
    assert counts_of(js.concat([js.load(twice)] * 2)) == [[1, 2]] * 2


def test_bad_names_are_refused(files):
    dataset = js.load(files[0])
    with pytest.raises(ValueError, match=r"unknown, such as 'CD3'.*column_names"):
        dataset.select(columns=["CD4", "CD3"])
    with pytest.raises(ValueError, match="3 names for 2 columns"):
        dataset.column_names = [*"abc"]
    with pytest.raises(TypeError, match="strings"):
        dataset.row_names = [7]
    with pytest.raises(ValueError, match="no column names"):
        js.concat([dataset, js.SparseDataset(A)], join="outer")
    for wrap in js.SparseDataset, js.SparseLoader:
        with pytest.raises(TypeError, match="from_anndata"):
            wrap(anndata.read_h5ad(files[0]))


@needs_posix
def test_pipes_are_neither_read_nor_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    for call in lambda: js.load(pipe), lambda: js.save(js.SparseDataset(A), pipe):
        with pytest.raises(ValueError, match="pipe"):
            call()
    assert pipe.is_fifo()


def test_a_subclass_names_its_classes_once_it_has_fields():
    class Named(js.SparseDataset):
        def __init__(self):
            super().__init__(A, [0, 1, 0])
            self.classes = np.array(["T", "B"])

    class NamedTooEarly(js.SparseDataset):
        def __init__(self):
            self.classes = np.array(["T", "B"])

    assert js.concat([Named(), Named()]).categories == {1: ["T", "B"]}
    with pytest.raises(AttributeError, match="after calling"):
        NamedTooEarly()
