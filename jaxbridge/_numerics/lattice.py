"""Randomly shifted rank-1 lattices: quasi-Monte Carlo points, each of which is exactly uniform."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

MAX_DIMENSIONS = 32
"""Later coordinates are independent: a small lattice has no good projections left for them."""
_COORDINATE_WEIGHT = 0.1
"""In the error criterion, the importance of an interaction relative to one of a lower order."""


@functools.lru_cache(maxsize=16)
def _find_generators(size: int) -> np.ndarray:
    """Minimise the worst-case error one component at a time (Sloan and Reztsov 2002)."""
    candidates = np.arange(1, size // 2 + 1, 2)
    points = np.outer(candidates, np.arange(size)) % size / size
    kernels = 1 + _COORDINATE_WEIGHT * 2 * np.pi**2 * (points**2 - points + 1 / 6)
    product, generators = np.ones(size), []
    for _ in range(MAX_DIMENSIONS):
        best = (kernels @ product).argmin()
        generators.append(candidates[best])
        product *= kernels[best]
    return np.array(generators)


class Lattice(NamedTuple):
    """Each run of `size` points is one lattice with its own shift: an independent replicate."""

    size: int
    """A power of 2."""
    num_dimensions: int
    """The leading coordinates that it covers, at most `MAX_DIMENSIONS`."""

    def sample_normals(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Return float32 standard normals of shape (..., dimension, point)."""
        (*batch_shape, num_dimensions, num_points), (size, num_leading) = shape, self
        multiples = np.outer(_find_generators(size)[:num_leading], np.arange(size)) % size
        lattice = (multiples * (2**32 // size)).astype(np.uint32)[:, None]
        num_shifts = num_leading * num_points // size
        num_words = num_shifts + (num_dimensions - num_leading) * num_points
        words = jax.random.bits(key, (*batch_shape, num_words), jnp.uint32)
        shifted = lattice + words[..., :num_shifts].reshape(*batch_shape, num_leading, -1, 1)
        words = jnp.concatenate([shifted.reshape(*batch_shape, -1), words[..., num_shifts:]], -1)
        # Odd multiples of 2⁻²⁴ are exact in float32, and exclude both ends of (−1, 1).
        uniform = ((words >> 7 | 1).astype(jnp.int32) - 2**24).astype(jnp.float32) * 2**-24
        return np.float32(2**0.5) * jax.lax.erf_inv(uniform).reshape(shape)
