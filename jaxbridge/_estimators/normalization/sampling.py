"""The integral of a prior whose unrestricted form can be sampled: the mean of its weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..._backend.dispatch import jit
from ..._backend.traced_function import TracedFunction
from ..._core.layout import Layout

NUM_POINTS = 2048
# The largest standard error of a log integral that is used: about 100 effective draws.
MAX_SE = 0.1
# From this many batches on, sampling stops if its budget cannot bring the error below that.
NUM_PILOT_BATCHES = 64


class Integral(NamedTuple):
    """The log integral of a density."""

    log_mass: jax.Array
    se: jax.Array
    """Infinite if the estimate cannot be trusted."""
    points: jax.Array
    """`NUM_POINTS` equally weighted points from the normalised density."""


class _Sums(NamedTuple):
    num_batches: jax.Array
    num_draws: jax.Array
    log_sum: jax.Array
    log_sum_squares: jax.Array
    scores: jax.Array
    points: jax.Array

    @property
    def se(self) -> jax.Array:
        log_ratio = self.log_sum_squares - 2 * self.log_sum + jnp.log(self.num_draws)
        variance = jnp.expm1(log_ratio) / self.num_draws
        # The second term stands for a region that no draw has reached.
        se = jnp.sqrt(jnp.maximum(variance, 0) + jnp.square(2 / self.num_draws))
        return jnp.where(jnp.isnan(se), jnp.inf, se)


@jit("layout")
def average_weights(
    sampler: TracedFunction,
    layout: Layout,
    key: jax.Array,
    target_se: ArrayLike,
    max_batches: ArrayLike,
) -> Integral:
    """Draw batches from `sampler`, one of `PriorIntegral.samplers`, until the error is small."""

    def add_batch(sums: _Sums) -> _Sums:
        keys = jax.random.split(jax.random.fold_in(key, sums.num_batches), NUM_POINTS + 1)
        positions, log_weights = jax.vmap(sampler)(keys[1:])
        points = layout.flatten(jax.tree.map(lambda leaf: leaf[None], positions))[0]
        is_finite = jnp.isfinite(points).all(1)  # A vague hyperprior's draws may overflow.
        log_weights = jnp.where(is_finite & ~jnp.isnan(log_weights), log_weights, -jnp.inf)
        # Each row keeps one of its draws, in proportion to the weights (the Gumbel-max trick).
        scores = log_weights + jax.random.gumbel(keys[0], log_weights.shape)
        return _Sums(
            sums.num_batches + 1,
            sums.num_draws + is_finite.sum(dtype=float),
            jnp.logaddexp(sums.log_sum, jax.nn.logsumexp(log_weights)),
            jnp.logaddexp(sums.log_sum_squares, jax.nn.logsumexp(2 * log_weights)),
            jnp.maximum(scores, sums.scores),
            jnp.where((scores > sums.scores)[:, None], points, sums.points),
        )

    def should_continue(sums: _Sums) -> jax.Array:
        final_se = sums.se * jnp.sqrt(sums.num_batches / max_batches)
        is_feasible = (sums.num_batches < NUM_PILOT_BATCHES) | (final_se < MAX_SE)
        is_feasible &= sums.log_sum < jnp.inf
        return is_feasible & (sums.se > target_se) & (sums.num_batches < max_batches)

    zero, points = jnp.zeros(()), jnp.zeros((NUM_POINTS, layout.size))
    sums = jax.lax.while_loop(
        should_continue,
        add_batch,
        _Sums(jnp.int32(0), zero, zero - jnp.inf, zero - jnp.inf, points[:, 0] - jnp.inf, points),
    )
    points = repeat_valid_rows(sums.points, sums.scores > -jnp.inf)
    return Integral(sums.log_sum - jnp.log(sums.num_draws), sums.se, points)


def repeat_valid_rows(rows: jax.Array, is_valid: jax.Array) -> jax.Array:
    """Return `NUM_POINTS` rows, by cycling through the valid ones."""
    indices = jnp.flatnonzero(is_valid, size=len(rows))
    return rows[indices[jnp.arange(NUM_POINTS) % jnp.maximum(is_valid.sum(), 1)]]
