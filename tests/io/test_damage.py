"""Damage to a stored file is noticed, and never written into a new one."""

import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch

import jitsparse as js
from jitsparse._io import archive
from tests.support import ROOT, random_csr

X = random_csr(0, 2000, 100)


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """Keep `load` from verifying every member at once, as it does for small ones."""
    monkeypatch.setattr(archive, "VERIFIED", 0)
    monkeypatch.setattr(zipfile.ZipExtFile, "MIN_READ_SIZE", 1)


def saved(folder, **options):
    dataset = js.SparseDataset(X, np.arange(X.shape[0]))
    dataset.row_names = [f"cell {row}" for row in range(X.shape[0])]
    js.save(dataset, folder / "data.npz", **options)
    return folder / "data.npz"


def start_of(path, member):
    """Return where in the file the data of a member begins, and its array."""
    with np.load(path) as file:
        array = file[member]
    contents = path.read_bytes()
    return contents.index(array.tobytes(), contents.index(f"{member}.npy".encode())), array


def flip(path, position, bit=0):
    with open(path, "r+b") as file:
        file.seek(position)
        (byte,) = file.read(1)
        file.seek(position)
        file.write(bytes([byte ^ (1 << bit)]))


@pytest.mark.parametrize("layout", ["matrix", "dense"])
@pytest.mark.parametrize("columns", [None, [5, 3]])
def test_any_flipped_bit_of_a_packed_row_names_the_file_and_the_row(layout, columns, tmp_path):
    path = saved(tmp_path, packed=True)
    (start, _), (_, offsets) = start_of(path, "packed"), start_of(path, "offsets")
    rng = np.random.default_rng(0)
    for position, bit in zip(rng.integers(0, offsets[-1], 75), rng.integers(0, 8, 75), strict=True):
        row = np.searchsorted(offsets, position, side="right") - 1
        flip(path, start + position, int(bit))
        loader = js.SparseLoader(js.load(path).select(columns=columns), 256, layout=layout)
        with pytest.raises(ValueError, match=rf"data\.npz is damaged: row {row} "):
            list(loader)
        flip(path, start + position, int(bit))


@pytest.mark.parametrize(
    ("member", "options"),
    [
        ("data", {}),
        ("data", {"compact": True}),
        ("packed", {"packed": True}),
        ("indptr", {"packed": True}),
        ("field1_array", {"packed": True}),
        ("row_names_text", {}),
    ],
)
def test_a_damaged_member_is_not_copied_into_a_new_file(member, options, tmp_path):
    path = saved(tmp_path, **options)
    output = tmp_path / "out.npz"
    start, array = start_of(path, member)
    flip(path, start + len(array) // 2 * array.itemsize)
    for copy in (
        lambda: js.convert(path, output),
        lambda: js.save(js.load(path), output, packed=True),
        lambda: js.save(pickle.loads(pickle.dumps(js.load(path))), output),
        lambda: js.save(js.load(path).select(slice(300, None)), output),
    ):
        with pytest.raises(ValueError, match=r"data\.npz is damaged"):
            copy()
    assert not output.exists()


def test_whatever_reads_a_whole_matrix_verifies_it(tmp_path):
    path = saved(tmp_path)
    flip(path, start_of(path, "data")[0] + 4000)
    dataset = js.load(path)
    matrix = dataset.fields[0]
    assert matrix[[0, 1]].shape == (2, 100)
    for read in matrix.sum, matrix.to_dense, matrix.to_scipy, lambda: matrix @ torch.ones(100):
        with pytest.raises(ValueError, match=r"data\.npy fails its checksum"):
            read()
    with pytest.raises(ValueError, match=r"data\.npy fails its checksum"):
        dataset[:]


def test_a_write_into_a_mapped_matrix_is_no_damage(tmp_path):
    dataset = js.load(saved(tmp_path))
    dataset.fields[0].values.mul_(2)
    js.save(dataset, tmp_path / "doubled.npz")
    assert js.load(tmp_path / "doubled.npz").fields[0].sum() == 2 * X.sum()


def test_a_damaged_packed_file_of_release_0_3_is_not_converted(tmp_path):
    path = shutil.copy(ROOT / "tests" / "stored" / "version3.npz", tmp_path / "old.npz")
    flip(path, start_of(path, "packed")[0] + 20)
    with pytest.raises(ValueError, match=r"old\.npz is damaged"):
        js.convert(path, tmp_path / "out.npz")
