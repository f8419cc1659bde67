"""The hierarchical example's H1 with its group effects integrated out, and exact answers for it.

v ~ InverseGamma(1, 1), mu ~ N(0, scale), y ~ N(mu, sqrt(1 + v)).
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

Y = np.array([
    1.19365332, 1.95745331, -0.72161754, -1.87380833, -1.16928239, 0.51960853, -0.03610041,
    0.42508815, 0.41119221, -0.81236980, 0.72967357, 3.48186722, 2.31126381, 2.00029422,
    -0.27643507, 1.06882370, -0.95083599, -1.89651101, 2.56019737, 0.23703060,
])  # fmt: skip
LOG_V = np.linspace(-5, 7, 20_001)
V = np.exp(LOG_V)


def model(y, scale):
    v = numpyro.sample("v", dist.InverseGamma(1.0, 1.0))
    mu = numpyro.sample("mu", dist.Normal(0.0, scale))
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(1 + v)), obs=y)


def _compute_joint(y, scale):
    """Return p(y, log v) on the grid."""
    n, mean_variance = len(y), (1 + V) / len(y) + scale**2
    within = -(n - 1) / 2 * np.log(2 * np.pi * (1 + V)) - n * y.var() / (2 * (1 + V))
    between = -np.log(2 * np.pi * n * mean_variance) / 2 - y.mean() ** 2 / (2 * mean_variance)
    return np.exp(within + between - LOG_V - 1 / V)


def compute_logml(y=Y, scale=1.0):
    return np.log(np.trapezoid(_compute_joint(y, scale), LOG_V))


def sample_posterior(seed, y=Y, scale=1.0, num_draws=4000):
    """Return independent samples from the posterior."""
    rng, joint = np.random.default_rng(seed), _compute_joint(y, scale)
    v = np.exp(np.interp(rng.random(num_draws), (joint.cumsum() - joint / 2) / joint.sum(), LOG_V))
    precision = len(y) / (1 + v) + scale**-2
    return {"v": v, "mu": rng.normal(y.sum() / (1 + v) / precision, precision**-0.5)}
