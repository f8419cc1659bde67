"""A model of one parameter with an exact logml. Its data are traced, so it compiles once."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import stats

import jaxbridge as jb


def mixture_log_likelihood(x, centers, sd, log_weights, lower_bound):
    value = jax.nn.logsumexp(norm.logpdf(centers, x, sd) + log_weights)
    return jnp.where(x > lower_bound, value, -jnp.inf)


def make_target(
    y=1.0, sd=0.5, *, second_y=0.0, log_weights=(0.0, -np.inf), lower_bound=-np.inf, center=0.0
):
    """Return a standard normal prior with a likelihood of two modes, zero below `lower_bound`."""
    args = jnp.array([y, second_y], float), sd, np.array(log_weights), lower_bound
    return jb.from_prior(dist.Normal(center, 1.0), mixture_log_likelihood, args=args)


def compute_logml(y=1.0, sd=0.5):
    return stats.norm.logpdf(y, 0, np.hypot(1, sd))


def get_posterior(y=1.0, sd=0.5):
    return stats.norm(y / (1 + sd**2), sd / np.hypot(1, sd))


def sample_posterior(y=1.0, sd=0.5, seed=0):
    return get_posterior(y, sd).rvs(4000, np.random.default_rng(seed))


def assert_matches_exact(estimate, logml, max_se=0.02):
    assert abs(estimate.logml - logml) < 4 * estimate.se < 4 * max_se


def assert_unreliable(call, status, match=None):
    with pytest.raises(jb.UnreliableEstimate, match=match) as exc_info:
        call()
    assert exc_info.value.estimate.status is status
