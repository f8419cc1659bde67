"""Radon in 919 Minnesota homes, with a centred intercept for each of 85 counties."""

import jax
import jax.numpy as jnp
import numpy as np

from ._densities import log_half_normal_log_prob, normal_log_prob
from ._problem import Problem, encode_groups, load_r_dataset


def load_data() -> tuple[np.ndarray, ...]:
    radon = load_r_dataset("HLMdiag", "radon")
    return (
        encode_groups(radon.county),
        radon.basement.to_numpy(float),
        radon["log.radon"].to_numpy(),
    )


def log_density(x: jax.Array, county: jax.Array, basement: jax.Array, y: jax.Array) -> jax.Array:
    """x = (mu, beta, log sd_a, log sd_y, a); a ~ N(mu, sd_a), y ~ N(a + beta basement, sd_y)."""
    mu, beta, a = x[0], x[1], x[4:]
    sd_a, sd_y = jnp.exp(x[2:4])
    prior = normal_log_prob(x[:2], 0.0, 10.0) + log_half_normal_log_prob(x[2:4], 1.0)
    return (
        prior + normal_log_prob(a, mu, sd_a) + normal_log_prob(y, a[county] + beta * basement, sd_y)
    )


PROBLEM = Problem("radon", 89, log_density, -1098.1479, load_data)
