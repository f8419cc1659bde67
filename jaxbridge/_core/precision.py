"""Use float32 only where it is measured to be accurate enough.

The float32 density is compared with the float64 one at some of the draws. Their mean difference is
added back, and its standard error is part of `se`. If the two differ by more, a traced call
evaluates the density in float64, and an eager call starts again wholly in float64.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._backend.arrays import nanmean, xp
from .._backend.batching import any_in_batch
from .._backend.callbacks import call_in_callback_scope
from .._backend.dispatch import jit, jit_or_numpy, stop_gradient
from .._backend.private_api import is_eager
from .._backend.traced_function import promote_to_float64
from .density import Density
from .status import Status

MAX_LOG_DENSITY_ERROR = 0.01
"""The largest error of the float32 log density at a draw, in nats. What remains after the mean is
removed then adds under 0.0005 to `se`."""
MAX_ROUNDING_ERROR = 0.002
"""The largest rounding error of logml that an eager call accepts, in nats: half of the smallest
`se` for which the default method tries another proposal."""
_NUM_TYPICAL_DRAWS, _NUM_TAIL_DRAWS = 48, 16
_PRECISION_STATUSES = (
    Status.NONFINITE_DRAW,
    Status.CONSTANT_COLUMN,
    Status.INTEGER_COLUMN,
    Status.DEPENDENT_COLUMNS,
    Status.LOW_PRECISION,
)
"""The failures that rounding float64 draws to float32 can cause."""


class Float32Error(NamedTuple):
    """The float64 log density minus the float32 one, over the posterior."""

    mean: Any = np.float32(0)
    std: Any = np.float32(0)
    mcse: Any = np.float32(0)
    """The standard error of `mean`, or 0 if float32 is not used."""
    is_too_large: Any = np.False_


class _InsufficientPrecision(Exception):
    """Ends a float32 attempt."""


def retry_in_float64[Result](attempt: Callable[[], Result]) -> Result:
    """Return `attempt()`, from a second run in float64 if the first requires it."""
    try:
        return call_in_callback_scope(attempt)
    except _InsufficientPrecision:
        pass  # Leaving the handler frees the first attempt's arrays.
    with promote_to_float64():
        return call_in_callback_scope(attempt)


def can_retry_in_float64() -> bool:
    """Return whether this is an eager call in float32."""
    return is_eager() and not jax.enable_x64.value


def require_float64(condition: Any) -> None:
    """End an eager float32 attempt of `retry_in_float64`, if the condition holds."""
    if can_retry_in_float64() and condition:
        raise _InsufficientPrecision


def check_precision(code: Any, rounding: Any = 0.0, target_se: float | None = None) -> None:
    """Require float64 if rounding may have caused a status, or is a material part of the error."""
    if can_retry_in_float64():
        tolerance = min(MAX_ROUNDING_ERROR, np.inf if target_se is None else target_se / 4)
        require_float64(int(code) in _PRECISION_STATUSES or float(rounding) > tolerance)


def measure_float32_error(
    density: Density, points: jax.Array, values: jax.Array, num_draws: int
) -> Float32Error:
    """Evaluate a few draws in the other precision, and compare.

    Args:
        density: The density, with or without an approximation.
        points: Rows that start with the posterior draws.
        values: `density(points)`.
        num_draws: The number of posterior draws.
    """
    uses_float32 = density.approximation is not None
    function = density.function if uses_float32 else density.function.to_float32()
    other = dataclasses.replace(density.to_float64(), function=function, chunk_size=None)
    rows, known, all_finite = _select_draws(points, values, num_draws=num_draws)
    return _compare_values(other(rows), known, all_finite, uses_float32=uses_float32)


def correct_float32_error(
    density: Density, points: jax.Array, values: jax.Array, error: Float32Error
) -> tuple[Density, jax.Array]:
    """Return the density and its values at `points`, with the error removed."""
    require_float64(error.is_too_large)
    corrected = dataclasses.replace(density, offset=error.mean)
    values = _add_offset(values, error.mean)
    if is_eager():
        return corrected, values
    needs_float64 = any_in_batch(error.is_too_large)
    values = _reevaluate_if(needs_float64, stop_gradient(density.to_float64()), points, values)
    return dataclasses.replace(corrected, needs_float64=needs_float64), values


@jit()
def _reevaluate_if(
    condition: jax.Array, density: Density, points: jax.Array, values: jax.Array
) -> jax.Array:
    return jax.lax.cond(condition, lambda: density(points), lambda: values)


@jit_or_numpy()
def _add_offset(values: jax.Array, offset: jax.Array) -> jax.Array:
    return values + offset


@jit_or_numpy("num_draws")
def _select_draws(
    points: jax.Array, values: jax.Array, num_draws: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return evenly spaced draws and then tail draws, their values, and whether all are finite."""
    typical = np.arange(_NUM_TYPICAL_DRAWS) * num_draws // _NUM_TYPICAL_DRAWS
    length = num_draws // _NUM_TAIL_DRAWS
    blocks = values[: _NUM_TAIL_DRAWS * length].reshape(_NUM_TAIL_DRAWS, length)
    indices = xp.concatenate([typical, blocks.argmin(1) + length * np.arange(_NUM_TAIL_DRAWS)])
    return points[indices], values[indices], xp.isfinite(values[:num_draws]).all()


@jit_or_numpy("uses_float32")
def _compare_values(
    other: jax.Array, known: jax.Array, all_finite: jax.Array, uses_float32: bool
) -> Float32Error:
    errors = other - known
    typical = xp.where(xp.isfinite(errors), errors, xp.nan)[:_NUM_TYPICAL_DRAWS]
    mean = xp.nan_to_num(nanmean(typical))
    std = xp.nan_to_num(xp.sqrt(nanmean(xp.square(typical - mean))))
    is_too_large = ~(all_finite & (xp.abs(errors).max() <= MAX_LOG_DENSITY_ERROR))
    mcse = xp.where(is_too_large, 0, std / (_NUM_TYPICAL_DRAWS - 1) ** 0.5) * uses_float32
    return Float32Error(mean, std, mcse, is_too_large)
