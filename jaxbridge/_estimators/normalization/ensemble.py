"""The integral of a prior from its density alone, however small the region that it allows.

Posterior points lie in that region. Parallel Metropolis chains start there and spread over the
prior, and bridge sampling between them and a fitted Gaussian gives the integral.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._backend.dispatch import jit
from ..._core.density import Density
from ..._numerics.bridge_equation import LogRatios, find_bridge_root
from ..._numerics.weight_statistics import mask_invalid
from .sampling import NUM_POINTS, Integral, repeat_valid_rows

# A round refits the Gaussian during warm-up, and afterwards gives one draw for each chain.
NUM_WARMUP_ROUNDS, NUM_STEPS_PER_ROUND, NUM_PROPOSALS_PER_DRAW = 128, 8, 4
# Step sizes are log-uniform from this up to 1, in standard deviations, so that none needs tuning.
MIN_STEP_SIZE = 0.05
# In interquartile ranges. Beyond it coordinates are compressed, which makes Cauchy tails light.
LINEAR_RANGE = 2.0
# The relative ridge that keeps a float32 covariance positive definite.
RIDGE = 1e-5
# The largest change, after warm-up, of a median in interquartile ranges or of the log of a range.
# Sampling noise is about 0.04, and the chains of an improper prior never stop spreading.
MAX_DRIFT = 0.2
# In standard errors, between the estimates from the earlier and the later draws.
MAX_HALF_DIFFERENCE = 4.0
# The largest autocorrelation of a coordinate's sign about its median, at this lag in rounds. It is
# 0.5 in a funnel whose neck the chains miss, and 0.1 for ten ordered normals.
MAX_CORRELATION, MIXING_LAG = 0.2, 32
# In nats for each unit of that autocorrelation: the bias measured in milder funnels.
BIAS_PER_CORRELATION = 0.2


class _Frame(NamedTuple):
    """A map from whitened space: affine, and then sinh in each coordinate."""

    median: jax.Array
    scale: jax.Array
    mean: jax.Array
    cholesky: jax.Array

    @classmethod
    def from_points(cls, points: jax.Array) -> _Frame:
        lower, median, upper = jnp.quantile(points, jnp.array([0.25, 0.5, 0.75]), axis=0)
        scale = LINEAR_RANGE * jnp.where(upper > lower, upper - lower, 1e-3)
        compressed = jnp.arcsinh((points - median) / scale)
        covariance = jnp.atleast_2d(jnp.cov(compressed.T)) + RIDGE * jnp.eye(points.shape[1]) / 8
        return cls(median, scale, compressed.mean(0), jnp.linalg.cholesky(covariance))

    def forward(self, base: jax.Array) -> tuple[jax.Array, jax.Array]:
        compressed = self.mean + base @ self.cholesky.T
        log_det = jnp.log(self.scale * jnp.diag(self.cholesky)).sum()
        log_det += (jnp.logaddexp(compressed, -compressed) - math.log(2)).sum(1)
        return self.median + self.scale * jnp.sinh(compressed), log_det

    def inverse(self, points: jax.Array) -> jax.Array:
        centered = jnp.arcsinh((points - self.median) / self.scale) - self.mean
        return jax.scipy.linalg.solve_triangular(self.cholesky, centered.T, lower=True).T


class _Chains(NamedTuple):
    points: jax.Array
    log_density: jax.Array


@jit("num_rounds")
def bridge_ensemble(
    density: Density, starts: jax.Array, key: jax.Array, num_rounds: int
) -> Integral:
    """Return the integral, from rows of which some have a positive density."""

    def evaluate(points: jax.Array) -> jax.Array:
        return mask_invalid(jax.vmap(density.log_prob)(points))

    def run_round(state: tuple[_Chains, _Frame], index: jax.Array):
        chains, frame = state
        fit = _Frame.from_points
        frame = jax.lax.cond(index < NUM_WARMUP_ROUNDS, lambda: fit(chains.points), lambda: frame)
        chains, log_ratios = _move_chains(evaluate, frame, chains, jax.random.fold_in(key, index))
        return (chains, frame), (log_ratios, chains.points > frame.median)

    def propose(index: jax.Array) -> jax.Array:
        base = _sample_normal(jax.random.fold_in(key, index), points.shape[1])
        proposed, log_det = frame.forward(base)
        return mask_invalid(evaluate(proposed) + log_det - _compute_log_normal(base))

    points = repeat_valid_rows(starts, evaluate(starts) > -jnp.inf)
    # The first rounds under the final Gaussian are dropped, since it was fitted to their chains.
    total = NUM_WARMUP_ROUNDS + num_rounds + num_rounds // 4
    start = _Chains(points, evaluate(points)), _Frame.from_points(points)
    (chains, frame), (draws, is_above) = jax.lax.scan(run_round, start, jnp.arange(total))
    draws = draws[-num_rounds:].T
    proposals = jax.lax.map(propose, total + jnp.arange(NUM_PROPOSALS_PER_DRAW * num_rounds))

    log_mass, se, has_settled = _solve_bridge(draws, proposals.ravel())
    final = _Frame.from_points(chains.points)
    shift = LINEAR_RANGE * jnp.abs(final.median - frame.median) / frame.scale
    drift = jnp.maximum(shift, jnp.abs(jnp.log(final.scale / frame.scale))).max()
    signs = 2 * is_above[-num_rounds:].astype(float) - 1
    correlation = (signs[MIXING_LAG:] * signs[:-MIXING_LAG]).mean((0, 1)).max()
    se = jnp.hypot(se, BIAS_PER_CORRELATION * correlation)
    is_reliable = (
        has_settled & (drift < MAX_DRIFT) & (correlation < MAX_CORRELATION) & jnp.isfinite(se)
    )
    return Integral(log_mass, jnp.where(is_reliable, se, jnp.inf), chains.points)


def _move_chains(
    evaluate: Callable[[jax.Array], jax.Array], frame: _Frame, chains: _Chains, key: jax.Array
) -> tuple[_Chains, jax.Array]:
    """Return the chains after a round, and the log ratio of their density to the Gaussian's."""

    def step(state: tuple[_Chains, jax.Array, jax.Array], key: jax.Array):
        chains, base, log_det = state
        noise = _sample_normal(key, base.shape[1] + 4)
        size = MIN_STEP_SIZE ** jax.scipy.special.ndtr(noise[:, :1])
        # A random walk spreads fast. A Crank–Nicolson step mixes fast in many dimensions.
        is_walk = noise[:, 1] > 0
        contraction = jnp.where(is_walk[:, None], 1, jnp.sqrt(1 - size**2))
        moved = contraction * base + size * noise[:, 4:]
        points, moved_log_det = frame.forward(moved)
        log_density = evaluate(points)
        log_ratio = log_density - chains.log_density + moved_log_det - log_det
        log_ratio += jnp.where(is_walk, 0, _compute_log_normal(base) - _compute_log_normal(moved))
        is_accepted = -jnp.square(noise[:, 2:4]).sum(1) / 2 < log_ratio
        proposal = _Chains(points, log_density), moved, moved_log_det
        state = jax.tree.map(
            lambda new, old: jnp.where(is_accepted, new.T, old.T).T, proposal, state
        )
        return state, None

    base = frame.inverse(chains.points)
    start, keys = (chains, base, frame.forward(base)[1]), jax.random.split(key, NUM_STEPS_PER_ROUND)
    (chains, base, log_det), _ = jax.lax.scan(step, start, keys)
    return chains, chains.log_density + log_det - _compute_log_normal(base)


def _sample_normal(key: jax.Array, num_columns: int) -> jax.Array:
    # Without the barrier XLA repeats the generator in each consumer.
    noise = jax.random.normal(key, (NUM_POINTS, num_columns), jnp.float32)
    return jax.lax.optimization_barrier(noise).astype(float)


def _compute_log_normal(base: jax.Array) -> jax.Array:
    return jax.scipy.stats.norm.logpdf(base).sum(1)


def _solve_bridge(draws: jax.Array, proposals: jax.Array) -> tuple[jax.Array, ...]:
    """Return the log integral, its error, and whether the chains' two halves agree on it."""
    ratios = LogRatios(draws[None], proposals[None], len(proposals), draws.size / 4)
    log_mass = find_bridge_root(ratios).logml
    shift = log_mass + ratios.log_odds
    numerator, denominator = jax.nn.sigmoid(proposals - shift), jax.nn.sigmoid(shift - draws)
    # The chains are independent, so the variance of their means allows for autocorrelation.
    halves = denominator.reshape(NUM_POINTS, 2, -1).mean(2) / denominator.mean()
    variance = halves.mean(1).var() / NUM_POINTS
    variance += (numerator / numerator.mean()).var() / len(proposals)
    change = halves[:, 1] - halves[:, 0]
    has_settled = jnp.abs(change.mean()) <= MAX_HALF_DIFFERENCE * change.std() / NUM_POINTS**0.5
    return log_mass, jnp.sqrt(variance), has_settled
