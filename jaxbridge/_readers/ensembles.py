"""Reorder the draws of an ensemble sampler, so that dependent draws are adjacent.

Two layouts look independent at short lags, which makes the standard error too small: walkers that
are interleaved, as by emcee's `get_chain(flat=True)`, and walkers that are permuted at every step,
as by NumPyro's `ESS`. The first are grouped by walker, and the second by step.
"""

import math
from typing import Any

import jax
import numpy as np

from .._backend.arrays import use_numpy, xp
from .._backend.dispatch import is_traced, jit, stop_gradient
from .._core.target import PyTree
from .arrays import gather_draws

# Heuristic limits: fewer draws show no period, and more draws or parameters only cost time.
MIN_DRAWS, MAX_DRAWS, MAX_PARAMETERS = 64, 2**15, 8
NUM_MEDIAN_DRAWS = 31
"""The median of so many draws is within 0.2 of the quantile 0.5, with probability 0.98."""
PEAK_FRACTION = 0.8
"""Noise may put the maximum at a multiple of the period, so the first lag this high is taken."""
MIN_PEAK_RATIO, MIN_PEAK_Z_SCORE = 1.5, 6
"""The peak must be this many times every earlier autocorrelation (a heuristic), and this many
standard errors, each 1 / √num_draws for independent draws, above zero."""
MIN_PERMUTATION_Z_SCORE = 4
"""In units of 1 / √num_steps, the standard error of the ensemble mean's autocorrelation."""
MIN_WALKERS, MAX_FLAT_WALKERS, MIN_STEPS = 4, 256, 16
"""An ensemble has two halves of at least two walkers. A flat array is tested for each even number
of walkers up to the maximum."""


def reorder_walkers[Tree](values: PyTree, tree: Tree) -> Tree:
    """Reorder every array of `tree` as `values` requires. All have shape (chain, draw, ...)."""
    leaves = [leaf for leaf in jax.tree.leaves(values) if leaf.size][:MAX_PARAMETERS]
    if not leaves or math.prod(leaves[0].shape[:2]) < MIN_DRAWS:
        return tree
    num_chains, length = leaves[0].shape[:2]
    if is_traced(leaves):
        # Four traced chains are the usual input of a study, whose compilation this would slow.
        is_candidate = num_chains == 1 or (num_chains > MIN_WALKERS and length >= MIN_STEPS)
        return _reorder_traced(stop_gradient(leaves), tree) if is_candidate else tree
    with use_numpy():
        rows = _select_columns([np.asarray(leaf) for leaf in leaves])
        signs = _compute_signs(rows)
        period = int(_find_period(signs)) if num_chains == 1 else 1
        num_walkers = _count_permuted_walkers(signs, num_chains) if period == 1 else 0
        indices = _order_by_step(rows, num_walkers) if num_walkers else None
    if period > 1:
        return jax.tree.map(lambda array: _group_by_walker(array, period), tree)
    return tree if indices is None else gather_draws(tree, indices[None])


@jit()
def _reorder_traced(leaves: list[Any], tree: PyTree) -> PyTree:
    """As `reorder_walkers`, with the shapes unchanged."""
    (num_chains, length), rows = leaves[0].shape[:2], _select_columns(leaves)
    signs, indices = _compute_signs(rows), xp.arange(len(rows), dtype=np.int32)
    if num_chains == 1:
        period = _find_period(signs).astype(np.int32)
        num_steps = jax.lax.div(np.int32(length), period)
        walker, step = jax.lax.div(indices, num_steps), jax.lax.rem(indices, num_steps)
        indices = xp.where(walker < period, step * period + walker, indices)
    else:
        # Unlike `cond`, a loop also skips the sort under `vmap` if no member needs it.
        _, indices = jax.lax.while_loop(
            lambda state: state[0],
            lambda _: (xp.asarray(False), _order_by_step(rows, num_chains)),
            (_score_permutation(signs, num_chains) > 0, indices),
        )
    return gather_draws(tree, indices.reshape(num_chains, length))


def _select_columns(leaves: list[Any]) -> jax.Array:
    """Return the first parameters, with a row for each draw of each chain."""
    columns = [x.reshape(math.prod(x.shape[:2]), -1)[:, :MAX_PARAMETERS] for x in leaves]
    return xp.concatenate(columns, axis=1)[:, :MAX_PARAMETERS]


def _compute_signs(rows: jax.Array) -> jax.Array:
    """Return one centred value for each row, which is robust to heavy tails."""
    subsample = rows[:: len(rows) // NUM_MEDIAN_DRAWS][:NUM_MEDIAN_DRAWS]
    median = xp.sort(subsample, axis=0)[NUM_MEDIAN_DRAWS // 2]
    # With unequal coefficients, parameters that are negatively correlated do not cancel.
    signs = (rows > median).astype(np.float32) @ np.linspace(1, 0.5, len(median), dtype=np.float32)
    return signs - signs.mean()


def _find_period(signs: jax.Array) -> jax.Array:
    """Return the lag of an isolated autocorrelation peak, or else 1."""
    signs = signs[-MAX_DRAWS:]
    spectrum = xp.fft.rfft(signs)
    covariance = xp.fft.irfft(spectrum.real**2 + spectrum.imag**2, len(signs))
    correlation = covariance[1 : len(signs) // 4] / covariance[0]
    index = xp.argmax(correlation >= PEAK_FRACTION * correlation.max())
    max_earlier = xp.where(xp.arange(len(correlation)) < index, xp.abs(correlation), 0).max()
    threshold = xp.maximum(MIN_PEAK_RATIO * max_earlier, MIN_PEAK_Z_SCORE / len(signs) ** 0.5)
    return xp.where(correlation[index] > threshold, index + 1, 1)


def _count_permuted_walkers(signs: jax.Array, num_chains: int) -> int:
    """Return the number of walkers, or 0 unless permuted. One chain may be a flat ensemble."""
    candidates = [num_chains] if num_chains > 1 else range(MIN_WALKERS, MAX_FLAT_WALKERS + 1, 2)
    scores = {0: 0.0} | {
        count: float(_score_permutation(signs, count))
        for count in candidates
        if len(signs) % count == 0 and MIN_WALKERS <= count <= len(signs) // MIN_STEPS
    }
    return max(scores, key=scores.__getitem__)


def _score_permutation(signs: jax.Array, num_walkers: int) -> jax.Array:
    """Return the lag-1 autocorrelation of the ensemble mean if the walkers are permuted, or else 0.

    A Markov chain has the autocorrelation of that mean, and a permuted row 1 / num_walkers of it.
    """
    totals = signs.reshape(num_walkers, -1).sum(0)
    of_mean, of_rows = (x[1:] @ x[:-1] / (x @ x) for x in (totals, signs))
    threshold = MIN_PERMUTATION_Z_SCORE / len(totals) ** 0.5
    is_permuted = (of_mean > xp.maximum(of_rows, 0) + threshold) & (of_mean > 2 * of_rows)
    return xp.where(is_permuted, of_mean, 0)


def _order_by_step(rows: jax.Array, num_walkers: int) -> jax.Array:
    """Return flat indices in the order of the steps, with each rejected move after its origin."""
    by_step = xp.arange(len(rows), dtype=np.int32).reshape(num_walkers, -1).T.ravel()
    keys = rows.sum(1)[by_step]
    order = xp.argsort(keys, stable=True)
    first_occurrence = order[xp.searchsorted(keys[order], keys)]
    return by_step[xp.argsort(first_occurrence, stable=True)]


def _group_by_walker(array: Any, num_walkers: int) -> Any:
    complete_steps = array[0, array.shape[1] % num_walkers :]
    return complete_steps.reshape(-1, num_walkers, *array.shape[2:]).swapaxes(0, 1)
