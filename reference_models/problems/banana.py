"""Sixteen thin bananas under a random rotation, after Jia and Seljak 2019."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from ._problem import ExactSampler, Problem

NUM_DIMENSIONS = 32
WIDTH = 0.01
# Each pair is two Gaussian integrals: sqrt(pi WIDTH) over b, then sqrt(pi) over a.
LOGML = NUM_DIMENSIONS / 2 * math.log(math.pi * math.sqrt(WIDTH))


def load_data() -> tuple[np.ndarray, ...]:
    q, r = np.linalg.qr(np.random.default_rng(0).standard_normal((NUM_DIMENSIONS, NUM_DIMENSIONS)))
    # Fixing the signs makes the rotation uniform, and the same under every LAPACK.
    return (q * np.sign(np.diag(r)),)


def log_density(x: jax.Array, rotation: jax.Array) -> jax.Array:
    """Rosenbrock's function of each pair of rotated coordinates."""
    u = rotation @ x
    a, b = u[0::2], u[1::2]
    return -jnp.sum((a**2 - b) ** 2 / WIDTH + (a - 1) ** 2)


def sample(rng: np.random.Generator, shape: tuple[int, ...], rotation: np.ndarray) -> np.ndarray:
    a = rng.normal(1.0, math.sqrt(1 / 2), (*shape, NUM_DIMENSIONS // 2))
    b = rng.normal(a**2, math.sqrt(WIDTH / 2))
    return np.stack([a, b], axis=-1).reshape(*shape, NUM_DIMENSIONS) @ rotation


PROBLEM = Problem("banana", NUM_DIMENSIONS, log_density, LOGML, load_data, ExactSampler(sample))
