"""Logistic regression on raw scales: which of 753 married women were in paid work."""

import jax
import numpy as np

from ._densities import bernoulli_logit_log_prob, normal_log_prob
from ._problem import NutsSampler, Problem, load_r_dataset

COEFFICIENT_SD = 5.0


def load_data() -> tuple[np.ndarray, ...]:
    women = load_r_dataset("carData", "Mroz")
    columns = [women[["k5", "k618", "age", "lwg", "inc"]], women[["wc", "hc"]] == "yes"]
    return np.column_stack([np.ones(len(women)), *columns]), (women.lfp == "yes").to_numpy(float)


def log_density(x: jax.Array, design: jax.Array, y: jax.Array) -> jax.Array:
    """x = the coefficients."""
    return normal_log_prob(x, 0.0, COEFFICIENT_SD) + bernoulli_logit_log_prob(y, design @ x)


def compute_logml() -> float:
    """Nothing integrates out, but eight nearly Gaussian dimensions are few enough."""
    from scipy import special, stats

    from ._integration import compute_log_integral

    design, y = load_data()

    def log_integrand(x: np.ndarray) -> np.ndarray:
        prior = stats.norm.logpdf(x, scale=COEFFICIENT_SD).sum(1)
        return prior + special.log_expit((2 * y - 1) * (x @ design.T)).sum(1)

    return compute_log_integral("mroz", log_integrand, np.zeros(design.shape[1]))


PROBLEM = Problem("mroz", 8, log_density, compute_logml, load_data, NutsSampler(dense_mass=True))
