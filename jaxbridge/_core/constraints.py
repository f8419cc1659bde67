"""Transforms between constrained parameters and the real line."""

import dataclasses
import math
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .simplex import constrain_simplex, unconstrain_simplex

# The largest error of unconstraining and constraining a value again, relative to its largest
# element. A heuristic, far above float32 rounding: NumPyro's own checks reject float32 draws.
ROUND_TRIP_TOLERANCE = 1e-3
# The step, in radians, to which a circle's center is rounded. It is coarse, so that the transform
# does not adapt to the held-out draws.
CENTER_GRID_STEP = math.pi / 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bounds:
    """Lower and upper bounds for each element of a parameter. Make one with `bounds`."""

    lower: Any
    upper: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Circle:
    """The constraint of an angle, with the branch cut opposite `center`."""

    center: Any


def bounds(lower: ArrayLike = -math.inf, upper: ArrayLike = math.inf) -> Bounds:
    """Declare that a parameter lies between bounds, for the `constraints` of an estimator.

    Args:
        lower: A number, or one for each element. `-inf` leaves an element unbounded below.
        upper: Likewise, with `inf`.

    Example:
        >>> import jaxbridge as jb, math
        >>> mean_scale_and_fraction = jb.bounds([-math.inf, 0, 0], [math.inf, math.inf, 1])
    """
    limits = [
        limit if isinstance(limit, jax.Array) else np.asarray(limit, float)
        for limit in (lower, upper)
    ]
    is_concrete = not any(isinstance(limit, jax.core.Tracer) for limit in limits)
    if is_concrete and not np.all(np.less(limits[0], limits[1])):
        raise ValueError(
            f"Each lower bound must be below its upper bound, but they are {lower} and {upper}. "
            "Write a missing bound as -inf or inf."
        )
    return Bounds(*limits)


def is_circular(constraint: Any) -> bool:
    """Return whether a NumPyro constraint describes angles."""
    return _is_constraint_type(constraint, "circular")


def is_simplex(constraint: Any) -> bool:
    """Return whether a NumPyro constraint describes a simplex, or a batch of them."""
    return _is_constraint_type(constraint, "simplex")


def _is_constraint_type(constraint: Any, name: str) -> bool:
    import numpyro  # ArviZ loads it lazily, and importing a submodule first would then break it.

    constraints = numpyro.distributions.constraints
    if isinstance(constraint, constraints.independent):
        return _is_constraint_type(constraint.base_constraint, name)
    return isinstance(constraint, type(getattr(constraints, name)))


def fit_circle(angles: jax.Array) -> Circle:
    """Put the branch cut opposite the circular mean of draws of shape (chain, draw, ...)."""
    mean = jnp.arctan2(jnp.sin(angles).sum((0, 1)), jnp.cos(angles).sum((0, 1)))
    return Circle(jnp.round(mean / CENTER_GRID_STEP) * CENTER_GRID_STEP)


def unconstrain_value(constraint: Any, value: jax.Array) -> jax.Array:
    """Map a value to the real line. The result is finite only for a value in the interior."""
    if constraint is None:
        return value
    if isinstance(constraint, Circle):
        offset = _wrap_angle(value - constraint.center)
        return unconstrain_value(Bounds(-math.pi, math.pi), offset)
    if isinstance(constraint, Bounds):
        has_lower, has_upper, lower, upper = _unpack_bounds(constraint)
        log_from_lower = jnp.log(jnp.where(has_lower, value - lower, 1))
        log_to_upper = jnp.log(jnp.where(has_upper, upper - value, 1))
        return jnp.where(has_lower | has_upper, log_from_lower - log_to_upper, value)

    from numpyro.distributions import biject_to

    transform = biject_to(constraint)
    unconstrained = (
        unconstrain_simplex(value) if is_simplex(constraint) else jnp.asarray(transform.inv(value))
    )
    if transform.codomain.event_dim == 0:
        return unconstrained
    # These inverses ignore redundant elements, so only a round trip detects a sum that is not 1.
    error = jnp.max(jnp.abs(constrain_value(constraint, unconstrained)[0] - value), initial=0)
    tolerance = ROUND_TRIP_TOLERANCE * jnp.max(jnp.abs(value), initial=0)
    return jnp.where(error > tolerance, jnp.nan, unconstrained)


def constrain_value(constraint: Any, unconstrained: jax.Array) -> tuple[jax.Array, ArrayLike]:
    """Return the constrained value, and the log Jacobian summed over its elements."""
    if constraint is None:
        return unconstrained, 0.0
    if isinstance(constraint, Circle):
        offset, log_jacobian = constrain_value(Bounds(-math.pi, math.pi), unconstrained)
        return _wrap_angle(offset + constraint.center), log_jacobian
    if isinstance(constraint, Bounds):
        has_lower, has_upper, lower, upper = _unpack_bounds(constraint)
        has_both = has_lower & has_upper
        width = jnp.where(has_both, upper - lower, 1)
        # Measure from the nearer bound, which keeps a small distance to it accurate.
        from_lower = jnp.where(has_both, unconstrained < 0, has_lower)
        exponent = jnp.where(from_lower, unconstrained, jnp.where(has_upper, -unconstrained, 0))
        exponential = jnp.exp(exponent)
        odds = jnp.where(has_both, exponential, 0)
        distance = width * exponential / (1 + odds)
        value = jnp.where(from_lower, lower + distance, upper - distance)
        log_jacobian = exponent + jnp.log(width) - 2 * jnp.log1p(odds)
        return jnp.where(has_lower | has_upper, value, unconstrained), log_jacobian.sum()
    if is_simplex(constraint):
        return constrain_simplex(unconstrained)

    from numpyro.distributions import biject_to

    transform = biject_to(constraint)
    value = jnp.asarray(transform(unconstrained))
    return value, jnp.sum(transform.log_abs_det_jacobian(unconstrained, value))


def _unpack_bounds(interval: Bounds) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Return which bounds are finite, and the bounds with 0 in place of infinite ones."""
    has_lower, has_upper = jnp.isfinite(interval.lower), jnp.isfinite(interval.upper)
    lower, upper = jnp.where(has_lower, interval.lower, 0), jnp.where(has_upper, interval.upper, 0)
    return has_lower, has_upper, lower, upper


def _wrap_angle(angle: jax.Array) -> jax.Array:
    """Reduce an angle to the open interval (−π, π)."""
    wrapped = (angle + math.pi) % (2 * math.pi) - math.pi
    limit = math.pi * (1 - 2 * float(jnp.finfo(wrapped.dtype).eps))
    return jnp.clip(wrapped, -limit, limit)
