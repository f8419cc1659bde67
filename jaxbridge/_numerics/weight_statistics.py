"""The mean of positive weights, with its variance and the shape of their tail.

Importance sampling and the harmonic mean are the two limits of the bridge. Each is one such mean,
and its weights, unlike the bridge's, have no upper bound.
"""

import math
from typing import NamedTuple

import jax

from .._backend.arrays import nanmean, softmax, top_k, xp

_MAX_VARIANCE_ESS = 100
"""A sample variance that rests on more weights than this is stable, whatever the tail."""
_NUM_PROFILE_POINTS = 40


class WeightStatistics(NamedTuple):
    """A summary of weights, whose size does not grow as sets are merged."""

    num_weights: jax.Array
    log_mean: jax.Array
    squared_cv: jax.Array
    """The variance of one weight, over the squared mean."""
    largest: jax.Array
    """The logs of the largest weights, in descending order."""

    @property
    def ess(self) -> jax.Array:
        """The effective sample size (Kish 1965)."""
        return self.num_weights / (1 + self.squared_cv)

    @property
    def variance(self) -> jax.Array:
        """The variance of `log_mean`, if the weights are independent."""
        return self.squared_cv / (self.num_weights - 1)

    @property
    def variance_ess(self) -> jax.Array:
        """The effective number of terms in the sample variance, judged by the largest weights."""
        deviations = xp.expm1(self.largest - self.log_mean)
        fractions = xp.square(deviations) / (self.num_weights * self.squared_cv)
        return 1 / xp.nansum(xp.square(fractions))

    @property
    def corrected_variance(self) -> jax.Array:
        """`variance`, doubled if it rests on 10 weights, and hardly changed if on hundreds."""
        return self.variance * (1 + 10 / self.variance_ess)


def compute_weight_statistics(log_weights: jax.Array) -> WeightStatistics:
    """Summarise a vector of log weights, in which -inf is a weight of zero."""
    num_weights = len(log_weights)
    largest = top_k(log_weights, min(math.ceil(3 * num_weights**0.5), num_weights // 5))
    shift = xp.where(largest[0] > -xp.inf, largest[0], 0)
    weights = xp.exp(log_weights - shift)
    mean = weights.mean()
    squared_cv = xp.where(mean > 0, xp.square(weights / mean - 1).mean(), num_weights)
    return WeightStatistics(
        xp.asarray(num_weights, float), shift + xp.log(mean), squared_cv, largest
    )


def merge_weight_statistics(first: WeightStatistics, second: WeightStatistics) -> WeightStatistics:
    """Return the summary of both sets of weights."""
    counts, log_means, squared_cvs = map(xp.stack, zip(first[:3], second[:3], strict=True))
    fractions, shift = counts / counts.sum(), xp.nan_to_num(log_means.max())
    means = xp.exp(log_means - shift)
    mean = (fractions * means).sum()
    moments = squared_cvs * xp.square(means / mean) + xp.square(means / mean - 1)
    return WeightStatistics(
        counts.sum(),
        shift + xp.log(mean),
        xp.where(mean > 0, (fractions * moments).sum(), counts.sum()),
        top_k(xp.concatenate([first.largest, second.largest]), len(first.largest)),
    )


def estimate_tail_shape(weights: WeightStatistics, threshold: float) -> jax.Array:
    """Return the Pareto shape to compare with a threshold, or 0 if the variance is stable."""
    # Beyond the effective sample size, a fit would describe the bulk and not the tail.
    size = xp.minimum(weights.ess, len(weights.largest) - 1).astype(xp.int32)
    shape = _fit_pareto_shape(xp.exp(weights.largest - weights.log_mean), size)
    # The samples in which a heavy tail looks light are those whose mean is too low. Hill's (1975)
    # estimate is more stable and detects them, but it overstates a tail that is clearly bounded.
    hill = xp.maximum(weights.largest - weights.largest[size], 0).sum() / size
    is_unclear = shape + 2 * (1 + shape) / xp.sqrt(size) > 0.9 * threshold
    shape = xp.where(is_unclear, xp.maximum(shape, hill), shape)
    return xp.where(weights.variance_ess < _MAX_VARIANCE_ESS, shape, 0)


def estimate_unsampled_mass(weights: WeightStatistics, log_weights: jax.Array) -> jax.Array:
    """Return the fraction of the true mean that lies above the largest weight seen.

    Args:
        weights: The summary of the weights w = p / q at points from q.
        log_weights: log w at points from p, which reach regions that q seldom does.
    """
    return nanmean(-xp.expm1(xp.minimum(weights.largest[0] - log_weights, 0)))


def _fit_pareto_shape(descending: jax.Array, size: jax.Array) -> jax.Array:
    """Fit a generalised Pareto law to the first `size` values (Zhang and Stephens 2009).

    BlackJAX's `pareto_khat` needs a static `size`, and its shrinkage overstates a bounded tail.
    """
    excess = xp.maximum(descending - descending[size], 0)
    quartile = xp.maximum(excess[size * 3 // 4], 1e-6 * excess[0])
    grid = _NUM_PROFILE_POINTS / (xp.arange(_NUM_PROFILE_POINTS) + 0.5)
    rates = 1 / excess[0] + (1 - xp.sqrt(grid)) / (3 * quartile)
    shapes = xp.log1p(-rates[:, None] * excess).sum(1) / size
    profile = xp.nan_to_num(size * (xp.log(-rates / shapes) - shapes - 1), nan=-xp.inf)
    return xp.log1p(-(softmax(profile) * rates).sum() * excess).sum() / size


def mask_invalid(log_values: jax.Array) -> jax.Array:
    """Replace NaN and +inf by -inf, so that those points have zero weight."""
    return xp.where(log_values < xp.inf, log_values, -xp.inf)
