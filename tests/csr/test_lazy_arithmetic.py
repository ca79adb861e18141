"""Arithmetic on a large lazy matrix reads nothing, and gives what it would give in memory."""

import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import jitsparse as js
from jitsparse._csr import sources
from jitsparse._data import field
from tests.support import LAYOUTS, random_csr

pytestmark = pytest.mark.filterwarnings("error:this reads all")

X = random_csr(0, 90, 50)
BY_ROW = torch.linspace(0.5, 2, 90)[:, None]
BY_COLUMN = np.linspace(1, 3, 50)
STEPS = [
    lambda A: A * BY_ROW,
    lambda A: BY_ROW * A,
    lambda A: A / BY_COLUMN,
    lambda A: A * (BY_ROW * torch.from_numpy(BY_COLUMN)),
    lambda A: 0.5 * A,
    lambda A: torch.log1p(A.abs()),
    lambda A: -(A**2) / 50,
    lambda A: A.clamp(max=20 * BY_ROW),
    lambda A: A.double(),
    lambda A: (A > 3 * BY_ROW).float(),
    lambda A: torch.nn.functional.normalize(A),
]


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(sources, "LARGE", 900)
    monkeypatch.setattr(field, "BLOCK_BYTES", 3000)


@pytest.fixture
def atlas(tmp_path):
    dataset = js.SparseDataset({"X": X, "row": np.arange(90)})
    dataset.column_names = [f"gene {number:02}" for number in range(50)]
    js.save(dataset, tmp_path / "atlas.npz", packed=True)
    return js.load(tmp_path / "atlas.npz")


def random_program(seed, matrix):
    for step in np.random.default_rng(seed).integers(len(STEPS), size=3):
        matrix = STEPS[step](matrix)
    return matrix


@pytest.mark.parametrize("seed", range(25))
def test_random_programs_match_dense_torch(seed, atlas):
    lazy = random_program(seed, atlas.fields["X"])
    expected = random_program(seed, torch.tensor(X.toarray()))
    tolerance = {"rtol": 1e-4, "atol": 1e-5}
    assert "lazy" in repr(lazy)
    assert lazy.nnz == lazy[:].nnz
    assert_close(lazy[[80, 3, 3]].to_dense(), expected[[80, 3, 3]], **tolerance)
    assert_close(lazy[5:, [7, 1]].to_dense(), expected[5:, [7, 1]], **tolerance)
    assert_close(lazy.var(0), expected.var(0), **tolerance)
    assert_close(lazy @ torch.ones(50, dtype=lazy.dtype), expected.sum(1), **tolerance)
    assert_close(
        pickle.loads(pickle.dumps(js.SparseDataset(lazy)))[:][0].to_dense(), expected, **tolerance
    )


@pytest.mark.parametrize("seed", range(8))
def test_the_result_is_a_field_that_can_be_selected_joined_saved_and_loaded(seed, atlas, tmp_path):
    computed = atlas.with_fields(X=random_program(seed, atlas.fields["X"]))
    rows, columns = np.random.default_rng(seed).permutation(180)[:70], [40, 2, 9]
    view = js.concat([atlas, computed]).select(rows, columns)
    dense = torch.tensor(X.toarray())
    expected = torch.cat([dense, random_program(seed, dense)])[rows][:, columns]
    js.save(view, tmp_path / "view.npz", packed=True)
    for dataset in view, pickle.loads(pickle.dumps(view)), js.load(tmp_path / "view.npz"):
        loaders = [js.SparseLoader(dataset, 16, layout=layout) for layout in LAYOUTS]
        for loader in *loaders, DataLoader(dataset, 16):
            assert_close(torch.cat([batch["X"].to_dense() for batch in loader]), expected)
        assert dataset[:0]["X"].shape == (0, 3)


def test_a_shuffled_loader_gives_each_row_its_own_factor(atlas):
    scaled = atlas.with_fields(X=atlas.fields["X"] * BY_ROW)
    for batch in js.SparseLoader(scaled, 16, shuffle=True, layout="dense"):
        assert_close(batch["X"], (torch.tensor(X.toarray()) * BY_ROW)[batch["row"]])


def test_nothing_is_read_until_rows_are_asked_for(atlas, monkeypatch):
    read = field.Field.read

    def read_no_rows(self, rows=None):
        assert len(rows) == 0
        return read(self, rows)

    monkeypatch.setattr(field.Field, "read", read_no_rows)
    logged = (atlas.fields["X"] * BY_ROW).log1p()
    assert "computed from rows packed in atlas.npz" in repr(atlas.with_fields(X=logged))


@pytest.mark.parametrize("kind", [torch.clone, np.array])
def test_a_later_write_to_an_operand_changes_nothing(kind, atlas):
    factors = kind(BY_ROW)
    scaled = atlas.fields["X"] * factors
    factors[:] = 0
    assert_close(scaled.sum(1), torch.tensor(X.sum(1)) * BY_ROW[:, 0])


def test_an_operand_that_needs_gradients_reads_it_all(atlas):
    factors = BY_ROW.clone().requires_grad_()
    with pytest.warns(UserWarning, match="reads all of a lazy matrix"):
        scaled = atlas.fields["X"] * factors
    scaled.sum().backward()
    assert factors.grad[:, 0].tolist() == X.sum(1).tolist()


def test_a_small_matrix_is_computed_at_once(atlas):
    assert "lazy" not in repr(atlas.select([0]).fields["X"] * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda A: A * torch.ones(90), r"\(90, 1\) for the rows"),
        (lambda A: A**0, "fill in the zeros"),
        (lambda A: A.clamp(min=BY_ROW - 1.9), "fill in the zeros"),
        (lambda A: A < 1, "fill in the zeros"),
    ],
)
def test_a_mistake_is_refused_at_once(call, message, atlas):
    with pytest.raises(ValueError, match=message):
        call(atlas.fields["X"])
