"""Densities of 3 parameters that no Gaussian fits, for the tests of several packages."""

import jax.numpy as jnp
import numpy as np
from normals import normal, normals

ROTATION = np.linalg.qr(np.random.default_rng(0).standard_normal((3, 3)))[0]


def ridge(x, constant=0.0, width=0.02):
    """A thin, rotated parabola whose log integral is `constant`."""
    a, b, c = ROTATION @ x
    return normal(jnp.array([a, (b - a**2) / width, c]), constant=constant) - np.log(width)


def sample_ridge(seed=0, width=0.02):
    a, b, c = np.moveaxis(normals(seed), -1, 0)
    return np.stack([a, a**2 + width * b, c], axis=-1) @ ROTATION


IMPROPER = {
    "ridge": lambda x, xp: -((x[0] + x[1]) ** 2) / 2 - x[2] ** 2 / 2,
    "curved ridge": lambda x, xp: -2 * (x[0] * x[1] - 1) ** 2 - x[2] ** 2 / 2,
    "plateau": lambda x, xp: -xp.logaddexp(0, -x[0]) - (x[1] ** 2 + x[2] ** 2) / 2,
    "slow tail": lambda x, xp: -0.4 * xp.log1p(x[0] ** 2) - (x[1] ** 2 + x[2] ** 2) / 2,
}
"""Log densities with an infinite integral. `xp` is `numpy` or `jax.numpy`."""
