"""The tempered densities between an initial distribution and the posterior, and moves in them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..._backend.dispatch import jit
from ..._core.density import Density
from ..._proposals.base import Transform, compute_base_log_density
from ..hmc import integrate_trajectory
from ..prior import compute_log_ratio

_MAX_INTEGRATION_STEPS, _TRAJECTORY_LENGTH = 16, 2.0
"""The length is in whitened space, where π/2 would decorrelate a Gaussian exactly."""


class TemperedDensity(NamedTuple):
    """The densities initial^(1 − β) · posterior^β."""

    density: Density
    prior: Density
    starts_from_prior: ArrayLike
    """Otherwise the initial distribution is the proposal."""
    transform: Transform
    """A linear map from whitened space, for both the trajectories and the proposal."""
    tail_weight: ArrayLike

    def evaluate_ends(self, point: jax.Array, log_proposal: jax.Array) -> tuple[jax.Array, ...]:
        """Return the initial and the posterior log density at one point."""
        log_initial = jnp.where(self.starts_from_prior, self.prior.log_prob(point), log_proposal)
        return log_initial, self.density.log_prob(point)


class Particles(NamedTuple):
    """Points, with both of those log densities at each."""

    points: jax.Array
    log_initial: jax.Array
    log_density: jax.Array

    @property
    def log_ratio(self) -> jax.Array:
        return compute_log_ratio(self.log_density, self.log_initial)


@jit()
def evaluate_particles(tempered: TemperedDensity, points: jax.Array) -> Particles:
    """Return the points with their densities. Only gradients may be computed in float32."""
    exact = tempered._replace(
        density=tempered.density.to_float64(), prior=tempered.prior.to_float64()
    )
    base, log_det = exact.transform.inverse(points)
    rows = points, compute_base_log_density(base, exact.tail_weight) - log_det
    return Particles(points, *exact.density.map(lambda row: exact.evaluate_ends(*row), rows))


def count_integration_steps(step_size: jax.Array) -> jax.Array:
    num_steps = jnp.ceil(_TRAJECTORY_LENGTH / step_size)
    return jnp.clip(num_steps, 1, _MAX_INTEGRATION_STEPS).astype(jnp.int32)


@jit()
def move_particles(
    tempered: TemperedDensity,
    beta: jax.Array,
    points: jax.Array,
    momenta: jax.Array,
    step_size: jax.Array,
    jitter: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Return the end of each point's trajectory, and its change in kinetic energy."""
    has_gradient, transform = tempered.density.has_gradient, tempered.transform

    def compute_tempered(base: jax.Array) -> tuple[jax.Array, None]:
        positions, log_det = transform.forward(base)
        # Any force gives a valid move. With none from the density, it is a random walk.
        positions = positions if has_gradient else jax.lax.stop_gradient(positions)
        log_proposal = compute_base_log_density(base, tempered.tail_weight) - log_det
        # With the particles along the last axis, a model's indexing moves contiguous rows.
        initial, final = jax.vmap(tempered.evaluate_ends, (1, 0))(positions.T, log_proposal)
        return (1 - beta) * initial + beta * final, None

    def move_block(block: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        base, momentum, step_sizes = block
        num_steps = count_integration_steps(step_size)
        end = integrate_trajectory(compute_tempered, base, momentum, step_sizes, num_steps)
        return end.position, end.delta_kinetic_energy

    block_size = math.gcd(len(points), 2 ** int(math.log2(tempered.density.batch_size)))
    parts = transform.inverse(points)[0], momenta, step_size * jitter[:, None]
    blocks = [part.reshape(len(points) // block_size, block_size, -1) for part in parts]
    ends, delta_kinetic_energy = jax.lax.map(move_block, blocks)
    return transform.forward(ends.reshape(points.shape))[0], delta_kinetic_energy.ravel()
