"""Binomial regression with an effect for each herd: a disease of cattle, in 15 herds."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from ._densities import log_half_normal_log_prob, normal_log_prob
from ._problem import Problem, encode_groups, load_r_dataset

PRIOR_SD = 2.5


def load_data() -> tuple[np.ndarray, ...]:
    counts = load_r_dataset("lme4", "cbpp")
    columns = [counts.period == period for period in (2, 3, 4)]
    design = np.column_stack([np.ones(len(counts)), *columns])
    return design, encode_groups(counts.herd), *counts[["incidence", "size"]].to_numpy(float).T


def log_density(
    x: jax.Array, design: jax.Array, herd: jax.Array, cases: jax.Array, size: jax.Array
) -> jax.Array:
    """x = (log sd, four coefficients, a standard normal for each herd)."""
    logit = design @ x[1:5] + jnp.exp(x[0]) * x[5:][herd]
    log_coefficient = gammaln(size + 1) - gammaln(cases + 1) - gammaln(size - cases + 1)
    prior = (
        log_half_normal_log_prob(x[0], 1.0)
        + normal_log_prob(x[1:5], 0.0, PRIOR_SD)
        + normal_log_prob(x[5:])
    )
    return prior + jnp.sum(log_coefficient + cases * logit - size * jax.nn.softplus(logit))


def compute_logml() -> float:
    """Each herd's effect integrates out on a grid, which leaves five parameters."""
    from scipy import special, stats

    from ._integration import compute_log_integral

    design, herd, cases, size = load_data()
    grid = np.arange(-5.5, 5.6, 0.2)
    log_coefficient, membership = np.log(special.binom(size, cases)).sum(), np.eye(15)[herd]

    def log_integrand(x: np.ndarray) -> np.ndarray:
        sd = np.exp(x[:, 0])
        logit = (x[:, 1:] @ design.T)[:, None] + (sd[:, None] * grid)[..., None]
        by_herd = (cases * logit - size * np.logaddexp(0, logit)) @ membership
        herds = special.logsumexp(by_herd + stats.norm.logpdf(grid)[:, None], 1) + np.log(0.2)
        prior = stats.norm.logpdf(x[:, 1:], scale=PRIOR_SD).sum(1) + stats.halfnorm.logpdf(sd)
        return prior + x[:, 0] + log_coefficient + herds.sum(1)

    return compute_log_integral("cbpp", log_integrand, [-0.5, -1, -1, -1, -1], num_points=2**16)


PROBLEM = Problem("cbpp", 20, log_density, compute_logml, load_data)
