"""Sequential Monte Carlo, against exact values."""

import io
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scalar_model import (
    assert_matches_exact,
    assert_unreliable,
    compute_logml,
    get_posterior,
    make_target,
)
from scipy import stats
from tqdm import tqdm

import jaxbridge as jb


@pytest.mark.parametrize(("y", "sd"), [(1.0, 1e-5), (7.0, 0.5)])
def test_smc_concentrated_likelihood_matches_exact(y, sd):
    assert_matches_exact(jb.smc(make_target(y, sd), 0), compute_logml(y, sd))


def test_smc_separated_modes_keeps_their_weights():
    estimate = jb.smc(
        make_target(1.5, 0.02, second_y=-1.5, log_weights=np.log([0.9, 0.1])), 0, keep=True
    )
    assert_matches_exact(estimate, compute_logml(1.5, 0.02), max_se=0.1)
    assert 0.04 < (estimate.particles < 0).mean() < 0.18


def test_smc_kept_particles_are_valid_draws_for_bridge():
    estimate = jb.smc(make_target(), 0, keep=True)
    assert estimate.particles.shape == (1024,)
    assert stats.kstest(np.asarray(estimate.particles), get_posterior().cdf).pvalue > 1e-3
    assert_matches_exact(
        jb.bridge(make_target(), estimate.particles, 1, method="normal"), compute_logml()
    )


def test_smc_no_gradient_matches_exact():
    def likelihood(x):  # JAX cannot run a while loop backwards.
        return jax.lax.while_loop(lambda value: value > 9, jnp.negative, norm.logpdf(1.0, x, 0.5))

    assert_matches_exact(jb.smc(jb.from_prior(dist.Normal(), likelihood), 0), compute_logml())


def test_smc_unfinished_run_names_cause():
    collapsed = jb.Status.PARTICLES_COLLAPSED
    assert_unreliable(partial(jb.smc, make_target(), 0, max_evals=5000), collapsed, match="ran out")
    assert_unreliable(
        partial(jb.smc, make_target(lower_bound=np.inf), 0), collapsed, match="zero or NaN"
    )


def test_smc_progress_bar_shows_phase_and_completes(monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(
        "jaxbridge._estimators.smc.api.create_progress_bar",
        lambda label, total, unit: tqdm(total=total, file=stream, mininterval=0, miniters=0),
    )
    jb.smc(make_target(), 0)
    assert "pilot, β" in stream.getvalue()
    assert "100/100" in stream.getvalue()
