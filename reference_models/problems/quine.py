"""Negative binomial regression: the days that 146 children were absent from school."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from ._densities import normal_log_prob
from ._problem import Problem, load_r_dataset

PRIOR_SD = 3.0


def load_data() -> tuple[np.ndarray, ...]:
    children = load_r_dataset("MASS", "quine")
    levels = [("Eth", "N"), ("Sex", "M"), ("Lrn", "SL"), *(("Age", f"F{i}") for i in (1, 2, 3))]
    columns = [children[name] == level for name, level in levels]
    return np.column_stack([np.ones(len(children)), *columns]), children.Days.to_numpy(float)


def log_density(x: jax.Array, design: jax.Array, y: jax.Array) -> jax.Array:
    """x = (log size, coefficients of the log mean), each normal."""
    size, log_mean = jnp.exp(x[0]), design @ x[1:]
    log_coefficient = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    terms = (
        log_coefficient + size * x[0] + y * log_mean - (y + size) * jnp.logaddexp(x[0], log_mean)
    )
    return normal_log_prob(x, 0.0, PRIOR_SD) + terms.sum()


def compute_logml() -> float:
    from scipy import stats

    from ._integration import compute_log_integral

    design, y = load_data()

    def log_integrand(x: np.ndarray) -> np.ndarray:
        size, mean = np.exp(x[:, :1]), np.exp(x[:, 1:] @ design.T)
        prior = stats.norm.logpdf(x, scale=PRIOR_SD).sum(1)
        return prior + stats.nbinom.logpmf(y, size, size / (size + mean)).sum(1)

    return compute_log_integral("quine", log_integrand, [0, 3, *np.zeros(6)], num_points=2**16)


PROBLEM = Problem("quine", 8, log_density, compute_logml, load_data)
