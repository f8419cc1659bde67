"""Draws and assertions that the tests of the estimators share.

Each new shape compiles, so nearly every case has 4 chains of 1,000 draws of 3 parameters.
"""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from scipy import signal

import jaxbridge as jb

SHAPE = (4, 1000, 3)

gaussian_stage = functools.partial(jb.bridge, key=0, chain_axis=0, method="gaussian")


def normals(seed=0, shape=SHAPE, coefficient=0.0):
    """Return standard normals that follow a stationary AR(1) process along axis 1."""
    noise = np.random.default_rng(seed).standard_normal(shape)
    noise[:, 1:] *= np.sqrt(1 - coefficient**2)
    return signal.lfilter([1], [1, -coefficient], noise, axis=1)


def normal(x, mean=0.0, sd=1.0, constant=0.0):
    return stats.norm.logpdf(x, mean, sd).sum() + constant


def log_gammas(seed=0, shape=SHAPE, coefficient=0.0):
    """Return exact draws from `log_gamma`."""
    return np.log(np.square(normals(seed, (*shape, 4), coefficient)).sum(-1) / 2)


def log_gamma(x, constant=0.0):
    """The logs of Gamma(2) variables: skewed, so that no proposal is exact."""
    return (2 * x - jnp.exp(x)).sum() + constant


def metropolis(log_density, starts, step, seed=0, length=1000):
    """Return random-walk chains of shape (chain, draw, dimension), for a NumPy log density."""
    rng, current, draws = np.random.default_rng(seed), starts, []
    for _ in range(length):
        proposed = current + step * rng.standard_normal(current.shape)
        is_accepted = rng.exponential(size=len(current)) > log_density(current) - log_density(
            proposed
        )
        current = np.where(is_accepted[:, None], proposed, current)
        draws.append(current)
    return np.stack(draws, axis=1)


def assert_logml_close(estimate, exact, max_se=0.1):
    assert estimate.status is jb.Status.OK
    assert 0 < estimate.se <= max_se
    assert abs(float(estimate.logml) - exact) <= 4 * estimate.se + 1e-6, (estimate, exact)


def raises_status(*statuses, match=""):
    """Expect the error of one of these statuses."""
    return pytest.raises(ValueError, match=rf"(?s){match}.*\(({'|'.join(map(str, statuses))})\)$")
