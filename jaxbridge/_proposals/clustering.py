"""Label draws by mode, by divisive two-means clustering."""

from typing import NamedTuple

import jax

from .._backend.arrays import fori_loop, matmul, subsample_evenly, xp
from .._backend.dispatch import jit_or_numpy, while_loop
from .._numerics.rounding import compute_mean_and_std
from .gaussian import from_covariance

_BLOCK_SIZE = 16  # fitting and test draws alternate in blocks, since neighbors are correlated
_CORRELATION_RIDGE = 1e-4  # a small cluster's correlation matrix can be singular
_EPSILON = 1e-6  # avoids log 0 and division by zero
# Heuristic numbers of initial directions, which trade time for the chance of missing a mode.
_NUM_PRINCIPAL_STARTS, _NUM_WHITENED_STARTS, _NUM_COORDINATE_STARTS = 12, 12, 6


class ClusteringConfig(NamedTuple):
    """The settings of `cluster_draws`. The counts are heuristics."""

    max_modes: int = 8
    """Under a trace, this many components are always fitted and evaluated."""
    min_cluster_size: int = 16
    """The separation of fewer draws is too noisy."""
    min_separation: float = 2.6
    """The distance between two clusters' means, over the sum of their mean absolute deviations.
    It is 2 for the halves of a uniform distribution, and 2.6 for normals 4 stds apart."""
    num_iterations: int = 15


@jit_or_numpy("config")
def cluster_draws(draws: jax.Array, log_density: jax.Array, config: ClusteringConfig) -> jax.Array:
    """Return each draw's cluster, numbered from 0. Clusters are split while they separate."""

    def step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        labels, current, num_clusters = state
        is_member = labels == current
        is_upper, is_separated = _split_cluster(draws, log_density, is_member, config)
        labels = xp.where(is_separated & is_upper & is_member, num_clusters, labels)
        return labels, current + ~is_separated, num_clusters + is_separated

    def should_continue(state: tuple[jax.Array, ...]) -> jax.Array:
        _, current, num_clusters = state
        return (current < num_clusters) & (num_clusters < config.max_modes)

    initial = xp.zeros(len(draws), xp.int32), xp.int32(0), xp.int32(1)
    return while_loop(should_continue, step, initial)[0]


def sample_indices(mask: jax.Array, size: int) -> jax.Array:
    """Return `size` evenly spaced indices at which `mask` is true, with repeats if necessary."""
    ranks = xp.floor(xp.arange(size) / size * mask.sum())
    return xp.minimum(xp.searchsorted(xp.cumsum(mask), ranks, "right"), len(mask) - 1)


def _split_cluster(
    draws: jax.Array, log_density: jax.Array, is_member: jax.Array, config: ClusteringConfig
) -> tuple[jax.Array, jax.Array]:
    """Return each draw's side in the best split of a cluster, and whether the sides are separated.

    Two-means runs on whitened draws from many starts. Half of the draws fit each split, and the
    others test it, since in many dimensions a few points are always separable.
    """
    num_draws, num_dimensions = draws.shape
    identity = xp.eye(num_dimensions, dtype=draws.dtype)
    is_training = is_member & (xp.arange(num_draws) // _BLOCK_SIZE % 2 == 0)
    rows = sample_indices(is_training, num_draws // 2)
    mean, scale = compute_mean_and_std(draws[rows])
    standardized = (draws - mean) / scale
    correlation = matmul(standardized[rows].T, standardized[rows]) / len(rows)
    whitener = from_covariance(0 * mean, correlation + _CORRELATION_RIDGE * identity)
    whitened = whitener.inverse(standardized)[0]
    # Modes of unequal scale also differ in radius. Its linear trend is regressed out.
    log_radius = xp.log(xp.square(whitened).mean(1) + _EPSILON)
    log_radius -= log_radius[rows].mean()
    log_radius -= matmul(whitened, matmul(log_radius[rows], whitened[rows]) / len(rows))
    features = xp.column_stack([whitened, log_radius / (log_radius[rows].std() + _EPSILON)])

    # Two power iterations move a draw toward the principal components.
    seeds = subsample_evenly(standardized[rows], _NUM_PRINCIPAL_STARTS)
    directions = [
        matmul(seeds, matmul(correlation, correlation)),
        subsample_evenly(whitener.inverse_factor.T, _NUM_WHITENED_STARTS),
        subsample_evenly(identity, _NUM_COORDINATE_STARTS),
    ]
    projections = standardized @ xp.vstack(directions).T
    initial = xp.column_stack([log_density - log_density[rows].mean(), log_radius, projections])

    def summarize_sides(values: jax.Array, is_upper: jax.Array, mask: jax.Array) -> tuple:
        sides = xp.stack([~is_upper, is_upper]) & mask[:, None]
        sizes = sides.sum(1, dtype=values.dtype) + _EPSILON
        return sides, sizes, (sides * values).sum(1) / sizes

    def step(values: jax.Array) -> jax.Array:
        is_upper = values > 0
        normals = matmul(features.T, (is_upper & is_training[:, None]).astype(values.dtype))
        values = matmul(features, normals)
        return values - summarize_sides(values, is_upper, is_training)[2].mean(0)

    values = fori_loop(config.num_iterations, step, initial)
    sides, sizes, means = summarize_sides(values, values > 0, is_member & ~is_training)
    deviation = ((sides * xp.abs(values - means[:, None])).sum(1) / sizes).sum(0)
    min_size = sizes.min(0)
    # The last factor discounts the sampling error of a small cluster.
    separation = (means[1] - means[0]) / deviation / (1 + 1 / xp.sqrt(min_size))
    is_valid = (min_size >= config.min_cluster_size / 2) & (separation > 0)
    separation = xp.where(is_valid, separation, 0)
    return values[:, separation.argmax()] > 0, separation.max() > config.min_separation
