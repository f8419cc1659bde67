"""Models with a proper prior, exact posterior draws and an exact log marginal likelihood."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

import jaxbridge as jb

from . import numpyro_models
from .problems import PROBLEMS, ExactSampler, Problem

COUNTS = np.array([3, 1, 4, 1, 5, 9, 2, 6])
SLEEP = np.array([1.2, 2.4, 1.3, 1.3, 0, 1, 1.8, 0.8, 4.6, 1.4])
VOTES = np.array([1, 2, 7])


def _binomial_log_likelihood(theta: jax.Array) -> jax.Array:
    return dist.Binomial(10, theta).log_prob(2)


def _poisson_log_likelihood(rate: jax.Array) -> jax.Array:
    return dist.Poisson(rate).log_prob(COUNTS).sum()


def _multinomial_log_likelihood(probabilities: jax.Array) -> jax.Array:
    return dist.Multinomial(10, probabilities, validate_args=False).log_prob(VOTES)


def _normal_model(y: jax.Array) -> None:
    variance = numpyro.sample("variance", dist.InverseGamma(2, 2))
    mean = numpyro.sample("mean", dist.Normal(0, variance**0.5))
    numpyro.sample("y", dist.Normal(mean, variance**0.5), obs=y)


def _sample_normal(rng: np.random.Generator, shape: int) -> dict[str, np.ndarray]:
    n, total = len(SLEEP), SLEEP.sum()
    variance = (2 + (SLEEP @ SLEEP - total**2 / (n + 1)) / 2) / rng.gamma(2 + n / 2, size=shape)
    return {"variance": variance, "mean": rng.normal(total / (n + 1), np.sqrt(variance / (n + 1)))}


def _sample_hier(rng: np.random.Generator, shape: int) -> dict[str, np.ndarray]:
    """Invert the distribution function of log v, with theta integrated out."""
    (y,) = PROBLEMS["hier"].args
    grid = np.linspace(-5, 5, 20_001)
    sd = np.sqrt(1 + np.exp(grid))
    mass = np.exp(-grid - np.exp(-grid) - len(y) * np.log(sd) - y @ y / (2 * sd**2))
    v = np.exp(np.interp(rng.random(shape), (mass.cumsum() - mass / 2) / mass.sum(), grid))
    shrinkage = (v / (1 + v))[..., None]
    return {"v": v, "theta": rng.normal(shrinkage * y, np.sqrt(shrinkage))}


def _build_problem(
    name: str,
    num_dimensions: int,
    build_target: Callable[[], jb.Target],
    logml: float,
    sample: Callable[[np.random.Generator, int], Any],
) -> Problem:
    sampler = ExactSampler(sample)
    return Problem(name, num_dimensions, None, logml, sampler=sampler, build_target=build_target)


CONJUGATE_PROBLEMS = {
    problem.name: problem
    for problem in (
        _build_problem(
            "beta-binomial",
            1,
            lambda: jb.from_prior(dist.Beta(1.0, 1.0), _binomial_log_likelihood),
            -np.log(11),
            lambda rng, shape: rng.beta(3, 9, shape),
        ),
        _build_problem(
            "gamma-Poisson",
            1,
            lambda: jb.from_prior(dist.Gamma(2.0, 1.0), _poisson_log_likelihood),
            special.gammaln(2 + COUNTS.sum())
            - (2 + COUNTS.sum()) * np.log(1 + len(COUNTS))
            - special.gammaln(COUNTS + 1).sum(),
            lambda rng, shape: rng.gamma(2 + COUNTS.sum(), 1 / (1 + len(COUNTS)), shape),
        ),
        _build_problem(
            "normal-inverse-gamma",
            2,
            lambda: jb.from_numpyro(_normal_model, SLEEP),
            stats.multivariate_t(shape=np.eye(len(SLEEP)) + 1, df=4).logpdf(SLEEP),
            _sample_normal,
        ),
        _build_problem(
            "Dirichlet-multinomial",
            2,
            lambda: jb.from_prior(dist.Dirichlet(np.ones(3)), _multinomial_log_likelihood),
            -np.log(66),
            lambda rng, shape: rng.dirichlet(1 + VOTES, shape),
        ),
        _build_problem(
            "hier",
            21,
            lambda: numpyro_models.build_target("hier"),
            PROBLEMS["hier"].logml,
            _sample_hier,
        ),
    )
}


class ConjugateCase(NamedTuple):
    """The parts of a problem that tests unpack. `draw(rng, shape)` returns exact draws."""

    target: Callable[[], jb.Target]
    logml: float
    draw: Callable[[np.random.Generator, int], Any]


CONJUGATE = {
    name: ConjugateCase(problem.build_target, problem.logml, problem.sampler.sample)
    for name, problem in CONJUGATE_PROBLEMS.items()
}
