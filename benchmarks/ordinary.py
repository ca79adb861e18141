"""Real data at ordinary sizes, and tiny calls, where the way to the kernel is most of the time."""

import numpy as np
import scipy.sparse
import torch
from torch import nn
from torch.nn import functional

import jitsparse as js
from benchmarks import losses, peers, workloads
from benchmarks.harness import OURS, race, same
from examples import vae

BAG = "SciPy and embedding_bag"
SLICED_AHEAD = f"{BAG}, sliced ahead"
#: By name, the type of a layer and its options.
INTENT_LAYERS = {
    "SparseEmbeddingBag": (js.SparseEmbeddingBag, {}),
    "SparseEmbeddingBag, dense gradient": (js.SparseEmbeddingBag, {"sparse": False}),
    "SparseLinear": (js.SparseLinear, {"bias": False}),
}
INTENT_TARGETS = {32: 0.95, 256: 1.15}  # by batch size, the speed-up wanted over `SLICED_AHEAD`
LEARNING_RATE = 0.001


def run(options):
    yield from tiny_calls(options)
    yield one_request(options)
    yield from sorted_entries(options)
    if peers.has_real_data() and peers.optional("sklearn"):
        yield from intents(options)
    if peers.has_real_data() and peers.optional("anndata"):
        yield pbmc(options)


def tiny_calls(options):
    source = workloads.even_rows(4, 64, 6)
    matrix = js.as_csr(source)
    dense_target = torch.from_numpy(source.toarray())
    indptr, indices, values = matrix.indptr, matrix.indices, matrix.values
    weight, grad = torch.randn(64, 16), torch.randn(4, 16)
    trained = weight.clone().requires_grad_()
    logits = torch.randn(4, 64, requires_grad=True)
    rows = np.array([2, 0])
    keys = torch.randint(100, (20,))

    def bag(weight):
        return peers.bag_of_arrays(indptr, indices, values, weight)

    def tiny_race(case, ours, peer, theirs, target, check=None):
        calls = {OURS: ours, peer: theirs}
        return race(options, "tiny", case, calls, {peer: target}, rounds=21, check=check)

    def check_rows(_, batch):
        same(js.as_csr(batch).to_dense(), dense_target[rows])

    yield tiny_race(
        "product", lambda: js.matmul(matrix, weight), "embedding_bag", lambda: bag(weight), 0.7
    )
    yield tiny_race(
        "product, with backward",
        lambda: torch.autograd.grad(js.matmul(matrix, trained), trained, grad),
        "embedding_bag",
        lambda: torch.autograd.grad(bag(trained), trained, grad),
        0.9,
    )
    yield tiny_race(
        "`cross_entropy`, with backward",
        lambda: torch.autograd.grad(js.losses.cross_entropy(logits, matrix), logits),
        "torch",
        lambda: torch.autograd.grad(functional.cross_entropy(logits, dense_target), logits),
        0.55,
    )
    yield tiny_race("`A[rows]`", lambda: matrix[rows], "SciPy", lambda: source[rows], 1, check_rows)
    yield tiny_race(
        "`unique` of 20 keys", lambda: js.unique(keys), "torch", lambda: torch.unique(keys), 0.7
    )


def one_request(options):
    """Time the model of docs/serving.md on one row, from Python lists to the scores."""
    n_columns = 5000
    first_layer = js.SparseLinear(n_columns, 64)
    later_layers = nn.Sequential(nn.ReLU(), nn.Linear(64, 10))
    table = first_layer.weight.detach().T.contiguous()
    row = workloads.even_rows(1, n_columns, 20)
    columns, weights = row.indices.tolist(), row.data.tolist()

    @torch.inference_mode()
    def ours():
        request = js.CSRMatrix.from_csr([0, len(columns)], columns, weights, (1, n_columns))
        return later_layers(first_layer(request))

    @torch.inference_mode()
    def with_a_bag():
        request = torch.tensor([0, len(columns)]), torch.tensor(columns), torch.tensor(weights)
        return later_layers(peers.bag_of_arrays(*request, table) + first_layer.bias)

    @torch.inference_mode()
    def densely():
        request = torch.zeros(1, n_columns)
        request[0, columns] = torch.tensor(weights)
        return later_layers(functional.linear(request, first_layer.weight, first_layer.bias))

    calls = {OURS: ours, "embedding_bag": with_a_bag, "dense `nn.Linear`": densely}
    return race(options, "serving", "one row of 20 entries", calls, rounds=21)


def sorted_entries(options):
    """Convert COO entries that are sorted by row, with and without order within each row."""
    canonical = workloads.even_rows(int(100_000 * options.scale), 27_000, 100).tocoo()
    rows = canonical.row
    unordered = np.random.default_rng(0).permuted(canonical.col.reshape(-1, 100), axis=1).ravel()
    for order, columns in ("row and column", canonical.col), ("row only", unordered):
        entries = scipy.sparse.coo_array((canonical.data, (rows, columns)), canonical.shape)
        expected = js.as_csr(entries.tocsr())

        def check(_, result, expected=expected):
            assert (js.as_csr(result) != expected).nnz == 0

        calls = {OURS: lambda entries=entries: js.as_csr(entries), "SciPy": entries.tocsr}
        case = f"`as_csr` of 10 million COO entries, sorted by {order}"
        yield race(options, "building", case, calls, {"SciPy": 1}, check=check)


def read_intents(options):
    """Return BANKING77's texts and labels. The quick run takes a twentieth of them."""
    return workloads.intents(step=20 if options.quick else 1)


class Classifier:
    """Trains one layer from zeros for an epoch, and returns its weight as (words, classes).

    Each epoch starts afresh, since Adam's moments would decay into slow subnormal numbers.
    """

    def __init__(self, layer, batches, forward):
        self.layer = layer
        self.batches = batches
        self.forward = forward

    def __call__(self):
        weight = nn.init.zeros_(self.layer.weight)
        if getattr(self.layer, "sparse", False):
            optimizer = js.SparseAdam([weight], LEARNING_RATE)
        else:
            optimizer = torch.optim.Adam([weight], LEARNING_RATE, fused=True)
        for x, y in self.batches():
            optimizer.zero_grad()
            functional.cross_entropy(self.forward(x), y).backward()
            optimizer.step()
        return weight.detach().T if isinstance(self.layer, nn.Linear) else weight.detach()


def _scipy_and_bag(X, y, batch_size):
    """Return the peer, which slices in a bare loop: a `DataLoader` would only slow it."""
    layer = nn.EmbeddingBag(X.shape[1], y.max() + 1)

    def batches():
        order = np.random.permutation(len(y))  # noqa: NPY002 (a new order each epoch)
        for first in range(0, len(y), batch_size):
            rows = order[first : first + batch_size]
            yield X[rows], torch.from_numpy(y[rows])

    return Classifier(layer, batches, lambda batch: peers.bag_product(batch, layer.weight))


def _sliced_ahead_and_bag(X, y, batch_size):
    layer = nn.EmbeddingBag(X.shape[1], y.max() + 1)
    loader = peers.SlicedAhead(X, y, batch_size, "arrays")
    return Classifier(
        layer, loader.__iter__, lambda arrays: peers.bag_of_arrays(*arrays, layer.weight)
    )


def intents(options):
    X, y = read_intents(options)
    dataset = js.SparseDataset(X, y)

    def check(_, weight):  # the orders differ, so the weights do, but each must have learned
        accuracy = np.mean((X @ weight.numpy()).argmax(1) == y)
        assert accuracy > 0.6, accuracy

    for name, (layer_type, layer_options) in INTENT_LAYERS.items():
        for batch_size, target in INTENT_TARGETS.items():
            layer = layer_type(X.shape[1], int(y.max()) + 1, **layer_options)
            loader = js.SparseLoader(dataset, batch_size, shuffle=True, layout="matrix")
            calls = {
                OURS: Classifier(layer, loader.__iter__, layer),
                BAG: _scipy_and_bag(X, y, batch_size),
                SLICED_AHEAD: _sliced_ahead_and_bag(X, y, batch_size),
            }
            case = f"{name}, batches of {batch_size}"
            steps = len(loader)
            rounds = 11 if batch_size == 32 else 41
            yield race(
                options,
                "intents",
                case,
                calls,
                {SLICED_AHEAD: target},
                steps=steps,
                rounds=rounds,
                check=check,
            )


def pbmc(options):
    """Time steps of the VAE in examples/vae.py. The peers hold all counts dense in memory."""
    cells = js.load(workloads.DATA / "pbmc_two_batches.h5ad", labels="batch")
    batch_size = 128
    n_cells = 256 if options.quick else len(cells) // batch_size * batch_size
    counts = cells.fields[0][:n_cells].float()
    labels = cells.fields[1][:n_cells].long()
    dense_counts = counts.to_dense()
    loader = js.SparseLoader(
        js.SparseDataset(counts, labels), batch_size, shuffle=True, layout="matrix"
    )

    def dense_batches():
        for rows in torch.randperm(n_cells).split(batch_size):
            yield dense_counts[rows], labels[rows]

    def dense_likelihood(log_mean, counts, log_theta):
        return losses.negative_binomial_likelihood(log_mean, counts, log_theta).sum(1)

    def likelihood_at_entries(log_mean, counts, log_theta):
        rows, columns = counts.nonzero(as_tuple=True)
        entries = rows, columns, counts[rows, columns]
        return losses.row_likelihoods_at_entries(log_mean, entries, log_theta)

    def new_model(likelihood):
        torch.manual_seed(0)
        return vae.VAE(counts.shape[1], len(cells.classes), likelihood)

    def training(model, batches):
        optimizer = torch.optim.Adam(model.parameters(), 0.002, fused=True)

        def epoch():
            total = 0
            for batch in batches():
                optimizer.zero_grad()
                fitted, divergence = model(*batch)
                loss = (divergence - fitted).mean()
                loss.backward()
                optimizer.step()
                total += loss.item()
            return total

        return epoch

    calls = {OURS: training(new_model(vae.sparse_likelihood), loader.__iter__)}
    calls[losses.EAGER] = training(new_model(dense_likelihood), dense_batches)
    at_entries = training(new_model(likelihood_at_entries), dense_batches)
    calls[f"{losses.EAGER}, loss at the entries"] = at_entries
    if not options.quick:
        compiled = torch.compile(new_model(dense_likelihood), dynamic=False)
        calls[losses.COMPILED] = training(compiled, dense_batches)
    first_losses = {}

    def check(name, total):  # the orders and the noise differ
        first_losses[name] = total
        assert abs(total / first_losses[OURS] - 1) < 0.02, first_losses

    targets = {losses.COMPILED: 1.9}
    steps = len(loader)
    return race(
        options, "steps", "VAE on pbmc", calls, targets, steps=steps, rounds=11, check=check
    )
