"""Whole steps of a two-layer classifier: loading, forward, backward and the optimizer."""

import copy

import numpy as np
import scipy.sparse
import torch
from torch import nn, optim
from torch.optim.adam import adam

import jitsparse as js
from benchmarks import footprint, peers, workloads
from benchmarks.harness import OURS, Figure, race, same

WIDTH, CLASSES, STEPS = 128, 10, 8
BAG = "nn.EmbeddingBag"


class TorchBag(nn.EmbeddingBag):
    def __init__(self, n_columns, sparse):
        super().__init__(n_columns, WIDTH, mode="sum", sparse=sparse, include_last_offset=True)

    def forward(self, x):
        return super().forward(x.col_indices(), x.crow_indices(), x.values())


class BothWaysBag(nn.EmbeddingBag):
    """Takes a SciPy batch, and gets its dense gradient from `embedding_bag` on the transpose."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, batch, weight):
            ctx.batch = batch
            return peers.bag_product(batch, weight.detach())

        @staticmethod
        def backward(ctx, grad):
            return None, peers.bag_product(ctx.batch.T.tocsr(), grad.contiguous())

    def forward(self, batch):
        return self.Product.apply(batch, self.weight)


class TouchedRows(nn.Module):
    """Takes a SciPy batch, trains a copy of the rows that it touches, and is their optimizer."""

    def __init__(self, weight, optimizer):
        super().__init__()
        self.table = weight.detach().clone()
        self.uses_adam = optimizer == "Adam"
        if self.uses_adam:
            self.moments = [torch.zeros_like(self.table), torch.zeros_like(self.table)]
        self.count = torch.zeros(())

    def forward(self, batch):
        columns, places = np.unique(batch.indices, return_inverse=True)
        self.columns = torch.from_numpy(columns).long()
        self.rows = self.table.index_select(0, self.columns).requires_grad_()
        arrays = batch.data, places.astype(np.int32), batch.indptr
        compact = scipy.sparse.csr_array(arrays, (batch.shape[0], len(columns)))
        return BothWaysBag.Product.apply(compact, self.rows)

    @torch.no_grad()
    def step(self):
        if not self.uses_adam:
            self.table.index_add_(0, self.columns, self.rows.grad, alpha=-1e-3)
            return
        first, second = (moment.index_select(0, self.columns) for moment in self.moments)
        settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0}
        settings |= {"amsgrad": False, "maximize": False, "fused": True}
        adam([self.rows], [self.rows.grad], [first], [second], [], [self.count], **settings)
        self.table.index_copy_(0, self.columns, self.rows)
        for moment, rows in zip(self.moments, (first, second), strict=True):
            moment.index_copy_(0, self.columns, rows)


class Training:
    """Calling it trains for one epoch."""

    def __init__(self, loader, first, make_optimizers, device="cpu"):
        torch.manual_seed(0)
        self.model = nn.Sequential(first, nn.ReLU(), nn.Linear(WIDTH, CLASSES)).to(device)
        self.device = device
        self.loader = loader
        self.optimizers = make_optimizers(self.model)

    def __call__(self):
        for x, y in self.loader:
            self.step(x, y)

    def step(self, x, y):
        self.model.zero_grad()
        if self.device != "cpu":
            x = x.to(self.device)
            y = y.to(self.device)
        loss = nn.functional.cross_entropy(self.model(x), y)
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
        return loss.detach()


def sparse_adam(model):
    return [js.SparseAdam(model.parameters())]


def torch_adams(model):
    return [optim.SparseAdam(model[0].parameters()), optim.Adam(model[2].parameters(), fused=True)]


def _sgd(model):
    return [optim.SGD(model.parameters(), 1e-3)]


def _fused_adam(model):
    return [optim.Adam(model.parameters(), 1e-4, fused=True)]


def _ours(X, size, device=None):
    dataset = js.SparseDataset(X, np.arange(X.shape[0]) % CLASSES)
    return js.SparseLoader(dataset, size, shuffle=True, layout="matrix", device=device)


def _theirs(X, size, layout="csr"):
    return peers.tuned_scipy(X, np.arange(X.shape[0]) % CLASSES, size, layout)


LAYOUTS = {nn.Linear: "dense", BothWaysBag: "scipy", TouchedRows: "scipy"}


def _race(options, case, X, trainings, targets):
    """Check that all contenders reach the same loss on one batch, then time their epochs."""
    y = torch.arange(64) % CLASSES
    losses = {}
    for name, training in trainings.items():
        x = peers.wrap(X[:64], LAYOUTS.get(type(training.model[0]), "csr"))
        losses[name] = [training.step(x, y) for _ in range(2)][-1]
    steps = {name: len(training.loader) for name, training in trainings.items()}

    def check(name, _):
        same(losses[OURS], losses.get(name, losses[OURS]))  # both back ends train one model

    return race(options, "training", case, trainings, targets, steps=steps, rounds=5, check=check)


OPTIMIZERS = {"Adam": (sparse_adam, torch_adams), "SGD": (_sgd, _sgd)}


def run(options):
    for size, name, target in (256, "Adam", 4), (1024, "Adam", 4), (1024, "SGD", 1.3):
        yield hashed_text(options, size, name, target)
    yield from _wider(options, _columns(options))
    yield from _cells(options)


def _columns(options):
    return 2**12 if options.quick else 2**20


def hashed_text(options, size, optimizer, target, device="cpu"):
    X = workloads.hashed_text(STEPS * size, _columns(options))
    layer = js.SparseEmbeddingBag(X.shape[1], WIDTH)
    bag = TorchBag(X.shape[1], sparse=True)
    bag.load_state_dict(layer.state_dict())
    ours, theirs = OPTIMIZERS[optimizer]
    trainings = {
        OURS: Training(_ours(X, size, device), layer, ours, device),
        BAG: Training(_theirs(X, size), bag, theirs, device),
    }
    if device == "cpu":

        def optimizers(model):
            """The first layer is its own optimizer, and has no parameters for the other."""
            if optimizer == "SGD":
                return [model[0], *_sgd(model)]
            return [model[0], optim.Adam(model.parameters(), fused=True)]

        trainings["torch, touched rows only"] = Training(
            _theirs(X, size, "scipy"),
            TouchedRows(layer.weight, optimizer),
            optimizers,
        )
    case = f"hashed text, {optimizer}, batches of {size:,}"
    return _race(options, case, X, trainings, {BAG: target})


def _wider(options, n_columns):
    texts = {
        f"{OURS} {n}": workloads.hashed_text(STEPS * 1024, n) for n in (n_columns, 4 * n_columns)
    }
    trainings = {
        name: Training(_ours(X, 1024), js.SparseEmbeddingBag(X.shape[1], WIDTH), sparse_adam)
        for name, X in texts.items()
    }

    def check(name, _):
        layer, rows = trainings[name].model[0], texts[name][:64]
        same(layer(rows).detach(), rows @ layer.weight.detach().numpy())

    narrow, wide = race(options, "", "", trainings, check=check).ms.values()
    yield Figure(
        "wider", "time of a step at 2²² columns over that at 2²⁰", wide / narrow, "×", at_most=1.5
    )
    weight = 4 * n_columns * WIDTH * 4 / 1e6
    case = f"memory that steps at 2²² columns add, beside a weight of {weight:,.0f} MB"
    yield Figure(
        "wider",
        case,
        footprint.peak(trainings[f"{OURS} {4 * n_columns}"]),
        "MB",
        at_most=weight / 10,
    )


def _cells(options):
    X = workloads.matrix("cells", options.scale)[: STEPS * 1024]
    linear = nn.Linear(X.shape[1], WIDTH, bias=False)

    def like_linear(layer):
        layer.weight.data.copy_(linear.weight if isinstance(layer, nn.Linear) else linear.weight.T)
        return layer

    for name, layer in {
        "SparseLinear": js.SparseLinear(X.shape[1], WIDTH, bias=False),
        "SparseEmbeddingBag": js.SparseEmbeddingBag(X.shape[1], WIDTH, sparse=False),
    }.items():
        bag = like_linear(TorchBag(X.shape[1], sparse=False))
        trainings = {
            OURS: Training(_ours(X, 1024), like_linear(layer), _fused_adam),
            BAG: Training(_theirs(X, 1024), bag, _fused_adam),
            "embedding_bag both ways": Training(
                _theirs(X, 1024, "scipy"), like_linear(BothWaysBag(X.shape[1], WIDTH)), _fused_adam
            ),
            "nn.Linear": Training(_theirs(X, 1024, "dense"), copy.deepcopy(linear), _fused_adam),
        }
        yield _race(options, f"cells, fused Adam, {name}", X, trainings, {BAG: 4, "nn.Linear": 4})
