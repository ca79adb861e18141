"""Saving pieces as they come, against saving the whole."""

import weakref
import zipfile

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_array_equal

import jitsparse as js
from tests.support import random_csr

STORAGES = [{}, {"compact": True}, {"packed": True}]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.npz"


def contents(dataset):
    """Return a dict dataset's types and values."""
    batch = dataset[:]
    return {
        key: (value.dtype, value.to_dense().tolist()) if torch.is_tensor(value) else value
        for key, value in batch.items()
    }


@pytest.mark.parametrize("options", STORAGES)
@pytest.mark.parametrize("layout", ["matrix", "coo"])
@pytest.mark.parametrize("latent_width", [1, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_stream_of_batches_is_saved_as_the_whole_is(path, options, layout, latent_width, dtype):
    generator = torch.Generator().manual_seed(0)
    dataset = js.SparseDataset(
        {
            "text": [f"row {row}" for row in range(23)],
            "X": js.as_csr(random_csr(0, 23, 40, np.float32), dtype=dtype),
            "latent": torch.randn(23, latent_width, generator=generator).to(dtype),
            "tags": js.as_csr(random_csr(1, 23, 5, np.float32)),
            "label": np.arange(23),
        }
    )
    js.save(js.SparseLoader(dataset, 5, layout=layout), path, **options)
    assert contents(js.load(path)) == contents(dataset)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    if not options:
        assert_array_equal(sp.load_npz(path).toarray(), dataset[:]["X"].to_dense().float())
    assert list(path.parent.iterdir()) == [path]


def test_pieces_on_any_device_lose_their_gradients(path, device):
    weight = torch.ones(3, 2, device=device, requires_grad=True)
    matrix = js.as_csr(np.eye(3, dtype=np.float32), device=device)

    def batches():
        for scale in 1, 2:
            scores = matrix @ weight * scale
            assert scores.requires_grad
            yield scores, matrix * scores[:, :1]

    js.save(batches(), path, packed=True)
    scores, scaled = js.load(path).fields
    assert scores[:, 0].tolist() == scaled.sum(1).tolist() == [1, 1, 1, 2, 2, 2]


def test_one_piece_is_held_at_a_time(path):
    earlier = []

    def batches():
        for _ in range(4):
            assert all(reference() is None for reference in earlier)
            scores = np.ones((2, 3))
            earlier.append(weakref.ref(scores))
            yield {"scores": scores, "X": sp.csr_array(scores)}
            del scores

    js.save(batches(), path, packed=True)
    assert len(js.load(path)) == 8


def named(values, columns, kind, row):
    dataset = js.SparseDataset({"X": js.as_csr([values]), "type": np.zeros(1, np.int8)})
    dataset.column_names, dataset.row_names, dataset.classes = list(columns), [row], [kind]
    return dataset


@pytest.mark.parametrize("options", STORAGES)
def test_datasets_keep_their_names_and_are_lined_up_by_them(path, options):
    js.save([named([1, 2], "pq", "T", "é"), named([4, 3], "qp", "B", "b")], path, **options)
    loaded = js.load(path)
    assert loaded.fields["X"].to_dense().tolist() == [[1, 2], [3, 4]]
    assert (loaded.column_names, loaded.row_names) == (["p", "q"], ["é", "b"])
    assert (loaded.fields["type"].tolist(), loaded.classes) == ([0, 1], ["T", "B"])


def test_rows_that_a_join_filled_in_stay_missing(path):
    pytest.importorskip("anndata")
    first = named([1, 2], "pq", "T", "a")
    joined = js.concat([first.with_fields(age=[3]), first], join="outer")
    js.save([joined, joined], path)
    assert js.load(path).to_anndata().obs["age"].isna().tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    "misfit",
    [
        {"x": torch.ones(2, 4)},
        {"x": torch.ones(2, 3, dtype=torch.float64)},
        {"x": torch.ones(2, 3).to_sparse()},
        {"y": torch.ones(2, 3)},
        {"x": torch.ones(2, 3), "y": [1, 2]},
        (torch.ones(2, 3),),
    ],
)
def test_a_piece_that_does_not_fit_raises_and_leaves_the_old_file(path, misfit):
    js.save(sp.eye_array(3), path)
    old_bytes = path.read_bytes()
    with pytest.raises(ValueError, match="piece 1"):
        js.save([{"x": torch.ones(2, 3)}, misfit], path)
    assert path.read_bytes() == old_bytes
    assert list(path.parent.iterdir()) == [path]


def test_an_error_of_the_generator_comes_through_and_leaves_nothing(path):
    def batches():
        yield torch.ones(2), sp.eye_array(2)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        js.save(batches(), path, packed=True)
    assert list(path.parent.iterdir()) == []


def test_empty_pieces_are_skipped_but_no_piece_is_refused(path):
    js.save([([],), ([1, 2],), ([],), ([3],)], path)
    assert js.load(path).fields[0].tolist() == [1, 2, 3]
    js.save([(torch.ones(0, 3),)], path)
    assert js.load(path).fields[0].shape == (0, 3)
    with pytest.raises(ValueError, match="nothing to save"):
        js.save([], path)


def test_a_matrix_is_a_dataset_of_one_field_and_so_is_each_of_a_stream(path):
    matrix = random_csr(0, 6, 4, np.float32)
    for source in matrix, js.as_csr(matrix), (matrix[start : start + 2] for start in (0, 2, 4)):
        js.save(source, path)
        (loaded,) = js.load(path).fields
        assert_array_equal(loaded.to_dense(), matrix.toarray())
        del loaded  # Windows cannot replace a mapped file
    for fields in (matrix, matrix), {"X": matrix}:
        with pytest.raises(TypeError, match="SparseDataset"):
            js.save(fields, path)
