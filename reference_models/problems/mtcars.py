"""Linear regression on raw, correlated predictors: the fuel use of 32 cars."""

import jax
import jax.numpy as jnp
import numpy as np

from ._densities import log_half_normal_log_prob, normal_log_prob
from ._problem import NutsSampler, Problem, load_r_dataset

PREDICTORS = ["cyl", "disp", "hp", "drat", "wt", "qsec"]
COEFFICIENT_SD = np.array([50.0] + [10.0] * len(PREDICTORS))
SIGMA_SCALE = 10.0


def load_data() -> tuple[np.ndarray, ...]:
    cars = load_r_dataset("datasets", "mtcars")
    design = np.column_stack([np.ones(len(cars)), cars[PREDICTORS]])
    return design, cars.mpg.to_numpy(), COEFFICIENT_SD


def log_density(x: jax.Array, design: jax.Array, y: jax.Array, prior_sd: jax.Array) -> jax.Array:
    """x = (log sigma, coefficients); y ~ N(design @ coefficients, sigma)."""
    log_sigma, coefficients = x[0], x[1:]
    prior = log_half_normal_log_prob(log_sigma, SIGMA_SCALE) + normal_log_prob(
        coefficients, 0.0, prior_sd
    )
    return prior + normal_log_prob(y, design @ coefficients, jnp.exp(log_sigma))


def compute_logml() -> float:
    """The coefficients integrate out in closed form, which leaves sigma."""
    from scipy import stats

    from ._integration import compute_log_integral, gaussian_marginal_log_prob

    design, y, prior_sd = load_data()

    def log_integrand(x: np.ndarray) -> np.ndarray:
        sigma = np.exp(x[:, 0])
        prior = stats.halfnorm.logpdf(sigma, scale=SIGMA_SCALE) + x[:, 0]
        return prior + gaussian_marginal_log_prob(y, design * prior_sd, sigma)

    return compute_log_integral("mtcars", log_integrand, [np.log(y.std())])


PROBLEM = Problem("mtcars", 8, log_density, compute_logml, load_data, NutsSampler(dense_mass=True))
