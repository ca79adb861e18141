"""The losses: for each, its value where the target is zero, at an entry `y`, and their slopes.

All back ends run these same functions. A slope is a tuple, with a derivative for each operand.
A likelihood whose `entry` needs float64 has cheaper formulas for a `few` counts, which are most.
"""

from collections.abc import Callable
from typing import Any

from jitsparse._ops.losses.functions import (
    Real,
    digamma_rise,
    log_rising,
    log_ways,
    log_ways_slope,
    sigmoid,
    softplus,
    softplus_fall,
)


class SquaredError:
    zero = staticmethod(lambda x, _, __: x * x)
    zero_slopes = staticmethod(lambda x, _, __: (x + x,))
    entry = staticmethod(lambda y, x, _, __: (x - y) * (x - y))
    entry_slopes = staticmethod(lambda y, x, _, __: (2 * (x - y),))


class Bernoulli:
    zero = staticmethod(lambda x, _, __: softplus(x))
    zero_slopes = staticmethod(lambda x, _, __: (sigmoid(x),))
    entry = staticmethod(lambda y, x, _, __: y * softplus(-x) + (1 - y) * softplus(x))
    entry_slopes = staticmethod(lambda y, x, _, __: ((1 - y) * sigmoid(x) - y * sigmoid(-x),))


class Poisson:
    zero = staticmethod(lambda x, _, __: x.exp())
    zero_slopes = staticmethod(lambda x, _, __: (x.exp(),))
    entry = staticmethod(lambda y, x, _, __: x.exp() - y * x)
    entry_slopes = staticmethod(lambda y, x, _, __: (x.exp() - y,))


class Categorical:
    """The back end supplies the row's `logsumexp`, and the `total` of its targets."""

    zero = staticmethod(lambda x, logsumexp, total: logsumexp - logsumexp)  # 0, unless it is NaN
    zero_slopes = staticmethod(lambda x, logsumexp, total: (total * (x - logsumexp).exp(),))
    entry = staticmethod(lambda y, x, logsumexp, total: y * (logsumexp - x))
    entry_slopes = staticmethod(lambda y, x, logsumexp, total: (total * (x - logsumexp).exp() - y,))


def _nb_zero(log_mean: Real, log_theta: Real, theta: Real) -> Real:
    return theta * softplus(log_mean - log_theta)


def _nb_zero_slopes(log_mean: Real, log_theta: Real, theta: Real) -> tuple:
    for_mean = theta * sigmoid(log_mean - log_theta)
    return for_mean, _nb_zero(log_mean, log_theta, theta) - for_mean


def _nb_entry(y: Real, log_mean: Real, log_theta: Real, ways: Real) -> Real:
    at_zero = _nb_zero(log_mean, log_theta, log_theta.exp())
    return at_zero + y * softplus(log_theta - log_mean) - ways


def _nb_entry_slopes(y: Real, log_mean: Real, log_theta: Real, of_ways: Real) -> tuple:
    for_mean, for_theta = _nb_zero_slopes(log_mean, log_theta, log_theta.exp())
    pull = y * sigmoid(log_theta - log_mean)
    return for_mean - pull, for_theta + pull - of_ways


class NegativeBinomial:
    """`x` is the log of the mean, and `t` that of theta."""

    zero: Any = staticmethod(lambda x, t, _: _nb_zero(x, t, t.exp()))
    zero_slopes: Any = staticmethod(lambda x, t, _: _nb_zero_slopes(x, t, t.exp()))
    entry = staticmethod(
        lambda y, x, t, _: _nb_entry(y, x, t, log_rising(t.exp(), y) - log_rising(1.0, y))
    )
    entry_slopes = staticmethod(
        lambda y, x, t, _: _nb_entry_slopes(y, x, t, t.exp() * digamma_rise(t.exp(), y))
    )
    few = staticmethod(lambda y, x, t, _: _nb_entry(y, x, t, log_ways(t, y)))
    few_slopes = staticmethod(lambda y, x, t, _: _nb_entry_slopes(y, x, t, log_ways_slope(t, y)))


class GivenTheta(NegativeBinomial):
    """Theta itself is the third operand of `zero`, which pays where all rows share it."""

    zero = staticmethod(_nb_zero)
    zero_slopes = staticmethod(_nb_zero_slopes)


def _inflated(formula: Callable) -> Any:
    return staticmethod(lambda y, x, t, logit: formula(y, x, t, logit) + softplus(logit))


def _inflated_slopes(formula: Callable) -> Any:
    return staticmethod(lambda y, x, t, logit: (*formula(y, x, t, logit), sigmoid(logit)))


class ZeroInflated:
    @staticmethod
    def zero(log_mean: Real, log_theta: Real, logit: Real) -> Real:
        return softplus_fall(-logit, _nb_zero(log_mean, log_theta, log_theta.exp()))

    @staticmethod
    def zero_slopes(log_mean: Real, log_theta: Real, logit: Real) -> tuple:
        for_mean, for_theta = _nb_zero_slopes(log_mean, log_theta, log_theta.exp())
        at_zero = _nb_zero(log_mean, log_theta, log_theta.exp())
        sampled = sigmoid(-logit - at_zero)  # not from inflation
        return sampled * for_mean, sampled * for_theta, sampled - sigmoid(-logit)

    entry, few = _inflated(NegativeBinomial.entry), _inflated(NegativeBinomial.few)
    entry_slopes = _inflated_slopes(NegativeBinomial.entry_slopes)
    few_slopes = _inflated_slopes(NegativeBinomial.few_slopes)


LOSSES: dict[str, Any] = {
    loss.__name__: loss
    for loss in (SquaredError, Bernoulli, Poisson, Categorical, NegativeBinomial, ZeroInflated)
}
#: Those whose targets are counts.
OF_COUNTS = "Poisson", "NegativeBinomial", "ZeroInflated"
