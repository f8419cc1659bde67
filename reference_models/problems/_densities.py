"""Log densities that several problems share. Priors on a log scale include the Jacobian."""

import math

import jax
import jax.numpy as jnp
from jax.scipy import stats
from jax.typing import ArrayLike


def normal_log_prob(x: ArrayLike, mean: ArrayLike = 0.0, sd: ArrayLike = 1.0) -> jax.Array:
    """Independent normal values."""
    return jnp.sum(stats.norm.logpdf(x, mean, sd))


def log_half_normal_log_prob(log_x: jax.Array, scale: ArrayLike) -> jax.Array:
    """The logs of independent half-normal values."""
    return jnp.sum(math.log(2) + stats.norm.logpdf(jnp.exp(log_x), 0.0, scale) + log_x)


def bernoulli_logit_log_prob(y: ArrayLike, logit: jax.Array) -> jax.Array:
    """Independent outcomes of zero or one."""
    return jnp.sum(jax.nn.log_sigmoid((2 * y - 1) * logit))
