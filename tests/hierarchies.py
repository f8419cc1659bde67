"""Latent-variable densities with exact draws, which a test may truncate as a sampler would."""

import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from scipy import special
from scipy import stats as scipy_stats

from reference_models.problems import centered, schools

SCHOOLS = centered.PROBLEMS[0]


def sample_centered_schools(seed=0, min_tau=0.0, shape=(4, 1000)):
    """Return exact draws of (mu, log tau, theta), restricted to tau > min_tau."""
    rng, y, s = np.random.default_rng(seed), schools.EFFECT, schools.STANDARD_ERROR
    log_tau = np.linspace(np.log(max(min_tau, 1e-4)), 5, 20_000)
    precision = 1 / (s**2 + np.exp(2 * log_tau)[:, None])
    mu_variance = 1 / (1 / 25 + precision.sum(1))
    mu_mean = mu_variance * (precision @ y)
    log_marginal = np.log(precision).sum(1) + np.log(mu_variance) - precision @ y**2
    log_marginal = (log_marginal + mu_mean**2 / mu_variance) / 2
    log_marginal += log_tau - np.log1p(np.exp(2 * log_tau) / 25)
    index = rng.choice(len(log_tau), shape, p=special.softmax(log_marginal))
    mu = rng.normal(mu_mean[index], mu_variance[index] ** 0.5)[..., None]
    log_tau = (log_tau[index] + rng.uniform(0, log_tau[1] - log_tau[0], shape))[..., None]
    variance = 1 / (1 / s**2 + np.exp(-2 * log_tau))
    theta = rng.normal(variance * (y / s**2 + mu * np.exp(-2 * log_tau)), variance**0.5)
    return np.concatenate([mu, log_tau, theta], axis=-1)


def logistic_funnel(x):
    """x[0] ~ N(0, 1.5), and the rest are logistic with that log scale: not Gaussian given it."""
    spread = stats.logistic.logpdf(x[1:] * jnp.exp(-x[0])) - x[0]
    return stats.norm.logpdf(x[0], 0, 1.5) + spread.sum()


def sample_logistic_funnel(seed=0, min_log_scale=-np.inf, shape=(4, 1000), num_latents=5):
    rng = np.random.default_rng(seed)
    log_scale = 1.5 * scipy_stats.truncnorm.rvs(
        min_log_scale / 1.5, np.inf, size=(*shape, 1), random_state=rng
    )
    return np.concatenate(
        [log_scale, np.exp(log_scale) * rng.logistic(size=(*shape, num_latents))], -1
    )
