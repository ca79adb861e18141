"""No damaged byte of a stored file reaches the user, and a file that changes is noticed."""

import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import scipy.sparse
import torch

import jitsparse as js
from jitsparse._ops import rows as row_batches
from jitsparse._runtime import verifying
from tests.support import ROOT, A, needs_posix, random_csr

X = random_csr(0, 2000, 100)
NAMES = [f"cell {row}" for row in range(X.shape[0])]
STORAGES = {"plain": {}, "compact": {"compact": True}, "packed": {"packed": True}}
DAMAGED = r"data\.npz is damaged"
CHANGED = r"data\.npz: the file has changed"


def save(path, matrix=X, **options):
    dataset = js.SparseDataset(matrix, np.arange(X.shape[0]))
    dataset.row_names = NAMES
    js.save(dataset, path, **options)
    return path


@pytest.fixture(params=STORAGES)
def storage(request):
    return STORAGES[request.param]


@pytest.fixture
def path(storage, tmp_path):
    return save(tmp_path / "data.npz", **storage)


def middle_of(path, member):
    """Return the position in the file of the middle element of a member."""
    with np.load(path) as file:
        array = file[member]
    contents = path.read_bytes()
    start = contents.index(array.tobytes(), contents.index(f"{member}.npy".encode()))
    return start + len(array) // 2 * array.itemsize


def entries_member(storage):
    return "packed" if storage.get("packed") else "data"


def flip(path, position, bit=0):
    with open(path, "r+b") as file:
        file.seek(position)
        (byte,) = file.read(1)
        file.seek(position)
        file.write(bytes([byte ^ (1 << bit)]))


def as_release_0_4(path):
    """Hide a file's check values, which leaves it with only the CRCs that older files have."""
    path.write_bytes(path.read_bytes().replace(b"checks.npy", b"unused.npy"))


def through_a_loader(dataset, folder):
    batches = js.SparseLoader(dataset, 64, shuffle=True, layout="dense", seed=0)
    return [field.tolist() for batch in batches for field in batch]


def through_a_view_of_columns(dataset, folder):
    return through_a_loader(dataset.select(columns=[5, 3]), folder)


def a_few_rows_saved(dataset, folder):
    js.save(dataset.select(slice(None, None, 97)), folder / "few.npz")
    few = js.load(folder / "few.npz")
    return few.fields[0].to_dense().tolist(), few.fields[1].tolist(), list(few.row_names)


def single_elements(dataset, folder):
    rows = np.arange(0, X.shape[0], 50)
    matrix = dataset.select(fields=0).fields[0]
    return matrix[rows, rows % 100].tolist(), matrix.indptr.tolist(), dataset.row_names[rows]


def whole_fields(dataset, folder):
    matrix, labels = dataset.fields
    return js.matmul_topk(matrix, torch.eye(100), 3).values.tolist(), labels.tolist()


READS = [
    through_a_loader,
    through_a_view_of_columns,
    a_few_rows_saved,
    single_elements,
    whole_fields,
]


@pytest.mark.parametrize("is_old", [False, True], ids=["pages", "members"])
@pytest.mark.parametrize("read", READS)
def test_a_flipped_bit_gives_an_error_or_the_right_values(read, is_old, path, tmp_path):
    if is_old:
        as_release_0_4(path)
    expected = read(js.load(path), tmp_path)
    rng = np.random.default_rng(0)
    errors = []
    for position in rng.integers(0, path.stat().st_size, 20).tolist():
        bit = int(rng.integers(8))
        flip(path, position, bit)
        try:
            assert read(js.load(path), tmp_path) == expected
        except ValueError as error:
            errors.append(str(error))
        flip(path, position, bit)
    assert errors
    assert all("data.npz" in error for error in errors)


def test_only_the_pages_that_are_read_are_verified(path, storage):
    flip(path, middle_of(path, entries_member(storage)))
    dataset = js.load(path)
    assert dataset[0][0].to_dense().tolist() == X[[0]].toarray()[0].tolist()
    with pytest.raises(ValueError, match=DAMAGED):
        dataset[:]


def test_a_damaged_file_is_named_among_many(path, storage, tmp_path):
    others = [js.load(save(tmp_path / f"{name}.npz", **storage)) for name in "ab"]
    flip(path, middle_of(path, "field1_array"))
    with pytest.raises(ValueError, match=DAMAGED):
        list(js.SparseLoader(js.concat([others[0], js.load(path), others[1]]), 500, shuffle=True))


def test_every_way_to_a_plain_matrixs_values_verifies_them(tmp_path):
    path = save(tmp_path / "data.npz")
    flip(path, middle_of(path, "data"))
    matrix = js.load(path).fields[0]
    rows = np.arange(X.shape[0])
    for read in (
        matrix.sum,
        matrix.to_dense,
        matrix.to_scipy,
        matrix.double,
        lambda: matrix.values,
        lambda: matrix * 2,
        lambda: matrix[rows],
        lambda: matrix[rows, rows % 100],
        lambda: matrix.sample(1, rows),
        lambda: matrix @ torch.ones(100),
        lambda: pickle.dumps(matrix),
    ):
        with pytest.raises(ValueError, match=DAMAGED):
            read()


@pytest.mark.slow
def test_compiled_code_verifies_a_mapped_matrix(tmp_path):
    path = save(tmp_path / "data.npz")
    compiled = torch.compile(
        lambda matrix: matrix.log1p().values, fullgraph=True, backend="aot_eager"
    )
    assert compiled(js.load(path).fields[0]).shape == (X.nnz,)
    flip(path, middle_of(path, "data"))
    with pytest.raises(ValueError, match=DAMAGED):
        compiled(js.load(path).fields[0])


def test_a_write_into_a_mapped_matrix_is_no_damage(tmp_path):
    path = save(tmp_path / "data.npz")
    dataset = js.load(path)
    dataset.fields[0].values.mul_(2)
    os.utime(path, (0, 0))  # so that every page is verified again
    js.save(dataset, tmp_path / "doubled.npz")
    assert js.load(tmp_path / "doubled.npz").fields[0].sum() == 2 * X.sum()


@pytest.mark.parametrize("name", ["version3.npz", "packed4.npz"])
def test_damage_to_the_packed_rows_of_an_older_file_is_noticed(name, tmp_path):
    path = shutil.copy(ROOT / "tests" / "stored" / name, tmp_path / "data.npz")
    with zipfile.ZipFile(path) as file:
        n_bytes = len(np.load(file.open("packed.npy")))
    flip(path, middle_of(path, "packed") - n_bytes // 2 + 3)
    with pytest.raises(ValueError, match=r"data\.npz"):
        js.load(path)[0]


def test_the_check_values_are_those_of_the_manual(path):
    contents = path.read_bytes()
    with zipfile.ZipFile(path) as file:
        checked = contents[: file.getinfo("checks.npy").header_offset]
    expected = []
    for page, start in enumerate(range(0, len(checked), 4096)):
        data = checked[start : start + 4096]
        words = np.frombuffer(data + bytes(-len(data) % 4), "<u4")
        bits = words + np.arange(1, len(words) + 1, dtype=np.uint32) * np.uint32(0x9E3779B9)
        bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
        expected.append((page + int((bits ^ (bits >> 15)).sum())) % 2**32)
    with np.load(path) as file:
        assert file["checks"].tolist() == expected


def test_a_long_verification_shows_its_progress(tmp_path, monkeypatch, capsys):
    path = save(tmp_path / "data.npz")
    as_release_0_4(path)
    monkeypatch.setattr(verifying, "PIECE", 10_000)
    monkeypatch.setattr(verifying, "QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    js.load(path)[0]
    assert "verifying data.npz" in capsys.readouterr().err


def copy_another_over(path, storage):
    shutil.copyfile(save(path.with_name("new.npz"), X[::-1], **storage), path)


def save_a_small_one_over(path, storage):
    scipy.sparse.save_npz(path, A)


@needs_posix
@pytest.mark.parametrize("overwrite", [copy_another_over, save_a_small_one_over])
def test_a_file_that_is_overwritten_while_it_is_open_raises(overwrite, path, storage, monkeypatch):
    monkeypatch.setattr(row_batches, "LAUNCH_BYTES", 1)
    dataset, unread = js.load(path), js.load(path)
    matrix, pickled = dataset.fields[0], pickle.dumps(dataset)
    batches = iter(js.SparseLoader(dataset, 64))
    next(batches)
    overwrite(path, storage)
    for read in (
        lambda: next(batches),
        lambda: dataset[0],
        lambda: unread[0],
        lambda: repr(unread),
        lambda: dataset.fields,
        lambda: dataset.row_names[-1],
        lambda: matrix.indptr,
        matrix.sum,
        lambda: pickle.loads(pickled),
    ):
        with pytest.raises(ValueError, match=CHANGED):
            read()


@needs_posix
def test_a_page_that_changes_after_it_was_verified_is_noticed(path, storage):
    dataset = js.load(path)
    dataset[:]
    flip(path, middle_of(path, entries_member(storage)))
    os.utime(path, (0, 0))  # the clock may not have moved since the file was saved
    with pytest.raises(ValueError, match=DAMAGED):
        dataset[:]


@needs_posix
def test_a_file_is_known_by_its_content(path, storage, tmp_path):
    dataset = js.load(path)
    expected, pickled = through_a_loader(dataset, tmp_path), pickle.dumps(dataset)
    os.utime(path, (0, 0))
    shutil.copyfile(shutil.copy(path, tmp_path / "copy.npz"), path)
    assert through_a_loader(pickle.loads(pickled), tmp_path) == expected
    save(path, X[::-1], **storage)  # which replaces the file, and leaves the old one mapped
    assert through_a_loader(dataset, tmp_path) == expected


@needs_posix
def test_a_checkpoint_holds_the_values_of_a_mapped_buffer(path, tmp_path):
    torch.save({"graph": js.load(path).fields[0]}, tmp_path / "model.pt")
    path.unlink()
    graph = torch.load(tmp_path / "model.pt")["graph"]
    assert (graph.to_scipy() != X).nnz == 0


def test_a_dataset_that_makes_its_own_samples_is_not_saved_as_its_fields(tmp_path):
    class Doubled(js.SparseDataset):
        def __getitem__(self, row):
            return 2 * super().__getitem__(row)[0]

    with pytest.raises(TypeError, match="makes its own samples"):
        js.save(Doubled(A), tmp_path / "a.npz")
