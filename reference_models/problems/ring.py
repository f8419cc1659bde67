"""A cycle of 64 coordinates, each near a ring with its neighbour, after Jia and Seljak 2019."""

import jax
import jax.numpy as jnp

from ._problem import NutsSampler, Problem


def log_density(x: jax.Array) -> jax.Array:
    """Neighbours lie near a circle of squared radius 2."""
    return -jnp.sum((x**2 + jnp.roll(x, -1) ** 2 - 2) ** 2)


PROBLEM = Problem("ring", 64, log_density, 32.873611, sampler=NutsSampler(num_draws=3000))
