"""Weight rounds of proposals, and check their mean."""

from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from ..._backend.arrays import softmax, xp
from ..._backend.dispatch import jit, jit_if_traced, jit_or_numpy, while_loop
from ..._core.density import Density
from ..._core.sample import PosteriorSample
from ..._diagnostics.thresholds import Check
from ..._diagnostics.weights import WeightMean, check_weight_ess, check_weight_tail
from ..._estimate import LogDensities
from ..._numerics.weight_statistics import (
    WeightStatistics,
    compute_weight_statistics,
    merge_weight_statistics,
)
from ..finalize import RawEstimate, build_estimate
from ..log_weights import subsample_for_plot
from ..prior import check_rounding, compute_log_ratio, get_bound_value
from ..stopping import StoppingRule
from .proposals import Proposal

_NUM_RESAMPLED_POINTS = 4096
_PROBE_SCALE, _MAX_PROBE_DROP = 3, 8
"""A probe is this many times further from the mean in one coordinate. It shows posterior mass if
its log density has dropped by fewer nats than this."""


class _Round(NamedTuple):
    points: jax.Array
    log_density: jax.Array
    log_proposal: jax.Array

    @property
    def log_weights(self) -> jax.Array:
        return compute_log_ratio(self.log_density, self.log_proposal)


class _Totals(NamedTuple):
    num_rounds: jax.Array
    weights: WeightStatistics
    num_invalid: jax.Array
    """The points at which the density was NaN or +inf."""
    num_on_bounds: jax.Array
    """The points that have no weight because they were rounded onto a bound."""


@jit_if_traced("round_size", "probe_support", "keep")
def run_rounds(
    density: Density,
    proposal: Proposal,
    sample: PosteriorSample | None,
    key: jax.Array,
    rule: StoppingRule | None,
    round_size: int,
    probe_support: bool,
    keep: bool,
) -> tuple[RawEstimate, tuple[jax.Array, jax.Array]]:
    """Return the mean weight, and equally weighted posterior points with their log densities.

    With no `rule` there is one round. The draws of a `sample` show what the proposals miss. With
    none, `probe_support` asks for a search for regions where the proposal is zero.
    """

    def sample_round(index: ArrayLike) -> _Round:
        points, log_proposal = _sample_points(proposal, key, index, round_size)
        return _Round(points, density(points), log_proposal)

    first = sample_round(np.int32(0))
    totals = _add_round(None, first)
    if rule is not None:
        totals = while_loop(
            lambda totals: _should_continue(totals, rule, round_size),
            lambda totals: _add_round(totals, sample_round(totals.num_rounds)),
            totals,
        )
    posterior = _resample_points(first)
    has_gap, at_draws = np.False_, None
    if sample is not None:
        at_draws = _compute_log_proposal(proposal, sample.draws)
    elif probe_support:
        probes = _stretch_points(posterior[0])
        at_probes = density.restrict_to(*posterior)(probes), _compute_log_proposal(proposal, probes)
        has_gap = _has_support_gap(posterior[1], *at_probes)
    return _build_estimate(
        first, totals, posterior, sample, at_draws, has_gap, keep=keep
    ), posterior


@jit("num_points")
def _sample_points(
    proposal: Proposal, key: jax.Array, index: ArrayLike, num_points: int
) -> tuple[jax.Array, jax.Array]:
    points = proposal.sample(jax.random.fold_in(key, index), num_points)
    return points, proposal.log_prob(points)


@jit()
def _compute_log_proposal(proposal: Proposal, points: jax.Array) -> jax.Array:
    return proposal.log_prob(points.reshape(-1, points.shape[-1]))


@jit_or_numpy()
def _add_round(totals: _Totals | None, latest: _Round) -> _Totals:
    is_inside = ~xp.isnan(latest.points).any(1)
    is_on_bound = (xp.abs(latest.points) == get_bound_value()).any(1)
    is_on_bound &= xp.isnan(latest.log_density - latest.log_proposal)
    added = _Totals(
        xp.int32(1),
        compute_weight_statistics(latest.log_weights),
        (is_inside & ~(latest.log_density < xp.inf)).sum(dtype=float),
        (is_inside & is_on_bound).sum(dtype=float),
    )
    if totals is None:
        return added
    weights = merge_weight_statistics(totals.weights, added.weights)
    return jax.tree.map(xp.add, totals, added)._replace(weights=weights)


@jit_or_numpy()
def _should_continue(totals: _Totals, rule: StoppingRule, round_size: ArrayLike) -> jax.Array:
    # The variance of too few effective weights is unknown.
    is_known = totals.weights.ess >= Check.WEIGHT_ESS.threshold
    variance = xp.where(is_known, totals.weights.corrected_variance, xp.inf)
    return rule.should_continue(variance, (totals.num_rounds + 1) * round_size)


@jit_or_numpy()
def _resample_points(latest: _Round) -> tuple[jax.Array, jax.Array]:
    num_points = min(_NUM_RESAMPLED_POINTS, len(latest.points))
    cumulative = xp.cumsum(softmax(latest.log_weights))
    indices = xp.searchsorted(
        cumulative, (xp.arange(num_points) + 0.5) / num_points * cumulative[-1]
    )
    indices = xp.minimum(indices, len(cumulative) - 1)  # With no weight at all, the sum is NaN.
    return latest.points[indices], latest.log_density[indices]


@jit_or_numpy()
def _stretch_points(points: jax.Array) -> jax.Array:
    num_points, num_dimensions = points.shape
    mask = xp.arange(num_points)[:, None] % num_dimensions == xp.arange(num_dimensions)
    return points + (_PROBE_SCALE - 1) * mask * (points - points.mean(0))


@jit_or_numpy()
def _has_support_gap(before: jax.Array, after: jax.Array, log_proposal: jax.Array) -> jax.Array:
    return ((log_proposal == -xp.inf) & (after > before - _MAX_PROBE_DROP)).any()


@jit_or_numpy("keep")
def _build_estimate(
    first: _Round,
    totals: _Totals,
    posterior: tuple[jax.Array, jax.Array],
    sample: PosteriorSample | None,
    at_draws: jax.Array | None,
    has_gap: ArrayLike,
    keep: bool,
) -> RawEstimate:
    rounding, rounding_check = check_rounding(*posterior)
    draws, kept_at_draws, log_ratios, inherited = posterior[0], (xp.empty(0), xp.empty(0)), None, []
    if sample is not None and at_draws is not None:
        rounding, has_gap = (
            xp.maximum(rounding, sample.density_rounding),
            (at_draws == -xp.inf).any(),
        )
        draws, kept_at_draws = sample.draws, (sample.log_density.ravel(), at_draws)
        log_ratios, inherited = kept_at_draws[0] - at_draws, [sample.diagnostics]
    mean, num_weights = (
        WeightMean(totals.weights, 1, rounding, log_ratios),
        totals.weights.num_weights,
    )
    return build_estimate(
        totals.weights.log_mean,
        mean.se,
        *inherited,
        Check.SUPPORT_GAP.evaluate(has_gap),
        check_weight_ess(mean),
        check_weight_tail(mean),
        rounding_check,
        Check.BOUNDARY_ROUNDING.evaluate(totals.num_on_bounds / num_weights, threshold=mean.se),
        num_evals=totals.num_rounds * len(first.points) + (sample.num_evals if sample else 0),
        nan_fraction=totals.num_invalid / num_weights,
        ess=sample.ess if sample else 0,
        log_ratios=(log_ratios, first.log_weights),
        plot_points=(subsample_for_plot(draws), subsample_for_plot(first.points)),
        kept=LogDensities(*kept_at_draws, first.log_density, first.log_proposal) if keep else None,
        missed_mass=sample.missed_mass if sample else None,
    )
