"""Approach a distant point in steps, and only while the density is not negligible.

A likelihood with an adaptive solver may take hours, or raise, at values that its sampler never
proposed. Probes and heavy-tailed proposals would otherwise go there in one step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from .._backend.arrays import xp
from .._backend.dispatch import jit_or_numpy, while_loop

STEP_FACTOR = 1.25
"""The ratio of successive distances from the origin."""
MAX_LOG_DENSITY_DROP = 5.0
"""In nats below the lowest draw. About 1/N of the posterior lies beyond N draws, and the part
beyond this drop is smaller by a factor of e⁵ in a light tail, or of 12 in a Cauchy tail."""
_BATCH_SIZE = 64


class TrustRegion(NamedTuple):
    """The bounding box of the posterior draws."""

    origin: jax.Array
    """The draw from which every path starts."""
    extents: jax.Array
    """The distances from the origin to the lower and the upper faces, of shape (2, dimension)."""
    min_log_density: jax.Array
    """A path ends where the log density falls below this."""


class _SearchState(NamedTuple):
    radii: jax.Array
    """Each point's distance from the origin, in multiples of the box."""
    next_radii: jax.Array
    """The next distance to evaluate on each path, or NaN once the density is negligible."""


@jit_or_numpy()
def build_trust_region(
    rows: jax.Array, log_density: jax.Array, origin: jax.Array | None
) -> TrustRegion:
    """Return the region of draws of shape (draw, dimension). The default origin is the densest."""
    origin = rows[log_density.argmax()] if origin is None else origin
    lower, upper = rows.min(0), rows.max(0)
    extents = xp.maximum(xp.stack([origin - lower, upper - origin]), (upper - lower) / 4)
    return TrustRegion(origin, extents, log_density.min() - MAX_LOG_DENSITY_DROP)


def find_reachable_points(
    log_density: Callable[[jax.Array], jax.Array], region: Any, points: jax.Array, is_curved: Any
) -> tuple[jax.Array, jax.Array]:
    """Return the points, with the origin in place of those that count as zero, and a mask.

    Args:
        log_density: Evaluates rows of points.
        region: The trust region.
        points: Shape (..., dimension).
        is_curved: For each point, whether to approach it along a power law, and not a line.
    """

    def step(state: _SearchState) -> _SearchState:
        return _update_paths(
            region, state, log_density(_select_next_points(region, state, points, is_curved))
        )

    state = while_loop(_has_pending_paths, step, _start_paths(region, points))
    return _replace_points(region, state, points)


@jit_or_numpy()
def _start_paths(region: TrustRegion, points: jax.Array) -> _SearchState:
    offsets = points.reshape(-1, points.shape[-1]) - region.origin
    radii = xp.maximum(-offsets / region.extents[0], offsets / region.extents[1]).max(1)
    # An infinite point has no path, and a constant column has no extent.
    first = xp.where(radii < xp.inf, xp.full_like(radii, STEP_FACTOR), xp.nan)
    return _SearchState(radii, first)


@jit_or_numpy()
def _has_pending_paths(state: _SearchState) -> jax.Array:
    return (state.next_radii < state.radii).any()


@jit_or_numpy()
def _select_next_points(
    region: TrustRegion, state: _SearchState, points: jax.Array, is_curved: jax.Array
) -> jax.Array:
    """Return the next point of the first pending paths, padded with the origin."""
    ranks = xp.cumsum(state.next_radii < state.radii)
    slots = xp.arange(_BATCH_SIZE)
    indices = xp.minimum(xp.searchsorted(ranks, slots + 1), len(ranks) - 1)
    ends = points.reshape(len(ranks), -1)[indices]
    fractions = (state.next_radii / state.radii)[indices, None]
    linear = region.origin + fractions * (ends - region.origin)

    # The coordinate that grows most covers the same fraction of its distance as on a line.
    ratios = ends / region.origin
    growth = ratios.max(1, keepdims=True)
    curved = region.origin * ratios ** (xp.log1p(fractions * (growth - 1)) / xp.log(growth))
    on_curve = xp.broadcast_to(is_curved, ranks.shape)[indices, None] & xp.isfinite(curved)
    return xp.where((slots < ranks[-1])[:, None], xp.where(on_curve, curved, linear), region.origin)


@jit_or_numpy()
def _update_paths(region: TrustRegion, state: _SearchState, values: jax.Array) -> _SearchState:
    is_pending = state.next_radii < state.radii
    slots = xp.cumsum(is_pending) - 1
    has_mass = values[xp.clip(slots, 0, _BATCH_SIZE - 1)] >= region.min_log_density
    advanced = xp.where(has_mass, state.next_radii * STEP_FACTOR, xp.nan)
    was_selected = is_pending & (slots < _BATCH_SIZE)
    return state._replace(next_radii=xp.where(was_selected, advanced, state.next_radii))


@jit_or_numpy()
def _replace_points(
    region: TrustRegion, state: _SearchState, points: jax.Array
) -> tuple[jax.Array, jax.Array]:
    is_reachable = ~xp.isnan(state.next_radii).reshape(points.shape[:-1])
    return xp.where(is_reachable[..., None], points, region.origin), is_reachable
