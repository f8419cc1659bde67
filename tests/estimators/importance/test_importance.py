"""Importance sampling with a given proposal, against exact values."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scalar_model import (
    assert_matches_exact,
    assert_unreliable,
    compute_logml,
    make_target,
)

import jaxbridge as jb
from jaxbridge._estimators.importance.user_proposal import _match_moments
from reference_models.conjugate import CONJUGATE


def test_importance_proposal_without_draws_must_cover_support():
    def kernel(position):
        return 2 * jnp.log(position["p"]) + 8 * jnp.log1p(-position["p"])

    def run_importance(low, high):
        proposal, bounds = {"p": dist.Uniform(low, high)}, {"p": jb.bounds(0, 1)}
        return jb.importance(kernel, None, 0, proposal=proposal, constraints=bounds)

    assert_matches_exact(run_importance(-0.5, 1.5), -np.log(11 * 45))
    assert run_importance(-0.5, 1.5).nan_share == 0
    assert_unreliable(
        partial(run_importance, 0.0, 0.5), jb.Status.POOR_OVERLAP, match="widen its support"
    )


def test_importance_thin_tailed_proposal_needs_prior_weight():
    call = partial(jb.importance, make_target(), None, 0, proposal=dist.Normal(0.8, 0.2))
    assert_unreliable(call, jb.Status.HEAVY_TAILS)
    assert_matches_exact(call(prior_weight=0.3), compute_logml())


def test_importance_missing_or_mismatched_proposal_raises():
    with pytest.raises(ValueError, match="or a proposal"):
        jb.importance(make_target(), None, 0)
    with pytest.raises(ValueError, match="fitting it needs draws"):
        jb.importance(make_target(), None, 0, proposal=dist.Normal)
    simplex = CONJUGATE["Dirichlet-multinomial"].target()
    with pytest.raises(ValueError, match="3 free dimensions, and the parameter has 2"):
        jb.importance(simplex, None, 0, proposal=dist.Beta(np.ones(3), 1))


@pytest.mark.parametrize(
    "family",
    [dist.Normal, dist.LogNormal, dist.Beta, dist.Gamma, dist.InverseGamma, dist.Dirichlet],
)
def test_match_moments_each_family_reproduces_mean_and_variance(family):
    draws = np.random.default_rng(0).dirichlet([3, 9], (1, 4000))
    fitted = family(*_match_moments(draws, family)[0])
    np.testing.assert_allclose(fitted.mean, draws.mean((0, 1)), rtol=1e-3)
    np.testing.assert_allclose(fitted.variance, draws.var((0, 1)), rtol=1e-3)
