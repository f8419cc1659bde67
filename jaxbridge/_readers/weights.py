"""Resample weighted draws to equally weighted ones, whose autocorrelation shows their error.

Resampling is systematic (Kitagawa 1996), so the copies of a draw are adjacent, and lower the
effective sample size as the rejections of a Metropolis chain do. It takes no random key.
"""

import math
from typing import Any

import jax
import numpy as np

from .._backend.arrays import softmax, xp
from .._backend.dispatch import is_traced, jit_or_numpy, stop_gradient
from .._core.target import Draws
from .._numerics.autocorrelation import MAX_BLOCKS_PER_COLUMN, compute_autocorrelation_time
from .arrays import gather_draws

NUM_SEGMENTS = 6
"""No draw has copies in two segments. Every `Split` cuts at halves or at thirds."""
TOTAL_WEIGHT = 2**30
"""Weights are rounded to integers with this sum, so that their cumulative sum is exact."""
MAX_SORTED_ESS = 15
"""Draws are sorted if their weights, as a time series, have a smaller effective sample size. A
nested sampler's rise and fall once, which gives 4 to 6."""


def resample_draws(draws: Draws, log_weights: Any) -> Draws:
    """Return one chain with about as many draws. `log_weights` has shape (chain, draw)."""
    if log_weights.size < NUM_SEGMENTS:
        return draws
    if not is_traced(log_weights):
        _check_log_weights(log_weights)
    leaves = jax.tree.leaves(draws.values)
    # Subtracting the maximum first keeps the digits of large float64 values.
    indices, ess = _select_indices(
        stop_gradient(log_weights - log_weights.max()),
        num_parameters=sum(math.prod(leaf.shape[2:]) for leaf in leaves),
    )
    # The sampler's log density is that of the draws without their weights.
    draws = gather_draws(draws._replace(sampler_log_density=None), indices[None])
    return draws._replace(weight_ess=ess)


def _check_log_weights(log_weights: np.ndarray) -> None:
    if not np.isfinite(log_weights.max()):
        raise ValueError(
            f"The maximum of log_weights is {log_weights.max()}. Each must be finite, or -inf for "
            "a draw of zero weight, and at least one must be finite."
        )


@jit_or_numpy("num_parameters")
def _select_indices(log_weights: jax.Array, num_parameters: int) -> tuple[jax.Array, jax.Array]:
    """Return flat indices of the resampled draws, and Kish's ESS, which is 0 for invalid input."""
    weights = xp.nan_to_num(softmax(log_weights.ravel()))
    ess = weights.sum() / (xp.square(weights).sum() + 1e-30)
    counts = xp.round(weights * TOTAL_WEIGHT).astype(np.int32)
    cumulative = counts.cumsum(dtype=np.int32)

    # Relative to each chain's maximum, since a weight for each whole chain is no trend.
    relative = (log_weights - log_weights.max(1, keepdims=True)).ravel()
    series = relative[_resample_systematically(cumulative)]
    is_high = (series > series.mean()).astype(weights.dtype)[None, :, None]
    time = compute_autocorrelation_time(is_high, max_blocks=MAX_BLOCKS_PER_COLUMN)[0]

    # A nested sampler's errors in the prior volumes accumulate (Higson et al. 2018). That inflates
    # the variance of a function of the likelihood by 1/2 + Var[log volume], which is about
    # 1 + num_parameters / 2 for a Gaussian. Blocks of twice as many effective draws stay together
    # in the shuffle, and so give such a function that autocorrelation time, with a margin.
    num_blocks = ess / (2 + num_parameters)
    blocks = (cumulative * (num_blocks / TOTAL_WEIGHT)).astype(np.int32)
    ranks = _shuffle_blocks(blocks, ess.astype(np.int32))
    is_sorted = len(series) < MAX_SORTED_ESS * time
    order = xp.argsort(ranks * is_sorted, stable=True)
    return order[_resample_systematically(counts[order].cumsum(dtype=np.int32))], ess


def _shuffle_blocks(blocks: jax.Array, seed: jax.Array) -> jax.Array:
    """Return a pseudorandom sort key for each block index, stratified over the segments.

    Without strata the errors of the folds are negatively correlated, which biases logml. So does
    one order for all runs, so `seed` must depend on the draws.
    """
    permutation = xp.roll(np.random.default_rng(0).permutation(len(blocks)).astype(np.int32), seed)
    segments = (blocks + permutation[blocks // NUM_SEGMENTS]) % NUM_SEGMENTS
    return segments * len(blocks) + permutation[blocks]


def _resample_systematically(cumulative: jax.Array) -> jax.Array:
    """Return sorted indices, from the cumulative sum of integer weights."""
    cuts = cumulative[-1] // NUM_SEGMENTS * xp.arange(1, NUM_SEGMENTS, dtype=np.int32)
    after = xp.searchsorted(cumulative, cuts)
    lower, upper = cumulative[xp.maximum(after - 1, 0)], cumulative[after]
    nearest = xp.where(cuts - lower < upper - cuts, lower, upper)
    edges = xp.concatenate([xp.zeros(1, np.int32), nearest, cumulative[-1:]])
    size = len(cumulative) // NUM_SEGMENTS
    offsets = xp.diff(edges)[:, None] * ((np.arange(size) + 0.5) / size)
    positions = (edges[:-1, None] + offsets.astype(np.int32)).ravel()
    return xp.minimum(xp.searchsorted(cumulative, positions, side="right"), len(cumulative) - 1)
