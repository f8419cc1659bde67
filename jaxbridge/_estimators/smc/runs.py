"""A pilot run from the prior, then repeated runs from a Gaussian fitted to its particles."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from ..._backend.arrays import select, xp
from ..._backend.dispatch import is_traced, jit, jit_if_traced, jit_or_numpy, while_loop
from ..._backend.traced_function import TracedFunction
from ..._core.density import Density, replace_unreachable
from ..._diagnostics.thresholds import Check
from ..._numerics.weight_statistics import (
    WeightStatistics,
    compute_weight_statistics,
    merge_weight_statistics,
)
from ..._proposals.base import DEFAULT_TAIL_WEIGHT, Transform, sample_base
from ..finalize import RawEstimate, build_estimate
from ..log_weights import subsample_for_plot
from ..prior import TracedDistribution, check_rounding, flatten_positions
from ..stopping import StoppingRule
from . import tempering
from .density import Particles, TemperedDensity, evaluate_particles
from .tempering import EMPTY_SCHEDULE, NUM_ISLANDS, AdaptationState, SMCState

_MIN_RUNS = int(Check.NUM_SMC_RUNS.threshold)
_PILOT_LOG_WEIGHT_STD, _LOG_WEIGHT_STD, _MIN_LOG_WEIGHT_STD = 0.8, 0.4, 0.08
"""For one step in β. The runs start again with half as much while the variance between islands
exceeds half its limit, down to the minimum."""
_MAX_ROUND_TRIP_ERROR = 0.05
"""On the unconstrained scale. A larger one means that a position was rounded near a bound."""


class _Runs(NamedTuple):
    """The finished runs at the current `log_weight_std`."""

    num_runs: Any
    islands: WeightStatistics
    island_variance: Any
    """Summed over the runs."""
    log_weight_std: Any
    schedule: Any
    should_continue: Any


@jit_if_traced("num_particles", "keep", "report")
def run_smc(
    density: Density,
    prior: TracedDistribution,
    round_trip: TracedFunction,
    key: jax.Array,
    rule: StoppingRule,
    max_evals: ArrayLike,
    num_particles: int,
    keep: bool,
    report: Callable[[str, SMCState], object] | None = None,
) -> tuple[RawEstimate, Particles, jax.Array]:
    """Return the estimate, equally weighted posterior particles, and the last β.

    `round_trip` maps an unconstrained position to the constrained one and back. Past the rule's
    budget, only the runs that a standard error needs are started. `max_evals` stops any run.
    """
    points, keys = _sample_prior(prior, key, num_particles)

    def run_once(label: str, tempered: TemperedDensity, start: Particles, *state: Any) -> SMCState:
        adaptation, log_weight_std = state
        config = tempering.TemperingConfig(log_weight_std, max_evals, np.bool(label != "run"))
        options = {"refit": label == "pilot", "report": lambda now: report and report(label, now)}
        beta = label == "particles"
        return tempering.run_tempering(
            tempered, start, beta, adaptation, config, keys[0], **options
        )

    transform, pilot_std = tempering.fit_particles(points, None), np.float64(_PILOT_LOG_WEIGHT_STD)
    tempered = TemperedDensity(
        density, prior.density, np.True_, transform, np.float64(DEFAULT_TAIL_WEIGHT)
    )
    from_prior, step_size = evaluate_particles(tempered, points), density.layout.size**-0.25
    adaptation = AdaptationState(np.float64(step_size), np.int32(0), np.int32(0), EMPTY_SCHEDULE)
    pilot = run_once("pilot", tempered, from_prior, adaptation, pilot_std)

    points = pilot.particles.points
    gradients = density.compute_gradients(points) if tempering.needs_low_rank(points) else None
    transform = tempering.fit_particles(points, gradients)
    tempered = tempered._replace(starts_from_prior=np.False_, transform=transform)
    restricted = density.restrict_to(points, pilot.particles.log_density)

    def add_run(carry: tuple[_Runs, Particles, SMCState]) -> tuple[_Runs, Particles, SMCState]:
        runs, adaptation = carry[0], carry[2].adaptation._replace(schedule=carry[0].schedule)
        proposed = _sample_proposal(transform, keys[1], adaptation.num_steps, points.shape)
        if restricted.trust_region is None:
            start = evaluate_particles(tempered, proposed)
        else:
            proposed, is_reachable = replace_unreachable(restricted, proposed)
            start = _mask_particles(evaluate_particles(tempered, proposed), is_reachable)
        end = run_once("run", tempered, start, adaptation, runs.log_weight_std)
        summary = end._replace(particles=None)
        return _record_run(runs, summary, adaptation.num_evals, rule, max_evals), start, end

    pilot_islands, zero = _summarize_islands(pilot.logml), np.float64(0)
    runs = _Runs(
        np.int32(0), pilot_islands, zero, zero + _LOG_WEIGHT_STD, EMPTY_SCHEDULE, pilot.beta == 1
    )
    runs, start, last = while_loop(
        lambda carry: carry[0].should_continue, add_run, (runs, from_prior, pilot)
    )

    # Unmerged islands are near enough to the posterior for the checks and the plots.
    needs_merge = keep or is_traced(density)
    posterior = tempering.merge_islands(last, keys[2]) if needs_merge else last.particles
    end = run_once("particles", tempered, posterior, last.adaptation, pilot_std) if keep else last
    posterior = end.particles if keep else posterior
    positions, unresolved_fraction = _constrain_particles(density, round_trip, posterior.points)
    counts = pilot.adaptation.num_steps, end.adaptation.num_evals
    particles = from_prior, start, posterior
    raw = _build_estimate(pilot_islands, runs, particles, unresolved_fraction, last.beta, counts)
    estimate = dataclasses.replace(raw.estimate, particles=positions if keep else None)
    return raw._replace(estimate=estimate), posterior, last.beta


_summarize_islands = jit_or_numpy()(compute_weight_statistics)


@jit("num_particles")
def _sample_prior(prior: TracedDistribution, key: jax.Array, num_particles: int) -> tuple[Any, Any]:
    first, *others = jax.random.split(key, 4)
    return prior.sample(first, num_particles), others


@jit("shape")
def _sample_proposal(
    transform: Transform, key: jax.Array, index: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    base = sample_base(jax.random.fold_in(key, index), shape[::-1], DEFAULT_TAIL_WEIGHT).T
    return transform.forward(base)[0]


@jit_or_numpy()
def _mask_particles(particles: Particles, is_reachable: jax.Array) -> Particles:
    return particles._replace(log_density=xp.where(is_reachable, particles.log_density, -xp.inf))


@jit_or_numpy()
def _record_run(
    runs: _Runs, end: SMCState, previous_evals: jax.Array, rule: StoppingRule, max_evals: Any
) -> _Runs:
    """Add a run, and decide whether to make another."""
    # Only islands far above the median make the error of a mean unknowable.
    excess = xp.maximum(end.logml - xp.sort(end.logml)[NUM_ISLANDS // 2 - 1], 0)
    island_variance = 2 * xp.square(xp.nan_to_num(excess, posinf=10)).mean()
    island_variance += xp.where(runs.num_runs > 0, runs.island_variance, 0)
    latest = compute_weight_statistics(end.logml)
    earlier = select(runs.num_runs > 0, runs.islands, latest)
    earlier = earlier._replace(num_weights=runs.num_runs * latest.num_weights)
    islands = merge_weight_statistics(earlier, latest)

    has_finished, num_evals = end.beta == 1, end.adaptation.num_evals
    # A run that the budget cuts short invalidates the rest, so each needs three times its cost.
    cost, available = num_evals - previous_evals, (max_evals - num_evals) // 3
    restarts = island_variance > Check.ISLAND_VARIANCE.threshold / 2 * (runs.num_runs + 1)
    restarts &= (runs.log_weight_std > _MIN_LOG_WEIGHT_STD) & (cost < available // _MIN_RUNS)
    num_runs = xp.where(has_finished & ~restarts, runs.num_runs + 1, 0)
    # Stopping at the first small variance would favour runs that have seen no large weight, so it
    # is tested only when the number of runs is a power of two.
    variance = xp.where(num_runs & (num_runs - 1) > 0, xp.inf, islands.variance)
    needs_run = rule.should_continue(variance, num_evals + cost) & (cost < available)
    return _Runs(
        num_runs,
        islands,
        island_variance,
        xp.where(restarts, runs.log_weight_std / 2, runs.log_weight_std),
        xp.where(restarts, xp.nan, end.adaptation.schedule),
        has_finished & (needs_run | (num_runs < _MIN_RUNS)),
    )


@jit()
def _constrain_particles(
    density: Density, round_trip: TracedFunction, points: jax.Array
) -> tuple[Any, jax.Array]:
    """Return the positions, and the fraction of them that are too near a bound to be resolved."""
    positions, restored = density.map(lambda row: round_trip(density.layout.unflatten(row)), points)
    error = xp.abs(flatten_positions(density, restored) - points)
    return positions, (~(error < _MAX_ROUND_TRIP_ERROR).all(1)).mean(dtype=float)


@jit_or_numpy()
def _build_estimate(
    pilot: WeightStatistics,
    runs: _Runs,
    particles: tuple[Particles, Particles, Particles],
    unresolved_fraction: jax.Array,
    beta: jax.Array,
    counts: tuple[jax.Array, jax.Array],
) -> RawEstimate:
    prior, proposal, posterior = particles
    rounding, rounding_check = check_rounding(posterior.points, posterior.log_density)
    num_islands, logml = runs.islands.num_weights, runs.islands.log_mean
    # The variance of Student's t, since there may be few islands.
    se = xp.sqrt(
        runs.islands.variance * (num_islands - 1) / (num_islands - 3) + xp.square(rounding)
    )
    num_particles, num_dimensions = posterior.points.shape
    adaptation_bias = 0.05 + num_dimensions**2 / (4 * num_particles)
    max_excess = adaptation_bias + 5 * xp.sqrt(pilot.variance + xp.square(se))
    return build_estimate(
        xp.where(beta == 1, logml, xp.nan),
        se,
        select(beta == 1, rounding_check, Check.DRAW_ROUNDING.evaluate(0)),
        Check.UNRESOLVED_PARTICLES.evaluate(unresolved_fraction, where=beta == 1),
        Check.NUM_SMC_RUNS.evaluate(runs.num_runs),
        Check.ISLAND_VARIANCE.evaluate(runs.island_variance / runs.num_runs),
        Check.PILOT_EXCESS.evaluate(pilot.log_mean - logml, threshold=max_excess),
        Check.SMC_STANDARD_ERROR.evaluate(xp.nan_to_num(se, nan=xp.inf, posinf=xp.inf)),
        num_iterations=counts[0],
        num_evals=counts[1],
        nan_fraction=(~(prior.log_density < xp.inf)).mean(dtype=float),
        log_ratios=(posterior.log_ratio, proposal.log_ratio),
        plot_points=(subsample_for_plot(posterior.points), subsample_for_plot(proposal.points)),
    )
