"""Seeded sets of posterior draws. NUTS sets are cached in `benchmarks/.cache/draws`."""

import sys
import zlib
from collections.abc import Callable
from functools import cache

import jax
import numpy as np

from reference_models.cache import load_or_compute
from reference_models.problems import PROBLEMS, ExactSampler, NutsSampler, Problem

type Fit = dict[str, np.ndarray]
"""The position, log_density and is_divergent of each step, as (chain, draw, ...)."""

NUM_CHAINS = 4


def load_draws(name: str, index: int) -> np.ndarray:
    """Return set `index` of a problem's draws: float64, of shape (chain, draw, dimension)."""
    problem = PROBLEMS[name]
    if isinstance(problem.sampler, ExactSampler):
        shape = NUM_CHAINS, problem.sampler.num_draws
        return problem.sampler.sample(_build_rng(name, index), shape, *problem.args)

    def sample_draws() -> np.ndarray:
        fit = sample_nuts(problem, index)
        _print_diagnostics(f"{name} {index}", fit["position"], fit["is_divergent"])
        return fit["position"]

    return load_or_compute(f"draws/{name}/{index}", sample_draws)


def sample_nuts(problem: Problem, index: int) -> Fit:
    """Run BlackJAX's NUTS in float64, with the seeds of set `index`."""
    run_chain = _build_nuts_chain(problem.log_density, problem.sampler)
    rng = _build_rng(problem.name, index)
    seeds = rng.integers(2**31, size=NUM_CHAINS)
    initial_positions = rng.uniform(-2, 2, (NUM_CHAINS, problem.num_dimensions))
    with jax.enable_x64(True):
        # One chain at a time: under vmap every chain would wait for the deepest tree.
        chains = [
            run_chain(*chain, problem.args) for chain in zip(seeds, initial_positions, strict=True)
        ]
        return jax.tree.map(lambda *parts: np.stack(parts), *chains)


def _build_rng(name: str, index: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(name.encode()), index])


@cache
def _build_nuts_chain(
    log_density: Callable[..., jax.Array], settings: NutsSampler
) -> Callable[..., Fit]:
    """Return one compiled chain, warm-up included, which all sets of a problem share."""
    import blackjax  # Only a cache miss should pay for this import, in time and memory.

    @jax.jit
    def run_chain(seed: jax.Array, initial_position: jax.Array, args: tuple) -> Fit:
        def log_prob(x: jax.Array) -> jax.Array:
            return log_density(x, *args)

        warmup_key, key = jax.random.split(jax.random.key(seed))
        warmup = blackjax.window_adaptation(
            blackjax.nuts,
            log_prob,
            is_mass_matrix_diagonal=not settings.dense_mass,
            target_acceptance_rate=settings.target_acceptance,
        )
        (state, parameters), _ = warmup.run(warmup_key, initial_position, settings.num_warmup)
        kernel = blackjax.nuts(log_prob, **parameters)

        def step(state: tuple, key: jax.Array) -> tuple:
            state, info = kernel.step(key, state)
            record = {"position": state.position, "log_density": state.logdensity}
            return state, record | {"is_divergent": info.is_divergent}

        return jax.lax.scan(step, state, jax.random.split(key, settings.num_draws))[1]

    return run_chain


def _print_diagnostics(label: str, draws: np.ndarray, divergent: np.ndarray) -> None:
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

    print(
        f"{label}: {divergent.sum()} divergences, "
        f"R-hat at most {split_gelman_rubin(draws).max():.3f}, "
        f"ESS at least {effective_sample_size(draws).min():.0f}",
        file=sys.stderr,
    )
