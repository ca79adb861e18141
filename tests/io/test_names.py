"""Readers find the right names, or say why they cannot."""

import errno
import gzip
import shutil
import tempfile
import zipfile

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import jitsparse as js
from jitsparse._io import contents
from tests.io.test_formats import FEATURES, FOLDERS, MTX, array, fill
from tests.support import DATA, A, needs_data, random_csr

h5py, anndata, zarr = map(pytest.importorskip, ("h5py", "anndata", "zarr"))
pytestmark = pytest.mark.filterwarnings("error:.*have no names")

RANGER, PARSE = FOLDERS["Cell Ranger"], FOLDERS["Parse"]


def test_an_error_blames_the_file_at_fault(tmp_path):
    (fill(tmp_path, RANGER) / "barcodes.tsv").write_bytes(b"x\n\xe9\n")
    with pytest.raises(ValueError, match=r"barcodes\.tsv.*UTF-8"):
        js.load(tmp_path)
    (tmp_path / "barcodes.tsv").write_bytes(gzip.compress(b"x\ny\n")[:-9])
    with pytest.raises(ValueError, match=r"barcodes\.tsv"):
        js.load(tmp_path)
    with pytest.raises(ValueError, match=r"matrix\.mtx: .*promises"):
        js.load(fill(tmp_path, RANGER | {"matrix.mtx": RANGER["matrix.mtx"][:-6]}))


def test_samples_share_a_list_of_features_but_not_each_others(tmp_path):
    for name in "matrix.mtx", "barcodes.tsv":
        fill(tmp_path, {f"GSM{sample}_{name}.gz": RANGER[name] for sample in "12"})
    fill(tmp_path, {"GSM1_features.tsv": FEATURES.upper()})
    with pytest.warns(UserWarning, match="columns of .*GSM2_ have no names"):
        assert js.load(tmp_path / "GSM2_").column_names is None
    fill(tmp_path, {"GSE9_features.tsv.gz": FEATURES})
    assert [js.load(tmp_path / f"GSM{i}_").column_names for i in "12"] == [[*"ABC"], [*"abc"]]


def test_junctions_are_named_by_their_places(tmp_path):
    lines = [f"chr1\t5\t{end}\t{strand}\t1\t0\t3\t0\t20\n" for end, strand in ("81", "91", "92")]
    names = js.load(fill(tmp_path, RANGER | {"features.tsv": "".join(lines)})).column_names
    assert names == ["chr1:5-8:+", "chr1:5-9:+", "chr1:5-9:-"]


def test_a_stray_space_or_an_empty_id_loses_no_gene(tmp_path):
    features = FEATURES.replace("a\tA\t", "\tA\t").replace("B\t", "B\t ")
    dataset = js.load(
        fill(tmp_path, RANGER | {"features.tsv": features}), feature_type="Gene Expression"
    )
    assert dataset.column_names == [*"Abc"]


def test_kallistos_prefixes_and_alevin_frys_lists_name_the_cells(tmp_path):
    files = FOLDERS["kallisto"] | {"cells_x_genes.barcodes.prefix.txt": "AA\nCC\n"}
    assert js.load(fill(tmp_path, files)).row_names == ["AAx", "CCy"]
    files = {".mtx": PARSE["count_matrix.mtx"], "_rows.txt": "x\ny", "_cols.txt": "a\nb\nc"}
    dataset = js.load(fill(tmp_path, {f"fry/quants_mat{k}": v for k, v in files.items()}) / "fry")
    assert dataset.row_names == [*"xy"]
    assert dataset.column_names == [*"abc"]
    assert array(dataset).tolist() == [[5, 0, 0], [0, 0, 7]]


def test_an_empty_row_in_scikit_learns_dump_is_kept_or_refused(tmp_path):
    dump = pytest.importorskip("sklearn.datasets").dump_svmlight_file
    path = str(tmp_path / "a")
    dump(A, np.array([[1, 1], [0, 0], [0, 1]]), path, multilabel=True)
    assert_array_equal(array(js.load(path)), A.toarray())
    dump(A, np.array([[1, 0], [0, 0], [0, 1]]), path, multilabel=True)
    with pytest.raises(ValueError, match="line 2 is one space"):
        js.load(path)


def test_a_symmetric_file_lists_each_place_once(tmp_path):
    head = "%%MatrixMarket matrix coordinate real symmetric\n3 3 2\n2 1 3\n"
    either = js.load(fill(tmp_path, {"a": head + "1 3 4"}) / "a")
    assert array(either).tolist() == [[0, 3, 4], [3, 0, 0], [4, 0, 0]]
    with pytest.raises(ValueError, match=r"both \(2, 1\) and \(1, 2\)"):
        js.load(fill(tmp_path, {"a": head + "1 2 3"}) / "a")


def cells():
    names = {"obs_names": [*"xyz"]}, {"var_names": [*"abc"]}
    return anndata.AnnData(sp.csr_matrix(A), *names)


@pytest.fixture
def h5ad(tmp_path):
    cells().write_h5ad(tmp_path / "raw.h5ad")
    return tmp_path / "raw.h5ad"


def test_nothing_overwrites_another_format(h5ad, tmp_path):
    for path in h5ad, fill(tmp_path, {"a.npz": MTX}) / "a.npz":
        before = path.read_bytes()
        with pytest.raises(ValueError, match="would destroy"):
            js.save(js.load(path), path)
        with pytest.raises(ValueError, match="would destroy"):
            js.convert(path, path, force=True)
        assert path.read_bytes() == before
    with pytest.warns(UserWarning, match=r"will be an \.npz file"):
        js.save(js.load(h5ad), tmp_path / "new.H5AD")


def test_a_full_disk_is_blamed_on_the_output(h5ad, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "NamedTemporaryFile", full)
    with pytest.raises(OSError, match=r"No space.*out\.npz"):
        js.convert(h5ad, h5ad.with_name("out.npz"))


def test_a_directory_that_hides_members_is_noticed(h5ad):
    path = h5ad.with_name("a.npz")
    js.convert(h5ad, path)
    whole = bytearray(path.read_bytes())
    entry = whole.rindex(b"PK\x01\x02", 0, whole.rindex(b"column_names_offsets"))
    whole[whole.rindex(b"PK\x01\x02", 0, entry) + 33] ^= 0x40  # the length of a comment
    path.write_bytes(whole)
    assert "row_names_text.npy" not in zipfile.ZipFile(path).namelist()
    with pytest.raises(ValueError, match=r"a\.npz: its directory is damaged"):
        js.load(path)


def test_levels_as_seuratdisk_writes_them_are_categories(h5ad):
    paths = h5ad, shutil.copyfile(h5ad, h5ad.with_name("b.h5ad"))
    for path, levels in zip(paths, (["B", "T"], ["NK", "T"]), strict=True):
        with h5py.File(path, "r+") as file:
            file["obs/type"] = np.int32([0, 1, -(2**31)])
            file["obs/__categories/type"] = levels
            file["obs"].attrs.update({"column-order": "type", "encoding-version": "0.1.0"})
    joined = js.concat([js.load(path, labels="type") for path in paths])
    names = [[*joined.classes, None][code] for code in joined[:][1]]
    assert names == ["B", "T", None, "NK", "T", None]


def test_a_user_block_and_a_var_without_attributes_are_read(h5ad):
    with (
        h5py.File(h5ad) as old,
        h5py.File(new := h5ad.with_name("b"), "w", userblock_size=2048) as file,
    ):
        for name in "X", "obs":
            old.copy(name, file)
        file["var/_index"] = [*"abc"]
        file["var/symbol"] = np.array([*"ABC"], "S1")
    dataset = js.load(new)
    assert dataset.column_names == [*"abc"]
    assert list(dataset.column_data["symbol"]) == [*"ABC"]


def test_names_that_are_missing_are_warned_about(h5ad):
    with h5py.File(h5ad, "r+") as file:
        del file["var"]
    with pytest.warns(UserWarning, match=r"columns of .*raw\.h5ad have no names"):
        js.load(h5ad)


def test_columns_that_are_only_numbered_are_not_joined_if_their_data_differs():
    def numbered(ids):
        return js.from_anndata(anndata.AnnData(sp.csr_matrix(A), var={"id": list(ids)}))

    assert len(js.concat([numbered("abc"), numbered("abc")])) == 6
    with pytest.raises(ValueError, match=r"only numbered.*'id'"):
        js.concat([numbered("abc"), numbered("cba")])


def test_a_10x_file_without_ids_is_named_by_its_symbols(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        arrays = {"data": A.data, "indices": A.indices, "indptr": A.indptr, "shape": A.shape}
        strings = {"barcodes": [*"xyz"], "features/name": [*"abc"]}
        for name, values in (arrays | strings).items():
            file[f"matrix/{name}"] = values
    assert js.load(tmp_path / "a.h5").column_names == [*"abc"]


@pytest.mark.parametrize("place", ["X", "obs", "obs/_index"])
def test_an_unknown_encoding_names_the_file(place, h5ad):
    with h5py.File(h5ad, "r+") as file:
        file[place].attrs["encoding-type"] = "hologram"
    with pytest.raises(ValueError, match=r"raw\.h5ad.*hologram"):
        js.load(h5ad)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(zarr.__version__ < "3", reason="writes with zarr 3")
def test_zarr_members_are_opened_only_when_needed_and_sized_first(tmp_path):
    path = tmp_path / "a.zarr"
    cells().write_zarr(path)
    (path / "uns" / "odd").mkdir()
    for mark in ".zarray", "zarr.json":
        (path / "uns" / "odd" / mark).write_text('{"zarr_format": 2, "dtype": "hologram"}')
    assert_array_equal(array(js.load(path)), A.toarray())
    shutil.rmtree(path / "X")
    for mark in path / ".zmetadata", path / "uns":
        shutil.rmtree(mark) if mark.is_dir() else mark.unlink(missing_ok=True)
    group = zarr.open_group(path, use_consolidated=False)
    group.create_array("X", shape=(10**9, 3), chunks=(1000, 3), dtype="f4")
    zarr.consolidate_metadata(path)
    with pytest.raises(ValueError, match=r"a\.zarr: it names 3 rows"):
        js.load(path)


@pytest.mark.filterwarnings("ignore")
def test_a_lost_chunk_of_indices_is_noticed(tmp_path):
    path = tmp_path / "a.zarr"
    anndata.AnnData(sp.csr_matrix(random_csr(0))).write_zarr(path)
    for chunk in (path / "X" / "indices").rglob("0"):
        chunk.unlink()
    with pytest.raises(ValueError, match="a chunk seems to be lost"):
        js.load(path)


@needs_data
def test_a_modality_of_a_mudata_can_be_chosen():
    path = DATA / "mudata_0.4.1.h5mu"
    with pytest.raises(ValueError, match=r"layer=: \['mod/mod1', 'mod/mod2'\]"):
        js.load(path)
    with h5py.File(path) as file:
        expected = anndata.io.read_elem(file["mod/mod2"])
    dataset = js.load(path, layer="mod/mod2", fields=["X"])
    assert_array_equal(array(dataset, "X"), sp.csr_array(expected.X).toarray())
    assert dataset.column_names == list(expected.var_names)
    assert js.load(path, layer="mod/mod1").fields[0].shape == (100, 20)


def test_a_dask_array_is_read_by_chunks():
    dask = pytest.importorskip("dask.array")
    X = sp.csr_matrix(random_csr(0))
    lazy = anndata.AnnData(dask.from_array(X, (15, -1), asarray=False))
    assert_array_equal(array(js.from_anndata(lazy)), X.toarray())


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"fletcher32": True}, {"dtype": ">f4"}])
def test_chunks_inflate_as_h5py_reads_them(options, h5ad, monkeypatch):
    monkeypatch.setattr(contents, "BLOCK_ENTRIES", 170)
    X = random_csr(0)
    anndata.AnnData(sp.csr_matrix(X)).write_h5ad(h5ad)
    X.data[:64] = 7
    with h5py.File(h5ad, "r+") as file:
        del file["X/data"]
        layout = {"chunks": (64,), "compression": "gzip", "fillvalue": 7, "dtype": "f4"} | options
        file.create_dataset("X/data", (X.nnz,), **layout)[64:] = X.data[64:]
    assert_array_equal(array(js.load(h5ad)), X.toarray())


def test_numbers_are_refused_as_the_names_of_a_10x_file(tmp_path):
    arrays = {"data": [1, 2], "indices": [0, 1], "indptr": [0, 1, 2], "shape": [2, 2]}
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_group("matrix").update(arrays | {"barcodes": [b"a", b"b"], "genes": [7, 8]})
    with pytest.raises(ValueError, match=r"a\.h5: .*string"):
        js.load(path)


def test_a_genome_is_chosen_from_the_one_matrix_of_cell_ranger_3(tmp_path):
    arrays = {"data": [1, 2, 3], "indices": [0, 1, 2], "indptr": [0, 2, 3], "shape": [3, 2]}
    names = {"barcodes": ["x", "y"], "features/id": ["a", "b", "c"]}
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_group("matrix").update(arrays | names)
        file["matrix/features/genome"] = ["hg19", "mm10", "mm10"]
    mouse = js.load(path, layer="mm10")
    assert array(mouse).tolist() == [[2, 0], [0, 3]]
    assert mouse.column_names == ["b", "c"]
    with pytest.raises(ValueError, match=r"genomes with layer=: \['hg19', 'mm10'\]"):
        js.load(path, layer="rat")


def test_labels_in_a_mudatas_shared_obs_are_found_by_cell_name(tmp_path):
    import pandas as pd

    shared = pd.DataFrame({"type": pd.Categorical([*"TBNB"]), "rna:depth": 1}, index=[*"zwyx"])
    with h5py.File(path := tmp_path / "a.h5mu", "w") as file:
        anndata.io.write_elem(file, "obs", shared)
        anndata.io.write_elem(file.create_group("mod"), "rna", cells())
    dataset = js.load(path, layer="mod/rna", labels="type")
    assert [dataset.classes[code] for code in dataset.fields[1]] == ["B", "N", "T"]
    assert list(js.load(path, layer="mod/rna", fields=["X", "obs/*"]).fields) == ["X", "type"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(zarr.__version__ < "3", reason="writes with zarr 3")
@pytest.mark.parametrize("place", ["uns/odd", "layers/odd", "obs/odd"])
def test_a_zarr_array_of_an_unknown_type_matters_only_if_it_is_read(place, tmp_path):
    path = tmp_path / "a.zarr"
    cells().write_zarr(path)
    zarr.open_group(path, use_consolidated=False).create_array(place, shape=(3,), dtype="u2")
    zarr.consolidate_metadata(path)
    for file in path.rglob("*"):
        if file.name in (".zarray", ".zmetadata", "zarr.json"):
            text = file.read_text()
            file.write_text(text.replace('"<u2"', '"odd"').replace('"uint16"', '"odd"'))
    assert_array_equal(array(js.load(path)), A.toarray())
