"""The losses and `topk`, against dense torch in float64."""

import numpy as np
import pytest
import torch
from torch.distributions import NegativeBinomial
from torch.nn import functional
from torch.testing import assert_close

import jitsparse as js
from jitsparse._ops.losses import portable
from jitsparse._runtime import backends
from tests.support import A, largest_first, random_csr, traced_memory


def negative_binomial(log_mean, target, log_theta, zero_logits=None):
    counts = NegativeBinomial(log_theta.exp(), logits=log_mean - log_theta, validate_args=False)
    likelihood = counts.log_prob(target)
    if zero_logits is None:
        return -likelihood
    drawn = likelihood + functional.logsigmoid(-zero_logits)
    return -drawn.logaddexp(functional.logsigmoid(zero_logits)).where(target == 0, drawn)


def of_torch(name):
    return (
        getattr(js.losses, name),
        lambda x, y: getattr(functional, name)(x, y, reduction="none"),
        (),
    )


def inflated(x, y, theta, zero, **options):
    return js.losses.negative_binomial_nll_loss(x, y, theta, zero_logits=zero, **options)


#: Ours, the dense one without a reduction, and how many dimensions each further operand has.
LOSSES = {name: of_torch(name) for name in js.losses.__all__ if hasattr(functional, name)} | {
    "by column": (js.losses.negative_binomial_nll_loss, negative_binomial, (1,)),
    "by element": (js.losses.negative_binomial_nll_loss, negative_binomial, (2,)),
    "inflated": (inflated, negative_binomial, (1, 2)),
}
each_loss = pytest.mark.parametrize("name", LOSSES)


def inputs(name, n_rows=9, width=50, spread=30.0):
    """Return a target with stored zeros, fractions and huge counts, and operands of every size."""
    torch.manual_seed(0)
    target = js.as_csr(random_csr(1, n_rows, width, np.float64))
    scales = torch.tensor([0, 1 / 64, 1, 1, 2**14 if spread > 9 else 1])
    values = target.values * scales[torch.randint(5, [target.nnz])]
    target = target.with_values(values.clamp(max=1) if "binary" in name else values)
    ranges = [(-spread, spread), (-9.3 * spread / 30, 13.9 * spread / 30), (-spread, spread)]
    shapes = [target.shape[-ndim:] for ndim in (2, *LOSSES[name][2])]
    operands = [
        torch.empty(shape).uniform_(*bounds) for shape, bounds in zip(shapes, ranges, strict=False)
    ]
    return target, [operand.double().requires_grad_() for operand in operands]


def by_row(name, target, x, *others):
    losses = LOSSES[name][1](x, target.to_dense(), *others)
    return losses if losses.ndim == 1 else losses.sum(1)


@each_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_values_and_gradients_match_dense(name, dtype, device, set_threads, monkeypatch):
    monkeypatch.setattr(portable, "CHUNK", 200)
    tolerance = 2e-5 if dtype is torch.float32 else 1e-7
    for parts, shape, spread in (
        (1, (9, 50), 30),
        (3, (9, 50), 2),
        (3, (4, 4200), 30),
        (1, (1, 3), 2),
    ):
        set_threads(parts)
        target, operands = inputs(name, *shape, spread)
        our_operands = [operand.to(device, dtype) for operand in operands]
        grad = torch.rand(shape[0]).double()
        actual = LOSSES[name][0](
            our_operands[0], target.to(device), *our_operands[1:], reduction="rows"
        )
        expected = by_row(name, target, *operands)
        assert actual.dtype == dtype
        assert_close(actual.cpu().double(), expected, rtol=tolerance, atol=tolerance)
        grads = torch.autograd.grad(actual, our_operands, grad.to(device, dtype))
        for ours, theirs in zip(grads, torch.autograd.grad(expected, operands, grad), strict=True):
            scale = 1 + theirs.abs().amax(-1, keepdim=True) / 100
            assert_close(ours.cpu() / scale, theirs / scale, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("log_theta", [-95, -9, -0.1, 0, 0.1, 14, 60])
def test_each_small_count_is_accurate_at_any_dispersion(log_theta):
    counts = torch.arange(12.0)[:, None]
    x, t = (torch.full((12, 1), value, requires_grad=True) for value in (1.0, float(log_theta)))
    actual = js.losses.negative_binomial_nll_loss(x, js.as_csr(counts), t, reduction="rows")
    theta = t.double().exp()
    steps = torch.arange(12)
    log_ratios = ((theta + steps) / (steps + 1)).log()
    log_coefficient = log_ratios.where(steps < counts, 0).sum(1, keepdim=True)
    log_odds = x - t.double()
    log_powers = theta * functional.logsigmoid(-log_odds) + counts * functional.logsigmoid(log_odds)
    expected = -(log_coefficient + log_powers)[:, 0]
    assert_close(actual, expected.float(), rtol=1e-5, atol=1e-4)
    grads = (torch.autograd.grad(losses.sum(), [x, t]) for losses in (actual, expected))
    assert_close(*grads, rtol=1e-5, atol=1e-5)


@each_loss
def test_reductions_other_targets_and_autocast_match_dense(name):
    target, operands = inputs(name, spread=2)
    ours, theirs, _ = LOSSES[name]
    x, *others = [operand.float() for operand in operands]
    expected = theirs(operands[0], target.to_dense(), *operands[1:]).float()
    assert_close(ours(x, target.to_scipy(), *others), expected.mean())
    assert_close(ours(x, target.to_torch(), *others, reduction="sum"), expected.sum())
    empty = [operand[:0] if operand.ndim == 2 else operand for operand in (x, *others)]
    assert ours(empty[0], target[:0], *empty[1:], reduction="sum") == 0
    if name in ("cross_entropy", "by column"):
        with torch.autocast("cpu"):
            loss = ours(x.bfloat16(), target, *others)
        assert_close(loss, ours(x.bfloat16().float(), target, *others))
        assert torch.autograd.grad(loss, x)[0].isfinite().all()


@each_loss
def test_nan_comes_through_in_its_row_only(name, device):
    _, operands = inputs(name, 3, 3, 2)
    for place in (0, 0), (0, 1), (1, 1):  # at an entry, beside one, and in an empty row
        x, *others = [operand.detach().float().to(device).requires_grad_() for operand in operands]
        x.data[place] = torch.nan
        actual = LOSSES[name][0](x, js.as_csr(A, device=device), *others, reduction="rows")
        assert actual.isnan().nonzero().tolist() == [[place[0]]]
        assert torch.autograd.grad(actual.sum(), x)[0][place].isnan()
    unknown = js.as_csr(A * np.nan, device=device)
    assert LOSSES[name][0](torch.ones_like(x), unknown, *others).isnan()


@each_loss
def test_second_derivatives_and_torch_func_match_dense(name):
    target, operands = inputs(name, 3, 4, 2)

    def loss(x, *others):
        return LOSSES[name][0](x, target, *others, reduction="rows")

    assert torch.autograd.gradgradcheck(loss, operands)
    dense = torch.func.jacrev(lambda *operands: by_row(name, target, *operands))
    assert_close(torch.func.jacfwd(loss)(*operands), dense(*operands))


def test_a_target_can_be_learned():
    values = torch.ones(3, requires_grad=True)
    js.losses.mse_loss(
        torch.zeros(3, 3), js.as_csr(A).with_values(values), reduction="sum"
    ).backward()
    assert values.grad.tolist() == [2, 2, 2]


@each_loss
@pytest.mark.slow
def test_each_loss_compiles_whole(name):
    torch.compiler.reset()
    target, (x, *others) = inputs(name, spread=2)
    compiled = torch.compile(LOSSES[name][0], fullgraph=True, backend="aot_eager")
    results = [loss(x, target, *others) for loss in (compiled, LOSSES[name][0])]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result, [x, *others]) for result in results))


def test_only_the_gradient_is_as_large_as_the_input():
    target, operands = inputs("by column", 200, 20_000)
    x, theta = (operand.detach().float().requires_grad_() for operand in operands)
    target = target.float()
    for _ in range(2):
        with traced_memory() as usage:
            js.losses.negative_binomial_nll_loss(x, target, theta).backward()
    assert usage.peak < 1.3 * x.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_topk_matches_a_stable_sort(dtype, device, threads):
    rng = np.random.default_rng(0)
    excluded = random_csr(0, 12, 300)
    pool = [*rng.standard_normal(60), np.nan, -np.inf, np.inf, 0, -0.0]
    scores = torch.tensor(rng.choice(pool, excluded.shape)).to(device, dtype)
    for k in 0, 1, 20, 301:
        values, columns = js.topk(scores, k, exclude=js.as_csr(excluded, device=device))
        for row, row_scores in enumerate(scores.tolist()):
            allowed = np.flatnonzero(excluded[[row]].toarray() == 0).tolist()
            ranked = sorted((largest_first(row_scores[column]), column) for column in allowed)
            best = [column for _, column in ranked[:k]]
            assert columns[row].tolist() == best + [-1] * (k - len(best))
            expected = [row_scores[column] for column in best] + [-np.inf] * (k - len(best))
            np.testing.assert_array_equal(values[row].tolist(), expected)


def test_topk_without_exclusions_is_torchs_and_compiles():
    scores = torch.randn(5, 999, requires_grad=True)
    for function in js.topk, torch.compile(js.topk, fullgraph=True, backend="eager"):
        results = function(scores, 7), tuple(scores.topk(7))
        assert_close(*results)
        assert_close(*(torch.autograd.grad(result[0].sum(), scores) for result in results))
    assert js.topk(torch.ones(1, 0), 1)[1].tolist() == [[-1]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, M: js.losses.poisson_nll_loss(x, -M), ValueError, "counts, but has -1"),
        (lambda x, M: inflated(x, -M, x, x), ValueError, "counts"),
        (lambda x, M: inflated(x, M, x[:2], x), ValueError, r"log_theta .* or \(3,\); got \(2, 3"),
        (lambda x, M: js.losses.mse_loss(x[0], M), ValueError, r"shape, \(3, 3\); got \(3,\)"),
        (lambda x, M: js.losses.mse_loss(x.to("meta"), M), ValueError, "is on meta"),
        (lambda x, M: js.losses.mse_loss(x.long(), M), TypeError, "floats"),
        (lambda x, M: js.losses.mse_loss(x, x), TypeError, "must be sparse"),
        (lambda x, M: js.losses.mse_loss(x, M, reduction="none"), ValueError, "'rows'"),
        (lambda x, M: js.topk(x, -1), ValueError, "k must"),
        (lambda x, M: js.topk(x[0], 1), ValueError, "matrix"),
        (lambda x, M: js.topk(x.long(), 1), TypeError, "floats"),
        (lambda x, M: js.topk(x, 1, exclude=x), TypeError, "sparse"),
        (lambda x, M: js.topk(x, 1, exclude=M[:2]), ValueError, "shape of scores"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3, 3), js.as_csr(A))


def test_a_vaes_step_never_waits_for_the_gpu(log):
    counts = js.as_csr(random_csr(0), device="cuda")
    encoder = js.SparseLinear(60, 60, device="cuda")
    log_theta = torch.zeros(60, device="cuda", requires_grad=True)
    log.clear()
    log_mean = encoder(counts.log1p()).log_softmax(1) + counts.sum(1, keepdim=True).log1p()
    js.losses.negative_binomial_nll_loss(log_mean, counts, log_theta).backward()
    assert log.names("wait") == []


def test_a_negative_count_on_the_gpu_raises_by_the_next_call(gpu):
    counts = js.as_csr(A, device=gpu)
    x = torch.ones(3, 3, device=gpu)

    def compute_and_go_on():
        js.losses.poisson_nll_loss(x, -counts).item()  # the GPU has got this far
        counts.to_dense()

    with pytest.raises(ValueError, match="must hold counts"):
        compute_and_go_on()
    assert js.losses.mse_loss(x, -counts).isfinite()


@pytest.mark.parametrize("has_room", [True, False])
def test_a_portable_loss_takes_a_gpus_batch_whole_if_memory_allows(has_room, log, monkeypatch):
    def evaluate(*arguments, evaluate=portable._evaluate):
        run = arguments[-1]
        if not has_room and run.stop - run.start > 10:
            raise torch.OutOfMemoryError
        return evaluate(*arguments)

    def count_launches(n_rows):
        source = random_csr(0, n_rows)
        counts = js.as_csr(source, device="cuda")
        x = torch.zeros(n_rows, 60, device="cuda")
        log.clear()
        total = js.losses.mse_loss(x.requires_grad_(), counts, reduction="sum")
        total.backward()
        launches = len(log.names("op"))
        assert total.item() == source.power(2).sum()
        return launches

    monkeypatch.setattr(portable, "CHUNK", 600)
    monkeypatch.setattr(portable, "_evaluate", evaluate)
    with backends.forcing_portable():
        assert (count_launches(40) == count_launches(10)) == has_room
