"""The Monte Carlo variance of a bridge estimate."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._backend.arrays import sigmoid, xp
from .autocorrelation import compute_autocorrelation_time
from .bridge_equation import BridgeRoot, LogRatios, find_bridge_root

_MAX_LATTICE_GAIN = 1e4
"""It keeps the weight of the draws positive where the proposals' terms are constant."""


class BridgeVariance(NamedTuple):
    """The variance of logml, by source."""

    from_draws: jax.Array
    from_proposals: jax.Array
    weight_ess: jax.Array
    """The smaller effective sample size of the bridge's two sums."""
    lattice_gain: jax.Array
    """The number of independent proposals that one quasi-Monte Carlo proposal is worth."""
    draw_count: jax.Array
    """The number of independent proposals that the draws were weighted as."""

    @property
    def total(self) -> jax.Array:
        return self.from_draws + self.from_proposals


class BridgeSolution(NamedTuple):
    """A root with its variance."""

    root: BridgeRoot
    variance: BridgeVariance


def solve_bridge(
    ratios: LogRatios,
    *,
    follows_training: bool = True,
    lattice_size: int = 1,
    max_draw_odds: float = math.inf,
    max_lattice_gain: float = math.inf,
    min_proposal_variance: ArrayLike = 0.0,
) -> BridgeSolution:
    """Return the root, and the relative variances of the two means (Frühwirth-Schnatter 2004).

    Each variance is taken over both sets of points, weighted by the probability that a point came
    from that side. On independent points this is Bennett's (1976) error. It is more stable than
    each side's own sample variance, since rare points of one side are common on the other.

    Args:
        ratios: Both sides.
        follows_training: Whether each fold's chains continue from its proposal's training draws.
        lattice_size: The length of each independent run of proposals. If it is above 1, the
            bridge weights the proposals by their measured variance, and not by their number.
        max_draw_odds: The largest weight of all the draws, relative to that of all the proposals.
        max_lattice_gain: The largest factor by which lattices may reduce the proposals' variance.
        min_proposal_variance: A lower bound on the relative variance for one proposal.
    """
    num_folds, num_chains, length = ratios.draws.shape
    num_draws, gain = ratios.draws.size, xp.ones((), ratios.draws.dtype)
    num_proposals = num_folds * xp.asarray(ratios.num_proposals, gain.dtype)
    is_filled = xp.arange(ratios.proposals.shape[1]) < ratios.num_proposals
    if lattice_size > 1:
        terms = sigmoid(ratios.proposals - ratios.draws.mean() - ratios.log_odds)
        independent = _measure_variance(terms, is_filled, 1)
        gain = independent / _measure_variance(terms, is_filled, lattice_size)
        gain = xp.clip(xp.nan_to_num(gain, nan=1), 1, min(max_lattice_gain, _MAX_LATTICE_GAIN))
    # The cap costs precision where the weights vary widely, and there a test finds wrong draws.
    dispersion = xp.exp(ratios.draws - ratios.draws.mean()).mean()
    draw_count = xp.fmin(ratios.ess, max_draw_odds * num_proposals * dispersion**4)
    weighted = ratios._replace(ess=draw_count / gain)
    root = find_bridge_root(weighted)

    pooled = xp.concatenate([ratios.draws.reshape(num_folds, -1), ratios.proposals], 1) - root.logml
    terms = sigmoid(pooled - weighted.log_odds)
    numerator = terms[:, num_chains * length :]
    denominator = sigmoid(weighted.log_odds - pooled[:, : num_chains * length])
    # The probability that a point is a posterior draw, given its ratio.
    responsibility, draw_weight = sigmoid(pooled - ratios.log_odds), ratios.ess / num_draws
    weight = xp.concatenate([xp.full(num_chains * length, draw_weight, gain.dtype), is_filled])
    sides = xp.stack([weight * responsibility, weight * (1 - responsibility)])
    sides /= sides.sum(-1, keepdims=True) + jnp.finfo(gain.dtype).tiny
    means = (sides * terms).sum(-1, keepdims=True)
    draw_variance, proposal_variance = (sides * xp.square(terms - means)).sum(-1).mean(-1)
    if lattice_size > 1:
        # A lattice does nothing for terms that are rarer than one in a lattice. Their part of the
        # variance is too noisy to measure between lattices, so it comes from both sets of points.
        maxima = numerator.reshape(num_folds, -1, lattice_size).max(-1)
        limit = maxima.sum() * lattice_size / num_proposals
        rare = (sides[1] * xp.square(xp.maximum(terms - limit, 0))).sum(-1).mean()
        common = _measure_variance(xp.minimum(numerator, limit), is_filled, lattice_size)
        measured = _measure_variance(numerator, is_filled, lattice_size)
        floor = proposal_variance / max_lattice_gain
        proposal_variance = xp.maximum(xp.maximum(measured, common + rare), floor)

    series = (denominator - denominator.mean(1, keepdims=True)).reshape(ratios.draws.shape)
    series = series.swapaxes(0, 1).reshape(num_chains, -1, 1)
    autocorrelation_time = compute_autocorrelation_time(series)[0]
    from_draws = autocorrelation_time * draw_variance / xp.square(denominator.mean()) / num_draws
    from_proposals = proposal_variance / xp.square(numerator.sum()) * num_proposals
    floor = xp.asarray(min_proposal_variance, gain.dtype) / num_proposals
    from_proposals = xp.maximum(from_proposals, floor)
    # A slow chain still resembles the training draws after the split. That bias and the variance
    # both grow with the number of fitted parameters, and in simulations stay under this ratio.
    num_boundaries = follows_training * num_folds * num_chains
    bias = num_boundaries * (from_draws + from_proposals) * (1 - 1 / autocorrelation_time)
    # A variance from few effective draws is itself noisy. This inflates it as Student's t would.
    correction = 1 + 3 * xp.maximum(autocorrelation_time, 1 / draw_weight) / num_draws
    variance = BridgeVariance(
        from_draws=correction * from_draws + xp.square(bias),
        from_proposals=correction * from_proposals,
        weight_ess=xp.minimum(_compute_ess(numerator), _compute_ess(denominator)),
        lattice_gain=gain,
        draw_count=draw_count,
    )
    return BridgeSolution(root, variance)


def _measure_variance(terms: jax.Array, is_filled: jax.Array, run_length: int) -> jax.Array:
    """Return the variance for one term that the spread between independent runs implies."""
    num_terms = is_filled.sum(dtype=terms.dtype)
    centered = (terms - terms.sum(1, keepdims=True) / num_terms) * is_filled
    sums = centered.reshape(len(terms), -1, run_length).sum(-1)
    degrees_of_freedom = len(terms) * (num_terms / run_length - 1)
    # As with Student's t, a variance from few replicates needs a wider interval.
    return xp.square(sums).sum() / (run_length * degrees_of_freedom) * (1 + 3 / degrees_of_freedom)


def _compute_ess(weights: jax.Array) -> jax.Array:
    return xp.square(weights.sum()) / xp.square(weights).sum()
