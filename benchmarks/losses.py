"""Losses against a sparse target, `topk` and whole steps, beside eager and compiled dense torch."""

import functools

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import jitsparse as js
from benchmarks import workloads
from benchmarks.harness import OURS, PORTABLE, Figure, no_check, race, same

EAGER, COMPILED, DENSE_GRADIENT = "torch", "torch.compile", "jitsparse, dense gradient"
BATCH = 256


def run(options):
    genes = 500 if options.quick else 25_000
    X = workloads.counts(4 * BATCH, genes)
    yield from likelihoods(options, js.as_csr(X[:BATCH]))
    yield vae(options, X, 3.5)
    for some, order in ("random", np.arange(genes)), ("most frequent", np.argsort(-X.sum(0))):
        yield vae(options, X[:, np.sort(order[: genes * 2 // 25])], 2, which=f"{some} ")
    yield ranking(options)
    yield from sampled_steps(options, int(300_000 * options.scale))


def negative_binomial_likelihood(log_mean, target, log_theta):
    """Return the log-likelihood of each dense count, in its cheapest stable form."""
    theta = log_theta.exp()
    odds = log_mean - log_theta
    log_coefficient = (target + theta).lgamma() - theta.lgamma() - (target + 1).lgamma()
    return log_coefficient + target * odds - (target + theta) * functional.softplus(odds)


def negative_binomial(log_mean, target, log_theta, zero_logits=None):
    likelihood = negative_binomial_likelihood(log_mean, target, log_theta)
    if zero_logits is not None:
        either = likelihood.logaddexp(zero_logits).where(target == 0, likelihood)
        likelihood = either - functional.softplus(zero_logits)
    return -likelihood.mean()


# A user who knows that the target is sparse can write a loss as its value at zeros everywhere, plus
# a correction at the entries. These take the entries' rows, columns and values as the target.


def _negative_binomial_at_entries(x, target, log_theta):
    rows, columns, y = target
    at_zeros = (log_theta.exp() * functional.softplus(x - log_theta)).sum()
    chosen = log_theta[columns]
    theta = chosen.exp()
    log_coefficient = (y + theta).lgamma() - theta.lgamma() - (y + 1).lgamma()
    corrections = y * functional.softplus(chosen - x[rows, columns]) - log_coefficient
    return (at_zeros + corrections.sum()) / x.numel()


def row_likelihoods_at_entries(log_mean, target, log_theta, zero_logits=None):
    """Return each row's negative binomial log-likelihood, zero-inflated if there are logits."""
    rows, columns, y = target
    odds = log_mean - log_theta
    at_zeros = -log_theta.exp() * functional.softplus(odds)
    theta = log_theta.exp()[columns]
    log_coefficient = (y + theta).lgamma() - theta.lgamma() - (y + 1).lgamma()
    corrections = log_coefficient - y * functional.softplus(-odds[rows, columns])
    if zero_logits is not None:
        inflated = at_zeros.logaddexp(zero_logits)
        corrections = corrections + (at_zeros - inflated)[rows, columns]
        at_zeros = inflated - functional.softplus(zero_logits)
    return at_zeros.sum(1).index_add(0, rows, corrections)


def _bernoulli_at_entries(x, target):
    rows, columns, y = target
    return (functional.softplus(x).sum() - (y * x[rows, columns]).sum()) / x.numel()


def _cross_entropy_at_entries(x, target):
    rows, columns, y = target
    return (y * (x.logsumexp(1)[rows] - x[rows, columns])).sum() / len(x)


def _poisson_at_entries(x, target):
    rows, columns, y = target
    return (x.exp().sum() - (y * x[rows, columns]).sum()) / x.numel()


AT_ENTRIES = {
    negative_binomial: _negative_binomial_at_entries,
    functional.binary_cross_entropy_with_logits: _bernoulli_at_entries,
    functional.cross_entropy: _cross_entropy_at_entries,
    functional.poisson_nll_loss: _poisson_at_entries,
}


def entries_of(matrix):
    return matrix.row_indices(), matrix.indices.long(), matrix.values


def _dense_ways(options, function, dynamic=False):
    """Return torch's ways to run a function. The quick run spares the compiler."""
    if options.quick:
        return {EAGER: function}
    return {EAGER: function, COMPILED: torch.compile(function, dynamic=dynamic)}


def _race_loss(options, case, ours, theirs, target, *, speedup, other_shapes=()):
    """Time forward and backward. The peers get their target dense already.

    `other_shapes` are those of the operands that follow the target.
    """
    torch.compiler.reset()
    torch.manual_seed(0)
    operands = [torch.randn(shape, requires_grad=True) for shape in (target.shape, *other_shapes)]
    x, *others = operands

    def gradients(loss, target):
        return torch.autograd.grad(loss(x, target, *others) * x.numel(), operands)

    calls = {OURS: functools.partial(gradients, ours, target)}
    for name, loss in _dense_ways(options, theirs).items():
        calls[name] = functools.partial(gradients, loss, target.to_dense())
    if theirs in AT_ENTRIES and len(others) < 2:
        entries = entries_of(target)
        for name, loss in _dense_ways(options, AT_ENTRIES[theirs]).items():
            calls[f"{name}, at the entries"] = functools.partial(gradients, loss, entries)
    our_gradients = calls[OURS]()

    def check(_, their_gradients):
        for expected, actual in zip(our_gradients, their_gradients, strict=True):
            largest = expected.abs().max()
            same(expected / largest, actual / largest)

    return race(options, "losses", case, calls, {EAGER: speedup, COMPILED: speedup}, check=check)


def likelihoods(options, counts):
    def inflated(log_mean, target, log_theta, logits):
        return js.losses.negative_binomial_nll_loss(log_mean, target, log_theta, zero_logits=logits)

    row_shape = counts.shape[1:]
    for name, ours, speedup, shapes in (
        ("negative binomial", js.losses.negative_binomial_nll_loss, 8, [row_shape]),
        ("zero-inflated", inflated, 4, [row_shape, counts.shape]),
    ):
        case = f"{name} on counts"
        yield _race_loss(
            options, case, ours, negative_binomial, counts, speedup=speedup, other_shapes=shapes
        )
    labels = js.as_csr(workloads.even_rows(BATCH, int(100_000 * options.scale), 5)).sign()
    for name, workload, target, speedup in (
        ("binary_cross_entropy_with_logits", "labels", labels, 2),
        ("cross_entropy", "labels", labels, 1),
        ("poisson_nll_loss", "counts", counts, 1),
        ("mse_loss", "counts", counts, 1),
    ):
        ours, theirs = getattr(js.losses, name), getattr(functional, name)
        yield _race_loss(options, f"`{name}` on {workload}", ours, theirs, target, speedup=speedup)


class VAE(nn.Module):
    def __init__(self, n_genes, loss):
        super().__init__()
        torch.manual_seed(0)
        self.first = js.SparseLinear(n_genes, 128)
        self.latent = nn.Linear(128, 20)
        self.decoder = nn.Sequential(nn.Linear(10, 128), nn.ReLU(), nn.Linear(128, n_genes))
        self.loss = loss
        self.log_theta = nn.Parameter(torch.zeros(n_genes))

    def forward(self, x, noise, target=None):
        mean, log_variance = self.latent(self.first(x.log1p()).relu()).chunk(2, 1)
        shares = self.decoder(mean + noise * (log_variance / 2).exp()).log_softmax(1)
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        log_mean = shares + x.sum(1, keepdim=True).log()
        mean_loss = self.loss(log_mean, x if target is None else target, self.log_theta)
        return mean_loss * x.shape[1] + divergence


def vae(options, X, speedup, device="cpu", which=""):
    """Time whole steps. The peers get their batches from our loader, which is the fastest."""
    dataset = js.SparseDataset(X)
    noise = torch.randn(BATCH, 10, device=device)

    def training(model, layout, inputs_of=lambda x: (x, noise)):
        optimizer = torch.optim.Adam(model.to(device).parameters(), 1e-4, fused=True)
        loader = js.SparseLoader(dataset, BATCH, shuffle=True, layout=layout, seed=0, device=device)

        def epoch():
            for (x,) in loader:
                optimizer.zero_grad()
                loss = model(*inputs_of(x))
                loss.backward()
                optimizer.step()
            return loss.detach()

        return epoch

    calls = {OURS: training(VAE(X.shape[1], js.losses.negative_binomial_nll_loss), "matrix")}
    torch.compiler.reset()
    for name in _dense_ways(options, negative_binomial):
        model = VAE(X.shape[1], negative_binomial)
        calls[name] = training(_dense_ways(options, model)[name], "dense")
        model = VAE(X.shape[1], _negative_binomial_at_entries)
        calls[f"{name}, loss at the entries"] = training(
            _dense_ways(options, model, dynamic=None)[name],
            "matrix",
            lambda x: (x.to_dense(), noise, entries_of(x)),
        )
    case = f"VAE on {X.shape[1]:,} {which}genes"
    steps = X.shape[0] // BATCH
    targets = {EAGER: speedup, COMPILED: speedup}
    losses = {}

    def check(name, loss):
        if name != PORTABLE:  # it goes on training our model
            same(losses.setdefault(OURS, loss), loss)

    return race(options, "steps", case, calls, targets, steps=steps, rounds=5, check=check)


def ranking(options):
    seen = js.as_csr(workloads.even_rows(int(4096 * options.scale), 27_000, 140))
    scores = torch.randn(seen.shape)
    places = (seen.row_indices(), seen.indices.long())
    masked = scores.clone()
    lowest = torch.tensor(-torch.inf)
    calls = {
        OURS: lambda: js.topk(scores, 20, exclude=seen)[0],
        EAGER: lambda: masked.index_put_(places, lowest).topk(20)[0],
    }
    return race(options, "losses", "`topk` of 20 unseen, 4,096 × 27,000", calls, {EAGER: 4})


def _sampled_step(n_labels, sparse_grad):
    """Return a step on hashed text that tells 5 true labels of each row from 50 others."""
    torch.manual_seed(0)
    x = js.as_csr(workloads.hashed_text(BATCH, 2**16))
    bag = js.SparseEmbeddingBag(2**16, 64)
    labels = nn.Parameter(torch.randn(n_labels, 64) / 99)
    optimizer = js.SparseAdam([bag.weight, labels])
    rows = torch.arange(BATCH).repeat_interleave(55)
    draws = torch.Generator()
    signs = (torch.arange(len(rows)) % 55 < 5) * 2.0 - 1

    def step():
        columns = torch.randint(n_labels, rows.shape, generator=draws)
        wanted = js.CSRMatrix.from_coo(rows, columns, signs, (BATCH, n_labels))
        optimizer.zero_grad()
        scores = js.sampled_matmul(wanted, bag(x), labels, sparse_grad=sparse_grad)
        loss = functional.softplus(-scores.values * wanted.values).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def sampled_steps(options, n_labels):
    calls = {
        OURS: _sampled_step(n_labels, sparse_grad=True),
        DENSE_GRADIENT: _sampled_step(n_labels, sparse_grad=False),
    }
    yield race(options, "steps", "a sampled loss over 300,000 labels", calls, {DENSE_GRADIENT: 2})
    calls = {OURS: calls[OURS], f"{OURS}, wide": _sampled_step(10 * n_labels, sparse_grad=True)}
    narrow, wide = race(options, "", "", calls, check=no_check).ms.values()
    case = "time of a sampled step with 3 million labels over that with 300,000"
    yield Figure("wider", case, wide / narrow, "×", at_most=1.3)
