"""Look beyond the reweighted points, for posterior mass that none of them came near.

Weights cannot show this themselves: a sample that misses the largest ones has a smaller variance.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from .._backend.arrays import matmul, take
from .._backend.dispatch import jit
from .._core.density import Density
from .._numerics.weight_statistics import mask_invalid

_NUM_LINES = 8
_NUM_INNER_CELLS = 24
_NUM_OUTER_CELLS = 12
"""Each line has equal cells over the range of the points, and growing ones on either side."""
_NUM_CELLS = _NUM_INNER_CELLS + 2 * _NUM_OUTER_CELLS
NUM_EVALS = 2 * (2 * _NUM_LINES * _NUM_CELLS + 1)


def estimate_uncovered_mass(
    fitted: Density, perturbed: Density, transform: Any, positions: jax.Array, weights: jax.Array
) -> jax.Array:
    """Return how much more of the perturbed posterior than of the fitted one lies past every point.

    Both are integrated along lines through a few of the points, in two directions: that in which
    the weights rise fastest, and, as hard edges have no gradient, that of their largest variance.

    Args:
        fitted: The density that the points were made for.
        perturbed: The density that they were reweighted to.
        transform: Gaussians fitted to the first, stacked by fold.
        positions: The points, of shape (..., dimension).
        weights: Their weights, with a sum of 1.
    """
    # The few nodes would be padded to a whole chunk.
    fitted, perturbed = (
        dataclasses.replace(density, chunk_size=None) for density in (fitted, perturbed)
    )
    max_weight_point = _select_max_weight_point(positions, weights)
    gradients = (
        fitted.compute_gradients(max_weight_point),
        perturbed.compute_gradients(max_weight_point),
    )
    nodes, log_widths = _build_quadrature_lines(transform, positions, weights, *gradients)
    return _compute_excess_mass(fitted(nodes), perturbed(nodes), log_widths)


@jit()
def _select_max_weight_point(positions: jax.Array, weights: jax.Array) -> jax.Array:
    return jax.lax.collapse(positions, 0, -1)[weights.argmax(), None]


@jit()
def _build_quadrature_lines(
    transform: Any,
    positions: jax.Array,
    weights: jax.Array,
    fitted_gradient: jax.Array | None,
    perturbed_gradient: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Return nodes of shape (direction, line, cell, dimension), and the cells' log widths."""
    gaussian = take(transform, 0)
    base, weights = gaussian.inverse(jax.lax.collapse(positions, 0, -1))[0], weights.ravel()
    max_weight_point = base[weights.argmax()]

    def iterate_power(_: int, direction: jax.Array) -> jax.Array:
        return _normalize_vector(matmul(weights * matmul(base, direction), base))

    directions = [jax.lax.fori_loop(0, 6, iterate_power, max_weight_point)]
    if fitted_gradient is not None and perturbed_gradient is not None:
        pull_back = jax.vjp(lambda point: gaussian.forward(point)[0], max_weight_point[None])[1]
        steepest = _normalize_vector(pull_back(perturbed_gradient - fitted_gradient)[0][0])
        directions.append(
            jnp.where(jnp.isfinite(steepest).all(), steepest, _normalize_vector(max_weight_point))
        )
    indices = (jnp.cumsum(weights) < (jnp.arange(_NUM_LINES)[:, None] + 0.5) / _NUM_LINES).sum(1)

    def build_line(direction: jax.Array) -> tuple[jax.Array, jax.Array]:
        projections = matmul(base, direction)
        low, high = projections.min(), projections.max()
        inside = jnp.linspace(low, high, _NUM_INNER_CELLS + 1)[1:-1]
        beyond = 0.4 * (1.6 ** jnp.arange(_NUM_OUTER_CELLS + 1.0) - 1)  # up to 112 posterior sds
        ends = jnp.concatenate([low - beyond[::-1], inside, high + beyond])
        steps = (ends[1:] + ends[:-1]) / 2 - projections[indices, None]
        nodes = base[indices, None] + steps[..., None] * direction
        mapped = gaussian.forward(jax.lax.collapse(nodes, 0, 2))[0]
        return mapped.reshape(nodes.shape), jnp.log(jnp.diff(ends))[None]

    return jax.vmap(build_line)(jnp.stack(directions))


@jit()
def _compute_excess_mass(
    fitted: jax.Array, perturbed: jax.Array, log_widths: jax.Array
) -> jax.Array:
    both = jnp.stack([fitted, perturbed])
    masses = jax.nn.softmax(mask_invalid(both) + log_widths)
    beyond = jnp.abs(jnp.arange(_NUM_CELLS) - (_NUM_CELLS - 1) / 2) > _NUM_INNER_CELLS / 2
    fractions = jnp.nan_to_num((masses * beyond).sum(-1)).mean(-1)
    return jnp.maximum(fractions[1] - fractions[0], 0).max()


def _normalize_vector(vector: jax.Array) -> jax.Array:
    return vector / jnp.linalg.norm(vector)
