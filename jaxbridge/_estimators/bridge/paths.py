"""Annealing paths from a proposal to the posterior and back (Neal 2001; Crooks 2000).

Paths move in the proposal's base space. The two directions are exact time reversals of each other,
so their log weights obey the same identity as the log ratios of an ordinary bridge.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..._backend.arrays import xp
from ..._backend.dispatch import jit
from ..._core.density import Density
from ..._proposals.base import compute_base_log_density, sample_base
from ..._proposals.mixture import GaussianMixtureTransform
from ..hmc import accept_trajectory, integrate_trajectory

NUM_SEGMENTS = 16
"""The pieces of the temperature schedule, each with its own step size. A heuristic: more follow
the density more closely, and leave each fewer transitions to be tuned on."""
_TARGET_ACCEPTANCE = 0.85
"""A heuristic above HMC's usual probability of 0.65: a rejection reverses persistent momentum."""
_MIN_JITTER = 0.4
"""Step sizes are multiplied by a uniform factor from this to 1 more. A heuristic: a wider range
avoids periodic orbits, and wastes more steps that are too short or too long."""


class TransformedProposal(NamedTuple):
    """One transform, and the tail weight of its base distribution."""

    transform: Any
    tail_weight: jax.Array


class Schedule(NamedTuple):
    """The transitions from the proposal, at inverse temperature 0, to the posterior, at 1."""

    inverse_temperatures: jax.Array
    """At the ends of the segments."""
    log_step_size: jax.Array
    """In the middle of each segment."""
    num_integration_steps: jax.Array
    num_transitions: jax.Array
    """In each segment."""


class PathStarts(NamedTuple):
    """Posterior draws in the base space."""

    base: jax.Array
    component: jax.Array
    """A path stays in its component of a mixture."""


class Paths(NamedTuple):
    """Leading axes are (direction, path): first from the proposal, then towards it."""

    start: jax.Array
    end: jax.Array
    component: jax.Array
    log_weights: jax.Array
    """The increment from each segment, on the last axis."""
    log_step_size: jax.Array
    """The mean in each segment, after any adaptation."""


def compute_segment_grid() -> tuple[np.ndarray, np.ndarray]:
    """Return the ends and the midpoints of the segments, as fractions of all transitions."""
    knots = np.linspace(0, 1, NUM_SEGMENTS + 1)
    return knots, (knots[1:] + knots[:-1]) / 2


def apply_inverse(transform: Any, draws: jax.Array) -> PathStarts:
    """Return the draws in the base space of their components."""
    if isinstance(transform, GaussianMixtureTransform):
        return PathStarts(*transform.inverse_with_component(draws)[:2])
    return PathStarts(transform.inverse(draws)[0], xp.zeros(len(draws), int))


def apply_forward(transform: Any, base: jax.Array, component: jax.Array) -> tuple[jax.Array, Any]:
    """Return the positions of points of the base space, and their log determinants."""
    if isinstance(transform, GaussianMixtureTransform):
        return transform.forward_in_component(base, component)
    return transform.forward(base)


@jit()
def run_paths(
    density: Density,
    proposal: TransformedProposal,
    schedule: Schedule,
    starts: PathStarts,
    key: jax.Array,
    stream: ArrayLike,
    adaptation_rate: ArrayLike,
) -> Paths:
    """Run a path from each of `starts`, and as many from the proposal.

    Each `stream` has its own random numbers. Adapting the step size invalidates the weights, so
    only pilots do. Inside, points are columns, since XLA vectorizes the last axis.
    """
    num_paths, num_dimensions = starts.base.shape
    num_transitions = NUM_SEGMENTS * schedule.num_transitions
    start_key, component_key, key = jax.random.split(jax.random.fold_in(key, stream), 3)
    proposed = sample_base(start_key, (num_dimensions, num_paths), proposal.tail_weight)
    start, sampled = jnp.hstack([proposed, starts.base.T]), starts.component
    if isinstance(proposal.transform, GaussianMixtureTransform):
        log_weights = proposal.transform.modes.log_weights
        sampled = jax.random.categorical(component_key, log_weights, shape=(num_paths,))
    component = jnp.concatenate([sampled, starts.component])

    def run_transition(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        base, momentum, offset, log_weights, total_log_step = state
        # Each direction's progress before, during and after this change of temperature.
        times = index + jnp.array([0, 0.5, 1])
        segments = jnp.stack([times, num_transitions - times], axis=1) / schedule.num_transitions
        previous_beta, _, beta = _interpolate(schedule.inverse_temperatures, segments)
        log_step = _interpolate(schedule.log_step_size, segments[1:] - 0.5) + offset
        # Short trajectories keep part of their momentum (Horowitz 1991).
        duration = schedule.num_integration_steps * jnp.exp(log_step[0])
        # The reverse of a move after the last weight would come before the first, so there is none.
        step_size = jnp.exp(log_step[1]) * (index + 1 < num_transitions)
        by_direction = jnp.exp(-duration) * (index > 0), step_size, beta, abs(beta - previous_beta)
        persistence, step_size, beta, delta_beta = (x.repeat(num_paths) for x in by_direction)
        normals = sample_base(jax.random.fold_in(key, index), (num_dimensions + 2, len(beta)), None)
        jitter, uniform = jax.lax.erfc(normals[:2] / 2**0.5) / 2
        momentum = persistence * momentum + jnp.sqrt(1 - jnp.square(persistence)) * normals[2:]

        def compute_tempered_density(columns: jax.Array) -> tuple[jax.Array, jax.Array]:
            positions, log_det = apply_forward(proposal.transform, columns.T, component)
            log_base = compute_base_log_density(columns.T, proposal.tail_weight)
            log_ratio = jax.vmap(density.log_prob, in_axes=1)(positions.T) + log_det - log_base
            return log_base + beta * log_ratio, log_ratio

        steps = step_size * (_MIN_JITTER + jitter), schedule.num_integration_steps
        end = integrate_trajectory(compute_tempered_density, base, momentum, *steps, axis=0)
        is_accepted, probability = accept_trajectory(
            end.delta_log_density, end.delta_kinetic_energy, jnp.log(uniform)
        )
        is_finite = jnp.isfinite(end.initial_aux)
        excess_acceptance = (is_finite * (probability - _TARGET_ACCEPTANCE)).reshape(2, -1).sum(1)
        num_finite = is_finite.reshape(2, -1).sum(1) + 1  # The 1 keeps it positive.
        return (
            jnp.where(is_accepted, end.position, base),
            jnp.where(is_accepted, end.momentum, -momentum),
            offset + adaptation_rate * excess_acceptance / num_finite,
            log_weights + jnp.where(is_finite, delta_beta * end.initial_aux, -jnp.inf),
            total_log_step + log_step[0].repeat(num_paths),
        )

    def run_segment(state: tuple[jax.Array, ...], segment: jax.Array) -> tuple[tuple, jax.Array]:
        first, zeros = segment * schedule.num_transitions, jnp.zeros(2 * num_paths)
        totals = jax.lax.fori_loop(
            first, first + schedule.num_transitions, run_transition, (*state, zeros, zeros)
        )
        return totals[:3], jnp.stack(totals[3:])

    initial = start, jnp.zeros_like(start), jnp.zeros(2)
    (end, *_), totals = jax.lax.scan(run_segment, initial, jnp.arange(NUM_SEGMENTS, dtype="int32"))
    totals = jnp.stack([totals[..., :num_paths], totals[::-1, :, num_paths:]])
    log_weights, total_log_step = totals.transpose(2, 0, 3, 1)
    starts_by_row, ends_by_row = (part.T.reshape(2, num_paths, -1) for part in (start, end))
    mean_log_step = total_log_step / schedule.num_transitions
    return Paths(
        starts_by_row, ends_by_row, component.reshape(2, num_paths), log_weights, mean_log_step
    )


def _interpolate(values: jax.Array, indices: jax.Array) -> jax.Array:
    """Return `values` at fractional indices. It compiles faster than the search of `jnp.interp`."""
    distances = jnp.clip(indices, 0, len(values) - 1)[..., None] - jnp.arange(len(values))
    return (jnp.maximum(1 - abs(distances), 0) * values).sum(-1)
