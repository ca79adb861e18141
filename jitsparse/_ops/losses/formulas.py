"""The losses: for each, its value where the target is zero, at an entry `y`, and their slopes.

All back ends run these same functions. A slope is a tuple, with a derivative for each operand.
"""

from typing import Any

from jitsparse._ops.losses.functions import (
    Real,
    digamma_rise,
    log_rising,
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


def _nb_zero(log_mean: Real, log_theta: Real, _: Real) -> Real:
    return log_theta.exp() * softplus(log_mean - log_theta)


def _nb_zero_slopes(log_mean: Real, log_theta: Real, _: Real) -> tuple:
    for_mean = log_theta.exp() * sigmoid(log_mean - log_theta)
    return for_mean, _nb_zero(log_mean, log_theta, _) - for_mean


def _nb_entry(y: Real, log_mean: Real, log_theta: Real, _: Real) -> Real:
    ways = log_rising(log_theta.exp(), y) - log_rising(1.0, y)
    return _nb_zero(log_mean, log_theta, _) + y * softplus(log_theta - log_mean) - ways


def _nb_entry_slopes(y: Real, log_mean: Real, log_theta: Real, _: Real) -> tuple:
    for_mean, for_theta = _nb_zero_slopes(log_mean, log_theta, _)
    pull, theta = y * sigmoid(log_theta - log_mean), log_theta.exp()
    return for_mean - pull, for_theta + pull - theta * digamma_rise(theta, y)


class NegativeBinomial:
    zero, zero_slopes = staticmethod(_nb_zero), staticmethod(_nb_zero_slopes)
    entry, entry_slopes = staticmethod(_nb_entry), staticmethod(_nb_entry_slopes)


class ZeroInflated:
    @staticmethod
    def zero(log_mean: Real, log_theta: Real, logit: Real) -> Real:
        return softplus_fall(-logit, _nb_zero(log_mean, log_theta, logit))

    @staticmethod
    def zero_slopes(log_mean: Real, log_theta: Real, logit: Real) -> tuple:
        for_mean, for_theta = _nb_zero_slopes(log_mean, log_theta, logit)
        sampled = sigmoid(-logit - _nb_zero(log_mean, log_theta, logit))  # not from inflation
        return sampled * for_mean, sampled * for_theta, sampled - sigmoid(-logit)

    @staticmethod
    def entry(y: Real, log_mean: Real, log_theta: Real, logit: Real) -> Real:
        return _nb_entry(y, log_mean, log_theta, logit) + softplus(logit)

    @staticmethod
    def entry_slopes(y: Real, log_mean: Real, log_theta: Real, logit: Real) -> tuple:
        for_mean, for_theta = _nb_entry_slopes(y, log_mean, log_theta, logit)
        return for_mean, for_theta, sigmoid(logit)


LOSSES: dict[str, Any] = {
    loss.__name__: loss
    for loss in (SquaredError, Bernoulli, Poisson, Categorical, NegativeBinomial, ZeroInflated)
}
#: Those whose targets are counts.
OF_COUNTS = "Poisson", "NegativeBinomial", "ZeroInflated"
