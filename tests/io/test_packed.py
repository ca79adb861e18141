import copy
import ctypes
import math
import mmap
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_array_equal

import jitsparse as js
from jitsparse._cli import main
from jitsparse._csr import arrays_of
from jitsparse._ops import packing
from jitsparse._ops.rows import BatchFormat, gather_batch
from jitsparse._ops.rows.chunks import SparseChunks
from jitsparse._runtime.dtypes import as_signed
from tests.support import FLOATS, LAYOUTS, ROOT, dense, needs_posix, random_csr

X = random_csr(0, 300, 200)


@pytest.fixture
def pack(tmp_path):
    def pack(*fields):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npz"
        js.save(js.SparseDataset(*fields), path, packed=True)
        return js.load(path)

    return pack


def awkward(seed, width, dtype=torch.float32):
    """Return rows with gaps and counts of every width, and here and there any bits at all."""
    rng = np.random.default_rng(seed)
    columns = []
    values = []
    for length in 0, 1, 7, 8, 31, 32, 33, 64, *rng.integers(0, 200, 40):
        most = max(width >> int(rng.integers(0, width.bit_length())), 1)
        columns.append(np.unique(rng.integers(0, most, length)))
        counts = rng.integers(0, 1 << rng.integers(0, 33), len(columns[-1])) + 1
        values.append(torch.from_numpy(counts).to(dtype))
    values = torch.cat(values)
    if dtype is not torch.bool:
        noise = torch.from_numpy(rng.integers(0, 256, values.nbytes, np.uint8)).view(dtype)
        odd = torch.from_numpy(rng.random(len(values)) < 0.01)
        as_signed(values)[odd] = as_signed(noise)[odd]
    as_signed(values)[::157] = 0
    rows = np.repeat(np.arange(len(columns)), list(map(len, columns)))
    return js.CSRMatrix.from_coo(rows, np.concatenate(columns), values, (len(columns), width))


def assert_same_bits(actual, expected):
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    assert actual.indices.dtype == expected.indices.dtype
    assert actual.indptr.tolist() == expected.indptr.tolist()
    assert torch.equal(actual.indices, expected.indices)
    assert torch.equal(actual.values.view(torch.uint8), expected.values.view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.uint64, *FLOATS[1:]], ids=str)
def test_no_value_is_lost(dtype, pack):
    A = awkward(0, 2**40, dtype)
    assert_same_bits(pack(A).fields[0][:], A)


@pytest.mark.parametrize("width", [1, 200, 2**17, 2**31 - 1, 2**31, 2**57, 2**63 - 1])
def test_no_column_is_lost(width, pack, threads):
    A = awkward(width % 97, width)
    rows = np.random.default_rng(0).integers(0, 48, 99)
    assert_same_bits(pack(A).fields[0][rows], A[rows])


def test_values_at_the_edges_of_counting_keep_their_bits(pack):
    edges = [-0.0, 0.0, -1, 0.5, 1.5, 2**16, 2**16 + 1, 2**30, 2**31, 2**63, np.inf, np.nan]
    A = js.CSRMatrix.from_coo(range(len(edges)), [0] * len(edges), torch.tensor(edges))
    assert_same_bits(pack(A).fields[0][:], A)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (5, 5)])
def test_a_matrix_without_entries_keeps_its_shape(shape, pack):
    assert pack(sp.csr_array(shape)).fields[0][:].to_scipy().shape == shape


def documented_check(row, length):
    """Return the check value of the bytes of a row's groups, from docs/format.md alone."""
    total = length
    for number, start in enumerate(range(0, len(row), 4), 1):
        bits = (int.from_bytes(row[start : start + 4], "little") + number * 0x9E3779B9) % 2**32
        bits = (bits ^ (bits >> 16)) * 0x7FEB352D % 2**32
        total += bits ^ (bits >> 15)
    return total % 2**32


def read_as_documented(path):
    """A reader written from docs/format.md alone."""
    with np.load(path) as file:
        indptr, offsets, data = (file[name] for name in ("indptr", "offsets", "packed"))
        shape = file["shape"]
        has_checks = b'"checks": true' in file["jitsparse"].tobytes()

    def numbers(at, count, width):
        size = math.ceil(count * width / 8)
        bits = int.from_bytes(data[at : at + size].tobytes(), "little")
        return [bits >> k * width & (1 << width) - 1 for k in range(count)], at + size

    columns, values = [], []
    for row, length in enumerate(np.diff(indptr).tolist()):
        at = int(offsets[row])
        column = -1
        for first in range(0, length, 32):
            count = min(32, length - first)
            gap_bits, value_bits = data[at : at + 2].tolist()
            gaps, at = numbers(at + 2, count, gap_bits)
            for gap in gaps:
                column += gap + 1
                columns.append(column)
            if value_bits == 255:
                values += np.frombuffer(data[at : at + 4 * count], "<f4").tolist()
                at += 4 * count
            else:
                excesses, at = numbers(at, count, value_bits)
                values += [excess + 1 for excess in excesses]
        if has_checks:
            stored = int.from_bytes(data[at : at + 4].tobytes(), "little")
            assert stored == documented_check(data[offsets[row] : at].tobytes(), length)
            at += 4
        assert at == offsets[row + 1]
    return sp.csr_array((np.array(values, np.float32), columns, indptr), tuple(shape))


def test_the_manual_is_enough_to_read_it(tmp_path):
    A = awkward(1, 2**60)
    js.save(js.SparseDataset(A), tmp_path / "a.npz", packed=True)
    actual = read_as_documented(tmp_path / "a.npz")
    assert_array_equal(actual.indices, A.indices)
    assert_array_equal(actual.data, A.values)


def test_the_manuals_example_has_the_true_bytes():
    row = arrays_of(js.as_csr([[0, 0, 1, 1, 0, 0, 0, 0, 0, 3]], dtype=torch.float32))
    packed = packing.pack(row, packing.row_offsets(row)).tobytes().hex(" ")
    assert f"`{packed}`" in (ROOT / "docs" / "format.md").read_text("utf-8")


@pytest.mark.parametrize("version", [3, 4, 5])
def test_what_each_version_stored_still_opens(version):
    path = ROOT / "tests" / "stored" / f"version{version}.npz"
    dataset = js.load(path)
    expected = np.zeros((4, 2**17))
    expected[0, :80:2] = np.arange(1, 41)
    expected[2, [3, 2**17 - 1]] = [0.5, -2]
    expected[3, 7] = 2**20
    assert_array_equal(dense(dataset[:]["x"]), expected)
    assert_array_equal(read_as_documented(path).toarray(), expected)
    assert dataset.row_names == [*"abcd"]
    assert dataset[:]["y"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_batches_are_those_of_the_plain_matrix(layout, pack, device):
    packed = pack(X, np.arange(300))
    plain = js.SparseDataset(X, np.arange(300))
    for view in (
        lambda d: d,
        lambda d: d.select(np.arange(0, 300, 3), columns=np.arange(199, 0, -7)),
        lambda d: js.concat([d, plain.select(range(50)), d.select([5, 5])]),
    ):
        options = {"layout": layout, "seed": 0, "device": device}
        loaders = (js.SparseLoader(view(d), 64, shuffle=True, **options) for d in (packed, plain))
        for (x, y), (expected, rows) in zip(*loaders, strict=True):
            assert x.layout == expected.layout
            assert x.dtype == expected.dtype
            assert y.tolist() == rows.tolist()
            assert_array_equal(dense(x), dense(expected))


def test_it_stays_mapped_through_pickles_workers_and_resuming(pack):
    dataset = pack(X, np.arange(300))
    assert len(pickle.dumps(dataset)) < 1500
    assert_array_equal(dense(copy.deepcopy(dataset)[7][0]), X[[7]].toarray()[0])
    assert_array_equal(dataset.fields[0].sum(0), X.sum(0))
    loader = js.SparseLoader(dataset, 64, shuffle=True)
    rest = iter(loader)
    next(rest)
    resumed = js.SparseLoader(pickle.loads(pickle.dumps(dataset)), 64, shuffle=True, num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    for (x, rows), (_, expected) in zip(resumed, rest, strict=True):
        assert_array_equal(dense(x), X[expected.numpy()].toarray())
        assert torch.equal(rows, expected)


def test_the_command_packs(tmp_path):
    plain = tmp_path / "plain.npz"
    js.save(js.SparseDataset(X), plain)
    assert main(["convert", str(plain), str(plain), str(tmp_path / "b.npz"), "--packed"]) == 0
    assert_array_equal(
        read_as_documented(tmp_path / "b.npz").toarray(), sp.vstack([X, X]).toarray()
    )


def before_a_guard_page(array):
    """Return a copy of an array, a read past whose end kills the process."""
    size = math.ceil(array.nbytes / mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    last_page = ctypes.c_void_p(pages.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(last_page, mmap.PAGESIZE, 0) == 0
    guarded = pages[size - array.nbytes : size].view(array.dtype)
    guarded[:] = array
    return guarded


@needs_posix
@pytest.mark.parametrize("width", [3000, 2**40])
def test_any_bytes_unpack_to_an_error_or_a_canonical_matrix(width):
    A = arrays_of(awkward(2, width))
    rng = np.random.default_rng(0)
    refused = 0
    offsets = packing.row_offsets(A)
    whole = A.indptr.numpy(), offsets, np.append(packing.pack(A, offsets), packing.TAIL)
    arrays = list(map(before_a_guard_page, whole))
    rows = np.arange(A.shape[0])
    for _ in range(1500):
        for array, original in zip(arrays, whole, strict=True):
            array[:] = original
        raw = arrays[rng.choice(3, p=[0.15, 0.15, 0.7])].view(np.uint8)
        places = rng.integers(len(raw) - min(rng.choice([150, len(raw)]), len(raw)), len(raw), 3)
        raw[places] = rng.choice([0, 16, 17, 64, 255, rng.integers(256)], 3)
        try:
            matrix = packing.Packed(*map(torch.from_numpy, arrays), width, torch.float32)
            matrix.check_sizes(len(rows))
            actual = gather_batch(SparseChunks([matrix]), rows, BatchFormat("matrix"))
        except ValueError:
            refused += 1
        else:
            assert actual.is_canonical()
    assert 300 < refused < 1500
