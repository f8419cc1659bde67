"""Rubin's eight schools, non-centred."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

from ._densities import normal_log_prob
from ._problem import Problem

EFFECT = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
STANDARD_ERROR = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def log_density(x: jax.Array, y: jax.Array, s: jax.Array) -> jax.Array:
    """x = (mu, log tau, z); mu ~ N(0, 5), tau ~ HalfCauchy(5), y ~ N(mu + tau z, s)."""
    mu, log_tau, z = x[0], x[1], x[2:]
    tau = jnp.exp(log_tau)
    prior = (
        normal_log_prob(mu, 0.0, 5.0) + math.log(2) + stats.cauchy.logpdf(tau, 0.0, 5.0) + log_tau
    )
    return prior + normal_log_prob(z) + normal_log_prob(y, mu + tau * z, s)


PROBLEM = Problem("schools", 10, log_density, -31.311347, lambda: (EFFECT, STANDARD_ERROR))
