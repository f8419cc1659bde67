"""Neal's funnel, after Jia and Seljak 2019."""

import jax
import jax.numpy as jnp
import numpy as np

from ._densities import normal_log_prob
from ._problem import ExactSampler, Problem

NUM_DIMENSIONS = 16


def log_density(x: jax.Array) -> jax.Array:
    """The first coordinate is the log variance of the others."""
    return normal_log_prob(x[0]) + normal_log_prob(x[1:], 0.0, jnp.exp(x[0] / 2))


def transform_normals(z: np.ndarray) -> np.ndarray:
    return np.concatenate([z[..., :1], z[..., 1:] * np.exp(z[..., :1] / 2)], axis=-1)


def sample(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return transform_normals(rng.standard_normal((*shape, NUM_DIMENSIONS)))


PROBLEM = Problem("funnel", NUM_DIMENSIONS, log_density, 0.0, sampler=ExactSampler(sample))
