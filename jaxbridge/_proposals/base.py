"""A proposal is a base distribution, symmetric about zero, and an invertible transform of it."""

import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._backend.arrays import squared_norm, take, vmap, xp
from .._numerics.lattice import Lattice

# From effectively normal to about Student's t with 2 · num_dimensions degrees of freedom.
TAIL_WEIGHT_GRID = (1e-6, 0.003, 0.01, 0.03, 0.07, 0.15, 0.3, 0.5)
# Where none is fitted: near Student's t, with three degrees of freedom for each parameter.
DEFAULT_TAIL_WEIGHT = 0.3
# A fit replaces the default if its mean log likelihood is higher by this many standard errors,
_SELECTION_Z_SCORE = 3
# or by this many nats, since a few very large gains inflate their own standard error. Heuristics.
_MAX_SELECTION_MARGIN = 0.1
_RADIUS_EPSILON = 1e-20  # added to a squared radius, to avoid 0 / 0 at the origin


class Transform(Protocol):
    """An invertible map of points of shape (point, dimension), as a pytree.

    Both directions also return log |det ∂position/∂base| for each point.
    """

    def forward(self, base: jax.Array) -> tuple[jax.Array, jax.Array]: ...

    def inverse(self, position: jax.Array) -> tuple[jax.Array, jax.Array]: ...


class ComposedTransform(NamedTuple):
    """A composition of transforms: `forward` applies the last layer first."""

    layers: tuple[Transform, ...]

    def forward(self, base: jax.Array) -> tuple[jax.Array, jax.Array]:
        total = xp.zeros(len(base), base.dtype)
        for layer in reversed(self.layers):
            base, log_det = layer.forward(base)
            total += log_det
        return base, total

    def inverse(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        total = xp.zeros(len(position), position.dtype)
        for layer in self.layers:
            position, log_det = layer.inverse(position)
            total += log_det
        return position, total


class DiagonalAffine(NamedTuple):
    """The map position = mean + scale · base."""

    mean: jax.Array
    scale: jax.Array

    def forward(self, base: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.mean + self.scale * base, xp.full(len(base), xp.log(self.scale).sum())

    def inverse(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        base = (position - self.mean) / self.scale
        return base, xp.full(len(base), xp.log(self.scale).sum())


def compute_log_likelihood(transform: Transform, points: jax.Array) -> jax.Array:
    """Return the log density of `points` under a transformed standard normal, up to a constant."""
    base, log_det = transform.inverse(points)
    return -squared_norm(base) / 2 - log_det


def select_best_fit[T: Transform](stack: T, points: jax.Array) -> T:
    """Return the transform in `stack` that `select_best_index` selects on held-out `points`."""
    log_likelihoods = vmap(lambda fit: compute_log_likelihood(fit, points))(stack)
    return take(stack, select_best_index(log_likelihoods))


def select_best_index(values: jax.Array) -> jax.Array:
    """Return the first finite row of log likelihoods, unless another is significantly higher."""
    is_finite = xp.isfinite(values).all(1)
    gains = values - values[is_finite.argmax()]
    margin = _SELECTION_Z_SCORE * gains.std(1) / values.shape[1] ** 0.5
    net_gains = gains.mean(1) - xp.minimum(margin, _MAX_SELECTION_MARGIN)
    return xp.where(is_finite, net_gains, -xp.inf).argmax()


def sample_base(
    key: jax.Array,
    shape: tuple[int, ...],
    tail_weight: ArrayLike | None,
    lattice: Lattice | None = None,
) -> jax.Array:
    """Sample the base distribution, of shape (..., dimension, point): XLA vectorizes the last axis.

    If `tail_weight` is None, it is the standard normal. Otherwise a normal point's squared radius
    r² becomes proportional to exp(tail_weight · r² / num_dimensions) − 1. That approximates
    Student's t with num_dimensions / tail_weight degrees of freedom, and needs no gamma variates.
    """
    # float32 is several times cheaper, and its resolution is far below any Monte Carlo error.
    if lattice is None:
        normal = jax.random.normal(key, shape, jnp.float32)
    else:
        normal = lattice.sample_normals(key, shape)
    # XLA would fuse the generator into each consumer, but it never duplicates a division.
    normal = (normal / (1 + 0 * normal)).astype(float)
    if tail_weight is None:
        return normal
    mean_square = jnp.square(normal).mean(-2, keepdims=True) + _RADIUS_EPSILON
    ratio = jnp.expm1(tail_weight * mean_square) / (jnp.expm1(tail_weight) * mean_square)
    return normal * jnp.sqrt(ratio)


def compute_base_log_density(base: jax.Array, tail_weight: ArrayLike | None) -> jax.Array:
    """Return the normalized log density of `sample_base`."""
    num_dimensions = base.shape[-1]
    mean_square = squared_norm(base) / num_dimensions + _RADIUS_EPSILON
    log_normalizer = num_dimensions / 2 * math.log(2 * math.pi)
    if tail_weight is None:
        return -num_dimensions / 2 * mean_square - log_normalizer
    factor = xp.expm1(tail_weight)
    exponent = xp.log1p(factor * mean_square)
    normal_mean_square = exponent / tail_weight
    log_ratio = xp.log(mean_square / normal_mean_square)
    log_det = (num_dimensions / 2 - 1) * log_ratio + exponent + xp.log(tail_weight / factor)
    return -num_dimensions / 2 * normal_mean_square - log_normalizer - log_det


def fit_tail_weight(base: jax.Array, log_density: jax.Array) -> jax.Array:
    """Return the tail weight that minimizes the variance of the log weights at these draws."""
    grid = xp.array(TAIL_WEIGHT_GRID, base.dtype)
    log_proposal = compute_base_log_density(base.reshape(-1, base.shape[-1]), grid[:, None])
    return grid[(log_density.ravel() - log_proposal).var(-1).argmin()]
