"""The Python side of the CUDA back end: on the stand-in GPU, then what needs a real one."""

import contextlib
import gc
import pickle
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils.data._utils import pin_memory

import jitsparse as js
from jitsparse._check import check as compare_back_ends
from jitsparse._loader import workers
from jitsparse._ops.combinations import operators
from jitsparse._ops.matmul import cuda as matmul_cuda
from jitsparse._ops.unique import cuda as unique_cuda
from jitsparse._runtime import backends, cuda
from tests.emulator.device import MAIN
from tests.support import FLOATS, LAYOUTS, A, dense, random_csr

needs_gpu = pytest.mark.gpu
each_layout = pytest.mark.parametrize("layout", [*LAYOUTS, "matrix"])

X = random_csr(0, 50)


def loader_on(home, layout="matrix", **options):
    dataset = js.SparseDataset(js.as_csr(X, device=home), np.arange(50))
    return js.SparseLoader(dataset, 8, shuffle=True, layout=layout, device="cuda", **options)


def check(batches):
    assert sum(len(y) for _, y in batches) == 50
    for x, y in batches:
        assert x.device.type == "cuda"
        assert y.device.type == "cuda"
        x = x.to_torch() if isinstance(x, js.CSRMatrix) else x
        assert_array_equal(dense(x), X[y.cpu().numpy()].toarray())


def test_a_forked_worker_is_told_what_to_do(log, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    with pytest.raises(RuntimeError, match="num_workers=0"):
        cuda.upload(torch.ones(1), torch.device("cuda"))


@pytest.fixture
def no_cupy(log, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setitem(sys.modules, "cupy", None)
        yield log


@each_layout
@pytest.mark.parametrize("home", ["cuda", "cpu"])
def test_loading_needs_no_cupy_and_never_waits(layout, home, no_cupy):
    loader = loader_on(home, layout)
    no_cupy.clear()
    batches = list(loader)
    assert no_cupy.names("wait", "launch") == []
    check(batches)


def test_a_linear_step_needs_no_cupy_and_never_waits(no_cupy):
    assert step(no_cupy, js.SparseLinear(60, 8, device="cuda"), loader_on("cuda")) == []


def test_an_amd_gpu_is_served_by_the_portable_back_end(log, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert backends.backend_of(torch.device("cuda")) == "portable"


@pytest.mark.slow
def test_both_back_ends_of_a_gpu_pass_the_check(gpu):
    lines = []
    assert compare_back_ends([gpu], lines.append, 16), "\n".join(lines)
    assert {line.split()[1] for line in lines} == {"cuda", "portable"}


# Waits, launches and uploads


@each_layout
def test_a_resident_batch_is_one_launch_for_each_field(layout, log, monkeypatch):
    monkeypatch.setattr("jitsparse._ops.rows.LAUNCH_BYTES", 0)
    monkeypatch.setattr("jitsparse._loader.iterator.RUN_BYTES", 0)
    loader = loader_on("cuda", layout)
    log.clear()
    batches = list(loader)
    assert log.names("wait") == []
    assert len(log.names("upload")) == 2  # for the epoch: the matrix's spans and the labels' rows
    kernel = "densify_rows" if layout == "dense" else "copy_rows"
    assert log.names("launch", "op") == [kernel, "index_select"] * 7
    check(batches)


@each_layout
@pytest.mark.parametrize("transform", [None, tuple])
def test_a_streamed_batch_is_sent_ahead_and_never_waited_for(layout, transform, log):
    loader = loader_on("cpu", layout, transform=transform)
    batches = []
    arrays = 4 if transform is None else {"dense": 2, "coo": 3}.get(layout, 4)
    for done, batch in enumerate(loader, 1):
        batches.append(batch)
        assert loader.state_dict()["done"] == done
        assert len(log.names("upload")) == arrays * min(done + 1, 7)
        assert len(log.names("record")) == arrays * done
    assert log.names("wait") == []
    assert all((event.stream is MAIN) == (event.kind != "upload") for event in log)
    order = "".join(event.kind[0] for event in log if event.kind in ("upload", "join", "record"))
    assert order == "j" + ("u" * arrays + "j" + "r" * arrays) * 7
    check(batches)
    assert pickle.loads(pickle.dumps(loader)).state_dict() == loader.state_dict()


def step(log, layer, loader, prepare=lambda x: x):
    """Return the waits of a second step, its loading included."""
    optimizer = js.SparseAdam(layer.parameters())
    batches = iter(loader)
    for _ in range(2):
        log.clear()
        optimizer.zero_grad()
        layer(prepare(next(batches)[0])).square().sum().backward()
        optimizer.step()
    return log.names("wait")


@pytest.mark.parametrize("home", ["cuda", "cpu"])
@pytest.mark.parametrize(("layout", "waits"), [("matrix", 0), ("csr", 2), ("coo", 3)])
def test_a_linear_step_waits_only_to_check_torchs_layouts(home, layout, waits, log):
    layer = js.SparseLinear(60, 8, device="cuda")
    assert len(step(log, layer, loader_on(home, layout))) == waits


@pytest.mark.parametrize("home", ["cuda", "cpu"])
def test_a_row_sparse_step_waits_once(home, log):
    layer = js.SparseEmbeddingBag(60, 8, device="cuda")
    assert step(log, layer, loader_on(home)) == ["unique_consecutive"]


@pytest.mark.parametrize("kind", ["slice", "list", "host", "tensor", "mask"])
def test_choosing_columns_waits_once_and_all_else_never(kind, log):
    numbers = torch.arange(59, 0, -2)
    columns = {
        "slice": slice(1, None, 2),
        "list": numbers.tolist(),
        "host": numbers,
        "tensor": numbers.cuda(),
        "mask": (torch.arange(60) % 2 == 1).cuda(),
    }[kind]

    def prepare(x):
        x = x[:, columns] * (1e4 / (1 + x.sum(1)))[:, None] / (1 + x.sum())
        x.to_dense()
        x.to_padded(9, order="value")
        x.T.sum(0)
        x.row_indices()
        return x.with_values(x.values.log1p())

    assert len(step(log, js.SparseLinear(30, 8, device="cuda"), loader_on("cuda"), prepare)) == 1


@each_layout
def test_a_view_of_some_columns_waits_once_a_batch(layout, log):
    view = js.SparseDataset(js.as_csr(X, device="cuda")).select(columns=[9, 3, 4])
    log.clear()
    assert len(list(js.SparseLoader(view, 10, layout=layout))) == len(log.names("wait")) == 5


def test_unique_sorts_no_indices_and_samples_on_the_gpu(log, monkeypatch):
    monkeypatch.setattr(unique_cuda, "SMALL", 2)
    keys = torch.tensor(np.random.default_rng(0).integers(0, 2**62, 5000)).cuda()
    log.clear()
    js.unique(keys)
    assert log.names("launch", "upload") == ["survey"]
    assert not {"sort", "aminmax"} & set(log.names("op"))


def test_few_keys_are_counted_in_many_places(log):
    keys = torch.zeros(99, dtype=torch.int64, device="cuda")
    assert unique_cuda._counters(keys, 3, unique_cuda.Wanted(False, True)).shape == (1024, 3)
    assert unique_cuda._counters(keys, 3, unique_cuda.Wanted(True, False)).dtype == torch.int32


def test_combinations_upload_their_table_once_and_go_back_in_few_steps(log):
    x = torch.ones(1000, device="cuda", requires_grad=True)
    js.combinations(x)
    log.clear()
    pairs = js.combinations(x)
    assert pairs.numel() > 7 * operators.BACKWARD_CHUNK
    pairs.sum().backward()
    assert log.names("upload", "wait") == []
    assert log.names("launch").count("write_rows") == 2
    assert x.grad.tolist() == [999] * 1000


def test_a_launch_selects_its_device_through_torch_if_another_is_current(log, monkeypatch):
    keys = torch.ones(3, device="cuda")
    selected = []
    current = [1]

    @contextlib.contextmanager
    def select(device):
        selected.append(device)
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    js.unique(keys)
    assert selected == [0] * len(log.names("launch")) != []


# What goes stale


def test_the_host_does_not_size_batches_by_the_users_own_array(gpu):
    source = A.copy()
    source.data[0] = 0
    dataset = js.SparseDataset(js.as_csr(source, device=gpu))
    expected = source.toarray()
    source.eliminate_zeros()
    assert_array_equal(dense(next(iter(js.SparseLoader(dataset, 3)))[0]), expected)


def test_batches_follow_a_write_into_indptr(gpu):
    matrix = js.as_csr(A, device=gpu)
    js.select_rows(matrix, [0])
    matrix.indptr[1] = 1
    assert js.select_rows(matrix, [0, 1], layout="dense").tolist() == [[1, 0, 0], [0, 0, 2]]


def test_a_cuda_graph_gets_nothing_kept_and_never_waits(log, monkeypatch):
    matrix = js.as_csr(A, device="cuda")
    x = torch.ones(3, 2, device="cuda", requires_grad=True)
    matrix.indices[0] = 0
    (matrix @ x).sum().backward()
    matrix.indices.data[0] = 1  # as a replay's input changes
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    for _ in range(2):
        log.clear()
        (actual,) = torch.autograd.grad((matrix @ x).sum(), x)
        assert log.names("wait") == []
        assert actual[:, 0].tolist() == [0, 4, 2]
        matrix.indices[0] = 1
    with pytest.raises(RuntimeError, match="within a CUDA graph"):
        matrix[[0]]


def test_operators_that_wait_stay_out_of_cuda_graphs():
    for name in "take_rows", "take_columns", "distinct":
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.jitsparse, name).default.tags


def test_a_batch_on_another_stream_is_uploaded_there(log):
    batches = iter(loader_on("cuda"))
    other = torch.cuda.Stream()
    first = next(batches)
    with torch.cuda.stream(other):
        log.clear()
        second = next(batches)
        assert [event.stream for event in log if event.kind == "upload"] == [other] * 2
        assert log.names("launch") == ["copy_rows"]
    check([first, second, *batches])


def test_row_sums_are_one_launch(log):
    matrix = js.as_csr(X, device="cuda")
    log.clear()
    sums = matrix.sum(1)
    assert log.names("launch", "op") == ["add_up_rows", "to"]
    assert_array_equal(sums.cpu(), X.sum(1))


def test_a_batch_gives_a_linear_layer_its_gradient_without_a_sort(log):
    loss = js.SparseLinear(60, 8, device="cuda")(js.as_csr(X, device="cuda")).sum()
    log.clear()
    loss.backward()
    assert log.names("launch") == ["sum_bands"]
    assert "sort" not in log.names("op")


def weight_gradient(matrix, grad):
    """Return `grad.T @ matrix`, as the gradient of a linear layer's weight."""
    weight = grad.new_zeros(grad.shape[1], matrix.shape[1], requires_grad=True)
    return torch.autograd.grad(matrix @ weight.T, weight, grad)[0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("most_rows", [0, 1024], ids=["sorted", "by bands"])
def test_a_weights_gradient_matches_dense_float64(most_rows, dtype, gpu, monkeypatch):
    monkeypatch.setattr(matmul_cuda, "MOST_BAND_ROWS", most_rows)
    rng = np.random.default_rng(0)
    for n_rows, n_columns, width in (1, 2, 2), (3, 32, 5), (128, 33, 3), (260, 70, 2), (2, 64, 257):
        # Small whole numbers sum exactly, so only the last rounding may differ from float64.
        array = rng.integers(-2, 3, (n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < 0.5)
        grad = rng.integers(-3, 4, (n_rows, width))
        matrix = js.as_csr(array, dtype=dtype, device=gpu)
        actual = weight_gradient(matrix, torch.tensor(grad).to(gpu, dtype))
        assert torch.equal(actual.cpu(), torch.tensor(grad.T @ array).to(dtype))


def test_an_infinite_gradient_reaches_only_the_columns_that_its_row_stores(device):
    matrix = js.as_csr([[1.0, 0, 5], [0, 2, 0]], device=device).float()
    matrix.values[1] = 0  # a stored zero is an entry
    grad = torch.tensor([[torch.inf, 1], [3, 4]]).to(device)
    assert_array_equal(weight_gradient(matrix, grad).cpu(), [[np.inf, 6, np.nan], [1, 8, 0]])


@pytest.mark.parametrize("columns", [[0, 1, 40, 64], [-1, 1, 40, 41], [40, 41, 0, 1]])
def test_bands_notice_a_column_that_changed_after_the_forward_pass(columns, gpu):
    matrix = js.CSRMatrix.from_coo([0] * 4, [0, 1, 40, 41], shape=(1, 64)).float().to(gpu)
    loss = js.SparseLinear(64, 2, device=gpu)(matrix).sum()
    matrix.indices.data.copy_(torch.tensor(columns))

    def go_back_and_go_on():
        loss.backward()
        loss.item()  # the GPU has got this far
        js.as_csr(A, device=gpu).to_dense()

    with pytest.raises(ValueError, match="changed after as_csr"):
        go_back_and_go_on()


def test_rows_of_any_length_are_summed(gpu):
    for dtype in np.float32, np.int16:
        source = random_csr(1, 9, 100, dtype)
        assert_array_equal(js.as_csr(source, device=gpu).sum(1).cpu(), source.sum(1))


def test_a_nan_with_its_sign_set_is_padded_first(device):
    matrix = js.as_csr(torch.ones(1, 3), device=device)
    values = torch.tensor([1, -torch.nan, 2]).to(device)
    assert matrix.with_values(values).to_padded(3, order="value")[0].tolist() == [[1, 2, 0]]


# Errors and limits

USES = {
    "coo": lambda M: js.select_rows(M, [0, 2]),
    "csr": lambda M: js.select_rows(M, [0, 2], layout="csr"),
    "dense": lambda M: js.select_rows(M, [0, 2], layout="dense"),
    "to_dense": lambda M: M.to_dense(),
    "matmul": lambda M: M @ M.values,
    "loss": lambda M: js.losses.mse_loss(M.values.expand(3, 3), M),
    "sampled": lambda M: js.sampled_matmul(M, M.values[:, None], M.values[:, None]),
}
TORCH_USES = {"sum": lambda M: M.sum(0), "columns": lambda M: M[:, [1]], "T": lambda M: M.T}


@pytest.mark.parametrize("use", [*USES.values(), *TORCH_USES.values()], ids=[*USES, *TORCH_USES])
@pytest.mark.parametrize("column", [3, -1])
def test_a_column_that_torch_puts_out_of_range_raises_at_once(use, column, gpu):
    matrix = js.as_csr(A, device=gpu)
    matrix.indices[1] = 1
    use(matrix)
    matrix.indices[1] = column
    with pytest.raises(ValueError, match=f"changed after as_csr: column index {column} is out"):
        use(matrix)
    assert js.as_csr(A, device=gpu).to_dense().tolist() == A.toarray().tolist()


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_column_changed_behind_torchs_back_raises_by_the_next_call(use, gpu):
    matrix, sound = js.as_csr(A, device=gpu), js.as_csr(A, device=gpu)
    matrix.indices.data[1] = 10**9

    def use_and_go_on():
        use(matrix)
        sound.values.tolist()  # the GPU has got this far
        sound.to_dense()

    with pytest.raises(ValueError, match="changed after as_csr"):
        use_and_go_on()
    assert sound.to_dense().tolist() == A.toarray().tolist()


SORTS = {
    "unique": lambda M: js.unique(M.values),
    "T": lambda M: M.T,
    "columns": lambda M: M[:, [2, 1, 0]],
    "padded": lambda M: M.to_padded(2, order="value"),
    "as_csr": lambda M: js.as_csr(M.to_dense()),
    "backward": lambda M: (M @ M.values.clone().requires_grad_()).sum().backward(),
    "bag": lambda M: js.SparseEmbeddingBag(3, 2, device=M.device)(M).sum().backward(),
}


@pytest.mark.parametrize("use", SORTS.values(), ids=SORTS)
def test_a_sort_too_long_for_torch_is_refused(use, gpu, monkeypatch):
    monkeypatch.setattr(cuda, "MOST_SORTED", 2)
    with pytest.raises(ValueError, match="sort of 3 elements, but torch sorts at most 2"):
        use(js.as_csr(A, device=gpu))
    use(js.as_csr(A))


@each_layout
def test_batches_survive_pinning_that_turns_tuples_into_lists(layout, gpu, monkeypatch):
    def read_as_torch_2_8(*arguments, read=workers.Workers.fetch):
        return (list(pin_memory.pin_memory(batch)) for batch in read(*arguments))

    monkeypatch.setattr(workers.Workers, "fetch", read_as_torch_2_8)
    monkeypatch.setattr(workers, "OPTIONS", ())
    check(list(loader_on("cpu", layout, pin_memory=True)))


@each_layout
def test_views_and_joins_of_a_resident_matrix_give_its_rows(layout, gpu):
    halves = []
    for rows, columns in (np.arange(25), np.arange(60)), (np.arange(25, 50), np.arange(60)[::-1]):
        halves.append(js.SparseDataset(js.as_csr(X[rows][:, columns], device=gpu), rows))
        halves[-1].column_names = list(map(str, columns))
    view = js.concat(halves).select(np.arange(50)[::-1])
    check(list(js.SparseLoader(view, 8, shuffle=True, layout=layout)))


def test_whatever_a_transform_returns_arrives(gpu):
    class Movable:
        def to(self, device):
            return str(device)

    def transform(batch):
        trained = batch[0].detach().requires_grad_()
        return batch[0].to_sparse_csc(), trained, batch[1].cuda(), Movable()

    *tensors, moved = next(iter(loader_on("cpu", "coo", transform=transform)))
    assert {str(tensor.device) for tensor in tensors} == {moved} == {"cuda:0"}
    assert tensors[1].requires_grad


def test_joined_labels_follow_a_sampler_on_the_gpu(gpu):
    halves = range(25), range(25, 50)
    parts = [js.SparseDataset(js.as_csr(X[rows], device=gpu), rows) for rows in halves]
    check(list(js.SparseLoader(js.concat(parts), 8, sampler=range(49, -1, -1), device=gpu)))


@pytest.mark.parametrize("make", [torch.sparse_csr_tensor, torch.sparse_csc_tensor])
def test_unsorted_entries_are_sorted_and_summed_on_the_gpu(make, gpu):
    source = make([0, 3, 4], [2, 0, 2, 1], [1.0, 2, 3, 4], check_invariants=False)
    expected = np.array([[2, 0, 4], [0, 4, 0]])
    matrix = js.as_csr(source.to(gpu))
    assert matrix.nnz == 3
    assert matrix.device == gpu
    assert_array_equal(
        dense(matrix.cpu().cuda().to_torch()), expected if matrix.shape[0] == 2 else expected.T
    )


@each_layout
def test_views_of_a_compact_file_stream_to_the_gpu(layout, gpu, tmp_path):
    js.save(js.SparseDataset(X[:, ::-1], np.arange(50)), tmp_path / "x.npz", compact=True)
    view = js.load(tmp_path / "x.npz").select(columns=slice(None, None, -1))
    check(list(js.SparseLoader(view, 8, shuffle=True, layout=layout, device=gpu)))
    collate = js.SparseCollate(layout, device=gpu)
    check(list(torch.utils.data.DataLoader(view, 8, collate_fn=collate)))


# A real GPU only


@needs_gpu
def test_cupy_arrays_cross_without_copies():
    import cupy
    import cupyx.scipy.sparse

    source = cupyx.scipy.sparse.csr_matrix(X)
    matrix = js.as_csr(source)
    assert matrix.to_torch().values().data_ptr() == source.data.data.ptr
    batch = js.select_rows(matrix, cupy.array([3, 1]), layout="dense")
    assert_array_equal(cupy.from_dlpack(batch).get(), X[[3, 1]].toarray())
    assert js.unique(cupy.array([3, 1, 3])[::-1]).tolist() == [1, 3]


@needs_gpu
def test_work_runs_on_the_current_stream():
    matrix = js.as_csr(A, device="cuda")
    x = torch.zeros(3, device="cuda")
    js.matmul(matrix, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert js.matmul(matrix, x.fill_(1)).tolist() == [3, 0, 3]


@needs_gpu
@each_layout
@pytest.mark.parametrize("home", ["cuda", "cpu"])
def test_torch_sees_no_wait_in_loading_and_a_linear_step(layout, home):
    loader = loader_on(home, layout)
    layer = js.SparseLinear(60, 8, device="cuda")
    for mode in "default", "error":  # the first pass compiles
        torch.cuda.set_sync_debug_mode(mode)
        try:
            batches = list(loader)
            if layout == "matrix":
                layer(batches[0][0]).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    check(batches)


@needs_gpu
@pytest.mark.parametrize("count", [0, 1])
def test_leaving_the_loop_early_leaks_nothing(count):
    loader = js.SparseLoader(js.SparseDataset(X), 8, device="cuda", num_workers=count)
    gc.collect()
    before = torch.cuda.memory_allocated()
    for _ in range(5):
        next(iter(loader))
    gc.collect()
    assert torch.cuda.memory_allocated() == before


@needs_gpu
def test_results_may_have_more_elements_than_32_bits_count():
    n = 50_000
    items = torch.arange(n, device="cuda").to(torch.uint8)
    pairs = js.combinations(items)
    assert pairs.numel() > 2**31
    assert torch.equal(pairs[-1], items[-2:])
    wide = js.as_csr(torch.eye(1, 2**20, dtype=torch.uint8).flip(1), device="cuda")
    batch = js.select_rows(wide, [0] * 2049, layout="dense")
    assert batch[:, -1].tolist() == [1] * 2049


@needs_gpu
@pytest.mark.parametrize("home", ["cuda", "cpu"])
def test_batches_are_whole_on_any_stream_while_the_first_is_delayed(home):
    loader = loader_on(home)
    list(loader)
    torch.cuda._sleep(10**9)
    batches = iter(loader)
    first = next(batches)
    with torch.cuda.stream(torch.cuda.Stream()):
        others = [(x.cpu().cuda(), y.clone()) for x, y in batches]
    torch.cuda.synchronize()
    check([first, *others])


def gradient(matrix, x):
    return torch.autograd.grad((matrix @ x).square().sum(), x)[0]


@needs_gpu
def test_a_cuda_graph_is_replayed_on_new_indices():
    first, second = (js.as_csr(source, device="cuda") for source in (X, X[:, ::-1]))
    x = torch.rand(60, 8, device="cuda", requires_grad=True)
    graph = torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gradient(first, x)
    with torch.cuda.graph(graph, stream=side):
        actual = gradient(first, x)
    first.indices.copy_(second.indices)
    first.values.copy_(second.values)
    graph.replay()
    torch.testing.assert_close(actual, gradient(second, x))


@needs_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_step_on_a_gpu_matches_the_eager_one(mode):
    torch.compiler.reset()
    compiled = torch.compile(lambda A, x: (A @ x).square().sum(), fullgraph=True, mode=mode)
    x = torch.rand(60, 8, device="cuda", requires_grad=True)
    for source in [X, X[:, ::-1]] * 3:
        matrix = js.as_csr(source, device="cuda")
        (actual,) = torch.autograd.grad(compiled(matrix, x), x)
        torch.testing.assert_close(actual, gradient(matrix, x))
