"""Importance sampling for an order restriction on exchangeable elements, whose mass is 1/K!."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ..model import Position

# In nats. Permuting exchangeable elements changes the log density only by rounding.
EXCHANGE_TOLERANCE = 1e-2
# In nats. A weight this far below another counts as zero, as under a large finite penalty.
MIN_PENALTY = 100.0


def sort_draw(
    evaluate: Callable[[Position], tuple[jax.Array, jax.Array]],
    name: str,
    position: Position,
    key: jax.Array,
) -> tuple[Position, jax.Array]:
    """Sort a prior draw along one variable's last axis, and return it with its log weight.

    The weight is +inf if the draw shows that sorting is invalid: the elements are not exchangeable,
    or the terms allow an order that is neither ascending nor descending.

    Args:
        evaluate: Returns the log density without the terms, and the sum of the terms.
        name: The variable.
        position: The draw, unconstrained.
        key: A key that the draw did not use.
    """
    draw, keys = position[name], jax.random.split(key)
    num_rows, size = math.prod(draw.shape[:-1]), draw.shape[-1]
    ascending = jnp.sort(draw)
    monotone = jnp.stack([ascending, ascending[..., ::-1]])
    # Swap one pair of neighbours in one row.
    pair, indices = jax.random.randint(keys[0], (), 0, num_rows * (size - 1)), jnp.arange(draw.size)
    index = pair + pair // (size - 1)
    swapped = monotone.reshape(2, -1)[:, indices + (indices == index) - (indices == index + 1)]
    candidates = jnp.concatenate([monotone, swapped.reshape(monotone.shape), draw[None]])
    log_base, log_terms = jax.vmap(lambda value: evaluate(position | {name: value}))(candidates)
    log_terms = jnp.where(jnp.isnan(log_terms), -jnp.inf, log_terms)
    is_monotone = (candidates[:, None] == monotone).reshape(5, 2, -1).all(2).any(1)
    is_allowed = log_terms > jnp.maximum(log_terms.max(), 0) - MIN_PENALTY
    is_invalid = (is_allowed & ~is_monotone).any() | (jnp.ptp(log_base) > EXCHANGE_TOLERANCE)
    log_weight = jax.nn.logsumexp(log_terms[:2]) - num_rows * math.lgamma(size + 1)
    chosen = monotone[jax.random.categorical(keys[1], log_terms[:2])]
    return position | {name: chosen}, jnp.where(is_invalid, jnp.inf, log_weight)
