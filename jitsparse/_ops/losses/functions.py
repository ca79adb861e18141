"""Special functions of tensors, or within a kernel of `Lanes` or an `Expression`."""

import math
from typing import Any

import torch
from torch import Tensor

from jitsparse._runtime.lanes import polynomial

#: A tensor, `Lanes` or an `Expression`.
Real = Any

FEW = 8  # the largest count that `log_ways` and its slope take
_SHIFT = 8  # from here on, the series below are exact in float64
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6
_LGAMMA_SERIES = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]
_DIGAMMA_SERIES = [b / (2 * n) for n, b in enumerate(_BERNOULLI, 1)]


def softplus(x: Real) -> Real:
    if isinstance(x, Tensor):
        return torch.nn.functional.softplus(x, threshold=40)
    return _relu(x) + _bend(x)


def sigmoid(x: Real) -> Real:
    if isinstance(x, Tensor):
        return x.sigmoid()
    small = (-abs(x)).exp()  # as in `softplus`, so that a formula with both shares it
    return small.where(x < 0, 1) * (1 / (1 + small))


def _relu(x: Real) -> Real:
    return x.like(0).where(x < 0, x)


def _bend(x: Real) -> Real:
    """Return `softplus(x) - relu(x)`."""
    small = (-abs(x)).exp()
    ratio = small / (small + 2)  # at most a third, so the series of the log needs no reduction
    terms = [2 / n for n in range(1, 35 if x.is_double else 15, 2)]
    return ratio * polynomial(ratio * ratio, terms)


def softplus_fall(x: Real, step: Real) -> Real:
    """Return `softplus(x) - softplus(x - step)` for a step that is not negative."""
    if isinstance(x, Tensor):
        return softplus(x) - softplus(x - step)
    return _bend(x) - _bend(x - step) + step.where(step < x, _relu(x))


def log_ways(log_start: Real, count: Real) -> Real:
    """Return `log_rising(start, count) - log_rising(1, count)` for a whole count from 1 to `FEW`.

    It is the log of a short product, so float32 is precise enough.
    """
    product: Real = math.prod(
        (factor * (1 / (i + 1))).where(count.like(i) < count, 1)
        for i, factor in _factors(log_start)
    )
    return product.log() + log_start + (count - 1) * _relu(log_start)


def log_ways_slope(log_start: Real, count: Real) -> Real:
    """Return the derivative of `log_ways` by `log_start`."""
    above, below = count.like(0), count.like(1)  # the sum of the factors' inverses
    for i, factor in _factors(log_start):
        above, below = above * factor + below.where(count.like(i) < count, 0), below * factor
    return 1 + (-abs(log_start)).exp().where(log_start < 0, 1) * above / below


def _factors(log_start: Real) -> list[tuple[int, Real]]:
    """Return each `i` with `(start + i) / max(start, 1)`, so that no product overflows."""
    small, is_low = (-abs(log_start)).exp(), log_start < 0
    start, unit = small.where(is_low, 1), small.like(1).where(is_low, small)
    return [(i, start + i * unit) for i in range(1, FEW)]


def log_rising(start: Real, count: Real) -> Real:
    """Return `lgamma(start + count) - lgamma(start)`. A kernel must use float64.

    It takes Stirling's series, in a form that cancels nothing, after raising a small start.
    """
    if isinstance(count, Tensor):
        return (start + count).lgamma() - torch.as_tensor(start, dtype=count.dtype).lgamma()
    start = count.like(start)
    low = (start + _SHIFT).where(start < _SHIFT, start)
    high = low + count
    above: Real = math.prod((start + count + i) * (1 / high) for i in range(_SHIFT))
    raised = (above / math.prod(start + i for i in range(_SHIFT))).log() + _SHIFT * high.log()
    main = (low - 0.5) * (count / low).log1p() + count * (high.log() - 1)
    series = _series(_LGAMMA_SERIES, high) - _series(_LGAMMA_SERIES, low)
    return main + series - raised.where(start < _SHIFT, 0)


def digamma_rise(start: Real, count: Real) -> Real:
    """Return `digamma(start + count) - digamma(start)`. A kernel must use float64."""
    if isinstance(count, Tensor):
        return (start + count).digamma() - start.digamma()
    low = (start + _SHIFT).where(start < _SHIFT, start)
    high = low + count
    raised: Real = sum(count / ((start + i) * (start + count + i)) for i in range(_SHIFT))
    low_end, high_end = (_series(_DIGAMMA_SERIES, z) * (1 / z) for z in (low, high))
    main = (count / low).log1p() + count * (1 / low) * (1 / high) * 0.5
    return main + low_end - high_end + raised.where(start < _SHIFT, 0)


def _series(coefficients: list[float], z: Real) -> Real:
    return polynomial((1 / z) * (1 / z), coefficients) * (1 / z)
