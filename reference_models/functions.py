"""The reference models as functions of unconstrained vectors, for BlackJAX and emcee."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from .data import SMALL_PROBLEMS


def _normal_log_prob(value: np.ndarray, mean: ArrayLike, sd: ArrayLike) -> np.ndarray:
    return (-(((value - mean) / sd) ** 2) / 2 - np.log(sd) - math.log(2 * math.pi) / 2).sum(-1)


def log_density(x: np.ndarray, name: str) -> np.ndarray:
    """Return the log density of a model of `SMALL_PROBLEMS` in NumPy, along the last axis."""
    args = SMALL_PROBLEMS[name].args
    if name == "beta-binomial":  # x = logit θ
        return math.log(45) + (3 * x - 12 * np.logaddexp(0, x)).sum(-1)
    if name == "schools":
        (y, standard_errors), (log_tau, mu, z) = args, np.split(x, [1, 2], axis=-1)
        tau = np.exp(log_tau)
        prior = (log_tau - np.log1p((tau / 5) ** 2)).sum(-1) + math.log(2 / (5 * math.pi))
        prior += _normal_log_prob(mu, 0, 5.0) + _normal_log_prob(z, 0, 1.0)
        return prior + _normal_log_prob(y, mu + tau * z, standard_errors)
    (y,), log_v, mu, theta = args, x[..., :1], 0, x[..., -20:]
    prior = -(log_v + np.exp(-log_v)).sum(-1)
    if name == "H1":
        mu = x[..., 1:2]
        prior += _normal_log_prob(mu, 0, 1.0)
    return prior + _normal_log_prob(theta, mu, np.exp(log_v / 2)) + _normal_log_prob(y, theta, 1.0)


@functools.cache
def in_jax(name: str) -> Callable[[jax.Array], jax.Array]:
    """Return the JAX log density of a model of `SMALL_PROBLEMS`, with its data bound."""
    problem = SMALL_PROBLEMS[name]
    return lambda x: problem.log_density(x, *problem.args)


def fit_blackjax(name: str, seed: int) -> Any:
    """Return the states of 4 chains of 1,000 NUTS steps, as (chain, draw)."""
    import blackjax

    def run_chain(key: jax.Array) -> Any:
        start_key, warmup_key, key = jax.random.split(key, 3)
        warmup = blackjax.window_adaptation(blackjax.nuts, in_jax(name), target_acceptance_rate=0.9)
        start = jax.random.normal(start_key, (SMALL_PROBLEMS[name].num_dimensions,))
        (state, parameters), _ = warmup.run(warmup_key, start, num_steps=1000)
        step = blackjax.nuts(in_jax(name), **parameters).step
        keys = jax.random.split(key, 1000)
        return jax.lax.scan(lambda state, key: (step(key, state)[0],) * 2, state, keys)[1]

    return jax.lax.map(run_chain, jax.random.split(jax.random.key(seed), 4))


def fit_emcee(
    function: Callable,
    num_dimensions: int,
    seed: int,
    walkers: int,
    steps: int,
    center: ArrayLike = 0.0,
    radius: float = 0.1,
) -> Any:
    """Return an ensemble that ran on a vectorized function, initialised in a small ball."""
    import emcee

    sampler = emcee.EnsembleSampler(walkers, num_dimensions, function, vectorize=True)
    rng = np.random.RandomState(seed)
    start = rng.normal(center, radius, size=(walkers, num_dimensions))
    sampler.run_mcmc(emcee.State(start, random_state=rng.get_state()), steps)
    return sampler
