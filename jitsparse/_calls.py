"""A call of every operation, for `jitsparse warmup` and `jitsparse check`.

Each takes a device and a size, and yields its results. The inputs are seeded, and are small whole
numbers where a result is a sum, so that the order of adding hardly matters.
"""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import jitsparse as js
from jitsparse._runtime.backends import widest_float
from jitsparse._runtime.hints import Device, Layout

SIZE = 1024  # rows and columns, which is enough work for two threads and for every kernel
WITHOUT_CSR = ("mps",)
Results = Iterator[object]

CALLS: dict[str, Callable[[torch.device, int], Results]] = {}


def _call(function: Callable[[torch.device, int], Results]) -> Callable:
    CALLS[function.__name__] = function
    return function


def _numbers(device: Device, *shape: int) -> Tensor:
    drawn = np.random.default_rng(shape).integers(0, 10, shape)
    return torch.from_numpy(drawn).float().to(device)


def _matrix(
    device: Device, n: int, width: int = 0, dtype: torch.dtype | None = None
) -> js.CSRMatrix:
    """Return a matrix of `n` rows whose first `n` columns are nearly full."""
    import scipy.sparse

    source = scipy.sparse.csr_array(_numbers("cpu", n, n).numpy())
    source.resize(n, width or n)
    return js.as_csr(source, dtype=dtype, device=device)


def _learned(device: Device, n: int, width: int = 0) -> js.CSRMatrix:
    matrix = _matrix(device, n, width)
    return matrix.with_values(matrix.values.requires_grad_())


def _with_gradients(result: js.CSRMatrix | Tensor, *inputs: Tensor) -> Results:
    """Yield a result, and its gradients."""
    out = result.values if isinstance(result, js.CSRMatrix) else result
    yield result
    yield from torch.autograd.grad(out, inputs, _numbers(out.device, *out.shape))


def _epochs(dataset: js.SparseDataset, device: torch.device, *layouts: Layout) -> Results:
    """Yield the fields of each batch, for an epoch of two batches and one of a single batch."""
    for layout, batch_size in itertools.product(layouts, (len(dataset) // 2, len(dataset))):
        loader = js.SparseLoader(
            dataset,
            batch_size,
            shuffle=True,
            layout=layout,
            dtype=torch.float32,
            device=device,
            seed=0,
        )
        yield from itertools.chain.from_iterable(loader)


@_call
def loading(device: torch.device, n: int) -> Results:
    for dtype in torch.float32, widest_float(device):
        dataset = js.SparseDataset(_matrix(device, n, n, dtype))
        yield from _epochs(dataset, device, "coo")
        # MPS has no CSR tensors. A `CSRMatrix` holds the same three arrays.
        yield from _epochs(dataset, device, "matrix" if device.type in WITHOUT_CSR else "csr")
        for width in n, 8 * n:  # wide dense batches are written past the cache
            matrix = _matrix(device, n, width, dtype)
            js.select_rows(matrix, slice(None), layout="dense", dtype=torch.float32)
            yield from _epochs(js.SparseDataset(matrix), device, "dense")


@_call
def views(device: torch.device, n: int) -> Results:
    for labels in np.arange(n * n // 4), _numbers("cpu", n, n):
        yield from _epochs(js.concat([js.SparseDataset(labels)] * 2), device, "coo")
    yield from js.concat([js.SparseDataset(_matrix(device, 2))] * 9)[[0]]  # few of many chunks
    tall = js.as_csr(_numbers(device, 8 * n, 1))
    yield from _epochs(js.SparseDataset(tall, ["a"] * 8 * n), device, "coo")
    for columns in np.arange(0, n, 2), np.arange(n)[::-1]:
        view = js.SparseDataset(_matrix(device, n)).select(columns=columns)
        yield from _epochs(view, device, "matrix", "dense")


@_call
def files(device: torch.device, n: int) -> Results:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        text = Path(folder, "a.mtx")
        text.write_text("%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 1\n")
        js.load(text)
        for number, options in enumerate([{}, {"compact": True}, {"packed": True}]):
            stored = Path(folder, f"{number}.npz")
            js.save(js.SparseDataset(_matrix("cpu", n)), stored, **options)
            dataset = js.load(stored)
            yield from _epochs(dataset, device, "coo", "matrix", "dense")
        yield from _epochs(dataset.select(columns=np.arange(0, n, 2)), device, "matrix")


@_call
def indexing(device: torch.device, n: int) -> Results:
    x = _learned(device, n)
    for result in x[::-2], x[:, ::2], x[:, ::-1], x.T, x.to_dense():
        yield from _with_gradients(result, x.values)
    for order in "column", "value":
        yield from _with_gradients(x.to_padded(n, order=order)[1], x.values)
    yield from (x.row_indices(), _matrix(device, n // 4)[::-1])


@_call
def reductions(device: torch.device, n: int) -> Results:
    x = _learned(device, n)
    for result in x.sum(0), x.sum(), x / x.sum(1, keepdim=True), x.softmax(1):
        yield from _with_gradients(result, x.values)
    for dim in 0, 1:
        yield from (*_with_gradients(x.var(dim), x.values), *_with_gradients(x.amax(dim), x.values))
        yield x.count_nonzero(dim)


@_call
def entries(device: torch.device, n: int) -> Results:
    x = _learned(device, n)
    rows, columns = x.indices.long() // 2, x.row_indices()
    for result in js.CSRMatrix.from_coo(rows, columns, x.values), x[rows, columns]:
        yield from _with_gradients(result, x.values)
    for result in x + x[::-1], x.filter(x.values > 4), torch.cat([x, x], 1):  # type: ignore
        yield from _with_gradients(result, x.values)
    plain = x.detach()
    yield js.CSRMatrix.from_coo(plain.row_indices().int(), plain.indices, plain.values)  # sorted
    yield from (x > 4, x.sample(5).indptr)  # back ends draw different entries


@_call
def products(device: torch.device, n: int) -> Results:
    x, narrow = _learned(device, n), _numbers(device, n, 16).requires_grad_()
    for reduce in "sum", "amax":
        yield from _with_gradients(js.matmul(x, narrow, reduce=reduce), x.values, narrow)
    yield from _with_gradients(
        js.matmul(js.select_rows(_matrix(device, n), range(n)), narrow), narrow
    )
    diagonal = js.as_csr(torch.eye(n), device=device)
    for _ in range(3):  # a matrix that is used again keeps its transpose
        yield from _with_gradients(diagonal @ narrow, narrow)
    yield from _with_gradients(x @ narrow[:, 0], narrow)
    yield from _with_gradients(js.sampled_matmul(x, narrow, narrow), narrow)


@_call
def two_matrices(device: torch.device, n: int) -> Results:
    x = _learned(device, n // 4)
    yield from _with_gradients(x @ x, x.values)
    yield from (x.detach()[:1] @ x.detach(), x[:1] @ x)  # one row is not worth bitsets
    yield from js.matmul_topk(x.detach(), x.detach(), 9, exclude=x > 4)


@_call
def losses(device: torch.device, n: int) -> Results:
    target = _matrix(device, n // 4, n)
    x = (_numbers(device, *target.shape) / 9).requires_grad_()
    theta = (_numbers(device, n) / 9).requires_grad_()
    for name in js.losses.__all__:
        operands = (x, theta) if name.startswith("negative") else (x,)
        yield from _with_gradients(
            getattr(js.losses, name)(x, target, *operands[1:], reduction="rows"), *operands
        )
    inflated = js.losses.negative_binomial_nll_loss(
        x, target, theta, zero_logits=x, reduction="rows"
    )
    yield from (*_with_gradients(inflated, x, theta), *js.topk(x, 9, exclude=target))
    yield from js.topk(x, 2)
    yield js.losses.binary_cross_entropy_with_logits(x, target, pos_weight=theta, reduction="rows")
    scores = target.with_values(target.values / 9)
    yield from (js.losses.cross_entropy(scores, target, reduction="rows"), *js.topk(scores, 2))


@_call
def layers(device: torch.device, n: int) -> Results:
    matrix = _matrix(device, n, 8 * n)  # a weight this large is multiplied in blocks
    for n_rows, layer_class in itertools.product((n, 2), (js.SparseLinear, js.SparseEmbeddingBag)):
        for batch in matrix[:n_rows], js.select_rows(matrix, range(n_rows)):
            layer = layer_class(8 * n, 128, device="meta")
            start = {name: _numbers(device, *p.shape) for name, p in layer.named_parameters()}
            layer.load_state_dict(start, assign=True)
            out = layer(batch)
            out.sum().backward()
            js.SparseAdam(layer.parameters(), lr=1).step()
            yield from (out, layer.weight.grad, layer.weight)


@_call
def unique(device: torch.device, n: int) -> Results:
    rng = np.random.default_rng(0)
    n = n * n
    for keys in rng.integers(0, 2**62, n), rng.standard_normal(n, np.float32):
        for x in keys[:9], keys, np.sort(keys), rng.choice(keys[:99], n), np.full_like(keys, 1):
            yield from js.unique(torch.from_numpy(x).to(device), return_index=True)
    ids = torch.from_numpy(np.append(rng.integers(0, n // 4, n), n)).to(device)  # one outlier
    for dense_ids in ids, ids[: n // 32]:
        yield from js.unique(dense_ids, return_index=True)
        yield from js.unique(dense_ids, return_counts=True)


@_call
def combinations(device: torch.device, n: int) -> Results:
    items = _numbers(device, n).requires_grad_()
    yield from _with_gradients(js.combinations(items), items)
    indices = js.unrank_combinations(torch.arange(n * n // 10, device=device), n, 2)
    yield from (indices, js.rank_combinations(indices, n))
