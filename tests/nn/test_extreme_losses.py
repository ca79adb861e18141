"""One table of extreme inputs through every loss and back end, against mpmath."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import jitsparse as js

mpmath = pytest.importorskip("mpmath")
mp = mpmath.mp.clone()
mp.dps = 250

INF = math.inf
#: Stands for infinity in mpmath. Results that grow with it are read as infinite.
FAR = mp.mpf(10) ** 20
NOT_STORED = None

COUNTS = [NOT_STORED, 0, 0.5, 1, 3, 40, 10**5]
LOGITS = [-INF, -100, -30, -1.5, 0, 1, 30, INF]
LOG_THETAS = [-INF, -100, -30, -2, 0, 1, 2.5, 30, 40, 60, 89, 100]


def softplus(x):
    return mp.log1p(mp.exp(x))


def squared_error(y, x):
    return (x - y) ** 2


def bernoulli(y, x):
    return y * softplus(-x) + (1 - y) * softplus(x)


def poisson(y, x):
    return mp.exp(x) - y * x


def negative_binomial(y, log_mean, log_theta):
    theta = mp.exp(log_theta)
    loss = theta * softplus(log_mean - log_theta) + y * softplus(log_theta - log_mean)
    if y == 0:
        return loss
    # gamma(theta) is gamma(theta + 1) / theta, which stays in reach where theta is tiny.
    log_rising = mp.loggamma(theta + y) - mp.loggamma(theta + 1) + log_theta
    return loss - log_rising + mp.loggamma(y + 1)


def zero_inflated(y, log_mean, log_theta, logit):
    of_count = negative_binomial(y, log_mean, log_theta) + softplus(logit)
    if y != 0:
        return of_count
    of_extra_zero = softplus(-logit)
    gap = min(abs(of_count - of_extra_zero), FAR)
    return min(of_count, of_extra_zero) - softplus(-gap)


def inflated_loss(log_mean, target, log_theta, logits, **options):
    loss = js.losses.negative_binomial_nll_loss
    return loss(log_mean, target, log_theta, zero_logits=logits, **options)


#: Our loss, its reference for one element, and the values of the target and of each operand.
LOSSES = {
    "mse": (js.losses.mse_loss, squared_error, [COUNTS, LOGITS]),
    "bernoulli": (
        js.losses.binary_cross_entropy_with_logits,
        bernoulli,
        [[NOT_STORED, 0, 0.25, 1], LOGITS],
    ),
    "poisson": (js.losses.poisson_nll_loss, poisson, [COUNTS, LOGITS]),
    "negative binomial": (
        js.losses.negative_binomial_nll_loss,
        negative_binomial,
        [COUNTS, LOGITS[:-1], LOG_THETAS],
    ),
    "zero-inflated": (
        inflated_loss,
        zero_inflated,
        [COUNTS, LOGITS[:-1], LOG_THETAS, [-INF, -30, 0, 2, INF]],
    ),
}
MOST_CASES = 600


@functools.cache
def table(name):
    """Return a seeded choice of cases, and for each the loss and its slope by every operand."""
    _, reference, axes = LOSSES[name]
    cases = list(itertools.product(*axes))
    chosen = np.random.default_rng(0).permutation(len(cases))[:MOST_CASES]
    cases = [cases[number] for number in chosen]
    step = mp.mpf(10) ** -60
    results = []
    for target, *operands in cases:
        y = mp.mpf(target or 0)
        point = [mp.sign(x) * FAR if math.isinf(x) else mp.mpf(x) for x in operands]
        loss = reference(y, *point)
        slopes = []
        for index in range(len(point)):
            moved = [*point[:index], point[index] + step, *point[index + 1 :]]
            slopes.append(float((reference(y, *moved) - loss) / step))
        is_infinite = any(map(math.isinf, operands)) and grows_without_bound(name, y, operands)
        results.append([INF if is_infinite else float(loss), *slopes])
    return cases, np.array(results)


def grows_without_bound(name, y, operands):
    def at(distance):
        point = [mp.sign(x) * distance if math.isinf(x) else mp.mpf(x) for x in operands]
        return LOSSES[name][1](y, *point)

    return at(2 * FAR) - at(FAR) > 1


def arguments_of(cases, dtype, device):
    """Return the cases as the rows of a target of one column, and the operands."""
    rows = [row for row, case in enumerate(cases) if case[0] is not NOT_STORED]
    values = torch.tensor([cases[row][0] for row in rows], dtype=dtype)
    target = js.CSRMatrix.from_coo(rows, [0] * len(rows), values, (len(cases), 1))
    columns = torch.tensor([case[1:] for case in cases], dtype=dtype).split(1, dim=1)
    return target.to(device), [column.contiguous().to(device) for column in columns]


def assert_matches(losses, slopes, cases, expected):
    """Compare all losses, and the slopes of those that are finite."""
    tolerance = 3e-5 if losses.dtype is torch.float32 else 1e-8
    actual = torch.cat([losses[:, None], *slopes], 1).detach().cpu().double().numpy()
    for case, ours, theirs in zip(cases, actual, expected, strict=True):
        compared = slice(None) if math.isfinite(theirs[0]) else slice(1)
        # A slope is the difference of terms that are as large as the loss or the count.
        scale = max(case[0] or 0, np.abs(theirs[np.isfinite(theirs)]).max(initial=1))
        message = f"target and operands: {case}"
        assert_allclose(ours[:1], theirs[:1], rtol=tolerance, atol=tolerance, err_msg=message)
        assert_allclose(ours[compared], theirs[compared], atol=tolerance * scale, err_msg=message)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_each_back_end_matches_mpmath(name, dtype, device):
    cases, expected = table(name)
    target, operands = arguments_of(cases, dtype, device)
    operands = [operand.requires_grad_() for operand in operands]
    losses = LOSSES[name][0](operands[0], target, *operands[1:], reduction="rows")
    slopes = torch.autograd.grad(losses, operands, torch.ones_like(losses))
    assert_matches(losses, slopes, cases, expected)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_torch_func_matches_mpmath(name, dtype):
    cases, expected = table(name)
    target, operands = arguments_of(cases, dtype, "cpu")

    def by_row(first, *others):
        return LOSSES[name][0](first, target, *others, reduction="rows")

    losses, pull_back = torch.func.vjp(by_row, *operands)
    assert_matches(losses, pull_back(torch.ones_like(losses)), cases, expected)


@pytest.mark.parametrize("log_theta", [30, 40, 41, 89, 100, INF])
def test_a_shared_theta_that_is_huge_gives_poissons_loss(log_theta, device):
    counts = js.as_csr([[0, 1, 3, 40]] * 2, device=device)
    log_thetas = torch.full((4,), float(log_theta), device=device, requires_grad=True)
    log_means = torch.ones(2, 4, device=device)
    losses = js.losses.negative_binomial_nll_loss(log_means, counts, log_thetas, reduction="rows")
    assert losses.tolist() == pytest.approx([78.9855] * 2, abs=1e-4)
    assert torch.autograd.grad(losses.sum(), log_thetas)[0].abs().max() < 1e-4


@pytest.mark.parametrize("through_torch_func", [False, True])
def test_cross_entropy_ignores_a_masked_class_with_a_stored_zero(through_torch_func, device):
    target = js.CSRMatrix.from_coo([0, 0], [0, 1], [0.0, 1.0], (1, 3)).to(device)
    logits = torch.tensor([[-INF, 1, 2]], device=device, requires_grad=True)
    if through_torch_func and device.type == "cpu":
        slopes, loss = torch.func.grad_and_value(js.losses.cross_entropy)(logits, target)
    else:
        loss = js.losses.cross_entropy(logits, target)
        (slopes,) = torch.autograd.grad(loss, logits)
    assert loss.item() == pytest.approx(1.3133, abs=1e-4)
    assert slopes.tolist()[0] == pytest.approx([0, -0.7311, 0.7311], abs=1e-4)


def test_a_learned_target_has_a_gradient_at_a_stored_zero():
    values = torch.zeros(1, requires_grad=True)
    target = js.CSRMatrix.from_coo([0], [0], values)
    js.losses.poisson_nll_loss(torch.full((1, 1), 3.0), target).backward()
    assert values.grad.tolist() == [-3]
