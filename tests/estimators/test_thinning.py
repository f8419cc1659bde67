"""A costly density is evaluated only at as many draws as the error and the checks need."""

import emcee
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from normals import assert_logml_close, log_gamma, log_gammas, normals, raises_status

import jaxbridge as jb

DATA = np.random.default_rng(0).normal(size=(3000, 1)) / 3000**0.5


def costly_normal(x):
    """A standard normal, as a sum over many rows."""
    return stats.norm.logpdf(0.0) * len(x) - jnp.square(DATA * x).sum() / np.square(DATA).sum() / 2


def test_bridge_easy_costly_density_makes_under_one_evaluation_for_each_draw(precision):
    estimate = jb.bridge(costly_normal, normals(), 0, chain_axis=0)
    assert_logml_close(estimate, 0.0, max_se=0.0012)
    assert estimate.num_evals <= 4000 and estimate.effective_draws > 3000


def test_bridge_imprecise_pilot_starts_again_on_all_draws():
    estimate = jb.bridge(
        lambda x: log_gamma(x) + 0 * costly_normal(x), log_gammas(), 0, chain_axis=0
    )
    assert_logml_close(estimate, 0.0, max_se=0.004)
    assert estimate.num_evals > 12_000


@pytest.mark.parametrize("draw", [1, 2, 998])
def test_bridge_pilot_checks_every_draw(draw):
    draws = normals()
    draws[2, draw, 1] = np.nan
    with raises_status(jb.Status.NONFINITE_DRAW, match=f"chain 2, draw {draw}"):
        jb.bridge(costly_normal, draws, 0, chain_axis=0)


def test_bridge_emcee_fit_costs_less_than_sampler():
    num_calls = []

    def log_density(x):
        num_calls.append(len(x))
        return (2 * x - np.exp(x)).sum(-1)

    sampler = emcee.EnsembleSampler(32, 3, log_density, vectorize=True)
    sampler.random_state = np.random.RandomState(0).get_state()
    sampler.run_mcmc(log_gammas()[0, :32], 800)
    sampler_calls = sum(num_calls)
    estimate = jb.bridge(jb.from_numpy(log_density, vectorized=True), sampler, 0)
    assert_logml_close(estimate, 0.0, max_se=0.03)
    assert sum(num_calls) <= 2 * sampler_calls
