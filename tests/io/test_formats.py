import bz2
import gzip
import lzma
import shutil
import sys
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import jitsparse as js
from jitsparse._io import text
from jitsparse._io.entry_lines import count_entries
from tests.support import DATA, A, needs_data, random_csr, traced_memory

h5py = pytest.importorskip("h5py")
datasets = pytest.importorskip("sklearn.datasets")

MTX = "%%MatrixMarket matrix coordinate real general\n3 3 3\n1 1 1\n1 3 2.0\n3 2 3e0\n"
SVM = "1 0:1 2:2\n-1\n7 1:3\n"


def array(dataset, field=0):
    return dataset.fields[field].to_scipy().toarray()


@pytest.fixture
def write(tmp_path):
    def write(content, name="file"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def anndata():
    return pytest.importorskip("anndata")


@needs_data
@pytest.mark.parametrize(
    "name", ["bcsstk13", "karate", "lp_afiro", "west0067", "../cora/adjacency"]
)
def test_real_matrix_market_files_match_scipy(name):
    expected = scipy.io.mmread(DATA / "mtx" / f"{name}.mtx", spmatrix=False)
    dataset = js.load(DATA / "mtx" / f"{name}.mtx")
    assert dataset.fields[0].nnz == expected.nnz
    assert_array_equal(array(dataset), expected.toarray(), strict=True)


@needs_data
@pytest.mark.parametrize("split", ["train", "test"])
def test_real_svmlight_files_match_scikit_learn(split):
    X, y = datasets.load_svmlight_file(DATA / f"agaricus.{split}.svm", zero_based=True)
    dataset = js.load(DATA / f"agaricus.{split}.svm")
    assert_array_equal(array(dataset), X.toarray(), strict=True)
    assert_array_equal(dataset.fields[1], y)


@needs_data
def test_real_npz_and_10x_files_match_scipy():
    path = DATA / "cora" / "features.npz"
    assert_array_equal(array(js.load(path)), sp.load_npz(path).toarray())
    expected = scipy.io.mmread(DATA / "10x_v3_mtx" / "matrix.mtx.gz", spmatrix=False).T.toarray()
    assert expected.shape == (1107, 507)
    assert np.count_nonzero(expected) == 23_866
    for name in "10x_v3_mtx", "10x_v3.h5":
        assert_array_equal(array(js.load(DATA / name)), expected)


@needs_data
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "labels", "layer"),
    [
        ("pbmc68k_reduced_oldformat", "bulk_labels", None),
        ("pbmc68k_reduced_oldformat", "phase", "raw"),
        ("pbmc_small_csr", "groups", None),
    ],
)
def test_real_h5ad_files_match_anndata(name, labels, layer, anndata):
    expected = anndata.read_h5ad(DATA / f"{name}.h5ad")
    dataset = js.load(DATA / f"{name}.h5ad", labels=labels, layer=layer)
    assert_array_equal(
        array(dataset), sp.csr_array((expected.raw if layer else expected).X).toarray()
    )
    assert [dataset.classes[code] for code in dataset.fields[1]] == list(expected.obs[labels])


@pytest.mark.parametrize("store", [sp.csr_matrix, sp.csc_matrix, sp.csr_matrix.toarray])
def test_layers_and_labels_of_an_h5ad_are_read_or_listed(store, tmp_path, anndata):
    import pandas as pd

    obs = {
        "kind": pd.Categorical(["T", None, "B"], ["T", "B"]),
        "text": ["é", "b", "a"],
        "number": [0.5, 1, 2],
        "gaps": pd.array([1, None, 3], "Int64"),
    }
    X = store(sp.csr_matrix(A))
    cells = anndata.AnnData(X, pd.DataFrame(obs, list("xyz")), layers={"double": 2 * X})
    cells.raw = anndata.AnnData(3 * X)
    path = tmp_path / "CELLS.H5AD"
    cells.write_h5ad(path, compression="gzip")
    for layer, factor in (None, 1), ("double", 2), ("raw", 3):
        assert_array_equal(array(js.load(path, layer=layer)), factor * A.toarray())
    expected = {
        "kind": ([0, -1, 1], ["T", "B"]),
        "text": ([2, 1, 0], ["a", "b", "é"]),
        "number": ([0.5, 1, 2], None),
        "gaps": ([1, np.nan, 3], None),
    }
    for name, (labels, classes) in expected.items():
        dataset = js.load(path, labels=name)
        assert_array_equal(dataset.fields[1], labels)
        assert dataset.classes == classes
    with pytest.raises(ValueError, match=r"CELLS.H5AD.*no column 'type'.*'kind', 'text'"):
        js.load(path, labels="type")
    with pytest.raises(ValueError, match=r"no layer 'counts'.*'double', 'raw'"):
        js.load(path, layer="counts")


def write_group(path, name, matrix, **attributes):
    with h5py.File(path, "a") as file:
        group = file.create_group(name)
        group.attrs.update(attributes)
        for key in "data", "indices", "indptr":
            group[key] = getattr(matrix, key)
        group["shape"] = matrix.shape


def test_an_h5ad_of_version_0_7_keeps_its_categories(tmp_path, anndata):
    path = tmp_path / "old.h5ad"
    write_group(path, "X", A, **{"encoding-type": "csr_matrix", "shape": A.shape})
    with h5py.File(path, "a") as file:
        file["obs/kind"], file["obs/__categories/kind"] = [1, 0, 1], ["B", "T"]
        file["obs/_index"] = ["x", "y", "z"]
        old = {"encoding-version": "0.1.0"}
        file["obs"].attrs.update(old | {"encoding-type": "dataframe", "_index": "_index"})
        file["obs"].attrs["column-order"] = ["kind"]
        file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref
        file["obs/__categories/kind"].attrs["ordered"] = False
    dataset = js.load(path, labels="kind")
    assert dataset.fields[1].tolist() == [1, 0, 1]
    assert dataset.classes == ["B", "T"]


def test_files_of_cell_ranger_2_are_read(tmp_path, write):
    path = tmp_path / "v2.h5"
    write_group(path, "hg19", A[:, :2].T.tocsc())
    assert_array_equal(array(js.load(path)), A.toarray()[:, :2])
    write_group(path, "mm10", A)
    with pytest.raises(ValueError, match="hg19"):
        js.load(path)
    write(MTX, "GSM1_MATRIX.MTX")
    write("a\tA\r\nb\tB\r\nc\tC", "GSM1_genes.tsv")
    assert_array_equal(array(js.load(tmp_path)), A.toarray().T)
    write("x\n", "GSM1_barcodes.tsv")
    with pytest.raises(ValueError, match=r"barcodes\.tsv has 1 lines"):
        js.load(tmp_path)


HABITS = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "comments": lambda text: text.replace("\n", "\n% é\n" if text is MTX else " # é\n#\n"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "spaces": lambda text: "  " + text.replace(" ", "  ").replace("\n", " \n  "),
    "no final newline": str.rstrip,
    "upper case": str.upper,
    "unsorted": lambda text: text.replace("0:1 2:2", "2:2 0:1").replace(
        "1 1 1\n1 3 2.0", "1 3 2\n1 1 1"
    ),
    "fortran": lambda text: text.replace("3e0", "+0.3D+01"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
}


@pytest.mark.parametrize("habit", HABITS)
def test_text_as_people_save_it_gives_the_clean_result(habit, write):
    assert_array_equal(array(js.load(write(HABITS[habit](MTX), "A.MTX"))), A.toarray())
    dataset = js.load(write(HABITS[habit](SVM)))
    assert_array_equal(array(dataset), A.toarray())
    assert dataset.fields[1].tolist() == [1, -1, 7]


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("store", [np.array, sp.coo_array])
def test_each_symmetry_and_format_of_matrix_market_is_read(symmetry, store, tmp_path):
    X = random_csr(0, 9, 9, np.int64).toarray()
    X = {"general": X, "symmetric": X + X.T, "skew-symmetric": X - X.T}[symmetry]
    scipy.io.mmwrite(tmp_path / "x.mtx", store(X), symmetry=symmetry)
    assert_array_equal(array(js.load(tmp_path / "x.mtx")), X, strict=True)


def test_integers_in_scientific_notation_are_not_cut_short(write):
    path = write("%%MatrixMarket matrix coordinate integer general\n1 1 1\n1 1 1e+05\n")
    assert array(js.load(path)).tolist() == [[100_000]]


def test_the_index_base_is_never_guessed(write):
    path = write("1 2:5")
    assert array(js.load(path, n_features=4)).tolist() == [[0, 0, 5, 0]]
    assert array(js.load(path, zero_based=False)).tolist() == [[0, 5]]
    with pytest.raises(TypeError, match="zero_based"):
        js.load(path, zero_based="auto")


def test_svmlight_labels_may_be_several_or_fractions(write):
    assert array(js.load(write("0,2 1:1\n 1:1\n1,1 qid:3 4:1 0:1")), 1).tolist() == [
        [1, 0, 1],
        [0, 0, 0],
        [0, 1, 0],
    ]
    assert js.load(write("0.5 1:1\n2 1:1")).fields[1].tolist() == [0.5, 2]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (MTX.replace("3 3 3", "3 3 4"), {}, "promises 4 entries, but the file holds 3"),
        (MTX.replace("3 3 3", f"3 3 {10**15}"), {}, "promises"),
        (MTX.replace("3 3 3", f"{10**13} 3 3"), {}, r"rows: the limit is 2\*\*40"),
        (MTX.replace("3 3 3", f"3 {2**70} 3"), {}, r"columns: the limit is 2\*\*63"),
        (MTX.replace("3 3 3", "3 3"), {}, "numbers of rows"),
        (MTX.replace("2.0", "2,5"), {}, "'1 3 2,5' is not an entry"),
        (MTX.replace("2.0", "2 5"), {}, "is not an entry"),
        (MTX[:-2], {}, "is not an entry"),
        (MTX.replace("3 2 3e0", "4 2 3"), {}, "out of bounds"),
        (MTX.replace("general", "generic"), {}, "first line"),
        (MTX.replace("real", "complex"), {}, "complex"),
        (MTX, {"labels": "y"}, "labels='y' does not apply"),
        (gzip.compress(MTX.encode())[:-9], {}, "ended before"),
        (SVM + "1 2:", {}, "could not convert"),
        (SVM + "1 2:1 2:1", {}, "unique"),
        (SVM + " 2:1", {}, "several labels or none"),
        (SVM, {"zero_based": False}, "index 0"),
        (SVM, {"n_features": 2}, "n_features"),
        (SVM + "1 3000000000:1", {}, r"line 4.*past 2\*\*31"),
        (SVM + "0, 2 1:1", {}, "line 4.*no space after a comma"),
        ("2 5 4\n" + SVM, {}, "promises 2 rows"),
        ("a,b\n1,2\n", {}, "unknown format"),
        ("", {}, "empty"),
        (b"PK\x03\x04 and no more", {}, "zip"),
        (b"\x89HDF\r\n\x1a\n", {}, "open"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_file_is_named_with_its_fault(content, options, cause, write):
    with pytest.raises(ValueError, match=f"bad.data: .*{cause}"):
        js.load(write(content, "bad.data"), **options)


def test_a_bad_archive_is_named_with_its_fault(tmp_path):
    path = tmp_path / "bad.npz"
    np.savez(path, format=np.array([print], object))
    with pytest.raises(ValueError, match=r"bad\.npz.*pickled"):
        js.load(path)
    np.savez(path, x=np.ones(2))
    with pytest.raises(ValueError, match=r"bad\.npz.*sparse"):
        js.load(path)
    with zipfile.ZipFile(path, "w") as archive, archive.open("data.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**14,)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ValueError, match=r"bad\.npz.*promises"):
        js.load(path)
    with h5py.File(path, "w") as file:
        file.create_dataset("X", (10**7, 10**7), "f4", chunks=(10, 10))
    with pytest.raises(ValueError, match=r"bad\.npz.*promises"):
        js.load(path)


@needs_data
@pytest.mark.parametrize("name", ["10x_v3.h5", "pbmc_small_csr.h5ad", "cora/features.npz"])
def test_a_binary_file_that_was_cut_off_is_refused(name, tmp_path):
    with open(shutil.copyfile(DATA / name, tmp_path / "cut"), "r+b") as file:
        file.truncate(40_000)
    with pytest.raises(ValueError, match=r"cannot read .*cut"):
        js.load(tmp_path / "cut")


def test_a_missing_file_or_package_is_named(tmp_path, write, monkeypatch):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        js.load(tmp_path / "nowhere")
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(ImportError, match=r"a\.svm.*pip install scikit-learn"):
        js.load(write(SVM, "a.svm"))


GENES_BY_CELLS = "%%MatrixMarket matrix coordinate integer general\n3 2 2\n1 1 5\n3 2 7\n"
CELLS_BY_GENES = "%%MatrixMarket matrix coordinate integer general\n2 3 2\n1 1 5\n2 3 7\n"
FEATURES = "a\tA\tGene Expression\nb\tB\tGene Expression\nc\tC\tGene Expression\n"
FOLDERS = {
    "Cell Ranger": {"matrix.mtx": GENES_BY_CELLS, "features.tsv": FEATURES, "barcodes.tsv": "x\ny"},
    "STARsolo": {
        "filtered/matrix.mtx": GENES_BY_CELLS,
        "filtered/UniqueAndMult-EM.mtx": MTX,
        "filtered/features.tsv": FEATURES,
        "filtered/barcodes.tsv": "x\r\ny\r\n\r\n",
    },
    "Parse": {
        "count_matrix.mtx": CELLS_BY_GENES,
        "all_genes.csv": "gene_id,gene_name\na,A\nb,B\nc,C\n",
        "cell_metadata.csv": '\ufeffbc_wells,sample\n"x",s\ny,s\n',
    },
    "kallisto": {
        "cells_x_genes.mtx": CELLS_BY_GENES,
        "cells_x_genes.genes.txt": "a\nb\nc\n",
        "cells_x_genes.genes.names.txt": "A\nB\nC\n",
        "cells_x_genes.barcodes.txt": "x\ny\n",
    },
}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(
            gzip.compress(content.encode()) if ".gz" in name else content.encode()
        )
    return folder


@pytest.mark.parametrize("layout", FOLDERS)
def test_count_folders_are_cells_by_genes(layout, tmp_path):
    dataset = js.load(fill(tmp_path, FOLDERS[layout]))
    assert array(dataset).tolist() == [[5, 0, 0], [0, 0, 7]]
    assert dataset.row_names == [*"xy"]
    assert dataset.column_names == [*"abc"]


def test_a_geo_prefix_chooses_a_sample(tmp_path):
    for sample in "12":
        for name, content in FOLDERS["Cell Ranger"].items():
            fill(tmp_path, {f"GSM{sample}_{name}.gz": content.replace("7", sample)})
    assert array(js.load(tmp_path / "GSM2_")).tolist() == [[5, 0, 0], [0, 0, 2]]
    with pytest.raises(ValueError, match=r"GSM2_matrix.*prefix"):
        js.load(tmp_path)


def test_feature_types_can_be_chosen_and_peaks_are_named(tmp_path):
    files = FOLDERS["Cell Ranger"] | {
        "features.tsv": FEATURES.replace("B\tGene Expression", "B\tAntibody")
    }
    with pytest.warns(UserWarning, match="feature_type"):
        assert js.load(fill(tmp_path, files)).column_names == [*"abc"]
    genes = js.load(tmp_path, feature_type="Gene Expression")
    assert array(genes).tolist() == [[5, 0], [0, 7]]
    assert genes.column_names == [*"ac"]
    with pytest.raises(ValueError, match="Antibody"):
        js.load(tmp_path, feature_type="Peaks")
    (tmp_path / "features.tsv").unlink()
    assert (
        js.load(fill(tmp_path, {"peaks.bed": "1\t5\t9\n2\t5\t9\n3\t5\t9"})).column_names[0]
        == "1:5-9"
    )


def test_an_orientation_that_cannot_be_told_is_not_guessed_in_silence(tmp_path):
    with pytest.raises(ValueError, match="no list of cells"):
        js.load(fill(tmp_path, {"counts.mtx": MTX}))
    with pytest.raises(ValueError, match="itself, which reads it as written"):
        js.load(fill(tmp_path, {"matrix.mtx": MTX}))
    with pytest.raises(ValueError, match="transposed"):
        js.load(fill(tmp_path, FOLDERS["Cell Ranger"] | {"matrix.mtx": CELLS_BY_GENES}))


@needs_data
def test_layer_chooses_a_genome_or_a_subfolder_for_fields(tmp_path):
    for name in "raw", "filtered":
        shutil.copytree(DATA / "10x_v3_mtx", tmp_path / name, copy_function=shutil.copyfile)
    for path, layer in (DATA / "10x_two_genomes.h5", "hg19_chr21"), (tmp_path, "filtered"):
        chosen = js.load(path, layer=layer, fields=["X"])
        assert_array_equal(chosen.fields["X"].to_dense(), array(js.load(path, layer=layer)))
    with pytest.raises(ValueError, match="fields excludes layer='matrix'"):
        js.load(tmp_path / "raw", layer="matrix", fields=["X"])


@needs_data
@pytest.mark.filterwarnings("ignore")
def test_real_genomes_names_and_zarr_stores_match_their_references(anndata):
    path = DATA / "10x_two_genomes.h5"
    with pytest.raises(ValueError, match=r"layer=.*another_genome.*hg19_chr21"):
        js.load(path)
    dataset = js.load(path, layer="hg19_chr21")
    with h5py.File(path) as file:
        arrays = (file["hg19_chr21"][name][()] for name in ("data", "indices", "indptr"))
        assert_array_equal(array(dataset), sp.csc_array(tuple(arrays), (343, 12)).T.toarray())
    assert dataset.column_names[0] == "DSCAM"
    folder, h5 = js.load(DATA / "10x_v3_mtx"), js.load(DATA / "10x_v3.h5")
    assert folder.row_names == h5.row_names
    assert folder.column_names == h5.column_names
    path = DATA / "anndata_0.7.8.zarr.zip"
    expected = anndata.read_zarr(pytest.importorskip("zarr").storage.ZipStore(path))
    dataset = js.load(path, labels="obs_cat")
    assert_array_equal(array(dataset), sp.csr_array(expected.X).toarray())
    assert [dataset.classes[code] for code in dataset.fields[1]] == list(expected.obs["obs_cat"])


def test_a_missing_hdf5_filter_is_named(tmp_path, anndata):
    with h5py.File(path := tmp_path / "zstd.h5ad", "w") as file:
        file.create_dataset("X", (2, 2), "f4", compression=32999, allow_unknown_filter=True)
    with pytest.raises(ImportError, match="pip install hdf5plugin"):
        js.load(path)


def test_an_extreme_classification_header_gives_the_widths(write):
    dataset = js.load(write("3 5 4\n0,2 0:1.5 3:2\n 1:4\n1 2:0.5\n"))
    assert array(dataset).tolist() == [[1.5, 0, 0, 2, 0], [0, 4, 0, 0, 0], [0, 0, 0.5, 0, 0]]
    assert array(dataset, 1).tolist() == [[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 0]]


def test_multi_label_shards_join_with_one_that_has_single_labels(write, tmp_path):
    shards = write("0,1 1:2", "a"), write("2 3:4", "b")
    js.convert(shards, tmp_path / "both.npz")
    for dataset in js.load(tmp_path / "both.npz"), js.concat(map(js.load, shards)):
        assert array(dataset).tolist() == [[0, 2, 0, 0], [0, 0, 0, 4]]
        assert array(dataset, 1).tolist() == [[1, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(("format", "sizes"), [("array", "0 5"), ("coordinate", "0 5 0")])
def test_a_matrix_market_file_may_have_no_rows(format, sizes, tmp_path):
    (tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix {format} real general\n{sizes}\n")
    assert js.load(tmp_path / "a.mtx").fields[0].shape == (0, 5)


def test_text_that_outgrows_its_header_is_refused_early(write):
    head, body = (gzip.compress(t.encode()) for t in (MTX[: MTX.index("1 1 1")], "1 1 1\n" * 10**6))
    message = "promises 3 entries, but the file holds more"
    with traced_memory() as usage, pytest.raises(ValueError, match=message):
        js.load(write(head + body * 500))
    assert usage.peak < 100e6


def test_text_gives_the_same_in_many_chunks(write, monkeypatch):
    monkeypatch.setattr(text, "CHUNK", 1)
    for habit in HABITS:
        test_text_as_people_save_it_gives_the_clean_result(habit, write)
    path = write(GENES_BY_CELLS.replace("7", "1e+05"))
    assert array(js.load(path)).tolist() == [[5, 0], [0, 0], [0, 100_000]]


def test_the_entry_grammar_is_that_of_pythons_numbers():
    rng = np.random.default_rng(0)
    pieces = [*"01.eE-+, d", "nan", "Inf", "inity"]
    for _ in range(3000):
        word = "".join(rng.choice(pieces, rng.integers(1, 6)))
        try:
            good = float(word) is not None and not word.strip().startswith("+")
        except ValueError:
            good = False
        count = count_entries(f"1 2 {word}\n\n".encode(), ("index", "index", "real"))
        assert count == (1 if good else None)
