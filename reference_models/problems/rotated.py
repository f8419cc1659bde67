"""Hard posteriors with 4,000 exact draws, each rotated and rescaled."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

from ._affine import build_affine_problem

TAILS = build_affine_problem(
    "tails",
    30,
    lambda u: jnp.sum(stats.t.logpdf(u, 2.0)),
    lambda rng, shape: rng.standard_t(2.0, shape),
)
"""Independent Student coordinates with two degrees of freedom, and so no variance."""

SKEW = build_affine_problem(
    "skew",
    60,
    lambda u: jnp.sum(0.5 * u - jnp.exp(u) - np.log(np.pi) / 2),
    lambda rng, shape: np.log(rng.gamma(0.5, size=shape)),
)
"""Logs of Gamma(½) coordinates, with a skewness of −1.5."""

_WEIGHTS, _SCALES = np.array([0.6, 0.3, 0.1]), np.array([1.0, 0.3, 2.0])
_CENTERS = np.array([[0.0, 0.0], [14.0, 0.0], [-10.0, 25.0]]) @ np.eye(2, 20)


def _three_modes_log_prob(u: jax.Array) -> jax.Array:
    component_log_probs = stats.norm.logpdf(u, _CENTERS, _SCALES[:, None]).sum(1)
    return jax.nn.logsumexp(component_log_probs + np.log(_WEIGHTS))


def _sample_three_modes(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    mode = rng.choice(3, shape[:-1], p=_WEIGHTS)
    return rng.normal(_CENTERS[mode], _SCALES[mode, None])


MODES = build_affine_problem("modes", 20, _three_modes_log_prob, _sample_three_modes)
"""Three separated Gaussians of unequal weight and width."""


def _parabolas_log_prob(u: jax.Array) -> jax.Array:
    along, across = jnp.split(u, 2)
    return jnp.sum(stats.norm.logpdf(along) + stats.norm.logpdf(across, along**2 / 2, 0.05))


def _sample_parabolas(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    along, noise = np.split(rng.standard_normal(shape), 2, axis=-1)
    return np.concatenate([along, along**2 / 2 + 0.05 * noise], axis=-1)


RIDGE = build_affine_problem("ridge", 12, _parabolas_log_prob, _sample_parabolas)
"""Six parabolas, each a twentieth as wide as it is long."""

PROBLEMS = (TAILS, SKEW, MODES, RIDGE)
