"""The bridge equation of Meng and Wong (1996), solved in log space."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._backend.arrays import xp
from .._backend.dispatch import while_loop

MAX_ITERATIONS = 64
"""Enough for bisection alone to reach float32's resolution from any bracket that occurs."""
NUM_STORED_ITERATES = 8


class LogRatios(NamedTuple):
    """log(density / proposal) at both sets of points. Each fold has its own proposal."""

    draws: jax.Array
    """Shape (fold, chain, draw). A chain continues from one fold into the next."""
    proposals: jax.Array
    """Shape (fold, capacity). Entries past `num_proposals` hold -inf."""
    num_proposals: ArrayLike
    """In each fold, including those outside the support."""
    ess: ArrayLike
    """The effective sample size of `draws`."""

    @property
    def log_odds(self) -> jax.Array:
        """The log of the number of proposals for each effective draw."""
        total = xp.asarray(self.num_proposals, self.draws.dtype) * len(self.proposals)
        return xp.log(total / self.ess)


class BridgeRoot(NamedTuple):
    """The root of the bridge equation."""

    logml: jax.Array
    num_iterations: jax.Array
    converged: jax.Array
    iterates: jax.Array
    """The initial value and the first iterates, padded with NaN."""


class _NewtonState(NamedTuple):
    shift: jax.Array
    lower: jax.Array
    upper: jax.Array
    converged: jax.Array
    num_iterations: jax.Array
    iterates: jax.Array


def find_bridge_root(ratios: LogRatios) -> BridgeRoot:
    """Find the shift c at which Σ σ(ratio − c) over proposals equals Σ σ(c − ratio) over draws.

    Then logml = c − log_odds. The log of the quotient of the two sums falls as c rises, with a
    slope between −2 and 0, so Newton's method inside a shrinking bracket cannot fail.
    """
    center = ratios.draws.mean()
    draws, proposals = ratios.draws - center, ratios.proposals - center
    lowest, highest = draws.min(), proposals.max()
    log_draw_weight = xp.log(ratios.ess / draws.size)
    tolerance = xp.sqrt(jnp.finfo(draws.dtype).eps)  # Newton's next error is its square.
    indices = xp.arange(NUM_STORED_ITERATES)

    def step(state: _NewtonState) -> _NewtonState:
        shift, lower, upper, _, num_iterations, iterates = state
        log_numerator, numerator_slope = _log_sum_sigmoids(proposals - shift, highest - shift)
        log_denominator, denominator_slope = _log_sum_sigmoids(shift - draws, shift - lowest)
        residual = log_numerator - log_denominator - log_draw_weight
        lower, upper = xp.where(residual > 0, shift, lower), xp.where(residual > 0, upper, shift)
        newton = shift + residual / xp.maximum(numerator_slope + denominator_slope, 1e-6)
        updated = xp.where((newton >= lower) & (newton <= upper), newton, (lower + upper) / 2)
        converged = ~((xp.abs(updated - shift) > tolerance) & (xp.abs(residual) > tolerance**2))
        iterates = xp.where(indices == num_iterations + 1, updated, iterates)
        return _NewtonState(updated, lower, upper, converged, num_iterations + 1, iterates)

    margin = math.log(draws.size + proposals.size) + xp.abs(log_draw_weight)
    lower, upper = xp.minimum(lowest, highest) - margin, xp.maximum(draws.max(), highest) + margin
    iterates = xp.where(indices == 0, ratios.log_odds, xp.nan)
    end = while_loop(
        lambda state: ~state.converged & (state.num_iterations < MAX_ITERATIONS),
        step,
        _NewtonState(ratios.log_odds, lower, upper, xp.array(False), xp.int32(0), iterates),
    )
    # With no proposal inside the support there is no root.
    logml = xp.where(highest > -xp.inf, center + (end.shift - ratios.log_odds), -xp.inf)
    iterates = center + (end.iterates - ratios.log_odds)
    return BridgeRoot(logml, end.num_iterations, end.converged, iterates)


def _log_sum_sigmoids(values: jax.Array, maximum: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return log Σ σ(values) and its derivative in a common shift, with no underflow."""
    shift = xp.minimum(maximum, 0)
    scaled = 1 / (xp.exp(shift) + xp.exp(shift - values))
    total = scaled.sum()
    return shift + xp.log(total), 1 - xp.exp(shift) * xp.square(scaled).sum() / total
