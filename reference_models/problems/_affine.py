"""Posteriors that are simple in latent coordinates u, under an affine map to x."""

import zlib
from collections.abc import Callable

import jax
import numpy as np

from ._problem import ExactSampler, Problem


def build_affine_problem(
    name: str,
    num_dimensions: int,
    log_density: Callable[[jax.Array], jax.Array],
    sample: Callable[[np.random.Generator, tuple[int, ...]], np.ndarray],
) -> Problem:
    """Return the problem in x, where u = matrix (x − center) has this density and sampler.

    `log_density` is normalised, and the Jacobian is omitted, so logml is −log |det matrix|.
    """
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    q, r = np.linalg.qr(rng.standard_normal((num_dimensions, num_dimensions)))
    rotation = q * np.sign(np.diag(r))
    scales = 10 ** rng.uniform(-1, 1, num_dimensions)  # Two orders of magnitude.
    args = (rotation / scales, scales * rng.standard_normal(num_dimensions))

    def log_density_in_x(x: jax.Array, matrix: jax.Array, center: jax.Array) -> jax.Array:
        return log_density(matrix @ (x - center))

    def sample_x(rng, shape, matrix, center) -> np.ndarray:
        return center + sample(rng, (*shape, num_dimensions)) @ np.linalg.inv(matrix).T

    logml, sampler = np.log(scales).sum(), ExactSampler(sample_x, 1000)
    return Problem(name, num_dimensions, log_density_in_x, logml, lambda: args, sampler)
