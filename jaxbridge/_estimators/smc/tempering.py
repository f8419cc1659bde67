"""One run of adaptive tempering, on islands of particles that are resampled separately."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..._backend.dispatch import jit, while_loop
from ..._proposals import gaussian, low_rank
from ..._proposals.base import Transform, select_best_fit
from ..hmc import accept_trajectory
from .density import (
    Particles,
    TemperedDensity,
    count_integration_steps,
    evaluate_particles,
    move_particles,
)

NUM_ISLANDS = 16
EMPTY_SCHEDULE = np.full(2048, np.nan)
_TARGET_ACCEPTANCE, _ADAPTATION_RATE, _STEP_SIZE_RANGE = 0.7, 1.5, (1e-6, 1.5)
"""The log step size changes by the rate times the excess acceptance. Above 2 it is unstable."""
_MAX_BETA_STEP = 0.25
"""A longer step in β gives the weights tails that a sample of this size does not show."""
_MAX_LOG_WEIGHT_GAP = 20.0
"""In nats. An island this far behind the best counts as zero."""
_MAX_RESIDUAL_CORRELATION, _MAX_FINAL_MOVES = 0.01, 20
_MIN_POINTS_PER_DIMENSION = 8
"""For a full covariance from moments."""


class AdaptationState(NamedTuple):
    """What one run passes to the next."""

    step_size: Any
    num_steps: Any
    """Over all runs. It also numbers the random streams."""
    num_evals: Any
    schedule: Any
    """The values of β, and NaN for those that are still to be chosen. Choosing biases logml a
    little, which would show in the mean of many runs, so later runs follow the first."""


class SMCState(NamedTuple):
    """Equally weighted particles at one temperature. Each island is a block of rows."""

    particles: Particles
    beta: Any
    schedule_index: Any
    logml: Any
    """Each island's estimate of the log integral of the tempered density."""
    residual_correlation: Any
    """Between the copies that the last resampling made, after the moves at β = 1."""
    adaptation: AdaptationState
    should_continue: Any


class TemperingConfig(NamedTuple):
    """The settings of one run."""

    target_log_weight_std: ArrayLike
    """In one step of β, if the moves mix perfectly."""
    max_evals: ArrayLike
    decorrelates: ArrayLike
    """Whether to continue moving at β = 1, until the copies of a particle are independent."""


class _Noise(NamedTuple):
    momenta: jax.Array
    jitter: jax.Array
    log_uniform: jax.Array
    key: jax.Array


def run_tempering(
    tempered: TemperedDensity,
    particles: Particles,
    beta: float,
    adaptation: AdaptationState,
    config: TemperingConfig,
    key: jax.Array,
    *,
    refit: bool,
    report: Callable[[SMCState], object],
) -> SMCState:
    """Raise β to 1, unless the evaluations run out or no particle has any weight.

    With `refit`, the mass matrix follows the particles, which biases logml a little.
    """
    shape = particles.points.shape

    def step(state: SMCState) -> SMCState:
        points, step_size = state.particles.points, state.adaptation.step_size
        noise = _sample_noise(key, state.adaptation.num_steps, shape)
        current = tempered._replace(transform=fit_particles(points, None)) if refit else tempered
        ends, delta = move_particles(
            current, state.beta, points, noise.momenta, step_size, noise.jitter
        )
        state = _update_state(
            state, evaluate_particles(current, ends), delta, noise, config, np.True_
        )
        report(state)
        return state

    scalars = np.float64(beta), np.int32(0), np.zeros(NUM_ISLANDS), np.float64(1)
    state = SMCState(particles, *scalars, adaptation, np.True_)
    noise = _sample_noise(key, adaptation.num_steps, shape)
    state = _update_state(state, particles, np.zeros(shape[0]), noise, config, np.False_)
    return while_loop(lambda state: state.should_continue, step, state)


def needs_low_rank(points: jax.Array) -> bool:
    return len(points) < _MIN_POINTS_PER_DIMENSION * points.shape[1]


@jit()
def fit_particles(points: jax.Array, gradients: jax.Array | None) -> Transform:
    """Return a Gaussian with the shape of the points. If they are few, their gradients help."""
    if not needs_low_rank(points):
        return gaussian.fit_moments(points)
    end = len(points) * 3 // 4
    gradients = None if gradients is None else gradients[:end]
    return select_best_fit(
        low_rank.fit_candidates(points[:end], points[:end], gradients), points[end:]
    )


@jit()
def merge_islands(state: SMCState, key: jax.Array) -> Particles:
    """Resample across the islands, in proportion to their estimates."""
    weights = jax.nn.softmax(jnp.repeat(state.logml, len(state.particles.points) // NUM_ISLANDS))
    return _resample_particles(state.particles, weights, key)


def _resample_particles(particles: Particles, weights: jax.Array, key: jax.Array) -> Particles:
    from blackjax.smc.resampling import systematic

    indices = systematic(key, weights, len(weights))
    return jax.tree.map(lambda part: part[indices], particles)


@jit("shape")
def _sample_noise(key: jax.Array, index: ArrayLike, shape: tuple[int, ...]) -> _Noise:
    """Sample all that a step needs from one stream, since each stream is slow to compile."""
    num_particles, num_dimensions = shape
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, 2 * index + jnp.arange(2))
    keys = jax.lax.optimization_barrier(keys)
    normal = jax.random.normal(keys[0], (num_particles * (num_dimensions + 3),), jnp.float32)
    normal = jax.lax.optimization_barrier(normal).reshape(num_particles, -1).astype(float)
    # The best step size depends on the position, so each particle has a log-normal factor.
    jitter = jnp.exp(0.4 * normal[:, 0] - 0.35)
    return _Noise(normal[:, 3:], jitter, -jnp.square(normal[:, 1:3]).sum(1) / 2, keys[1])


@jit()
def _update_state(
    state: SMCState,
    ends: Particles,
    delta_kinetic_energy: ArrayLike,
    noise: _Noise,
    config: TemperingConfig,
    has_moved: ArrayLike,
) -> SMCState:
    """Accept or reject the ends of the trajectories, adapt, and take the next step in β."""
    before, beta, index = state.particles, state.beta, state.schedule_index
    step_size, num_steps, num_evals, schedule = state.adaptation
    delta = ends.log_initial - before.log_initial + beta * (ends.log_ratio - before.log_ratio)
    is_accepted, _ = accept_trajectory(delta, delta_kinetic_energy, noise.log_uniform)
    after = jax.tree.map(lambda new, old: jnp.where(is_accepted, new.T, old.T).T, ends, before)
    acceptance = is_accepted.mean(dtype=float)
    autocorrelation = jnp.where(
        has_moved, _compute_correlation(before.log_ratio, after.log_ratio), 0
    )

    # The less the moves mix, the smaller the steps in β, down to a quarter.
    log_weight_std = config.target_log_weight_std * jnp.clip(1 - autocorrelation, 0.25, 1)
    step = _solve_beta_step(after.log_ratio, jnp.minimum(1 - beta, _MAX_BETA_STEP), log_weight_std)
    planned = schedule.at[index].get(mode="fill")
    next_beta = jnp.where(planned >= beta, planned, jnp.where(step >= 1 - beta, 1, beta + step))
    particles, logml = _reweight_islands(after, state.logml, next_beta - beta, noise.key)

    # A particle whose move was rejected is still a copy.
    max_decay = _MAX_RESIDUAL_CORRELATION ** (1 / _MAX_FINAL_MOVES)
    decay = jnp.minimum(jnp.maximum(autocorrelation, 1 - acceptance), max_decay)
    residual = jnp.where(has_moved & (beta == 1), state.residual_correlation * decay, 1)
    beta = jnp.where(logml.max() > -jnp.inf, next_beta, jnp.nan)
    evals_each = jnp.where(has_moved, count_integration_steps(step_size) + 2, 1)
    num_evals += len(is_accepted) * evals_each.astype(jnp.int32)
    step_size *= jnp.where(
        has_moved, jnp.exp(_ADAPTATION_RATE * (acceptance - _TARGET_ACCEPTANCE)), 1
    )
    step_size = jnp.clip(step_size, *_STEP_SIZE_RANGE)
    needs_moves = config.decorrelates & (beta == 1) & (residual > _MAX_RESIDUAL_CORRELATION)
    next_evals = len(is_accepted) * (count_integration_steps(step_size) + 2)
    should_continue = ((beta < 1) | needs_moves) & (num_evals + next_evals <= config.max_evals)
    schedule = schedule.at[index].set(beta, mode="drop")
    adaptation = AdaptationState(step_size, num_steps + 1, num_evals, schedule)
    return SMCState(particles, beta, index + 1, logml, residual, adaptation, should_continue)


def _compute_correlation(before: jax.Array, after: jax.Array) -> jax.Array:
    """Return the correlation of two vectors that have one distribution, perhaps heavy-tailed."""
    center = before.mean()
    scale = 2 * jnp.abs(before - center).mean()
    before, after = jnp.tanh((before - center) / scale), jnp.tanh((after - center) / scale)
    return jnp.nan_to_num(1 - jnp.square(before - after).mean() / (2 * before.var()))


def _solve_beta_step(log_ratio: jax.Array, max_step: jax.Array, std: ArrayLike) -> jax.Array:
    """Return the step in β at which the ESS is that of normal log weights with this sd."""
    from blackjax.smc import ess, solver

    centered = log_ratio - log_ratio.max()
    fraction = (log_ratio > -jnp.inf).mean(dtype=float) * jnp.exp(-jnp.square(std))
    step = ess.ess_solver(lambda _: centered, centered, fraction, max_step, solver.dichotomy)
    return jnp.asarray(step)


def _reweight_islands(
    particles: Particles, logml: jax.Array, step: jax.Array, key: jax.Array
) -> tuple[Particles, jax.Array]:
    """Weight and resample each island, and add the log of its mean weight to its logml."""
    by_island = jax.tree.map(lambda part: part.reshape(NUM_ISLANDS, -1, *part.shape[1:]), particles)
    ratios = by_island.log_ratio
    highest = ratios.max(1)
    weights = jnp.where(ratios > -jnp.inf, jnp.exp(step * (ratios - highest[:, None])), 0)
    increments = step * highest + jnp.log(weights.mean(1))
    logml = jnp.where(highest > -jnp.inf, logml + increments, -jnp.inf)

    # A negligible island copies the best one, so that it does not distort the adaptation.
    is_negligible = ~(logml > logml.max() - _MAX_LOG_WEIGHT_GAP)
    sources = jnp.where(is_negligible, logml.argmax(), jnp.arange(NUM_ISLANDS))
    particles, weights = jax.tree.map(
        lambda part: jax.lax.collapse(part[sources], 0, 2),
        (by_island, weights / weights.sum(1, keepdims=True)),
    )
    # Islands of equal total weight each keep their own rows under systematic resampling.
    resampled = _resample_particles(particles, weights / NUM_ISLANDS, key)
    return resampled, jnp.where(is_negligible, -jnp.inf, logml)
