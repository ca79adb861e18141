import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_array_equal

import jitsparse as js
from jitsparse._csr import wrap_trusted
from jitsparse._ops.rows import cpu
from jitsparse._ops.structure import Csr
from jitsparse._runtime import memory
from tests.support import DTYPES, LAYOUTS, A, dense, random_csr


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_chosen_rows_match_scipy(layout, index, device, threads):
    for seed in range(20):
        X = random_csr(seed)
        rng = np.random.default_rng(seed)
        X.indices, X.indptr = X.indices.astype(index), X.indptr.astype(index)
        rows = rng.integers(-40, 40, rng.integers(0, 70))
        batch = js.select_rows(js.as_csr(X, device=device), rows, layout=layout)
        assert batch.layout == LAYOUTS[layout]
        assert batch.device == device
        assert_array_equal(dense(batch), X[rows].toarray())


@pytest.mark.parametrize("cache_bytes", [0, 1 << 30], ids=["large", "cached"])
def test_indexing_matches_scipy_whether_or_not_the_matrix_fits_the_cache(
    cache_bytes, threads, monkeypatch
):
    monkeypatch.setattr(memory, "CACHED", cache_bytes)
    for seed in range(20):
        X = random_csr(seed)
        rng = np.random.default_rng(seed)
        rows = rng.integers(-40, 40, rng.integers(0, 70))
        assert (js.as_csr(X)[rows].to_scipy() != X[rows]).nnz == 0


def test_one_column_out_of_order_is_noticed_anywhere(threads):
    X = random_csr(3, 12, 20)
    for entry in np.setdiff1d(np.arange(X.nnz), X.indptr):
        broken = X.copy()
        matrix = js.as_csr(broken)
        broken.indices[entry] = broken.indices[entry - 1]
        with pytest.raises(ValueError, match="changed after as_csr"):
            matrix[np.arange(12)]
        assert js.as_csr(broken).nnz == X.nnz - 1


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_is_kept(layout, dtype, device):
    X = random_csr(0)
    rows = [5, 3, 3, 39, 0, 11, 12]
    matrix = js.as_csr(X, dtype=dtype, device=device)
    batch = js.select_rows(matrix, rows, layout=layout)
    assert batch.dtype == dtype
    assert_array_equal(dense(batch), dense(torch.tensor(X[rows].toarray()).to(dtype)))


def _converted(values, dtype, device):
    n = len(values)
    row = torch.sparse_csr_tensor([0, n], torch.arange(n), values, (1, n), check_invariants=False)
    matrix = js.as_csr(row, device=device)
    return js.select_rows(matrix, [0], layout="csr", dtype=dtype).values().cpu()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_conversion_matches_torch(dtype, device):
    integers = torch.tensor([0, 1, -1, 127, -128, 255, 2049, 70_000, 2**40 + 1, -(2**62)])
    fractions = torch.tensor([0, 0.3, 0.999, 1, 1.5, 2.5, 100.7, 127, 1e-9], dtype=torch.float64)
    pairs = (integers, dtype), (fractions, dtype), (integers.to(dtype), torch.float32)
    for values, target in pairs:
        assert _converted(values, target, device).tolist() == values.to(target).tolist()
    beyond = torch.tensor([-1, -200, 300] * 4)  # floats wrap into narrow types as integers do
    assert _converted(beyond.float(), dtype, device).tolist() == beyond.to(dtype).tolist()


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_float_converts_exactly(half, device):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(half)
    wide = every.float()
    assert_array_equal(_converted(every, torch.float32, device), wide)
    ties = (wide[1:].double() / 2 + wide[:-1].double() / 2).float()
    limits = torch.tensor([65519.99, 65520, 1e30, 3.4e38, 1e-30])
    values = torch.cat([wide, ties, ties.nextafter(wide[1:]), ties.nextafter(wide[:-1]), limits])
    assert_array_equal(_converted(values, half, device).float(), values.to(half).float())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_the_paths_for_large_batches_match_scipy(layout, dtype, threads, monkeypatch):
    monkeypatch.setattr(memory, "LARGE", 0)
    X = random_csr(3, 30, 201)
    rows = np.random.default_rng(0).integers(0, 30, 50)
    batch = js.select_rows(X, rows, layout=layout, dtype=dtype)
    assert_array_equal(dense(batch), X[rows].toarray())


@pytest.mark.parametrize("cached_row", [0, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_only_dropped_batches_are_recycled(cached_row, dtype, threads, monkeypatch):
    monkeypatch.setattr(cpu, "CACHED_ROW", cached_row)
    monkeypatch.setattr(memory, "LARGE", 1)
    monkeypatch.setattr(memory, "RECYCLED", 1)
    monkeypatch.setattr(memory, "pool", memory._Pool())
    memory.pool.most_bytes = 0
    X = random_csr(4)

    def batch(first):
        return js.select_rows(X, range(first, first + 9), layout="dense", dtype=dtype)

    view = batch(0).numpy()[1:]
    dropped = batch(9)
    address = dropped.fill_(7).data_ptr()
    del dropped
    second, third = batch(18), batch(27)
    assert second.data_ptr() == address
    assert_array_equal(np.vstack([view, second, third]), X[np.r_[1:9, 18:36]].toarray())
    del view, second, third
    assert not memory.pool.idle


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([True, False, True], [0, 2]),
        (torch.tensor([False, True, True]), [1, 2]),
        ([2, 0, 2], [2, 0, 2]),
        ((-1, -3), [2, 0]),
        (range(2, -1, -1), [2, 1, 0]),
        (range(-2, 1), [1, 2, 0]),
        (slice(None, None, -2), [2, 0]),
        (slice(1, 99), [1, 2]),
        (np.array([2, 9, 0], np.uint8)[::-2], [0, 2]),
        (np.array([-1], np.int8), [2]),
        (torch.tensor([2, 0], dtype=torch.int32), [2, 0]),
        ([torch.tensor(2), np.uint64(0)], [2, 0]),
        ([], []),
        (range(0), []),
    ],
)
def test_rows_can_be_named_in_every_usual_way(rows, expected):
    assert_array_equal(dense(js.select_rows(A, rows)), A.toarray()[expected])


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ([3], IndexError, "row 3 is out of range for 3 rows"),
        ([0, -4], IndexError, "row -4"),
        ([2**70], IndexError, "out of range"),
        (np.array([2**64 - 1], np.uint64), IndexError, "out of range"),
        (range(10**15), IndexError, "out of range"),
        ([True, False], IndexError, "mask of length 2"),
        ([0, 1.0], TypeError, "integer"),
        (np.array([0.0]), TypeError, "float64"),
        (torch.tensor([0.0]), TypeError, "float32"),
        ([[0]], ValueError, "shape"),
        (1, TypeError, "rows must be"),
    ],
)
def test_bad_rows_are_refused(rows, error, message, device):
    with pytest.raises(error, match=message):
        js.select_rows(js.as_csr(A, device=device), rows)


def test_a_bad_layout_or_dtype_is_refused():
    with pytest.raises(ValueError, match="'csc'"):
        js.select_rows(A, [0], layout="csc")
    with pytest.raises(TypeError, match="dtype"):
        js.select_rows(A, [0], dtype=np.float32)


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_stored_zeros_stay(layout, device):
    matrix = js.as_csr(sp.csr_array(([0.0], [1], [0, 1]), shape=(1, 3)), device=device)
    assert js.select_rows(matrix, [0], layout=layout).values().tolist() == [0]


def test_a_huge_dense_batch_raises_with_its_size():
    with pytest.raises(MemoryError, match="16,000,000,000,000 bytes"):
        js.select_rows(sp.csr_array((2, 10**12)), [0, 1], layout="dense")


def test_columns_past_32_bits_are_kept(device):
    X = sp.csr_array(([5.0], [2**40], [0, 1]), shape=(1, 2**41))
    assert js.select_rows(js.as_csr(X, device=device), [0]).indices().tolist() == [[0], [2**40]]


def test_entries_past_32_bits_are_reached():
    # Untouched pages cost nothing, so the first row stays unwritten and is never read.
    n = 2**31 + 5
    indices, values = np.zeros(n + 2, np.int32), np.zeros(n + 2, np.uint8)
    indices[n:], values[n:] = [1, 3], [7, 9]
    arrays = map(torch.from_numpy, (np.array([0, n, n + 2]), indices, values))
    matrix = wrap_trusted(Csr(*arrays, n_columns=4))
    for layout in LAYOUTS:
        assert dense(js.select_rows(matrix, [1], layout=layout)).tolist() == [[0, 7, 0, 9]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "value"), [("indices", 10**9), ("indices", 0), ("indptr", 10**9)])
def test_a_source_changed_later_raises(layout, name, value):
    X = A.copy()
    matrix = js.as_csr(X)
    getattr(X, name)[1] = value
    with pytest.raises(ValueError, match="changed after as_csr"):
        js.select_rows(matrix, [0], layout=layout)
