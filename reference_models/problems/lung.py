"""Weibull regression with censoring: the survival of 227 patients with lung cancer."""

import jax
import jax.numpy as jnp
import numpy as np

from ._densities import normal_log_prob
from ._problem import NutsSampler, Problem, load_r_dataset

PRIOR_SD = 5.0


def load_data() -> tuple[np.ndarray, ...]:
    patients = load_r_dataset("survival", "cancer").dropna(subset="ph.ecog")
    columns = [patients.age / 10, patients.sex == 2, patients["ph.ecog"]]
    design = np.column_stack([np.ones(len(patients)), *columns])
    return design, np.log(patients.time.to_numpy(float)), (patients.status == 2).to_numpy(float)


def log_density(x: jax.Array, design: jax.Array, log_time: jax.Array, died: jax.Array) -> jax.Array:
    """x = (log shape, coefficients of the log scale), each normal."""
    log_hazard = jnp.exp(x[0]) * (log_time - design @ x[1:])  # cumulative
    terms = died * (x[0] + log_hazard - log_time) - jnp.exp(log_hazard)
    return normal_log_prob(x, 0.0, PRIOR_SD) + terms.sum()


def compute_logml() -> float:
    from scipy import stats

    from ._integration import compute_log_integral

    design, log_time, died = load_data()

    def log_integrand(x: np.ndarray) -> np.ndarray:
        weibull, time = stats.weibull_min, np.exp(log_time)
        shape, scale = np.exp(x[:, :1]), np.exp(x[:, 1:] @ design.T)
        terms = np.where(
            died, weibull.logpdf(time, shape, 0, scale), weibull.logsf(time, shape, 0, scale)
        )
        return stats.norm.logpdf(x, scale=PRIOR_SD).sum(1) + terms.sum(1)

    return compute_log_integral("lung", log_integrand, [0, 6, 0, 0, 0], num_points=2**14)


PROBLEM = Problem("lung", 5, log_density, compute_logml, load_data, NutsSampler(dense_mass=True))
