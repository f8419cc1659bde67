"""Two Cauchy modes in each of 48 coordinates, after Jia and Seljak 2019."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

from ._problem import ExactSampler, Problem

NUM_DIMENSIONS = 48
MODE = 5.0
BOUND = 100.0
# The angles at which the component at +MODE reaches ±BOUND; the other is its mirror image.
LOW, HIGH = math.atan(-BOUND - MODE), math.atan(BOUND - MODE)
LOGML = NUM_DIMENSIONS * math.log((HIGH - LOW) / math.pi)


def log_density(x: jax.Array) -> jax.Array:
    """An even mixture, truncated at ±BOUND and not renormalised."""
    mixture = (stats.cauchy.pdf(x, -MODE) + stats.cauchy.pdf(x, MODE)) / 2
    return jnp.where(jnp.all(jnp.abs(x) <= BOUND), jnp.sum(jnp.log(mixture)), -jnp.inf)


def sample(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    size = (*shape, NUM_DIMENSIONS)
    return rng.choice([-1.0, 1.0], size) * (MODE + np.tan(rng.uniform(LOW, HIGH, size)))


PROBLEM = Problem("cauchy", NUM_DIMENSIONS, log_density, LOGML, sampler=ExactSampler(sample))
