"""Seeded batches of draws for calibration, of shape (replication, chain, draw, dimension)."""

import zlib
from collections.abc import Callable
from functools import cache

import jax
import numpy as np

from reference_models.cache import load_or_compute
from reference_models.problems import NormalTransformSampler
from reference_models.problems.calibration import CALIBRATION_PROBLEMS

from .draws import NUM_CHAINS

BATCH_SIZE = 50
NUM_BURN_IN = 100


def load_batch(name: str, sampler: str, num_draws: int, index: int) -> np.ndarray:
    """Return batch `index`. `sampler` is "independent", "AR 0.9", "Metropolis" or "NUTS"."""
    cache_key = f"calibration/{name}-{sampler}-{num_draws}/{index}"
    rng = np.random.default_rng(zlib.crc32(cache_key.encode()))
    if sampler in ("Metropolis", "NUTS"):
        return load_or_compute(cache_key, lambda: _sample_mcmc(name, sampler, num_draws, rng))
    coefficient = 0.0 if sampler == "independent" else float(sampler.removeprefix("AR"))
    return _sample_exact(
        CALIBRATION_PROBLEMS[name].sampler, rng, (BATCH_SIZE, NUM_CHAINS, num_draws), coefficient
    )


def _sample_exact(
    sampler: NormalTransformSampler,
    rng: np.random.Generator,
    shape: tuple[int, ...],
    coefficient: float = 0.0,
) -> np.ndarray:
    """Transform stationary AR(1) series of normals, which run along the last axis of `shape`."""
    normals = rng.standard_normal((shape[-1], *shape[:-1], sampler.num_normals))
    for step in range(1, len(normals)) if coefficient else ():
        normals[step] *= np.sqrt(1 - coefficient**2)
        normals[step] += coefficient * normals[step - 1]
    return np.moveaxis(sampler.transform(normals), 0, -2)


def _sample_mcmc(name: str, sampler: str, num_draws: int, rng: np.random.Generator) -> np.ndarray:
    problem, shape = CALIBRATION_PROBLEMS[name], (BATCH_SIZE, NUM_CHAINS)
    if isinstance(problem.sampler, NormalTransformSampler):
        initial_positions = _sample_exact(problem.sampler, rng, shape)
    else:
        initial_positions = rng.uniform(-2, 2, (*shape, problem.num_dimensions))
    with jax.enable_x64(True):
        return np.asarray(
            _build_chains(name, sampler, num_draws)(
                rng.integers(2**31, size=shape), initial_positions
            )
        )


@cache
def _build_chains(name: str, sampler: str, num_draws: int) -> Callable[..., jax.Array]:
    """Tune one kernel for all replications, and return a function that runs a batch of chains."""
    import blackjax

    problem = CALIBRATION_PROBLEMS[name]

    def log_prob(x: jax.Array) -> jax.Array:
        return problem.log_density(x, *problem.args)

    if sampler == "NUTS":
        warmup = blackjax.window_adaptation(blackjax.nuts, log_prob, target_acceptance_rate=0.9)
        (_, parameters), _ = warmup.run(jax.random.key(0), np.zeros(problem.num_dimensions), 1000)
        kernel = blackjax.nuts(log_prob, **parameters)
    else:
        pilot = _sample_exact(problem.sampler, np.random.default_rng(0), (10_000,))
        covariance = np.atleast_2d(np.cov(pilot.T)) * 2.38**2 / problem.num_dimensions
        factor = np.linalg.cholesky(covariance)
        kernel = blackjax.normal_random_walk(log_prob, factor)

    def step(state: tuple, key: jax.Array) -> tuple:
        state, _ = kernel.step(key, state)
        return state, state.position

    def run_chain(seed: jax.Array, initial_position: jax.Array) -> jax.Array:
        keys = jax.random.split(jax.random.key(seed), NUM_BURN_IN + num_draws)
        return jax.lax.scan(step, kernel.init(initial_position), keys)[1][NUM_BURN_IN:]

    return jax.jit(jax.vmap(jax.vmap(run_chain)))
