"""Mapped files: what they hold on to, how they travel, and how their reads are prefetched."""

import mmap
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from torch.utils.data import ConcatDataset, DataLoader, Subset

import jitsparse as js
from jitsparse._csr import arrays_of
from jitsparse._io import archive
from jitsparse._loader import iterator
from jitsparse._runtime import mapping, memory, readahead, verifying
from tests.support import A, dense, needs_posix, random_csr, run_code

X = random_csr(0, 500)


@pytest.fixture
def mapped(tmp_path):
    js.save(js.SparseDataset(X, np.arange(500)), tmp_path / "data.npz")
    return js.load(tmp_path / "data.npz")


def test_a_mapped_field_travels_as_its_path_wherever_it_is_put(mapped):
    relabelled = js.SparseDataset({"x": mapped.fields[0], "y": list(range(500))})
    assert len(pickle.dumps(relabelled)) < 6000 < 8 * X.nnz
    assert len(pickle.dumps(js.SparseDataset(mapped.fields[1][100:]))) < 1500
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    (batch,) = js.SparseLoader(Subset(relabelled, range(9)), 500, **options)
    assert_array_equal(dense(batch["x"]), X[:9].toarray())
    assert not arrays_of(relabelled.fields["x"]).indices.is_shared()


def test_labels_that_were_written_travel_by_value_and_leave_the_file_alone(mapped, tmp_path):
    mapped.fields[1][0] = 7
    assert pickle.loads(pickle.dumps(mapped)).fields[1][0] == 7
    assert js.load(tmp_path / "data.npz").fields[1][0] == 0


@needs_posix
def test_mapped_files_hold_no_descriptors(tmp_path):
    js.save(js.SparseDataset(A, [1, 2, 3]), tmp_path / "a.npz")
    code = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        parts = [js.load({str(tmp_path / "a.npz")!r}) for _ in range(1000)]
        loader = js.SparseLoader(torch.utils.data.ConcatDataset(parts), 1024, shuffle=True)
        print(sum(int(y.sum()) for _, y in loader))
    """
    assert run_code(code).split() == ["6000"]


@needs_posix
def test_a_dense_field_larger_than_memory_opens(tmp_path, monkeypatch):
    path, width = tmp_path / "huge.npz", 2 * memory.host_capacity() // 3000

    def add_holes(writer, name, array):
        if array.shape != (3000, 1):
            return add(writer, name, array)
        with writer._archive.open(writer._aligned_info(name), "w", force_zip64=True) as member:
            archive._write_header(member, (3000, width), array.dtype)
            member._fileobj.seek(3000 * width, 1)
            member._file_size += 3000 * width

    add = archive.Writer.add
    monkeypatch.setattr(archive.Writer, "add", add_holes)
    monkeypatch.setattr(
        archive, "_check_values", lambda file: np.zeros(-(-file.tell() // verifying.PAGE), "u4")
    )
    js.save(js.SparseDataset(random_csr(0, 3000, 2), np.zeros((3000, 1), np.uint8)), path)
    monkeypatch.setattr("zipfile.ZipExtFile._update_crc", lambda *_: None)
    monkeypatch.setattr(verifying, "_verify_pages", lambda *_: True)
    try:
        assert js.load(path)[2999][1].shape == (width,)
    finally:
        path.unlink()


def test_a_system_that_refuses_copy_on_write_gets_a_read_only_map(mapped, tmp_path, monkeypatch):
    class RefusingMap(mapping._Map):
        def __init__(self, file, size, *, writable):
            if writable:
                raise OSError("Cannot allocate memory")
            super().__init__(file, size, writable=False)

    monkeypatch.setattr(mapping, "_Map", RefusingMap)
    dataset = js.load(tmp_path / "data.npz")
    assert not dataset.fields[1].flags.writeable
    assert_array_equal(dense(dataset[:][0]), X.toarray())


@pytest.fixture
def prefetched(monkeypatch):
    """Pretend that the disk is busy, and collect the addresses that are prefetched."""
    addresses = set()
    reads = iter(range(10**9))
    prefetch = readahead.prefetch

    def note(extents):
        addresses.update(a for start, stop in extents.tolist() for a in range(start, stop))
        prefetch(extents)

    monkeypatch.setattr(readahead, "_count_reads", lambda: next(reads))
    monkeypatch.setattr(readahead, "prefetch", note)
    return addresses


def bytes_of(dataset, rows):
    matrix, labels = dataset.fields
    entries = np.concatenate([np.arange(X.indptr[r], X.indptr[r + 1]) for r in rows])
    places = (
        (arrays_of(matrix).indices, entries),
        (arrays_of(matrix).values, entries),
        (labels, np.asarray(rows)),
    )
    return {
        array.data_ptr() + at * array.itemsize + byte
        for array, positions in places
        for at in positions.tolist()
        for byte in range(array.itemsize)
    }


@pytest.mark.skipif(not hasattr(mmap, "MADV_WILLNEED"), reason="needs madvise")
class TestPrefetching:
    @pytest.mark.parametrize("options", [{}, {"block_size": 4, "buffer_size": 30}])
    def test_each_row_is_prefetched_before_it_is_read(
        self, options, mapped, prefetched, monkeypatch
    ):
        monkeypatch.setattr(iterator, "RUN_BYTES", 1)
        joined = ConcatDataset([mapped, js.SparseDataset(X, -np.ones(500, int))])
        for step, (_, y) in enumerate(js.SparseLoader(joined, 20, shuffle=True, seed=0, **options)):
            assert bytes_of(mapped, y[y >= 0].tolist() or [0]) <= prefetched or (y < 0).all()
            assert step or len(prefetched) < len(bytes_of(mapped, range(500))) / 4
        assert prefetched == bytes_of(mapped, range(500))

    def test_rows_that_are_not_known_ahead_are_prefetched_as_they_are_read(
        self, mapped, prefetched
    ):
        next(iter(DataLoader(mapped, 30)))
        assert prefetched == bytes_of(mapped, range(30))

    def test_only_a_sample_is_prefetched_while_the_disk_is_idle(
        self, mapped, prefetched, monkeypatch
    ):
        monkeypatch.setattr(readahead, "_count_reads", lambda: 0)
        monkeypatch.setattr(readahead, "_reads", 0)
        monkeypatch.setattr(readahead, "_idle", readahead.PATIENCE)
        list(js.SparseLoader(mapped, 100, shuffle=True))
        assert 0 < len(prefetched) < len(bytes_of(mapped, range(500))) / 10


def test_a_system_without_prefetching_still_reads(mapped, prefetched, monkeypatch):
    monkeypatch.setattr(readahead, "AVAILABLE", False)
    batches = [dense(x) for x, _ in DataLoader(mapped, 64)]
    assert_array_equal(np.vstack(batches), X.toarray())
    assert not prefetched
