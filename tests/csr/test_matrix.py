"""What a `CSRMatrix` computes, against SciPy and dense torch."""

import pickle
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_array_equal
from torch.testing import assert_close

import jitsparse as js
from jitsparse._ops.columns import choice
from jitsparse._ops.columns import cpu as column_kernels
from tests.support import DTYPES, A, dense, largest_first, random_csr, run_code, traced_memory

X = random_csr(0)


def checked(matrix):
    """Return a matrix as a float64 array, after torch has checked that it is canonical."""
    array = dense(matrix.to_torch())
    assert_array_equal(dense(matrix.to_dense()), array)
    return array


def random_index(rng, size):
    ends = rng.integers(-size - 2, size + 2, 2).tolist()
    choices = [
        rng.integers(-size, size, rng.integers(0, 2 * size)),
        torch.tensor(rng.permutation(size)[: size // 2], dtype=torch.int32),
        np.flatnonzero(rng.random(size) < 0.3).tolist(),
        rng.random(size) < 0.5,
        torch.tensor(rng.random(size) < 0.5),
        slice(*ends, int(rng.choice([-3, -1, 1, 2]))),
        slice(None),
    ]
    return choices[rng.integers(len(choices))]


@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_selecting_and_transposing_match_numpy(index, device, threads, monkeypatch):
    monkeypatch.setattr(column_kernels, "CHUNK", 300)
    for seed in range(60):
        rng = np.random.default_rng(seed)
        source = random_csr(seed, 20, 150 if seed else 9000)
        source.indices, source.indptr = source.indices.astype(index), source.indptr.astype(index)
        matrix = js.as_csr(source, device=device)
        array = source.toarray()
        rows, columns = map(random_index, [rng] * 2, source.shape)
        plain = [i.numpy() if torch.is_tensor(i) else i for i in (rows, columns)]
        assert_array_equal(checked(matrix[rows]), array[plain[0]])
        assert_array_equal(checked(matrix[:, columns]), array[:, plain[1]])
        assert_array_equal(checked(matrix[3:, columns].T), array[3:, plain[1]].T)
        assert_array_equal(matrix.row_indices().cpu(), source.tocoo().row)


def test_one_number_keeps_its_axis_and_two_give_an_element():
    matrix = js.as_csr(A)
    assert checked(matrix[-1]).tolist() == [[0, 3, 0]]
    assert checked(matrix[..., 2]).tolist() == [[2], [0], [0]]
    assert matrix[0, 2].item() == 2
    assert checked(matrix[0, [2, 0]]).tolist() == [[2, 1]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_indexing_sums_and_padding_work_in_every_dtype(dtype, device):
    matrix = js.as_csr(X, dtype=dtype, device=device)
    array = dense(torch.tensor(X.toarray()).to(dtype))
    for result, expected in (matrix[:, [5, 1, 5]], array[:, [5, 1, 5]]), (matrix.T, array.T):
        assert result.dtype == dtype
        assert_array_equal(checked(result), expected)
    summed = dtype if dtype.is_floating_point or dtype is torch.uint64 else torch.int64
    for dim in 0, 1, -1, None:
        assert_close(matrix.sum(dim).cpu(), torch.tensor(array.sum(dim)).to(summed), rtol=0, atol=0)
    _, values, _ = matrix.to_padded(9, order="value")
    assert_array_equal(dense(values), -np.sort(-array)[:, :9])


@pytest.mark.parametrize("shape", [(0, 0), (0, 4), (4, 0), (3, 3)])
def test_a_matrix_without_entries_supports_every_operation(shape, device):
    matrix = js.as_csr(sp.csr_array(shape), device=device)
    assert checked(matrix.T[:, ::-1][[]]).shape == (0, shape[0])
    assert matrix.sum(0).tolist() == [0] * shape[1]
    assert matrix.sum(1).tolist() == [0] * shape[0]
    assert (matrix * matrix.sum(1, keepdim=True)).sum() == 0
    assert matrix.to_padded(2, order="value")[2].tolist() == [[False] * 2] * shape[0]


def test_columns_past_32_bits_can_be_chosen(device):
    wide = js.as_csr(sp.csr_array(([5.0, 6], [3, 2**40], [0, 2]), (1, 2**41)), device=device)
    assert checked(wide[:, [2**40, 7, 3]]).tolist() == [[6, 0, 5]]


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_a_result_that_outgrows_its_indices_gets_wider_ones(needs_gradients, monkeypatch):
    for module in "structure.rearranging", "rows", "rows.cached":
        monkeypatch.setattr(f"jitsparse._ops.{module}.index_dtype", lambda *_: torch.int64)
    matrix = js.as_csr(A.copy())
    matrix.values.requires_grad_(needs_gradients)
    result = matrix[[0, 0]].detach()
    assert result.indices.dtype == torch.int64
    assert checked(result).tolist() == [[1, 0, 2]] * 2


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_the_same_columns_are_prepared_once_and_changed_ones_again(kind, monkeypatch):
    prepare = mock.Mock(wraps=choice.Choice)
    monkeypatch.setattr(choice, "Choice", prepare)
    choice._recent.clear()
    columns = kind([7, 2, 30])
    for (x,) in js.SparseLoader(js.SparseDataset(X), 8, layout="matrix"):
        x[:, columns]
        x[:, 5:9]
    assert prepare.call_count == 2
    columns[0] = 8
    assert_array_equal(checked(js.as_csr(X)[:, columns]), X[:, [8, 2, 30]].toarray())


def test_scaling_matches_broadcasting(device, threads):
    matrix = js.as_csr(X, device=device)
    array = torch.tensor(X.toarray(), device=device)
    shapes = (), (1,), (60,), (1, 60), (40, 1)
    for scale in (
        2,
        0.5,
        np.float32(3),
        *(torch.rand(s, device=device).double() + 1 for s in shapes),
    ):
        assert_close((matrix * scale).to_dense(), array * scale)
        assert_close((scale * matrix).to_dense(), array * scale)
        assert_close((matrix / scale).to_dense(), array / scale)
    assert (matrix / matrix.sum(1)[:, None]).to_dense().isfinite().all()  # empty rows stay empty
    assert_array_equal(checked(np.arange(3) * js.as_csr(A)), A.toarray() * np.arange(3))


def test_sums_of_integers_never_wrap(device):
    def total(values, dtype):
        return js.as_csr(np.array([values], dtype), device=device).sum(1).item()

    assert total([255] * 1000, np.uint8) == 255_000
    assert total([2**31 - 1] * 3, np.int32) == 3 * (2**31 - 1)
    assert total([2**62, 2**62, -5], np.int64) == 2**63 - 5
    assert total([2**63, 7], np.uint64) == 2**63 + 7
    for values, dtype in ([2**62] * 2, np.int64), ([2**63] * 2, np.uint64):
        with pytest.raises(OverflowError, match="float64"):
            total(values, dtype)


def test_a_mapped_matrix_is_summed_in_bounded_memory_and_never_crashes_a_writer(tmp_path):
    large = random_csr(0, 3000, 2000, np.uint8)
    js.save(js.SparseDataset(large), tmp_path / "a.npz")
    (matrix,) = js.load(tmp_path / "a.npz").fields
    for dim in 0, 1, None:
        matrix.sum(dim)
        with traced_memory() as usage:
            actual = matrix.sum(dim)
        assert_array_equal(actual, large.sum(dim))
        assert usage.peak < large.nnz / 10
    matrix.values.zero_()
    assert js.load(tmp_path / "a.npz").fields[0].sum() == large.sum()


def test_read_only_arrays_are_handed_out_as_copies():
    source = A.copy()
    source.data.flags.writeable = False
    matrix = js.as_csr(source)
    with pytest.raises(ValueError, match="read-only"):
        matrix.values.zero_()
    matrix.with_values(source.data).values.zero_()
    assert source.data.tolist() == [1, 2, 3]
    values = torch.ones(3)
    assert matrix.with_values(values).values is values


PADDED_VALUES = {
    "counts": lambda rng, n: rng.integers(0, 4, n).astype(np.float32),
    "floats": lambda rng, n: rng.choice([*rng.standard_normal(99), np.nan, np.inf, 0, -0.0], n),
    "wide": lambda rng, n: rng.integers(-(2**63), 2**63, n) >> rng.choice([0, 40], n),
    "unsigned": lambda rng, n: rng.integers(0, 2**64, n, np.uint64),
}


@pytest.mark.parametrize("order", ["column", "value"])
@pytest.mark.parametrize("kind", PADDED_VALUES)
def test_padding_matches_a_stable_sort(kind, order, device, threads):
    source = random_csr(1, 20, 300)
    source.data = PADDED_VALUES[kind](np.random.default_rng(0), source.nnz)
    for length in 0, 7, 301:
        padded = js.as_csr(source, device=device).to_padded(length, order=order)
        for row, (columns, values, mask) in enumerate(zip(*padded, strict=True)):
            span = slice(*source.indptr[row : row + 2])
            entries = list(zip(source.indices[span], source.data[span].tolist(), strict=True))
            if order == "value":
                entries.sort(key=lambda entry: largest_first(entry[1]))
            entries, zeros = entries[:length], [0] * (length - len(entries))
            assert columns.tolist() == [column for column, _ in entries] + zeros
            np.testing.assert_equal(
                np.abs(values.tolist()), np.abs([v for _, v in entries] + zeros)
            )
            assert mask.tolist() == [True] * len(entries) + zeros


def test_sampled_and_batched_products_match_dense(device, threads):
    matrix = js.as_csr(X, device=device)
    array = torch.tensor(X.toarray(), device=device)
    left, right = (torch.randn(n, 5, device=device) for n in X.shape)
    assert_close(js.sampled_matmul(matrix, left, right).to_dense(), left @ right.T * (array != 0))
    assert js.sampled_matmul(array.to_sparse(), left, right).nnz == X.nnz
    for shape in (60,), (4, 60, 3), (2, 3, 60, 1), (0, 60, 3):
        operand = torch.randint(-3, 4, shape, device=device).float()
        assert_close(matrix @ operand, array @ operand)
        assert_close(js.matmul(array.to_sparse_csc(), operand), array @ operand)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda M: M.with_values(torch.ones(2)), ValueError, "each of the 3 entries"),
        (lambda M: M.with_values(torch.ones(3, 1)), ValueError, r"shape \(3, 1\)"),
        (lambda M: M.with_values(torch.ones(3) * 1j), TypeError, "complex"),
        (lambda M: M[:2] * torch.ones(2), ValueError, r"\(2, 1\) for the rows: s\[:, None\]"),
        (lambda M: M / torch.ones(2, 3), ValueError, r"shape \(2, 3\)"),
        (lambda M: M[:, [3]], IndexError, "column 3 is out of range for 3 columns"),
        (lambda M: M[:, torch.tensor([-4])], IndexError, "column -4"),
        (lambda M: M[:, torch.tensor([True])], IndexError, "mask of length 1 .* 3 columns"),
        (lambda M: M[:, [0.5]], TypeError, "column"),
        (lambda M: M[torch.tensor([3])], IndexError, "row 3"),
        (lambda M: M[[0, 1], [1, 2, 0]], IndexError, r"A\[rows\]\[:, columns\]"),
        (lambda M: M[0, 1, 2], IndexError, "one or two"),
        (lambda M: M.sum(2), IndexError, "Dimension"),
        (lambda M: M.to_padded(-1), ValueError, "length"),
        (lambda M: M.to_padded(1, order="rank"), ValueError, "'column' or 'value'"),
        (lambda M: js.sampled_matmul(M, torch.ones(3, 2), torch.ones(2, 2)), ValueError, r"\(3, m"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(js.as_csr(A))


@pytest.mark.parametrize("value", [-1, 10**9])
@pytest.mark.parametrize("name", ["indptr", "indices"])
def test_arrays_that_were_broken_raise(name, value):
    uses = [lambda M: M[[0]], lambda M: M[:, [1]], lambda M: M.T, lambda M: M.to_dense()]
    uses += [lambda M: M.to_padded(3), lambda M: M.to_padded(3, order="value")]
    uses += [lambda M: M.sum(int(name == "indptr")), lambda M: M @ torch.ones(3)]
    uses += [lambda M: js.sampled_matmul(M, torch.ones(3, 1), torch.ones(3, 1))]
    for use in uses:
        matrix = js.as_csr(A.copy())
        getattr(matrix, name)[1] = value
        with pytest.raises(ValueError, match="changed after as_csr"):
            use(matrix)


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "pin_memory": True}, {"device": "cpu"}])
def test_the_loader_gives_matrices(options):
    loader = js.SparseLoader(js.SparseDataset(X), 7, layout="matrix", dtype=torch.half, **options)
    batches = [pickle.loads(pickle.dumps(x)) for (x,) in loader]
    assert {x.dtype for x in batches} == {torch.half}
    assert_array_equal(np.vstack(list(map(checked, batches))), X.toarray())


def test_torch_load_takes_a_sound_matrix_only(tmp_path):
    matrix = js.as_csr(A.copy())
    torch.save(matrix, tmp_path / "sound")
    assert_array_equal(checked(torch.load(tmp_path / "sound")), A.toarray())
    matrix.indices[0] = 9
    torch.save(matrix, tmp_path / "broken")
    with pytest.raises(ValueError, match="column index 9"):
        torch.load(tmp_path / "broken")


def test_pinning_pins_every_array(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.clone().share_memory_())
    monkeypatch.setattr(torch.Tensor, "is_pinned", torch.Tensor.is_shared)
    matrix = js.as_csr(A)
    (pinned,) = torch.utils.data._utils.pin_memory.pin_memory([matrix])
    assert not matrix.is_pinned()
    assert pinned.is_pinned()
    assert_array_equal(checked(pinned), A.toarray())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_frameworks_pass_matrices_on():
    accelerate, lightning = map(pytest.importorskip, ("accelerate", "lightning"))

    class Model(lightning.LightningModule):
        def test_step(self, batch):
            self.log("total", batch[0].sum(), reduce_fx="sum")

    loader = js.SparseLoader(js.SparseDataset(X, range(40)), 7, layout="matrix")
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    assert trainer.test(Model(), loader) == [{"total": X.sum()}]
    prepared = accelerate.data_loader.prepare_data_loader(loader, "cpu", 1, 0, put_on_device=True)
    assert sum(x.sum() for x, _ in prepared) == X.sum()


def test_gradients_are_never_dropped_in_silence():
    trained = torch.tensor(A.toarray(), requires_grad=True)
    for source in trained, trained.to_sparse(), trained.to_sparse_csr():
        (grad,) = torch.autograd.grad(js.as_csr(source).sum(), trained)
        assert grad.to_dense().tolist() == A.sign().toarray().tolist()
    collated = js.SparseCollate("dense")([trained[0].to_sparse()])
    assert torch.autograd.grad(collated.sum(), trained)[0][0].tolist() == [1, 0, 1]
    values = torch.ones(3, requires_grad=True)
    matrix = js.as_csr(A).with_values(values)
    dataset = js.SparseDataset(matrix)
    with pytest.raises(ValueError, match="need gradients"):
        dataset[:]
    with torch.no_grad():
        assert dataset[:][0].sum() == 3
    for layout in "coo", "csr", "dense", "matrix":
        batch = js.select_rows(matrix, [2, 2], layout=layout, dtype=torch.float64)
        assert torch.autograd.grad(batch.to_dense().sum(), values)[0].tolist() == [0, 0, 2]


@pytest.mark.slow
def test_what_to_scipy_gave_outlives_spawned_workers():
    code = """
        coo = scipy.sparse.random_array((2000, 500), density=0.2, rng=0)
        for source in coo, torch.tensor(coo.toarray()).to_sparse_csr():
            dataset = js.SparseDataset(source)
            del source
            S = dataset.fields[0].to_scipy()
            list(js.SparseLoader(dataset, 500, num_workers=1, multiprocessing_context="spawn"))
            print((S != coo).nnz)
    """
    assert run_code(code, MALLOC_MMAP_THRESHOLD_="4096").split() == ["0", "0"]
