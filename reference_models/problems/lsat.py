"""A Rasch model of 1,000 people's answers to five questions of the LSAT."""

import jax
import jax.numpy as jnp
import numpy as np

from ._densities import bernoulli_logit_log_prob, log_half_normal_log_prob, normal_log_prob
from ._problem import Problem, load_r_dataset


def load_data() -> tuple[np.ndarray, ...]:
    return (load_r_dataset("psych", "lsat6").drop(columns="rownames").to_numpy(float),)


def log_density(x: jax.Array, y: jax.Array) -> jax.Array:
    """x = (log sigma, b, z); the logit of a right answer is sigma z[person] - b[question]."""
    log_sigma, b, z = x[0], x[1:6], x[6:]
    prior = (
        log_half_normal_log_prob(log_sigma, 2.0) + normal_log_prob(b, 0.0, 3.0) + normal_log_prob(z)
    )
    return prior + bernoulli_logit_log_prob(y, jnp.exp(log_sigma) * z[:, None] - b)


PROBLEM = Problem("lsat", 1006, log_density, -2488.087, load_data)
