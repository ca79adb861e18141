"""Parquet files and Arrow tables, against SciPy's reading of the same lists."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_array_equal

import jitsparse as js
from jitsparse._io import parquet
from jitsparse._io.survey import describe_file
from tests.support import DATA, needs_data

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

PAIR = ["genes:counts"]


@pytest.fixture(params=["arrow", "file", "folder", "converted"])
def read(request, tmp_path, monkeypatch):
    """Return a function that makes a dataset of a table, in each of the ways that there are."""
    monkeypatch.setattr(parquet, "PIECE_ENTRIES", 7)

    def read_table(table, **options):
        if request.param == "arrow":
            return js.from_arrow(table, **options)
        path = tmp_path / "data"
        if request.param == "file":
            pq.write_table(table, path, row_group_size=5)
            return js.load(path, **options)
        path.mkdir(exist_ok=True)
        middle = len(table) // 2
        pq.write_table(table.slice(middle), path / "part-1.parquet")
        pq.write_table(table.slice(0, middle), path / "part-0.parquet")
        if request.param == "folder":
            return js.load(path, **options)
        js.convert(path, tmp_path / "out.npz", packed=True, **options)
        return js.load(tmp_path / "out.npz")

    return read_table


def dense(dataset, key):
    return dataset.fields[key].to_dense().tolist()


@pytest.mark.parametrize("seed", range(4))
def test_lists_in_any_order_and_with_repeats_match_scipy(read, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 6, 30)
    indptr = np.append(0, lengths.cumsum())
    indices = rng.integers(0, 9, indptr[-1]).astype(["i4", "i8", "u2", "u1"][seed])
    values = rng.integers(1, 5, indptr[-1]).astype(["f4", "i8", "f8", "i4"][seed])
    lists = pa.LargeListArray if seed % 2 else pa.ListArray
    whole = pa.table(
        {"genes": lists.from_arrays(indptr, indices), "counts": lists.from_arrays(indptr, values)}
    )
    table = pa.concat_tables([whole.slice(3, 10), whole.slice(13)])
    expected = sp.csr_array((values, indices, indptr), (30, 12)).toarray()[3:]

    dataset = read(table, fields=PAIR, n_features=12)
    assert dense(dataset, "genes") == expected.tolist()
    assert dataset.fields["genes"].dtype == torch.from_numpy(values).dtype


def test_a_list_of_columns_alone_is_as_wide_as_it_needs(read):
    table = pa.table({"tags": [[1], None, [], [0, 1, 1], [4]]})
    expected = [[0, 1, 0, 0, 0], [0] * 5, [0] * 5, [1, 2, 0, 0, 0], [0, 0, 0, 0, 1]]
    assert dense(read(table, fields=["tags:1"]), "tags") == expected


def test_every_kind_of_column_becomes_a_field(read):
    table = pa.table(
        {
            "vector": [{"indices": [2], "values": [5.0]}, None, {"indices": [0], "values": [1.0]}],
            "count": [1, 2, 3],
            "gaps": [1, None, 3],
            "flag": [True, False, True],
            "donor": ["z", None, "é"],
            "latent": [[1.0, 2.0], [3.0, None], [5.0, 6.0]],
            "image": [[[1, 2]], [[3, 4]], [[5, 6]]],
            "day": np.array(["2026-01-02", "2026-01-01", "2026-01-02"], "M8[D]"),
        }
    )
    dataset = read(table)
    fields = dataset.fields
    assert list(fields) == table.column_names
    assert dense(dataset, "vector") == [[0, 0, 5], [0, 0, 0], [1, 0, 0]]
    assert (fields["count"].tolist(), fields["flag"].tolist()) == ([1, 2, 3], [True, False, True])
    assert_array_equal(fields["gaps"], [1, np.nan, 3])
    assert_array_equal(fields["latent"], [[1, 2], [3, np.nan], [5, 6]])
    assert fields["image"].tolist() == [[[1, 2]], [[3, 4]], [[5, 6]]]
    assert (fields["donor"].tolist(), fields["day"].tolist()) == ([0, -1, 1], [1, 0, 1])
    assert dataset.categories == {"donor": ["z", "é"], "day": ["2026-01-01", "2026-01-02"]}


def test_chunks_with_dictionaries_of_their_own_share_their_codes(read):
    chunks = [pa.array(names).dictionary_encode() for names in (["b", "a"], ["c", None, "b"])]
    dataset = read(pa.table({"donor": pa.chunked_array(chunks)}))
    names = [*dataset.categories["donor"], None]
    assert [names[code] for code in dataset.fields["donor"].tolist()] == ["b", "a", "c", None, "b"]


def test_a_table_of_no_rows_is_a_dataset_of_none(read):
    table = pa.table({"genes": [[1]], "counts": [[1.0]], "donor": ["a"]}).slice(0, 0)
    dataset = read(table, fields=[*PAIR, "donor"], n_features=3)
    assert dataset.fields["genes"].shape == (0, 3)


@pytest.mark.parametrize(
    ("genes", "counts", "problem"),
    [
        ([0, 1], [1], "it lists 2 columns, but 1 values"),
        (None, [1], "it lists 0 columns, but 1 values"),
        ([0, None], [1, 1], "it lists a null column"),
        ([0, -2], [1, 1], "it lists the negative column -2"),
        ([0, 5], [1, 1], "it lists column 5, but there are only 5"),
    ],
)
def test_a_bad_row_is_named(read, genes, counts, problem):
    table = pa.table({"genes": [[0, 1]] * 9 + [genes], "counts": [[1, 1]] * 9 + [counts]})
    where = r"column 'genes'(, row 9| of .*part-1.parquet, row 4)"
    with pytest.raises(ValueError, match=f"{where}: {problem}"):
        read(table, fields=PAIR, n_features=5)


@pytest.mark.parametrize(
    ("column", "fields", "message"),
    [
        ([[1, 2], [1, 2], [1]], None, "row [12]: the list has 1 items.*'COLUMNS:VALUES'"),
        ([["a"], ["b"]], None, "must list numbers"),
        ([["a"], ["b"]], ["x:1"], "must list columns by number"),
        ([[0.5], [1.0]], ["x:1"], "must list columns by number"),
        ([1, 2], ["x:1"], "must hold lists"),
        ([{"a": 1}, {"a": 2}], None, "no field can hold"),
        ([2**60 + 1, None], None, "fill the nulls"),
        ([1, 2], ["y"], r"it has no 'y'; choose fields from \['x'\]"),
        ([[1], [2]], ["x", "x:1"], "collide"),
    ],
)
def test_a_column_that_is_no_field_is_refused_with_advice(read, column, fields, message):
    with pytest.raises(ValueError, match=message):
        read(pa.table({"x": column}), fields=fields)


def test_vectors_of_two_sizes_are_refused(read):
    vectors = [{"size": size, "indices": [0], "values": [1.0]} for size in (3, 3, 4)]
    with pytest.raises(ValueError, match="size 4, and the first has size 3"):
        read(pa.table({"x": vectors}))


def test_arrays_are_shared_and_never_written_to():
    values, latent = np.array([1, 2, 3], np.float32), np.ones(4)
    table = pa.table(
        {
            "genes": pa.ListArray.from_arrays([0, 1, 3], np.array([4, 0, 2], np.int32)),
            "counts": pa.ListArray.from_arrays([0, 1, 3], values),
            "latent": pa.FixedSizeListArray.from_arrays(latent, 2),
        }
    )
    fields = js.from_arrow(table, fields=[*PAIR, "latent"]).fields
    values[0] = latent[0] = 7
    assert fields["genes"].to_dense()[0, 4] == fields["latent"][0, 0] == 7


def test_a_polars_frame_and_arrow_arrays_are_datasets_too():
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"tags": [[1], [0, 2]], "user": ["b", "a"]})
    frame = frame.with_columns(kind=polars.col("user").cast(polars.Categorical))
    dataset = js.from_arrow(frame, fields=["tags:1", "user", "kind"])
    assert dense(dataset, "tags") == [[0, 1, 0], [1, 0, 1]]
    assert sorted(dataset.categories["kind"]) == dataset.categories["user"] == ["a", "b"]

    vectors = pa.array([{"indices": [1], "values": [2.0]}] * 2)
    dataset = js.SparseDataset(vectors, pa.array(["b", "a"]), pa.chunked_array([[1], [2]]))
    x, codes, numbers = dataset[:]
    assert (x.to_dense().tolist(), codes.tolist(), numbers.tolist()) == (
        [[0, 2]] * 2,
        [1, 0],
        [1, 2],
    )
    assert dataset.classes == ["a", "b"]
    with pytest.raises(TypeError, match="Arrow stream"):
        js.from_arrow("data.parquet")
    with pytest.raises(TypeError, match="from_arrow"):
        js.save(frame, "frame.npz")


@needs_data
def test_spark_mixes_dense_and_sparse_vectors_in_its_partitions():
    dataset = js.load(DATA / "spark_assembled")
    assert dense(dataset, "features") == [[1, 2, 3, 4], [0, 0, 0, 5], [0, 0, 0, 0], [7, 0, 8, 9]]
    assert dataset.fields["features"].nnz == 8
    assert dataset.fields["day"].tolist() == [0, 0, 1, 1]
    assert dataset.categories == {"day": ["a", "b"]}
    assert "features" in describe_file(DATA / "spark_assembled")


@needs_data
def test_labels_give_tuples_of_sparks_vectors():
    dataset = js.load(DATA / "spark_banking77", labels="category")
    x, _ = dataset.fields
    assert (x.shape, x.nnz, len(dataset.classes)) == ((10_003, 2341), 114_242, 77)


@pytest.fixture
def folder(tmp_path):
    table = pa.table({"genes": [[row] for row in range(500)], "counts": [[1.5]] * 500})
    folder = tmp_path / "shards"
    folder.mkdir()
    for name in "a.parquet", "b.parquet":
        pq.write_table(table, folder / name, compression="none", write_page_checksum=True)
    (folder / "README.md").write_text("These are counts.")
    return folder


@pytest.mark.parametrize("damage", ["cut", "emptied", "flipped"])
def test_a_damaged_file_is_named_and_not_left_out(folder, damage):
    stored = bytearray((folder / "b.parquet").read_bytes())
    stored[1000] ^= 1
    kept = {"cut": stored[:-9], "emptied": b"", "flipped": stored}[damage]
    (folder / "b.parquet").write_bytes(kept)
    with pytest.raises(ValueError, match=r"b\.parquet is damaged"):
        js.load(folder, fields=PAIR)


def test_a_file_that_lacks_a_column_is_named(folder):
    pq.write_table(pa.table({"genes": [[1]]}), folder / "c.parquet")
    with pytest.raises(ValueError, match=r"c\.parquet.*'counts'"):
        js.load(folder, fields=PAIR)
    assert len(js.load(folder, fields=["genes:1"])) == 1001


def test_a_table_whose_log_may_have_deleted_files_is_refused(folder):
    (folder / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="deleted rows"):
        js.load(folder, fields=PAIR)


def test_files_of_other_widths_convert_to_one_and_are_never_replaced(folder, tmp_path):
    pq.write_table(pa.table({"genes": [[900]], "counts": [[2.0]]}), tmp_path / "wide.parquet")
    js.convert([folder, tmp_path / "wide.parquet"], tmp_path / "all.npz", fields=PAIR, packed=True)
    matrix = js.load(tmp_path / "all.npz").fields["genes"]
    assert (matrix.shape, matrix.sum().item()) == ((1001, 901), 1502)
    with pytest.raises(ValueError, match="holds Parquet data"):
        js.save(matrix, tmp_path / "wide.parquet")
