"""The ratio of two normalising constants, from points that were sampled for one of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._backend.dispatch import jit
from .._diagnostics.thresholds import Check
from .._numerics.autocorrelation import compute_autocorrelation_time
from .._numerics.splits import Split, merge_folds
from .._numerics.weight_statistics import (
    compute_weight_statistics,
    estimate_tail_shape,
    mask_invalid,
)
from .._proposals.base import DEFAULT_TAIL_WEIGHT, Transform, compute_base_log_density, sample_base

_KEY_INDEX = 2**31 - 1
"""The bridge folds no such number into the same key."""


class PooledPoints(NamedTuple):
    """Posterior draws and as many proposals, as one sample. Arrays are (side, chain, point)."""

    log_mixture: jax.Array
    """The log of the density that the points come from together, over the weight of each."""
    log_weights: jax.Array
    """The weights that make the points a sample of the fitted posterior."""
    responsibility: jax.Array
    """The fraction of the mixture's density that is the posterior's."""


class Ratio(NamedTuple):
    """The log ratio of the other density's integral to the fitted one's."""

    log_ratio: jax.Array
    variance: jax.Array
    leverage: jax.Array
    """The derivative of the other density's log integral in that of the fitted one."""
    ess: jax.Array
    tail_shape: jax.Array
    weights: jax.Array
    """The weights of the points under the other density, with a sum of 1."""
    nan_fractions: jax.Array
    """On each side, the fraction of points where it is NaN or +inf, and so counts as zero."""


@jit()
def sample_points(draws: jax.Array, transforms: Transform, key: jax.Array) -> tuple[jax.Array, ...]:
    """Return the draws and as many proposals, and their log proposal, by (side, chain, point).

    Reweighted draws alone cannot show what lies beyond a hard edge that moves with the value.
    """
    held_out = Split.CYCLIC.apply(draws)[1]
    sampled = sample_base(
        jax.random.fold_in(key, _KEY_INDEX), held_out.mT.shape, DEFAULT_TAIL_WEIGHT
    ).mT
    proposals, proposals_log_det = jax.vmap(lambda fold, x: fold.forward(x))(transforms, sampled)
    base, log_det = jax.vmap(lambda fold, x: fold.inverse(x))(transforms, held_out)
    log_proposal = (
        compute_base_log_density(base, DEFAULT_TAIL_WEIGHT) - log_det,
        compute_base_log_density(sampled, DEFAULT_TAIL_WEIGHT) - proposals_log_det,
    )
    pairs = (held_out, proposals), log_proposal
    return tuple(jnp.stack([merge_folds(side, len(draws)) for side in pair]) for pair in pairs)


@jit()
def pool_points(
    log_density: jax.Array, logml: jax.Array, log_proposal: jax.Array, ess: jax.Array
) -> PooledPoints:
    """Pool the two sides by the balance heuristic (Veach and Guibas 1995)."""
    log_posterior = mask_invalid(log_density - logml)
    log_draw_weight = jnp.log(ess / log_posterior[0].size)
    log_mixture = jnp.logaddexp(log_draw_weight + log_posterior, log_proposal)
    responsibility = jnp.exp(log_draw_weight + log_posterior - log_mixture)
    log_mixture = log_mixture.at[0].add(-log_draw_weight)
    return PooledPoints(log_mixture, log_posterior - log_mixture, responsibility)


@jit()
def reweight_points(points: PooledPoints, log_density: jax.Array, logml: jax.Array) -> Ratio:
    """Return the ratio for another log density at the pooled points. `logml` is the fitted one."""
    log_weights = mask_invalid(log_density - logml) - points.log_mixture
    log_ratio = jax.nn.logsumexp(log_weights) - jax.nn.logsumexp(points.log_weights)

    log_weights = jax.lax.stop_gradient(log_weights)
    weights = jax.nn.softmax(log_weights, axis=None)
    influence = weights - jax.nn.softmax(points.log_weights, axis=None)
    variances = influence.var((1, 2)) * influence[0].size
    inflation = compute_autocorrelation_time(influence[0, ..., None] * influence[0].size)[0]
    squares = jnp.square(weights).sum((1, 2))
    statistics = compute_weight_statistics(log_weights.ravel())
    return Ratio(
        log_ratio,
        variance=inflation * variances[0] + variances[1],
        leverage=1 + (influence * points.responsibility).sum(),
        ess=1 / (inflation * squares[0] + squares[1]),
        tail_shape=estimate_tail_shape(statistics, Check.WEIGHT_TAIL.threshold),
        weights=weights,
        nan_fractions=(~(log_density < jnp.inf)).mean((1, 2), dtype=float),
    )
