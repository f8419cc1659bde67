"""Centred hierarchical models, in whose funnel default NUTS misses part of the posterior."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from scipy import integrate
from scipy import stats as scipy_stats

from . import schools
from ._densities import normal_log_prob
from ._problem import NutsSampler, Problem, load_r_dataset

DEFAULT_NUTS = NutsSampler(target_acceptance=0.8)
COEFFICIENT_SD = 2.0


def schools_log_density(x: jax.Array, y: jax.Array, s: jax.Array) -> jax.Array:
    """x = (mu, log tau, theta); the priors are those of the non-centred model."""
    mu, log_tau, theta = x[0], x[1], x[2:]
    tau = jnp.exp(log_tau)
    prior = normal_log_prob(mu, 0.0, 5.0) + math.log(2) + stats.cauchy.logpdf(tau, 0.0, 5.0)
    return prior + log_tau + normal_log_prob(theta, mu, tau) + normal_log_prob(y, theta, s)


def neal_log_density(x: jax.Array) -> jax.Array:
    """The funnel of Neal (2003): v ~ N(0, 3), and nine variables ~ N(0, exp(v / 2))."""
    return normal_log_prob(x[0], 0.0, 3.0) + normal_log_prob(x[1:], 0.0, jnp.exp(x[0] / 2))


def load_bcg_trials() -> tuple[np.ndarray, ...]:
    """The 13 trials of Colditz et al. (1994): log risk ratios, their errors, and the design."""
    table = load_r_dataset("HSAUR", "BCG")
    cases, totals = table[["BCGTB", "NoVaccTB"]].to_numpy(), table[["BCGVacc", "NoVacc"]].to_numpy()
    log_risk = np.log(cases / totals)
    latitude = scipy_stats.zscore(table["Latitude"].to_numpy(float))
    design = np.column_stack([np.ones_like(latitude), latitude])
    return log_risk[:, 0] - log_risk[:, 1], np.sqrt((1 / cases - 1 / totals).sum(1)), design


def meta_log_density(x: jax.Array, y: jax.Array, s: jax.Array, design: jax.Array) -> jax.Array:
    """x = (beta, log tau, theta); tau ~ HalfNormal(1), theta ~ N(design @ beta, tau)."""
    beta, log_tau, theta = x[:2], x[2], x[3:]
    tau = jnp.exp(log_tau)
    prior = normal_log_prob(beta, 0.0, COEFFICIENT_SD) + math.log(2) + normal_log_prob(tau)
    return (
        prior + log_tau + normal_log_prob(theta, design @ beta, tau) + normal_log_prob(y, theta, s)
    )


def compute_meta_logml() -> float:
    """Integrate the effects and coefficients in closed form, and tau by quadrature."""
    y, s, design = load_bcg_trials()

    def compute_joint(tau: float) -> float:
        covariance = COEFFICIENT_SD**2 * design @ design.T + np.diag(s**2 + tau**2)
        return scipy_stats.halfnorm.pdf(tau) * scipy_stats.multivariate_normal.pdf(
            y, cov=covariance
        )

    return math.log(integrate.quad(compute_joint, 0, 10, epsabs=0, points=[0.3, 1])[0])


PROBLEMS = (
    Problem(
        "centered-schools",
        10,
        schools_log_density,
        schools.PROBLEM.logml,
        schools.PROBLEM.load_args,
        DEFAULT_NUTS,
    ),
    Problem("neal", 10, neal_log_density, 0.0, sampler=DEFAULT_NUTS),
    Problem("meta", 16, meta_log_density, compute_meta_logml, load_bcg_trials, DEFAULT_NUTS),
)
