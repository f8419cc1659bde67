"""The Hamiltonian Monte Carlo transition of annealing and of SMC, with an identity mass matrix.

BlackJAX's `ghmc` takes one leapfrog step a transition, and neither it nor the integrator returns
the log weight at the start. Both also compile the gradient twice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class Trajectory(NamedTuple):
    """The end of a trajectory, and how the two energies changed along it."""

    position: jax.Array
    momentum: jax.Array
    delta_log_density: jax.Array
    delta_kinetic_energy: jax.Array
    initial_aux: Any


def integrate_trajectory(
    log_density_fn: Callable[[jax.Array], tuple[jax.Array, Any]],
    position: jax.Array,
    momentum: jax.Array,
    step_size: ArrayLike,
    num_steps: ArrayLike,
    axis: int = -1,
) -> Trajectory:
    """Take leapfrog steps from one point, or from independent points with coordinates on `axis`.

    `log_density_fn` returns a log density for each point, and any auxiliary arrays.
    """

    def step(index: jax.Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        position, momentum, gradient, _, initial = state
        # A first step of size zero computes the gradient, which is then compiled only once.
        size = jnp.where(index > 0, step_size, 0)
        momentum += size / 2 * gradient
        position += size * momentum
        value, pull_back, aux = jax.vjp(log_density_fn, position, has_aux=True)
        (gradient,) = pull_back(jnp.ones_like(value))
        initial = jax.tree.map(lambda *pair: jnp.where(index == 0, *pair), (value, aux), initial)
        return position, momentum + size / 2 * gradient, gradient, value, initial

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(log_density_fn, position))
    start = position, momentum, jnp.zeros_like(position), zeros[0], zeros
    end, end_momentum, _, value, initial = jax.lax.fori_loop(0, num_steps + 1, step, start)
    delta_kinetic_energy = (jnp.square(end_momentum) - jnp.square(momentum)).sum(axis) / 2
    return Trajectory(end, end_momentum, value - initial[0], delta_kinetic_energy, initial[1])


def accept_trajectory(
    delta_log_density: jax.Array, delta_kinetic_energy: ArrayLike, log_uniform: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the Metropolis decision, and the probability of acceptance."""
    log_ratio = delta_log_density - delta_kinetic_energy
    log_probability = jnp.where(jnp.isfinite(log_ratio), jnp.minimum(log_ratio, 0), -jnp.inf)
    return log_uniform < log_probability, jnp.exp(log_probability)
