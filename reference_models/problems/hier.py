"""The centred hierarchical H0 and H1 of R's bridgesampling (Gronau, Singmann and Wagenmakers)."""

import jax
import jax.numpy as jnp
import numpy as np

from ._densities import normal_log_prob
from ._problem import Problem

# fmt: off
Y = np.array([
    1.19365332, 1.95745331, -0.72161754, -1.87380833, -1.16928239, 0.51960853, -0.03610041,
    0.42508815, 0.41119221, -0.81236980, 0.72967357, 3.48186722, 2.31126381, 2.00029422,
    -0.27643507, 1.06882370, -0.95083599, -1.89651101, 2.56019737, 0.23703060,
])
# fmt: on


def log_density(x: jax.Array, y: jax.Array) -> jax.Array:
    """x = (log v, theta); v ~ InverseGamma(1, 1), theta ~ N(0, sqrt v), y ~ N(theta, 1)."""
    log_v, theta = x[0], x[1:]
    prior = -log_v - jnp.exp(-log_v)
    return prior + normal_log_prob(theta, 0.0, jnp.exp(log_v / 2)) + normal_log_prob(y, theta)


def h1_log_density(x: jax.Array, y: jax.Array) -> jax.Array:
    """x = (log v, mu, theta); as H0, with mu ~ N(0, 1) and theta ~ N(mu, sqrt v)."""
    mu = x[1]
    return normal_log_prob(mu) + log_density(jnp.concatenate([x[:1], x[2:] - mu]), y - mu)


PROBLEM = Problem("hier", 21, log_density, -37.534131, lambda: (Y,))
H1_PROBLEM = Problem("H1", 22, h1_log_density, -37.798306, lambda: (Y,))
