"""Stick-breaking in log space, which keeps an element of any magnitude at any index.

The unconstrained coordinates are those of Stan and NumPyro. Their inverse subtracts a cumulative
sum from 1, which loses every small element that follows a large one.
"""

import jax
import jax.numpy as jnp


def unconstrain_simplex(value: jax.Array) -> jax.Array:
    """Map the last axis, of K positive elements that sum to 1, to K − 1 real numbers."""
    remainders = jax.lax.cumsum(value[..., 1:], value.ndim - 1, reverse=True)
    return jnp.log(value[..., :-1]) - jnp.log(remainders) + _compute_offsets(remainders)


def constrain_simplex(unconstrained: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the simplex and the log Jacobian, which is the sum of the logs of its elements."""
    logits = unconstrained - _compute_offsets(unconstrained)
    zero = jnp.zeros((*logits.shape[:-1], 1), logits.dtype)
    log_fractions = jnp.concatenate([jax.nn.log_sigmoid(logits), zero], -1)
    log_remainders = jnp.concatenate([zero, jax.nn.log_sigmoid(-logits).cumsum(-1)], -1)
    log_value = log_fractions + log_remainders
    return jnp.exp(log_value), log_value.sum()


def _compute_offsets(like: jax.Array) -> jax.Array:
    """Return the shifts that map zero to the uniform simplex."""
    return jnp.log(jnp.arange(like.shape[-1], 0, -1, dtype=like.dtype))
