"""Recover draws that NumPyro constrained with a stale bound, the one at initialization.

The sampler tracks a bound that depends on another parameter. But unless NumPyro detects the
dependence, it constrains all draws of a chain with one fixed bound. The last state holds the last
draw's unconstrained value, which determines that bound, and so every draw's unconstrained value.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer

from ..._backend.traced_function import call_compiled
from ..bound_function import BoundFunction
from ..model import Position
from .density import constrain_sites, trace_supports
from .supports import get_bounds

# Relative error, in machine epsilons, above which a stored draw differs from the sampler's. A
# heuristic margin for the rounding of the transform.
ROUNDING_TOLERANCE = 64


def recover_draws(model: BoundFunction, stored: Position, last_state: Position) -> Position:
    """Correct `stored`, given the sampler's last state for the sites with dynamic bounds."""
    eps = max(float(jnp.finfo(value.dtype).eps) for value in last_state.values())
    recover = functools.partial(_recover_draws, model, eps)
    recovered, unrecoverable = call_compiled(recover, stored, last_state)
    for name, failed in unrecoverable.items():
        if not isinstance(failed, Tracer) and failed:
            raise ValueError(
                f"Both bounds of the site {name} depend on other parameters, and NumPyro stored "
                "its draws with the bounds fixed at their initial values. Add any "
                "numpyro.deterministic site to the model, which prevents this, and fit again."
            )
    return stored | recovered


def _recover_draws(
    model: BoundFunction, eps: float, stored: Position, last_state: Position
) -> tuple[Position, Position]:
    def compute_bounds(position: Position) -> dict[str, tuple[Any, Any]]:
        supports = trace_supports(model, position)
        return {
            name: jax.tree.map(
                lambda bound, name=name: jnp.broadcast_to(bound, position[name].shape),
                get_bounds(supports[name]),
            )
            for name in last_state
        }

    constrain = functools.partial(constrain_sites, model)
    last = {name: value[:, -1] for name, value in stored.items()}
    last_state = {name: z.reshape(last[name].shape) for name, z in last_state.items()}
    expected_last = jax.vmap(constrain)(last, last_state)
    bounds = jax.vmap(jax.vmap(compute_bounds))(stored)
    unconstrained, is_stale, unrecoverable = {}, {}, {}
    for name, z in last_state.items():
        present = [bound for bound in bounds[name] if bound is not None]
        varies = jnp.stack([_varies_across_draws(bound) for bound in present])
        magnitude = jnp.abs(last[name]) + sum(jnp.abs(bound[:, -1]) for bound in present)
        error = jnp.abs(expected_last[name] - last[name])
        is_stale[name] = varies.any() & jnp.any(error > ROUNDING_TOLERANCE * eps * magnitude)
        unrecoverable[name] = is_stale[name] & (varies.sum(0) == 2).any()
        unconstrained[name] = _unconstrain_draws(stored[name], z[:, None], *bounds[name])
    corrected = jax.vmap(jax.vmap(constrain))(stored, unconstrained)
    recovered = {}
    for name in last_state:
        value = jnp.where(is_stale[name], corrected[name], stored[name])
        recovered[name] = jnp.where(unrecoverable[name], jnp.nan, value)
    return recovered, unrecoverable


def _varies_across_draws(bound: jax.Array) -> jax.Array:
    return (bound != bound[:1, :1]).any((0, 1))


def _unconstrain_draws(stored: jax.Array, last_z: jax.Array, lower: Any, upper: Any) -> jax.Array:
    """Invert NumPyro's transform, with the stale bound that the last draw implies."""
    last = stored[:, -1:]
    if upper is None:
        return jnp.log(stored - last + jnp.exp(last_z))
    if lower is None:
        return jnp.log(last - stored + jnp.exp(last_z))
    lower, upper = (
        jnp.where(_varies_across_draws(lower), last - (upper - last) * jnp.exp(last_z), lower),
        jnp.where(_varies_across_draws(upper), last + (last - lower) * jnp.exp(-last_z), upper),
    )
    return jnp.log(stored - lower) - jnp.log(upper - stored)
