"""Regression with Student's errors: the log wages of 534 workers in 1985."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import t

from ._densities import normal_log_prob
from ._problem import NutsSampler, Problem, load_r_dataset

PRIOR_MEAN = np.array([2.0] + [0.0] * 6)


def load_data() -> tuple[np.ndarray, ...]:
    workers = load_r_dataset("AER", "CPS1985")
    years = workers[["education", "experience"]] / 10
    columns = [years, workers.gender == "female", workers.union == "yes"]
    design = np.column_stack([np.ones(len(workers)), *columns])
    return design, np.log(workers.wage.to_numpy()), PRIOR_MEAN


def log_density(x: jax.Array, design: jax.Array, y: jax.Array, prior_mean: jax.Array) -> jax.Array:
    """x = (log degrees of freedom, log scale, coefficients), each normal with sd 1."""
    return (
        normal_log_prob(x, prior_mean)
        + t.logpdf(y, jnp.exp(x[0]), design @ x[2:], jnp.exp(x[1])).sum()
    )


def compute_logml() -> float:
    from scipy import stats

    from ._integration import compute_log_integral

    design, y, prior_mean = load_data()

    def log_integrand(x: np.ndarray) -> np.ndarray:
        terms = stats.t.logpdf(y, np.exp(x[:, :1]), x[:, 2:] @ design.T, np.exp(x[:, 1:2]))
        return stats.norm.logpdf(x, prior_mean).sum(1) + terms.sum(1)

    return compute_log_integral("wages", log_integrand, prior_mean, num_points=2**16)


PROBLEM = Problem("wages", 7, log_density, compute_logml, load_data, NutsSampler(dense_mass=True))
