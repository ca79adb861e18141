import errno
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_array_equal

import jitsparse as js
from jitsparse._cli import main
from jitsparse._io import contents
from tests.support import (
    DATA,
    DTYPES,
    ROOT,
    A,
    dense,
    needs_data,
    needs_posix,
    random_csr,
    traced_memory,
)

X = random_csr(0, 500)


@pytest.fixture
def path(tmp_path):
    js.save(js.SparseDataset(X, np.arange(500)), tmp_path / "data.npz")
    return tmp_path / "data.npz"


def plain(batch):
    return {k: (v.dtype, dense(v).tolist()) if torch.is_tensor(v) else v for k, v in batch.items()}


def every_kind(dtype):
    return js.SparseDataset(
        {
            "text": ["é", None, {"a": [1.5]}],
            "x": js.as_csr(A, dtype=dtype),
            "targets": A.T,
            7: torch.arange(6).reshape(2, 3).T.to(dtype),
        }
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_everything_saved_comes_back(dtype, path):
    dataset = every_kind(dtype)
    js.save(dataset, path)
    loaded = js.load(path)
    assert plain(loaded[[2, 0, 2]]) == plain(dataset[[2, 0, 2]])
    assert_array_equal(sp.load_npz(path).toarray(), dense(dataset[:]["x"]))


def test_what_version_1_stored_still_opens():
    loaded = js.load(ROOT / "tests" / "stored" / "version1.npz")
    assert plain(loaded[:]) == plain(every_kind(torch.bfloat16)[:])
    assert loaded.classes == ["a", "b"]


def test_an_empty_dataset_keeps_its_shapes(path):
    js.save(js.SparseDataset(X[:0], np.zeros((0, 2))), path)
    assert [field.shape for field in js.load(path).fields] == [(0, 60), (0, 2)]


def test_a_saved_file_is_mapped_and_pickles_as_its_path(path):
    dataset = js.load(path)
    assert len(pickle.dumps(dataset)) < 1500
    x, y = next(iter(js.SparseLoader(dataset, 500, num_workers=1, multiprocessing_context="spawn")))
    assert_array_equal(dense(x), X[y.numpy()].toarray())


@pytest.mark.slow
def test_no_damaged_byte_goes_unnoticed_in_a_small_file(path):
    js.save(js.SparseDataset({"x": A, "y": [4, 5, 6]}), path)
    whole = path.read_bytes()
    expected = plain(js.load(path)[:])
    for position in range(len(whole)):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x10]) + whole[position + 1 :])
        try:
            batch = js.load(path)[:]
        except ValueError as error:
            batch = str(error)
        assert "data.npz" in batch or plain(batch) == expected


def test_a_repacked_file_is_read(path, tmp_path):
    np.savez_compressed(tmp_path / "small.npz", **np.load(path))
    assert_array_equal(dense(js.load(tmp_path / "small.npz")[:][0]), X.toarray())


def test_a_later_version_asks_for_an_upgrade(path):
    np.savez(path, jitsparse=np.frombuffer(b'{"version": 99}', np.uint8))
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        js.load(path)


@pytest.mark.parametrize("items", [[object()] * 3, [(1, 2)] * 3, [{1: 2}] * 3])
def test_what_json_would_change_is_refused(items, path):
    with pytest.raises(TypeError, match="field 1"):
        js.save(js.SparseDataset(A, items), path)


@needs_posix
def test_a_full_disk_or_a_kill_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        js.save(js.SparseDataset(A), path)
    assert list(path.parent.iterdir()) == [path]
    code = (
        "import os, sys, jitsparse as js; os.fsync = lambda _: os.kill(os.getpid(), 9);"
        "js.save(js.SparseDataset(js.as_csr([[1]])), sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == before


def run(*arguments):
    return main(["convert", *map(str, arguments)])


def test_convert_streams_and_renumbers_classes(tmp_path, monkeypatch, capsys):
    anndata = pytest.importorskip("anndata")
    monkeypatch.setattr(contents, "BLOCK_ENTRIES", 100)
    kinds = ["T", "B"] * 100, ["NK", "B", "B"] * 100
    for name, rows, kind in zip("ab", (X[:200].astype(np.int32), X[200:] / 2), kinds, strict=True):
        anndata.AnnData(sp.csr_matrix(rows), {"kind": kind}).write_h5ad(tmp_path / f"{name}.h5ad")
    assert run(tmp_path / "a.h5ad", tmp_path / "b.h5ad", tmp_path / "out.npz", "--labels=kind") == 0
    dataset = js.load(tmp_path / "out.npz")
    assert_array_equal(dense(dataset[:][0]), sp.vstack([X[:200], X[200:] / 2]).toarray())
    assert [dataset.classes[code] for code in dataset.fields[1]] == kinds[0] + kinds[1]
    assert capsys.readouterr().err == ""  # it is no terminal

    renamed = anndata.read_h5ad(tmp_path / "b.h5ad")
    renamed[:, ::-1].copy().write_h5ad(tmp_path / "b.h5ad")
    assert run(tmp_path / "a.h5ad", tmp_path / "b.h5ad", tmp_path / "other.npz") == 0
    assert torch.equal(js.load(tmp_path / "other.npz")[:][0].to_dense(), dataset[:][0].to_dense())


def test_convert_widens_svmlight(tmp_path):
    pytest.importorskip("sklearn")
    (tmp_path / "a").write_text("0,1 1:2")
    (tmp_path / "b").write_text("0,2 3:4")
    assert run(tmp_path / "a", tmp_path / "b", tmp_path / "out.npz", "--one-based") == 0
    x, y = js.load(tmp_path / "out.npz")[:]
    assert dense(x).tolist() == [[2, 0, 0], [0, 0, 4]]
    assert dense(y).tolist() == [[1, 1, 0], [1, 0, 1]]


@needs_data
def test_convert_joins_both_10x_formats(tmp_path, monkeypatch):
    pytest.importorskip("h5py")
    monkeypatch.setattr(contents, "BLOCK_ENTRIES", 1000)
    assert run(DATA / "10x_v3.h5", DATA / "10x_v3_mtx", tmp_path / "out.npz") == 0
    counts = dense(js.load(DATA / "10x_v3_mtx")[:][0])
    assert_array_equal(sp.load_npz(tmp_path / "out.npz").toarray(), np.vstack([counts, counts]))


def test_convert_leaves_nothing_but_its_output(path):
    source = path.with_name("scipy.npz")
    sp.save_npz(source, X)
    output = path.with_name("out.npz")
    js.convert([source, source], output)
    assert set(path.parent.iterdir()) == {path, source, output}


@pytest.mark.skipif(os.name != "nt", reason="needs Windows")
def test_windows_says_why_it_cannot_replace_a_mapped_file(path):
    with pytest.raises(PermissionError, match="open or mapped"):
        js.save(js.load(path), path)
    assert list(path.parent.iterdir()) == [path]


def test_convert_refuses_what_would_lose_data(path, capsys):
    before = path.read_bytes()
    other = path.with_name("other.npz")
    js.save(js.SparseDataset(A, [0, 1, 2]), other)
    unlabelled = path.with_name("unlabelled.npz")
    sp.save_npz(unlabelled, X)
    for arguments, message in [
        ((other, path), "--force"),
        ((path, other, path, "--force"), "3 columns, but an earlier file has 60"),
        ((path, unlabelled, path, "--force"), "no labels"),
        ((path, path.with_suffix(".h5ad"), "--force"), "must end in .npz"),
        ((path.with_name("nothing"), path, "--force"), "nothing"),
    ]:
        assert run(*arguments) == 1
        assert message in capsys.readouterr().err
    assert path.read_bytes() == before


@needs_posix
def test_convert_may_replace_one_of_its_inputs(path):
    assert run(path, path, path, "--force") == 0
    assert js.load(path).fields[1].tolist() == [*range(500)] * 2


@needs_posix
@pytest.mark.slow
def test_a_scheduler_that_stops_convert_leaves_no_temporary_file(path):
    code = (
        "import os, signal, sys; from jitsparse._cli import main;"
        "os.fsync = lambda _: signal.raise_signal(signal.SIGTERM);"
        "main(['convert', *sys.argv[1:]])"
    )
    command = [sys.executable, "-c", code, path, path.with_name("out.npz")]
    assert subprocess.run(command, capture_output=True).returncode == 128 + signal.SIGTERM
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("join", ["convert", "concat"])
def test_equal_lists_of_names_are_held_once(join, path):
    dataset = js.SparseDataset(sp.eye_array(2, 5000))
    dataset.column_names = [f"ENSG{number:011}" for number in range(5000)]
    dataset.column_data = {"symbol": [f"G{number}" for number in range(5000)]}
    js.save(dataset, path)

    def peak_of(count):
        with traced_memory() as usage:
            if join == "concat":
                js.concat(map(js.load, [path] * count), source="sample")
            else:
                samples = dict.fromkeys(map(str, range(count)), path)
                js.convert(samples, path.with_name("out.npz"), force=True, source="sample")
        return usage.peak

    peak_of(2)  # compiles
    assert peak_of(42) - peak_of(2) < 40 * 30_000  # a file's own names take 700,000 bytes
