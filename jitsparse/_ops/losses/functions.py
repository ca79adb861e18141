"""Special functions of tensors, or within a kernel of `Lanes` or an `Expression`.

They keep their precision for any finite argument, and take infinities where a limit exists. Where
one has two branches, each is smooth up to the border, so autograd is right there too.
"""

import math
from typing import Any

import torch
from torch import Tensor

from jitsparse._runtime.lanes import polynomial

#: A tensor, `Lanes` or an `Expression`.
Real = Any

FEW = 8  # the largest count that `log_binomial_of_few` and its slope take
HUGE = 1e30  # stands in for infinity where that would give NaN; float32 holds it
LARGEST_LOG = 80  # float32 holds its exponential, and no count is noticed beside that

_SHIFT = 8  # from here on, the two series below are exact in float64
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6
_LGAMMA_SERIES = [number / (2 * n * (2 * n - 1)) for n, number in enumerate(_BERNOULLI, 1)]
_DIGAMMA_SERIES = [number / (2 * n) for n, number in enumerate(_BERNOULLI, 1)]


def select(condition: Any, if_true: Real, if_false: Real) -> Real:
    """Do `torch.where`. One of the two values may be a Python number."""
    if isinstance(condition, Tensor):
        return torch.where(condition, if_true, if_false)
    model = if_false if isinstance(if_true, int | float) else if_true
    return model.like(if_true).where(condition, if_false)


def relu(x: Real) -> Real:
    """Return `max(x, 0)`, which is NaN for NaN."""
    return select(x < 0, 0, x)


def negative_part(x: Real) -> Real:
    """Return `min(x, 0)`."""
    return select(x < 0, x, 0)


def weighted(weight: Real, value: Real) -> Real:
    """Return `weight * value`, but 0 for a weight of 0 and an infinite value."""
    finite_value = select(abs(value) > HUGE, 0, value)
    return weight * select(abs(weight) > 0, value, finite_value)


def decay(x: Real) -> Real:
    """Return `exp(-abs(x))`."""
    if isinstance(x, Tensor):  # autograd gives `abs` no slope at 0
        return select(x < 0, x, -x).exp()
    return (-abs(x)).exp()


def log1p_ratio(small: Real) -> Real:
    """Return `log1p(small) / small` for numbers from 0 to 1."""
    if isinstance(small, Tensor):
        is_tiny = small < 1e-8
        divisor = select(is_tiny, 1, small)
        return select(is_tiny, 1 - small / 2, divisor.log1p() / divisor)
    inverse = 1 / (small + 2)
    ratio = small * inverse  # at most a third, so the series of the log needs no reduction
    terms = [2 / n for n in range(1, 35 if small.is_double else 15, 2)]
    return polynomial(ratio * ratio, terms) * inverse


def softplus_excess(x: Real) -> Real:
    """Return `softplus(x) - relu(x)`, which is `log1p(exp(-abs(x)))`."""
    small = decay(x)
    return small.log1p() if isinstance(x, Tensor) else small * log1p_ratio(small)


def softplus(x: Real) -> Real:
    """Return `log(1 + exp(x))`."""
    if isinstance(x, Tensor):
        return torch.nn.functional.softplus(x, threshold=40)
    return relu(x) + softplus_excess(x)


def sigmoid(x: Real) -> Real:
    """Return `1 / (1 + exp(-x))`."""
    if isinstance(x, Tensor):
        return x.sigmoid()
    small = decay(x)  # as in `softplus`, so that a formula with both computes it once
    return select(x < 0, small, 1) * (1 / (1 + small))


def softplus_drop(x: Real, step: Real) -> Real:
    """Return `softplus(x) - softplus(x - step)` for a step that is not negative."""
    lower = select(x > HUGE, HUGE, x) - step
    relu_drop = select(lower < 0, relu(x), step)
    return softplus_excess(x) - softplus_excess(lower) + relu_drop


# The negative binomial needs C(theta + count - 1, count), which grows as theta**count. So that
# nothing large has to cancel, the functions below leave out the factor max(theta, 1)**count.


def log_binomial(log_theta: Real, count: Real) -> Real:
    """Return `log(C(theta + count - 1, count) / max(theta, 1)**count)`. It needs float64."""
    if isinstance(count, Tensor):
        log_factorial = (count + 1).lgamma()
    else:
        log_factorial = _log_rising(count.like(0), count)
    return _log_rising(log_theta, count) - log_factorial


def log_binomial_slope(log_theta: Real, count: Real) -> Real:
    """Return `theta * (digamma(theta + count) - digamma(theta))`. It needs float64.

    That is the slope by `log_theta` of the log of the whole binomial coefficient.
    """
    theta, is_small, low = _raised_theta(log_theta)
    high = low + count
    asymptotic = (count / low).log1p() + count * (1 / low) * (1 / high) * 0.5
    series = _series(_DIGAMMA_SERIES, low) * (1 / low) - _series(_DIGAMMA_SERIES, high) * (1 / high)

    # The steps from theta up to `low`. The first is multiplied out, since theta may be 0.
    start = select(is_small, theta, 1)
    later_steps = sum(count / ((start + i) * (start + count + i)) for i in range(1, _SHIFT))
    steps = count / (start + count) + start * later_steps
    return theta * (asymptotic + series) + select(is_small, steps, 0)


def log_binomial_of_few(log_theta: Real, count: Real) -> Real:
    """Do `log_binomial` in a kernel, for a whole count from 1 to `FEW`.

    It is the log of a short product, so float32 is precise enough.
    """
    product = count.like(1)
    for i, factor in _scaled_factors(log_theta):
        product = product * select(count > i, factor * (1 / (i + 1)), 1)
    return product.log() + negative_part(log_theta)


def log_binomial_slope_of_few(log_theta: Real, count: Real) -> Real:
    """Do `log_binomial_slope` in a kernel, for a whole count from 1 to `FEW`."""
    numerator, denominator = count.like(0), count.like(1)  # of the sum of the factors' inverses
    for i, factor in _scaled_factors(log_theta):
        numerator = numerator * factor + select(count > i, denominator, 0)
        denominator = denominator * factor
    scaled_theta = select(log_theta < 0, decay(log_theta), 1)
    return 1 + scaled_theta * numerator / denominator


def _scaled_factors(log_theta: Real) -> list[tuple[int, Real]]:
    """Return each `i` below `FEW` with `(theta + i) / max(theta, 1)`."""
    small, is_below_one = decay(log_theta), log_theta < 0
    scaled_theta = select(is_below_one, small, 1)
    scaled_one = select(is_below_one, 1, small)
    return [(i, scaled_theta + i * scaled_one) for i in range(1, FEW)]


def _log_rising(log_theta: Real, count: Real) -> Real:
    """Return `lgamma(theta + count) - lgamma(theta) - count * log(max(theta, 1))`.

    It takes Stirling's series, in a form that cancels nothing, after raising a small theta.
    """
    theta, is_small, low = _raised_theta(log_theta)
    high = low + count
    stirling = (high - 0.5) * (count / low).log1p() - count
    series = _series(_LGAMMA_SERIES, high) - _series(_LGAMMA_SERIES, low)

    # The steps from theta up to `low`. Theta's own factor is `log_theta`, since theta may be 0.
    start = select(is_small, theta, 1)
    from_start: Real = math.prod(start + i for i in range(1, _SHIFT))
    from_end: Real = math.prod((start + count + i) * (1 / high) for i in range(_SHIFT))
    ratio = select(is_small, from_start / select(is_small, from_end, 1), 1)
    steps = select(is_small, log_theta, 0) + ratio.log() - _SHIFT * high.log()
    rescaling = count * (low.log() - relu(select(is_small, log_theta, 0)))
    return stirling + series + select(is_small, steps + rescaling, 0)


def _raised_theta(log_theta: Real) -> tuple[Real, Any, Real]:
    """Return theta, whether it is too small for the series, and theta raised by `_SHIFT` if so."""
    theta = select(log_theta > LARGEST_LOG, LARGEST_LOG, log_theta).exp()
    is_small = theta < _SHIFT
    return theta, is_small, select(is_small, theta + _SHIFT, theta)


def _series(coefficients: list[float], z: Real) -> Real:
    """Return the sum of the coefficients over the odd powers of `z`."""
    inverse = 1 / z
    return polynomial(inverse * inverse, coefficients) * inverse
