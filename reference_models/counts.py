"""Conjugate models of large counts, whose log likelihoods lose digits in float32."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxbridge as jb

FAMILIES = ("binomial", "multinomial", "Poisson")


def build_count_problem(
    family: str, total: int
) -> tuple[jb.Target, Callable[[np.random.Generator], np.ndarray], float]:
    """Return a target, a sampler of 4,000 exact posterior draws, and the exact logml."""
    count = total // 3
    counts = np.array([count, total // 5, total - count - total // 5])
    prior, likelihood, observed, sample, logml = {
        "binomial": (
            dist.Uniform(),
            lambda p: dist.Binomial(total, p),
            count,
            lambda rng: rng.beta(count + 1, total - count + 1, 4000),
            -math.log(total + 1),
        ),
        "multinomial": (
            dist.Dirichlet(np.ones(3)),
            lambda p: dist.Multinomial(total, p),
            jnp.array(counts),
            lambda rng: rng.dirichlet(counts + 1, 4000),
            -math.log(math.comb(total + 2, 2)),
        ),
        "Poisson": (
            dist.Exponential(1 / total),
            dist.Poisson,
            total,
            lambda rng: rng.gamma(total + 1, total / (total + 1), 4000),
            -math.log(total + 1) - total * math.log1p(1 / total),
        ),
    }[family]
    return jb.from_prior(prior, lambda x: likelihood(x).log_prob(observed)), sample, logml
