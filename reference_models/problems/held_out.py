"""Hard posteriors that no setting of the library was tuned on. Each is rotated and rescaled."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from scipy.special import gammaln

from ._affine import build_affine_problem


def _multivariate_t_log_prob(u: jax.Array) -> jax.Array:
    return gammaln(51.5) - gammaln(1.5) - 50 * np.log(3 * np.pi) - 51.5 * jnp.log1p(u @ u / 3)


def _sample_multivariate_t(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.standard_normal(shape) / np.sqrt(rng.chisquare(3, (*shape[:-1], 1)) / 3)


ELLIPTIC = build_affine_problem("elliptic", 100, _multivariate_t_log_prob, _sample_multivariate_t)
"""A multivariate t with three degrees of freedom."""


def _skewed_modes_log_prob(u: jax.Array) -> jax.Array:
    reflected = (12 - u) / 0.25
    wide, narrow = jnp.sum(u - jnp.exp(u)), jnp.sum(reflected - jnp.exp(reflected) - np.log(0.25))
    return jnp.logaddexp(wide + np.log(0.85), narrow + np.log(0.15))


def _sample_skewed_modes(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    u = np.log(rng.exponential(size=shape))
    return np.where(rng.random((*shape[:-1], 1)) < 0.15, 12 - 0.25 * u, u)


LOPSIDED = build_affine_problem("lopsided", 15, _skewed_modes_log_prob, _sample_skewed_modes)
"""Two separated modes of unequal weight and width, skewed in opposite directions."""


def _waves_log_prob(u: jax.Array) -> jax.Array:
    return (
        stats.norm.logpdf(u[3:]).sum() + stats.norm.logpdf(u[:3], jnp.sin(2 * u[3:6]), 0.05).sum()
    )


def _sample_waves(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    u = rng.standard_normal(shape)
    u[..., :3] = np.sin(2 * u[..., 3:6]) + 0.05 * u[..., :3]
    return u


WAVES = build_affine_problem("waves", 40, _waves_log_prob, _sample_waves)
"""Three thin ridges along sine waves, among normal coordinates."""

PROBLEMS = (ELLIPTIC, LOPSIDED, WAVES)
