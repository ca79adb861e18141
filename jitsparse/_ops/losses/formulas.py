"""The losses, as formulas that all back ends run.

Each loss is a class of static methods. `zero` gives its value where the target is zero, and `entry`
where the target `y` is not. They take three operands, of which a loss ignores those that it lacks.
`zero_slopes` and `entry_slopes` return a tuple with the derivative by each operand.

A likelihood whose `entry` needs float64 also has `few`, a cheaper formula for small whole counts.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from jitsparse._ops.losses.functions import (
    HUGE,
    Real,
    decay,
    log1p_ratio,
    log_binomial,
    log_binomial_of_few,
    log_binomial_slope,
    log_binomial_slope_of_few,
    negative_part,
    relu,
    select,
    sigmoid,
    softplus,
    softplus_drop,
    softplus_excess,
    weighted,
)

Slopes = tuple[Real, ...]


class SquaredError:
    @staticmethod
    def zero(x: Real, _a: Real, _b: Real) -> Real:
        return x * x

    @staticmethod
    def zero_slopes(x: Real, _a: Real, _b: Real) -> Slopes:
        return (x + x,)

    @staticmethod
    def entry(y: Real, x: Real, _a: Real, _b: Real) -> Real:
        return (x - y) * (x - y)

    @staticmethod
    def entry_slopes(y: Real, x: Real, _a: Real, _b: Real) -> Slopes:
        return (2 * (x - y),)


class Bernoulli:
    @staticmethod
    def zero(logit: Real, _a: Real, _b: Real) -> Real:
        return softplus(logit)

    @staticmethod
    def zero_slopes(logit: Real, _a: Real, _b: Real) -> Slopes:
        return (sigmoid(logit),)

    @staticmethod
    def entry(y: Real, logit: Real, _a: Real, _b: Real) -> Real:
        return y * softplus(-logit) + weighted(1 - y, softplus(logit))

    @staticmethod
    def entry_slopes(y: Real, logit: Real, _a: Real, _b: Real) -> Slopes:
        return ((1 - y) * sigmoid(logit) - y * sigmoid(-logit),)


class WeightedBernoulli(Bernoulli):
    """The second operand weighs the positive part of each target, as torch's `pos_weight` does."""

    @staticmethod
    def zero_slopes(logit: Real, weight: Real, _b: Real) -> Slopes:
        return sigmoid(logit), 0 * weight

    @staticmethod
    def entry(y: Real, logit: Real, weight: Real, _b: Real) -> Real:
        return weighted(weight * y, softplus(-logit)) + weighted(1 - y, softplus(logit))

    @staticmethod
    def entry_slopes(y: Real, logit: Real, weight: Real, _b: Real) -> Slopes:
        by_logit = (1 - y) * sigmoid(logit) - weight * y * sigmoid(-logit)
        return by_logit, weighted(y, softplus(-logit))


class Poisson:
    @staticmethod
    def zero(log_rate: Real, _a: Real, _b: Real) -> Real:
        return log_rate.exp()

    @staticmethod
    def zero_slopes(log_rate: Real, _a: Real, _b: Real) -> Slopes:
        return (log_rate.exp(),)

    @staticmethod
    def entry(y: Real, log_rate: Real, _a: Real, _b: Real) -> Real:
        return log_rate.exp() - y * select(log_rate > HUGE, 0, log_rate)

    @staticmethod
    def entry_slopes(y: Real, log_rate: Real, _a: Real, _b: Real) -> Slopes:
        return (log_rate.exp() - y,)


class Categorical:
    """The back end supplies the row's `logsumexp`, and the `total` of its targets."""

    @staticmethod
    def zero(logit: Real, logsumexp: Real, total: Real) -> Real:
        return logsumexp - logsumexp  # 0, unless the row holds a NaN

    @staticmethod
    def zero_slopes(logit: Real, logsumexp: Real, total: Real) -> Slopes:
        return (total * (logit - logsumexp).exp(),)

    @staticmethod
    def entry(y: Real, logit: Real, logsumexp: Real, total: Real) -> Real:
        return y * (logsumexp - logit)

    @staticmethod
    def entry_slopes(y: Real, logit: Real, logsumexp: Real, total: Real) -> Slopes:
        return (total * (logit - logsumexp).exp() - y,)


class NegativeBinomial:
    """At a zero it is `theta * log1p(mean / theta)`.

    The smaller of the mean and theta is factored out of that, since the other may overflow.
    """

    @staticmethod
    def zero(log_mean: Real, log_theta: Real, _b: Real) -> Real:
        log_odds, smaller = _odds_and_smaller(log_mean, log_theta)
        small = decay(log_odds)
        ratio = log1p_ratio(small)
        loss = smaller * select(log_odds < 0, ratio, log_odds + small * ratio)
        return select(log_mean > HUGE, log_mean, loss)

    @staticmethod
    def zero_slopes(log_mean: Real, log_theta: Real, _b: Real) -> Slopes:
        log_odds, smaller = _odds_and_smaller(log_mean, log_theta)
        by_mean = smaller * (1 / (1 + decay(log_odds)))
        return by_mean, NegativeBinomial.zero(log_mean, log_theta, _b) - by_mean

    @staticmethod
    def entry(y: Real, log_mean: Real, log_theta: Real, _b: Real) -> Real:
        return _without_binomial(y, log_mean, log_theta) - log_binomial(log_theta, y)

    @staticmethod
    def entry_slopes(y: Real, log_mean: Real, log_theta: Real, _b: Real) -> Slopes:
        by_mean, by_theta = _slopes_without_binomial(y, log_mean, log_theta)
        return by_mean, by_theta - log_binomial_slope(log_theta, y)

    @staticmethod
    def few(y: Real, log_mean: Real, log_theta: Real, _b: Real) -> Real:
        return _without_binomial(y, log_mean, log_theta) - log_binomial_of_few(log_theta, y)

    @staticmethod
    def few_slopes(y: Real, log_mean: Real, log_theta: Real, _b: Real) -> Slopes:
        by_mean, by_theta = _slopes_without_binomial(y, log_mean, log_theta)
        return by_mean, by_theta - log_binomial_slope_of_few(log_theta, y)


def _odds_and_smaller(log_mean: Real, log_theta: Real) -> tuple[Real, Real]:
    """Return `log(mean / theta)`, which stays finite for a theta of 0, and `min(mean, theta)`."""
    log_odds = log_mean - _above_minus_infinity(log_theta)
    return log_odds, select(log_odds < 0, log_mean, log_theta).exp()


def _above_minus_infinity(x: Real) -> Real:
    return select(x < -HUGE, -HUGE, x)


def _without_binomial(y: Real, log_mean: Real, log_theta: Real) -> Real:
    """Return the negative binomial's loss, less the part that `log_binomial` gives."""
    log_odds, _ = _odds_and_smaller(log_mean, log_theta)
    # This is softplus(-log_odds) - relu(log_theta), without adding and subtracting log_theta.
    if_theta_is_larger = negative_part(_above_minus_infinity(log_theta)) - log_mean
    linear_part = select(log_odds < 0, if_theta_is_larger, -relu(log_theta))
    per_count = softplus_excess(log_odds) + linear_part
    return NegativeBinomial.zero(log_mean, log_theta, None) + y * per_count


def _slopes_without_binomial(y: Real, log_mean: Real, log_theta: Real) -> Slopes:
    log_odds, _ = _odds_and_smaller(log_mean, log_theta)
    by_mean, by_theta = NegativeBinomial.zero_slopes(log_mean, log_theta, None)
    from_counts = y * sigmoid(-log_odds)
    return by_mean - from_counts, by_theta + from_counts


class GivenTheta(NegativeBinomial):
    """Theta itself is the third operand, which saves an exponential where all rows share it.

    It must lie within `exp(±MODERATE_LOG_THETA)`.
    """

    @staticmethod
    def zero(log_mean: Real, log_theta: Real, theta: Real) -> Real:
        return theta * softplus(log_mean - log_theta)

    @staticmethod
    def zero_slopes(log_mean: Real, log_theta: Real, theta: Real) -> Slopes:
        by_mean = theta * sigmoid(log_mean - log_theta)
        return by_mean, GivenTheta.zero(log_mean, log_theta, theta) - by_mean


class ZeroInflated:
    """A zero with the chance `sigmoid(logit)`, and otherwise a negative binomial's count."""

    @staticmethod
    def zero(log_mean: Real, log_theta: Real, logit: Real) -> Real:
        return softplus_drop(-logit, NegativeBinomial.zero(log_mean, log_theta, None))

    @staticmethod
    def zero_slopes(log_mean: Real, log_theta: Real, logit: Real) -> Slopes:
        by_mean, by_theta = NegativeBinomial.zero_slopes(log_mean, log_theta, None)
        # The chance that the zero is a count, and not one of the extra zeros.
        is_count = sigmoid(-logit - NegativeBinomial.zero(log_mean, log_theta, None))
        return is_count * by_mean, is_count * by_theta, is_count - sigmoid(-logit)

    @staticmethod
    def entry(y: Real, log_mean: Real, log_theta: Real, logit: Real) -> Real:
        return NegativeBinomial.entry(y, log_mean, log_theta, None) + softplus(logit)

    @staticmethod
    def entry_slopes(y: Real, log_mean: Real, log_theta: Real, logit: Real) -> Slopes:
        return *NegativeBinomial.entry_slopes(y, log_mean, log_theta, None), sigmoid(logit)

    @staticmethod
    def few(y: Real, log_mean: Real, log_theta: Real, logit: Real) -> Real:
        return NegativeBinomial.few(y, log_mean, log_theta, None) + softplus(logit)

    @staticmethod
    def few_slopes(y: Real, log_mean: Real, log_theta: Real, logit: Real) -> Slopes:
        return *NegativeBinomial.few_slopes(y, log_mean, log_theta, None), sigmoid(logit)


#: The losses by name. Exported programs hold these names.
LOSSES: dict[str, Any] = {
    loss.__name__: loss
    for loss in (
        SquaredError,
        Bernoulli,
        WeightedBernoulli,
        Poisson,
        Categorical,
        NegativeBinomial,
        ZeroInflated,
    )
}
#: Those whose targets are counts.
OF_COUNTS = "Poisson", "NegativeBinomial", "ZeroInflated"
MODERATE_LOG_THETA = 40


def pad_to_three(operands: Sequence[Tensor]) -> list[Tensor]:
    """Repeat the first operand in place of those that a loss lacks. Its formulas ignore them."""
    return [*operands, operands[0], operands[0]][:3]


def check_counts(name: str, values: Tensor) -> None:
    """Raise if the target of a loss of counts has a negative value. It waits for a GPU."""
    if name in OF_COUNTS and (is_negative := values < 0).any():
        raise ValueError(f"target must hold counts, but has {values[is_negative][0]:g}")
