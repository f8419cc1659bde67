"""A centred hierarchical model with 10,000 parameters, whose posterior can be sampled exactly."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from ._densities import normal_log_prob
from ._problem import ExactSampler, Problem

NUM_GROUPS = 9998
_LOG_TAU = np.linspace(-1, 1, 200_001)


def load_data() -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    sd = rng.choice([0.5, 1.0, 2.0], NUM_GROUPS)
    return rng.normal(0.5, np.hypot(1.2, sd)), sd


def log_density(x: jax.Array, y: jax.Array, sd: jax.Array) -> jax.Array:
    """μ and log τ ~ N(0, 1), θ ~ N(μ, τ), y ~ N(θ, sd)."""
    mu, log_tau, theta = x[0], x[1], x[2:]
    return (
        normal_log_prob(x[:2])
        + normal_log_prob(theta, mu, jnp.exp(log_tau))
        + normal_log_prob(y, theta, sd)
    )


def _condition_on_tau(y: np.ndarray, sd: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """On the grid of log τ: the log joint density with y, and the mean and precision of μ."""
    levels, level = np.unique(sd, return_inverse=True)
    count, total, squares = (np.bincount(level, y**power) for power in range(3))
    weight = 1 / (levels**2 + np.exp(2 * _LOG_TAU)[:, None])
    precision = 1 + weight @ count
    mean = weight @ total / precision
    log_terms = np.log(weight / (2 * np.pi)) @ count - weight @ squares + precision * mean**2
    return (log_terms - np.log(precision)) / 2 + stats.norm.logpdf(_LOG_TAU), mean, precision


def compute_logml() -> float:
    return special.logsumexp(_condition_on_tau(*load_data())[0]) + np.log(_LOG_TAU[1] - _LOG_TAU[0])


def sample(
    rng: np.random.Generator, shape: tuple[int, ...], y: np.ndarray, sd: np.ndarray
) -> np.ndarray:
    log_joint, mean, precision = _condition_on_tau(y, sd)
    grid_index = rng.choice(len(_LOG_TAU), (*shape, 1), p=special.softmax(log_joint))
    log_tau, mu = _LOG_TAU[grid_index], rng.normal(mean[grid_index], precision[grid_index] ** -0.5)
    shrinkage = 1 / (1 + sd**2 * np.exp(-2 * log_tau))
    theta = rng.normal(mu + shrinkage * (y - mu), sd * np.sqrt(shrinkage))
    return np.concatenate([mu, log_tau, theta], axis=-1)


PROBLEM = Problem(
    "groups", NUM_GROUPS + 2, log_density, compute_logml, load_data, ExactSampler(sample, 1000)
)
